"""The other libraries whose arrays a call may record, and where their meaning is NumPy's."""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise._forking import imported
from tilewise.interop.aligning import call_aligned, example_of, is_labelled
from tilewise.interop.cuda.kinds import KINDS
from tilewise.interop.foreign import as_array, has_one_dtype
from tilewise.interop.labels import (
    LABELLED_TYPES,
    check_labels,
    is_instance,
    is_subclass,
    labelled_axes,
)
from tilewise.ir.dtypes import Shape, as_dtype
from tilewise.ir.layout import dense_layout, ghost
from tilewise.runtime.graph_kernel import GraphKernel
from tilewise.runtime.recording.inference.typed import Typed
from tilewise.runtime.recording.libraries import Library

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_LOGIC = (operator.and_, operator.or_, operator.xor, operator.invert)


class _Dask(Library):
    priority, updates_in_place = 3, False

    def __init__(self) -> None:
        self.result_class = sys.modules["dask.array"].Array

    def typed(self, array: Any) -> Typed:
        return Typed(np.ndarray, *dense_layout(array.dtype, array.shape))


class _CuPy(Library):
    priority = 1

    def __init__(self) -> None:
        self.result_class = sys.modules["cupy"].ndarray

    def typed(self, array: Any) -> Typed:
        return Typed(np.ndarray, array.dtype, array.shape, array.strides)

    def overlaps(self, first: Any, second: Any) -> bool:
        kind = KINDS[type(first)]
        assert kind
        one, other = (ghost(kind.layout(array), kind.locate(array)[1]) for array in (first, second))
        return bool(np.may_share_memory(one, other))

    def strided(self, array: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        return self.result_class(shape, array.dtype, array.data + offset, strides)

    def can_write(self, *arrays: Any) -> bool:
        return True

    def store(self, target: Any, value: Any) -> None:
        imported("tilewise.runtime.functions").duplicate(value, out=target)


class _OnHost(Library):
    """Element-wise work alone is fused, so the shapes are left to the library."""

    is_on_host = True

    def __init__(self, result_class: Any) -> None:
        self.result_class = result_class

    def key(self, array: Any) -> object:
        return type(array)

    def check_class(self, script: Any, array: Any) -> None:
        script.close(f"it is given a {type(array).__name__}")

    def typed(self, array: Any) -> Typed:
        return Typed(np.ndarray, as_dtype(array.dtype), (), ())

    def accepts(self, function: Any, operands: Any, result: Typed) -> bool:
        is_ours = str(getattr(function, "__module__", "")) == "tilewise"
        if is_ours or function in _ARITHMETIC or function in _COMPARISONS:
            return True
        if function in _LOGIC:
            return all(typed.dtype == bool for _, typed in operands)
        return self.accepts_math(function, operands, result)

    def accepts_math(self, function: Any, operands: Any, result: Typed) -> bool:
        return type(function) is np.ufunc or function in (operator.truediv, operator.pow)


class _Masked(_OnHost):
    def accepts_math(self, function: Any, operands: Any, result: Typed) -> bool:
        """Whether the function has no domain, outside which it would mask its result."""
        domains = np.ma.core.ufunc_domain  # type: ignore[attr-defined]
        return type(function) is np.ufunc and domains.get(function) is None and function.nout == 1

    def accepts(self, function: Any, operands: Any, result: Typed) -> bool:
        # Its operators make arrays of Python's numbers, which then have a say in the dtype.
        has_number = any(typed.kind in (int, float) for _, typed in operands)
        is_operator = function in _ARITHMETIC or function in _COMPARISONS
        is_narrow = any(typed.dtype.itemsize < 8 for _, typed in operands)
        return super().accepts(function, operands, result) and not (
            has_number and is_operator and is_narrow
        )

    def check(self, kernel: GraphKernel, inputs: Sequence[Any]) -> None:
        if not all(np.ndim(array) for array in inputs if isinstance(array, np.ma.MaskedArray)):
            raise UnsupportedError("a masked array has no axes")


class _Labelled(_OnHost):
    def typed(self, array: Any) -> Typed:
        return super().typed(example_of(array))

    def accepts(self, function: Any, operands: Any, result: Typed) -> bool:
        """Whether pandas computes this as NumPy does.

        pandas takes NumPy's scalars for Python's, and has its own rules for bool.
        """
        if str(getattr(function, "__module__", "")) == "tilewise":
            return True
        own = [typed.dtype for library, typed in operands if library]
        has_scalar = any(
            not library and not typed.shape and typed.kind not in (int, float)
            for library, typed in operands
        )
        if has_scalar and own[0] != np.float64:
            return False
        is_test = function in _LOGIC or function in _COMPARISONS
        is_weighing = function is operator.mul and result.dtype.kind == "f"
        if all(dtype.kind == "b" for dtype in own) and not (is_test or is_weighing):
            return False
        return super().accepts(function, operands, result)

    def accepts_math(self, function: Any, operands: Any, result: Typed) -> bool:
        divisions = (np.floor_divide, np.remainder, np.fmod, np.divmod)
        is_real = result.dtype.kind in "fb" and function not in divisions
        return is_real and super().accepts_math(function, operands, result)

    def check(self, kernel: GraphKernel, inputs: Sequence[Any]) -> None:
        """Refuse labels that differ. The library aligns op by op, and a fused call can't."""
        labelled = list(filter(is_labelled, inputs))
        first, axes = labelled[0], labelled_axes(labelled[0])
        for array in labelled:
            own = labelled_axes(array)
            pairs = zip(axes, own, strict=False)
            if len(own) != len(axes) or not all(_is_same_axis(*pair) for pair in pairs):
                raise UnsupportedError("the labels of its arguments differ")
            if array.attrs or type(array) is not self.result_class or not _has_one_dtype(array):
                raise UnsupportedError(
                    f"this {type(array).__name__} has attributes or dtypes of its own"
                )
        if any(
            not is_labelled(array) and np.ndim(array) not in (0, first.ndim) for array in inputs
        ):
            raise UnsupportedError("an array with no labels has another number of axes")

    def runner(self, kernel: GraphKernel) -> Callable[[tuple[Any, ...], Any], Any]:
        return lambda inputs, out: call_aligned(kernel, inputs, out)


def _is_same_axis(first: Any, second: Any) -> bool:
    if first.labels is None or second.labels is None:
        return first.name == second.name and first.labels is second.labels
    return bool(first.name == second.name and first.labels.identical(second.labels))


def _has_one_dtype(array: Any) -> bool:
    if is_instance(array, "pandas", "DataFrame"):
        return has_one_dtype(array)
    return isinstance(getattr(array, "dtype", None), np.dtype)


@cache
def _shared(make: Callable[..., Library], *arguments: Any) -> Library:
    """The one `Library` object for these arguments, which all of that library's arrays share."""
    return make(*arguments)


@lru_cache(maxsize=1024)
def library_of(kind: Any) -> Library | None:
    if is_subclass(kind, "torch", "Tensor"):
        return _shared(imported("tilewise.interop.torch.library").Tensors)
    if is_subclass(kind, "dask.array", "Array"):
        return _shared(_Dask)
    if is_subclass(kind, "cupy", "ndarray"):
        return _shared(_CuPy)
    for module, name in LABELLED_TYPES:
        if is_subclass(kind, module, name):
            return _shared(_Labelled, getattr(sys.modules[module], name))
    if kind is getattr(sys.modules.get("numpy.ma"), "MaskedArray", None):
        return _shared(_Masked, kind)
    if issubclass(kind, np.ndarray) and kind is not np.ndarray and kind is not np.memmap:
        own = {
            name for base in kind.__mro__[: kind.__mro__.index(np.ndarray)] for name in vars(base)
        }
        # A subclass that only carries metadata along computes as NumPy does.
        if not own.intersection(vars(np.ndarray)) - {
            "__array_finalize__",
            "__new__",
            "__doc__",
            "__repr__",
            "__str__",
            "__array_priority__",
        }:
            return _shared(_OnHost, kind)
    return None


def without_labels(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if not any(map(is_labelled, arguments)):
        return arguments
    check_labels(arguments)
    return tuple(as_array(value) if is_labelled(value) else value for value in arguments)
