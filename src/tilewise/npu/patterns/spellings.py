"""The spellings of ops that a toolchain may fuse, and the parts that they are made of."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.npu.graph.constants import constant_value, is_standard
from tilewise.npu.graph.values import is_closed
from tilewise.npu.patterns.matcher import Match, Pattern, match

# What PyTorch writes, and what a rewrite emits for a toolchain to fuse.
USUAL_GELU = "(x*(Erf(x/1.414214)+1))*0.5"


def _gelu_trees() -> Iterator[Pattern]:
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))):
        gate = ("Add", ("Erf", scaled), 1.0)
        for halve, by in (("Mul", 0.5), ("Div", 2.0)):
            yield (halve, ("Mul", "x", gate), by)
            yield ("Mul", "x", (halve, gate, by))
            yield ("Mul", (halve, "x", by), gate)


def squares(value: Pattern) -> tuple[Pattern, ...]:
    return ("Pow", value, 2.0), ("Mul", value, value)


def centred(value: Pattern) -> Pattern:
    return ("Sub", value, ("ReduceMean", value))


def reciprocals(value: Pattern) -> tuple[Pattern, ...]:
    return ("Div", 1.0, value), ("Reciprocal", value)


def softmax_of(value: Pattern) -> Pattern:
    return ("Div", ("Exp", value), ("ReduceSum", ("Exp", value)))


def _normalized(value: Pattern, reduction: str = "ReduceMean") -> Iterator[Pattern]:
    for square in squares(value):
        for power in (("Add", (reduction, square), "epsilon"), (reduction, square)):
            spread = ("Sqrt", power)
            yield ("Div", value, spread)
            yield ("Div", value, ("Pow", power, 0.5))
            yield from (("Mul", value, inverse) for inverse in reciprocals(spread))
            yield ("Mul", value, ("Pow", power, -0.5))


def _unit_length_trees() -> Iterator[Pattern]:
    yield from _normalized("x", "ReduceSum")
    yield ("Div", "x", ("ReduceL2", "x"))
    yield ("Div", "x", ("Expand", ("Clip", ("ReduceL2", "x"))))  # PyTorch's normalize


def _snake_trees() -> Iterator[Pattern]:
    for square in squares(("Sin", ("Mul", "x", "alpha"))):
        yield ("Add", "x", ("Mul", square, "gain"))
        yield ("Add", "x", ("Div", square, "gain"))


_SOFTPLUS = ("Log", ("Add", ("Exp", "x"), 1.0))

TREES: dict[str, list[Pattern]] = {
    "Gelu": list(_gelu_trees()),
    "LayerNormalization": list(_normalized(centred("x"))),
    "RMSNormalization": list(_normalized("x")),
    "LpNormalization": list(_unit_length_trees()),
    "Snake": list(_snake_trees()),
    "Softmax": [softmax_of("x")],
    "Mish": [("Mul", "x", ("Tanh", inner)) for inner in (("Softplus", "x"), _SOFTPLUS)],
    "Softplus": [_SOFTPLUS],
    "Swish": [("Mul", "x", ("Sigmoid", "x"))],
    "Clip": [("Min", ("Max", "x", "low"), "high"), ("Max", ("Min", "x", "high"), "low")],
}


def match_at(last: ir.Node, pattern: str) -> Match | None:
    """The pattern that ends at this node, if nothing outside it reads the values on the way."""
    for found in match(TREES[pattern], last.outputs[0]) if last.outputs else ():
        if is_closed(found.nodes) and (pattern != "Softmax" or _sums_one_axis(found.nodes)):
            return found
    return None


def gelu_around(erf: ir.Node) -> Match | None:
    """The GELU of which this node is the Erf."""
    last = erf
    for _ in range(3 if is_standard(erf, "Erf") else 0):
        users = last.outputs[0].consumers()
        if len(users) != 1 or not users[0].outputs:
            break
        last = users[0]
        if (found := match_at(last, "Gelu")) is not None and erf in found.nodes:
            return found
    return None


def _sums_one_axis(nodes: tuple[ir.Node, ...]) -> bool:
    total = next(node for node in nodes if node.op_type == "ReduceSum")
    axes = constant_value(total.inputs[1]) if total.inputs[1:] else attributes_of(total).get("axes")
    return axes is not None and len(axes) == 1
