"""Text as people write it, with real tokenizers on tiny models."""

from functools import cache

import pytest
import torch
from transformers import AutoTokenizer

import lmc_interp as li
from lmc_interp import SUBJECT, Fact, Site, patch
from lmc_interp.descriptions.views import view_of
from tests.families import tiny_model
from tests.helpers import GPT2, SMOL, close, differ

pytestmark = pytest.mark.download

SENTENCEPIECE = "google-t5/t5-small"
CHAT = [{"role": "user", "content": "Where is the Taj Mahal?"}]


@cache
def with_tokenizer(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=128)
    return li.wrap(model, tokenizer)


def last_logits(model, tokens):
    with torch.no_grad():
        return model.model(torch.tensor([tokens])).logits[:, -1]


@pytest.mark.parametrize(
    ("name", "prompt", "answer", "whole"),
    [
        (GPT2, "The Taj Mahal is in", "Uttar Pradesh", "The Taj Mahal is in Uttar Pradesh"),
        (GPT2, "It is in", " Agra", "It is in Agra"),
        (GPT2, 'The opposite of "yes" is "', "no", 'The opposite of "yes" is "no'),
        (GPT2, 'He said "yes"', "and", 'He said "yes" and'),
        (GPT2, "One dollar is written as $", "1", "One dollar is written as $1"),
        (GPT2, "日本の首都は", "東京", "日本の首都は東京"),
        (GPT2, "That is all", ".", "That is all."),
        (SMOL, "It was in", "1984", "It was in 1984"),
        (SMOL, "Answer:\n", "Paris", "Answer:\nParis"),
    ],
)
def test_an_answer_is_the_continuation_as_it_would_be_written(name, prompt, answer, whole):
    model = with_tokenizer(name)
    tokens, start = model.tokenizer(whole).input_ids, len(model.tokenizer(prompt).input_ids)
    steps = range(start, len(tokens))
    expected = sum(last_logits(model, tokens[:n]).log_softmax(1)[:, tokens[n]] for n in steps)
    close(li.score(model, prompt, metric=li.log_probability(answer)), expected, 1e-3)


def test_sentencepiece_gets_no_second_space():
    model = with_tokenizer(SENTENCEPIECE)
    prompts = model.tokenizer(["It is", "It is ", "It is ("], add_special_tokens=False)
    answers = view_of(model).task.answers([["5"]] * 3, li.queries(model, prompts))
    pieces = [model.tokenizer.convert_ids_to_tokens(list(own)) for [own] in answers.tolist()]
    assert pieces == [["▁5"], ["▁5"], ["5"]]
    dollar = model.tokenizer("It costs $", add_special_tokens=False)
    with pytest.raises(ValueError, match="shares a token with the prompt's end"):
        li.score(model, dollar, metric=li.probability("50"))


@pytest.mark.parametrize(
    ("query", "pos", "expected"),
    [
        (Fact("India", "Unlike Indiana, {} is located in", "Asia"), SUBJECT, [3]),
        ("Unlike Indiana, India is located in", li.span("India"), [3]),
        ("<|endoftext|>The text is", li.span("text"), [2]),
        (Fact("Yahoo!", "{}'s founder is", "Jerry Yang"), SUBJECT, [0, 1, 2]),
        (Fact("東京", "{}は", "日本"), SUBJECT, [0, 1, 2, 3]),
    ],
)
def test_a_subject_is_its_own_words(query, pos, expected):
    assert list(pos.ranges(li.queries(with_tokenizer(GPT2), query))[0]) == expected


def test_chat_messages_go_through_the_template():
    model = with_tokenizer(SMOL)
    started = [*CHAT, {"role": "assistant", "content": "It is in"}]
    apply = model.tokenizer.apply_chat_template
    tokens = [
        apply(CHAT, add_generation_prompt=True).input_ids,
        apply(started, continue_final_message=True).input_ids,
    ]
    expected = torch.cat([last_logits(model, own) for own in tokens])
    close(li.run(model, [CHAT, started]).answer_logits, expected, 1e-4)
    close(li.run(model, CHAT).answer_logits, expected[:1], 1e-4)
    trace = li.causal_trace(model, [CHAT, started], subject="Taj Mahal")
    close(trace.sel(layer=2, pos="last token").values, trace["clean"].values, 1e-6)
    with pytest.raises(ValueError, match="no chat template"):
        li.run(with_tokenizer(GPT2), CHAT)


def test_a_pad_token_at_the_end_is_a_token():
    model = with_tokenizer(SMOL)
    tokens = model.tokenizer("Hi there<|im_end|>").input_ids
    assert tokens[-1] == model.tokenizer.pad_token_id
    close(li.run(model, torch.tensor(tokens)).answer_logits, last_logits(model, tokens), 1e-4)
    silence = li.ablate(Site("mlp", layer=1, pos=-1))
    with li.applied(model, silence):
        applied = last_logits(model, tokens)
    close(applied, li.run(model, "Hi there<|im_end|>", silence).answer_logits, 1e-4)
    differ(applied, last_logits(model, tokens))


def test_on_a_bridge_too_padding_is_what_a_mask_says(gpt2):
    prompts, end = ["Hello", "It is a very long way to"], "Hi there<|endoftext|>"
    batch = gpt2.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    alone = li.run(gpt2, torch.tensor(gpt2.tokenizer("Hello").input_ids))
    assert li.run(gpt2, batch).names[0] == alone.names[0]
    masked = li.queries(gpt2, batch.input_ids, mask=batch.attention_mask)
    close(li.run(gpt2, masked).answer_logits[:1], alone.answer_logits, 1e-3)
    with torch.no_grad():
        logits, cache = gpt2.run_with_cache(end)
        close(li.run(gpt2, gpt2.to_tokens(end)).answer_logits, logits[:, -1], 1e-3)
        last = Site("resid", layer=-1, pos=-1)
        close(li.run(gpt2, "Hi there you", patch(last, cache)).answer_logits, logits[:, -1], 1e-3)
        with li.applied(gpt2, patch(last, "Hi there you")):
            close(gpt2(end)[:, -1], li.run(gpt2, "Hi there you").answer_logits, 1e-3)
