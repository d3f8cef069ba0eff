"""A pass in which each distinct token state is computed once, for models that come in stages.

Every token starts as part of the baseline. It splits off, as a copy, at the first stage that could
change it: one where an action reaches it, or where it attends to a token that has split. So a
variant resumes where it departs from the baseline, at those positions only, and one that never
departs costs nothing.
"""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.descriptions.attaching import Hook, attach
from lmc_interp.devices import sent
from lmc_interp.engine.action import Action, Targets
from lmc_interp.engine.hooks import Recorded, acting, recording, targets_of
from lmc_interp.engine.passes import Outcome, Pass
from lmc_interp.engine.token_tree import TokenTree


@dataclass(frozen=True)
class _Planned:
    """An action of one variant, with the positions that it selects."""

    variant: int
    action: Action
    positions: Int[Tensor, "row column"]


def run_tree(job: Pass) -> Outcome:
    """Run the model stage by stage, on the distinct token states only."""
    # Each point is reached once, so its hooks can stay till the end.
    with ExitStack() as detaching:
        return _run_stages(job, detaching)


def _run_stages(job: Pass, detaching: ExitStack) -> Outcome:
    rows, description = job.rows, job.view.description
    stages = description.stages
    if not job.needs_logits:
        stages = stages[: 1 + max(place.point.stage for place in job.record)]
    last_attention = max((i for i, stage in enumerate(stages) if stage.attends), default=-1)
    by_stage: dict[int, list[_Planned]] = {}
    for number, variant in enumerate(job.variants):
        for action in variant.actions:
            planned = _Planned(number, action, action.place.positions(rows))
            by_stage.setdefault(action.place.point.stage, []).append(planned)

    scored_row, step = rows.scored
    scored_position = rows.lengths[scored_row] - 1 + step
    common_actions = job.common.actions
    tree = TokenTree(rows, job.variants, job.common, job.view.device)
    recorded: Recorded = {}
    has_followers_left = False
    for index, stage in enumerate(stages):
        own = by_stage.get(index, [])
        common = [action for action in common_actions if action.place.point.stage == index]
        has_changed = False
        if own or (stage.attends and has_followers_left):
            before = tree.split.clone()
            # A common action could still change this stage's routing.
            _split_reached(job, tree, own, None if common else stage.router)
            if stage.attends:
                tree.split_followers()
            has_changed = not tree.split.equal(before)
            has_followers_left = not stage.attends and (has_followers_left or has_changed)
        if index == last_attention + 1:  # From here on, no token affects another.
            read = [p.positions(rows) for p in job.record if p.point.stage >= index]
            tree.need_only((scored_row, scored_position), read)
        if has_changed or index == last_attention + 1:
            tree.regroup()
        hooks = _acting(job, tree, common, own) if own or common else []
        hooks += [
            recording(p, rows, tree.offsets, recorded) for p in job.record if p.point.stage == index
        ]
        if hooks:
            attach(detaching, job.twin, hooks, tree.state.shape[:2])
        tree.state = getattr(job.twin.to_call(stage.module), stage.method)(tree.state, tree.layout)
    if not job.needs_logits:
        return None, recorded
    tokens = sent(tree.offsets[:, scored_row, scored_position].flatten(), tree.state.device)
    assert description.head is not None
    answers = job.twin.to_call(description.head)(tree.state[0]).index_select(0, tokens)
    if job.digest is not None:
        answers = job.digest[torch.arange(len(scored_row)).repeat(len(job.variants))].of(answers)
    return answers.unflatten(0, (len(job.variants), -1)), recorded


def _split_reached(job: Pass, tree: TokenTree, own: list[_Planned], router: str | None) -> None:
    """Split the tokens that a stage's actions can change."""
    rows, routing = job.rows, None
    for planned in own:
        reached = job.variants[planned.variant].reached(planned.action, rows)
        positions = planned.positions.clamp(min=0)
        if router is not None and (experts := planned.action.only_through(rows)) is not None:
            if routing is None:
                routing = job.twin.to_call(router).route(tree.state.detach())[2][0].cpu()
            tokens = tree.offsets[planned.variant].gather(1, positions)
            reached = reached & _routed_to(experts, routing, tokens)
        tree.split_at(planned.variant, positions, reached)


def _acting(job: Pass, tree: TokenTree, common: list[Action], own: list[_Planned]) -> list[Hook]:
    work = [(action, _in_every_variant(job, tree, action)) for action in common]
    for planned in own:
        offsets, among = tree.offsets[planned.variant], tree.split[planned.variant] & tree.needed
        targets = targets_of(job.rows, planned.positions, offsets, among)
        # Writing a shared token several times is harmless, but each write would get its gradient.
        work.append(
            (planned.action, _each_once(targets, tree) if torch.is_grad_enabled() else targets)
        )
    return acting(work, job.donated)


def _in_every_variant(job: Pass, tree: TokenTree, action: Action) -> Targets:
    """The tokens of all variants that a common action covers."""
    positions, count = action.place.positions(job.rows), len(job.variants)
    first = targets_of(job.rows, positions, tree.offsets[0], tree.needed)
    tokens = tree.offsets[:, first.row, positions[first.row, first.column]].flatten()
    return _each_once(
        Targets(job.rows, first.row.repeat(count), first.column.repeat(count), tokens), tree
    )


def _each_once(targets: Targets, tree: TokenTree) -> Targets:
    """One target for each token, of the several that queries with a shared prefix give."""
    stand_in = targets.token.new_full((tree.state.shape[1],), -1)
    stand_in.scatter_(0, targets.token, torch.arange(len(targets.token)))
    [token] = (stand_in >= 0).nonzero(as_tuple=True)
    return Targets(
        targets.rows, targets.row[stand_in[token]], targets.column[stand_in[token]], token
    )


def _routed_to(
    experts: Int[Tensor, "row n"],
    routing: Int[Tensor, "token k"],
    tokens: Int[Tensor, "row column"],
) -> Bool[Tensor, "row column"]:
    """Whether each of these tokens has one of its row's experts in a slot."""
    n_experts = int(max(experts.max(), routing.max())) + 1
    uses = tokens.new_zeros(len(routing), n_experts, dtype=torch.bool).scatter_(1, routing, True)
    return uses.take(tokens[..., None] * n_experts + experts[:, None]).any(dim=2)
