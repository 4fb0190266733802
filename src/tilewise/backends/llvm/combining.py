"""The step of a fold, for every back end."""

from functools import cache

from tilewise.backends.llvm.builder import Function
from tilewise.backends.llvm.emitter import Emitter
from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import DType
from tilewise.ir.graph import Graph
from tilewise.ops.numerics.value import Value, select, subroutine


@cache
def _step(combine: Combine, dtype: DType) -> Graph:
    def step(state: Value, new: Value) -> Value:
        if combine in (Combine.ADD, Combine.MULTIPLY):
            return state + new if combine is Combine.ADD else state * new
        return select(state < new if combine is Combine.MAX else new < state, new, state)

    return subroutine(step, dtype, dtype)


class Combiner:
    """Emits one fold's steps, on vectors of any length."""

    def __init__(self, function: Function, combine: Combine, dtype: DType) -> None:
        self._function, self._combine, self.dtype = function, combine, dtype
        self.rounds = combine.rounds(dtype)

    def __call__(self, state: str, new: str, lanes: int = 1) -> str:
        return Emitter(self._function, lanes).result(_step(self._combine, self.dtype), [state, new])

    def identity(self, lanes: int = 1) -> str:
        graph = Graph((), (self._combine.identity(self.dtype),))
        return Emitter(self._function, lanes).result(graph, [])

    def vector(self, lanes: int = 1) -> str:
        return Emitter(self._function, lanes).vector(self.dtype)
