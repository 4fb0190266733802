"""The vector loop: `void tilewise_loop(void **operands, int64_t count)` on contiguous elements.

The operands are the graph's inputs, then its outputs. An output may be the very array of an input.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tilewise.backends.builder import Function, Module, memory_type
from tilewise.backends.codegen import NativeFunction
from tilewise.backends.emitter import Emitter
from tilewise.backends.lookup import shuffle_lanes
from tilewise.backends.machine import Machine
from tilewise.backends.operands import Mode, emit_invariants
from tilewise.ir.dtypes import FLOAT64
from tilewise.ir.graph import Graph
from tilewise.ir.node import INPUT
from tilewise.ir.primitives import Primitive
from tilewise.passes.soften_half import soften_half

LOOP_NAME = "tilewise_loop"


class Width(NamedTuple):
    """One step of the loop: `copies` independent vectors, which hide each other's latency."""

    lanes: int
    copies: int


def choose_width(graph: Graph, machine: Machine) -> Width:
    work = [node for node in graph.nodes if node.args]
    sizes = [node.dtype.itemsize for node in graph.nodes]
    lanes = machine.vector_bytes // min(max(sizes), 4)
    if any(node.op == Primitive.LOOKUP for node in work):
        return Width(min(lanes, shuffle_lanes(machine) or lanes), 2)
    if len(work) > 400 or any(node.op == Primitive.LIBM for node in work):
        return Width(lanes, 1)
    # A vector of float64 is two registers, and so two chains already.
    return Width(lanes, 2 if any(node.dtype == FLOAT64 for node in work) else 4)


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
    if not machine.converts_half:
        graph = soften_half(graph)
    module = Module(machine)
    _whole_steps(module, graph, modes, width)
    _any_count(module, graph, modes, width.lanes * width.copies, linkage)
    return module


def _whole_steps(module: Module, graph: Graph, modes: Sequence[Mode], width: Width) -> None:
    header = "internal void @tilewise_steps(ptr %operands, i64 %count) noinline nounwind"
    function = Function(module, header)
    emitter = Emitter(function, *width)
    operands = (*graph.inputs, *graph.outputs)
    bases = [function.load("ptr", "%operands", place) for place in range(len(operands))]
    emit_invariants(emitter, graph, modes, bases)

    with function.loop(0, "%count", width.lanes * width.copies) as index:

        def addresses(place: int) -> list[str]:
            type_ = memory_type(operands[place].dtype)
            first = function.element(type_, bases[place], index)
            return [function.element(type_, first, n * width.lanes) for n in range(width.copies)]

        for node in graph.nodes:
            if node.op == INPUT and modes[node.attribute] is Mode.STREAM:
                loads = [emitter.load(node.dtype, at) for at in addresses(node.attribute)]
                emitter.values[node] = loads
            emitter.emit([node])
        for place, node in enumerate(graph.outputs, len(graph.inputs)):
            for value, address in zip(emitter.values[node], addresses(place), strict=True):
                emitter.store(node.dtype, value, address)
    function.do("ret void")


def _any_count(
    module: Module, graph: Graph, modes: Sequence[Mode], step: int, linkage: str
) -> None:
    """The tail is copied into buffers of one step, and goes through the same vector code."""
    function = Function(module, f"{linkage} void @{LOOP_NAME}(ptr %operands, i64 %count) nounwind")
    value = function.value
    operands = (*graph.inputs, *graph.outputs)
    types = [memory_type(node.dtype) for node in operands]
    streams = [place for place, mode in enumerate(modes) if mode is Mode.STREAM]
    outputs = range(len(modes), len(operands))
    buffers = {
        place: value(f"alloca <{step} x {types[place]}>, align 16")
        for place in (*streams, *outputs)
    }
    padded = value(f"alloca ptr, i64 {len(operands)}")

    rest = value(f"urem i64 %count, {step}")
    whole = value(f"sub i64 %count, {rest}")
    with function.when(value(f"icmp ne i64 {whole}, 0")):
        function.do(f"call void @tilewise_steps(ptr %operands, i64 {whole})")

    def tail(place: int) -> tuple[str, str]:
        start = function.element(types[place], function.load("ptr", "%operands", place), whole)
        return start, value(f"mul i64 {rest}, {operands[place].dtype.itemsize}")

    with function.when(value(f"icmp ne i64 {rest}, 0")):
        for place in range(len(operands)):
            address = buffers.get(place) or function.load("ptr", "%operands", place)
            function.store("ptr", address, padded, place)
        for place in streams:
            start, size = tail(place)
            # Spare lanes repeat a real element: any other might send the step down the rare path.
            filler = function.splat(types[place], function.load(types[place], start), step)
            function.store(f"<{step} x {types[place]}>", filler, buffers[place])
            function.copy_bytes(buffers[place], start, size)
        function.do(f"call void @tilewise_steps(ptr {padded}, i64 {step})")
        for place in outputs:
            start, size = tail(place)
            function.copy_bytes(start, buffers[place], size)
    function.do("ret void")
