"""A segment: the pending values that one kernel computes, and whether that kernel is worth it."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.graph import Graph
from tilewise.ir.lazy import lazy
from tilewise.ir.symbols import Size, hint
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import Precision
from tilewise.passes.trust import trusting
from tilewise.runtime.graph_kernel import GraphKernel, kernel_of
from tilewise.runtime.recording.caches import keep
from tilewise.runtime.recording.inference.operations import constant, is_our_op
from tilewise.runtime.recording.inference.tapes import Tape, traced
from tilewise.runtime.recording.inference.typed import Typed, dense_like
from tilewise.runtime.recording.pending.values import Value

_MOST_SEGMENTS, _MOST_VARIANTS = 256, 32
# In nanoseconds, on the low side for NumPy. They only rank ways, and no clock is ever read.
_NUMPY_CALL, _NUMPY_REDUCTION = 400, 1000
_FUSED_CALL = 450
# To trace and schedule a segment that may never come again, and more for each step along axes.
_NEW_SEGMENT, _NEW_STEP_WITH_AXES = 200_000, 2_000_000
# In picoseconds for each byte: one pass, and a transcendental function, there and here.
_NUMPY_PASS, _NUMPY_FUNCTION, _FUSED_PASS, _FUSED_FUNCTION = 25, 120, 4, 60
_TRAFFIC = 12


def bytes_of(value: Value) -> int:
    if value.mask is not None:
        return bytes_of(value.mask) * value.typed.dtype.itemsize
    kind, dtype, shape, _ = value.typed
    return 0 if kind is Size else math.prod(shape) * dtype.itemsize


class Segment:
    """For one tape and one set of layouts."""

    def __init__(
        self,
        tape: Tape,
        leaves: Sequence[Value],
        steps: Sequence[Value],
        outputs: Sequence[Value],
        fixed: dict[int, Any],
        precision: Precision,
    ) -> None:
        self.tape, self.fixed, self._precision = tape, fixed, precision
        self._has_library = bool(outputs[0].library)
        self._leaves = [leaf.typed for leaf in leaves]
        self.inputs = [number for number in range(len(leaves)) if number not in fixed]
        self.results: list[Typed] = [dense_like(output.typed) for output in outputs]
        along_axes = sum(step.weight.has_axes for step in steps)
        self.has_axes = along_axes > 0
        self.first_call_cost = _NEW_SEGMENT + _NEW_STEP_WITH_AXES * along_axes
        self.has_math = any(step.weight.passes for step in steps)
        self.is_exact = all(step.weight.is_exact for step in steps)
        operations = [step[0] for step in tape.steps]
        # Segments with the same differ only in shifts, counts and the like.
        self.functions = tuple(operation.function for operation in operations)
        self.names_precision = any(operation.precision for operation in operations)
        self.has_our_ops = any(is_our_op(operation.function) for operation in operations)
        # Whether the kernel would lay its results out otherwise than NumPy does.
        self.allocates = False
        # Whether much the same has been met so often that this one may never come again.
        self.is_fleeting = False

        calls = -_FUSED_CALL
        work = -_TRAFFIC * sum(map(bytes_of, (*leaves, *outputs)))
        for step in steps:
            passes, costly, has_axes, *_ = step.weight
            calls += _NUMPY_CALL * max(passes, 1) + _NUMPY_REDUCTION * (has_axes and passes > 0)
            saved = passes * (_NUMPY_PASS - _FUSED_PASS) + costly * (
                _NUMPY_FUNCTION - _FUSED_FUNCTION
            )
            work += saved * max(map(bytes_of, (step, *step.operands)), key=hint)
        # What fusing saves, in picoseconds. It may be a symbol, so that a choice by it is guarded.
        self.saving = 1000 * calls + work
        # The same in nanoseconds, for the sizes at hand.
        self.gain = hint(self.saving) / 1000

    @lazy
    def run_in_numpy(self) -> Callable[[tuple[Any, ...], Any], Any]:
        return self.tape.in_numpy(len(self._leaves))

    @lazy
    def kernel(self) -> GraphKernel:
        fixed = tuple((number, constant(value)) for number, value in self.fixed.items())
        traces = traced(self.tape, self._leaves, fixed)
        # The indices into NumPy's arrays have been tested at their own line.
        graph = traces.graph if self._has_library else trusting(traces.graph)
        return kernel_of(_traced_function(graph, traces.operands, self._precision))


@lru_cache(maxsize=256)
def _traced_function(
    graph: Graph, operands: tuple[Operand, ...], precision: Precision
) -> TracedFunction:
    return TracedFunction(operands, graph, len(graph.outputs) > 1, precision)


class Segments:
    """Those of one kernel. A number that no argument gave is compiled in until it changes.

    The bits are the same either way.
    """

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._segments: dict[Hashable, Segment] = {}
        # How many tapes there have been that differ only in shifts, counts and the like.
        self._variants: dict[Hashable, int] = {}
        self._fixed: dict[Tape, dict[int, Any]] = {}

    def of(
        self,
        steps: Sequence[Value],
        outputs: Sequence[Value],
        arithmetic: Sequence[Value],
        takes_sizes: bool,
    ) -> tuple[Segment, list[Value]]:
        """The segment, and its leaves. It computes the numbers of `arithmetic` again.

        Unless it `takes_sizes`, the indices that vary are compiled in.
        """
        taken = (*arithmetic, *steps)
        found = {leaf for step in taken for leaf in step.operands if leaf.array is not None}
        leaves = sorted(found.difference(arithmetic), key=attrgetter("order"))
        number_of = {value: number for number, value in enumerate((*leaves, *taken))}.__getitem__
        tape = Tape(
            tuple([(step.operation, *map(number_of, step.operands)) for step in taken]),
            tuple(map(number_of, outputs)),
        )
        key = tape, takes_sizes, bool(outputs[0].library), *[leaf.typed for leaf in leaves]
        segment = self._segments.get(key)
        if segment is None or not _still_hold(segment.fixed, leaves):
            fixed = self._fixed.get(tape)
            if fixed is None:
                fixed = {number: leaf.array for number, leaf in enumerate(leaves) if leaf.is_fixed}
            fixed = {n: value for n, value in fixed.items() if _still_hold({n: value}, leaves)}
            sizes = {n: leaf.array for n, leaf in enumerate(leaves) if leaf.typed.kind is Size}
            given = dict(sorted((fixed if takes_sizes else fixed | sizes).items()))
            segment = Segment(tape, leaves, steps, outputs, given, self._precision)
            functions = segment.functions
            count = self._variants.get(functions, 0) + (tape not in self._fixed)
            segment.is_fleeting = count > _MOST_VARIANTS and tape not in self._fixed
            keep(self._variants, functions, count, _MOST_SEGMENTS)
            keep(self._fixed, tape, fixed, _MOST_SEGMENTS)
            keep(self._segments, key, segment, _MOST_SEGMENTS)
        return segment, leaves


def _still_hold(fixed: dict[int, Any], leaves: Sequence[Value]) -> bool:
    for number, value in fixed.items():
        now = leaves[number].array
        if now is not value and (type(now) is not type(value) or constant(now) != constant(value)):
            return False
    return True
