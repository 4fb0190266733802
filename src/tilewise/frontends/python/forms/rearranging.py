"""NumPy's ways to index, transpose, reshape, split and concatenate arrays."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.python.forms.conversions import astype
from tilewise.frontends.python.forms.refusals import INDEX_MESSAGE, VARYING
from tilewise.frontends.python.forms.registry import composition, form, to
from tilewise.frontends.python.forms.sizes import Sizes, at_least, rank_of, size_of
from tilewise.ir.dtypes import BOOL, INTEGERS, as_dtype, common_dtype
from tilewise.ir.node import INPUT
from tilewise.ops.along.registry import along, describe, name_of
from tilewise.ops.along.sizes import down_to_sizes
from tilewise.ops.guards import guard_value
from tilewise.ops.movement.broadcasting import broadcast_like
from tilewise.ops.movement.reshaping import along_axis, reshape_like
from tilewise.ops.traced import NUMPY_ATTRIBUTES, NUMPY_FORMS, Sharing, Traced, as_traced

_PADDINGS = ("constant", "edge", "wrap", "reflect", "symmetric")


@composition
def _rearranged(op: str, how: str, x: Any, *sizes: Traced) -> Traced:
    for number in sizes:
        for node in down_to_sizes(number.node):
            if node.op == INPUT:  # It must be known as soon as the shapes are.
                guard_value(node, f"A slice or a shape that is computed from an array {VARYING}")
        if number.dtype not in INTEGERS:
            raise BadTypeError(
                f"{name_of(how)} takes integers, not {number.dtype.name}. Divide sizes with //."
            )
    return along(op, x, *sizes, axes=(), how=how)


def _viewed(name: str, x: Any, *arguments: Any) -> Traced:
    how, sizes = describe(name, *arguments)
    return _rearranged("view", how, x, *sizes)


def _is_several(given: Any) -> bool:
    if isinstance(given, Traced) and given.recorder:
        return False  # If it proves to be an array, `_rearranged` says so.
    return isinstance(given, Sequence) or np.ndim(given) > 0


def _several(given: Any) -> tuple[Any, ...]:
    """One integer or a sequence of them."""
    return tuple(given) if _is_several(given) else (given,)


def _axes(given: Any) -> tuple[int, ...] | None:
    return None if given is None else tuple(map(operator.index, _several(given)))


@form("[]")
def index(x: Traced, index: Any) -> Traced:
    parts = index if isinstance(index, tuple) else (index,)
    for part in parts:
        if isinstance(part, bool | np.bool_) or (
            not isinstance(part, Traced) and _is_several(part)
        ):
            raise UnsupportedError(INDEX_MESSAGE)
    return _viewed("indexing", x, *parts)


def _transpose(a: Any, axes: Any = None) -> Traced:
    return _viewed("transpose", a, _axes(axes))


def _unpacked(given: tuple[Any, ...]) -> Any:
    """Methods take `(2, 3)` and `2, 3` alike."""
    return given[0] if len(given) == 1 else given or None


def _expand_dims(a: Any, axis: Any) -> Traced:
    return _viewed("expand_dims", a, _axes(axis))


def _squeeze(a: Traced, axis: Any = None) -> Traced:
    if axis is None:
        axis = [place for place, size in enumerate(Sizes(a)) if operator.index(size) == 1]
    return _viewed("squeeze", a, _axes(axis))


def _at_least(rank: int, *arrays: Any) -> Any:
    views = tuple(_viewed(f"atleast_{rank}d", array) for array in arrays)
    return views if len(views) != 1 else views[0]


def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Traced:
    return _viewed("broadcast_to", array, _several(shape))


def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Traced, ...]:
    model: Any = sum(astype(array, BOOL) for array in args)
    return tuple(broadcast_like(array, model) for array in args)


def _split(name: str, ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
    axis = operator.index(axis)
    if _is_several(indices_or_sections):
        cuts = [None, *indices_or_sections, None]
        return [index(ary, along_axis(axis, slice(*cuts[n : n + 2]))) for n in range(len(cuts) - 1)]
    count = operator.index(indices_or_sections)
    if count < 1:
        raise BadValueError(f"{name} takes at least 1 section, not {count}.")
    return [_viewed(name, ary, count, axis, number) for number in range(count)]


def _unstack(x: Traced, /, *, axis: int = 0) -> tuple[Traced, ...]:
    axis = operator.index(axis)
    return tuple(index(x, along_axis(axis, place)) for place in range(size_of(x, axis)))


def _reshape(
    a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None
) -> Traced:
    sizes = _several(newshape if shape is None else shape)
    if order == "F":
        return _transpose(_reshape(_transpose(a), sizes[::-1]))
    if order != "C":
        raise UnsupportedError(
            f"order={order!r} depends on how an array lies in memory, which a kernel does not "
            'see. Use "C" or "F".'
        )
    how, numbers = describe("reshape", *sizes)
    return _rearranged("reshape", how, a, *numbers)


def _ravel(a: Any, order: str = "C") -> Traced:
    return _reshape(a, -1, order)


_VIEW_FORMS: dict[str, Any] = {
    "[]": index,
    "transpose": _transpose,
    ".transpose": lambda a, *axes: _transpose(a, _unpacked(axes)),
    **dict.fromkeys(
        ("swapaxes", ".swapaxes"), lambda a, axis1, axis2: _viewed("swapaxes", a, axis1, axis2)
    ),
    **dict.fromkeys(
        ("matrix_transpose", "linalg.matrix_transpose"), lambda x: _viewed("swapaxes", x, -1, -2)
    ),
    "moveaxis": lambda a, source, destination: _viewed("moveaxis", a, source, destination),
    "rollaxis": lambda a, axis, start=0: _viewed("rollaxis", a, axis, start),
    "expand_dims": _expand_dims,
    **dict.fromkeys(("squeeze", ".squeeze"), _squeeze),
    "flip": lambda m, axis=None: _viewed("flip", m, _axes(axis)),
    "fliplr": partial(_viewed, "fliplr"),
    "flipud": partial(_viewed, "flipud"),
    "rot90": lambda m, k=1, axes=(0, 1): _viewed("rot90", m, k, axes),
    **{f"atleast_{rank}d": partial(_at_least, rank) for rank in (1, 2, 3)},
    "broadcast_to": _broadcast_to,
    **dict.fromkeys(
        ("diagonal", ".diagonal"),
        lambda a, offset=0, axis1=0, axis2=1: _viewed("diagonal", a, offset, axis1, axis2),
    ),
    "lib.stride_tricks.sliding_window_view": lambda x, window_shape, axis=None: _viewed(
        "sliding_window_view", x, _several(window_shape), _axes(axis)
    ),
    "split": partial(_split, "split"),
    "array_split": partial(_split, "array_split"),
    "vsplit": partial(_split, "split"),
    "hsplit": lambda ary, indices_or_sections: _split(
        "split", ary, indices_or_sections, int(rank_of(ary) > 1)
    ),
    "dsplit": partial(_split, "split", axis=2),
    "unstack": _unstack,
}
_RESHAPE_FORMS: dict[str, Any] = {
    "reshape": _reshape,
    ".reshape": lambda a, *shape, **options: _reshape(a, _unpacked(shape), **options),
    **dict.fromkeys(("ravel", ".ravel"), _ravel),
}
_VIEW_ATTRIBUTES = {"T": _transpose, "mT": _VIEW_FORMS["matrix_transpose"]}
NUMPY_FORMS.update(_VIEW_FORMS | _RESHAPE_FORMS, broadcast_arrays=_broadcast_arrays)
NUMPY_FORMS[".flatten"] = _ravel
NUMPY_ATTRIBUTES.update(_VIEW_ATTRIBUTES)

# When the result of a function, a method or an attribute shares its first operand's memory.
SHARING: dict[str, Sharing] = {
    **dict.fromkeys((*_VIEW_FORMS, *_VIEW_ATTRIBUTES), "always"),
    **dict.fromkeys(("[]", "iter", "unstack"), "unless scalar"),
    **dict.fromkeys(_RESHAPE_FORMS, "perhaps"),
}


@composition
def _joined(name: str, axis: int, *operands: Any) -> Traced:
    dtype = common_dtype([as_traced(operand).dtype for operand in operands])
    values = (to(operand, dtype) for operand in operands)
    return along("concatenate", *values, axes=(axis,), how=describe(name)[0])


def _as_array(value: Any) -> Any:
    """A list stands for the array that NumPy would make of it."""
    if isinstance(value, np.ndarray) and value.size == 1:
        return _reshape(value.reshape(()), value.shape)
    return _stack(value) if isinstance(value, list | tuple) and value else value


def _concat(
    name: str, arrays: Any, axis: Any, out: Any = None, dtype: Any = None, casting: str = ""
) -> Traced:
    if out is not None:
        raise UnsupportedError(f"np.{name} can't take out= inside a kernel. Assign its result.")
    values = [array if dtype is None else astype(array, as_dtype(dtype)) for array in arrays]
    return _joined(name, operator.index(axis), *values)


@form("concatenate")
def _concatenate(arrays: Any, /, axis: Any = 0, out: Any = None, **options: Any) -> Traced:
    values = [
        _as_array(array) if axis is not None else _ravel(_as_array(array)) for array in arrays
    ]
    return _concat("concatenate", values, 0 if axis is None else axis, out, **options)


@form("stack")
def _stack(arrays: Any, axis: int = 0, out: Any = None, **options: Any) -> Traced:
    return _concat(
        "stack", [_expand_dims(_as_array(array), axis) for array in arrays], axis, out, **options
    )


def _stack_along(name: str, rank: int, axis: int, tup: Any, **options: Any) -> Traced:
    return _concat(name, [_at_least(rank, _as_array(array)) for array in tup], axis, **options)


NUMPY_FORMS.update(
    vstack=partial(_stack_along, "vstack", 2, 0), dstack=partial(_stack_along, "dstack", 3, 2)
)


@form("hstack")
def _hstack(tup: Any, **options: Any) -> Traced:
    return _stack_along("hstack", 1, int(rank_of(_as_array(tup[0])) > 1), tup, **options)


@form("column_stack")
def _column_stack(tup: Any) -> Traced:
    columns = [
        array if rank_of(array) > 1 else _reshape(array, (-1, 1)) for array in map(_as_array, tup)
    ]
    return _concat("column_stack", columns, 1)


@form("append")
def _append(arr: Any, values: Any, axis: Any = None) -> Traced:
    return _concatenate((arr, values), axis)


@form("roll")
def _roll(a: Traced, shift: Any, axis: Any = None) -> Traced:
    if axis is None:
        return reshape_like(_roll(_ravel(a), shift, 0), a)
    shifts, axes = _several(shift), _axes(axis) or ()
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise BadValueError(f"roll has {len(shifts)} shifts for {len(axes)} axes. Give one each.")
    for place in range(max(len(shifts), len(axes))):
        own = axes[place % len(axes)]
        length, steps = size_of(a, own), shifts[place % len(shifts)]
        if isinstance(steps, int | np.integer) and abs(int(steps)) >= 2**62:
            # Native code could not reduce it without overflow.
            length = operator.index(length)
        cut = -steps % at_least(length, 1)
        halves = (index(a, along_axis(own, part)) for part in (slice(cut, None), slice(cut)))
        a = _concat("roll", halves, own)
    return a


@form("repeat", ".repeat")
def _repeat(a: Traced, repeats: Any, axis: Any = None) -> Traced:
    if _is_several(repeats):
        raise UnsupportedError(f"np.repeat with a count for each element {VARYING}")
    if axis is None or not rank_of(a):
        a, axis = _ravel(a), axis or 0
    shape, after = list(Sizes(a)), np.lib.array_utils.normalize_axis_index(axis, rank_of(a)) + 1
    spread = _broadcast_to(_expand_dims(a, after), (*shape[:after], repeats, *shape[after:]))
    return _reshape(spread, (*shape[: after - 1], shape[after - 1] * repeats, *shape[after:]))


@form("tile")
def _tile(A: Traced, reps: Any) -> Traced:
    counts, shape = _several(reps), tuple(Sizes(A))
    rank = max(len(counts), len(shape))
    pairs = [*zip(*((1,) * (rank - len(sizes)) + sizes for sizes in (counts, shape)), strict=True)]
    spaced = _reshape(A, [length for _, size in pairs for length in (1, size)])
    spread = _broadcast_to(spaced, [length for pair in pairs for length in pair])
    return _reshape(spread, [count * size for count, size in pairs])


def _for_each_end(given: Any, rank: int) -> list[list[Any]]:
    """As np.pad reads its widths and values: a pair for each axis."""
    pairs = [_several(pair) for pair in _several(given)]
    if not any(map(_is_several, _several(given))):
        pairs = [_several(given)]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise BadValueError(f"pad takes one number, one pair, or a pair for each of {rank} axes.")
    return [[pair[0], pair[-1]] for pair in pairs * (rank // len(pairs))]


@composition
def _margin_of(value: Any, model: Traced) -> Traced:
    return broadcast_like(astype(value, model.dtype), model)


@form("pad")
def _pad(
    array: Traced,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = 0,
    **others: Any,
) -> Traced:
    if mode not in _PADDINGS or others:
        raise UnsupportedError(
            f"Inside a kernel, np.pad takes the modes {', '.join(_PADDINGS)}, and no option but "
            "constant_values. Pad outside."
        )
    rank = rank_of(array)
    ends = zip(_for_each_end(pad_width, rank), _for_each_end(constant_values, rank), strict=True)
    for axis, (widths, values) in enumerate(ends):
        margins = [
            _viewed("pad", array, mode, axis, width, side) for side, width in enumerate(widths)
        ]
        if mode == "constant":
            margins = list(map(_margin_of, values, margins))
        array = _concat("pad", (margins[0], array, margins[1]), axis)
    return array
