"""Rules for the ops that only rearrange. A symbolic size among their arguments is traced."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.torch.lowering import COPIES, VIEWS, Site, constant, convert, rule
from tilewise.ir.dtypes import INT64
from tilewise.ops.along.registry import along, describe
from tilewise.ops.along.sizes import size
from tilewise.ops.movement.reshaping import along_axis
from tilewise.ops.movement.views import written_through
from tilewise.ops.traced import Traced, as_traced


@rule("alias", "detach", kind=VIEWS)
def _same(site: Site, x: Any) -> Any:
    return x


@rule("view.default", "_unsafe_view", kind=VIEWS)
def _reshape(site: Site, x: Any, shape: Sequence[int]) -> Any:
    return np.reshape(x, shape)


@rule("permute", kind=VIEWS)
def _permute(site: Site, x: Any, dims: Sequence[int]) -> Any:
    return np.transpose(x, dims)


@rule("t", kind=VIEWS)
def _matrix_transpose(site: Site, x: Any) -> Any:
    return np.transpose(x)


@rule("transpose", kind=VIEWS)
def _transpose(site: Site, x: Any, first: int, second: int) -> Any:
    return np.swapaxes(x, first, second) if site.rank() else x


@rule("unsqueeze", kind=VIEWS)
def _unsqueeze(site: Site, x: Any, dim: int) -> Any:
    return np.expand_dims(x, dim)


@rule("squeeze", kind=VIEWS)
def _squeeze(site: Site, x: Any, dims: Sequence[int] | int | None = None) -> Any:
    if not (shape := site.shapes[0]):
        return x
    asked = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
    return np.squeeze(x, tuple(dim for dim in asked if shape[dim] == 1))


@rule("expand", kind=VIEWS)
def _expand(site: Site, x: Any, shape: Sequence[int], implicit: bool) -> Any:
    sizes = [length if isinstance(length, Traced) else abs(length) for length in shape]
    return np.broadcast_arrays(x, _full(site, sizes, 0))[0]


@rule("select", kind=VIEWS)
def _select(site: Site, x: Any, dim: int, index: int) -> Any:
    return x[along_axis(dim, index)]


@rule("slice", kind=VIEWS)
def _slice(site: Site, x: Any, dim: int, start: int | None, stop: int | None, step: int) -> Any:
    return x[along_axis(dim, slice(start, stop, step))]


@rule("split_with_sizes", kind=VIEWS)
def _pieces(site: Site, x: Any, sizes: Sequence[int], dim: int) -> Any:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return tuple(x[along_axis(dim, slice(*pair))] for pair in edges)


@rule("split.Tensor", kind=VIEWS)
def _equal_pieces(site: Site, x: Any, width: int, dim: int) -> Any:
    if (length := (site.shapes[0] or ())[dim]) is None:
        raise UnsupportedError("the number of its pieces is not a constant")
    return _pieces(site, x, [width] * -(-length // constant(width, "width")), dim)


@rule("cat", kind=COPIES)
def _concatenate(site: Site, parts: Sequence[Any], dim: int) -> Any:
    return np.concatenate([convert(part, site.dtype) for part in parts], dim)


@rule("slice_backward", kind=COPIES)
def _unslice(site: Site, g: Any, shape: Sequence[int], dim: int, *bounds: int) -> Any:
    return _scattered(site, g, shape, dim, slice(*bounds))


@rule("select_backward", kind=COPIES)
def _unselect(site: Site, g: Any, shape: Sequence[int], dim: int, index: int) -> Any:
    return _scattered(site, g, shape, dim, index)


def _scattered(site: Site, g: Any, shape: Sequence[int], dim: int, index: int | slice) -> Any:
    return assigned(_full(site, shape, 0), along_axis(dim, index), g)


def assigned(x: Traced, index: tuple[Any, ...], value: Traced) -> Traced:
    """`x` after `x[index] = value`. Plain indexing may give no view to write through."""
    how, sizes = describe("indexing", *index)
    return written_through(along("view", x, *sizes, axes=(), how=how).node, value)


@rule("slice_scatter", kind=COPIES)
def _with_slice(site: Site, x: Any, part: Any, dim: int, *bounds: int | None) -> Any:
    return assigned(x, along_axis(dim, slice(*bounds)), convert(part, site.dtype))


@rule("select_scatter", kind=COPIES)
def _with_selected(site: Site, x: Any, part: Any, dim: int, index: int) -> Any:
    return assigned(x, along_axis(dim, index), convert(part, site.dtype))


@rule("flip", kind=COPIES)
def _flip(site: Site, x: Any, dims: Sequence[int]) -> Any:
    return np.flip(x, tuple(dims)) if site.rank() and dims else x


@rule("constant_pad_nd", kind=COPIES)
def _pad(site: Site, x: Any, widths: Sequence[int], value: Any) -> Any:
    """The widths start at the last axis, and a negative one cuts."""
    widths = [constant(width, "width") for width in widths]
    for axis, before, after in zip(itertools.count(-1, -1), widths[::2], widths[1::2]):
        if min(before, after) < 0:
            x = x[along_axis(axis, slice(max(-before, 0), after if after < 0 else None))]
        if max(before, after) > 0:
            sizes = [size(x, other) for other in range(-site.rank(), 0)]
            ends = [
                [_full(site, (*sizes[:axis], width, *sizes[axis:][1:]), value)] if width > 0 else []
                for width in (before, after)
            ]
            x = np.concatenate([*ends[0], x, *ends[1]], axis)
    return x


@rule("full", kind=COPIES)
def _full(site: Site, shape: Sequence[int], value: Any, *_: Any) -> Any:
    return np.broadcast_to(convert(value, site.dtype), shape)


@rule("arange.default", "arange.start", "arange.start_step", kind=COPIES)
def _count(site: Site, *arguments: Any) -> Any:
    numbers = [one for one in arguments if isinstance(one, Traced | float) or type(one) is int]
    if site.dtype != INT64 or any(as_traced(number).dtype != INT64 for number in numbers):
        raise UnsupportedError("it counts in another dtype than int64")
    start, stop, step, *_ = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)
    length = -((start - stop) // constant(step, "step"))
    return along("position", _full(site, [length], 0)) * step + start


rule("zeros", "empty_permuted", kind=COPIES)(lambda site, shape, *_: _full(site, shape, 0))
rule("ones", kind=COPIES)(lambda site, shape, *_: _full(site, shape, 1))
