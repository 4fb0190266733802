"""Values made of primitives, with operators, so that an expansion reads like the mathematics."""

import operator
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from tilewise.ir.dtypes import BOOL, FLOATS, HALVES, DType, signed_like, unsigned_like
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, Node, constant, constant_value, input_node
from tilewise.ir.primitives import Column, Primitive

Number: TypeAlias = int | float | Fraction
Term: TypeAlias = "Value | Number"

# Enough folding that a constant operand picks its branch, as the 2 in pow(x, 2) does.
_FOLDS: dict[str, Callable[..., Any]] = {
    Primitive.ADD: operator.add,
    Primitive.SUBTRACT: operator.sub,
    Primitive.LESS: operator.lt,
    Primitive.LESS_EQUAL: operator.le,
    Primitive.EQUAL: operator.eq,
    Primitive.AND: operator.and_,
    Primitive.OR: operator.or_,
    Primitive.XOR: operator.xor,
    Primitive.NEGATE: operator.neg,
    Primitive.ABS: operator.abs,
    Primitive.TRUNC: np.trunc,
}


def _binary(primitive: Primitive, *, reflected: bool = False) -> Callable[["Value", Term], "Value"]:
    compares = primitive in (Primitive.LESS, Primitive.LESS_EQUAL, Primitive.EQUAL)

    def method(self: "Value", other: Term) -> "Value":
        operands = (self.like(other), self) if reflected else (self, self.like(other))
        return primitive_value(primitive, BOOL if compares else self.dtype, *operands)

    return method


class Value:
    """A primitive node. Python numbers beside it take its dtype; nothing else converts."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def bits(self) -> "Value":
        return self.view(signed_like(self.dtype))

    def like(self, term: Term) -> "Value":
        if isinstance(term, Value):
            assert term.dtype == self.dtype, (term.dtype, self.dtype)
            return term
        return literal(term, self.dtype)

    def view(self, dtype: DType) -> "Value":
        if self.node.op == CONSTANT:
            return Value(Node(CONSTANT, dtype, attribute=self.node.attribute))
        return self if dtype == self.dtype else primitive_value(Primitive.BITCAST, dtype, self)

    def to(self, dtype: DType) -> "Value":
        if dtype == self.dtype:
            return self
        if self.node.op == CONSTANT and self.is_float and dtype in FLOATS and dtype not in HALVES:
            return Value(constant(constant_value(self.node), dtype))
        return primitive_value(Primitive.CONVERT, dtype, self)

    __add__ = __radd__ = _binary(Primitive.ADD)
    __mul__ = __rmul__ = _binary(Primitive.MULTIPLY)
    __sub__, __rsub__ = _binary(Primitive.SUBTRACT), _binary(Primitive.SUBTRACT, reflected=True)
    __truediv__, __rtruediv__ = _binary(Primitive.DIVIDE), _binary(Primitive.DIVIDE, reflected=True)
    __and__, __or__, __xor__ = _binary(Primitive.AND), _binary(Primitive.OR), _binary(Primitive.XOR)
    __lshift__, __rshift__ = _binary(Primitive.SHIFT_LEFT), _binary(Primitive.SHIFT_RIGHT)
    __lt__, __gt__ = _binary(Primitive.LESS), _binary(Primitive.LESS, reflected=True)
    __le__, __ge__ = _binary(Primitive.LESS_EQUAL), _binary(Primitive.LESS_EQUAL, reflected=True)

    def __eq__(self, other: Term) -> "Value":  # type: ignore[override]
        return primitive_value(Primitive.EQUAL, BOOL, self, self.like(other))

    def __ne__(self, other: Term) -> "Value":  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> "Value":
        return self ^ Value(constant(~np.zeros((), self.dtype), self.dtype))

    def __neg__(self) -> "Value":
        return self.unary(Primitive.NEGATE) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        if self.is_float:
            return self.unary(Primitive.ABS)
        return select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __bool__(self) -> bool:
        raise TypeError("An expansion can't branch on a value: use select.")

    def unary(self, primitive: Primitive) -> "Value":
        return primitive_value(primitive, self.dtype, self)


def literal(number: Number, dtype: DType) -> Value:
    return Value(constant(float(number) if dtype in FLOATS else number, dtype))


def primitive_value(
    primitive: Primitive, dtype: DType, *operands: Value, attribute: Hashable = None
) -> Value:
    args = tuple(operand.node for operand in operands)
    if primitive in _FOLDS and all(arg.op == CONSTANT for arg in args):
        with np.errstate(all="ignore"):
            return Value(constant(_FOLDS[primitive](*map(constant_value, args)), dtype))
    return Value(Node(primitive, dtype, args, attribute))


def select(
    condition: Value, chosen: Term, otherwise: Term, *, attribute: str | None = None
) -> Value:
    model = chosen if isinstance(chosen, Value) else otherwise
    assert isinstance(model, Value)
    chosen, otherwise = model.like(chosen), model.like(otherwise)
    if condition.node.op == CONSTANT:
        return chosen if condition.node.attribute else otherwise
    return primitive_value(
        Primitive.SELECT, model.dtype, condition, chosen, otherwise, attribute=attribute
    )


def fma(a: Value, b: Term, c: Term) -> Value:
    """a * b + c, rounded once."""
    return primitive_value(Primitive.FMA, a.dtype, a, a.like(b), a.like(c))


def sqrt(x: Value) -> Value:
    return x.unary(Primitive.SQRT)


def pick(index: Value, entries: Sequence[Number], dtype: DType) -> Value:
    """The entry that the index's low bits name. The index is an integer as wide as the dtype.

    The entries are padded to a power of two. Up to 128 bytes of them stay in registers on x86.
    """
    bits = _padded_bits(entries, dtype)
    if len(set(bits)) == 1:
        return literal(entries[0], dtype)
    return primitive_value(Primitive.PICK, dtype, index, attribute=bits)


def pick_row(index: Value, rows: Sequence[Sequence[Number]], dtype: DType) -> list[Value]:
    """As `pick`, for each column. From memory, that takes half the instructions of single picks."""
    tables = tuple(_padded_bits(column, dtype) for column in zip(*rows, strict=True))
    columns = (Column(tables, place) for place in range(len(tables)))
    return [primitive_value(Primitive.PICK, dtype, index, attribute=column) for column in columns]


def _padded_bits(entries: Sequence[Number], dtype: DType) -> tuple[int, ...]:
    bits = np.array(list(map(float, entries)) if dtype in FLOATS else entries, dtype)
    padded = np.pad(bits, (0, 2 ** (len(bits) - 1).bit_length() - len(bits)), "edge")
    return tuple(padded.view(unsigned_like(dtype)).tolist())


def subroutine(function: Callable[..., Value], *dtypes: DType) -> Graph:
    inputs = tuple(input_node(position, dtype) for position, dtype in enumerate(dtypes))
    return Graph(inputs, (function(*map(Value, inputs)).node,))


def rare(ordinary: Value, common: Value, general: Callable[..., Value], *operands: Value) -> Value:
    """`common` where `ordinary` holds, else `general(*operands)`, which runs only when needed."""
    graph = subroutine(general, *(operand.dtype for operand in operands))
    if ordinary.node.op == CONSTANT:
        [inlined] = graph.applied_to([operand.node for operand in operands])
        return select(ordinary, common, Value(inlined))
    return primitive_value(
        Primitive.RARE, common.dtype, ordinary, common, *operands, attribute=graph
    )
