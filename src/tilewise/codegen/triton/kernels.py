"""The loops of a program as Triton kernels.

A kernel takes a tile of *rows* at a time, and runs each of its loops along their *columns*. What
one loop leaves for the next is one value for each row, which stays in registers.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tilewise.codegen.triton.primitives import TABLES, Body, Helpers, in_order, type_of
from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import FLOAT64, FLOATS, Shape
from tilewise.ir.index_map import Affine
from tilewise.ir.loops import Access, Compute, Program, Space
from tilewise.ir.node import INPUT, Node
from tilewise.ir.symbols import hint
from tilewise.schedule.axes import merged

# What a value varies with.
_ROW, _COLUMN = 1, 2
_MASKS = {_ROW: "in_rows", _COLUMN: "in_columns", _ROW | _COLUMN: "in_rows & in_columns"}
_FINISHES = {
    Combine.ADD: "tl.sum({}, 1, keep_dims=True)",
    Combine.MULTIPLY: "tl.reduce({}, 1, _product, keep_dims=True)",
    Combine.MAX: "tl.max({}, 1, keep_dims=True)",
    Combine.MIN: "tl.min({}, 1, keep_dims=True)",
}
_STEPS = {
    Combine.ADD: "{0} = tl.where(in_columns, {0} + {1}, {0})",
    Combine.MULTIPLY: "{0} = tl.where(in_columns, {0} * {1}, {0})",
    Combine.MAX: "{0} = tl.where(in_columns & ({1} > {0}), {1}, {0})",
    Combine.MIN: "{0} = tl.where(in_columns & ({1} < {0}), {1}, {0})",
}


class Member(NamedTuple):
    loop: Compute
    # Its own axis for each of the kernel's axes of rows, and the one that is left.
    rows: Sequence[int]
    columns: int | None


class Kernel(NamedTuple):
    rows: Shape
    members: list[Member]

    @property
    def columns(self) -> list[int]:
        return [loop.extents[axis] for loop, _, axis in self.members if axis is not None]

    @property
    def has_strided_columns(self) -> bool:
        """Whether it is the rows that lie side by side in memory."""
        loop, _, columns = self.members[0]
        return columns is not None and columns != len(loop.extents) - 1


def kernels_of(program: Program) -> list[Kernel]:
    """A loop joins the kernel before it if it needs that one's reductions, row by row."""
    kernels: list[Kernel] = []
    for loop in program.body:
        assert isinstance(loop, Compute)
        if kernels and (member := _joined(program, kernels[-1], loop)):
            kernels[-1].members.append(member)
            continue
        loop = merged(program, loop) if loop.reduced_axis is None else loop
        rows = [axis for axis in range(len(loop.extents)) if axis != loop.reduced_axis]
        extents = tuple(loop.extents[axis] for axis in rows)
        kernels.append(Kernel(extents, [Member(loop, rows, loop.reduced_axis)]))
    return kernels


def _joined(program: Program, kernel: Kernel, loop: Compute) -> Member | None:
    # The loop's axis for each axis of rows.
    found: dict[int, int] = {}
    stores = [(member, sink) for member in kernel.members for sink in member.loop.sinks]
    shared = [
        (*store, load) for store in stores for load in loop.loads if load.buffer == store[1].buffer
    ]
    for member, sink, load in shared:
        if load.is_address or not _fills_by_rows(program, member, sink):
            return None
        for theirs, ours in zip(sink.index, load.index, strict=True):
            if not theirs.steps:
                continue
            axis = ours.steps[0][0] if ours.steps else -1
            row = member.rows.index(theirs.steps[0][0])
            if ours != Affine(0, ((axis, 1),)) or found.setdefault(row, axis) != axis:
                return None
    rows = [found.get(row, -1) for row in range(len(kernel.rows))]
    others = [axis for axis in range(len(loop.extents)) if axis not in rows]
    if not shared or len(others) + len(rows) != len(loop.extents) or len(others) > bool(rows):
        return None
    columns = others[0] if others else None
    is_alike = tuple(loop.extents[axis] for axis in rows) == kernel.rows
    return (
        Member(loop, rows, columns) if is_alike and loop.reduced_axis in (None, columns) else None
    )


def _fills_by_rows(program: Program, member: Member, sink: Access) -> bool:
    """Whether the sink is a whole buffer, with one element for each row."""
    if not sink.combine and member.columns is not None:
        return False
    sizes = zip(sink.index, program.buffers[sink.buffer].shape, strict=True)
    return all(
        index == Affine(0, ((index.steps[0][0], 1),))
        and member.loop.extents[index.steps[0][0]] == size
        if index.steps
        else hint(size) == 1
        for index, size in sizes
    ) and sum(bool(index.steps) for index in sink.index) == len(member.rows)


class KernelWriter:
    """`size` names a size, as a parameter of the kernel. `kept` are the buffers in memory."""

    def __init__(
        self,
        program: Program,
        kernel: Kernel,
        helpers: Helpers,
        kept: Mapping[int, str],
        size: Callable[[int], str],
        index_type: str,
    ) -> None:
        self._program, self._kernel, self._helpers, self._kept = program, kernel, helpers, kept
        self._size, self._index_type = size, index_type
        self._in_registers: dict[int, str] = {}
        self._count = 0
        # The arrays that it takes.
        self.pointers: dict[str, None] = {}

    def lines(self) -> Iterator[str]:
        rows, count = self._kernel.rows, self._size(math.prod(self._kernel.rows))
        first, step = (
            f"tl.{name}(0).to({self._index_type}) * ROWS" for name in ("program_id", "num_programs")
        )
        yield f"for first in range({first}, {count}, {step}):"
        lines = ["rows = first + tl.arange(0, ROWS)[:, None]", f"in_rows = rows < {count}"]
        for axis in range(len(rows)) if len(rows) > 1 else ():
            inner = f" // {self._size(math.prod(rows[axis + 1 :]))}" * (axis < len(rows) - 1)
            lines.append(f"i{axis} = rows{inner}{f' % {self._size(rows[axis])}' * (axis > 0)}")
        for member in self._kernel.members:
            lines += ["", *self._member(member)]
        yield from (f"    {line}".rstrip() for line in lines)

    def _place(self, member: Member, access: Access) -> tuple[str, int]:
        """Its address, or an iota's value, and what that varies with."""
        program, buffer = self._program, self._program.buffers[access.buffer]
        unit = 1 if buffer.space is Space.IOTA else buffer.dtype.itemsize
        strides = program.strides_of(access, len(member.loop.extents))
        axes = {
            axis: ("rows" if len(member.rows) == 1 else f"i{n}", _ROW)
            for n, axis in enumerate(member.rows)
        }
        axes |= {} if member.columns is None else {member.columns: ("columns", _COLUMN)}
        terms, varies = [], 0
        for axis, (index, kind) in axes.items():
            if (stride := self._size(strides[axis] // unit)) != "0":
                terms.append(index if stride == "1" else f"{index} * {stride}")
                varies |= kind
        start = self._size(program.address_of(access) // unit)
        terms = terms or [f"tl.zeros((1, 1), {self._index_type})"]
        terms += [start] * (start != "0")
        if buffer.space is not Space.IOTA:
            self.pointers[self._kept[access.buffer]] = None
            terms.insert(0, self._kept[access.buffer])
        return " + ".join(terms), varies

    def _member(self, member: Member) -> list[str]:
        loop, program = member.loop, self._program
        varies: dict[Node, int] = {}

        def fetch(node: Node) -> str:
            address, offset = map(body.typed, node.args)
            return _load(f"{address} + {offset} // {node.dtype.itemsize}", varies[node])

        body = Body(self._helpers, "kernel", {}, fetch, self._count)
        nodes, loads = in_order(loop.graph.outputs), {}
        for node in nodes:
            varies[node] = 0
            if node.op != INPUT:
                for arg in node.args:
                    varies[node] |= varies.get(arg, 0)
            elif (load := loop.loads[node.attribute]).buffer in self._in_registers:
                body.names[node], varies[node] = self._in_registers[load.buffer], _ROW
            else:
                place, varies[node] = self._place(member, load)
                is_iota = program.buffers[load.buffer].space is Space.IOTA
                loads[node] = (
                    f"({place}).to(tl.int64)"
                    if is_iota
                    else place
                    if load.is_address
                    else _load(place, varies[node])
                )

        def add(inside: bool) -> None:
            own = [node for node in nodes if bool(varies[node] & _COLUMN) == inside]
            body.names |= {node: body.assign(loads[node]) for node in own if node in loads}
            body.add(own)

        add(False)
        outputs = list(zip(loop.graph.outputs, loop.sinks, strict=True))
        if member.columns is None:
            for node, sink in outputs:
                self._keep(body, member, sink, body.typed(node))
        else:
            self._along_columns(body, member, outputs, lambda: add(True))
        self._count = body.count
        self.pointers |= {TABLES: None} if body.reads_tables else {}
        return body.lines

    def _along_columns(
        self,
        body: Body,
        member: Member,
        outputs: Sequence[tuple[Node, Access]],
        add_nodes: Callable[[], None],
    ) -> None:
        loop, states = member.loop, {}
        is_widened = all(node.dtype != FLOAT64 for node in loop.graph.inputs)
        for place, (node, sink) in enumerate(outputs):
            if sink.combine:
                identity = body.typed(sink.combine.identity(node.dtype))
                first = f"tl.broadcast_to({identity}, (ROWS, COLUMNS))"
                # A lane adds a long row in order, so its rounding errors are summed beside it.
                is_rough = node.dtype in FLOATS and not (node.dtype == FLOAT64 and is_widened)
                count = 1 + (is_rough and sink.combine is Combine.ADD)
                states[place] = [body.assign(first) for _ in range(count)]
        assert member.columns is not None
        length, before = self._size(loop.extents[member.columns]), len(body.lines) + 1
        body.lines += [
            f"for start in range(0, {length}, COLUMNS):",
            f"columns = start + tl.arange(0, COLUMNS).to({self._index_type})[None, :]",
            f"in_columns = columns < {length}",
        ]
        add_nodes()
        for place, (node, sink) in enumerate(outputs):
            value = body.typed(node)
            if not sink.combine:
                self._store(body, member, sink, value)
            elif len(states[place]) == 1:
                body.lines.append(_STEPS[sink.combine].format(*states[place], value))
            else:
                pair = ", ".join(states[place])
                body.lines.append(f"{pair} = _add({pair}, tl.where(in_columns, {value}, 0.0))")
        body.lines[before:] = [f"    {line}" for line in body.lines[before:]]
        for place, state in states.items():
            node, sink = outputs[place]
            assert sink.combine
            total = _FINISHES[sink.combine].format(" + ".join(state))
            self._keep(body, member, sink, body.assign(f"{total}.to({type_of(node.dtype)})"))

    def _keep(self, body: Body, member: Member, sink: Access, value: str) -> None:
        """For a value that each row has one of."""
        self._in_registers[sink.buffer] = value
        if sink.buffer in self._kept:
            self._store(body, member, sink, value)

    def _store(self, body: Body, member: Member, sink: Access, value: str) -> None:
        place, varies = self._place(member, sink)
        mask = f", {_MASKS[varies]}" if varies else ""
        body.lines.append(f"tl.store({place}, {value}{mask})")


def _load(place: str, varies: int) -> str:
    """Lanes past the end get 1, which takes no op down its rare path."""
    return f"tl.load({place}, {_MASKS[varies]}, 1)" if varies else f"tl.load({place})"
