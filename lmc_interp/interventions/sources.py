"""Where a patch's values come from, other than from donors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformer_lens import ActivationCache

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.data.spans import Span
from lmc_interp.descriptions.view import View
from lmc_interp.devices import finest_dtype
from lmc_interp.engine.hooks import padded_offsets, read
from lmc_interp.engine.place import Place, index_tensor
from lmc_interp.engine.planner import execute
from lmc_interp.engine.result import kept_axes, layers_per_query
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import PerQuery, Site


@dataclass(frozen=True, eq=False)
class Mean:
    """The mean activation of some queries. Made by `mean`."""

    over: QueriesLike


def mean(over: QueriesLike) -> Mean:
    """Replace an activation by its mean over these queries, position by position.

    Returns:
        A source for `patch`.
    """
    return Mean(over)


@dataclass(frozen=True, eq=False)
class Table:
    """Values for one place, as [query or 1, column or 1, *features].

    Attributes:
        origin: The queries that the values were read from, if they are known.
        width: Otherwise the width of their batch, if there was one.
    """

    values: Tensor
    origin: Queries | None = None
    is_per_query: bool = False
    width: int | None = None


def from_tensor(tensor: Tensor, places: list[Place]) -> list[Table]:
    """A tensor shaped like the site's recording, or like one token's features, or a scalar."""
    place, kept = places[0], kept_axes(places)
    sizes = {"layer": layers_per_query(places), "pos": 0, **place.axes}
    for axis, index in place.site.indices.items():
        if axis in sizes and axis != "layer" and not isinstance(index, Span):
            sizes[axis] = index_tensor(index).shape[1]
    axes = {"query": 0} | {
        axis: n for (axis, n), keep in zip(sizes.items(), kept, strict=True) if keep
    }
    shape = list(tensor.shape)
    if tensor.ndim <= sum(kept[2:]):
        shape = [1] * (len(axes) - tensor.ndim) + shape
    if len(shape) != len(axes) or any(
        n and m not in (1, n) for m, n in zip(shape, axes.values(), strict=True)
    ):
        expected = ", ".join(f"{axis}={n}" if n else axis for axis, n in axes.items())
        raise ValueError(
            f"A tensor of shape {list(tensor.shape)} does not fit {place.site}. It must be "
            f"[{expected}], or just the features of one token; an axis of size 1 is repeated."
        )
    given = dict(zip(axes, shape, strict=True))
    full = tensor.reshape([given.get(axis, 1) for axis in ("query", *sizes)])
    layers = [full[:, index % full.shape[1]] for index in range(len(places))]
    return [Table(values, is_per_query=len(values) > 1) for values in layers]


def from_cache(view: View, cache: ActivationCache | Mapping[str, Tensor], place: Place) -> Table:
    """The place's part of a cache from `run_with_cache`."""
    if place.point.summands_of is not None:
        raise ValueError("No cache holds the site 'expert'. Give the donors themselves.")
    if place.point.name not in cache.keys():  # noqa: SIM118 - ActivationCache has no __contains__.
        raise ValueError(f"The cache has no {place.point.name}; it was left out of that run.")
    activation, tokens = cache[place.point.name].to(view.device), getattr(cache, "input_ids", None)
    if not getattr(cache, "has_batch_dim", True):
        activation = activation[None]
    shape = activation.movedim(place.point.position_axis, 1).shape
    is_known = tokens is not None and not _may_be_padded(view, torch.atleast_2d(tokens))
    tokens = torch.atleast_2d(tokens) if is_known else torch.zeros(shape[:2], dtype=torch.long)
    owner_graph = getattr(getattr(cache, "model", None), "kg", view.task.vocabulary.kg)
    features = tuple(size or shape[1] for size in place.axes.values())
    if shape != (*tokens.shape, *features) or owner_graph != view.task.vocabulary.kg:
        raise ValueError(
            f"The cached {place.point.name} is of another model or graph, or was cut by pos_slice."
        )
    origin = view.task.queries(tokens) if is_known else Queries(tokens)
    place.check(origin)
    is_token = (view.task.is_token(tokens) if is_known else origin.is_token).cpu()
    if "key" in place.axes and not origin.is_token.equal(is_token):
        raise ValueError("To patch attention from a cache, pad on the left and no further.")
    rows = Rows.of(origin, torch.arange(len(origin)))
    values = read(place, activation, rows, padded_offsets(is_token, rows.width)[None])[0]
    return Table(values, origin if is_known else None, is_per_query=True, width=rows.width)


def _may_be_padded(view: View, tokens: Tensor) -> bool:
    """A cache keeps no mask, and nothing else tells a text's padding from its tokens."""
    pad = getattr(view.task.vocabulary.tokenizer, "pad_token_id", None)
    if pad is None:
        return False
    is_pad = tokens == pad
    at_the_ends = is_pad.cummin(dim=1).values | is_pad.flip(1).cummin(dim=1).values.flip(1)
    return bool((at_the_ends != at_the_ends[0]).any())


def from_mean(view: View, source: Mean, place: Place) -> Table:
    """The place's mean. The variants of a sweep that differ only in features share one run."""
    if isinstance(place.site.indices.get(place.indexed_axis or ""), PerQuery) or place.expert_ids:
        raise ValueError(f"{place.site} selects other features in each query, so has no mean.")
    queries = view.task.queries(source.over)
    if (
        isinstance(place.site.pos, Span)
        and not isinstance(place.site.pos.words, str)
        and place.site.pos.words
    ):
        raise ValueError("A mean takes `SUBJECT` or one span for all queries, not one for each.")
    if place.n_positions(queries).diff().any():
        raise ValueError(
            "A mean over queries of different lengths needs a site with `pos`, and as many "
            "positions in each."
        )
    key = (source, place.point.name, place.site.pos)
    if key not in view.memo:
        whole = replace(place, site=Site(place.point.name, pos=place.site.pos), queries=None)
        pieces = execute(view, queries, [Variant()], 1, [whole], needs_logits=False)
        finest = finest_dtype(view.device)
        total = sum(piece.recorded[whole][0].sum(dim=0, dtype=finest) for piece in pieces)
        view.memo[key] = total / len(queries)
    columns = view.memo[key]
    first_query = torch.zeros(len(columns), dtype=torch.long)
    return Table(place.take(columns, first_query)[None], queries[0])
