"""A program's call: tensors' memory in, one kernel, and results with the graph's own strides."""

import ctypes
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewise._errors import TilewiseError
from tilewise.frontends.torch.program import DTYPES, SYMBOLS, Program
from tilewise.frontends.torch.team import PYTORCH_TEAM
from tilewise.interop.torch import compat
from tilewise.interop.torch.tensors import PLAIN_TYPES, TORCH_DTYPES
from tilewise.ir.dtypes import Array, DType, Shape
from tilewise.ir.layout import Layout, dense_layout
from tilewise.ops.registry import Precision
from tilewise.runtime.cpu.call import CpuCall
from tilewise.runtime.cpu.threads import borrowed_team
from tilewise.runtime.prepared import PreparedCalls

log = logging.getLogger("tilewise")

_MOST_TRACED_FUNCTIONS = 64

_is_transformed = compat.transform_test()


def hints_of(numbers: Iterable[Any]) -> tuple[Any, ...]:
    """What symbols stood for when the graph was traced. None for one that depends on data."""
    return tuple(compat.hint_of(it) if isinstance(it, SYMBOLS) else it for it in numbers)


def why_not_tensor(tensor: Any) -> str | None:
    if not tensor.is_cpu:
        return f"on {tensor.device.type}"
    if tensor.dtype not in DTYPES:
        return str(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return "not a plain dense tensor"
    if None in (sizes := hints_of((*tensor.shape, *tensor.stride()))):
        return "a size depends on the data"
    return "empty" if 0 in sizes[: tensor.ndim] else None


def left_to_pytorch(what: str, reason: object) -> None:
    log.info("A call of %s is left to PyTorch: %s", what, reason, extra={"fallback": what})


class Result(NamedTuple):
    """How a result lies in memory. Views later in the graph rely on that."""

    dtype: DType
    # The axes, outermost first.
    order: tuple[int, ...]
    # In elements, where no size is symbolic. They tell the strides of axes of size 1 too.
    strides: Shape | None

    @classmethod
    def of(cls, tensor: Any) -> "Result | None":
        shape, strides = hints_of(tensor.shape), hints_of(tensor.stride())
        order = tuple(sorted(range(len(shape)), key=lambda it: (-strides[it], shape[it] == 1)))
        dense = dense_layout(np.dtype(np.uint8), shape, order).strides
        if any(size > 1 and a != b for size, a, b in zip(shape, strides, dense, strict=True)):
            return None
        is_static = all(isinstance(it, int) for it in (*tensor.shape, *tensor.stride()))
        return cls(DTYPES[tensor.dtype], order, strides if is_static else None)

    def layout(self, shape: Shape) -> Layout:
        if self.strides is None:
            return dense_layout(self.dtype, shape, self.order)
        return Layout(self.dtype, shape, tuple(it * self.dtype.itemsize for it in self.strides))


def _layout_of(tensor: Any) -> Layout:
    dtype = DTYPES[tensor.dtype]
    return Layout(dtype, tuple(tensor.shape), tuple(it * dtype.itemsize for it in tensor.stride()))


def _viewer(layout: Layout) -> Callable[[Any], Array]:
    """`Tensor.numpy` is slower, lacks bfloat16, and leaves a storage that can't be resized."""
    dtype, shape, strides = layout
    size = dtype.itemsize + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    memory, new = _bytes_type(size.bit_length()).from_address, np.ndarray
    return lambda tensor: new(shape, dtype, memory(tensor.data_ptr()), 0, strides)


@lru_cache
def _bytes_type(bits: int) -> Any:
    """Only NumPy's own check reads the length, and each length is a class."""
    return ctypes.c_char * 2**bits


class _Prepared:
    def __init__(self, call: CpuCall, given: Sequence[Layout], results: Sequence[Layout]) -> None:
        self._call = call
        self._given, self._results = list(map(_viewer, given)), list(map(_viewer, results))
        self._makers = [
            compat.allocator(
                shape, tuple(it // dtype.itemsize for it in strides), TORCH_DTYPES[dtype]
            )
            for dtype, shape, strides in results
        ]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        traced_function, count = self._call.traced_function, len(self._given)
        arrays = [view(it) for view, it in zip(self._given, arguments, strict=False)]
        if len(traced_function.operands) > count:
            traced_function.check_scalars(arguments)
            numbers = zip(arguments[count:], traced_function.operands[count:], strict=False)
            arrays += [np.array(number, it.dtype) for number, it in numbers]
        results = [make() for make in self._makers]
        arrays += [view(it) for view, it in zip(self._results, results, strict=True)]
        token = borrowed_team.set(PYTORCH_TEAM)
        try:
            self._call.fill(arrays)
        finally:
            borrowed_team.reset(token)
        return results


class FusedCall:
    """What the rewritten graph calls in place of a program's ops."""

    def __init__(self, program: Program, results: Sequence[Result], precision: Precision) -> None:
        self.__name__ = "tilewise_kernel"
        self._program, self._results = program, results
        self._traced_function = lru_cache(_MOST_TRACED_FUNCTIONS)(
            lambda it: program.traced_function(it, precision)
        )
        self._calls = PreparedCalls()

    def __call__(self, *arguments: Any) -> list[Any]:
        program = self._program
        tensors = arguments[: program.tensor_count]
        # The backward pass gets here, with tangents on its gradients, past the graph's own guard.
        if _is_transformed(tensors):
            return self._fall_back("it may have to carry forward-mode tangents", arguments)
        key = [arguments[len(program.operands) :]]
        for tensor in tensors:
            # Autograd has zero tensors that own no memory, and modes have their own kinds.
            if type(tensor) not in PLAIN_TYPES or not tensor.data_ptr() or tensor.is_neg():
                return self._fall_back("an operand is not a plain dense tensor", arguments)
            key.append((tensor.dtype, tensor.shape, tensor.stride()))
        try:
            call = self._calls.get(tuple(key))
            call = call or self._calls.remember(tuple(key), self._prepare(arguments))
            results: list[Any] = call(arguments)
        except TilewiseError as error:
            return self._fall_back(error, arguments)
        return results

    def _fall_back(self, reason: object, arguments: Sequence[Any]) -> list[Any]:
        left_to_pytorch("a kernel", reason)
        return self._program.run_in_pytorch(arguments)

    def _prepare(self, arguments: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        program = self._program
        count, operands = program.tensor_count, program.operands
        tensors = list(map(_layout_of, arguments[:count]))
        layouts = [*tensors, *(Layout(it.dtype, (), ()) for it in operands[count:])]
        shapes = [layout.shape for layout in layouts]
        try:
            traced_function = self._traced_function(tuple(arguments[len(operands) :]))
            if any(a.dtype != b.dtype for a, b in zip(tensors, operands, strict=False)):
                raise TilewiseError("A tensor has another dtype than the graph says.")
            pairs = zip(self._results, traced_function.result_shapes(shapes), strict=True)
            results = [result.layout(shape) for result, shape in pairs]
            call = CpuCall(traced_function, layouts, range(count, len(operands)), results)
        except TilewiseError as error:
            return partial(self._fall_back, f"{error} The shapes are {shapes}.")
        return _Prepared(call, tensors, results)
