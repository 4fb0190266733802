"""Which of the products that could be fused are left to NumPy, whose BLAS would be quicker.

A fused product of floats runs at a half to the whole of BLAS's speed. It wins where calls cost
more than the sums, and where it spares a large operand the way through memory.
"""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tilewise.ir.dtypes import FLOAT32, FLOAT64, is_bfloat16
from tilewise.ops.along.sizes import node_shapes, rows_of
from tilewise.ops.reductions.contraction import CONTRACTION, FEW_TERMS, term_count
from tilewise.runtime.recording.inference.operations import Operation
from tilewise.runtime.recording.inference.tapes import single, traced
from tilewise.runtime.recording.inference.typed import Typed, size_of
from tilewise.runtime.recording.pending.values import Value

# In terms. So few take about as long as a call does. BLAS is quicker on two matrices.
_SMALL, _SMALL_MATRICES = 2**12, 2**10
# In elements. On a stack of such matrices or vectors, BLAS spends its time being called.
_TINY_CORE = 48
# Up to this length, two float32 vectors stay in cache, and their wide sum keeps up with BLAS's.
_CACHED = 2**17
# The products that call BLAS, and the most axes that one call takes. NumPy's others are slow.
_CALL_BLAS = {
    **dict.fromkeys(("matmul", "matvec", "vecmat", "dot", ".dot", "inner"), 2),
    **dict.fromkeys(("vdot", "tensordot"), sys.maxsize),
    "vecdot": 1,
}


class _Work(NamedTuple):
    terms: int
    terms_in_a_sum: int


@lru_cache(maxsize=1024)
def _work(operation: Operation, operands: tuple[Typed, ...]) -> _Work:
    graph = traced(single(operation, len(operands)), operands).graph
    if (result := graph.outputs[0]).op != CONTRACTION:
        return _Work(0, 0)
    rows = rows_of(result, node_shapes(graph, [typed.shape for typed in operands]))
    return _Work(rows.arguments[1], term_count(rows))


def _blas_work(operation: Operation, values: Sequence[Value]) -> _Work | None:
    """None unless NumPy would hand the operands to BLAS as they are, and in large pieces."""
    axes = _CALL_BLAS.get(operation.function.__name__)
    arrays = [value.typed for value in values if value.typed.shape]
    if axes is None or {typed.dtype for typed in arrays} not in ({FLOAT32}, {FLOAT64}):
        return None
    is_stack = any(len(typed.shape) > axes for typed in arrays)
    if is_stack and all(math.prod(typed.shape[-axes:]) <= _TINY_CORE for typed in arrays):
        return None
    return _work(operation, tuple(value.typed for value in values))


def is_for_numpy(operation: Operation, values: Sequence[Value], must_fuse: bool) -> bool:
    """For a step that sums a product's terms."""
    if operation.precision == "exact":  # A sum has no such precision.
        return True
    if libraries := [value.library for value in values if value.library]:
        return any(library.is_on_host for library in libraries)
    if any(is_bfloat16(value.typed.dtype) for value in values):  # NumPy has no one rule for it.
        return True
    work = None if must_fuse else _blas_work(operation, values)
    if work is None:
        return False
    if len(values) > 2:  # BLAS writes straight to `out`.
        return True
    # The operands that have an element for each term, as the matrix has beside a vector.
    whole = [value for value in values if size_of(value.typed) == work.terms]
    if work.terms <= (_SMALL if whole else _SMALL_MATRICES):
        return False
    if any(value.array is None and value.weight.passes for value in whole):
        return False
    is_single = values[0].typed.dtype == FLOAT32
    if work.terms_in_a_sum > FEW_TERMS:
        return len(whole) < 2 or (is_single and work.terms > _CACHED)
    if whole:  # To shuffle short rows of float64 apart takes longer than BLAS's whole product.
        return not is_single and whole[0].typed.shape[-1] == work.terms_in_a_sum
    return all(work.terms > FEW_TERMS * size_of(value.typed) for value in values)


def is_slower_alone(step: Value) -> bool:
    """Whether a pending step is a product that pays only beside other work."""
    assert step.operation
    work = _blas_work(step.operation, step.operands) if step.weight.is_product else None
    return work is not None and work.terms > _SMALL and work.terms_in_a_sum >= FEW_TERMS
