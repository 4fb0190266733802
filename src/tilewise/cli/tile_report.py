"""The HTML report of a plan: buffer lifetimes, the tile grid and the pipeline, as drawings."""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewise.cli.page import render_page
from tilewise.ir.shapes import format_extents
from tilewise.runtime.plan import Plan, listings_of, notes_of
from tilewise.schedule.grid import TileGrid
from tilewise.schedule.on_chip.listing import Listing
from tilewise.schedule.on_chip.placement import Pass
from tilewise.schedule.on_chip.program import ACCUMULATE, op_name

_WIDTH = 960
_MARGIN = 72
_PLOT = _WIDTH - _MARGIN - 8
_LETTER_WIDTH = 7
_LINE_HEIGHT = 14

_MEMORY_HEIGHT = 400
_MOST_STEP_LABELS = 14
_GRID_HEIGHT = 320
_MOST_CELLS = 16
_LANE_HEIGHT = 34
_MOST_TILES_IN_LANES = 6


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    # A class of the template's style sheet.
    style: str
    label: str = ""
    tooltip: str = ""

    @property
    def shown_label(self) -> str:
        """The label, or else its first word, if there is room."""
        letters = (self.width - 4) / _LETTER_WIDTH if self.height >= _LINE_HEIGHT else 0
        choices = (self.label, self.label.partition(" ")[0])
        return next((text for text in choices if len(text) <= letters), "")


class Text(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str = "middle"


@dataclass
class Drawing:
    height: float
    caption: str
    boxes: list[Box] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    width: float = _WIDTH


def render_report(plan: Plan, model_name: str) -> str:
    listings = listings_of(plan)
    passes = [
        {
            "facts": listing.facts(),
            "lines": listing.lines(),
            "memory": listing.memory(),
            "lifetimes": _lifetimes(listing),
            "grid": _grid(listing),
            "lanes": _lanes(listing),
        }
        for listing in listings
    ]
    return render_page(
        "plan.html",
        title=f"Tile plan of {model_name} for {plan.target}",
        passes=passes,
        warnings=plan.warnings,
        notes=notes_of(listings),
    )


def _lifetimes(listing: Listing) -> Drawing | None:
    """Draw the buffers' lifetimes: steps from left to right, addresses from top to bottom."""
    planned = listing.planned
    steps = planned.allocation.instructions
    if not steps:
        return None
    top, step_width, scale = 8, _PLOT / len(steps), _MEMORY_HEIGHT / planned.peak_bytes
    drawing = Drawing(
        _MEMORY_HEIGHT + 52,
        f"Addresses run down, to the peak of {planned.peak_bytes:,} of {listing.memory_bytes:,} "
        "bytes. One tile's steps run across. Inputs are blue, temporaries violet, outputs green "
        "and workspaces orange. An accumulator is pink, and lives on from tile to tile. "
        "Hover over a buffer for its figures.",
    )

    def add(first: float, last: float, offset: int, size: int, style: str, label: str) -> None:
        x, width = _MARGIN + first * step_width, (last - first + 1) * step_width
        tooltip = f"{label}: {size:,} bytes at {offset:,}"
        drawing.boxes.append(
            Box(x, top + offset * scale, width, size * scale, style, label, tooltip)
        )

    end, labelled = len(steps) - 1, -math.inf
    for region in planned.regions:
        is_other_copy = region.use.endswith(" B")
        if is_other_copy and region.use.startswith("input"):
            start = planned.allocation.late_loads.get(region.values[0], -1) + 1
            add(0, end, region.offset, region.size, "idle", "")
            add(start, end, region.offset, region.size, "input other", "next tile loads")
        elif is_other_copy:
            add(0, end, region.offset, region.size, "output other", "previous tile is stored")
        elif region.use == "set aside":
            add(0, end, region.offset, region.size, "workspace other", "")
        else:
            add(0, end, region.offset, region.size, "idle", "")
        if region.offset * scale - labelled >= _LINE_HEIGHT:
            labelled = region.offset * scale
            drawing.texts.append(Text(_MARGIN - 6, top + labelled, f"{region.offset:,}", "end"))
    if _MEMORY_HEIGHT - labelled >= _LINE_HEIGHT:
        bottom = Text(_MARGIN - 6, top + _MEMORY_HEIGHT, f"{planned.peak_bytes:,}", "end")
        drawing.texts.append(bottom)

    outputs = set(planned.program.stores.values())
    starts = {(buffer.first, buffer.offsets) for buffer in planned.buffers.values()}
    ends = {(buffer.last, buffer.offsets) for buffer in planned.buffers.values()}
    for node, buffer in planned.buffers.items():
        style = (
            "output"
            if node in outputs
            else "temporary"
            if node in planned.program.work
            else "input"
        )
        label = f"{listing.name(node)} {buffer.dtype.name}"
        # An op that works in place takes its operand's buffer over in mid-step.
        first = buffer.first + 0.5 * ((buffer.first, buffer.offsets) in ends)
        last = buffer.last - 0.5 * ((buffer.last, buffer.offsets) in starts)
        if node.op == ACCUMULATE:
            first, last, style = 0, end, "accumulator"
        add(first, last, buffer.offsets[0], buffer.size, style, label)
    for node, area in planned.workspaces.items():
        step = planned.buffers[node].first
        add(step, step, area.offset, area.size, "workspace", op_name(node))

    every = math.ceil(len(steps) / _MOST_STEP_LABELS)
    for number in range(0, len(steps), every):
        kind, node, _, _ = steps[number]
        x, y = _MARGIN + (number + 0.5) * step_width, top + _MEMORY_HEIGHT + _LINE_HEIGHT
        drawing.texts.append(Text(x, y, op_name(node)[:9] if kind == "compute" else kind))
        drawing.texts.append(Text(x, y + _LINE_HEIGHT, listing.name(node)[:9]))
    return drawing


def _shown(count: int) -> list[int | None]:
    """The places along an axis that are drawn. None stands for those left out."""
    if count <= _MOST_CELLS:
        return list(range(count))
    return [*range(_MOST_CELLS - 2), None, count - 1]


def _grid(listing: Listing) -> Drawing | None:
    """Draw the grid of tiles, with the last axis across and all the others down."""
    planned, grid = listing.planned, listing.planned.grid
    if not grid.tile_count:
        return None
    across = grid.counts[-1]
    rows, columns = _shown(grid.tile_count // across), _shown(across)
    width, height = min(_PLOT / len(columns), 220), max(min(_GRID_HEIGHT / len(rows), 44), 15)
    order = "in row-major order"
    if planned.accumulation:
        order = f"that are accumulated along axis {planned.accumulation.axis}"
    drawing = Drawing(
        height * len(rows) + 28,
        f"{grid.tile_count:,} tiles {order}, each with the number of its core. The "
        "shade changes with the core; edge tiles, which are cut short, are orange. Not to scale.",
    )
    for (y, row), (x, column) in itertools.product(enumerate(rows), enumerate(columns)):
        place = (_MARGIN + x * width, 22 + y * height, width, height)
        if row is None or column is None:
            drawing.boxes.append(Box(*place, "idle", "…"))
            continue
        region = TileGrid(grid.shape, grid.tile).region(row * across + column)
        index = grid.index_of(region)
        shape = tuple(cut.stop - cut.start for cut in region)
        core = next(core for core, tiles in enumerate(planned.tiles_by_core) if index in tiles)
        style = ("input" if shape == grid.tile else "workspace") + " other" * (core % 2)
        label = f"core {core}: {format_extents(shape)}" if width > 160 else str(core)
        tooltip = f"tile {index:,}: {format_extents(shape)}, on core {core}"
        drawing.boxes.append(Box(*place, style, label, tooltip))
        if x == 0 and len(region) > 1:
            start = ",".join(str(cut.start) for cut in region[:-1])
            drawing.texts.append(Text(_MARGIN - 6, place[1] + height / 2, start, "end"))
        if y == 0 and x % math.ceil(80 / width) == 0:
            drawing.texts.append(Text(place[0], 10, f"{region[-1].start:,}", "start"))
    return drawing


def _stores_after(planned: Pass, tile: int, share: range) -> bool:
    """A pass that stores nothing but its accumulators does so at the end of a row."""
    accumulation = planned.accumulation
    if accumulation is None or planned.program.stores.keys() - accumulation.totals:
        return True
    return tile == share[-1] or (tile + 1) % planned.grid.counts[accumulation.axis] == 0


def _lanes(listing: Listing) -> Drawing | None:
    """What the busiest core's three units do in each beat."""
    planned = listing.planned
    if not planned.tiles_by_core or not planned.allocation.instructions:
        return None
    share = max(planned.tiles_by_core, key=len)
    tiles = share[:_MOST_TILES_IN_LANES]
    beats_per_tile = 1 if planned.level else 3
    beats = beats_per_tile * (len(tiles) - 1) + 3
    drawing = Drawing(
        3 * _LANE_HEIGHT + 8,
        f"The busiest core, number {planned.tiles_by_core.index(share)}. Tiles shown: "
        f"{len(tiles)} of {len(share):,}. "
        + ("A and B are the two copies of each buffer. " if planned.level else "")
        + "It shows the order only: how long each part takes is not modelled.",
    )
    lanes = (("load", "input"), ("compute", "temporary"), ("store", "output"))
    for lane, (name, style) in enumerate(lanes):
        y = 4 + lane * _LANE_HEIGHT
        drawing.texts.append(Text(_MARGIN - 6, y + _LANE_HEIGHT / 2, name, "end"))
        drawing.boxes.append(Box(_MARGIN, y, _PLOT, _LANE_HEIGHT, "idle"))
        for turn, tile in enumerate(tiles):
            if name == "store" and not _stores_after(planned, tile, share):
                continue
            x = _MARGIN + (turn * beats_per_tile + lane) * _PLOT / beats
            label = f"tile {tile}, {'AB'[turn % 2]}" if planned.level else str(tile)
            shade = style + " other" * (turn % 2)
            drawing.boxes.append(Box(x, y, _PLOT / beats, _LANE_HEIGHT, shade, label, label))
    return drawing
