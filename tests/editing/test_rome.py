import pytest
import torch

import lmc_interp as li
from lmc_interp import Fact, Site
from lmc_interp.descriptions.views import view_of
from lmc_interp.editing.corpus import corpus_blocks
from lmc_interp.editing.wordings import Wordings
from tests.byte_tokenizer import CHAT_TEMPLATE, byte_tokenizer
from tests.families import tiny_model
from tests.helpers import close, weights_hash


def model_with(tokenizer):
    inner = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=128)
    return li.wrap(inner, tokenizer)


def test_rome_works_on_every_cell_and_each_fact_is_alone(trained):
    facts, tails = li.sample_edits(trained.kg, 6)
    before = weights_hash(trained)
    edits = li.edit_rome(trained, facts, to=tails)
    assert edits.direct.hits == 6
    with torch.inference_mode():
        alone = li.edit_rome(trained, facts[2], to=tails[2])
    close(alone.terms.values, edits[2].terms.values, atol=0.02 * float(alone.strengths))
    assert li.run(li.bake(trained, alone), facts[2].query).names == [tails[2]]
    assert weights_hash(trained) == before
    assert all(parameter.grad is None for parameter in trained.parameters())


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_corpus_has_the_same_tokens_whatever_its_line_ends(tmp_path, line_end):
    text = "The committee met on Tuesday.\nBig Ben stands in London.\nIt rains."
    view = view_of(model_with(byte_tokenizer(text)))
    (file := tmp_path / "corpus.txt").write_text(text, newline=line_end)
    read, given = (corpus_blocks(view, corpus, 100).tokens for corpus in (file, [text]))
    assert read.equal(given)


def test_a_prefix_goes_inside_a_chats_template():
    tokenizer = byte_tokenizer("Where is Osaka", chat_template=CHAT_TEMPLATE)
    model = model_with(tokenizer)

    def chat(words):
        messages = [{"role": "user", "content": words}]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    fact = Fact("Osaka", chat("Where is {}?"), "Japan")
    wordings = Wordings.of(view_of(model), [fact], Site("mlp", pos=li.SUBJECT[-1]), ["Well. "])
    assert wordings.queries.text == [chat("Where is Osaka?"), chat("Well. Where is Osaka?")]
