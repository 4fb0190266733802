"""A program's call: tensors' memory in, one kernel, and results with the graph's own strides."""

import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewise._errors import TilewiseError
from tilewise.codegen.cpu.objects import dlpack_viewer
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.frontends.torch.program import DTYPES, SYMBOLS, Program
from tilewise.frontends.torch.team import PYTORCH_THREADS
from tilewise.interop.torch import compat
from tilewise.interop.torch.entries import new_tensor, sample_of, schedule_on_tensors, sizes_of
from tilewise.interop.torch.tensors import PLAIN_TYPES, TORCH_DTYPES
from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.layout import dense_layout
from tilewise.ir.loops import Space
from tilewise.ops.registry import Precision
from tilewise.ops.traced import scalar_operand
from tilewise.runtime.cache import CallCache
from tilewise.runtime.cpu.call import Call, Entry, link

log = logging.getLogger("tilewise")

_MOST_VARIANTS = 64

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


class _Variant(NamedTuple):
    """For one set of the sizes that shape views."""

    traced_function: TracedFunction
    calls: CallCache


class FusedCall:
    """What the rewritten graph calls in place of a program's ops."""

    def __init__(self, program: Program, results: Sequence[Result], precision: Precision) -> None:
        self.__name__ = "tilewise_kernel"
        self._program, self._results = program, results
        self._variant = lru_cache(_MOST_VARIANTS)(
            lambda *sizes: _Variant(program.traced_function(sizes, precision), CallCache())
        )

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        count = len(self._program.operands)
        operands = arguments[:count]
        # The backward pass gets here, with tangents on its gradients, past the graph's own guard.
        if _is_transformed(operands):
            return self._fall_back("it may have to carry forward-mode tangents", arguments)
        try:
            traced_function, calls = self._variant(*arguments[count:])
            results = calls.attempt(calls.recent, operands, None)
            if results is None and (key := self._key(operands)):
                prepare = partial(self._prepare, traced_function, operands)
                results = calls.call(key, operands, None, prepare)
        except TilewiseError as error:
            shapes = [tuple(tensor.shape) for tensor in operands[: self._program.tensor_count]]
            return self._fall_back(f"{error} The shapes are {shapes}.", arguments)
        return results or self._fall_back("an operand is not a plain dense tensor", arguments)

    def _key(self, operands: Sequence[Any]) -> tuple[Any, ...] | None:
        tensors = operands[: self._program.tensor_count]
        for tensor in tensors:
            # Autograd has zero tensors that own no memory, and modes have their own kinds.
            if type(tensor) not in PLAIN_TYPES or not tensor.data_ptr() or tensor.is_neg():
                return None
        return None, *map(type, operands), *((tensor.dtype, tensor.ndim) for tensor in tensors)

    def _fall_back(self, reason: object, arguments: Sequence[Any]) -> list[Any]:
        left_to_pytorch("a kernel", reason)
        return self._program.run_in_pytorch(arguments)

    def _prepare(self, traced_function: TracedFunction, operands: Sequence[Any]) -> Entry:
        count = self._program.tensor_count
        pairs = zip(operands[:count], self._program.operands, strict=False)
        if any(DTYPES.get(tensor.dtype) != operand.dtype for tensor, operand in pairs):
            raise TilewiseError("A tensor has another dtype than the graph says.")
        if not dlpack_viewer(torch.Tensor):
            raise TilewiseError("This PyTorch has no DLPack functions that Tilewise knows.")
        # A number takes the dtype that the graph has for it, whatever Python type it has now.
        numbers = zip(operands[count:], self._program.operands[count:], strict=True)
        if any(scalar_operand(number).dtype != operand.dtype for number, operand in numbers):
            raise TilewiseError("A number has another type than the graph says.")
        orders = [result.order for result in self._results]
        program = schedule_on_tensors(traced_function, operands, orders)
        new = program.buffers_in(Space.RESULT)
        shapes: list[Shape] = []
        for result, buffer in zip(self._results, new, strict=True):
            shape, strides = sizes_of(buffer)
            shapes += shape, result.strides or strides
        makers = [(2 * place, TORCH_DTYPES[buffer.dtype]) for place, buffer in enumerate(new)]
        is_narrowed = bool(traced_function.narrowed)

        def begin(values: tuple[Any, ...], _: None, shapes: tuple[Shape, ...]) -> Any:
            if is_narrowed:
                traced_function.check_scalars(values)
            for tensor in values[:count]:
                if tensor.is_neg():
                    return None
            return tuple([new_tensor(shapes[n], shapes[n + 1], dtype) for n, dtype in makers])

        call = Call(operands, None, True, list(map(sample_of, new)))
        return link(program, call, shapes, begin, PYTORCH_THREADS)
