"""The planner: a graph, its tensors and a chip in; passes out."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph, positions
from tilewise.ir.shapes import broadcasts_to, format_extents
from tilewise.ops.registry import Precision
from tilewise.schedule.grid import leading_tile
from tilewise.schedule.on_chip.allocation import MEMORY_LEVELS, best_allocation
from tilewise.schedule.on_chip.lowering.lower import Output, lower
from tilewise.schedule.on_chip.ordering import candidate_orders
from tilewise.schedule.on_chip.placement import Pass, place
from tilewise.schedule.on_chip.program import Evaluate
from tilewise.schedule.on_chip.space import Space
from tilewise.schedule.on_chip.tile_choice import DoesNotFitError, Room
from tilewise.targets.target import Target
from tilewise.targets.tile_rules import TileRules, round_up

MAX_MEMORY_BYTES = 2**30
# Below this many elements, starting a tile costs more than a higher level's overlap saves.
_GOOD_TILE = 1024
_TYPICAL_TILE = 4096
_UNPADDED_ROW = 8


class Tensor(NamedTuple):
    name: str
    shape: Shape
    # A Python number: it is passed by value, and takes no buffer.
    is_scalar: bool = False


@dataclass(frozen=True)
class Workload:
    graph: Graph
    precision: Precision
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    evaluate: Evaluate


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
    """One pass for each set of outputs that share an index space, the largest first."""
    levels = _levels(memory_level)
    asked = None if tile is None else _tile_shape(tile)
    for tensor in (*workload.inputs, *workload.outputs):
        if math.prod(tensor.shape) > chip.rules.max_elements:
            raise BadValueError(
                f"{tensor.name!r} is {format_extents(tensor.shape)}, {math.prod(tensor.shape):,} "
                f"elements, and {chip.target.name} takes at most {chip.rules.max_elements:,} in a "
                "tensor. Split it."
            )
    passes: list[Pass] = []
    for shape, places in _groups([tensor.shape for tensor in workload.outputs]).items():
        # A later pass takes the user's tile only if the rank is right.
        own = asked if not passes or (asked and len(asked) == len(shape)) else None
        passes.append(_plan_pass(workload, chip, shape, places, own, levels))
    return passes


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


def _groups(shapes: Sequence[Shape]) -> dict[Shape, list[int]]:
    """Each output joins the first larger one that it broadcasts to."""
    groups: dict[Shape, list[int]] = {}
    by_size = sorted(enumerate(shapes), key=lambda it: (-math.prod(it[1]), -len(it[1])))
    for position, shape in by_size:
        whole = next((whole for whole in groups if broadcasts_to(shape, whole)), shape)
        groups.setdefault(whole, []).append(position)
    return groups


def _plan_pass(
    workload: Workload,
    chip: Chip,
    shape: Shape,
    places: Sequence[int],
    tile: Shape | None,
    levels: Sequence[int],
) -> Pass:
    graph, needed = workload.graph, 0
    for position in places:
        needed |= graph.sources[graph.outputs[position]]
    inputs = {graph.inputs[it]: workload.inputs[it] for it in positions(needed)}
    tensors = [*inputs.values(), *(workload.outputs[it] for it in places)]
    space = _space(shape, [tensor.shape for tensor in tensors], tile, chip.rules.max_rank)

    program = lower(
        {
            it: Output(graph.outputs[it], space.axes(workload.outputs[it].shape))
            for it in sorted(places)
        },
        {node: space.axes(it.shape) for node, it in inputs.items() if not it.is_scalar},
        chip.target,
        workload.precision,
        workload.evaluate,
    )
    extents = tuple(max(extent, 1) for extent in space.shape)
    # Axes past the chip's rank that could not be merged are stepped through one by one.
    looped = max(len(extents) - chip.rules.max_rank, 0)
    limit = (1,) * looped + extents[looped:]
    orders, typical = candidate_orders(program), tile or leading_tile(limit, _TYPICAL_TILE)

    @cache
    def room_at(level: int) -> Room:
        allocation = best_allocation(program, orders, level, typical)
        return Room(allocation, chip.memory_bytes, chip.target.memory.workspace_bytes)

    padded = (*limit[:-1], round_up(limit[-1], _UNPADDED_ROW))
    good = tile or tuple(map(min, leading_tile(padded, _GOOD_TILE), limit))
    room = next((it for it in map(room_at, levels) if it.fits(good)), None)
    if room is None and tile is not None:
        raise _does_not_fit(chip, [room_at(level) for level in levels], tile, limit)
    room = room or room_at(levels[-1])
    chosen = tile or room.best_tile(extents, limit)
    if chosen is None:
        raise _does_not_fit(chip, [room], (1,) * len(limit), limit)
    return place(space, room.allocation, chosen)


def _space(shape: Shape, tensors: Sequence[Shape], tile: Shape | None, max_rank: int) -> Space:
    whole = Space.whole(shape)
    merged = whole.merged(tensors, max_rank)
    if tile is None or len(tile) == len(merged.shape):
        return merged
    if len(tile) == len(whole.shape):
        return whole
    example = ",".join(map(str, leading_tile(whole.shape, _TYPICAL_TILE)))
    raise BadValueError(
        f"The tile {format_extents(tile)} has rank {len(tile)}, but the tensor "
        f"{format_extents(whole.shape)} has rank {len(whole.shape)}. Give one size for each axis, "
        f"such as {example}."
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
        names = dict.fromkeys(node.op for node, rule in work.items() if rule.workspace)
        most = rooms[-1].workspace_limit
        over = f", over the chip's limit of {most:,}" if most and workspace > most else ""
        lines.append(f"  workspace of {', '.join(names)}: {workspace:,} bytes{over}")
    if allocation.reserved_bytes:
        names = dict.fromkeys(node.op for node, rule in work.items() if rule.reserved_bytes)
        lines.append(f"  set aside for {', '.join(names)}: {allocation.reserved_bytes:,} bytes")

    limits = (tuple(map(min, tile, limit)), limit)
    largest = rooms[-1].largest_tile(*limits)
    if largest is None:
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
