"""A pass: one tile program over one grid, with an address for every value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.node import Node
from tilewise.schedule.grid import TileGrid, deal
from tilewise.schedule.on_chip.allocation import Allocation, Loan, Slot
from tilewise.schedule.on_chip.program import TileProgram, buffer_dtype
from tilewise.schedule.on_chip.space import Space
from tilewise.schedule.on_chip.windows import Tensor, Window
from tilewise.targets.tile_rules import round_up

_POOL_ORDER = ("input", "output", "accumulator", "temporary", "shared")


class Buffer(NamedTuple):
    """Where one value lies, and when."""

    dtype: DType
    shape: Shape
    # The bytes from one row to the next, and of all the rows.
    pitch: int
    size: int
    # One for each copy. Tiles take them in turn.
    offsets: tuple[int, ...]
    # The steps that write it and that last read it.
    first: int
    last: int


class Region(NamedTuple):
    """A stretch of on-chip memory, and the values that take turns in it."""

    use: str
    offset: int
    size: int
    values: tuple[Node, ...] = ()


class Accumulation(NamedTuple):
    """How a pass reduces along an axis that is longer than its tile."""

    axis: int
    # The stores that wait for the last tile.
    totals: frozenset[Window]
    # The cores that share each row. With several, each leaves a partial result to a later pass.
    parts: int = 1


@dataclass(frozen=True)
class Pass:
    space: Space
    grid: TileGrid
    allocation: Allocation
    buffers: Mapping[Node, Buffer]
    regions: tuple[Region, ...]
    # The scratch area of each op that has one.
    workspaces: Mapping[Node, Region]
    # All of the plan's, by the numbers that windows have.
    tensors: Sequence[Tensor] = ()
    # The outputs that are an input, through hub: each one's tensor, and that input's.
    aliases: Mapping[int, int] = field(default_factory=dict)
    accumulation: Accumulation | None = None

    @property
    def program(self) -> TileProgram:
        return self.allocation.program

    @property
    def level(self) -> int:
        return self.allocation.level

    @property
    def peak_bytes(self) -> int:
        return max((region.offset + region.size for region in self.regions), default=0)

    @cached_property
    def tiles_by_core(self) -> list[range]:
        cores = self.program.rules.cores
        if self.accumulation is None:
            return deal(self.grid.tile_count, cores)
        length, parts = self.grid.counts[self.accumulation.axis], self.accumulation.parts
        rows = self.grid.tile_count // length
        if parts == 1:
            return [range(run.start * length, run.stop * length) for run in deal(rows, cores)]
        return [
            range(row * length + part.start, row * length + part.stop)
            for row in range(rows)
            for part in deal(length, parts)
        ]


def place(space: Space, allocation: Allocation, grid: TileGrid) -> Pass:
    """Lay out the slots end to end, then the workspace, then what is set aside."""
    program, tile = allocation.program, grid.tile
    alignment = program.rules.alignment
    written = {
        step.node: n for n, step in enumerate(allocation.instructions) if step.kind != "store"
    }
    tenants: dict[Slot, list[Node]] = {slot: [] for slot in allocation.slots}
    in_spare_copy = set()
    for node in written:
        home = allocation.slot_of[node]
        tenants[home.lender if isinstance(home, Loan) else home].append(node)
        if isinstance(home, Loan) and home.lender.pool == "input":
            in_spare_copy.add(node)

    regions: list[Region] = []
    buffers: dict[Node, Buffer] = {}
    end = 0
    for slot in sorted(allocation.slots, key=lambda slot: _POOL_ORDER.index(slot.pool)):
        size = slot.footprint.size(tile, alignment)
        offsets = tuple(end + copy * size for copy in range(slot.copies))
        end += slot.copies * size
        uses = [f"{slot.pool} {copy}" for copy in "AB"] if slot.copies == 2 else [slot.pool]
        for use, offset in zip(uses, offsets, strict=True):
            regions.append(Region(use, offset, size, tuple(tenants[slot])))
        for node in tenants[slot]:
            footprint = program.footprints[node]
            buffers[node] = Buffer(
                buffer_dtype(node.dtype, program.rules),
                footprint.shape(tile),
                footprint.pitch(tile, alignment),
                footprint.size(tile, alignment),
                offsets[::-1] if node in in_spare_copy else offsets,
                written[node],
                allocation.last_read[node],
            )

    workspaces: dict[Node, Region] = {}
    shared = round_up(allocation.workspace_bytes(tile), alignment)
    for node, rule in program.work.items():
        if rule.workspace:
            workspaces[node] = Region(
                "workspace", end, rule.workspace.bytes_for(program.worked_on(node).shape(tile))
            )
        elif rule.reserved_bytes:
            workspaces[node] = Region("set aside", end + shared, rule.reserved_bytes)
    for use, size in (("workspace", shared), ("set aside", allocation.reserved_bytes)):
        if size:
            users = tuple(node for node, area in workspaces.items() if area.use == use)
            regions.append(Region(use, end, size, users))
            end += size
    return Pass(space, grid, allocation, buffers, tuple(regions), workspaces)
