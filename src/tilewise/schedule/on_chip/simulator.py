"""The tile simulator: runs a pass in a byte arena, so that a wrong plan gives wrong numbers.

It models memory. It does not model the chip's rounding or timing.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import UINT8, Array, Shape
from tilewise.ir.node import Node
from tilewise.schedule.on_chip.arithmetic import Arithmetic, CodeArithmetic
from tilewise.schedule.on_chip.placement import Pass
from tilewise.schedule.on_chip.program import Evaluate

NOTICE = "The tile machine models memory, not the chip's rounding or timing."

# NaN in every float type.
POISON = 0xFF


def run_pass(
    planned: Pass,
    memory_bytes: int,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    evaluate: Evaluate,
) -> None:
    """Fill the outputs that this pass makes, which must be contiguous."""
    program, view = planned.program, planned.space.view
    scalars = program.scalar_values(inputs, evaluate)
    sources = {node: inputs[node.attribute] for node in program.loads}
    sources = {node: array.reshape(view(array.shape)) for node, array in sources.items()}
    results = {it: outputs[it].reshape(view(outputs[it].shape)) for it in program.stores}
    arithmetic = Arithmetic(evaluate)
    if program.rules.codes is not None:
        arithmetic = CodeArithmetic(evaluate, program, program.rules.codes, sources | scalars)

    core = _Core(planned, np.empty(memory_bytes, UINT8), arithmetic, scalars, sources, results)
    for tiles in planned.tiles_by_core:
        core.run(tiles)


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
    _results: Mapping[int, Array]
    # The tile in hand: its place in the tensor, its shape, and its turn on this core.
    _region: tuple[slice, ...] = ()
    _shape: Shape = ()
    _turn: int = 0

    def run(self, tiles: range) -> None:
        self._arena.fill(POISON)
        in_hand = None
        for number, tile in _pipelined_order(self._pass, tiles):
            if tile != in_hand:
                in_hand, self._turn = tile, tile - tiles.start
                self._region = self._pass.grid.region(tile)
                self._shape = tuple(cut.stop - cut.start for cut in self._region)
            kind, node, reads, output = self._pass.allocation.instructions[number]
            dying = [it for it in reads if self._pass.buffers[it].last == number]
            if kind == "load":
                self._load(node)
            elif kind == "compute":
                self._compute(node, dying)
            else:
                self._store(node, self._results[output])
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

    def _overwrites_in_step(self, node: Node, dying: Sequence[Node]) -> bool:
        """Whether each element of the result replaces just the one that it is computed from."""
        buffers, program = self._pass.buffers, self._pass.program
        return program.work[node].works_in_place and any(
            (buffers[it].offsets, program.footprints[it])
            == (buffers[node].offsets, program.footprints[node])
            for it in dying
        )

    def _store(self, node: Node, result: Array) -> None:
        # Many tiles compute the same part of a smaller output. The first one stores it.
        part = self._part(node)
        if all(cut is own or cut.start == 0 for cut, own in zip(self._region, part, strict=True)):
            result[part] = self._arithmetic.decode(node, self._tile(node))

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
