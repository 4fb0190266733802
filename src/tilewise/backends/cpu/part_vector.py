"""The ends of a loop: fewer elements than a vector holds, and no access to memory past them."""

from tilewise.backends.llvm.builder import Function
from tilewise.ir.dtypes import DType


class PartVector:
    """A `buffer` of one vector, whose first `count` lanes stand for elements of an array."""

    def __init__(self, function: Function, dtype: DType, lanes: int, count: str) -> None:
        self._function, self._lanes, self._count, self._size = (
            function,
            lanes,
            count,
            dtype.itemsize,
        )
        self._item = f"i{8 * dtype.itemsize}"
        self._type = f"<{lanes} x {self._item}>"
        self._has_masks = dtype.itemsize >= function.module.machine.tuning.least_masked_bytes
        self.buffer = function.reserve(f"{self._type}, align 16")

    def read(self, start: str) -> None:
        function = self._function
        # Spare lanes repeat a real element: any other might send them down the rare path.
        vector = function.splat(self._item, function.load(self._item, start), self._lanes)
        if self._has_masks:
            operands = [("ptr", start), self._mask(), (self._type, vector)]
            vector = function.call_external(self._type, self._intrinsic("load"), operands)
        function.store(self._type, vector, self.buffer)
        if not self._has_masks:
            function.copy_bytes(self.buffer, start, self._bytes())

    def write(self, start: str) -> None:
        function = self._function
        if self._has_masks:
            vector = self._type, function.load(self._type, self.buffer)
            operands = [vector, ("ptr", start), self._mask()]
            function.call_external("void", self._intrinsic("store"), operands)
        else:
            function.copy_bytes(start, self.buffer, self._bytes())

    def _bytes(self) -> str:
        return self._function.value(f"mul i64 {self._count}, {self._size}")

    def _intrinsic(self, access: str) -> str:
        return f"llvm.masked.{access}.v{self._lanes}{self._item}.p0"

    def _mask(self) -> tuple[str, str]:
        function, lanes = self._function, self._lanes
        count = function.splat("i32", function.value(f"trunc i64 {self._count} to i32"), lanes)
        numbers = ", ".join(f"i32 {lane}" for lane in range(lanes))
        return f"<{lanes} x i1>", function.value(f"icmp slt <{lanes} x i32> <{numbers}>, {count}")
