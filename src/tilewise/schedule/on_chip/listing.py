"""A pass in words: its tile program, its memory table and its notes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewise.ir.axes import REDUCE
from tilewise.ir.node import CONSTANT, INPUT, Node, constant_value
from tilewise.ir.shapes import format_extents
from tilewise.ops.traced import CAST
from tilewise.schedule.on_chip.ordering import Instruction
from tilewise.schedule.on_chip.placement import Pass, Region
from tilewise.schedule.on_chip.program import COUNT, op_name
from tilewise.schedule.on_chip.windows import Window

LEVELS = {
    2: "inputs, outputs and temporaries apart; loads and stores overlap the computing",
    1: "temporaries use idle input and output buffers; loads and stores overlap the computing",
    0: "all buffers shared, none doubled; loads and stores do not overlap the computing",
}
_MOST_NAMES = 6
# Less padding would print as 0.0%.
_WORTH_NOTING = 0.9995


class Line(NamedTuple):
    lane: str
    text: str
    dtype: str
    shape: str
    offsets: str
    remark: str


class MemoryRow(NamedTuple):
    offset: int
    bytes: int
    use: str
    holds: str


def plain(name: str) -> str:
    """A user's name, with nothing in it that could control a terminal."""
    return name if name.isprintable() else ascii(name)


def _affine(window: Window) -> str:
    """The number of the element, from the indices i0, i1 and so on of the pass."""
    terms = [
        f"{step}*i{axis}".removeprefix("1*") for axis, step in enumerate(window.strides) if step
    ]
    return " + ".join([str(window.offset)] * bool(window.offset or not terms) + terms)


def _columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = (
            cell.rjust(width) if place in right else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        )
        lines.append(f"  {'  '.join(cells)}".rstrip())
    return lines


class Listing:
    def __init__(self, planned: Pass, memory_bytes: int) -> None:
        self.planned = planned
        self.memory_bytes = memory_bytes
        computed = [step.node for step in planned.allocation.instructions if step.kind == "compute"]
        self._scalars = [node for node in planned.program.scalar_nodes() if node.args]
        self._names = {node: f"%{number}" for number, node in enumerate(computed, 1)}
        self._names |= {node: f"%s{number}" for number, node in enumerate(self._scalars, 1)}

    def name(self, node: Node) -> str:
        if node.op == INPUT:
            source = node.attribute
            return self._window(source) if isinstance(source, Window) else self._tensor(source)
        return str(constant_value(node)) if node.op == CONSTANT else self._names[node]

    def _tensor(self, number: int) -> str:
        return plain(self.planned.tensors[number].name)

    def _window(self, window: Window) -> str:
        name, shape = self._tensor(window.tensor), self.planned.tensors[window.tensor].shape
        extents, accumulation = self.planned.space.shape, self.planned.accumulation
        is_total = accumulation is not None and window in accumulation.totals
        if is_total or 0 in shape or window.is_whole(extents, shape):
            return name
        box = window.box(extents, shape)
        if box is None:
            return f"{name}[{_affine(window)}]"
        slices = (
            ":" if span.length == size else f"{span.start}:{span.last + 1}"
            for span, size in zip(box, shape, strict=True)
        )
        return f"{name}[{', '.join(slices)}]"

    def _call(self, node: Node) -> str:
        operands = [self.name(arg) for arg in node.args]
        if node.op == CAST:
            operands += [node.dtype.name, *([node.attribute] if node.attribute != "rint" else [])]
        elif node.op == REDUCE:
            operands.append(f"axis={node.attribute.axis}")
        elif node.op == COUNT:
            operands.append(_affine(node.attribute))
        return f"{self.name(node)} = {op_name(node)}({', '.join(operands)})"

    def lines(self) -> list[Line]:
        """What happens once, then one line for each step."""
        once = [
            Line("host", self._call(node), node.dtype.name, "", "", "") for node in self._scalars
        ]
        for output, source in self.planned.aliases.items():
            names = self._tensor(output), self._tensor(source)
            once.append(Line("alias", "{} = hub({})".format(*names), "", "", "", "no work"))
        return [*once, *map(self._line, self.planned.allocation.instructions)]

    def _line(self, step: Instruction) -> Line:
        node, buffer = step.node, self.planned.buffers[step.node]
        if step.kind == "load":
            text = f"copy in {self.name(node)}"
        elif step.output is not None:
            text = f"copy out {self.name(node)} to {self._window(step.output)}"
        else:
            text = self._call(node)
        offsets = "at " + " | ".join(map(str, buffer.offsets))
        remark = self._remark(node) if step.kind == "compute" else ""
        allocation, accumulation = self.planned.allocation, self.planned.accumulation
        if accumulation and step.output in accumulation.totals:
            remark = f"after a core's last tile along axis {accumulation.axis}"
        if node in allocation.late_loads:
            after = allocation.instructions[allocation.late_loads[node]].node
            remark = f"the next tile's starts after {self.name(after)}"
        return Line(
            step.kind, text, buffer.dtype.name, format_extents(buffer.shape), offsets, remark
        )

    def _remark(self, node: Node) -> str:
        program = self.planned.program
        remarks = []
        if program.work[node].precision_flag:
            remarks.append("HIGH_PRECISION" if program.is_high_precision(node) else "INTRINSIC")
        if area := self.planned.workspaces.get(node):
            use = "table" if program.work[node].is_table else area.use
            remarks.append(f"{use}: {area.size:,} bytes")
        return ", ".join(remarks)

    def memory(self) -> list[MemoryRow]:
        """Every byte of the chip's buffer, in order."""
        rows = [
            MemoryRow(region.offset, region.size, region.use, self._holds(region))
            for region in self.planned.regions
        ]
        peak = self.planned.peak_bytes
        if peak < self.memory_bytes:
            rows.append(MemoryRow(peak, self.memory_bytes - peak, "free", ""))
        return rows

    def _holds(self, region: Region) -> str:
        is_scratch = region.use in ("workspace", "set aside")
        names = list(
            dict.fromkeys(
                op_name(node) if is_scratch else self.name(node) for node in region.values
            )
        )
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        return ", ".join(names[:_MOST_NAMES]) + more

    def facts(self) -> dict[str, str]:
        planned, grid = self.planned, self.planned.grid
        tensor = format_extents(planned.space.original)
        if grid.shape != planned.space.original:
            tensor += f", reshaped to {format_extents(grid.shape)}"
        kinds = ", ".join(f"{n:,} of {format_extents(shape)}" for shape, n in grid.census().items())
        shares = sorted({len(tiles) for tiles in planned.tiles_by_core})
        each = " or ".join(f"{share:,}" for share in shares) or "no"
        return {
            "Tensor": tensor,
            "Tile shape": format_extents(grid.tile),
            "Tiles": f"{grid.tile_count:,} ({kinds or 'the tensor is empty'})",
            **self._reductions(),
            "Cores": f"{len(planned.tiles_by_core)} of {planned.program.rules.cores}, "
            f"{each} {'tile' if shares == [1] else 'tiles'} each",
            "Memory level": f"{planned.level} ({LEVELS[planned.level]})",
            "Peak memory": f"{planned.peak_bytes:,} of {self.memory_bytes:,} bytes a core "
            f"({planned.peak_bytes / self.memory_bytes:.1%})",
        }

    def _reductions(self) -> dict[str, str]:
        planned, accumulation = self.planned, self.planned.accumulation
        axes = {node.attribute.axis for node in planned.program.work if node.op == REDUCE}
        ways = dict.fromkeys(sorted(axes), "whole in each tile")
        if accumulation:
            count = planned.grid.counts[accumulation.axis]
            ways[accumulation.axis] = f"accumulated across {count:,} tiles"
            if accumulation.parts > 1:
                ways[accumulation.axis] += f", of which {accumulation.parts} cores each take a part"
        text = "; ".join(f"axis {axis}, {way}" for axis, way in ways.items())
        return {"Reductions": text} if ways else {}

    def notes(self) -> list[str]:
        planned, rules = self.planned, self.planned.program.rules
        tile = planned.grid.tile
        notes = []
        whole = [buffer for buffer in planned.buffers.values() if buffer.shape == tile]
        taken = sum(buffer.size for buffer in whole)
        used = sum(buffer.dtype.itemsize for buffer in whole) * math.prod(tile)
        if used < taken * _WORTH_NOTING:
            notes.append(
                f"Rows of {tile[-1]:,} are padded to a multiple of {rules.alignment} bytes, which "
                f"takes {1 - used / taken:.1%} of the buffers."
            )
            strict = {node.op for node, rule in planned.program.work.items() if rule.aligned_rows}
            if strict:
                notes[-1] += f" The chip requires that for {', '.join(sorted(strict))}."
            if 2 * used < taken and planned.grid.tile_count > 1:
                notes[-1] += " A tensor reshaped to longer rows would waste less."
        if self._reductions():
            notes.append("A reduction takes only the elements of its tile, and never the padding.")
        if any(planned.tensors[window.tensor].is_temporary for window in planned.program.stores):
            notes.append(
                "%g1, %g2 and so on lie in global memory, where one pass leaves them to another."
            )
        if len(tile) > rules.max_rank:
            notes.append(
                f"On the chip, a tile's leading axes are merged down to rank {rules.max_rank}."
            )
        if rules.codes is not None:
            notes.append(
                f"Floats are held as {rules.codes.name} codes. A run takes each tensor's range "
                "from its own inputs, and returns dequantized values."
            )
        return notes

    def __str__(self) -> str:
        memory = [
            (f"{row.offset:,}", f"{row.bytes:,}", row.use, row.holds) for row in self.memory()
        ]
        return "\n".join(
            [
                *_columns([(f"{label}:", text) for label, text in self.facts().items()]),
                "",
                "Tile program",
                *_columns(self.lines()),
                "",
                "Memory",
                *_columns([MemoryRow._fields, *memory], right=(0, 1)),
            ]
        )
