"""The GPU kernel: blocks stride over whole chunks by vectors, then threads over the tail.

The emitter sees each of a thread's elements as a vector of one lane. That keeps the rare path's
subroutines scalar, and so the kernel's register count low.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.codegen.cuda.indexing import SCALARS, WORD_BYTES, Indexer, word_count
from tilewise.codegen.llvm.builder import Function, Module, memory_type
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.operands import Operand, Pattern
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node
from tilewise.ir.primitives import Table

# One thread for each entry of a table.
THREADS = 256


class Variant(NamedTuple):
    """All that a kernel's code depends on."""

    graph: Graph
    # The graph's last inputs.
    tables: tuple[Table, ...]
    # For its other inputs, then its outputs.
    operands: tuple[Operand, ...]
    rank: int
    # In one step, a thread takes this many vectors of this many elements.
    vectors: int
    lanes: int

    @property
    def chunk(self) -> int:
        """The elements that a block takes in one step."""
        return THREADS * self.vectors * self.lanes


def add_kernel(module: Module, name: str, variant: Variant) -> None:
    """Define a kernel, to be launched with THREADS threads in each of any number of blocks."""
    _KernelWriter(module, name, variant).write()


def kernel_function(module: Module, name: str, words: int) -> Function:
    parameter = f"ptr byval([{words} x i64]) align {WORD_BYTES} %parameters"
    return Function(module, f"ptx_kernel void @{name}({parameter}) nounwind")


def special_register(function: Function, name: str) -> str:
    narrow = function.call_external("i32", f"llvm.nvvm.read.ptx.sreg.{name}.x", [])
    return function.value(f"zext i32 {narrow} to i64")


def shared_memory(function: Function, name: str, size: int) -> str:
    """The address of so many bytes, which each block has to itself."""
    memory = f"internal addrspace(3) global [{size} x i8] undef, align {WORD_BYTES}"
    function.module.preamble[f"@{name} = {memory}"] = None
    return function.value(f"addrspacecast ptr addrspace(3) @{name} to ptr")


def barrier(function: Function) -> None:
    function.call_external("void", "llvm.nvvm.barrier0", [])


class _KernelWriter:
    def __init__(self, module: Module, name: str, variant: Variant) -> None:
        self.name = name
        self.variant = variant
        self.function = kernel_function(module, name, word_count(variant.rank, variant.operands))
        self.indexer = Indexer(self.function, "%parameters", variant.rank, variant.operands)
        self.graph, self.tables = variant.graph, variant.tables
        self.inputs = self.graph.inputs[: len(self.graph.inputs) - len(self.tables)]
        self.operands = (*self.inputs, *self.graph.outputs)
        # The value of every node that is the same for all elements, and each table's address.
        self.invariants: dict[Node, str] = {}
        self.table_addresses: dict[Node, str] = {}

    def write(self) -> None:
        function, value, variant = self.function, self.function.value, self.variant
        thread, block, blocks = (
            special_register(function, name) for name in ("tid", "ctaid", "nctaid")
        )
        self._emit_invariants()
        self._fill_tables(thread)

        def first_index(per_block: int, per_thread: int) -> str:
            of_block = value(f"mul i64 {block}, {per_block}")
            return value(f"add i64 {of_block}, {value(f'mul i64 {thread}, {per_thread}')}")

        count = self.indexer.count
        whole = value(f"sub i64 {count}, {value(f'urem i64 {count}, {variant.chunk}')}")
        start = first_index(variant.chunk, variant.lanes)
        with function.loop(start, whole, value(f"mul i64 {blocks}, {variant.chunk}")) as index:
            # Neighbouring threads take neighbouring vectors, so that a warp's accesses coalesce.
            distances = range(0, variant.chunk, THREADS * variant.lanes)
            self._step(
                [value(f"add i64 {index}, {distance}") for distance in distances], variant.lanes
            )

        start = value(f"add i64 {whole}, {first_index(THREADS, 1)}")
        with function.loop(start, count, value(f"mul i64 {blocks}, {THREADS}")) as index:
            self._step([index], 1)
        function.do("ret void")

    def _emit_invariants(self) -> None:
        emitter = Emitter(self.function, 1)
        varying = -1
        for place, node in enumerate(self.inputs):
            if self.variant.operands[place].pattern in SCALARS:
                varying &= ~(1 << place)
                address = self.indexer.bases[place]
                emitter.values[node] = [emitter.load(node.dtype, address, node.dtype.itemsize)]
        emitter.emit(node for node in self.graph.nodes if not self.graph.sources[node] & varying)
        self.invariants = {node: only for node, [only] in emitter.values.items()}

    def _fill_tables(self, thread: str) -> None:
        """Each block fills its own tables, so scalars on the device need no trip to the host."""
        function, inputs = self.function, self.inputs
        for node, table in zip(self.graph.inputs[len(inputs) :], self.tables, strict=True):
            emitter = Emitter(function, 1)
            code = function.splat("i8", function.value(f"trunc i64 {thread} to i8"), 1)
            values = [code, *(self.invariants[inputs[place]] for place in table.scalar_inputs)]
            entry = emitter.result(table.function, values)

            address = shared_memory(function, f"{self.name}_table{node.attribute}", table.size)
            slot = function.element(memory_type(node.dtype), address, thread)
            emitter.store(node.dtype, entry, slot, node.dtype.itemsize)
            self.table_addresses[node] = address
        if self.tables:
            barrier(function)

    def _step(self, starts: Sequence[str], lanes: int) -> None:
        """Compute the vectors that start at these indices. All loads come before any store."""
        value = self.function.value
        vectors = [[value(f"add i64 {start}, {lane}") for lane in range(lanes)] for start in starts]
        emitter = Emitter(self.function, 1, len(starts) * lanes)
        emitter.values = {node: [held] * emitter.unroll for node, held in self.invariants.items()}
        for node, address in self.table_addresses.items():
            emitter.bind_table(node, address)

        inputs = self.inputs
        for place, node in enumerate(inputs):
            if node not in self.invariants:
                loaded = [lane for indices in vectors for lane in self._load(place, indices)]
                emitter.values[node] = [emitter.from_memory(node.dtype, lane) for lane in loaded]
        emitter.emit(self.graph.nodes)
        for place, node in enumerate(self.graph.outputs, len(inputs)):
            stored = [emitter.to_memory(node.dtype, lane) for lane in emitter.values[node]]
            for number, indices in enumerate(vectors):
                self._store(place, indices, stored[number * lanes : (number + 1) * lanes])

    def _memory(self, place: int, index: str, lanes: int) -> tuple[str, str]:
        """The type of `lanes` elements, and their aligned address as an instruction spells it."""
        dtype = self.operands[place].dtype
        address = self.indexer.address(place, memory_type(dtype), index)
        return f"<{lanes} x {memory_type(dtype)}>", f"ptr {address}, align {lanes * dtype.itemsize}"

    def _load(self, place: int, indices: Sequence[str]) -> list[str]:
        value, (pattern, _, is_iota) = self.function.value, self.variant.operands[place]
        if len(indices) > 1 and pattern is Pattern.PER_ROW:
            return self._load(place, indices[:1]) * len(indices)
        if len(indices) > 1 and pattern is Pattern.STRIDED:
            return [one for index in indices for one in self._load(place, [index])]
        if is_iota:
            address = self.indexer.address(place, "i8", indices[0])
            return [self.function.splat("i64", value(f"ptrtoint ptr {address} to i64"), 1)]
        type_, memory = self._memory(place, indices[0], len(indices))
        vector = value(f"load {type_}, {memory}")
        return [
            value(f"shufflevector {type_} {vector}, {type_} poison, <1 x i32> <i32 {lane}>")
            for lane in range(len(indices))
        ]

    def _store(self, place: int, indices: Sequence[str], elements: Sequence[str]) -> None:
        if len(indices) > 1 and self.variant.operands[place].pattern is Pattern.STRIDED:
            for index, element in zip(indices, elements, strict=True):
                self._store(place, [index], [element])
            return
        value, scalar = self.function.value, memory_type(self.operands[place].dtype)
        type_, memory = self._memory(place, indices[0], len(indices))
        vector = "poison"
        for lane, element in enumerate(elements):
            item = value(f"extractelement <1 x {scalar}> {element}, i32 0")
            vector = value(f"insertelement {type_} {vector}, {scalar} {item}, i32 {lane}")
        self.function.do(f"store {type_} {vector}, {memory}")
