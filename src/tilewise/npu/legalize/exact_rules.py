"""Identities between ONNX ops. An op's rules are tried in the order in which they stand."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from tilewise.npu.check.constants import constant_value
from tilewise.npu.legalize.exact_builder import Builder, NotApplicableError, Rule

Expand: TypeAlias = Callable[[Builder, ir.Node], ir.Value]

RULES: dict[str, list[Rule]] = {}

MAX_EXPONENT = 8


def rule(ops: str, strategy: str, *, integers: bool = False) -> Callable[[Expand], Expand]:
    def register(expand: Expand) -> Expand:
        for op in ops.split():
            RULES.setdefault(op, []).append(Rule(strategy, expand, integers))
        return expand

    return register


def operands(node: ir.Node, count: int) -> list[ir.Value]:
    values = [value for value in node.inputs if value is not None]
    if len(values) != count:
        raise NotApplicableError
    return values


def _uniform(constant: ir.Value, beside: ir.Value) -> float:
    """The one number that fills a constant, if a scalar in its place gives the same shape."""
    array = constant_value(constant)
    if array is None or array.size == 0 or np.any(array != array.flat[0]):
        raise NotApplicableError
    other = tuple(beside.shape or ())
    sizes = zip(reversed(array.shape), reversed(other), strict=False)
    if array.ndim > len(other) or any(size not in (1, theirs) for size, theirs in sizes):
        raise NotApplicableError
    return float(array.flat[0])


def _data_first(node: ir.Node) -> list[ir.Value]:
    return sorted(operands(node, 2), key=lambda value: constant_value(value) is not None)


# Arithmetic


@rule("Neg", "multiply by -1", integers=True)
def _neg_by_mul(b: Builder, node: ir.Node) -> ir.Value:
    return b.op("Mul", *operands(node, 1), -1)


@rule("Neg", "subtract from 0", integers=True)
def _neg_by_sub(b: Builder, node: ir.Node) -> ir.Value:
    return b.op("Sub", 0, *operands(node, 1))


@rule("Add Sub", "negate the second input", integers=True)
def _add_by_sub(b: Builder, node: ir.Node) -> ir.Value:
    left, right = operands(node, 2)
    return b.op("Sub" if node.op_type == "Add" else "Add", left, b.negate(right))


@rule("Sum", "add in pairs")
def _sum(b: Builder, node: ir.Node) -> ir.Value:
    return functools.reduce(functools.partial(b.op, "Add"), operands(node, len(node.inputs)))


@rule("Mean", "add, then scale")
def _mean(b: Builder, node: ir.Node) -> ir.Value:
    return b.op("Mul", _sum(b, node), 1 / len(node.inputs))


@rule("Div", "multiply by the reciprocal")
def _div(b: Builder, node: ir.Node) -> ir.Value:
    numerator, denominator = operands(node, 2)
    divisor = constant_value(denominator)
    if divisor is None:
        return b.op("Mul", numerator, b.op("Reciprocal", denominator))
    if not np.all(divisor):
        raise NotApplicableError
    return b.op("Mul", numerator, 1 / divisor.astype(np.float64))


@rule("Reciprocal", "divide 1 by it")
def _reciprocal_by_div(b: Builder, node: ir.Node) -> ir.Value:
    return b.op("Div", 1, *operands(node, 1))


@rule("Reciprocal Sqrt", "a constant power")
def _by_pow(b: Builder, node: ir.Node) -> ir.Value:
    return b.op("Pow", *operands(node, 1), 0.5 if node.op_type == "Sqrt" else -1)


def _whole_power(b: Builder, x: ir.Value, exponent: int) -> ir.Value:
    if exponent == 1:
        return x
    root = _whole_power(b, x, exponent // 2)
    square = b.op("Mul", root, root)
    return b.op("Mul", square, x) if exponent % 2 else square


@rule("Pow", "products and square roots", integers=True)
def _pow_by_products(b: Builder, node: ir.Node) -> ir.Value:
    x, exponent = operands(node, 2)
    power = _uniform(exponent, x)
    if not 0 < abs(power) <= MAX_EXPONENT or not (4 * power).is_integer():
        raise NotApplicableError
    whole, quarters = divmod(int(4 * abs(power)), 4)
    factors = [_whole_power(b, x, whole)] if whole else []
    if quarters:
        root = b.op("Sqrt", x)
        factors += [root] if quarters & 2 else []
        factors += [b.op("Sqrt", root)] if quarters & 1 else []
    product = functools.reduce(functools.partial(b.op, "Mul"), factors)
    return product if power > 0 else b.op("Reciprocal", product)


@rule("Pow", "Exp, for a constant base")
def _pow_by_exp(b: Builder, node: ir.Node) -> ir.Value:
    base, exponent = operands(node, 2)
    bases = constant_value(base)
    if bases is None or not np.all(bases > 0) or exponent.dtype != base.dtype:
        raise NotApplicableError
    return b.op("Exp", b.op("Mul", exponent, np.log(bases.astype(np.float64))))


# Selection


@rule("Max Min", "in pairs", integers=True)
def _extreme_in_pairs(b: Builder, node: ir.Node) -> ir.Value:
    if len(node.inputs) == 2:
        raise NotApplicableError
    first, *others = operands(node, len(node.inputs))
    return functools.reduce(functools.partial(b.op, node.op_type), others, first)


@rule("Max Min", "Clip, against a constant")
def _extreme_by_clip(b: Builder, node: ir.Node) -> ir.Value:
    x, constant = _data_first(node)
    bound = _uniform(constant, x)
    if node.op_type == "Min":
        return b.clip(x, None, bound)
    return b.op("Relu", x) if bound == 0 else b.clip(x, bound, None)


@rule("Max Min", "the other extreme of the negated inputs", integers=True)
def _extreme_by_other(b: Builder, node: ir.Node) -> ir.Value:
    left, right = _data_first(node)
    other = "Min" if node.op_type == "Max" else "Max"
    return b.op("Neg", b.op(other, b.op("Neg", left), b.negate(right)))


@rule("Max Min", "Relu of the difference")
def _extreme_by_relu(b: Builder, node: ir.Node) -> ir.Value:
    # With the constant second, a huge one that never wins costs no digits.
    x, other = _data_first(node)
    if node.op_type == "Max":
        return b.op("Add", x, b.op("Relu", b.op("Sub", other, x)))
    return b.op("Sub", x, b.op("Relu", b.op("Sub", x, other)))


@rule("Abs", "the larger of x and -x", integers=True)
def _abs_by_max(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    return b.op("Max", x, b.op("Neg", x))


@rule("Relu", "Clip at 0")
def _relu_by_clip(b: Builder, node: ir.Node) -> ir.Value:
    return b.clip(operands(node, 1)[0], 0, None)


@rule("Relu", "the mean of x and |x|")
def _relu_by_abs(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    return b.op("Mul", b.op("Add", x, b.op("Abs", x)), 0.5)


@rule("Clip", "Max, then Min", integers=True)
def _clip(b: Builder, node: ir.Node) -> ir.Value:
    x, bounds = node.inputs[0], (*node.inputs[1:], None, None)
    if x is None:
        raise NotApplicableError
    for op, name, bound in zip(("Max", "Min"), ("min", "max"), bounds, strict=False):
        limit = node.attributes.get_float(name) if bound is None else bound
        if limit is not None:
            x = b.op(op, x, limit)
    return x


_MIRRORS = {
    "Less": "Greater",
    "Greater": "Less",
    "LessOrEqual": "GreaterOrEqual",
    "GreaterOrEqual": "LessOrEqual",
}


@rule(" ".join(_MIRRORS), "swap the inputs", integers=True)
def _mirror(b: Builder, node: ir.Node) -> ir.Value:
    return b.op(_MIRRORS[node.op_type], *reversed(operands(node, 2)))


@rule("Or", "Not and And", integers=True)
def _or(b: Builder, node: ir.Node) -> ir.Value:
    return b.op("Not", b.op("And", *(b.op("Not", value) for value in operands(node, 2))))


@rule("Sign", "two comparisons")
def _sign(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    above, below = (b.op("Cast", b.op(test, x, 0), to=x.dtype) for test in ("Greater", "Less"))
    return b.op("Sub", above, below)


# Rounding


@rule("Floor Ceil", "round the other way, negated")
def _floor_by_ceil(b: Builder, node: ir.Node) -> ir.Value:
    other = "Ceil" if node.op_type == "Floor" else "Floor"
    return b.op("Neg", b.op(other, b.op("Neg", *operands(node, 1))))


@rule("Round", "Floor and Ceil of the half")
def _round(b: Builder, node: ir.Node) -> ir.Value:
    """One term steps at 1.5, 3.5, ... and the other just after 0.5, 2.5, ...: ties go to even."""
    half = b.op("Mul", *operands(node, 1), 0.5)
    return b.op(
        "Add", b.op("Floor", b.op("Add", half, 0.25)), b.op("Ceil", b.op("Sub", half, 0.25))
    )


@rule("Mod", "subtract the whole multiples", integers=True)
def _mod(b: Builder, node: ir.Node) -> ir.Value:
    x, modulus = operands(node, 2)
    truncates = node.attributes.get_int("fmod", 0)

    def without(value: ir.Value, multiples: ir.Value) -> ir.Value:
        return b.op("Sub", value, b.op("Mul", multiples, modulus))

    quotient = b.op("Div", x, modulus)
    if x.dtype is not None and x.dtype.is_integer():
        remainder = without(x, quotient)  # Integer division truncates.
        if truncates:
            return remainder
        shifted = b.op("Add", remainder, modulus)
        return without(shifted, b.op("Div", shifted, modulus))
    if not truncates:
        return without(x, b.op("Floor", quotient))
    above = b.op("Floor", b.op("Relu", quotient))
    below = b.op("Floor", b.op("Relu", b.op("Neg", quotient)))
    return without(x, b.op("Sub", above, below))


# Trigonometry. Acos is not built from Asin: an edge code just outside -1..1 breaks Qualcomm's.


@rule("Cos Sin", "the other wave, a quarter turn on")
def _shifted_wave(b: Builder, node: ir.Node) -> ir.Value:
    other, turn = ("Sin", math.pi / 2) if node.op_type == "Cos" else ("Cos", -math.pi / 2)
    return b.op(other, b.op("Add", *operands(node, 1), turn))


@rule("Tan", "Sin over Cos")
def _tan(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    return b.op("Div", b.op("Sin", x), b.op("Cos", x))


@rule("Sinh Cosh", "two exponentials")
def _hyperbolic(b: Builder, node: ir.Node) -> ir.Value:
    (x,) = operands(node, 1)
    rising, falling = b.op("Exp", x), b.op("Exp", b.op("Neg", x))
    return b.op("Mul", b.op("Sub" if node.op_type == "Sinh" else "Add", rising, falling), 0.5)
