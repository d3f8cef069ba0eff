"""The fast way to run a pass: each distinct token state is computed once.

Every token starts as part of the baseline: the run under only what is common to all cells. There
queries share their prefixes, and cells share everything. A token splits off, as a copy, at the
first stage that could change it: one where an action reaches it, or where it attends to a token
that has split. So a variant resumes where it departs from the baseline, at those positions only,
and one that never departs costs nothing.
"""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.architectures.layout import Tree
from lmc_interp.architectures.memory import Memory
from lmc_interp.backends.base import Hook
from lmc_interp.backends.native import NativeBackend
from lmc_interp.backends.rows import Rows
from lmc_interp.engine.hooks import Recorded, acting, recording, targets_of
from lmc_interp.engine.intervention import Action, Cell, Targets
from lmc_interp.engine.passes import AnswerLogits, Pass

Grid = Int[Tensor, "cell row pos"]


def run_shared(job: Pass, backend: NativeBackend) -> tuple[AnswerLogits | None, Recorded]:
    """Run the model stage by stage, on the distinct token states only."""
    return _SharedPass(job).run(backend)


class _SharedPass:
    """The state of a pass between stages.

    Attributes:
        state: One row with the residual of each distinct token; at first, the token ids.
        slots: Which of those each position of each query in each cell is.
        split: Which positions have left the baseline.
        needed: Which positions anything still depends on.
    """

    def __init__(self, job: Pass) -> None:
        self.job, rows = job, job.rows
        self.position = torch.arange(rows.width, device=rows.index.device)
        shape = (len(job.cells), len(rows), rows.width)
        self.common = job.cells[0].common or Cell()
        self.baseline, self.n_baseline = _prefix_ids(rows, self._groups([self.common])[0])
        self.variant, self.n_ids = self._variant_ids()
        self.split = torch.zeros(shape, dtype=torch.bool, device=rows.index.device)
        self.needed = self.position < rows.lengths[:, None]
        self.state = rows.by_position.reshape(1, -1)
        self.slots = (
            torch.arange(self.state.shape[1]).to(self.position).view(shape[1:]).expand(shape)
        )
        self._regroup()

    def run(self, backend: NativeBackend) -> tuple[AnswerLogits | None, Recorded]:
        job, rows = self.job, self.job.rows
        stages = backend.stages
        if not job.needs_logits:
            stages = stages[: 1 + max(place.stage for place in job.record)]
        last_attention = max((i for i, stage in enumerate(stages) if stage.attends), default=-1)
        actions_at: dict[int, list[tuple[int, Action, Tensor]]] = {}
        for number, cell in enumerate(job.cells):
            for action in cell.actions:
                entry = (number, action, action.place.positions(rows))
                actions_at.setdefault(action.place.stage, []).append(entry)

        recorded: Recorded = {}
        unsettled = False
        for index, stage in enumerate(stages):
            actions = actions_at.get(index, [])
            common = [action for action in self.common.actions if action.place.stage == index]
            # A common action could still change this stage's routing.
            memory = None if common else stage.memory
            moved = self._split_reached(memory, actions) if actions else False
            unsettled |= moved
            if stage.attends and unsettled:
                moved, unsettled = self._split_followers() or moved, False
            if index == last_attention + 1:
                self.needed, moved = self._outputs(index), True
            if moved:
                self._regroup()
            hooks = self._acting(common, actions)
            hooks += [
                recording(p, rows, self.slots, recorded) for p in job.record if p.stage == index
            ]
            with backend.attached(hooks):
                self.state = stage.run(self.state, self.layout)
        if not job.needs_logits:
            return None, recorded
        answers = self.slots.gather(2, (rows.lengths - 1).expand(len(job.cells), -1)[..., None])
        logits = backend.model.unembed(self.state[0]).index_select(0, answers.flatten())
        return logits.unflatten(0, answers.shape[:2]), recorded

    def _groups(self, cells: list[Cell]) -> Int[Tensor, "cell row"]:
        """A number that queries share only if they are of one cell, and it changes them alike."""
        rows = self.job.rows
        groups = torch.stack([cell.variants(rows) for cell in cells])
        if not any(cell.actions for cell in cells):
            return groups
        groups = groups * len(cells) + torch.arange(len(cells)).to(groups)[:, None]
        # The length matters because position -1 depends on it.
        return groups * (rows.width + 1) + rows.lengths

    def _variant_ids(self) -> tuple[Grid, int]:
        """The id that each position takes if it splits. Those that change alike still share."""
        cells = self.job.cells
        if not any(cell.actions for cell in cells):
            return self.baseline.expand(len(cells), -1, -1), self.n_baseline
        groups = self._groups(cells)
        distinct, ids = (groups[..., None] * self.n_baseline + self.baseline).unique(
            return_inverse=True
        )
        return ids + self.n_baseline, self.n_baseline + len(distinct)

    def _split_reached(
        self, memory: Memory | None, actions: list[tuple[int, Action, Tensor]]
    ) -> bool:
        """Split the tokens that this stage's actions can change. Says whether there were any."""
        rows, before = self.job.rows, self.split.clone()
        routing = None
        for number, action, positions in actions:
            reached, at = positions >= 0, positions.clamp(min=0)
            idle = action.idle(rows) if self.job.cells[number].is_undisturbed else None
            if idle is not None:
                reached = reached & ~idle
            if memory is not None and (experts := action.only_through(rows)) is not None:
                routing = memory.route(self.state)[2][0] if routing is None else routing
                tokens = self.slots[number].gather(1, at)
                reached = reached & _routed_to(experts, routing, tokens)
            hits = torch.zeros_like(self.baseline).scatter_add_(1, at, reached.long())
            self.split[number] |= hits > 0
        return not self.split.equal(before)

    def _split_followers(self) -> bool:
        """Split the tokens that attend to a split one. Says whether there were any."""
        before, self.split = self.split, self.split.cumsum(dim=2) > 0
        return not self.split.equal(before)

    def _outputs(self, stage: int) -> Bool[Tensor, "row pos"]:
        """The positions that are read from this stage on, when no attention is left."""
        rows = self.job.rows
        wanted = [place.positions(rows) for place in self.job.record if place.stage >= stage]
        positions = torch.cat([rows.lengths[:, None] - 1, *wanted], dim=1)
        return (positions[..., None] == self.position).any(dim=1)

    def _regroup(self) -> None:
        """Make `state` hold each needed id once, copied from where it was until now."""
        width = self.job.rows.width
        ids = self.variant.where(self.split, self.baseline).where(self.needed, self.n_ids)
        # Any position with an id can stand for it; the spare last id collects the unneeded.
        standing_for = ids.new_full((self.n_ids + 1,), -1)
        standing_for.scatter_(0, ids.flatten(), torch.arange(ids.numel(), device=ids.device))
        is_live = standing_for >= 0
        is_live[-1] = False
        chosen = standing_for.masked_select(is_live)
        self.state = self.state[0].index_select(0, self.slots.take(chosen))[None]
        self.slots = (is_live.cumsum(dim=0) - 1).take(ids)
        positions = chosen % width
        earlier = self.slots.view(-1, width).index_select(0, chosen // width)
        itself = torch.arange(len(chosen), device=ids.device)[:, None]
        self.layout = Tree(
            positions[None], earlier.where(self.position < positions[:, None], itself)
        )

    def _acting(
        self, common: list[Action], actions: list[tuple[int, Action, Tensor]]
    ) -> list[tuple[str, Hook]]:
        rows = self.job.rows
        work = [(action, self._everywhere(action)) for action in common]
        work += [
            (action, targets_of(rows, positions, self.slots[n], self.split[n] & self.needed))
            for n, action, positions in actions
        ]
        return acting(work, self.job.donated)

    def _everywhere(self, action: Action) -> Targets:
        """The tokens of all cells that a common action covers, each once."""
        rows = self.job.rows
        positions = action.place.positions(rows)
        first = targets_of(rows, positions, self.slots[0], self.needed)
        tokens = self.slots[:, first.row, positions[first.row, first.column]]
        index = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        chosen = tokens.new_full((self.state.shape[1],), -1)
        chosen.scatter_(0, tokens.flatten(), index.flatten())
        [token] = (chosen >= 0).nonzero(as_tuple=True)
        return Targets(rows, first.row[chosen[token]], first.column[chosen[token]], token)


def _routed_to(
    experts: Int[Tensor, "row n"],
    routing: Int[Tensor, "token k"],
    tokens: Int[Tensor, "row column"],
) -> Bool[Tensor, "row column"]:
    """Whether each of these tokens has one of its row's experts in a slot."""
    n_experts = int(max(experts.max(), routing.max())) + 1
    uses = tokens.new_zeros(len(routing), n_experts, dtype=torch.bool).scatter_(1, routing, True)
    return uses.take(tokens[..., None] * n_experts + experts[:, None]).any(dim=2)


def _prefix_ids(rows: Rows, groups: Int[Tensor, " row"]) -> tuple[Int[Tensor, "row pos"], int]:
    """An id for each distinct prefix within each group of queries, and how many there are."""
    ids, count = [groups], 0
    for tokens in rows.by_position.T:
        distinct, level = (ids[-1] << 32 | tokens).unique(return_inverse=True)
        ids.append(level + count)
        count += len(distinct)
    return torch.stack(ids[1:], dim=1), count
