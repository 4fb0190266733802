"""Groups of nodes that exporters write for one op."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from tilewise.onnx.checking.constants import constant_scalar, is_standard

# A name stands for any value, a number for that constant, and (op, *inputs) for a node.
Pattern: TypeAlias = "str | float | tuple[Pattern, ...]"

# Exporters round √2 to float16, or write it as 1.414.
_CONSTANT_TOLERANCE = 3e-4


@dataclass(frozen=True)
class Match:
    """The nodes of a pattern, the last of which gives its result, and its named values."""

    pattern: str
    nodes: tuple[ir.Node, ...]
    values: Mapping[str, ir.Value]


def _gelu_forms() -> Iterator[Pattern]:
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))):
        gate = ("Add", ("Erf", scaled), 1.0)
        for halve, by in (("Mul", 0.5), ("Div", 2.0)):
            yield (halve, ("Mul", "x", gate), by)
            yield ("Mul", "x", (halve, gate, by))
            yield ("Mul", (halve, "x", by), gate)


def _squares(value: Pattern) -> tuple[Pattern, ...]:
    return ("Pow", value, 2.0), ("Mul", value, value)


def _normalized(value: Pattern) -> Iterator[Pattern]:
    for square in _squares(value):
        spread = ("Sqrt", ("Add", ("ReduceMean", square), "epsilon"))
        yield ("Div", value, spread)
        yield ("Mul", value, ("Div", 1.0, spread))
        yield ("Mul", value, ("Reciprocal", spread))


def _snake_forms() -> Iterator[Pattern]:
    for square in _squares(("Sin", ("Mul", "x", "alpha"))):
        yield ("Add", "x", ("Mul", square, "gain"))
        yield ("Add", "x", ("Div", square, "gain"))


_FORMS: dict[str, list[Pattern]] = {
    "Gelu": list(_gelu_forms()),
    "LayerNormalization": list(_normalized(("Sub", "x", ("ReduceMean", "x")))),
    "RMSNormalization": list(_normalized("x")),
    "Snake": list(_snake_forms()),
}


def match_at(last: ir.Node, pattern: str) -> Match | None:
    """The pattern that ends at this node, if nothing outside it reads the values on the way."""
    for form in _FORMS[pattern] if last.outputs else ():
        for found in _match(form, last.outputs[0], Match(pattern, (), {})):
            nodes = tuple(dict.fromkeys(found.nodes))
            if all(_stays_inside(node, nodes) for node in nodes[:-1]):
                return Match(pattern, nodes, found.values)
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


def _stays_inside(node: ir.Node, nodes: tuple[ir.Node, ...]) -> bool:
    value = node.outputs[0]
    return not value.is_graph_output() and all(user in nodes for user in value.consumers())


def _match(form: Pattern, value: ir.Value | None, so_far: Match) -> Iterator[Match]:
    if value is None:
        return
    if isinstance(form, str):
        if so_far.values.get(form, value) is value:
            yield Match(so_far.pattern, so_far.nodes, {**so_far.values, form: value})
    elif isinstance(form, tuple):
        node = value.producer()
        if node is not None and is_standard(node, str(form[0])):
            for found in _match_inputs(form[1:], node, so_far):
                yield Match(found.pattern, (*found.nodes, node), found.values)
    else:
        number = constant_scalar(value)
        if number is not None and math.isclose(number, form, rel_tol=_CONSTANT_TOLERANCE):
            yield so_far


def _match_inputs(forms: tuple[Pattern, ...], node: ir.Node, so_far: Match) -> Iterator[Match]:
    inputs = tuple(node.inputs[: len(forms)])
    if len(inputs) < len(forms):
        return
    if len(forms) == 1:
        yield from _match(forms[0], inputs[0], so_far)
        return
    for left, right in (inputs, inputs[::-1]) if node.op_type in ("Add", "Mul") else (inputs,):
        for found in _match(forms[0], left, so_far):
            yield from _match(forms[1], right, found)
