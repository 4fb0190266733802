"""The planner: a workload and a chip in; passes out."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.ir.axes import REDUCE
from tilewise.ir.dtypes import DType, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.index_map import indexing_axes, whole
from tilewise.ir.loops import Access, Buffer, Compute, leaves, moving
from tilewise.ir.loops import Space as MemorySpace
from tilewise.ir.node import Node
from tilewise.ir.shapes import format_extents
from tilewise.schedule.grid import TileGrid, leading_tile
from tilewise.schedule.on_chip.allocation import MEMORY_LEVELS, best_allocation
from tilewise.schedule.on_chip.fusion import Fused, fuse, window_of
from tilewise.schedule.on_chip.lowering.lower import Output, lower
from tilewise.schedule.on_chip.ordering import candidate_orders
from tilewise.schedule.on_chip.placement import Accumulation, Pass, place
from tilewise.schedule.on_chip.program import TileProgram, op_name
from tilewise.schedule.on_chip.space import Space
from tilewise.schedule.on_chip.tile_choice import DoesNotFitError, Room
from tilewise.schedule.on_chip.windows import Window
from tilewise.schedule.on_chip.workload import Workload, loops_of
from tilewise.targets.target import Target
from tilewise.targets.tile_rules import TileRules, round_up

MAX_MEMORY_BYTES = 2**30
# Below this many elements, starting a tile costs more than a higher level's overlap saves.
_GOOD_TILE = 1024
_TYPICAL_TILE = 4096
_UNPADDED_ROW = 8


@dataclass(frozen=True)
class Chip:
    """A target that can be planned for, and the memory to plan within."""

    target: Target
    rules: TileRules
    memory_bytes: int

    @classmethod
    def of(cls, target: Target, memory: Any = None) -> "Chip":
        if target.tiles is None:
            raise UnsupportedError(
                f"{target.name} has no [tiles] table, so there is nothing to plan. Use ascend-a2, "
                "ascend-a3, ascend-a5, ax620e, or a target file of your own that has one."
            )
        size = target.memory.bytes if memory is None else _whole_number(memory, "The memory size")
        if size is None:
            raise BadValueError(
                f"{target.name} has no memory.bytes. Add it, or give a memory size."
            )
        if not 0 < size <= MAX_MEMORY_BYTES:
            raise BadValueError(
                f"The memory size is {size:,}. Give one core's bytes, 1 to {MAX_MEMORY_BYTES:,}."
            )
        return cls(target, target.tiles, size)


def plan_passes(
    workload: Workload, chip: Chip, tile: Any = None, memory_level: Any = None
) -> list[Pass]:
    """The passes, in the order in which they run."""
    levels = _levels(memory_level)
    asked = None if tile is None else _tile_shape(tile)
    for tensor in (*workload.inputs, *workload.outputs):
        if math.prod(tensor.shape) > chip.rules.max_elements:
            raise BadValueError(
                f"{tensor.name!r} is {format_extents(tensor.shape)}, {math.prod(tensor.shape):,} "
                f"elements, and {chip.target.name} takes at most {chip.rules.max_elements:,} in a "
                "tensor. Split it."
            )
    return _Planner(workload, chip, levels).passes(asked)


def _whole_number(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise BadTypeError(f"{what} must be a whole number, not {value!r:.60}.")
    return operator.index(value)


def _levels(memory_level: Any) -> tuple[int, ...]:
    if memory_level is None:
        return MEMORY_LEVELS
    level = _whole_number(memory_level, "The memory level")
    if level not in MEMORY_LEVELS:
        raise BadValueError(f"There is no memory level {level}. Use 0, 1 or 2.")
    return (level,)


def _tile_shape(tile: Any) -> Shape:
    sizes = [tile] if isinstance(tile, str) or not hasattr(tile, "__len__") else tile
    shape = tuple(_whole_number(size, "Each size of a tile, as in (8, 64),") for size in sizes)
    if any(size <= 0 for size in shape):
        raise BadValueError(f"The tile {shape} has a size below 1. Give positive sizes.")
    return shape or (1,)


class _Planner:
    def __init__(self, workload: Workload, chip: Chip, levels: Sequence[int]) -> None:
        self._workload, self._chip, self._levels = workload, chip, levels
        self._program = loops_of(workload, chip.target)
        self._moves_elements = any(workload.parts())

    def passes(self, tile: Shape | None) -> list[Pass]:
        """Whole rows are tried first, then accumulators, and then the loops in smaller groups."""
        loops = [loop for loop in leaves(self._program.body) if isinstance(loop, Compute)]
        waiting = self._fuse(loops, self._chip.memory_bytes)
        largest = max((fused.extents for fused, _ in waiting), key=math.prod, default=())
        passes = []
        while waiting:
            fused, most = waiting.pop()
            own = tile if fused.extents == largest else self._smaller_tile(fused, tile)
            planned = self._planned(fused, own, None)
            free = fused.reduced_axes - fused.whole_axes
            if planned is None and free:
                planned = self._planned(fused, own, max(free, key=fused.extents.__getitem__))
            if planned is None:
                rows = math.prod(fused.extents[axis] for axis in fused.reduced_axes)
                waiting += self._fuse(fused.loops, min(most, rows) // 2)
                continue
            planned, endings = self._shared_out(planned, fused)
            passes.append(planned)
            waiting += self._fuse(endings, self._chip.memory_bytes)
        stored = {window.tensor for planned in passes for window in planned.program.stores}
        tensors = self._workload.tensors(self._program, stored)
        return [replace(planned, tensors=tensors) for planned in passes]

    def _smaller_tile(self, fused: Fused, tile: Shape | None) -> Shape | None:
        """A smaller pass takes the user's tile only if it is element-wise, and of that rank."""
        return tile if len(tile or ()) == len(fused.extents) and not self._moves_elements else None

    def _fuse(self, loops: Sequence[Compute], largest_tile: int) -> list[tuple[Fused, int]]:
        """To go on the stack: the first to run comes last."""
        found = fuse(self._program, loops, self._workload.inputs, largest_tile)
        return [(fused, largest_tile) for fused in reversed(found)]

    def _planned(self, fused: Fused, tile: Shape | None, across: int | None) -> Pass | None:
        """With accumulators along `across`. None: the other reduced axes don't fit in a tile."""
        chip = self._chip
        space = _space(fused, tile, chip.rules.max_rank, self._moves_elements)
        extents = tuple(max(extent, 1) for extent in space.shape)
        uncut = frozenset(map(space.axis_of, fused.reduced_axes - {across}))
        if tile and any(tile[axis] < extents[axis] for axis in uncut):
            return None
        program = self._tile_program(fused, space, across)
        # Axes past the chip's rank that could not be merged are stepped through one by one.
        looped = set(range(len(extents) - chip.rules.max_rank)) - uncut
        limit = tuple(1 if axis in looped else extent for axis, extent in enumerate(extents))
        orders = candidate_orders(program)
        typical = tile or _leading_tile(limit, uncut, _TYPICAL_TILE)

        @cache
        def room_at(level: int) -> Room:
            allocation = best_allocation(program, orders, level, typical)
            return Room(allocation, chip.memory_bytes, chip.target.memory.workspace_bytes, uncut)

        padded = (*limit[:-1], round_up(limit[-1], _UNPADDED_ROW))
        good = tile or tuple(map(min, _leading_tile(padded, uncut, _GOOD_TILE), limit))
        room = next((room for room in map(room_at, self._levels) if room.fits(good)), None)
        if room is None and tile is not None:
            raise _does_not_fit(chip, list(map(room_at, self._levels)), tile, limit)
        room = room or room_at(self._levels[-1])
        if uncut and not room.fits(tile or tuple(map(min, _leading_tile(padded, uncut, 1), limit))):
            return None
        chosen = tile or room.best_tile(extents, limit)
        if chosen is None:
            raise _does_not_fit(chip, [room], (1,) * len(limit), limit)

        stored = {window.tensor for window in fused.stores}
        aliases = {
            output: own for output, own in self._workload.aliases.items() if output in stored
        }
        if across is None:
            planned = place(space, room.allocation, TileGrid(space.shape, chosen))
            return replace(planned, aliases=aliases)
        axis = space.axis_of(across)
        totals = (window for window, total in fused.totals.items() if total.axis == across)
        accumulation = Accumulation(axis, frozenset(map(space.window, totals)))
        planned = place(space, room.allocation, TileGrid(space.shape, chosen, axis))
        return replace(planned, aliases=aliases, accumulation=accumulation)

    def _tile_program(self, fused: Fused, space: Space, across: int | None) -> TileProgram:
        workload = self._workload

        def in_space(node: Node, args: tuple[Node, ...]) -> Node:
            attribute = node.attribute
            if node.op == REDUCE:
                attribute = attribute._replace(axis=space.axis_of(attribute.axis))
            elif isinstance(attribute, Window):
                attribute = space.window(attribute)
            return Node(node.op, node.dtype, args, attribute)

        aliases = workload.aliases
        stores = {own: node for own, node in fused.stores.items() if own.tensor not in aliases}
        graph = Graph((), tuple(stores.values())).rewrite(in_space)
        outputs = {}
        for window, node in zip(stores, graph.outputs, strict=True):
            accumulates = window in fused.totals and fused.totals[window].axis == across
            moved = space.window(window)
            outputs[moved] = Output(node, space.axes(moved), accumulates)
        return lower(outputs, space, self._chip.target, workload.precision, workload.evaluate)

    def _shared_out(self, planned: Pass, fused: Fused) -> tuple[Pass, list[Compute]]:
        """Cores share a row where rows are few. The new loops combine their partial results."""
        accumulation, grid, rules = planned.accumulation, planned.grid, self._chip.rules
        if accumulation is None or rules.combines_tiles:
            return planned, []
        length = grid.counts[accumulation.axis]
        most = fused.extents[
            max(planned.space.groups[accumulation.axis], key=fused.extents.__getitem__)
        ]
        parts = min(length, rules.cores // (grid.tile_count // length), most // 2)
        if parts <= 1:
            return planned, []
        program, moved = self._program, {}
        by_loop: dict[tuple[Shape, int], list[tuple[DType, Access, Access]]] = {}
        for window, (sink, axis) in fused.totals.items():
            if planned.space.window(window) not in accumulation.totals:
                continue
            spanned, dtype = indexing_axes(sink.index), program.dtype_of(sink)
            shape = tuple(
                parts if n == axis else extent if n in spanned else 1
                for n, extent in enumerate(fused.extents)
            )
            partial = Access(program.add(Buffer(MemorySpace.HEAP, dtype, shape)), whole(shape))
            by_loop.setdefault((shape, axis), []).append((dtype, partial, sink))
            new = window_of(program, partial, len(shape))
            moved[planned.space.window(window)] = planned.space.window(new)
        endings = []
        for (shape, axis), totals in by_loop.items():
            dtypes, loads, sinks = zip(*totals, strict=True)
            endings.append(moving(shape, dtypes, loads, sinks)._replace(reduced_axis=axis))
        allocation = planned.allocation
        stores = {moved.get(own, own): node for own, node in planned.program.stores.items()}
        steps = [
            step._replace(output=moved.get(step.output, step.output)) if step.output else step
            for step in allocation.instructions
        ]
        allocation = replace(
            allocation, program=replace(planned.program, stores=stores), instructions=steps
        )
        accumulation = Accumulation(accumulation.axis, frozenset(moved.values()), parts)
        return replace(planned, allocation=allocation, accumulation=accumulation), endings


def _leading_tile(limit: Shape, uncut: frozenset[int], most_elements: int) -> Shape:
    """It spans the `uncut` axes however long they are, and then its rows need no padding."""
    if not uncut:
        return leading_tile(limit, most_elements)
    others = tuple(1 if axis in uncut else size for axis, size in enumerate(limit))
    spare = most_elements // math.prod(limit[axis] for axis in uncut)
    tile = leading_tile(others, spare if len(limit) - 1 in uncut else max(spare, _UNPADDED_ROW))
    return tuple(limit[axis] if axis in uncut else size for axis, size in enumerate(tile))


def _space(fused: Fused, tile: Shape | None, max_rank: int, is_squeezed: bool) -> Space:
    read = (node.attribute for node in Graph((), tuple(fused.stores.values())).nodes)
    windows = {*fused.stores, *(own for own in read if isinstance(own, Window))}
    unmerged = Space.whole(fused.extents)
    # A stack or a kept axis leaves rows of one element, which would be nearly all padding.
    squeezed = unmerged.without_unit_rows() if is_squeezed else unmerged
    merged = squeezed.merged(windows, fused.reduced_axes, max_rank)
    if tile is None or len(tile) == len(merged.shape):
        return merged
    if len(tile) == len(unmerged.shape):
        return unmerged
    example = ",".join(map(str, leading_tile(unmerged.shape, _TYPICAL_TILE)))
    raise BadValueError(
        f"The tile {format_extents(tile)} has rank {len(tile)}, but the tensor "
        f"{format_extents(unmerged.shape)} has rank {len(unmerged.shape)}. Give one size for "
        f"each axis, such as {example}."
    )


def _does_not_fit(chip: Chip, rooms: Sequence[Room], tile: Shape, limit: Shape) -> DoesNotFitError:
    """`rooms` has each level that was allowed, the highest first."""
    allocation = rooms[-1].allocation
    needed = allocation.peak_bytes(tile)
    lines = [
        f"The tile {format_extents(tile)} does not fit: at memory level {allocation.level} it "
        f"needs {needed:,} bytes, and {chip.target.name} has {chip.memory_bytes:,}."
    ]
    sizes = Counter(
        (slot.pool, slot.copies, slot.footprint.size(tile, chip.rules.alignment))
        for slot in allocation.slots
    )
    for (pool, copies, size), count in sizes.items():
        doubled = ", double-buffered" if copies == 2 else ""
        lines.append(f"  {pool} buffers{doubled}: {count * copies} x {size:,} bytes")
    work = allocation.program.work
    if workspace := allocation.workspace_bytes(tile):
        names = dict.fromkeys(op_name(node) for node, rule in work.items() if rule.workspace)
        most = rooms[-1].workspace_limit
        over = f", over the chip's limit of {most:,}" if most and workspace > most else ""
        lines.append(f"  workspace of {', '.join(names)}: {workspace:,} bytes{over}")
    if allocation.reserved_bytes:
        names = dict.fromkeys(node.op for node, rule in work.items() if rule.reserved_bytes)
        lines.append(f"  set aside for {', '.join(names)}: {allocation.reserved_bytes:,} bytes")

    limits = (tuple(map(min, tile, limit)), limit)
    largest = rooms[-1].largest_tile(*limits)
    if largest is None and rooms[-1].whole_axes:
        lines.append("No tile of whole rows fits. Give a tile that cuts them, or give none.")
    elif largest is None:
        lines.append("No tile fits. Plan with more memory or a lower level, or split the kernel.")
    else:
        flag = f"--tile {','.join(map(str, largest))}"
        lines.append(f"The largest tile that fits is {format_extents(largest)} ({flag}).")
        overlapped = rooms[0].largest_tile(*limits)
        if overlapped is not None and overlapped != largest:
            level = rooms[0].allocation.level
            lines[-1] += f" At level {level}, double-buffered, it is {format_extents(overlapped)}."
    error = DoesNotFitError("\n".join(lines))
    error.needed_bytes, error.memory_bytes, error.largest_tile = needed, chip.memory_bytes, largest
    return error
