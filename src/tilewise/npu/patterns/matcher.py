"""Match a tree of ops against the nodes that lead to a value."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from tilewise.npu.graph.constants import constant_scalar, is_standard
from tilewise.npu.graph.reductions import reduced_axes

# A name stands for any value, a number for that constant, and (op, *inputs) for a node.
Pattern: TypeAlias = "str | float | tuple[Pattern, ...]"
COMMUTATIVE = ("Add", "Mul", "Max", "Min")
# Exporters write √2 with six digits or more, unless the type holds fewer.
_NARROW_TOLERANCE = {ir.DataType.FLOAT16: 5e-4, ir.DataType.BFLOAT16: 4e-3}
_TOLERANCE = 1e-5
_SCALARS = ("epsilon", "low", "high")
_CORES = ("Sin", "Erf", "Exp", "Sqrt")
_SIGNS = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Pow": "^"}


@dataclass(frozen=True)
class Match:
    """The nodes of a pattern, the last of which gives its result, and its named values."""

    nodes: tuple[ir.Node, ...]
    values: Mapping[str, ir.Value]

    @property
    def core(self) -> ir.Node:
        """The node that a verdict on the group goes to, and whose rewrite would break it up."""
        return next((node for node in self.nodes if node.op_type in _CORES), self.nodes[-1])

    @property
    def axes(self) -> tuple[int, ...] | None:
        """The axes that its reductions work along, if they are known and all the same."""
        each = {reduced_axes(node) for node in self.nodes if node.op_type.startswith("Reduce")}
        return each.pop() if len(each) == 1 else None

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
                operands = node.inputs[: 2 if node.op_type in COMMUTATIVE else 1]
                text = f"{node.op_type}({','.join(write(it, False) for it in operands)})"
            visited[node] = None
            return text

        formula = write(self.nodes[-1].outputs[0], False)
        readers = [node for node in self.values["x"].consumers() if node in visited]
        in_order = readers == [node for node in visited if node in readers]
        return formula if in_order else f"{formula},reordered"


def match(trees: Iterable[Pattern], value: ir.Value) -> Iterator[Match]:
    """Each way in which one of the trees gives the value."""
    for tree in trees:
        for found in _match(tree, value, Match((), {})):
            yield Match(tuple(dict.fromkeys(found.nodes)), found.values)


def _match(tree: Pattern, value: ir.Value | None, so_far: Match) -> Iterator[Match]:
    if value is None:
        return
    if isinstance(tree, str):
        fits = tree not in _SCALARS or constant_scalar(value) is not None
        if fits and so_far.values.get(tree, value) is value:
            yield Match(so_far.nodes, {**so_far.values, tree: value})
    elif isinstance(tree, tuple):
        node = value.producer()
        if node is not None and is_standard(node, str(tree[0])) and _is_plain(node):
            for found in _match_inputs(tree[1:], node, so_far):
                yield Match((*found.nodes, node), found.values)
    elif (number := constant_scalar(value)) is not None:
        narrow = _NARROW_TOLERANCE.get(value.dtype or ir.DataType.FLOAT)
        if math.isclose(number, tree, rel_tol=narrow or _TOLERANCE):
            yield so_far


def _is_plain(node: ir.Node) -> bool:
    """A reduction that drops its axis broadcasts otherwise, and Max takes any number of inputs."""
    keeps = node.attributes.get_int("keepdims", 1)
    return bool(keeps) and (node.op_type not in COMMUTATIVE or len(node.inputs) == 2)


def _match_inputs(trees: tuple[Pattern, ...], node: ir.Node, so_far: Match) -> Iterator[Match]:
    inputs = tuple(node.inputs[: len(trees)])
    if len(inputs) < len(trees):
        return
    for ordered in (inputs, inputs[::-1]) if node.op_type in COMMUTATIVE else (inputs,):
        yield from _match_each(trees, ordered, so_far)


def _match_each(
    trees: Sequence[Pattern], values: Sequence[ir.Value | None], so_far: Match
) -> Iterator[Match]:
    if not trees:
        yield so_far
        return
    for found in _match(trees[0], values[0], so_far):
        yield from _match_each(trees[1:], values[1:], found)
