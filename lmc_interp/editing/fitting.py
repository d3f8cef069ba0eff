"""Values found by gradient steps: what to add at a fact's key so that the model gives its new tail.

Many facts are fitted in one batch, each with a value and a loss of its own. A step reruns only
what follows the key, and only for the facts that are not done.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import log

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from lmc_interp.data.answers import NO_TOKEN, Answers
from lmc_interp.data.facts import SLOT
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.twin import Twin
from lmc_interp.devices import sent_like
from lmc_interp.editing.request import Request
from lmc_interp.editing.wordings import Wordings
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.budget import budget_in_numbers
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.place import Activations, Place
from lmc_interp.engine.planner import PROGRESS_DELAY_SECONDS
from lmc_interp.engine.repeating import Repeated
from lmc_interp.engine.running import twin_for
from lmc_interp.engine.variant import Variant
from lmc_interp.interventions.deltas import Origin, Terms, WeightDelta
from lmc_interp.sites import Site, per_query

Values = Float[Tensor, "fact d_model"]
PerFact = Float[Tensor, " fact"]

SMALL_ENOUGH_LOSS = 0.05
# A forgotten answer is made this unlikely.
FORGOTTEN_PROBABILITY = 1e-4
# Below this many tokens in a batch, matrix products wait for their weights.
_LEAST_TOKENS = 512


@dataclass(frozen=True)
class Objective:
    """How a value is fitted. Lengths are multiples of that of the activation that it is added to.

    Attributes:
        longest: The most that its length may be.
        step: The length of a step along the gradient, which shrinks with the loss. If None, Adam
            takes the steps, as in the reference code of ROME and MEMIT.
        essence: The weight of the KL term that keeps what the model expects after the subject.
        decay: The weight of the value's length, over the activation's squared length.
    """

    steps: int
    longest: float
    step: float | None = None
    essence: float = 0.0
    decay: float = 0.0


MEMIT_OBJECTIVE = Objective(steps=20, longest=0.75, essence=0.0625, decay=0.5)
ROME_OBJECTIVE = replace(MEMIT_OBJECTIVE, longest=4.0)
ADAM_LEARNING_RATE, MOMENTUM = 0.5, 0.5


@dataclass(frozen=True, eq=False)
class Fit:
    """The fit of every fact of a request.

    Attributes:
        point: Where the values are added, at each wording's key.
        sizes: The length of the activation there.
        in_place: For a matrix that loops: each fact's term, but for its value. The value is then
            fitted through that term, and so acts at every use of the matrix.
        preconditioner: What each gradient is multiplied by.
    """

    request: Request
    wordings: Wordings
    point: Point
    sizes: PerFact
    objective: Objective
    in_force: Sequence[Intervention] = ()
    in_place: Terms | None = None
    preconditioner: Float[Tensor, "d_model d_model"] | None = None

    def values(self) -> Values:
        """On the CPU."""
        view = self.request.view
        common = Variant.bind(view, self.in_force)
        values = self.sizes.new_zeros(len(self.sizes), view.description.d_model)
        progress = tqdm(total=len(values), unit="fact", delay=PROGRESS_DELAY_SECONDS, leave=False)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            twin_for(view, common) as twin,
            progress,
        ):
            for facts in self._batches():
                found = _descend(
                    self._losses(facts, twin, common),
                    self.sizes[facts],
                    values[facts],
                    self.objective,
                    self.preconditioner,
                )
                values.data[facts] = found
                progress.update(len(facts))
        return values

    def _batches(self) -> Iterator[Int[Tensor, " n"]]:
        """Facts of about the same length, as many as fit the budget with their gradients."""
        view, each = self.request.view, self.wordings.n_each
        lengths = self.wordings.queries.lengths.view(-1, each).amax(dim=1)
        lengths = lengths + (self.request.new.main.tokens != NO_TOKEN).sum(dim=1) - 1
        n_layers = view.description.n_layers - (self.point.layer or 0)
        per_token = n_layers * (view.description.widest // 2 + 8 * view.description.d_model)
        most_tokens = max(_LEAST_TOKENS, budget_in_numbers(view) // per_token)
        order = lengths.argsort(descending=True, stable=True)
        while len(order):
            count = max(1, most_tokens // (each * int(lengths[order[0]])))
            yield order[:count]
            order = order[count:]

    def _losses(
        self, facts: Int[Tensor, " n"], twin: Twin, common: Variant
    ) -> Callable[[Values, Bool[Tensor, " n"]], PerFact]:
        """From these facts' values to their losses, which are right for the open ones."""
        request, wordings, view = self.request, self.wordings, self.request.view
        queries, positions = (
            wordings.queries[wordings.rows_of(facts)],
            wordings.positions[facts].flatten(),
        )
        owners = torch.arange(len(facts)).repeat_interleave(wordings.n_each)
        answers, n_worded = request.new.main[facts[owners]].tolist(), len(owners)
        n_tokens = torch.tensor([len(answer) for [answer] in answers])
        if self.objective.essence and queries.kg is None:
            subjects = view.task.queries([replace(request.facts[n], relation=SLOT) for n in facts])
            queries, positions = queries + subjects, torch.cat([positions, subjects.lengths - 1])
            owners = torch.cat([owners, torch.arange(len(facts))])
            answers += [[(0,)]] * len(facts)
        run = Repeated(view, twin, queries, Answers.of(answers), common)
        essences: list[Tensor] = []
        site = Site(self.point.name, pos=per_query(positions))

        def actions(values: Values, is_open: Bool[Tensor, " n"]) -> list[Action]:
            if self.in_place is None:
                return [_AddOwn(Place(site, self.point, is_open[owners]), values[owners])]
            terms = replace(self.in_place[facts], values=values)
            delta = WeightDelta(
                origin=Origin.of(view), terms=terms, pos=site.pos, term_of_query=owners
            )
            return delta.actions(view)

        def losses(values: Values, is_open: Bool[Tensor, " n"]) -> PerFact:
            chances, distributions = run(actions(values, is_open))
            chances, now = chances[:n_worded].to(values), distributions[n_worded:]
            to_forget = (chances - log(FORGOTTEN_PROBABILITY)).relu()
            each = to_forget.where(request.forgets[facts[owners[:n_worded]]], -chances / n_tokens)
            total = each.view(len(facts), -1).mean(dim=1)
            if len(now):
                essences[:] = essences or [now.detach()]
                drift = F.kl_div(essences[0], now, reduction="none", log_target=True).sum(dim=1)
                total = total + self.objective.essence * drift.to(total)
            return total + self.objective.decay * values.norm(dim=1) / self.sizes[facts] ** 2

        return losses


def _descend(
    losses_of: Callable[[Values, Bool[Tensor, " n"]], PerFact],
    sizes: PerFact,
    start: Values,
    objective: Objective,
    preconditioner: Float[Tensor, "d_model d_model"] | None,
) -> Values:
    """A fact keeps the value at which its loss was first small enough."""
    values, best = start.clone().requires_grad_(), start.clone()
    is_open, heading = torch.ones(len(start), dtype=torch.bool), torch.zeros_like(start)
    adam = torch.optim.Adam([values], ADAM_LEARNING_RATE)
    # The reference code spends the last of its steps on looking at the loss.
    for _ in range(objective.steps - (objective.step is None)):
        losses = losses_of(values, is_open)
        is_open = is_open & (losses >= SMALL_ENOUGH_LOSS)
        if not is_open.any():
            break
        [values.grad] = torch.autograd.grad(losses[is_open].sum(), values, materialize_grads=True)
        with torch.no_grad():
            if preconditioner is not None:
                values.grad = values.grad @ preconditioner.to(values)
            if objective.step is None:
                adam.step()
            else:
                heading = MOMENTUM * heading + F.normalize(values.grad, dim=1)
                length = objective.step * sizes * losses.clamp(max=1).sqrt()
                values -= length[:, None] * F.normalize(heading, dim=1)
            room = objective.longest * sizes / values.norm(dim=1).clamp(min=1e-30)
            values *= room.clamp(max=1)[:, None]
            best[is_open] = values[is_open]
    return best


@dataclass(frozen=True, eq=False)
class _AddOwn(Action):
    values: Float[Tensor, "query d_model"]

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        return old + sent_like(self.values[targets.query], old)
