"""The operators of `ir/size_operators.py`, on 64-bit integers."""

from tilewise.codegen.llvm.builder import Function
from tilewise.ir.size_operators import Operator


def smaller(function: Function, a: str, b: str | int) -> str:
    return function.call_external("i64", "llvm.smin.i64", [("i64", a), ("i64", str(b))])


def larger(function: Function, a: str, b: str | int) -> str:
    return function.call_external("i64", "llvm.smax.i64", [("i64", a), ("i64", str(b))])


def operate(function: Function, operator: Operator, a: str, b: str) -> str:
    value = function.value
    match operator:
        case Operator.ADD:
            return value(f"add i64 {a}, {b}")
        case Operator.MULTIPLY:
            return value(f"mul i64 {a}, {b}")
        case Operator.FLOOR_DIVIDE:
            # With its bits flipped, a negative number divides as a positive one does.
            sign = value(f"ashr i64 {a}, 63")
            quotient = value(f"udiv i64 {value(f'xor i64 {a}, {sign}')}, {larger(function, b, 1)}")
            return value(f"xor i64 {quotient}, {sign}")
        case Operator.MINIMUM:
            return smaller(function, a, b)
        case Operator.MAXIMUM:
            return larger(function, a, b)
        case Operator.BIT_LENGTH:
            zeros = function.call_external("i64", "llvm.ctlz.i64", [("i64", a), ("i1", "false")])
            return value(f"sub i64 64, {zeros}")
        case Operator.POWER_OF_TWO:
            return value(f"shl i64 1, {value(f'and i64 {a}, 63')}")
