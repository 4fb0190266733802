"""A loop over tiles as one GPU kernel: a block takes a tile, and runs the loops on it in turn.

What one loop leaves for the next stays in shared memory. A thread is a lane of a reduction's order,
a warp's shuffles reduce the lanes and then neighbouring parts, and one thread a row pairs those.
"""

from collections.abc import Sequence

from tilewise.codegen.cuda.exchange import Exchange
from tilewise.codegen.cuda.indexing import WORD_BYTES
from tilewise.codegen.cuda.simt import (
    THREADS,
    barrier,
    kernel_function,
    shared_memory,
    special_register,
)
from tilewise.codegen.cuda.tile_variant import Base, BlockLoop, Number, TileVariant, Variable, Word
from tilewise.codegen.llvm.builder import Module, scalar_type
from tilewise.codegen.llvm.combining import Combiner, paired_blocks
from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.llvm.sizes import operate, smaller
from tilewise.ir.axes import LANES
from tilewise.ir.node import Node
from tilewise.ir.size_operators import Operation

_THREAD_BITS = THREADS.bit_length() - 1
# One for each bit of a count of rounds, which a tile keeps far below this.
_STACK_DEPTH = 32


def add_tile_kernel(module: Module, name: str, variant: TileVariant) -> None:
    """Define a kernel, to be launched with THREADS threads in each of any number of blocks."""
    _Kernel(module, name, variant).write()


class _Kernel:
    def __init__(self, module: Module, name: str, variant: TileVariant) -> None:
        self.variant = variant
        function = self.function = kernel_function(module, name, variant.word_count)
        self.thread, self._block, self._blocks = (
            special_register(function, name) for name in ("tid", "ctaid", "nctaid")
        )
        self.scratch = shared_memory(function, f"{name}_scratch", variant.scratch_bytes)
        self.exchange = Exchange(function, name, self.thread)
        # What depends on the tile. Each is computed where all later code can see it.
        self._computed: dict[Number, str] = {}

    def word(self, word: Word) -> str:
        return self.function.element("i64", "%parameters", word.place)

    def read(self, number: Number, type_: str = "i64") -> str:
        if isinstance(number, int):
            return str(number)
        if not isinstance(number, Word):
            return self._computed[number]
        return self.function.value(f"load {type_}, ptr {self.word(number)}, align {WORD_BYTES}")

    def compute(self, number: Number) -> str:
        if isinstance(number, Operation) and number not in self._computed:
            operands = map(self.compute, number[1:])
            self._computed[number] = operate(self.function, number.operator, *operands)
        return self.read(number)

    def digits(self, number: str, bases: Sequence[str]) -> list[str]:
        """The lowest first. The last takes no division."""
        value, digits = self.function.value, []
        for base in bases[:-1]:
            rest = value(f"udiv i64 {number}, {base}")
            digits.append(value(f"sub i64 {number}, {value(f'mul i64 {rest}, {base}')}"))
            number = rest
        return [*digits, number] if bases else []

    def write(self) -> None:
        function = self.function
        with function.loop(self._block, self.read(self.variant.tile_count), self._blocks) as tile:
            self._computed[Variable.TILE] = tile
            for loop in self.variant.loops:
                _Loop(self, loop).write()
                if len(self.variant.loops) > 1:
                    barrier(function)
        function.do("ret void")


class _Loop:
    def __init__(self, kernel: _Kernel, loop: BlockLoop) -> None:
        self._kernel, self._loop = kernel, loop
        function = self._function = kernel.function
        value, graph = function.value, loop.graph
        self._columns, *self._row_axes = map(kernel.compute, loop.extents)
        for operand in loop.operands:
            kernel.compute(operand.offset)
        self._rows = "1"
        for length in self._row_axes:
            self._rows = value(f"mul i64 {self._rows}, {length}")
        outputs = zip(graph.outputs, loop.combines, strict=True)
        self._reductions = {
            place: Combiner(function, combine, node.dtype)
            for place, (node, combine) in enumerate(outputs, len(graph.inputs))
            if combine
        }
        self._states = {
            n: function.reserve(f"{reduction.vector()}, align 8")
            for n, reduction in self._reductions.items()
        }
        self._stacks = {n: function.reserve(f"i64, i64 {_STACK_DEPTH}") for n in self._reductions}
        self._cell = Emitter(function, 1)

        self._lane_bits = kernel.read(loop.sharing.lane_bits)
        self._part_bits = kernel.read(loop.sharing.part_bits)
        within_row = value(f"add i64 {self._lane_bits}, {self._part_bits}")
        self._row_bits = value(f"sub i64 {_THREAD_BITS}, {within_row}")
        if loop.sharing.across:
            bits = (self._row_bits, self._lane_bits)
            self._row, self._lane, self._part = self._fields(kernel.thread, *bits)
        else:
            bits = (self._lane_bits, self._part_bits)
            self._lane, self._part, self._row = self._fields(kernel.thread, *bits)

    def _power(self, bits: str) -> str:
        return self._function.value(f"shl i64 1, {bits}")

    def _fields(self, number: str, *widths: str) -> list[str]:
        """Its lowest bits, field by field, and then the rest."""
        value, fields = self._function.value, []
        for bits in widths:
            fields.append(value(f"and i64 {number}, {value(f'sub i64 {self._power(bits)}, 1')}"))
            number = value(f"lshr i64 {number}, {bits}")
        return [*fields, number]

    def _joined(self, high: str, low: str, bits: str) -> str:
        return self._function.value(
            f"or i64 {self._function.value(f'shl i64 {high}, {bits}')}, {low}"
        )

    def _moved(self, address: str, count: str, stride: Number) -> str:
        if stride == 0:
            return address
        offset = self._function.value(f"mul i64 {count}, {self._kernel.read(stride)}")
        return self._function.element("i8", address, offset)

    def _address(self, place: int, indices: Sequence[str]) -> str:
        """Of an operand's first column in a row."""
        kernel, operand = self._kernel, self._loop.operands[place]
        if operand.word is None:
            address = kernel.scratch if operand.base is Base.SHARED else "null"
        elif operand.base is Base.VALUE:
            return kernel.word(operand.word)
        else:
            pointer = kernel.read(operand.word, "ptr addrspace(1)")
            address = self._function.value(f"addrspacecast ptr addrspace(1) {pointer} to ptr")
        counts, strides = ("1", *indices), (operand.offset, *operand.strides[1:])
        for count, stride in zip(counts, strides, strict=True):
            address = self._moved(address, count, stride)
        return address

    def write(self) -> None:
        function, value, kernel = self._function, self._function.value, self._kernel
        block = kernel.read(self._loop.sharing.block)
        span = value(f"shl i64 {block}, {self._part_bits}")
        # The thread that finishes a row, once each part's result has moved to the front.
        own_part, own_row = self._fields(kernel.thread, self._part_bits)
        is_first = value(f"icmp eq i64 {own_part}, 0")
        is_in_front = value(f"icmp slt i64 {own_row}, {self._power(self._row_bits)}")
        self._leads = value(f"and i1 {is_first}, {is_in_front}")

        with function.loop(0, self._rows, self._power(self._row_bits)) as first_row:
            row = value(f"add i64 {first_row}, {self._row}")
            # A thread with no row must still reach the barriers. It has no columns.
            is_real = value(f"icmp slt i64 {row}, {self._rows}")
            columns = value(f"select i1 {is_real}, i64 {self._columns}, i64 0")
            indices = kernel.digits(value(f"select i1 {is_real}, i64 {row}, i64 0"), self._row_axes)
            places = [
                place for place in range(len(self._loop.operands)) if place not in self._reductions
            ]
            self._addresses = {place: self._address(place, indices) for place in places}
            self._emit_invariants()
            with paired_blocks(function, self._columns, span, self._merge) as (first, _, slot):
                start = value(f"add i64 {first}, {value(f'mul i64 {self._part}, {block}')}")
                stop = smaller(function, value(f"add i64 {start}, {block}"), columns)
                self._run(value(f"add i64 {start}, {self._lane}"), stop)
                for place in self._reductions:
                    self._push(place, slot)
            self._store_totals(value(f"add i64 {first_row}, {own_row}"))

    def _load(self, place: int, column: str) -> str:
        value, operand = self._function.value, self._loop.operands[place]
        dtype = self._loop.graph.inputs[place].dtype
        address = self._moved(self._addresses[place], column, operand.strides[0])
        if operand.base is Base.IOTA:
            return self._function.splat(
                scalar_type(dtype), value(f"ptrtoint ptr {address} to i64"), 1
            )
        return self._cell.load(dtype, address, dtype.itemsize)

    def _emit_invariants(self) -> None:
        graph, emitter, varying = self._loop.graph, Emitter(self._function, 1), 0
        for place, node in enumerate(graph.inputs):
            if self._loop.operands[place].strides[0] == 0:
                emitter.values[node] = [self._load(place, "0")]
            else:
                varying |= 1 << place
        emitter.emit(node for node in graph.nodes if not graph.sources[node] & varying)
        self._invariants: dict[Node, str] = {node: held for node, [held] in emitter.values.items()}

    def _run(self, start: str, stop: str) -> None:
        """A thread's own columns, which it reduces in order."""
        function, value, unroll = self._function, self._function.value, self._loop.unroll
        for place, combine in self._reductions.items():
            self._set(place, self._states[place], combine.identity())
        if unroll > 1:
            stride = LANES * unroll
            reach = value(f"sub i64 {value(f'add i64 {stop}, {LANES - 1}')}, {start}")
            whole = value(f"and i64 {reach}, {-stride}")
            rest = value(f"add i64 {start}, {whole}")
            with function.loop(start, rest, stride) as column:
                self._step(
                    [value(f"add i64 {column}, {offset}") for offset in range(0, stride, LANES)]
                )
            start = value(f"select i1 {value(f'icmp sgt i64 {whole}, 0')}, i64 {rest}, i64 {start}")
        with function.loop(start, stop, LANES) as column:
            self._step([column])

    def _step(self, columns: Sequence[str]) -> None:
        """All loads come before any store."""
        graph, emitter = self._loop.graph, Emitter(self._function, 1, len(columns))
        emitter.values.update(
            {node: [held] * len(columns) for node, held in self._invariants.items()}
        )
        for place, node in enumerate(graph.inputs):
            if node not in self._invariants:
                emitter.values[node] = [self._load(place, column) for column in columns]
        emitter.emit(graph.nodes)
        for place, node in enumerate(graph.outputs, len(graph.inputs)):
            for column, result in zip(columns, emitter.values[node], strict=True):
                if place in self._reductions:
                    state = self._states[place]
                    self._set(
                        place, state, self._reductions[place](self._get(place, state), result)
                    )
                else:
                    stride = self._loop.operands[place].strides[0]
                    address = self._moved(self._addresses[place], column, stride)
                    emitter.store(node.dtype, result, address, node.dtype.itemsize)

    def _get(self, place: int, address: str) -> str:
        dtype = self._reductions[place].dtype
        return self._cell.load(dtype, address, dtype.itemsize)

    def _set(self, place: int, address: str, state: str) -> None:
        dtype = self._reductions[place].dtype
        self._cell.store(dtype, state, address, dtype.itemsize)

    def _slot(self, place: int, slot: str) -> str:
        return self._function.element("i64", self._stacks[place], slot)

    def _push(self, place: int, slot: str) -> None:
        """Reduce a round's lanes and parts, and put each row's result on its leader's stack."""
        value, combine, exchange = (
            self._function.value,
            self._reductions[place],
            self._kernel.exchange,
        )
        state = self._get(place, self._states[place])
        if self._loop.sharing.across:
            part = self._joined(self._row, self._part, self._part_bits)
            state = exchange.move(combine, state, self._joined(part, self._lane, self._lane_bits))
        state = exchange.reduce_lanes(combine, state, self._power(self._lane_bits))
        lane, part = self._fields(self._kernel.thread, self._lane_bits)
        state = exchange.move(combine, state, part, only_if=value(f"icmp eq i64 {lane}, 0"))
        state = exchange.reduce_parts(combine, state, self._power(self._part_bits))
        with self._function.when(self._leads):
            self._set(place, self._slot(place, slot), state)

    def _merge(self, lower: str, upper: str) -> None:
        with self._function.when(self._leads):
            for place, combine in self._reductions.items():
                pair = (self._get(place, self._slot(place, slot)) for slot in (lower, upper))
                self._set(place, self._slot(place, lower), combine(next(pair), next(pair)))

    def _store_totals(self, row: str) -> None:
        value = self._function.value
        is_real = value(f"icmp slt i64 {row}, {self._rows}")
        with self._function.when(value(f"and i1 {self._leads}, {is_real}")):
            indices = self._kernel.digits(row, self._row_axes)
            for place in self._reductions:
                total = self._get(place, self._slot(place, "0"))
                self._set(place, self._address(place, indices), total)
