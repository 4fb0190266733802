"""Rules for the ops that take indices. Each also says whether one is out of range."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.torch.lowering import CHECKING, COPIES, Checked, Site, convert, rule
from tilewise.frontends.torch.views import assigned
from tilewise.ir.dtypes import INT32, INT64, carrier
from tilewise.ops.along.registry import along
from tilewise.ops.along.rows import to
from tilewise.ops.along.sizes import size
from tilewise.ops.definitions import where
from tilewise.ops.movement.gathers import BESIDE, TRUSTED, gather
from tilewise.ops.traced import Traced, as_traced

_NONE, _MEAN = 0, 1


def _any_outside(index: Traced, length: Traced, from_the_end: bool = False) -> Traced:
    if index.dtype not in (INT32, INT64):
        raise UnsupportedError("it takes a mask")
    wide = to(index, INT64)
    return along("any", (wide < (-length if from_the_end else 0)) | (wide >= length))


def _taken(x: Traced, index: Traced, dim: int, place: int | None) -> Checked:
    found = gather("take", x, [index], [dim], place, TRUSTED)
    return Checked(found, _any_outside(index, size(x, dim)))


def _require_axes(site: Site, *places: int) -> None:
    if not all(map(site.rank, places)):
        raise UnsupportedError("an operand has no axis")


@rule("embedding", kind=COPIES)
def _embedding(site: Site, weight: Traced, index: Traced, *_: Any) -> Checked:
    return _taken(weight, index, 0, None)


@rule("index_select", kind=COPIES)
def _index_select(site: Site, x: Traced, dim: int, index: Traced) -> Checked:
    _require_axes(site, 0)
    return _taken(x, np.reshape(index, -1), dim % site.rank(), None)  # type: ignore[arg-type]


@rule("gather", kind=COPIES)
def _gather(site: Site, x: Traced, dim: int, index: Traced, *_: Any) -> Checked:
    """Along its other axes, the index may be shorter than the tensor."""
    _require_axes(site, 0, 2)
    dim %= site.rank()
    box = (slice(None if axis == dim else size(index, axis)) for axis in range(site.rank()))
    return _taken(x[tuple(box)], index, dim, BESIDE)


@rule("index.Tensor", kind=COPIES)
def _index(site: Site, x: Traced, indices: Sequence[Traced | None]) -> Checked:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    checks = [_any_outside(index, size(x, axis), True) for axis, index in given.items()]
    are_neighbours = max(given) - min(given) < len(given)
    found = gather("take", x, [*given.values()], [*given], None if are_neighbours else 0, TRUSTED)
    return Checked(found, reduce(operator.or_, checks))


def _scattered(adds: bool, site: Site, x: Traced, dim: int, index: Traced, source: Any) -> Checked:
    """With one index for each row, as in the gradient of a row's maximum, no two writes meet."""
    _require_axes(site, 0, 2)
    dim %= site.rank()
    if (site.shapes[2] or ())[dim] != 1:
        raise UnsupportedError("it has several indices for a row")
    box = [slice(size(index, axis)) for axis in range(site.rank())]
    region = (*box[:dim], slice(None), *box[dim + 1 :])
    rows = x[region]
    new = convert(source[tuple(box)] if site.rank(3) else source, site.dtype)
    is_hit = along("position", rows, axes=(dim,)) == index
    changed = assigned(x, region, where(is_hit, rows + new if adds else new, rows))
    return Checked(changed, _any_outside(index, size(x, dim)))


rule("scatter.src", "scatter.value", kind=COPIES)(partial(_scattered, False))
rule("scatter_add.default", kind=COPIES)(partial(_scattered, True))


def _weights_of(site: Site, target: Traced, weight: Traced | None) -> Traced:
    if weight is None:
        return to(as_traced(1.0), carrier(site.dtype))
    return to(gather("take", weight, [target], [0], None, TRUSTED), carrier(site.dtype))


def _require_batch(site: Site, place: int, target: Traced) -> None:
    if site.rank(place) != 2 or target.dtype != INT64:
        raise UnsupportedError("it takes a batch, with targets in int64")


@rule("nll_loss_forward")
def _likelihood_loss(
    site: Site, x: Traced, target: Traced, weight: Traced | None, reduction: int, ignored: int
) -> Checked:
    _require_batch(site, 0, target)
    counts = target != ignored
    known = where(counts, target, 0)
    picked, is_bad = _taken(x, known[:, None], 1, BESIDE)
    weights = _weights_of(site, known, weight)
    losses = where(counts, -picked[:, 0] * weights, 0)
    if reduction == _NONE:
        return Checked((losses, convert(0, site.dtype)), is_bad)
    loss, total = along("sum", losses), along("sum", where(counts, weights, 0))
    return Checked((loss / total if reduction == _MEAN else loss, total), is_bad)


@rule("nll_loss_backward")
def _likelihood_loss_backward(
    site: Site,
    g: Traced,
    x: Traced,
    target: Traced,
    weight: Traced | None,
    reduction: int,
    ignored: int,
    total: Traced,
) -> Checked:
    _require_batch(site, 1, target)
    counts = target != ignored
    known = where(counts, target, 0)
    share = convert(g / total, site.dtype) if reduction == _MEAN else g
    gradient = np.reshape(-share * _weights_of(site, known, weight), (-1, 1))
    is_target = along("position", x, axes=(1,)) == where(counts, target, -1)[:, None]
    return Checked(where(is_target, gradient, 0), _any_outside(known, size(x, 1)))


CHECKING.update(
    f"aten.{name}"
    for name in (
        *("embedding", "index_select", "gather", "index.Tensor"),
        *("nll_loss_forward", "nll_loss_backward"),
        *("scatter.src", "scatter.value", "scatter_add.default"),
    )
)
