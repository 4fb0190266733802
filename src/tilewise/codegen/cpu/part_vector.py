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


class PartVector(MaskedAccess):
    """The same for a processor that has no masks, by way of a buffer."""

    def load(self, start: str) -> str:
        function, buffer = self.function, self.function.reserve(f"{self.vector}, align 16")
        function.store(self.vector, self.filler(start), buffer)
        function.copy_bytes(buffer, start, self._byte_count())
        return function.load(self.vector, buffer)

    def store(self, vector: str, start: str) -> None:
        function, buffer = self.function, self.function.reserve(f"{self.vector}, align 16")
        function.store(self.vector, vector, buffer)
        function.copy_bytes(start, buffer, self._byte_count())

    def _byte_count(self) -> str:
        end = self.function.element(self.item, "null", self.count)
        return self.function.value(f"ptrtoint ptr {end} to i64")
