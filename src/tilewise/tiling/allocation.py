"""Buffer planning by liveness: values that are never live together share a slot.

A slot's size is a `Form`, not a number, so one allocation serves every tile shape.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tilewise.ir.dtypes import Shape
from tilewise.ir.node import Node
from tilewise.targets.tile_rules import Workspace, round_up
from tilewise.tiling.ordering import Step, candidate_orders, steps_for
from tilewise.tiling.program import Form, TileProgram

MEMORY_LEVELS = (2, 1, 0)

Pool = Literal["input", "output", "temporary", "shared"]


@dataclass(eq=False)
class Slot:
    pool: Pool
    form: Form

    @property
    def copies(self) -> int:
        """One copy is loaded or stored while the core computes in the other."""
        return 2 if self.pool in ("input", "output") else 1


@dataclass(frozen=True)
class Allocation:
    program: TileProgram
    level: int
    steps: Sequence[Step]
    slots: Sequence[Slot]
    slot_of: Mapping[Node, Slot]
    # The number of the last step that reads each value.
    last_read: Mapping[Node, int]

    @cached_property
    def _copies_by_form(self) -> Counter[Form]:
        return Counter(slot.form for slot in self.slots for _ in range(slot.copies))

    @cached_property
    def _workspaces(self) -> set[tuple[Workspace, Form]]:
        work, forms = self.program.work, self.program.forms
        return {(rule.workspace, forms[node]) for node, rule in work.items() if rule.workspace}

    @cached_property
    def reserved_bytes(self) -> int:
        return max((rule.reserved_bytes for rule in self.program.work.values()), default=0)

    def buffer_bytes(self, tile: Shape) -> int:
        alignment = self.program.rules.alignment
        return sum(form.size(tile, alignment) * n for form, n in self._copies_by_form.items())

    def workspace_bytes(self, tile: Shape) -> int:
        """Ops run one at a time, so they share one workspace."""
        return max((rule.bytes_for(form.shape(tile)) for rule, form in self._workspaces), default=0)

    def peak_bytes(self, tile: Shape) -> int:
        workspace = round_up(self.workspace_bytes(tile), self.program.rules.alignment)
        return self.buffer_bytes(tile) + workspace + self.reserved_bytes


class Allocator:
    """Gives the best allocation of a program at each level, judged at a typical tile."""

    def __init__(self, program: TileProgram, typical_tile: Shape) -> None:
        self._program = program
        self._tile = typical_tile
        self._orders = candidate_orders(program)
        self._best: dict[int, Allocation] = {}

    def at(self, level: int) -> Allocation:
        if level not in self._best:
            program = self._program
            mixings = (True, False) if len(set(program.forms.values())) > 1 else (True,)
            schedules = [steps_for(program, order, pipelined=level > 0) for order in self._orders]
            tried = [
                _allocate(program, steps, level, mixed) for steps in schedules for mixed in mixings
            ]
            self._best[level] = min(tried, key=lambda it: it.buffer_bytes(self._tile))
        return self._best[level]


def _allocate(program: TileProgram, steps: Sequence[Step], level: int, mixed: bool) -> Allocation:
    """With `mixed`, a slot may hold values of several sizes: fewest slots, not always bytes."""
    last_read = {node: number for number, step in enumerate(steps) for node in step.reads}
    reusable = ("temporary", "shared", "input") if level == 1 else ("temporary", "shared")
    outputs = set(program.stores.values())
    free = _FreeSlots(mixed)
    slots: list[Slot] = []
    slot_of: dict[Node, Slot] = {}

    for number, (kind, node, reads, _) in enumerate(steps):
        dying = [it for it in reads if last_read[it] == number and slot_of[it].pool in reusable]
        if kind != "store":
            form = program.forms[node]
            is_doubled = level > 0 and (kind == "load" or node in outputs)
            slot = None
            if not is_doubled:
                in_place = [it for it in dying if program.forms[it] == form]
                if in_place and program.work[node].works_in_place:
                    dying.remove(in_place[0])
                    slot = slot_of[in_place[0]]
                else:
                    slot = free.take(form)
            if slot is None:
                slot = Slot(_pool(level, is_doubled, kind), form)
                slots.append(slot)
            slot_of[node] = slot
        for it in dying:
            free.give(slot_of[it])
    return Allocation(program, level, steps, slots, slot_of, last_read)


def _pool(level: int, is_doubled: bool, kind: str) -> Pool:
    if is_doubled:
        return "input" if kind == "load" else "output"
    return "temporary" if level else "shared"


class _FreeSlots:
    def __init__(self, mixed: bool) -> None:
        self._mixed = mixed
        self._by_form: dict[Form, list[Slot]] = {}

    def give(self, slot: Slot) -> None:
        self._by_form.setdefault(slot.form, []).append(slot)

    def take(self, form: Form) -> Slot | None:
        """A slot of this form, else the smallest that holds it, else the largest, grown."""
        if self._by_form.get(form):
            return self._by_form[form].pop()
        if not self._mixed:
            return None
        stocked = sorted(
            (it for it, slots in self._by_form.items() if slots),
            key=lambda it: (it.axes.bit_count(), it.itemsize),
        )
        for held in stocked:
            if held.joined(form) == held:
                return self._by_form[held].pop()
        for held in reversed(stocked):
            # To grow an input's slot would cost twice.
            for slot in (slot for slot in self._by_form[held] if slot.copies == 1):
                self._by_form[held].remove(slot)
                slot.form = held.joined(form)
                return slot
        return None
