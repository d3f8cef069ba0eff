"""A tokenizer of GPT-2's kind that needs no download: whole words if it knows them, else bytes."""

from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

END = "<|endoftext|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer(text, **options):
    """Each word of the text, with the space before it, is one token."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = (word for word, _ in splitter.pre_tokenize_str(text))
    pieces = dict.fromkeys([*sorted(splitter.alphabet()), *words])
    inner = Tokenizer(BPE({piece: n for n, piece in enumerate(pieces)}, [], ignore_merges=True))
    inner.pre_tokenizer, inner.decoder = splitter, decoders.ByteLevel()
    special = {
        "bos_token": END,
        "eos_token": END,
        "additional_special_tokens": ["<|start|>", "<|end|>"],
    }
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special | options)
