"""How the threads of a block reduce their values, in the order of `ir/axes.py`."""

from tilewise.codegen.cuda.simt import THREADS, barrier, shared_memory
from tilewise.codegen.llvm.builder import Function
from tilewise.codegen.llvm.combining import Combiner
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.ir.axes import LANES

WARP = 32
_SLOT_BYTES = 8


class Exchange:
    """Every thread of the block must run each of these. Values are vectors of one lane."""

    def __init__(self, function: Function, name: str, thread: str) -> None:
        self._function, self._thread = function, thread
        self._slots = shared_memory(function, f"{name}_exchange", THREADS * _SLOT_BYTES)

    def move(self, combine: Combiner, own: str, to: str, only_if: str = "true") -> str:
        """Send a value to the thread `to`. A thread that gets none has an old one."""
        function, emitter, dtype = self._function, Emitter(self._function, 1), combine.dtype
        with function.when(only_if):
            emitter.store(dtype, own, function.element("i64", self._slots, to), dtype.itemsize)
        barrier(function)
        got = emitter.load(
            dtype, function.element("i64", self._slots, self._thread), dtype.itemsize
        )
        barrier(function)
        return got

    def reduce_lanes(self, combine: Combiner, own: str, lanes: str) -> str:
        """Halving, among each `lanes` neighbours."""
        for level in reversed(range(LANES.bit_length() - 1)):
            own = self._pair(combine, own, 1 << level, lanes)
        return own

    def reduce_parts(self, combine: Combiner, own: str, parts: str) -> str:
        """Neighbours in pairs, among each `parts` of them."""
        for level in range(WARP.bit_length() - 1):
            own = self._pair(combine, own, 1 << level, parts)
        return own

    def _pair(self, combine: Combiner, own: str, distance: int, group: str) -> str:
        value, type_ = self._function.value, combine.vector()
        both = combine(own, self._shuffle(combine, own, distance))
        is_within = value(f"icmp slt i64 {distance}, {group}")
        return value(f"select i1 {is_within}, {type_} {both}, {type_} {own}")

    def _shuffle(self, combine: Combiner, own: str, distance: int) -> str:
        """The value of the thread whose number differs in that bit. It travels as 32-bit words."""
        function, value, bits = self._function, self._function.value, 8 * combine.dtype.itemsize
        count = -(-bits // 32)
        words, number = f"<{count} x i32>", value(f"bitcast {combine.vector()} {own} to i{bits}")
        if bits < 32:
            number = value(f"zext i{bits} {number} to i32")
        vector = value(f"bitcast i{32 * count} {number} to {words}")
        for place in range(count):
            word = value(f"extractelement {words} {vector}, i32 {place}")
            # All threads take part, and the warp is one segment.
            operands = [("i32", str(operand)) for operand in (-1, word, distance, WARP - 1)]
            word = function.call_external("i32", "llvm.nvvm.shfl.sync.bfly.i32", operands)
            vector = value(f"insertelement {words} {vector}, i32 {word}, i32 {place}")
        number = value(f"bitcast {words} {vector} to i{32 * count}")
        if bits < 32:
            number = value(f"trunc i32 {number} to i{bits}")
        return value(f"bitcast i{bits} {number} to {combine.vector()}")
