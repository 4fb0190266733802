"""The arithmetic of extended numbers, as loops of machine code.

An array of numbers has three rows: heads, tails and exponents. A number is
(head + tail) * 2**exponent, where 1 <= |head| < 2, or the head is zero or NaN.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.ir.dtypes import Array

# Several registers' worth, which hides the latency of the long chains below.
LANES = 16
# The exponent of zero: below any other, so that a sum takes the other operand's.
ZERO_EXPONENT = -(2**50)

_INTEGER, _FLOAT = ir.IntType(64), ir.DoubleType()
_INTEGERS, _FLOATS = ir.VectorType(_INTEGER, LANES), ir.VectorType(_FLOAT, LANES)
_BIAS, _FRACTION_BITS = 1023, 52


def _operator(for_floats: str, for_integers: str = "") -> Callable[[Any, Any], "_Vector"]:
    def method(self: "_Vector", other: Any) -> "_Vector":
        instruction = getattr(self.builder, for_floats if self.is_float else for_integers)
        return _Vector(self.builder, instruction(self.value, self.like(other).value))

    return method


class _Vector:
    """An LLVM vector of floats or integers, with operators."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.is_float = builder, value, value.type == _FLOATS

    def like(self, other: "_Vector | float") -> "_Vector":
        if isinstance(other, _Vector):
            return other
        return _Vector(self.builder, self.value.type([other] * LANES))

    __add__, __sub__ = _operator("fadd", "add"), _operator("fsub", "sub")
    __mul__, __truediv__ = _operator("fmul"), _operator("fdiv")
    __and__, __lshift__, __rshift__ = (_operator("", name) for name in ("and_", "shl", "lshr"))

    def __neg__(self) -> "_Vector":
        return _Vector(self.builder, self.builder.fneg(self.value))

    def __lt__(self, other: "_Vector | int") -> "_Vector":
        less = self.builder.icmp_signed("<", self.value, self.like(other).value)
        return _Vector(self.builder, less)

    def choose(self, chosen: "_Vector", otherwise: "_Vector") -> "_Vector":
        return _Vector(self.builder, self.builder.select(self.value, chosen.value, otherwise.value))

    def reinterpreted(self) -> "_Vector":
        other_type = _INTEGERS if self.is_float else _FLOATS
        return _Vector(self.builder, self.builder.bitcast(self.value, other_type))

    def fma(self, factor: "_Vector", addend: "_Vector") -> "_Vector":
        module, name = self.builder.module, f"llvm.fma.v{LANES}f64"
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(_FLOATS, [_FLOATS] * 3), name
        )
        operands = [self.value, factor.value, addend.value]
        return _Vector(self.builder, self.builder.call(function, operands))


_Pair: TypeAlias = tuple[_Vector, _Vector]


class _Number(NamedTuple):
    head: _Vector
    tail: _Vector
    exponent: _Vector

    def over_power(self, exponent: _Vector) -> _Pair:
        """The two words of self / 2**exponent, or zeros if that is too small to matter."""
        scale = _power_of_two(self.exponent - exponent)
        return self.head * scale, self.tail * scale


def _larger(a: _Vector, b: _Vector) -> _Vector:
    return (a < b).choose(b, a)


def _power_of_two(exponent: _Vector) -> _Vector:
    return (_larger(exponent + _BIAS, exponent.like(0)) << _FRACTION_BITS).reinterpreted()


def _biased_exponent(x: _Vector) -> _Vector:
    return (x.reinterpreted() >> _FRACTION_BITS) & 0x7FF


def _exact_sum(a: _Vector, b: _Vector) -> _Pair:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _carried(head: _Vector, tail: _Vector) -> _Pair:
    total = head + tail
    return total, tail - (total - head)


def _product(a: _Pair, b: _Pair) -> _Pair:
    head = a[0] * b[0]
    return head, a[0].fma(b[1], a[1].fma(b[0], a[0].fma(b[0], -head)))


def _normalized(head: _Vector, tail: _Vector, exponent: _Vector) -> _Number:
    """The number with its head's exponent moved out. An infinite head becomes NaN."""
    head, tail = _carried(head, tail)
    biased = _biased_exponent(head)
    scale = _power_of_two(biased.like(_BIAS) - biased)
    exponent = (biased < 1).choose(exponent.like(ZERO_EXPONENT), exponent + biased - _BIAS)
    return _Number(head * scale, tail * scale, exponent)


def from_float(x: _Number) -> _Number:
    """Only the head is read. It is first moved away from both ends of the range."""
    is_small = _biased_exponent(x.head) < _BIAS
    shift = is_small.choose(x.exponent.like(64), x.exponent.like(-64))
    return _normalized(x.head * _power_of_two(shift), x.head.like(0.0), shift.like(0) - shift)


def add(a: _Number, b: _Number) -> _Number:
    """The tails are summed exactly too, so the relative error is small however much cancels."""
    exponent = _larger(a.exponent, b.exponent)
    heads, tails = map(_exact_sum, a.over_power(exponent), b.over_power(exponent))
    head, tail = _carried(heads[0], heads[1] + tails[0])
    return _normalized(head, tail + tails[1], exponent)


def subtract(a: _Number, b: _Number) -> _Number:
    return add(a, _Number(-b.head, -b.tail, b.exponent))


def multiply(a: _Number, b: _Number) -> _Number:
    return _normalized(*_product(a[:2], b[:2]), a.exponent + b.exponent)


def divide(a: _Number, b: _Number) -> _Number:
    quotient = a.head / b.head
    remainder = b.tail.fma(-quotient, b.head.fma(-quotient, a.head) + a.tail)
    return _normalized(quotient, remainder / b.head, a.exponent - b.exponent)


def _horner_step(total: _Pair, x: _Pair, coefficient: _Pair) -> _Pair:
    product = _product(total, x)
    head, error = _exact_sum(product[0], coefficient[0])
    return _carried(head, product[1] + coefficient[1] + error)


class _ArrayArgument(NamedTuple):
    """An array argument. A short one, of `LANES` columns, is repeated."""

    builder: Any
    start: Any
    columns: Any

    def _place(self, row: int, column: Any) -> Any:
        builder = self.builder
        column = builder.select(builder.icmp_signed("<", column, self.columns), column, _INTEGER(0))
        offset = builder.add(builder.mul(self.columns, _INTEGER(row)), column)
        vectors = _INTEGERS if row == 2 else _FLOATS
        return builder.bitcast(builder.gep(self.start, [offset]), vectors.as_pointer())

    def load(self, column: Any) -> _Number:
        rows = (self.builder.load(self._place(row, column), align=8) for row in range(3))
        return _Number(*(_Vector(self.builder, row) for row in rows))

    def store(self, column: Any, number: _Number) -> None:
        for row, vector in enumerate(number):
            self.builder.store(vector.value, self._place(row, column), align=8)


def _repeat(
    builder: Any, columns: Any, body: Callable[..., tuple[_Vector, ...]], *state: _Vector
) -> tuple[_Vector, ...]:
    """state = body(column, *state), for every `LANES`th column."""
    before, block = builder.block, builder.append_basic_block()
    builder.branch(block)
    builder.position_at_end(block)
    first = [_INTEGER(0), *(word.value for word in state)]
    column, *carried = phis = [builder.phi(value.type) for value in first]
    state = body(column, *(_Vector(builder, phi) for phi in carried))
    following = [builder.add(column, _INTEGER(LANES)), *(word.value for word in state)]
    for phi, initial, later in zip(phis, first, following, strict=True):
        phi.add_incoming(initial, before)
        phi.add_incoming(later, builder.block)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", following[0], columns), block, after)
    builder.position_at_end(after)
    return state


def _horner(column: Any, x: _ArrayArgument, coefficients: _ArrayArgument) -> _Number:
    number = x.load(column)
    zero = number.exponent.like(0)
    words = number.over_power(zero)

    def step(term: Any, head: _Vector, tail: _Vector) -> _Pair:
        return _horner_step((head, tail), words, coefficients.load(term)[:2])

    head, tail = _repeat(x.builder, coefficients.columns, step, *[number.head.like(0.0)] * 2)
    return _normalized(head, tail, zero)


class _CompiledLoop:
    """Compiles `result(column, *operands)`, and runs it on arrays."""

    def __init__(self, result: Callable[..., _Number], arity: int) -> None:
        module, arrays = ir.Module(), arity + 1
        signature = ir.FunctionType(ir.VoidType(), [_FLOAT.as_pointer(), _INTEGER] * arrays)
        function = ir.Function(module, signature, "loop")
        builder = ir.IRBuilder(function.append_basic_block())
        out, *operands = (
            _ArrayArgument(builder, *function.args[2 * n : 2 * n + 2]) for n in range(arrays)
        )

        def body(column: Any) -> tuple[()]:
            out.store(column, result(column, *operands))
            return ()

        _repeat(builder, out.columns, body)
        builder.ret_void()
        self._code = NativeFunction(str(module), "loop")
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p, ctypes.c_int64] * arrays)
        self._call = prototype(self._code.address)

    def __call__(self, columns: int, *operands: Array) -> Array:
        out = np.empty((3, columns))
        self._call(
            *(
                argument
                for rows in (out, *operands)
                for argument in (rows.ctypes.data, rows.shape[1])
            )
        )
        return out


@cache
def _elementwise_loop(operation: Callable[..., _Number], arity: int) -> _CompiledLoop:
    return _CompiledLoop(
        lambda column, *arrays: operation(*(array.load(column) for array in arrays)), arity
    )


@cache
def _horner_loop() -> _CompiledLoop:
    return _CompiledLoop(_horner, 2)


def elementwise(operation: Callable[..., _Number], *operands: Array) -> Array:
    columns = max(rows.shape[1] for rows in operands)
    return _elementwise_loop(operation, len(operands))(columns, *operands)


def polynomial(x: Array, coefficients: Array) -> Array:
    """The coefficients have no exponent. They come highest degree first, each `LANES` times."""
    return _horner_loop()(x.shape[1], x, coefficients)
