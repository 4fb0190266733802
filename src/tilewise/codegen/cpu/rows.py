"""How a loop over rows and columns reads and writes an operand, a vector of columns at a time."""

from typing import NamedTuple

from tilewise.codegen.cpu.part_vector import MaskedAccess, PartVector, has_masks, lane_numbers
from tilewise.codegen.llvm.builder import Function, memory_type
from tilewise.codegen.llvm.sizes import smaller
from tilewise.codegen.operands import Operand, Pattern

_CACHE_LINE = 64
# With no masks, a longer vector that is cut short goes through a buffer, not lane by lane.
_MOST_SINGLE_LANES = 8


class Row(NamedTuple):
    """An operand in one row. Vectors are of its type in memory."""

    function: Function
    operand: Operand
    address: str
    stride: str
    lanes: int

    @property
    def item(self) -> str:
        return memory_type(
            self.operand.dtype.newbyteorder("=") if self._swaps else self.operand.dtype
        )

    @property
    def vector(self) -> str:
        return f"<{self.lanes} x {self.item}>"

    @property
    def _swaps(self) -> bool:
        return not self.operand.dtype.isnative

    @property
    def _is_dense(self) -> bool:
        return self.operand.pattern is Pattern.DENSE_ROWS

    def _at(self, column: str) -> str:
        if self._is_dense:
            return self.function.element(self.item, self.address, column)
        offset = self.function.value(f"mul i64 {column}, {self.stride}")
        return self.function.element("i8", self.address, offset)

    def _lanes_at(self, column: str, last: str | None) -> list[str]:
        """Lanes past `last` repeat it: any other element might be out of bounds, or rare."""
        function, first = self.function, self._at(column)
        stride = str(self.operand.dtype.itemsize) if self._is_dense else self.stride
        addresses = [first]
        for lane in map(str, range(1, self.lanes)):
            taken = lane if last is None else smaller(function, lane, last)
            addresses.append(
                function.element("i8", first, function.value(f"mul i64 {taken}, {stride}"))
            )
        return addresses

    def _masked(self, last: str | None) -> MaskedAccess | None:
        if not (last and self._is_dense):
            return None
        is_masked = has_masks(self.function, self.operand.dtype)
        if not is_masked and self.lanes <= _MOST_SINGLE_LANES:
            return None
        count = self.function.value(f"add i64 {last}, 1")
        return (MaskedAccess if is_masked else PartVector)(
            self.function, self.item, self.lanes, count
        )

    def _in_order(self, vector: str) -> str:
        if not self._swaps:
            return vector
        function, bits = self.function, 8 * self.operand.dtype.itemsize
        words = f"<{self.lanes} x i{bits}>"
        vector = function.value(f"bitcast {self.vector} {vector} to {words}")
        vector = function.call_external(
            words, f"llvm.bswap.v{self.lanes}i{bits}", [(words, vector)]
        )
        return function.value(f"bitcast {words} {vector} to {self.vector}")

    def spread(self) -> str:
        """The first element, in every lane."""
        function = self.function
        if self.operand.is_iota:
            first = function.value(f"ptrtoint ptr {self.address} to i64")
        else:
            first = function.load(self.item, self.address)
        return self._in_order(function.splat(self.item, first, self.lanes))

    def load(self, column: str, last: str | None = None) -> str:
        """`last` is the last lane that is within the row, if any is not."""
        function, value = self.function, self.function.value
        if self.operand.is_iota:
            strides = function.splat("i64", self.stride, self.lanes)
            numbers = lane_numbers("i64", self.lanes)
            if last is not None:
                # A fetch must stay within its array in the lanes past the row's end too.
                ends = [
                    (self.vector, numbers),
                    (self.vector, function.splat("i64", last, self.lanes)),
                ]
                numbers = function.call_external(self.vector, f"llvm.smin.v{self.lanes}i64", ends)
            offsets = value(f"mul {self.vector} {strides}, {numbers}")
            first = self._replace(address=self._at(column)).spread()
            return value(f"add {self.vector} {first}, {offsets}")
        if self._is_dense and last is None:
            return self._in_order(function.load(self.vector, self._at(column)))
        if masked := self._masked(last):
            return self._in_order(masked.load(self._at(column)))
        vector = "poison"
        for lane, address in enumerate(self._lanes_at(column, last)):
            item = function.load(self.item, address)
            vector = value(f"insertelement {self.vector} {vector}, {self.item} {item}, i32 {lane}")
        return self._in_order(vector)

    def prefetch(self, column: str, count: int) -> None:
        first = self._at(column)
        for offset in range(0, count * self.operand.dtype.itemsize, _CACHE_LINE):
            # To be read, into all levels of the data cache. A bad address does no harm.
            hints = [("i32", "0"), ("i32", "3"), ("i32", "1")]
            line = self.function.element("i8", first, offset)
            self.function.call_external("void", "llvm.prefetch.p0", [("ptr", line), *hints])

    def store(self, vector: str, column: str, last: str | None = None) -> None:
        function, vector = self.function, self._in_order(vector)
        if self._is_dense and last is None:
            function.store(self.vector, vector, self._at(column))
            return
        if masked := self._masked(last):
            masked.store(vector, self._at(column))
            return
        # Backwards, so that the last real lane overwrites those past it.
        for lane, address in reversed(list(enumerate(self._lanes_at(column, last)))):
            item = function.value(f"extractelement {self.vector} {vector}, i32 {lane}")
            function.store(self.item, item, address)
