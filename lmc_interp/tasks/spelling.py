"""The tokens of an answer, as it would be written after its prompt."""

from typing import Any

from lmc_interp.data.answers import Answers
from lmc_interp.data.queries import Queries
from lmc_interp.data.words import as_written_after, quoted
from lmc_interp.tasks.task import Names

# Enough of a prompt to decide how what follows it is written and split.
ENDING_TOKENS = 8
_ALWAYS_RUNS_ON = tuple("([{“‘/-")
# What seldom merges with a word. One that a tokenizer drops is no use: the word would get a space.
_NEUTRAL_ENDINGS = ("\n", "a", "=")


def spelled_answers(names: Names, after: Queries, mask_token: int | None) -> Answers:
    """Each name's tokens. An answer that is read at a mask token is written as after any word."""
    endings = after[:, -ENDING_TOKENS:].text
    if mask_token is not None:
        has_mask = (after.tokens == mask_token).any(dim=1).tolist()
        endings = ["a" if masked else end for masked, end in zip(has_mask, endings, strict=True)]
    spelled: dict[tuple[str, str], tuple[int, ...]] = {}
    for row, (own, ending) in enumerate(zip(names, endings, strict=True)):
        for name in own:
            if (ending, name) not in spelled:
                spelled[ending, name] = _tokens(after.tokenizer, ending, name)
            if not spelled[ending, name]:
                raise ValueError(
                    f"The answer {name!r} cannot be tokenised after {quoted(after[row].text[0])}: "
                    "it is empty, has an unknown token, or shares a token with the prompt's end. "
                    "Move the boundary between the two, or give the answer as a token id."
                )
    listed = zip(names, endings, strict=True)
    return Answers.of([list(dict.fromkeys(spelled[end, n] for n in own)) for own, end in listed])


def _tokens(tokenizer: Any, ending: str, name: str) -> tuple[int, ...]:
    """Empty if the name cannot follow this ending."""
    written = as_written_after(ending, name)
    # A prompt that ends in a space or a bracket keeps it as a token, though the two would merge.
    stays_apart = ending[-1:].isspace() or ending.endswith(_ALWAYS_RUNS_ON)
    for context in (ending, *_NEUTRAL_ENDINGS) if stays_apart else (ending,):
        before, both = tokenizer([context, context + written], add_special_tokens=False).input_ids
        if both[: len(before)] == before and (before or context is ending):
            tokens = tuple(both[len(before) :])
            is_unknown = tokenizer.unk_token_id in tokens and tokenizer.unk_token not in name
            return () if is_unknown else tokens
    return ()
