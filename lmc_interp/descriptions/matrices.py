"""A value matrix in any of its forms, seen as experts: an MLP is one expert with all the weight."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.descriptions.description import Matrix, Point


@dataclass(frozen=True, eq=False)
class Shown:
    """What some tokens show to a value matrix, in each of their top-k slots."""

    hidden: Float[Tensor, "token slot row"]
    ids: Int[Tensor, "token slot"]
    gates: Float[Tensor, "token slot"]

    @classmethod
    def to(cls, matrix: Matrix, inputs: Mapping[Point, Tensor]) -> Shown:
        """From the activations at the matrix's inputs, each as [token, ...]."""
        if matrix.ids is None or matrix.gates is None:
            assert matrix.hidden is not None
            hidden = inputs[matrix.hidden][:, None]
            gates = torch.ones_like(hidden[..., 0])
            return cls(hidden, torch.zeros_like(gates, dtype=torch.long), gates)
        gates = inputs[matrix.gates]
        hidden = (
            torch.ones_like(gates[..., None]) if matrix.hidden is None else inputs[matrix.hidden]
        )
        return cls(hidden, inputs[matrix.ids], gates)

    def times(
        self,
        experts: Int[Tensor, "*token term"],
        keys: Float[Tensor, "*token term row"],
        values: Float[Tensor, "*token term d_model"],
    ) -> Float[Tensor, "token d_model"]:
        """What the matrix's product gains if each expert's rows gain key ⊗ value."""
        match = self.hidden.to(keys) @ keys.mT
        match = match * self.gates[..., None] * (self.ids[..., None] == experts[..., None, :])
        return (match.sum(dim=1, keepdim=True).to(values) @ values)[:, 0]


def by_expert(matrix: Matrix, weight: Tensor) -> Float[Tensor, "expert row d_model"]:
    """A view of the matrix's parameter, or of a copy of it, in the routed form."""
    weight = weight.mT if matrix.weight.is_transposed else weight
    if matrix.ids is None:
        return weight[None]
    return weight[:, None] if matrix.hidden is None else weight


def per_expert(
    x: Float[Tensor, "token slot d_in"],
    ids: Int[Tensor, "token slot"],
    weight: Float[Tensor, "expert d_in d_out"],
) -> Float[Tensor, "token slot d_out"]:
    """Each slot's vector times the matrix of the expert that it holds."""
    experts, order = ids.flatten().sort(stable=True)
    used, counts = experts.unique_consecutive(return_counts=True)
    groups = x.flatten(end_dim=1)[order].to(weight).split(counts.tolist())
    products = [rows @ weight[expert] for rows, expert in zip(groups, used.tolist(), strict=True)]
    return torch.cat(products).to(x.device)[order.argsort()].unflatten(0, ids.shape)
