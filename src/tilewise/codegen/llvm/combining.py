"""The steps of a reduction, and the pairing of its blocks, for every back end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from tilewise.codegen.llvm.builder import Function
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.llvm.sizes import smaller
from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import DType
from tilewise.ir.graph import Graph
from tilewise.ir.node import constant
from tilewise.ops.numerics.value import Value, select, subroutine


@cache
def _step(combine: Combine, dtype: DType) -> Graph:
    def step(state: Value, new: Value) -> Value:
        if combine in (Combine.ADD, Combine.MULTIPLY):
            return state + new if combine is Combine.ADD else state * new
        return select(state < new if combine is Combine.MAX else new < state, new, state)

    return subroutine(step, dtype, dtype)


class Combiner:
    """Emits one reduction's steps, on vectors of any length."""

    def __init__(self, function: Function, combine: Combine, dtype: DType) -> None:
        self._function, self._combine, self.dtype = function, combine, dtype
        self.rounds = combine.rounds(dtype)

    def __call__(self, state: str, new: str, lanes: int = 1) -> str:
        return Emitter(self._function, lanes).result(_step(self._combine, self.dtype), [state, new])

    def identity(self, lanes: int = 1) -> str:
        graph = Graph((), (self._combine.identity(self.dtype),))
        return Emitter(self._function, lanes).result(graph, [])

    def neutral(self) -> str:
        """It leaves even -0 as it is, which the identity of a sum doesn't."""
        if not (self.rounds and self._combine is Combine.ADD):
            return self.identity()
        return Emitter(self._function, 1).result(Graph((), (constant(-0.0, self.dtype),)), [])

    def vector(self, lanes: int = 1) -> str:
        return Emitter(self._function, lanes).vector(self.dtype)


@contextmanager
def paired_blocks(
    function: Function, count: str, block: str, merge: Callable[[str, str], None]
) -> Iterator[tuple[str, str, str]]:
    """A loop over blocks of 2**k elements: each one's start and stop, and its slot on a stack.

    Two results of one size are merged into the lower slot, as a binary counter carries. That pairs
    neighbours, and leaves the whole result in slot 0.
    """
    value = function.value

    def bits(name: str, number: str) -> str:
        flag = [("i1", "true")] * (name == "cttz")
        return function.call_external("i64", f"llvm.{name}.i64", [("i64", number), *flag])

    def merge_down(top: str, times: str) -> None:
        with function.loop(0, times) as done:
            upper = value(f"sub i64 {top}, {done}")
            merge(value(f"sub i64 {upper}, 1"), upper)

    shift = bits("cttz", block)
    with function.loop(0, count, block) as start:
        number = value(f"lshr i64 {start}, {shift}")
        slot, stop = bits("ctpop", number), value(f"add i64 {start}, {block}")
        yield start, smaller(function, stop, count), slot
        # The last block carries all the way.
        is_last = value(f"icmp sge i64 {stop}, {count}")
        carries = bits("cttz", value(f"add i64 {number}, 1"))
        merge_down(slot, value(f"select i1 {is_last}, i64 {slot}, i64 {carries}"))
