"""Decomposition: an op that a target lacks becomes other ops, by the definitions in its record."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, TypeVar

from tilewise.ir.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS, DType
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, INPUT, Node, input_node
from tilewise.ir.primitives import SHORTHANDS, Primitive
from tilewise.ops.definitions import NotApplicableError, require
from tilewise.ops.registry import OPS, Definition, Precision
from tilewise.ops.traced import CAST, REINTERPRET, Traced
from tilewise.passes.expand import expand

_Result = TypeVar("_Result")

_OP_OF_PRIMITIVE: dict[str, str] = {
    Primitive.NEGATE: "negative",
    Primitive.RINT: "round",
    Primitive.SELECT: "where",
    Primitive.AND: "bitwise_and",
    Primitive.OR: "bitwise_or",
    Primitive.XOR: "bitwise_xor",
    Primitive.SHIFT_LEFT: "bitwise_left_shift",
    Primitive.SHIFT_RIGHT: "bitwise_right_shift",
    Primitive.BITCAST: REINTERPRET,
}


class Expander:
    """Searches for a way to write an op. Writing a definition may call it again, for its parts."""

    def __init__(self, deepest: float = math.inf) -> None:
        self._deepest = deepest
        # What is being expanded, outermost first.
        self.open: list[tuple[str, Any]] = []

    def expand(
        self,
        form: tuple[str, Any],
        definitions: Iterable[Definition],
        write: Callable[[Definition], _Result],
    ) -> tuple[Definition, _Result]:
        """The first definition that can be written, and its result.

        `form` is the op's name with what else tells its uses apart. None may come back to itself.
        """
        require(form not in self.open and len(self.open) < self._deepest)
        self.open.append(form)
        try:
            for definition in definitions:
                with suppress(NotApplicableError):
                    return definition, write(definition)
        finally:
            self.open.pop()
        raise NotApplicableError


def tile_definitions(node: Node, reads_float_bits: bool) -> list[Definition]:
    """The op's compositions that suit the chip, and last its own expansion."""
    compositions = OPS[node.op].compositions if node.args[-1].dtype == FLOAT32 else []
    suitable = [it for it in compositions if not (it.without_bits and reads_float_bits)]
    return [*suitable, _own_expansion(node.op, node.dtype, node.attribute)]


@lru_cache(maxsize=512)
def graph_of(definition: Definition, *operands: Node | DType) -> Graph:
    """An operand is a constant, which may pick a shorter formula, or else its dtype."""
    args = tuple(
        operand if isinstance(operand, Node) else input_node(place, operand)
        for place, operand in enumerate(operands)
    )
    return Graph(args, (definition.formula(*map(Traced, args)).node,))


@cache
def _own_expansion(name: str, dtype: DType, precision: Precision) -> Definition:
    """Each primitive spelled as the op that it is, which gives the CPU's bits."""

    def formula(*operands: Traced) -> Traced:
        args = tuple(operand.node for operand in operands)
        primitives = expand(Graph(args, (Node(name, dtype, args),)), precision)
        return Traced(primitives.rewrite(_as_op).outputs[0])

    return Definition(formula, None)


def _as_op(node: Node, args: tuple[Node, ...]) -> Node:
    if node.op in (INPUT, CONSTANT):
        return node
    if node.op == Primitive.CONVERT:
        truncates = args[0].dtype in FLOATS and node.dtype in INTEGERS
        return Node(CAST, node.dtype, args, "trunc" if truncates else "rint")
    if node.op in SHORTHANDS:
        return args[-1]
    if node.op == Primitive.RARE:
        # A tile has no branches: both sides are computed.
        ordinary, common, *operands = args
        [rare] = node.attribute.rewrite(_as_op).applied_to(operands)
        return Node("where", node.dtype, (ordinary, common, rare))
    is_not = node.op == Primitive.XOR and node.dtype == BOOL and args[1].op == CONSTANT
    if is_not and args[1].attribute:
        return Node("bitwise_invert", BOOL, args[:1])
    return Node(_OP_OF_PRIMITIVE.get(node.op, node.op.lower()), node.dtype, args)
