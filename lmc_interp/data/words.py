"""Where words begin and end in text, and which tokens hold them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

# Scripts that put no space between words, as the names of their characters begin.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI", "LAO", "KHMER")
# Unicode's categories of opening brackets, opening quotes and currency signs.
_OPENING = ("Ps", "Pi", "Sc")
_LEADING_SIGNS = "#@¿¡"


def whole_words(text: str, words: str) -> range:
    """The characters of the one place at which some words stand in a text."""
    found, words = _places_of(words, text), words.strip()
    if len(found) > 1:
        raise ValueError(
            f"{words!r} is in the prompt {quoted(text)} {len(found)} times. Give more words and "
            "index the span, or ask with a `Fact`, whose {} marks the subject."
        )
    if not found:
        within = ", except within a longer word" if words and words in text else ""
        raise ValueError(f"{words!r} is not in the prompt {quoted(text)}{within}.")
    return found[0]


def has_words(text: str, words: str) -> bool:
    """Whether some words stand in a text, other than within longer ones."""
    return bool(_places_of(words, text))


def as_written_after(prompt: str, answer: str) -> str:
    """An answer with the space before it that a writer would put there, if any."""
    is_word = answer[:1].isalnum() or (
        any(map(str.isalnum, answer)) and (_opens(answer[0]) or answer[0] == '"')
    )
    return f" {answer}" if is_word and not runs_on(prompt) else answer


def runs_on(prompt: str) -> bool:
    """Whether the next word follows a prompt without a space."""
    last, before = prompt[-1:] or " ", prompt[-2:-1] or " "
    if last in "\"'`*":  # These open and close alike.
        return before.isspace() or _opens(before) or before in ":=*"
    if unicodedata.category(last) == "Sc":  # In "5€" it closes.
        return not before.isdigit()
    if last == "#":  # And in "C#".
        return not before.isalnum()
    return last.isspace() or last in "/-" or _opens(last) or _is_unspaced(last)


def token_offsets(tokenizer: Any, text: str, tokens: Sequence[int]) -> list[range]:
    """The characters of a text that each of its tokens holds. A BOS that was added holds none."""
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    own, offsets = encoded["input_ids"], encoded.get("offset_mapping")
    for start in range(len(tokens) - len(own) + 1) if offsets else ():
        if list(tokens[start : start + len(own)]) == own:
            added_after = len(tokens) - start - len(own)
            return [range(0)] * start + [range(*o) for o in offsets] + [range(0)] * added_after
    raise ValueError(f"The tokenizer does not say which tokens hold which words of {quoted(text)}.")


def decoded_offsets(tokenizer: Any, tokens: Sequence[int]) -> tuple[str, list[range]]:
    """The text of token ids, and the characters that each holds."""
    starts = tokenizer.batch_decode([tokens[:count] for count in range(len(tokens) + 1)])
    text = starts[-1]
    # A token may end within a character, which the next one then holds too.
    complete = [len(start.rstrip("\N{REPLACEMENT CHARACTER}")) for start in starts]
    return text, [range(complete[i], len(starts[i + 1])) for i in range(len(tokens))]


def quoted(prompt: str) -> str:
    """A prompt as an error names it."""
    return repr(prompt if len(prompt) <= 160 else f"{prompt[:75]} … {prompt[-75:]}")


def _places_of(words: str, text: str) -> list[range]:
    words = words.strip()
    starts = (
        [match.start() for match in re.finditer(f"(?={re.escape(words)})", text)] if words else []
    )
    return [
        range(start, end)
        for start in starts
        if not _splits_a_word(text, start) and not _splits_a_word(text, end := start + len(words))
    ]


def _splits_a_word(text: str, index: int) -> bool:
    around = text[max(index - 1, 0) : index + 1]
    return len(around) == 2 and around.isalnum() and not any(map(_is_unspaced, around))


def _opens(character: str) -> bool:
    return unicodedata.category(character) in _OPENING or character in _LEADING_SIGNS


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)
