"""Graphs of primitives as Triton, with the CPU's bits. Every value is a number or has two axes.

Triton's own `-x`, `/`, `floor` and literals are not always exact, so they are written around.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, DType, is_int4, signed_like
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.node import CONSTANT, INPUT, Node, constant_value
from tilewise.ir.primitives import SHORTHANDS, Column
from tilewise.ir.primitives import Primitive as P
from tilewise.ops.numerics.floats import copysign
from tilewise.ops.numerics.formats import format_of
from tilewise.ops.numerics.value import Value, select, subroutine

_OPERATORS: dict[str, str] = {
    **{P.ADD: "+", P.SUBTRACT: "-", P.MULTIPLY: "*", P.DIVIDE: "//"},
    **{P.LESS: "<", P.LESS_EQUAL: "<=", P.EQUAL: "=="},
    **{P.AND: "&", P.OR: "|", P.XOR: "^", P.SHIFT_LEFT: "<<", P.SHIFT_RIGHT: ">>"},
}
_WHOLE = (P.FLOOR, P.CEIL, P.TRUNC, P.RINT)
# The parameter that points to the tables of constants.
TABLES = "tables"


def type_of(dtype: DType) -> str:
    if is_int4(dtype):
        raise UnsupportedError("Triton has no int4. Use int8.")
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def operands_of(node: Node) -> Sequence[Node]:
    return node.args[-1:] if node.op in SHORTHANDS else node.args


def in_order(roots: Iterable[Node]) -> list[Node]:
    return topological_order(roots, arguments=operands_of)


@cache
def _written_out(primitive: str, dtype: DType) -> Graph:
    """A GPU's own rounding instructions flush subnormals, and Triton's negation is `0 - x`."""

    def whole(x: Value) -> Value:
        large = 2.0 ** format_of(x).fraction_bits
        size = select(abs(x) < large, (abs(x) + large) - large, abs(x))
        if primitive != P.RINT:
            away = x < 0 if primitive == P.FLOOR else x > 0
            size = select(size > abs(x), size - 1, size)
            size = size if primitive == P.TRUNC else select(away & (size < abs(x)), size + 1, size)
        return copysign(size, x)

    def negated(x: Value) -> Value:
        return (x.bits ^ x.like(-0.0).bits).view(x.dtype)

    return subroutine(whole if primitive in _WHOLE else negated, dtype)


class Helpers:
    """The functions and the tables that a file's kernels share."""

    def __init__(self, titles: Mapping[Graph, str], selects_int64: bool) -> None:
        self._titles, self.selects_int64 = dict(titles), selects_int64
        self._names: dict[Graph, str] = {}
        self._with_tables: set[Graph] = set()
        self._starts: dict[tuple[int, ...], int] = {}
        self.definitions: list[str] = []
        # Each entry's bits, as an int64.
        self.words: list[int] = []

    def start_of(self, table: tuple[int, ...]) -> int:
        if table not in self._starts:
            self._starts[table] = len(self.words)
            self.words += np.array(table, np.uint64).view(INT64).tolist()
        return self._starts[table]

    def call(self, graph: Graph, title: str, operands: Sequence[str], caller: "Body") -> str:
        if graph not in self._names:
            self._define(graph, self._titles.get(graph, title))
        caller.reads_tables |= (has_tables := graph in self._with_tables)
        return f"{self._names[graph]}({', '.join([*operands, *[TABLES] * has_tables])})"

    def _define(self, graph: Graph, title: str) -> None:
        parameters = [f"x{place}" for place in range(len(graph.inputs))]
        body = Body(self, title, dict(zip(graph.inputs, parameters, strict=True)))
        body.add(in_order(graph.outputs))
        lines = [*body.lines, f"return {body.typed(graph.outputs[0])}"]
        if body.reads_tables:
            self._with_tables.add(graph)
        name = self._names[graph] = f"_{title}_{len(self._names)}"
        head = f"def {name}({', '.join([*parameters, *[TABLES] * body.reads_tables])}):"
        self.definitions.append("\n    ".join([f"@triton.jit\n{head}", *lines]))


class Body:
    """The lines for some nodes. `fetch(node)` spells a FETCH, which needs the loop's masks."""

    def __init__(
        self,
        helpers: Helpers,
        title: str,
        names: dict[Node, str],
        fetch: Callable[[Node], str] | None = None,
        first_number: int = 0,
    ) -> None:
        self._helpers, self._title, self.names, self._fetch = helpers, title, names, fetch
        self.lines: list[str] = []
        self.reads_tables, self.count = False, first_number

    def assign(self, text: str) -> str:
        name, self.count = f"v{self.count}", self.count + 1
        self.lines.append(f"{name} = {text}")
        return name

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self.names or node.op in (CONSTANT, INPUT):
                continue
            if node.op in (*SHORTHANDS, P.HUB):
                self.names[node] = self.typed(node.args[-1])
            elif node.op == P.RARE:
                self._rare(node)
            else:
                self.names[node] = self.assign(self._spelled(node))

    def typed(self, node: Node) -> str:
        """As a tensor."""
        if node.op != CONSTANT:
            return self.names[node]
        number = constant_value(node).item()
        if node.dtype in FLOATS and not (node.dtype.itemsize > 2 and _is_plain(node, number)):
            bits = np.array(constant_value(node)).view(signed_like(node.dtype))
            whole = f"tl.full((1, 1), {bits}, {type_of(bits.dtype)})"
            return f"{whole}.to({type_of(node.dtype)}, bitcast=True)"
        number = int(number) if node.dtype == BOOL else number
        return f"tl.full((1, 1), {number!r}, {type_of(node.dtype)})"

    def _beside(self, node: Node, other: Node) -> str:
        """A bare literal where Triton reads it exactly, and gives it the other's dtype."""
        if node.op != CONSTANT or other.op == CONSTANT or node.dtype == BOOL:
            return self.typed(node)
        number = constant_value(node).item()
        if node.dtype not in FLOATS:
            is_bare = node.dtype.kind == "i" and node.dtype.itemsize >= 4 and abs(number) < 2**31
        else:
            with np.errstate(over="ignore"):
                is_bare = _is_plain(node, number) and float(np.float32(number)) == number
                is_bare &= not 0 < abs(number) < 2.0**-126
        return repr(number) if is_bare else self.typed(node)

    def _spelled(self, node: Node) -> str:
        dtype, own = node.args[0].dtype if node.args else node.dtype, type_of(node.dtype)
        if node.op == P.FETCH:
            assert self._fetch
            return self._fetch(node)
        operands = list(map(self.typed, node.args))
        if node.op == P.CALL:
            return self._helpers.call(node.attribute, "op", operands, self)
        if node.op in (*_WHOLE, P.NEGATE):
            return self._helpers.call(_written_out(node.op, dtype), node.op.lower(), operands, self)
        if node.op == P.DIVIDE and dtype in FLOATS:
            return ("tl.div_rn({}, {})" if dtype == FLOAT32 else "{} / {}").format(*operands)
        if node.op in _OPERATORS:
            first, second = node.args
            if dtype == BOOL and node.op in (P.LESS, P.LESS_EQUAL):
                return f" {_OPERATORS[node.op]} ".join(f"{one}.to(tl.int8)" for one in operands)
            return f"{operands[0]} {_OPERATORS[node.op]} {self._beside(second, first)}"
        match node.op:
            case P.SELECT if node.dtype == INT64 and not self._helpers.selects_int64:
                return "{2} ^ (({1} ^ {2}) & (0 - {0}.to(tl.int64)))".format(*operands)
            case P.SELECT:
                return f"tl.where({', '.join(operands)})"
            case P.FMA:
                return f"_fma({', '.join(operands)})"
            case P.SQRT:
                return f"tl.{'sqrt' if dtype == FLOAT64 else 'sqrt_rn'}({operands[0]})"
            case P.BITCAST:
                return f"{operands[0]}.to({own}, bitcast=True)"
            case P.CONVERT:
                return f"{operands[0]}.to({own})"
            case P.PICK:
                return self._pick(node, operands[0])
        # `abs`, or a function that the chip has itself.
        return f"tl.{node.op.lower()}({', '.join(operands)})"

    def _pick(self, node: Node, index: str) -> str:
        table = node.attribute
        table = table.tables[table.place] if isinstance(table, Column) else table
        self.reads_tables = True
        place = f"{self._helpers.start_of(table)} + ({index}.to(tl.int32) & {len(table) - 1})"
        bits = f"tl.load({TABLES} + {place}).to({type_of(signed_like(node.dtype))})"
        return f"{bits}.to({type_of(node.dtype)}, bitcast=True)"

    def _rare(self, node: Node) -> None:
        ordinary, common, *operands = map(self.typed, node.args)
        name = self.names[node] = self.assign(common)
        # Both ways must leave it one shape.
        self.lines += [f"{name}, _ = tl.broadcast({name}, {one})" for one in (ordinary, *operands)]
        general = self._helpers.call(node.attribute, f"{self._title}_rare", operands, self)
        self.lines.append(f"if tl.min({ordinary}.to(tl.int32)) == 0:")
        self.lines.append(f"    {name} = tl.where({ordinary}, {name}, {general})")


def _is_plain(node: Node, number: float) -> bool:
    """Whether its literal keeps its bits."""
    return bool(np.isfinite(number)) and bool(number or not node.attribute)
