"""Lowering: copy in, cast up, compute with the ops that the chip has, cast down, copy out."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.ir.axes import REDUCE
from tilewise.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT32,
    INTEGERS,
    DType,
    carrier,
)
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.node import CONSTANT, INPUT, Node, constant, constant_value
from tilewise.ops.definitions import FILL_LIKE, NotApplicableError
from tilewise.ops.registry import OPS, Definition, Precision
from tilewise.ops.traced import CAST, PROMOTE, REINTERPRET
from tilewise.passes.decompose import Expander, graph_of, tile_definitions
from tilewise.schedule.on_chip.lowering.accuracy import Accuracy
from tilewise.schedule.on_chip.lowering.counts import folded_count
from tilewise.schedule.on_chip.program import (
    ACCUMULATE,
    COUNT,
    FILL,
    REDUCTION_NAMES,
    Evaluate,
    Footprint,
    ReductionWorkspace,
    TileProgram,
    buffer_dtype,
    op_name,
)
from tilewise.schedule.on_chip.space import Space
from tilewise.schedule.on_chip.windows import Window
from tilewise.targets.section import did_you_mean
from tilewise.targets.target import Target
from tilewise.targets.tile_rules import TileOp, TileRules, Workspace

_MOVE = TileOp()


@dataclass(frozen=True)
class Output:
    node: Node
    axes: int
    # Whether it is a reduction that goes on from tile to tile.
    accumulates: bool


def lower(
    outputs: Mapping[Window, Output],
    space: Space,
    target: Target,
    precision: Precision,
    evaluate: Evaluate,
) -> TileProgram:
    """Each count and each tensor has a window in the space. The other inputs are scalars."""
    assert target.tiles is not None
    _check_op_names(target.name, target.tiles)
    graph = Graph((), tuple(output.node for output in outputs.values()))
    lowering = _Lowering(target, target.tiles, evaluate, space)
    results = lowering.graph(graph, None, precision, _rounded_at_once(graph))
    pairs = zip(outputs.items(), results, strict=True)
    return lowering.finish({window: lowering.output(value, own) for (window, own), value in pairs})


def _check_op_names(chip: str, rules: TileRules) -> None:
    known = [*OPS, CAST, *REDUCTION_NAMES.values()]
    for name in (name for op in rules.ops for name in op.names if name not in known):
        raise BadValueError(
            f"The [[tiles.ops]] of {chip} name {name!r}, which is no op of Tilewise."
            f"{did_you_mean(name, known)}"
        )


def _rounded_at_once(graph: Graph) -> set[Node]:
    """The nodes that are only stored, or cast to their own dtype: none needs float32's digits."""
    needed_wide = {
        arg
        for node in graph.nodes
        for arg in node.args
        if (node.op, node.dtype, node.attribute) != (CAST, arg.dtype, "rint")
    }
    return set(graph.nodes) - needed_wide


class _Lowering:
    """A 16-bit value is lowered to a 16-bit node if that holds it exactly, else to float32."""

    def __init__(self, target: Target, rules: TileRules, evaluate: Evaluate, space: Space) -> None:
        self._space = space
        self._chip = target.name
        self._rules = rules
        self._evaluate = evaluate
        self._accuracy = Accuracy(target)
        self._axes: dict[Node, int] = {}
        self._native: dict[Node, TileOp] = {}
        self._has_float64 = rules.has_float64
        self._expander = Expander()

    def _source(self, node: Node) -> Node:
        if not isinstance(node.attribute, Window):
            return node
        tile = Node(node.op, self._tensor_dtype(node.dtype), attribute=node.attribute)
        if node.op == COUNT:
            self._native[tile] = _MOVE
        self._axes[tile] = self._space.axes(node.attribute)
        return tile

    def graph(
        self,
        graph: Graph,
        inputs: Sequence[Node] | None,
        precision: Precision,
        rounded: Collection[Node] = (),
    ) -> list[Node]:
        """A definition's graph has `inputs`. That of the pass reads tensors and scalars."""
        lowered: dict[Node, Node] = {}
        for node in graph.nodes:
            args = tuple(lowered[arg] for arg in node.args)
            if node.op in (INPUT, COUNT):
                lowered[node] = self._source(node) if inputs is None else inputs[node.attribute]
            elif node.op == REDUCE:
                lowered[node] = self._reduction(node, args[0])
            elif node.op in (CONSTANT, PROMOTE, CAST, REINTERPRET, FILL_LIKE, "hub"):
                lowered[node] = self._movement(node, args)
            else:
                lowered[node] = self._op(node, args, node.attribute or precision, node in rounded)
        return [lowered[output] for output in graph.outputs]

    def output(self, value: Node, output: Output) -> Node:
        """A value in a buffer that is not an input's, with the output's dtype and axes."""
        if output.accumulates:
            value = self._emit(Node(ACCUMULATE, value.dtype, (value,), value.attribute), _MOVE)
        value = self._cast(value, self._tensor_dtype(output.node.dtype))
        if self._axes.get(value) != output.axes:
            return self._fill(value, output.axes)
        if value.op in (INPUT, ACCUMULATE):
            return self._emit(Node("duplicate", value.dtype, (value,)), _MOVE)
        return value

    def finish(self, stores: Mapping[Window, Node]) -> TileProgram:
        tiles = [node for node in topological_order(stores.values()) if node in self._axes]
        return TileProgram(
            rules=self._rules,
            loads=tuple(sorted((n for n in tiles if n.op == INPUT), key=lambda n: n.attribute)),
            work={node: self._native[node] for node in tiles if node.op != INPUT},
            stores=stores,
            footprints={
                node: Footprint(buffer_dtype(node.dtype, self._rules).itemsize, self._axes[node])
                for node in tiles
            },
            warnings=self._accuracy.warnings(),
        )

    def _tensor_dtype(self, dtype: DType) -> DType:
        """Codes stand for float32, whichever float they were made from."""
        return FLOAT32 if self._rules.codes is not None and dtype in FLOATS else dtype

    def _working_dtype(self, dtype: DType) -> DType:
        return FLOAT32 if dtype == FLOAT64 and not self._has_float64 else carrier(dtype)

    def _emit(self, node: Node, tile_op: TileOp) -> Node:
        axes = 0
        for arg in node.args:
            axes |= self._axes.get(arg, 0)
        self._axes[node] = axes
        self._native[node] = tile_op
        return node

    def _fill(self, value: Node, axes: int) -> Node:
        node = self._emit(Node(FILL, value.dtype, (value,), axes), _MOVE)
        self._axes[node] = axes
        return node

    def _reduction(self, node: Node, value: Node) -> Node:
        combine, _, axis = node.attribute
        name, dtype, rules = op_name(node), self._working_dtype(node.dtype), self._rules
        value = self._cast(value, dtype)
        axes = self._axes.get(value, 0) | 1 << axis
        if self._axes.get(value) != axes:
            value = self._fill(value, axes)
        tile_op = rules.find(name, dtype)
        assert tile_op is not None
        if dtype == FLOAT32 and node.dtype == FLOAT64:
            self._accuracy.demoted(name)
        if dtype == FLOAT32 and combine.rounds(dtype):
            self._accuracy.summed(name)
        workspace = tile_op.workspace or ReductionWorkspace(
            axis=axis,
            itemsize=dtype.itemsize,
            is_sum=name == "sum",
            repeat_bytes=rules.repeat_bytes,
            alignment=rules.alignment,
        )
        reduced = Node(REDUCE, dtype, (value,), node.attribute)
        self._emit(reduced, replace(tile_op, workspace=workspace))
        self._axes[reduced] = axes & ~(1 << axis)
        return reduced

    def _on_host(self, node: Node) -> Node:
        if any(arg.op != CONSTANT for arg in node.args):
            return node
        values = [constant_value(arg)[...] for arg in node.args]
        if node.op == CAST and node.dtype == FLOAT32 and node.attribute == "rint":
            return constant(values[0], FLOAT32)  # The usual case, and it needs no kernel.
        return constant(self._evaluate(node, values), node.dtype)

    def _cast(self, value: Node, dtype: DType, rounding: str = "rint") -> Node:
        if value in self._axes:
            dtype = self._tensor_dtype(dtype)
        if value.dtype == dtype:
            return value
        if value.op == CAST and value.dtype in INTEGERS and _is_widened(value, dtype):
            return value.args[0]
        node = Node(CAST, dtype, (value,), rounding)
        if value not in self._axes:
            return self._on_host(node)
        tile_op = self._rules.find(CAST, dtype)
        for end in (value.dtype, dtype):
            if self._rules.find(CAST, end) is None:
                raise UnsupportedError(
                    f"{self._chip} can't compute with {end.name} tensors, nor convert them. "
                    "Make the inputs and the results another dtype, such as float32."
                )
        assert tile_op is not None
        return self._emit(node, tile_op)

    def _movement(self, node: Node, args: tuple[Node, ...]) -> Node:
        """The nodes that convert, spread or pass on a value."""
        if node.op == CONSTANT:
            return node
        value = args[0]
        is_tile = value in self._axes
        if node.op == "hub":
            return value
        if node.op == FILL_LIKE:
            return self._fill(value, self._axes[args[1]])
        if node.op == REINTERPRET:
            source = node.args[0].dtype
            if is_tile and self._rules.codes is not None and {source, node.dtype} & {*FLOATS}:
                raise self._lacks("reinterpret", source)
            bits = Node(REINTERPRET, node.dtype, (self._cast(value, source),))
            return self._emit(bits, _MOVE) if is_tile else self._on_host(bits)

        dtype = carrier(node.dtype) if node.op == PROMOTE else node.dtype
        if is_tile and dtype == FLOAT64 != value.dtype:
            dtype = self._working_dtype(dtype)
            loses_digits = value.dtype not in FLOATS and value.dtype.itemsize >= dtype.itemsize
            if node.op == CAST and dtype != FLOAT64 and loses_digits:
                self._accuracy.demoted(CAST)
        if carrier(value.dtype) == dtype:
            return value  # It is cast up by the op that needs it so.
        return self._cast(value, dtype, node.attribute or "rint")

    def _op(self, node: Node, args: tuple[Node, ...], precision: Precision, rounded: bool) -> Node:
        name, given = node.op, [arg.dtype for arg in node.args]
        if not any(arg in self._axes for arg in args):
            wide = tuple(
                self._cast(arg, carrier(wanted)) for arg, wanted in zip(args, given, strict=True)
            )
            return self._on_host(Node(name, carrier(node.dtype), wide, precision))

        if name == "where" and args[0] is constant(True, BOOL) and args[1] in self._axes:
            return args[1]  # An assignment without a mask is this.
        if window := folded_count(name, args, self._space.shape):
            return self._cast(self._source(Node(COUNT, INT32, attribute=window)), node.dtype)
        tile_op = self._rules.find(name, given[-1])
        keeps_digits = node.dtype not in HALVES or rounded or name == "duplicate"
        if tile_op and not tile_op.float32 and not tile_op.composed and keeps_digits:
            narrow = tuple(map(_narrowed_constant, args, given))
            if [arg.dtype for arg in narrow] == given:
                return self._run(Node(name, node.dtype, narrow, precision), tile_op)

        if FLOAT64 in given and not self._has_float64:
            self._accuracy.demoted(name)
        working = map(self._working_dtype, given)
        wide = tuple(map(self._cast, args, working))
        return self._widened_op(Node(name, self._working_dtype(node.dtype), wide, precision))

    def _run(self, node: Node, tile_op: TileOp) -> Node:
        self._accuracy.native(node.op, tile_op, node.args, node.attribute)
        return self._emit(node, tile_op)

    def _widened_op(self, node: Node) -> Node:
        name, dtype = node.op, node.args[-1].dtype
        tile_op = self._rules.find(name, dtype)
        # A trip through float32 would lose the low bits of an integer.
        if tile_op and not tile_op.composed and (dtype in FLOATS or not tile_op.float32):
            return self._run(node, tile_op)
        codes = self._rules.codes
        tiles = {arg for arg in node.args if arg in self._axes}
        if codes is not None and len(tiles) == 1 and tiles.pop().dtype == FLOAT32:
            self._accuracy.tabulated(name)
            entry = 1 if node.dtype == BOOL else codes.itemsize
            table = Workspace(fixed_bytes=entry * 256**codes.itemsize)
            return self._emit(node, TileOp(workspace=table, is_table=True))

        with suppress(NotApplicableError):
            if name in OPS:
                definitions = tile_definitions(node, self._rules.reads_float_bits)
                write = partial(self._defined, node, tile_op)
                return self._expander.expand((name, dtype), definitions, write)[1]
        raise self._lacks(name, dtype)

    def _defined(self, node: Node, tile_op: TileOp | None, definition: Definition) -> Node:
        graph = graph_of(
            definition, *(arg if arg.op == CONSTANT else arg.dtype for arg in node.args)
        )
        if not definition.tiles:
            if not self._has_float64 and any(part.dtype == FLOAT64 for part in graph.nodes):
                raise self._lacks(node.op, node.args[-1].dtype)
        elif tile_op:
            self._accuracy.native(node.op, tile_op, node.args, node.attribute)
        elif sum(bool(part.args) for part in graph.nodes) > 1:
            self._accuracy.composed(node.op)
        return self.graph(graph, node.args, node.attribute)[0]

    def _lacks(self, name: str, dtype: DType) -> UnsupportedError:
        wanted, wanted_dtype = next(iter(self._expander.open), (name, dtype))
        needs = "" if wanted == name else f" (it would need {name} on {dtype.name})"
        return UnsupportedError(
            f"{self._chip} has no {wanted} for {wanted_dtype.name}, and its ops can't build "
            f"one{needs}. Write it another way, or run that part on the CPU."
        )


def _is_widened(cast: Node, dtype: DType) -> bool:
    """Whether a cast to an integer is from this narrower integer, so that going back undoes it."""
    return (
        cast.args[0].dtype == dtype and dtype in INTEGERS and dtype.itemsize < cast.dtype.itemsize
    )


def _narrowed_constant(arg: Node, dtype: DType) -> Node:
    """A float32 constant as a 16-bit one, if that loses nothing."""
    if arg.op != CONSTANT or dtype not in HALVES:
        return arg
    narrow = constant(constant_value(arg), dtype)
    return narrow if float(constant_value(narrow)) == float(constant_value(arg)) else arg
