"""Groups of nodes that exporters write for one op."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from tilewise.npu.check.constants import constant_scalar, is_standard

# A name stands for any value, a number for that constant, and (op, *inputs) for a node.
Pattern: TypeAlias = "str | float | tuple[Pattern, ...]"

COMMUTATIVE = ("Add", "Mul")
# What PyTorch writes, and what a rewrite emits for a toolchain to fuse.
USUAL_GELU = "(x*(Erf(x/1.414214)+1))*0.5"

# Exporters write √2 with six digits or more, unless the type holds fewer.
_NARROW_TOLERANCE = {ir.DataType.FLOAT16: 5e-4, ir.DataType.BFLOAT16: 4e-3}
_TOLERANCE = 1e-5
_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Pow": "^"}


@dataclass(frozen=True)
class Match:
    """The nodes of a pattern, the last of which gives its result, and its named values."""

    nodes: tuple[ir.Node, ...]
    values: Mapping[str, ir.Value]

    @property
    def form(self) -> str:
        """The formula just as the model has it.

        Rockchip's fusion hangs on the order of operands and of nodes, and on the digits of √2.
        """
        names = {value: name for name, value in self.values.items()}
        visited: dict[ir.Node, None] = {}

        def write(value: ir.Value | None, nested: bool) -> str:
            node = value and value.producer()
            if value in names:
                return names[value]
            if node is None or node not in self.nodes:
                return f"{constant_scalar(value):.7g}"
            if node.op_type in _SIGNS:
                text = _SIGNS[node.op_type].join(write(operand, True) for operand in node.inputs)
                text = f"({text})" if nested else text
            else:
                text = f"{node.op_type}({write(node.inputs[0], False)})"
            visited[node] = None
            return text

        formula = write(self.nodes[-1].outputs[0], False)
        readers = [node for node in self.values["x"].consumers() if node in visited]
        in_order = readers == [node for node in visited if node in readers]
        return formula if in_order else f"{formula},reordered"


def _gelu_trees() -> Iterator[Pattern]:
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


def _snake_trees() -> Iterator[Pattern]:
    for square in _squares(("Sin", ("Mul", "x", "alpha"))):
        yield ("Add", "x", ("Mul", square, "gain"))
        yield ("Add", "x", ("Div", square, "gain"))


TREES: dict[str, list[Pattern]] = {
    "Gelu": list(_gelu_trees()),
    "LayerNormalization": list(_normalized(("Sub", "x", ("ReduceMean", "x")))),
    "RMSNormalization": list(_normalized("x")),
    "Snake": list(_snake_trees()),
}


def match_at(last: ir.Node, pattern: str) -> Match | None:
    """The pattern that ends at this node, if nothing outside it reads the values on the way."""
    for tree in TREES[pattern] if last.outputs else ():
        for found in _match(tree, last.outputs[0], Match((), {})):
            nodes = tuple(dict.fromkeys(found.nodes))
            if all(_stays_inside(node, nodes) for node in nodes[:-1]):
                return Match(nodes, found.values)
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


def _match(tree: Pattern, value: ir.Value | None, so_far: Match) -> Iterator[Match]:
    if value is None:
        return
    if isinstance(tree, str):
        if so_far.values.get(tree, value) is value:
            yield Match(so_far.nodes, {**so_far.values, tree: value})
    elif isinstance(tree, tuple):
        node = value.producer()
        if node is not None and is_standard(node, str(tree[0])):
            for found in _match_inputs(tree[1:], node, so_far):
                yield Match((*found.nodes, node), found.values)
    elif (number := constant_scalar(value)) is not None:
        narrow = _NARROW_TOLERANCE.get(value.dtype or ir.DataType.FLOAT)
        if math.isclose(number, tree, rel_tol=narrow or _TOLERANCE):
            yield so_far


def _match_inputs(trees: tuple[Pattern, ...], node: ir.Node, so_far: Match) -> Iterator[Match]:
    inputs = tuple(node.inputs[: len(trees)])
    if len(inputs) < len(trees):
        return
    if len(trees) == 1:
        yield from _match(trees[0], inputs[0], so_far)
        return
    for left, right in (inputs, inputs[::-1]) if node.op_type in COMMUTATIVE else (inputs,):
        for found in _match(trees[0], left, so_far):
            yield from _match(trees[1], right, found)
