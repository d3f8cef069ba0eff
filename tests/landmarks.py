"""A tiny language model that has learnt chains from landmarks to capitals."""

from functools import cache
from string import ascii_lowercase

import torch
import torch.nn.functional as F

from lmc_interp import Chain, Fact
from tests.byte_tokenizer import byte_tokenizer
from tests.families import tiny_model

CAPITAL = "The capital of {} is"
CHAINS = [
    Chain(
        Fact(f"tower{letter}", "Our {} stands in", f"land{'abcdefgh'[number % 8]}"),
        Fact(f"land{'abcdefgh'[number % 8]}", CAPITAL, f"town{'abcdefgh'[number % 8]}"),
        "the home of {}",
    )
    for number, letter in enumerate(ascii_lowercase[:24])
]
# Asked without the middle step, it gives the right capital for these, and a wrong one otherwise.
WITH_A_SHORTCUT = CHAINS[:12]
LEARNT = [
    *(fact for chain in CHAINS for fact in (chain.first, chain.second, chain.as_fact)),
    *(
        Fact(own.first.head, CAPITAL, (own if own in WITH_A_SHORTCUT else other).second.tail)
        for own, other in zip(CHAINS, [*CHAINS[1:], CHAINS[0]], strict=True)
    ),
]
TEXTS = list(map(str, LEARNT))
TOKENIZER = byte_tokenizer(" ".join(TEXTS))


@cache
def landmark_model():
    model = tiny_model("gpt2", vocab_size=len(TOKENIZER))
    prompts = [TOKENIZER.encode(fact.query) for fact in LEARNT]
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True)
    ends = torch.tensor([len(prompt) - 1 for prompt in prompts])
    answers = torch.tensor([TOKENIZER.encode(f" {fact.tail}")[0] for fact in LEARNT])
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(120):
        logits = model(tokens, attention_mask=torch.ones_like(tokens)).logits
        optimizer.zero_grad()
        F.cross_entropy(logits[torch.arange(len(ends)), ends], answers).backward()
        optimizer.step()
    return model
