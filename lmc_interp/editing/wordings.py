"""Each fact's prompt in several contexts, so that an edit does not hang on one of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.data.facts import SLOT, Fact
from lmc_interp.data.queries import Queries
from lmc_interp.data.spans import SUBJECT
from lmc_interp.descriptions.view import View
from lmc_interp.engine.generation import generate
from lmc_interp.engine.place import Place
from lmc_interp.engine.rows import Rows
from lmc_interp.sites import Site

_OPENINGS = ("The", "Therefore", "Because", "I", "You")


@dataclass(frozen=True, eq=False)
class Wordings:
    """The prompts of one fact after those of another. Each fact's first is its bare prompt.

    Attributes:
        positions: Where each is keyed.
        is_shifted: Whether that is the second token, for want of the first. A model parks its
            spare attention on the first token. Its residual is huge and much the same in every
            text, so a write there would be far too large and would change them all.
    """

    queries: Queries
    positions: Int[Tensor, "fact wording"]
    is_shifted: Bool[Tensor, "fact wording"]

    @classmethod
    def of(cls, view: View, facts: Sequence[Fact], site: Site, prefixes: Sequence[str]) -> Wordings:
        """Keyed at a site's position. A graph's queries take no prefixes."""
        is_text = view.task.vocabulary.kg is None
        if is_text:
            opener = _opener_of_a_turn(view.task.vocabulary.tokenizer)
            worded = [_behind(p, fact, opener) for fact in facts for p in ("", *prefixes)]
            queries = view.task.queries(worded)
        else:
            queries = view.task.queries([(fact.head, fact.relation) for fact in facts])
        place = Place(site, view.description.point("blocks.0.hook_resid_post"))
        place.check(queries)
        positions = place.positions(Rows.of(queries, torch.arange(len(queries))))[:, 0]
        is_shifted = (positions == 0) & (queries.lengths > 1) & is_text & view.description.is_causal
        return cls(queries, *(x.view(len(facts), -1) for x in (positions + is_shifted, is_shifted)))

    @property
    def n_each(self) -> int:
        """How many wordings a fact has."""
        return self.positions.shape[1]

    def rows_of(self, facts: Int[Tensor, " n"]) -> Int[Tensor, " row"]:
        """Where some facts' wordings stand in `queries`."""
        return (facts[:, None] * self.n_each + torch.arange(self.n_each)).flatten()

    def averaged(
        self, keys: Float[Tensor, "fact wording hidden"], bare_share: float | None = None
    ) -> Float[Tensor, "fact 2 hidden"]:
        """Each fact's mean key, and the key of its bare prompt if that is shifted, or else zeros.

        Args:
            bare_share: The bare prompt's share of the mean; by default that of any other.
        """
        weights = torch.ones_like(keys[..., 0])
        if bare_share is not None and self.n_each > 1:
            weights[:, 0] = (self.n_each - 1) * bare_share / (1 - bare_share)
        weights = weights * ~self.is_shifted
        weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-9)
        mean = (weights[..., None] * keys).sum(dim=1)
        return torch.stack([mean, keys[:, 0] * self.is_shifted[:, :1]], dim=1)


def key_position(view: View, site: Site) -> Site:
    """The site, by default at the subject's last token in text, and else at the query's last."""
    is_text = view.task.vocabulary.kg is None
    if is_text and isinstance(site.pos, int) and site.pos >= 0:
        raise ValueError(
            f"Prompts get prefixes, so name the position or count from the end: {site}."
        )
    return site if site.pos is not None else site.at(pos=SUBJECT[-1] if is_text else -1)


def sampled_prefixes(view: View, lengths: Sequence[int]) -> list[str]:
    """Beginnings of about so many tokens that the model writes, as ROME and MEMIT use them."""
    openings = [_OPENINGS[number % len(_OPENINGS)] for number in range(len(lengths))]
    if view.task.vocabulary.kg is not None or not view.description.is_causal:
        return [f"{opening}. " for opening in dict.fromkeys(openings)]
    prefixes = []
    for length in dict.fromkeys(lengths):
        starts = [o for o, own in zip(openings, lengths, strict=True) if own == length]
        rests = generate(view, starts, max_new_tokens=length - 1, temperature=1, top_p=0.5)
        prefixes += [f"{start}{rest}. " for start, rest in zip(starts, rests, strict=True)]
    return [prefix.replace(SLOT, "") for prefix in prefixes]


def _behind(prefix: str, fact: Fact, opener: Sequence[str]) -> Fact:
    """The prefix goes within the user's turn of a chat, and behind a BOS that is written out."""
    before_subject, start = fact.relation.partition(SLOT)[0], 0
    for marker in opener:
        if marker and marker in before_subject:
            start = max(start, before_subject.rindex(marker) + len(marker))
    return replace(fact, relation=fact.relation[:start] + prefix + fact.relation[start:])


def _opener_of_a_turn(tokenizer: Any) -> list[str]:
    """What a tokenizer writes just before a text, and its chat template before a user's words."""
    if tokenizer is None or tokenizer.chat_template is None:
        return [getattr(tokenizer, "bos_token", "")]
    first, reply, second = "⟦1⟧", "⟦2⟧", "⟦3⟧"
    turns = zip(("user", "assistant", "user"), (first, reply, second), strict=True)
    chat = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    leads = (reversed(text.partition(content)[0]) for content in (first, second))
    in_both = takewhile(lambda pair: pair[0] == pair[1], zip(*leads, strict=False))
    return [tokenizer.bos_token, "".join(character for character, _ in in_both)[::-1]]
