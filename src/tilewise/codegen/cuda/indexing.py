"""How a GPU thread finds its elements, and the parameter block that tells it.

A kernel has one parameter, a block of 64-bit words: a word for each operand (its address, or its
value), then the words of `index_words`. So new sizes and strides need no new code.
"""

import math
from collections.abc import Sequence

from tilewise.codegen.llvm.builder import Function
from tilewise.codegen.operands import Operand, Pattern
from tilewise.ir.dtypes import Shape

VECTOR_BYTES = 16
WORD_BYTES = 8
MOST_PARAMETER_BYTES = 4096


SCALARS = (Pattern.VALUE, Pattern.UNIFORM)
_WITH_STRIDES = (Pattern.DENSE_ROWS, Pattern.PER_ROW, Pattern.STRIDED)


def reciprocal(extent: int) -> tuple[int, int]:
    """(m, s) such that n // extent == (n * m) >> (64 + s), for n < 2**63 and extent >= 2."""
    bits = (extent - 1).bit_length()
    return ((1 << (63 + bits)) - 1) // extent + 1, bits - 1


def index_words(extents: Shape, strides: Sequence[Shape], operands: Sequence[Operand]) -> list[int]:
    """The element count, each inner axis's extent and its reciprocal, then the strides in bytes."""
    words = [math.prod(extents)]
    for extent in extents[1:]:
        multiplier, shift = reciprocal(extent)
        # Words are signed, and the multiplier's top bit is set.
        words += [extent, multiplier - 2**64, shift]
    for steps, operand in zip(strides, operands, strict=True):
        if operand.pattern in _WITH_STRIDES:
            words += steps
    return words


def word_count(rank: int, operands: Sequence[Operand]) -> int:
    """The length of the whole parameter block."""
    strided = sum(operand.pattern in _WITH_STRIDES for operand in operands)
    return len(operands) + 1 + 3 * (rank - 1) + rank * strided


class Indexer:
    """Reads the parameter block on entry, and then emits addresses."""

    def __init__(
        self, function: Function, block: str, rank: int, operands: Sequence[Operand]
    ) -> None:
        self._function = function
        self._operands = operands
        self._positions: dict[str, list[str]] = {}
        words = (
            function.element("i64", block, place) for place in range(word_count(rank, operands))
        )

        def read(type_: str = "i64") -> str:
            return function.value(f"load {type_}, ptr {next(words)}, align {WORD_BYTES}")

        def read_address() -> str:
            return function.value(
                f"addrspacecast ptr addrspace(1) {read('ptr addrspace(1)')} to ptr"
            )

        # The address of each operand's first element.
        self.bases = [
            next(words)
            if one.pattern is Pattern.VALUE
            else read("ptr")
            if one.is_iota
            else read_address()
            for one in operands
        ]
        self.count = read()
        self._inner_axes = [(read(), read(), read()) for _ in range(rank - 1)]
        self._strides = [
            [read() for _ in range(rank)] if one.pattern in _WITH_STRIDES else []
            for one in operands
        ]

    def address(self, place: int, type_: str, index: str) -> str:
        """Where an operand keeps the element with this row-major index."""
        function, address = self._function, self.bases[place]
        if not self._strides[place]:
            return function.element(type_, address, index)
        if index not in self._positions:
            self._positions[index] = self._position(index)
        axes = list(zip(self._positions[index], self._strides[place], strict=True))
        for along, stride in (
            axes[:-1] if self._operands[place].pattern is Pattern.PER_ROW else axes
        ):
            address = function.element("i8", address, function.value(f"mul i64 {along}, {stride}"))
        return address

    def _position(self, index: str) -> list[str]:
        """A GPU has no divide instruction, so each quotient is a product's upper half."""
        value = self._function.value
        position = []
        for extent, multiplier, shift in reversed(self._inner_axes):
            left, right = (value(f"zext i64 {word} to i128") for word in (index, multiplier))
            product = value(f"mul i128 {left}, {right}")
            upper = value(f"trunc i128 {value(f'lshr i128 {product}, 64')} to i64")
            quotient = value(f"lshr i64 {upper}, {shift}")
            position.append(value(f"sub i64 {index}, {value(f'mul i64 {quotient}, {extent}')}"))
            index = quotient
        return [index, *reversed(position)]
