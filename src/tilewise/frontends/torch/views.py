"""Rules for the ops that only rearrange. Their arguments are plain numbers, never traced."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.torch.lowering import COPIES, VIEWS, Site, convert, rule
from tilewise.ops.movement.reshaping import along_axis
from tilewise.ops.movement.views import written_through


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
    return np.broadcast_arrays(x, _full(site, [abs(size) for size in shape], 0))[0]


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
def _equal_pieces(site: Site, x: Any, size: int, dim: int) -> Any:
    if (length := (site.shapes[0] or ())[dim]) is None:
        raise UnsupportedError("the number of its pieces is not a constant")
    return _pieces(site, x, [size] * -(-length // size), dim)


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
    return written_through(_full(site, shape, 0)[along_axis(dim, index)].node, g)


@rule("full", kind=COPIES)
def _full(site: Site, shape: Sequence[int], value: Any, *_: Any) -> Any:
    return np.broadcast_to(convert(value, site.dtype), shape)


rule("zeros", "empty_permuted", kind=COPIES)(lambda site, shape, *_: _full(site, shape, 0))
rule("ones", kind=COPIES)(lambda site, shape, *_: _full(site, shape, 1))
