"""The vector loop: `void tilewise_loop(void **operands, int64_t count)` on contiguous elements.

The operands are the graph's inputs, then its outputs. An output may be the very array of an input.
"""

from collections.abc import Sequence
from functools import lru_cache

from tilewise.backends.cpu.width import Width, choose_width
from tilewise.backends.llvm.builder import Function, Module, memory_type
from tilewise.backends.llvm.codegen import NativeFunction
from tilewise.backends.llvm.emitter import Emitter
from tilewise.backends.llvm.machine import Machine
from tilewise.backends.llvm.modes import Mode, emit_invariants
from tilewise.ir.graph import Graph
from tilewise.ir.node import INPUT, Node
from tilewise.ir.primitives import Primitive

# Every symbol that a loop's own module defines starts like this.
_OWN_PREFIX = "@tilewise_"
LOOP_NAME = "tilewise_loop"
_STEPS = "tilewise_steps"
_VECTORS = "tilewise_vectors"
_ONE_VECTOR = "tilewise_one_vector"

# LLVM takes quadratic time to lift constants out of a loop, so a larger body is called from it.
_MOST_NODES_IN_A_LOOP = 2000


@lru_cache(maxsize=1024)
def compiled_loop(graph: Graph, modes: tuple[Mode, ...], machine: Machine) -> NativeFunction:
    return NativeFunction(loop_module(graph, modes, machine).text(), LOOP_NAME, machine)


def loop_module(
    graph: Graph,
    modes: Sequence[Mode],
    machine: Machine,
    width: Width | None = None,
    linkage: str = "",
) -> Module:
    width = width or choose_width(graph, machine)
    module = Module(machine)
    _vectors(module, graph, modes, width.lanes)
    if width.copies > 1:
        _steps(module, graph, modes, width)
    _any_count(module, graph, modes, width, linkage)
    return module


def add_loop(module: Module, graph: Graph, modes: Sequence[Mode], linkage: str = "") -> str:
    """Add one of several loops, under names that no C identifier can equal. Returns its symbol."""
    own = loop_module(graph, modes, module.machine, linkage=linkage)
    prefix = f"@tilewise{len(module.preamble)}."
    for text in (*own.preamble, *(function.text() for function in own.functions)):
        module.preamble[text.replace(_OWN_PREFIX, prefix)] = None
    return f"@{LOOP_NAME}".replace(_OWN_PREFIX, prefix)


def _range_header(name: str) -> str:
    return f"internal void @{name}(ptr %operands, i64 %start, i64 %stop) noinline nounwind"


class _Range:
    """A function that runs the graph on the elements from `start` to `stop`."""

    def __init__(
        self, module: Module, name: str, graph: Graph, modes: Sequence[Mode], width: Width
    ) -> None:
        self.function = Function(module, _range_header(name))
        self.emitter = Emitter(self.function, *width)
        self._graph, self._modes, self._width = graph, modes, width
        self._operands = (*graph.inputs, *graph.outputs)
        self._bases = [
            self.function.load("ptr", "%operands", n) for n in range(len(self._operands))
        ]
        emit_invariants(self.emitter, graph, modes, self._bases)

    def _addresses(self, place: int, index: str) -> list[str]:
        type_, (lanes, copies) = memory_type(self._operands[place].dtype), self._width
        first = self.function.element(type_, self._bases[place], index)
        return [self.function.element(type_, first, copy * lanes) for copy in range(copies)]

    def compute(self, node: Node, index: str) -> None:
        if node.op == INPUT and self._modes[node.attribute] is Mode.STREAM:
            addresses = self._addresses(node.attribute, index)
            self.emitter.values[node] = [self.emitter.load(node.dtype, at) for at in addresses]
        self.emitter.emit([node])

    def store_outputs(self, index: str) -> None:
        for place, node in enumerate(self._graph.outputs, len(self._modes)):
            pairs = zip(self.emitter.values[node], self._addresses(place, index), strict=True)
            for value, address in pairs:
                self.emitter.store(node.dtype, value, address)


def _run(
    function: Function, name: str, start: str | int, stop: str | int, operands: str = "%operands"
) -> None:
    function.do(f"call void @{name}(ptr {operands}, i64 {start}, i64 {stop})")


def _vectors(module: Module, graph: Graph, modes: Sequence[Mode], lanes: int) -> None:
    """One vector at a time, taking rare paths as they come."""
    is_huge = len(graph.nodes) > _MOST_NODES_IN_A_LOOP
    body = _Range(module, _ONE_VECTOR if is_huge else _VECTORS, graph, modes, Width(lanes, 1))
    looping = Function(module, _range_header(_VECTORS)) if is_huge else body.function
    with looping.loop("%start", "%stop", lanes) as index:
        if is_huge:
            _run(looping, _ONE_VECTOR, index, "%stop")
            index = "%start"
        for node in graph.nodes:
            body.compute(node, index)
        body.store_outputs(index)
    for function in {looping, body.function}:
        function.do("ret void")


def _steps(module: Module, graph: Graph, modes: Sequence[Mode], width: Width) -> None:
    """Several vectors at a time, on the common paths alone.

    A step with a rare lane is dropped before it stores anything, and done again by vectors. So the
    hot loop has one branch, and keeps nothing in registers for the rare paths' sake.
    """
    body = _Range(module, _STEPS, graph, modes, width)
    function, emitter = body.function, body.emitter
    rares = {node for node in graph.nodes if node.op == Primitive.RARE} - emitter.values.keys()
    conditions = {node.args[0] for node in rares}
    step = width.lanes * width.copies
    with function.loop("%start", "%stop", step) as index:
        ordinary: dict[int, str] = {}
        for node in graph.nodes:
            if node in rares:
                emitter.values[node] = emitter.values[node.args[1]]
            body.compute(node, index)
            if node in conditions:
                bits = 64 if any(arg.dtype.itemsize == 8 for arg in node.args) else 32
                ordinary[bits] = emitter.and_masks(emitter.values[node], bits, ordinary.get(bits))
        redo = "false"
        for bits, mask in ordinary.items():
            redo = function.value(f"or i1 {redo}, {emitter.has_clear_lane(mask, bits)}")
        function.branch(
            redo,
            rarely=lambda: _run(
                function, _VECTORS, index, function.value(f"add i64 {index}, {step}")
            ),
            usually=lambda: body.store_outputs(index),
        )
    function.do("ret void")


def _any_count(
    module: Module, graph: Graph, modes: Sequence[Mode], width: Width, linkage: str
) -> None:
    """Whole steps, then whole vectors. The tail is copied into buffers of one vector."""
    function = Function(module, f"{linkage} void @{LOOP_NAME}(ptr %operands, i64 %count) nounwind")
    value, lanes = function.value, width.lanes
    operands = (*graph.inputs, *graph.outputs)
    types = [memory_type(node.dtype) for node in operands]
    streams = [place for place, mode in enumerate(modes) if mode is Mode.STREAM]
    outputs = range(len(modes), len(operands))
    buffers = {
        place: value(f"alloca <{lanes} x {types[place]}>, align 16")
        for place in (*streams, *outputs)
    }
    padded = value(f"alloca ptr, i64 {len(operands)}")

    done = "0"
    stages = [(_STEPS, lanes * width.copies)] * (width.copies > 1) + [(_VECTORS, lanes)]
    for name, step in stages:
        rest = value(f"urem i64 %count, {step}")
        stop = value(f"sub i64 %count, {rest}")
        with function.when(value(f"icmp ne i64 {stop}, {done}")):
            _run(function, name, done, stop)
        done = stop

    def tail(place: int) -> tuple[str, str]:
        start = function.element(types[place], function.load("ptr", "%operands", place), done)
        return start, value(f"mul i64 {rest}, {operands[place].dtype.itemsize}")

    with function.when(value(f"icmp ne i64 {rest}, 0")):
        for place in range(len(operands)):
            address = buffers.get(place) or function.load("ptr", "%operands", place)
            function.store("ptr", address, padded, place)
        for place in streams:
            start, size = tail(place)
            # Spare lanes repeat a real element: any other might send them down the rare path.
            filler = function.splat(types[place], function.load(types[place], start), lanes)
            function.store(f"<{lanes} x {types[place]}>", filler, buffers[place])
            function.copy_bytes(buffers[place], start, size)
        _run(function, _VECTORS, 0, lanes, padded)
        for place in outputs:
            start, size = tail(place)
            function.copy_bytes(start, buffers[place], size)
    function.do("ret void")
