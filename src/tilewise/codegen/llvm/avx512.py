"""The shorthand primitives as instructions of AVX-512. LLVM then drops the long way."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tilewise.codegen.llvm.builder import Function, scalar_type
from tilewise.ir.dtypes import FLOAT32, DType
from tilewise.ir.node import Node
from tilewise.ir.primitives import Primitive

_REGISTER_BYTES = 64
_CURRENT_ROUNDING = ("i32", "4")
# VGETMANT's choice of a result from 1 to 2, with no sign.
_POSITIVE_FROM_ONE = ("i32", "4")
# VFIXUPIMM's results, four bits each, from the lowest up: a quiet NaN for either kind of NaN, -inf
# for zero, no change for 1, NaN for -inf, inf for inf, NaN for negatives, no change for the rest.
_EDGES_OF_LOG = 0x03530422


def shorthand(function: Function, lanes: int, node: Node, operands: Sequence[str]) -> str:
    *given, long_way = operands
    if not function.module.machine.has("avx512f") or lanes * node.dtype.itemsize % _REGISTER_BYTES:
        return long_way
    register = _Register(function, node.dtype)
    ways: dict[str, Callable[..., str]] = {
        Primitive.SCALE: register.scale,
        Primitive.LOG_EDGES: register.log_edges,
        Primitive.EXPONENT: partial(register.exponent, node.attribute),
        Primitive.MANTISSA: partial(register.mantissa, node.attribute),
    }
    return register.over(lanes, ways[node.op], given)


class _Register(NamedTuple):
    function: Function
    dtype: DType

    @property
    def width(self) -> int:
        return _REGISTER_BYTES // self.dtype.itemsize

    @property
    def vector(self) -> str:
        return f"<{self.width} x {scalar_type(self.dtype)}>"

    def _call(self, stem: str, *operands: str | tuple[str, str]) -> str:
        name = f"llvm.x86.avx512.mask.{stem}.{'ps' if self.dtype == FLOAT32 else 'pd'}.512"
        typed = [(self.vector, it) if isinstance(it, str) else it for it in operands]
        every_lane = f"i{self.width}", "-1"
        return self.function.call_external(
            self.vector, name, [*typed, every_lane, _CURRENT_ROUNDING]
        )

    def scale(self, y: str, n: str) -> str:
        return self._call("scalef", y, n, y)

    def log_edges(self, y: str, x: str) -> str:
        item = f"i{8 * self.dtype.itemsize}"
        table = f"<{self.width} x {item}>", f"splat ({item} {_EDGES_OF_LOG})"
        return self._call("fixupimm", y, x, table, ("i32", "0"))

    def exponent(self, start: str, x: str) -> str:
        return self._moved(start, x, self._call("getexp", x, x), "fadd", 1.0)

    def mantissa(self, start: str, x: str) -> str:
        return self._moved(start, x, self._from_one(x), "fmul", 0.5)

    def _from_one(self, x: str) -> str:
        return self._call("getmant", x, _POSITIVE_FROM_ONE, x)

    def _moved(self, start: str, x: str, part: str, instruction: str, amount: float) -> str:
        """A part of x, changed where the mantissa from 1 to 2 is at least twice the start."""
        value, vector, item = self.function.value, self.vector, scalar_type(self.dtype)
        limit = f"splat ({item} {2 * float.fromhex(start)!r})"
        is_high = value(f"fcmp oge {vector} {self._from_one(x)}, {limit}")
        moved = value(f"{instruction} {vector} {part}, splat ({item} {amount})")
        return value(f"select <{self.width} x i1> {is_high}, {vector} {moved}, {vector} {part}")

    def over(self, lanes: int, one: Callable[..., str], operands: Sequence[str]) -> str:
        """A vector may take several registers."""
        if lanes == self.width:
            return one(*operands)
        call, whole = self.function.call_external, f"<{lanes} x {scalar_type(self.dtype)}>"
        suffixes = [f"v{count}f{8 * self.dtype.itemsize}" for count in (self.width, lanes)]
        extract, insert = ".".join(suffixes), ".".join(reversed(suffixes))
        result = self.function.value(f"freeze {whole} poison")
        for start in (("i64", str(lane)) for lane in range(0, lanes, self.width)):
            parts = (
                call(self.vector, f"llvm.vector.extract.{extract}", [(whole, it), start])
                for it in operands
            )
            into = [(whole, result), (self.vector, one(*parts)), start]
            result = call(whole, f"llvm.vector.insert.{insert}", into)
        return result
