"""Which shortcuts give a model's own results. Each is tried once, on a few tokens."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.trial import TRIAL_TOKENS, agree, checking, holds, trial_tokens
from lmc_interp.descriptions.view import View
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.call_pass import run_call
from lmc_interp.engine.digest import SCORES, Digest
from lmc_interp.engine.passes import Outcome, Pass, Shortcuts
from lmc_interp.engine.place import Activations
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.resumed_pass import run_resumed
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.tree_pass import run_tree
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import Site

_ALL = Shortcuts(
    stops_early=True, unembeds_answers=True, narrows_head=True, resumes=True, shares_tokens=True
)
_CHECKED: WeakKeyDictionary[Description, Shortcuts] = WeakKeyDictionary()


def shortcuts_of(view: View) -> Shortcuts:
    """Those that agree with the model's own `forward`. Nobody's hooks may be on the model."""
    description = view.description
    if description.is_trusted:
        return _ALL
    if description not in _CHECKED:
        with checking(view.device):  # On a twin, which no `applied` block acts on.
            _CHECKED[description] = _tried(replace(view, root=view.twin().root, memo={}))
    return _CHECKED[description]


@dataclass(frozen=True, eq=False)
class _Reverse(Action):
    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        return old.flip(-1)


def _tried(view: View) -> Shortcuts:
    try:
        job = _trial_pass(view)
    except ValueError:  # Its residual is no site, as in a model that keeps several.
        return Shortcuts(stops_early=True)
    expected, _ = run_call(job, Shortcuts())

    def is_right(outcome: Outcome) -> bool:
        assert outcome[0] is not None
        assert expected is not None
        return all(
            map(agree, outcome[0].flatten(end_dim=1), expected.flatten(end_dim=1), strict=True)
        )

    found = Shortcuts(stops_early=True, unembeds_answers=True)
    if view.description.head is None or not holds(lambda: is_right(run_call(job, found))):
        found = replace(found, unembeds_answers=False)
    # Variants that share a call skip fewer layers than those that have one each.
    resuming, apart = replace(found, resumes=True), replace(job, most_rows=len(job.rows))
    return replace(
        found,
        narrows_head=found.unembeds_answers and holds(lambda: _narrows(job, found, expected)),
        resumes=holds(lambda: all(is_right(run_resumed(each, resuming)) for each in (job, apart))),
        shares_tokens=bool(view.description.stages) and holds(lambda: is_right(run_tree(job))),
    )


def _narrows(job: Pass, found: Shortcuts, expected: Tensor | None) -> bool:
    """Whether some tokens' logits, spread over the vocabulary, come out as they do among all."""
    assert expected is not None
    # Downwards, so that no token stands in its own column, where a mask by id would pass.
    tokens = torch.linspace(expected.shape[-1] - 1, 0, 32).long()
    queries = job.rows.queries[job.rows.scored[0]]
    digest = Digest(job.view.task, queries, tokens.expand(len(queries), -1), False, False)
    digested, _ = run_call(replace(job, digest=digest), replace(found, narrows_head=True))
    assert digested is not None
    return agree(digested[..., SCORES].to(expected), expected[..., tokens])


def _trial_pass(view: View) -> Pass:
    """Two queries with a common start, changed early in the model and late, and continued."""
    description, vocabulary = view.description, view.task.vocabulary
    tokens = trial_tokens(description, torch.device("cpu"))
    tokens[1, 1:3] = tokens[0, :2]
    if description.padding is not None:
        tokens[1, 0] = vocabulary.pad
    both = torch.arange(2)
    rows = Rows.of(vocabulary.like(tokens), both)
    if description.is_causal and tokens.shape[1] == TRIAL_TOKENS:
        rows = Rows.of(vocabulary.like(tokens[:, :-1]), both).continued(tokens[:, -1:])
    layers = {0, description.n_layers // 2, description.n_layers - 1}
    sites = [Site("resid_pre", layer=layer, pos=-2) for layer in sorted(layers)]
    variants = [Variant(actions=[_Reverse(*places_of(description, site))]) for site in sites]
    return Pass(view, view.twin(), rows, variants, [], {})
