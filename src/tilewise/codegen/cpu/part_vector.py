"""The ends of a loop: fewer elements than a vector holds, and no access to memory past them."""

from dataclasses import dataclass

from tilewise.codegen.llvm.builder import Function
from tilewise.ir.dtypes import DType


def has_masks(function: Function, dtype: DType) -> bool:
    return dtype.itemsize >= function.module.machine.tuning.least_masked_bytes


def lane_numbers(type_: str, lanes: int) -> str:
    return f"<{', '.join(f'{type_} {lane}' for lane in range(lanes))}>"


@dataclass(frozen=True)
class MaskedAccess:
    """Loads and stores of a vector's first `count` lanes."""

    function: Function
    item: str
    lanes: int
    count: str

    @property
    def vector(self) -> str:
        return f"<{self.lanes} x {self.item}>"

    def filler(self, start: str) -> str:
        """Spare lanes repeat a real element: any other might send them down the rare path."""
        return self.function.splat(self.item, self.function.load(self.item, start), self.lanes)

    def load(self, start: str) -> str:
        operands = [("ptr", start), self._mask(), (self.vector, self.filler(start))]
        return self.function.call_external(self.vector, self._intrinsic("load"), operands)

    def store(self, vector: str, start: str) -> None:
        operands = [(self.vector, vector), ("ptr", start), self._mask()]
        self.function.call_external("void", self._intrinsic("store"), operands)

    def _intrinsic(self, access: str) -> str:
        suffix = {"float": "f32", "double": "f64"}.get(self.item, self.item)
        return f"llvm.masked.{access}.v{self.lanes}{suffix}.p0"

    def _mask(self) -> tuple[str, str]:
        function, lanes = self.function, self.lanes
        count = function.splat("i32", function.value(f"trunc i64 {self.count} to i32"), lanes)
        is_real = f"icmp slt <{lanes} x i32> {lane_numbers('i32', lanes)}, {count}"
        return f"<{lanes} x i1>", function.value(is_real)


class PartVector:
    """A `buffer` of one vector, whose first `count` lanes stand for elements of an array."""

    def __init__(self, function: Function, dtype: DType, lanes: int, count: str) -> None:
        self._function, self._dtype = function, dtype
        self._access = MaskedAccess(function, f"i{8 * dtype.itemsize}", lanes, count)
        self.buffer = function.reserve(f"{self._access.vector}, align 16")

    def read(self, start: str) -> None:
        function, access = self._function, self._access
        if has_masks(function, self._dtype):
            function.store(access.vector, access.load(start), self.buffer)
        else:
            function.store(access.vector, access.filler(start), self.buffer)
            function.copy_bytes(self.buffer, start, self._bytes())

    def write(self, start: str) -> None:
        function, access = self._function, self._access
        if has_masks(function, self._dtype):
            access.store(function.load(access.vector, self.buffer), start)
        else:
            function.copy_bytes(start, self.buffer, self._bytes())

    def _bytes(self) -> str:
        return self._function.value(f"mul i64 {self._access.count}, {self._dtype.itemsize}")
