"""NumPy's functions that are slices and arithmetic: differences, and outer and cross products."""

import operator
from typing import Any

import numpy as np

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.frontends.python.forms.functions import into
from tilewise.frontends.python.forms.registry import composition, filled, form, to
from tilewise.frontends.python.forms.sizes import rank_of
from tilewise.ir.dtypes import BOOL
from tilewise.ops.movement.reshaping import along_axis
from tilewise.ops.reductions.statistics import real_dtype
from tilewise.ops.traced import Traced, apply, as_traced


def _part(x: Any, axis: int, start: int | None, stop: int | None = None) -> Any:
    return x[along_axis(operator.index(axis), slice(start, stop))]


@composition
def _difference(later: Traced, earlier: Traced) -> Traced:
    return apply("not_equal" if later.dtype == BOOL else "subtract", later, earlier)


@form("diff")
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise BadValueError(f"np.diff takes an order of at least 0, not {n}.")

    def as_end(value: Any) -> Any:
        if rank_of(value):
            return value
        return filled(to(_part(a, axis, 0, 1), as_traced(value).dtype), value)

    if n and (prepend is not None or append is not None):
        ends = [[] if end is None else [as_end(end)] for end in (prepend, append)]
        a = np.concatenate([*ends[0], a, *ends[1]], axis)
    for _ in range(n):
        a = _difference(_part(a, axis, 1), _part(a, axis, None, -1))
    return a


@composition
def _as_real(x: Traced) -> Traced:
    return to(x, real_dtype(x.dtype))


@form("gradient")
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    axes = range(f.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, f.ndim)
    spacings = varargs * len(axes) if len(varargs) == 1 else varargs or (1.0,) * len(axes)
    if len(spacings) != len(axes) or edge_order != 1 or any(map(rank_of, spacings)):
        raise UnsupportedError(
            "Inside a kernel, np.gradient takes edge_order=1, and as the spacing one number, or "
            "one for each axis. Write other kinds with slices, or call it outside."
        )
    x, gradients = _as_real(f), []
    for own, step in zip(axes, spacings, strict=True):
        first = (_part(x, own, 1, 2) - _part(x, own, 0, 1)) / step
        inner = (_part(x, own, 2) - _part(x, own, None, -2)) / (2.0 * step)
        last = (_part(x, own, -1) - _part(x, own, -2, -1)) / step
        gradients.append(np.concatenate([first, inner, last], own).astype(x.dtype))
    return gradients[0] if len(gradients) == 1 else tuple(gradients)


@form("trapezoid")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    if x is not None and rank_of(x) == 1:
        dx = _diff(x)[(..., *[None] * (y.ndim - 1 - axis % y.ndim))]
    elif x is not None:
        dx = _diff(x, axis=axis)
    return (dx * (_part(y, axis, 1) + _part(y, axis, None, -1)) / 2.0).sum(axis)


def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    return ufunc(
        as_traced(a).copy()[(..., *[None] * rank_of(b))] if rank_of(a) else a, b, **options
    )


@form("outer", "linalg.outer")
def _outer(a: Any, b: Any, out: Any = None) -> Traced:
    return into(out, outer(np.multiply, np.ravel(a), np.ravel(b)))


@form("cross", "linalg.cross")
def _cross(a: Any, b: Any, *, axis: Any = -1) -> Any:
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise BadValueError("Inside a kernel, np.cross takes vectors of 3 elements.")
    (a0, a1, a2), (b0, b1, b2) = (np.unstack(operand, axis=axis) for operand in (a, b))
    return np.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)


@form("meshgrid")
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise BadValueError(f'np.meshgrid takes indexing="xy" or "ij", not {indexing!r}.')
    axes = list(range(len(xi)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shapes = ([-1 if dimension == own else 1 for dimension in range(len(xi))] for own in axes)
    lines = [np.reshape(vector, shape).copy() for vector, shape in zip(xi, shapes, strict=True)]
    return tuple(lines) if sparse else np.broadcast_arrays(*lines)
