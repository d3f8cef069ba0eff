"""What each expert adds to the residual, as a point. No model computes that tensor.

It is worked out from what the value matrix is shown, and a change to it is added to the matrix's
product. An expert that a token is not routed to adds zero, so unlike a top-k slot, it can be
compared between any two runs.
"""

from collections.abc import Callable, Sequence
from functools import partial

from jaxtyping import Float
from torch import Tensor, nn

from lmc_interp.descriptions.description import Matrix, Point
from lmc_interp.descriptions.matrices import Shown, by_expert, per_expert
from lmc_interp.modules import weight_at

Function = Callable[[Tensor], Tensor | None]


class Summands:
    """The state of one such point during a call."""

    def __init__(self, root: nn.Module, point: Point) -> None:
        assert point.summands_of is not None
        self.root, self.point, self.matrix = root, point, point.summands_of
        self.inputs: dict[Point, Tensor] = {}
        self.values: Tensor | None = None

    def readers(self) -> Sequence[tuple[Point, Function]]:
        """What must see the matrix's inputs."""
        return [(point, partial(self._keep, point)) for point in self.matrix.inputs]

    def at_the_product(self, function: Function, product: Tensor) -> Tensor | None:
        """The matrix's product after a function has seen the summands."""
        if self.values is None:
            values = _summands(self.root, self.matrix, self.inputs) * self.point.scale
            self.values = values.unflatten(0, product.shape[:2]).to(product)
        if (new := function(self.values)) is None:
            return None
        change, self.values = new - self.values, new
        return product + change.sum(dim=2) / self.point.scale

    def _keep(self, point: Point, activation: Tensor) -> None:
        self.inputs[point], self.values = activation.flatten(end_dim=1), None


def _summands(
    root: nn.Module, matrix: Matrix, inputs: dict[Point, Tensor]
) -> Float[Tensor, "token expert d_model"]:
    shown, weight = Shown.to(matrix, inputs), by_expert(matrix, weight_at(root, matrix.weight.name))
    outputs = per_expert(shown.hidden, shown.ids, weight)
    if matrix.bias is not None:
        outputs = outputs + weight_at(root, matrix.bias).to(outputs.device)[shown.ids]
    outputs = outputs * shown.gates[..., None]
    zeros = outputs.new_zeros(len(outputs), len(weight), outputs.shape[2])
    return zeros.scatter_add(1, shown.ids[..., None].expand_as(outputs), outputs)
