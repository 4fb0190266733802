"""A program's call: its operands, and the tensors that it fills, go to the native entry."""

import logging
from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import torch

from tilewise._errors import TilewiseError
from tilewise.codegen.cpu.entry import compiled_entry
from tilewise.codegen.cpu.objects import dlpack_viewer
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.frontends.torch.program import DTYPES, SYMBOLS, Program
from tilewise.frontends.torch.team import PYTORCH_THREADS
from tilewise.interop.torch import compat
from tilewise.interop.torch.entries import new_tensor, schedule_on_tensors
from tilewise.interop.torch.tensors import PLAIN_TYPES
from tilewise.ops.registry import Precision
from tilewise.ops.traced import scalar_operand
from tilewise.runtime.cache import CallCache
from tilewise.runtime.cpu.call import Call, Entry, link

log = logging.getLogger("tilewise")

Values: TypeAlias = tuple[Any, ...]

_MOST_VARIANTS = 64

_profiler = compat.profiler()
_view_of = compat.reinterpreter()
with compat.outside_tracing():
    _ONE_BYTE = new_tensor((1,), (1,), torch.bool)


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


def ruler(size: int) -> Any:
    """How a kernel gets a size: as a tensor of that length, which takes no memory, if it can."""
    return _view_of(_ONE_BYTE, (size,), (0,), 0) if size > 0 else size


class _Variant(NamedTuple):
    """For one set of the sizes that are no rulers."""

    traced_function: TracedFunction
    calls: CallCache


class FusedCall:
    """A program, ready to run. `shared` numbers the operands and results that may share memory."""

    def __init__(self, program: Program, shared: Container[int], precision: Precision) -> None:
        self._program, self._shared, self._precision = program, shared, precision
        self._name = f"tilewise::{program.name}"
        self._calls = CallCache()
        self._variant = lru_cache(_MOST_VARIANTS)(self._new_variant)

    def function(self) -> Callable[[Values, Values], Values]:
        """What the graph calls with the operands and `out`. It returns `out`."""
        attempt, calls, call_slowly = compiled_entry().call, self._calls, self._call_slowly

        def kernel(operands: Values, out: Values) -> Values:
            if _profiler._is_profiler_enabled:
                with torch.profiler.record_function(self._name):
                    return attempt(calls.recent, operands, out) or call_slowly(operands, out)
            return attempt(calls.recent, operands, out) or call_slowly(operands, out)

        def checked_kernel(operands: Values, out: Values) -> Values:
            if kernel(operands, (*out, is_bad := new_tensor((), (), torch.bool))) and is_bad.item():
                self._fall_back("an index is out of range", operands, out)  # This raises.
            return out

        return checked_kernel if self._program.checks_indices else kernel

    def _new_variant(self, *sizes: int | None) -> _Variant:
        calls = self._calls if all(size is None for size in sizes) else CallCache()
        return _Variant(self._program.traced_function(sizes, self._precision), calls)

    def _call_slowly(self, operands: Values, out: Values) -> Values:
        tensors = operands[: self._program.tensor_count]
        sizes = operands[len(self._program.operands) :]
        # Autograd has zero tensors that own no memory, and modes have their own kinds.
        if not all(type(one) in PLAIN_TYPES and one.data_ptr() for one in (*tensors, *out)):
            return self._fall_back("an operand is not a plain dense tensor", operands, out)
        key = *map(type, (*operands, *out)), *((tensor.dtype, tensor.ndim) for tensor in tensors)
        try:
            traced_function, calls = self._variant(
                *(None if torch.is_tensor(size) else size for size in sizes)
            )
            prepare = partial(self._prepare, traced_function, operands, out)
            done = calls.call(key, operands, out, prepare)
        except TilewiseError as error:
            shapes = [tuple(tensor.shape) for tensor in tensors]
            return self._fall_back(f"{error} The shapes are {shapes}.", operands, out)
        return done or self._fall_back("an operand is not a plain dense tensor", operands, out)

    def _fall_back(self, reason: object, operands: Values, out: Values) -> Values:
        left_to_pytorch("a kernel", reason)
        results = self._program.run_in_pytorch(operands)
        for target, result in zip(out, results, strict=False):
            target.copy_(result)
        for is_bad in out[len(results) :]:
            is_bad.zero_()
        return out

    def _prepare(self, traced_function: TracedFunction, operands: Values, out: Values) -> Entry:
        count, wanted = self._program.tensor_count, self._program.operands
        pairs = zip(operands[:count], wanted, strict=False)
        if any(DTYPES.get(tensor.dtype) != operand.dtype for tensor, operand in pairs):
            raise TilewiseError("A tensor has another dtype than the graph says.")
        if not dlpack_viewer(torch.Tensor):
            raise TilewiseError("This PyTorch has no DLPack functions that Tilewise knows.")
        # A number takes the dtype that the graph has for it, whatever Python type it has now.
        numbers = zip(operands[count:], wanted[count:], strict=False)
        if any(scalar_operand(number).dtype != operand.dtype for number, operand in numbers):
            raise TilewiseError("A number has another type than the graph says.")
        program = schedule_on_tensors(traced_function, (*operands, *out), self._shared)

        def begin(values: Values, out: Values, _: Sequence[Any]) -> Values:
            traced_function.check_scalars(values)
            return out

        checks = begin if traced_function.narrowed else None
        return link(program, Call(operands, out, True), (), checks, PYTORCH_THREADS)
