"""The tile simulator: runs a pass in a byte arena, so that a wrong plan gives wrong numbers.

It models memory. It does not model the chip's rounding or timing.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ir.axes import REDUCE
from tilewise.ir.dtypes import UINT8, Array, Shape
from tilewise.ir.node import Node
from tilewise.schedule.on_chip.arithmetic import Arithmetic, CodeArithmetic
from tilewise.schedule.on_chip.placement import Pass
from tilewise.schedule.on_chip.program import ACCUMULATE, COUNT, Evaluate
from tilewise.schedule.on_chip.windows import Window

NOTICE = "The tile simulator models memory, not the chip's rounding or timing."

# NaN in every float type.
POISON = 0xFF


def run_pass(
    planned: Pass, memory_bytes: int, tensors: Sequence[Array], evaluate: Evaluate
) -> None:
    """`tensors` is global memory. What this pass writes of it must be contiguous."""
    program, shape = planned.program, planned.space.shape
    if not planned.grid.tile_count:
        return
    scalars = program.scalar_values(tensors, evaluate)
    sources = {node: _through(node.attribute, shape, tensors) for node in program.loads}
    sources |= {node: _counted(node, shape) for node in program.work if node.op == COUNT}
    results = {}
    for window in program.stores:
        extents = list(shape)
        if planned.accumulation and window in planned.accumulation.totals:
            extents[planned.accumulation.axis] = planned.accumulation.parts
        results[window] = _through(window, tuple(extents), tensors)
    arithmetic = Arithmetic(evaluate)
    if program.rules.codes is not None:
        arithmetic = CodeArithmetic(evaluate, program, program.rules.codes, sources | scalars)

    core = _Core(planned, np.empty(memory_bytes, UINT8), arithmetic, scalars, sources, results)
    for number, tiles in enumerate(planned.tiles_by_core):
        core.run(number, tiles)


def _through(window: Window, extents: Shape, tensors: Sequence[Array]) -> Array:
    """A view with the axes of the pass. NumPy checks that it stays within the tensor."""
    tensor = np.ascontiguousarray(tensors[window.tensor])
    shape = [extent if step else 1 for extent, step in zip(extents, window.strides, strict=True)]
    strides = [step * tensor.itemsize for step in window.strides]
    raw = tensor.reshape(-1).view(UINT8)
    return np.ndarray(shape, tensor.dtype, raw, window.offset * tensor.itemsize, strides)


def _counted(node: Node, extents: Shape) -> Array:
    _, first, steps = node.attribute
    shape = [extent if step else 1 for extent, step in zip(extents, steps, strict=True)]
    indices = np.indices(shape, sparse=True)
    counts = sum(index * step for index, step in zip(indices, steps, strict=True))
    return np.asarray(first + counts, node.dtype)


def _pipelined_order(planned: Pass, tiles: range) -> Iterator[tuple[int, int]]:
    """(step, tile) pairs. The beats before the first tile and after the last are partly empty."""
    for current in range(tiles.start - 1, tiles.stop + 1):
        for number, lead in planned.allocation.beat:
            if current + lead in tiles:
                yield number, current + lead


@dataclass
class _Core:
    _pass: Pass
    _arena: Array
    _arithmetic: Arithmetic
    _scalars: Mapping[Node, Array]
    _sources: Mapping[Node, Array]
    _results: Mapping[Window, Array]
    # The tile in hand: its place in the tensor, its shape, and its turn on this core.
    _region: tuple[slice, ...] = ()
    _shape: Shape = ()
    _turn: int = 0

    def run(self, core: int, tiles: range) -> None:
        self._arena.fill(POISON)
        in_hand = None
        for number, tile in _pipelined_order(self._pass, tiles):
            if tile != in_hand:
                in_hand, self._turn = tile, tile - tiles.start
                self._region = self._pass.grid.region(tile)
                self._shape = tuple(cut.stop - cut.start for cut in self._region)
            kind, node, reads, output = self._pass.allocation.instructions[number]
            dying = [
                read
                for read in reads
                if self._pass.buffers[read].last == number and read.op != ACCUMULATE
            ]
            if kind == "load" or (node.op == COUNT and kind == "compute"):
                self._load(node)
            elif node.op == ACCUMULATE:
                self._accumulate(node, dying)
            elif kind == "compute":
                self._compute(node, dying)
            else:
                assert output is not None
                self._store(node, output, core, is_last=tile == tiles[-1])
                self._poison(dying)

    def _load(self, node: Node) -> None:
        self._poison([node])  # The padding at the end of each row is never valid.
        values = self._sources[node][self._part(node)]
        self._tile(node)[...] = self._arithmetic.encode(node, values)

    def _compute(self, node: Node, dying: Sequence[Node]) -> None:
        """An op may write its workspace at any time, and its result before it has read."""
        area = self._pass.workspaces.get(node)
        workspace = self._bytes(area.offset, area.size) if area else self._arena[:0]
        workspace.fill(POISON)
        if not self._overwrites_in_step(node, dying):
            self._poison([node])
        operands = [
            self._scalars[arg] if arg in self._scalars else self._tile(arg).copy()
            for arg in node.args
        ]
        result = self._arithmetic.compute(node, operands, workspace)
        self._poison(dying)
        self._tile(node)[...] = result
        workspace.fill(POISON)

    def _accumulate(self, node: Node, dying: Sequence[Node]) -> None:
        axis, total = node.attribute.axis, self._tile(node.args[0]).copy()
        if self._turn and self._region[axis].start:
            both = np.concatenate([self._tile(node), total], axis)
            total = self._arithmetic.apply(
                Node(REDUCE, node.dtype, node.args, node.attribute), [both]
            )
        self._poison([*dying, node])
        self._tile(node)[...] = total

    def _overwrites_in_step(self, node: Node, dying: Sequence[Node]) -> bool:
        """Whether each element of the result replaces just the one that it is computed from."""
        buffers, program = self._pass.buffers, self._pass.program
        return program.work[node].works_in_place and any(
            (buffers[read].offsets, program.footprints[read])
            == (buffers[node].offsets, program.footprints[node])
            for read in dying
        )

    def _store(self, node: Node, window: Window, core: int, is_last: bool) -> None:
        # Many tiles compute the same part of a smaller output. The last one stores it.
        part, accumulation = list(self._part(node)), self._pass.accumulation
        cuts = zip(self._region, part, self._pass.space.shape, strict=True)
        is_due = [cut is own or cut.stop == extent for cut, own, extent in cuts]
        if accumulation and window in accumulation.totals:
            share = core % accumulation.parts
            part[accumulation.axis] = slice(share, share + 1)
            is_due[accumulation.axis] |= is_last
        if all(is_due):
            self._results[window][tuple(part)] = self._arithmetic.decode(node, self._tile(node))

    def _part(self, node: Node) -> tuple[slice, ...]:
        axes = self._pass.program.footprints[node].axes
        return tuple(cut if axes >> n & 1 else slice(1) for n, cut in enumerate(self._region))

    def _bytes(self, offset: int, size: int) -> Array:
        alignment = self._pass.program.rules.alignment
        if offset < 0 or offset + size > self._arena.size or offset % alignment:
            raise BadValueError(
                f"The plan is damaged: {size:,} bytes at {offset:,} are not aligned, or not within "
                f"the {self._arena.size:,} bytes of memory. Plan again."
            )
        return self._arena[offset : offset + size]

    def _buffer(self, node: Node) -> Array:
        buffer = self._pass.buffers[node]
        return self._bytes(buffer.offsets[self._turn % len(buffer.offsets)], buffer.size)

    def _poison(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._buffer(node).fill(POISON)

    def _tile(self, node: Node) -> Array:
        """The value's elements in the arena. An edge tile keeps the full tile's strides."""
        buffer = self._pass.buffers[node]
        strides = [buffer.pitch, buffer.dtype.itemsize]
        for extent in buffer.shape[-2:0:-1]:
            strides.insert(0, strides[0] * extent)
        shape = self._pass.program.footprints[node].shape(self._shape)
        return np.ndarray(shape, buffer.dtype, self._buffer(node), 0, strides[-len(shape) :])
