"""The same queries run again and again with gradients, as the steps of a fit need them."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.twin import Twin
from lmc_interp.descriptions.view import View
from lmc_interp.devices import sent
from lmc_interp.engine.action import Action
from lmc_interp.engine.continuations import Continuations, require_room, split_answers
from lmc_interp.engine.passes import Pass
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.running import run_pass
from lmc_interp.engine.variant import Variant


class Repeated:
    """One pass whose baseline is computed once. Each run resumes where its actions begin.

    Args:
        twin: It has the changed weights of `common`.
        answers: One for each query.
        common: What acts in every run. It may have no donors.
    """

    def __init__(
        self, view: View, twin: Twin, queries: Queries, answers: Answers, common: Variant
    ) -> None:
        index = torch.arange(len(queries))
        self._answers, self._common = answers.tokens, common
        fed = Continuations.fed(self._answers)
        require_room(view.description, queries, fed.shape[1], "its answer")
        rows = Rows.of(queries, index, trimmed=True).continued(fed)
        self._job = Pass(view, twin, rows, [], [], {}, kept={})

    def __call__(
        self, actions: list[Action]
    ) -> tuple[Float[Tensor, " query"], Float[Tensor, "query d_vocab"]]:
        """The log probability of each whole answer, and those of all first tokens."""
        variant = Variant(actions=actions, common=self._common)
        logits, _ = run_pass(replace(self._job, variants=[variant]), gradients=True)
        assert logits is not None
        first, later = split_answers(logits, self._job.rows, self._answers)
        chances = first[0].log_softmax(dim=1, dtype=later.dtype)
        own = chances.gather(1, sent(self._answers[:, :1], chances.device))[:, 0]
        return own + later[0, :, 0], chances
