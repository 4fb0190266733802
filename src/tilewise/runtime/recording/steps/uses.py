"""Which of NumPy's functions and methods may be recorded, and in what way."""

import operator
from collections.abc import Callable, Container
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np

from tilewise._forking import imported
from tilewise.frontends.python.membrane.vocabulary import (
    Effect,
    effect_of,
    is_known_ufunc,
    is_random,
    package_of,
    words,
)
from tilewise.ops.traced import NUMPY_FORMS


class Use(Enum):
    # Every number is an operand.
    ELEMENTWISE = auto()
    # Integers are axes, counts and sizes.
    OTHER = auto()
    VIEW = auto()
    # The answer follows from dtypes and shapes.
    FACT = auto()


_ELEMENTWISE = words("where clip full_like isclose nan_to_num copyto putmask fill")
# The sizes of their results depend on the data.
_VARYING = words("nonzero flatnonzero argwhere unique compress extract")
# Their operands' layouts decide their results' layouts, and whether they raise an error.
_SURE = words("@ matmul dot vdot tensordot einsum sort argsort cumsum cumprod fft ifft rfft irfft")
_DRAWS = words("""
    beta binomial exponential gamma gauss integers laplace lognormal normal poisson rand randint
    randn random random_sample standard_exponential standard_normal uniform
    """)
_FIRST, _SECOND, _EACH = (0, "shape"), (1, "shape"), range(64)
# The places and the keywords of the arguments whose integers are all indices or lengths.
_SIZE_ARGUMENTS: dict[str, Container[int | str]] = {
    **dict.fromkeys(("zeros", "ones", "empty", "full"), _FIRST),
    **dict.fromkeys(("reshape", "broadcast_to", "split", "array_split", "roll", "pad"), _SECOND),
    **dict.fromkeys(("tile", "repeat", ".repeat"), (1,)),
    **dict.fromkeys(("arange", "eye"), (0, 1)),
    "linspace": (2, "num"),
    ".reshape": _EACH,
}
_FACTS = (
    *(np.shape, np.ndim, np.size, np.isscalar, np.iterable),
    *(np.iscomplexobj, np.isrealobj, np.result_type, np.can_cast),
    *(np.isdtype, np.issubdtype, np.promote_types, np.finfo, np.iinfo),
)


def _forms() -> Any:
    """They take time to import, and a kernel of operators and ops needs none."""
    return imported("tilewise.frontends.python.forms.protocols")


def use_of(function: Any) -> Use | None:
    if is_known_ufunc(function):
        return Use.ELEMENTWISE
    package = package_of(function)
    if package == "tilewise":
        if effect_of(function, (), {}) is Effect.HARMLESS:
            return None
        code = getattr(function, "__code__", None)
        return Use.OTHER if code is None or "axis" in code.co_varnames else Use.ELEMENTWISE
    if is_known_ufunc(getattr(function, "__self__", None)):
        return None if function.__name__ == "at" else Use.OTHER
    return _use_in_numpy(function) if package == "numpy" and function.__hash__ else None


@lru_cache(maxsize=512)
def _use_in_numpy(function: Any) -> Use | None:
    forms = _forms()
    if function in _FACTS:
        return Use.FACT
    if function in forms.STAND_INS or function in forms.GRID_STAND_INS:
        return Use.OTHER
    if type(function) is not type(np.sum):
        return None
    return _use_by_name(f"{function.__module__}.{function.__name__}".removeprefix("numpy."))


def use_of_method(name: str) -> Use | None:
    _forms()
    return Use.VIEW if name == "view" else _use_by_name(f".{name}")


def _use_by_name(name: str) -> Use | None:
    if name not in NUMPY_FORMS:
        return None
    if name in _forms().SHARING:
        return Use.VIEW
    return Use.ELEMENTWISE if name.lstrip(".") in _ELEMENTWISE else Use.OTHER


def size_arguments(function: Any) -> Container[int | str]:
    return _SIZE_ARGUMENTS.get(function.__name__, ())


def has_varying_size(spelled: str) -> bool:
    return spelled.rpartition(".")[2] in _VARYING


def is_sure(spelled: str) -> bool:
    return spelled.rpartition(".")[2] in _SURE


def is_draw(function: Any) -> bool:
    """Of random numbers, whose type and shape follow from the arguments."""
    is_named = type(name := getattr(function, "__name__", None)) is str and name in _DRAWS
    return is_named and is_random(function)


def _unstack(x: Any, /, *, axis: Any = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))


def _broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = tuple(array if array.ndim else array[...] for array in arrays)
    shapes = [array.shape for array in arrays]
    whole = max(shapes, key=len)
    # To compare sizes leaves them symbols, where NumPy would need their values.
    if any(shape != whole[len(whole) - len(shape) :] for shape in shapes):
        whole = np.broadcast_shapes(*(tuple(map(operator.index, shape)) for shape in shapes))
    pairs = zip(arrays, shapes, strict=True)
    return tuple(
        array if shape == whole else np.broadcast_to(array, whole) for array, shape in pairs
    )


def rewritten(function: Any) -> Callable[..., Any] | None:
    """The same in other functions, for those that give mixed results or take callbacks."""
    if function is np.piecewise:
        _forms()
        return NUMPY_FORMS["piecewise"]
    if function is np.unstack:
        return _unstack
    return _broadcast_arrays if function is np.broadcast_arrays else None
