"""NumPy's products, as a multiplication and a sum: `@`, `dot`, `einsum` and their kin.

Each gives the operands' axes labels, as `einsum` does. Those that the result lacks are summed.
"""

import operator
from collections.abc import Hashable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.frontends.python.forms.creation import STAND_INS
from tilewise.frontends.python.forms.masks import refuse_parts
from tilewise.frontends.python.forms.registry import composition, form, result_type, to
from tilewise.frontends.python.forms.sizes import rank_of
from tilewise.ops.along.sizes import size
from tilewise.ops.reductions.contraction import contraction
from tilewise.ops.traced import NUMPY_FORMS, Traced, as_traced

_Labels: TypeAlias = Sequence[Hashable]


def as_factor(value: Any) -> Traced:
    """As an array, even if it is a list or a Python number."""
    refuse_parts(value)
    return as_traced(STAND_INS[np.asarray](value))


@composition
def multiplied(*factors: Traced) -> Traced:
    dtype = result_type(*factors)
    product: Traced = reduce(operator.mul, (to(factor, dtype) for factor in factors))
    return product


def _aligned(factor: Traced, own: _Labels, labels: _Labels) -> Any:
    """With its axes in the order of the labels, and an axis of size 1 for each that it lacks."""
    order = sorted(range(len(own)), key=lambda axis: labels.index(own[axis]))
    if order != sorted(order):
        factor = factor.transpose(order)
    first = min(map(labels.index, own), default=len(labels))
    index = tuple(slice(None) if label in own else None for label in labels[first:])
    return factor[index] if None in index else factor


def _product(
    name: str,
    factors: Sequence[Traced],
    axes: Sequence[_Labels],
    kept: _Labels,
    *,
    broadcasts: bool = False,
) -> Traced:
    """Unless it `broadcasts`, the axes that are summed together must be equally long."""
    summed = list(dict.fromkeys(label for own in axes for label in own if label not in kept))
    pairs = list(zip(factors, axes, strict=True))
    terms = multiplied(*(_aligned(factor, own, [*kept, *summed]) for factor, own in pairs))
    lengths = [
        [size(factor, own.index(label)) for factor, own in pairs]
        for label in (() if broadcasts else summed)
    ]
    return contraction(name, terms, len(summed), factors, lengths)


def _stacked(name: str, factors: Sequence[Traced], cores: Sequence[_Labels], kept: _Labels) -> Any:
    """A generalized ufunc: the axes before the operands' `cores` broadcast."""
    extra = [rank_of(factor) - len(core) for factor, core in zip(factors, cores, strict=True)]
    if min(extra) < 0:
        raise BadValueError(f"{name} has an operand with too few axes. For a number, use *.")
    axes = [[*range(-count, 0), *core] for count, core in zip(extra, cores, strict=True)]
    return _product(name, factors, axes, [*range(-max(extra), 0), *kept])


def matmul(name: str, x1: Any, x2: Any, /) -> Any:
    a, b = as_factor(x1), as_factor(x2)
    rows, columns = "i" * (rank_of(a) > 1), "k" * (rank_of(b) > 1)
    return _stacked(name, [a, b], [f"{rows}j", f"j{columns}"], rows + columns)


def _with_cores(name: str, cores: Sequence[str], kept: str, x1: Any, x2: Any, /) -> Any:
    return _stacked(name, [as_factor(x1), as_factor(x2)], cores, kept)


@form("vecdot", "linalg.vecdot")
def _vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    factors: list[Any] = [as_factor(x1), as_factor(x2)]
    if axis != -1:
        factors = [np.moveaxis(factor, axis, -1) for factor in factors]
    return _stacked("np.vecdot", factors, "jj", "")


def _paired(name: str, factors: Sequence[Traced], summed: Sequence[Any]) -> Traced:
    """Some axes of each factor are summed. The result has all the others, in order."""
    ranks = list(map(rank_of, factors))
    chosen = [normalize_axis_tuple(own, rank) for own, rank in zip(summed, ranks, strict=True)]
    if len(chosen[0]) != len(chosen[1]):
        raise BadValueError(f"{name} sums over pairs of axes. Name equally many of each array.")
    axes = [
        [own.index(axis) if axis in own else (place, axis) for axis in range(ranks[place])]
        for place, own in enumerate(chosen)
    ]
    kept = [label for own in axes for label in own if isinstance(label, tuple)]
    return _product(name, factors, axes, kept)


def _dot(name: str, axis_of_b: int, a: Any, b: Any, out: Any = None) -> Traced:
    _refuse_options(name, out=out)
    factors = [as_factor(a), as_factor(b)]
    if not all(map(rank_of, factors)):
        return multiplied(*factors)
    return _paired(name, factors, [-1, max(axis_of_b, -rank_of(factors[1]))])


@form("vdot")
def _vdot(a: Any, b: Any, /) -> Traced:
    return _paired("np.vdot", [as_factor(a).ravel(), as_factor(b).ravel()], [0, 0])


@form("tensordot", "linalg.tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    if not isinstance(axes, tuple | list):
        axes = range(-operator.index(axes), 0), range(operator.index(axes))
    first, second = axes
    return _paired("np.tensordot", [as_factor(a), as_factor(b)], [first, second])


def _refuse_options(name: str, **options: Any) -> None:
    for keyword, value in options.items():
        if value is not None and value is not False:
            raise UnsupportedError(
                f"{name} with {keyword}= can't be used inside a kernel. Leave that out."
            )


def _spelled(subscripts: str, count: int) -> list[Hashable]:
    """The labels of one term, whose ellipsis stands for `count` axes."""
    before, ellipsis, after = subscripts.partition("...")
    letters = before + after
    if not all(one.isascii() and one.isalpha() for one in letters) or count < 0:
        raise BadValueError(f"np.einsum's subscripts {subscripts!r} don't fit their array.")
    if len(set(letters)) < len(letters):
        raise UnsupportedError(
            f"Inside a kernel, np.einsum takes no repeated letter, as in {subscripts!r}. Use "
            "np.diagonal."
        )
    if count and not ellipsis:
        raise BadValueError(f"np.einsum's subscripts {subscripts!r} name too few axes. Add '...'.")
    return [*before, *range(-count, 0), *after]


@form("einsum")
def _einsum(subscripts: Any, *operands: Any, **options: Any) -> Traced:
    _refuse_options("np.einsum", **options)
    if not isinstance(subscripts, str):
        raise UnsupportedError("Inside a kernel, np.einsum takes its subscripts as one string.")
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms, factors = given.split(","), list(map(as_factor, operands))
    if len(terms) != len(factors):
        raise BadValueError(f"np.einsum has {len(factors)} arrays for the terms {given!r}.")
    letters = [term.replace("...", "") for term in terms]
    extra = [rank_of(factor) - len(own) for factor, own in zip(factors, letters, strict=True)]
    axes, used = list(map(_spelled, terms, extra)), "".join(letters)
    if not arrow:
        wanted = "..." + "".join(sorted(one for one in used if used.count(one) == 1))
    kept = _spelled(wanted, max(extra))
    if not set(wanted) <= {*used, "."}:
        raise BadValueError(f"np.einsum's result {wanted!r} has a letter that no array has.")
    if len(factors) == 1 and len(kept) == len(axes[0]):
        raise UnsupportedError(f"np.einsum({subscripts!r}) gives a view. Use np.transpose.")
    return _product("np.einsum", factors, axes, kept, broadcasts=True)


NUMPY_FORMS.update(
    dict.fromkeys(("matmul", "linalg.matmul"), partial(matmul, "np.matmul")),
    matvec=partial(_with_cores, "np.matvec", ("ij", "j"), "i"),
    vecmat=partial(_with_cores, "np.vecmat", ("j", "jk"), "k"),
    inner=partial(_dot, "np.inner", -1),
)
NUMPY_FORMS["dot"] = NUMPY_FORMS[".dot"] = partial(_dot, "np.dot", -2)
