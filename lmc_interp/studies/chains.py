"""Where an edit of a language model must be written for a 2-hop question to follow it."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from lmc_interp.counting import Rate
from lmc_interp.data.facts import Chain, Fact
from lmc_interp.data.spans import SUBJECT, Span
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.corpus import Corpus
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.joint import edit_jointly
from lmc_interp.editing.strength import failures_counted
from lmc_interp.engine.run import run
from lmc_interp.errors import require_count
from lmc_interp.sites import Site
from lmc_interp.studies.tidy import Row, rows, table

POSITIONS: dict[str, Span | int] = {"subject": SUBJECT[-1], "last": -1}
MOST_SCORED = 60

type Tokens = Int[np.ndarray, " fact"]


def chain_map(
    model: Model,
    chains: Iterable[Chain],
    layers: Iterable[int | None],
    *,
    n_facts: int = 30,
    seed: int = 0,
    corpus: Corpus | None = None,
    cache: str | Path | None = None,
) -> pd.DataFrame:
    """Edit each hop of a language model's chains at each layer and token, and see what follows.

    An answer is the likeliest of that hop's tails, by their first tokens. A chain counts if the
    model knows it and both of its facts. It has a shortcut if the model also gives its answer
    without the middle step: "The capital of the Louvre is".

    Args:
        model: A language model.
        chains: Each with its `mention`. New tails are drawn from among them.
        layers: The MLPs to write to, one at a time. None stands for `edit_jointly`'s early layers.
        n_facts: How many facts of a hop are edited together, but at most a quarter of them. Of
            the other facts, up to half are scored and the rest are given to `preserve`.
        seed: Draws the facts and their new tails, which are the same in every cell of the map.
        corpus: As for `edit_jointly`.
        cache: As for `edit_jointly`.

    Returns:
        For each hop, position and layer, these rates. Edits that did not take count too.

        - "direct": edited facts that give their new tail.
        - "follows": chains without a shortcut that give the answer which the edit implies.
        - "follows, with a shortcut": the same of the other chains.
        - "collateral": scored facts whose answer changes.
    """
    require_count("n_facts", n_facts)
    chains, layers = list(dict.fromkeys(chains)), list(layers)
    if not chains or not all(isinstance(chain, Chain) for chain in chains):
        raise TypeError("`chains` takes a list of `Chain`.")
    if view_of(model).task.queries(chains).kg is not None:
        raise ValueError("This study is for language models. On a graph, use `edit_map`.")
    bridges = Quiz.of(model, [chain.first for chain in chains])
    ends = Quiz.of(model, [chain.second for chain in chains])
    knows = bridges.is_right([chain.first for chain in chains])
    knows &= ends.is_right([chain.second for chain in chains])
    knows &= ends.is_right([chain.as_fact for chain in chains])
    known = [chain for chain, is_known in zip(chains, knows, strict=True) if is_known]

    listed: list[Row] = []
    for hop, quiz in ((1, bridges), (2, ends)):
        plan = _plan(hop, known, quiz, ends, n_facts, random.Random(seed))
        if not plan.implied:
            raise ValueError(
                f"The model knows {len(known)} of the {len(chains)} chains, which is too few to "
                f"give hop {hop} a new tail."
            )
        shortcut = ends.is_right([replace(c.second, head=c.first.head) for c in plan.through])
        before = quiz.answers(plan.scored)
        for (position, pos), layer in product(POSITIONS.items(), layers):
            with failures_counted():
                edit = edit_jointly(
                    model,
                    list(plan.edited),
                    [fact.tail for fact in plan.edited.values()],
                    key_at=Site("mlp", layer=layer, pos=pos),
                    preserve=plan.preserved or None,
                    corpus=corpus,
                    cache=cache,
                )
            follows = ends.is_right(plan.implied, edit)
            rates = {
                "direct": Rate.of(quiz.is_right(list(plan.edited.values()), edit)),
                "follows": Rate.of(follows[~shortcut]),
                "follows, with a shortcut": Rate.of(follows[shortcut]),
                "collateral": Rate.of(quiz.answers(plan.scored, edit) != before),
            }
            listed += rows(rates, hop=hop, position=position, layer=layer)
    return table(listed)


@dataclass(frozen=True)
class Quiz:
    """Multiple choice among the tails of one hop's facts."""

    model: Model
    facts: list[Fact]
    token_of: dict[str, int]

    @classmethod
    def of(cls, model: Model, facts: Iterable[Fact]) -> Quiz:
        distinct, task = list(dict.fromkeys(facts)), view_of(model).task
        tokens = task.true_answers(task.queries(distinct)).first_tokens.tolist()
        return cls(model, distinct, {f.tail: t for f, t in zip(distinct, tokens, strict=True)})

    def answers(self, facts: Sequence[Fact], *edits: Edit) -> Tokens:
        choices = np.unique(list(self.token_of.values()))
        logits = run(self.model, [fact.query for fact in facts], *edits).answer_logits
        return choices[logits[:, choices.tolist()].argmax(dim=1).tolist()]

    def is_right(self, facts: Sequence[Fact], *edits: Edit) -> Bool[np.ndarray, " fact"]:
        return self.answers(facts, *edits) == [self.token_of[fact.tail] for fact in facts]

    def tells_apart(self, first: Fact, second: Fact) -> bool:
        return self.token_of[first.tail] != self.token_of[second.tail]


@dataclass(frozen=True)
class Plan:
    """One hop's experiment.

    Attributes:
        edited: Each fact to edit, and what it becomes.
        through: The chains whose answers that changes.
        implied: Each of those as one question, with its new answer.
    """

    edited: dict[Fact, Fact]
    through: list[Chain]
    implied: list[Fact]
    scored: list[Fact]
    preserved: list[Fact]


def _plan(
    hop: int, known: list[Chain], quiz: Quiz, ends: Quiz, n_facts: int, rng: random.Random
) -> Plan:
    def fact_in(chain: Chain) -> Fact:
        return chain.first if hop == 1 else chain.second

    facts = list(dict.fromkeys(map(fact_in, known)))
    edited = {}
    for fact in rng.sample(facts, min(n_facts, len(facts) // 4)):
        alike = (f for f in facts if f.relation == fact.relation and quiz.tells_apart(f, fact))
        if tails := sorted({other.tail for other in alike}):
            edited[fact] = Fact(fact.head, fact.relation, rng.choice(tails))

    seconds = {(chain.second.head, chain.second.relation): chain.second for chain in known}
    through, implied = [], []
    for chain in known:
        if (new := edited.get(fact_in(chain))) is None:
            continue
        end = seconds.get((new.tail, chain.second.relation)) if hop == 1 else new
        if end is not None and ends.tells_apart(end, chain.second):
            through.append(chain)
            implied.append(Fact(chain.first.head, chain.as_fact.relation, end.tail))

    others = [fact for fact in quiz.facts if fact not in edited]
    rng.shuffle(others)
    n_scored = min(MOST_SCORED, len(others) // 2)
    return Plan(edited, through, implied, others[:n_scored], others[n_scored:])
