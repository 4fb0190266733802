"""The vector loop: `void tilewise_loop(void **operands, int64_t count)` on contiguous elements.

The operands are the graph's inputs, then its outputs. An output may be the very array of an input.
"""

from collections.abc import Sequence
from functools import lru_cache, partial

from tilewise.codegen.cpu.part_vector import PartVector
from tilewise.codegen.cpu.step import emit_step
from tilewise.codegen.cpu.width import Width, choose_width
from tilewise.codegen.llvm.builder import Function, Module, memory_type
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.llvm.machine import Machine
from tilewise.codegen.llvm.modes import Mode, emit_invariants
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node

# Every symbol that a loop's own module defines starts like this.
_OWN_PREFIX = "@tilewise_"
LOOP_NAME = "tilewise_loop"
_STEPS = "tilewise_steps"
_VECTORS = "tilewise_vectors"
_ONE_VECTOR = "tilewise_one_vector"
_PART = "tilewise_part"

# LLVM takes quadratic time to lift constants out of a loop, so a larger body is called from it.
_MOST_NODES_IN_A_LOOP = 2000
# Aligning the stores costs up to two vectors done alone, which fewer than these don't win back.
_LEAST_VECTORS_TO_ALIGN = 64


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
    _part(module, graph, modes, width.lanes)
    _any_count(module, graph, width, linkage)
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
        self.streams = {it for it in graph.inputs if modes[it.attribute] is Mode.STREAM}
        self._operands = (*graph.inputs, *graph.outputs)
        self._bases = [
            self.function.load("ptr", "%operands", n) for n in range(len(self._operands))
        ]
        emit_invariants(self.emitter, graph, modes, self._bases)

    def _addresses(self, place: int, index: str) -> list[str]:
        type_, (lanes, copies) = memory_type(self._operands[place].dtype), self._width
        first = self.function.element(type_, self._bases[place], index)
        return [self.function.element(type_, first, copy * lanes) for copy in range(copies)]

    def load(self, index: str, node: Node, copy: int) -> str:
        return self.emitter.load(node.dtype, self._addresses(node.attribute, index)[copy])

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
            if node in body.streams:
                body.emitter.values[node] = [body.load(index, node, 0)]
            body.emitter.emit([node])
        body.store_outputs(index)
    for function in {looping, body.function}:
        function.do("ret void")


def _steps(module: Module, graph: Graph, modes: Sequence[Mode], width: Width) -> None:
    """Several vectors at a time, on the common paths alone.

    A step with a rare lane is dropped before it stores anything, and done again by vectors. So the
    hot loop has one branch, and keeps nothing in registers for the rare paths' sake.
    """
    body = _Range(module, _STEPS, graph, modes, width)
    function, step = body.function, width.lanes * width.copies
    with function.loop("%start", "%stop", step) as index:
        redo = "false"
        for is_rare in emit_step(body.emitter, graph, body.streams, partial(body.load, index)):
            redo = function.value(f"or i1 {redo}, {is_rare}")
        function.branch(
            redo,
            rarely=lambda: _run(
                function, _VECTORS, index, function.value(f"add i64 {index}, {step}")
            ),
            usually=lambda: body.store_outputs(index),
        )
    function.do("ret void")


def _part(module: Module, graph: Graph, modes: Sequence[Mode], lanes: int) -> None:
    """Less than one vector, by way of buffers, so that the body is not compiled once more."""
    function = Function(module, _range_header(_PART))
    operands = (*graph.inputs, *graph.outputs)
    count = function.value("sub i64 %stop, %start")
    padded = function.reserve(f"[{len(operands)} x ptr]")
    results = []
    for place, node in enumerate(operands):
        address, type_ = function.load("ptr", "%operands", place), memory_type(node.dtype)
        if place >= len(modes) or modes[place] is Mode.STREAM:
            part = PartVector(function, node.dtype, lanes, count)
            start = function.element(type_, address, "%start")
            if place < len(modes):
                part.read(start)
            else:
                results.append((part, start))
            address = part.buffer
        function.store("ptr", address, padded, place)
    _run(function, _VECTORS, 0, lanes, padded)
    for part, start in results:
        part.write(start)
    function.do("ret void")


def _any_count(module: Module, graph: Graph, width: Width, linkage: str) -> None:
    """A head that aligns the first result, whole steps, whole vectors, and the tail."""
    function = Function(module, f"{linkage} void @{LOOP_NAME}(ptr %operands, i64 %count) nounwind")
    value, lanes, size = function.value, width.lanes, graph.outputs[0].dtype.itemsize

    def run(name: str, start: str, stop: str) -> None:
        with function.when(value(f"icmp ne i64 {start}, {stop}")):
            _run(function, name, start, stop)

    # A store that spans two cache lines costs two. Large arrays mostly share one misalignment, so
    # this aligns the loads too.
    behind = value(f"sub i64 0, {function.load('i64', '%operands', len(graph.inputs))}")
    head = value(f"urem i64 {value(f'udiv i64 {behind}, {size}')}, {lanes}")
    is_long = value(f"icmp uge i64 %count, {_LEAST_VECTORS_TO_ALIGN * lanes}")
    done = value(f"select i1 {is_long}, i64 {head}, i64 0")
    run(_PART, "0", done)
    for name, step in [(_STEPS, lanes * width.copies)] * (width.copies > 1) + [(_VECTORS, lanes)]:
        rest = value(f"urem i64 {value(f'sub i64 %count, {done}')}, {step}")
        stop = value(f"sub i64 %count, {rest}")
        run(name, done, stop)
        done = stop
    run(_PART, done, "%count")
    function.do("ret void")
