"""Buffer planning by liveness: values that are never live together share a slot.

A slot's size is a `Footprint`, not a number, so one assignment serves every tile shape.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tilewise.ir.axes import REDUCE
from tilewise.ir.dtypes import Shape
from tilewise.ir.node import Node
from tilewise.schedule.on_chip.ordering import Instruction, instructions_for
from tilewise.schedule.on_chip.program import ACCUMULATE, Footprint, TileProgram
from tilewise.targets.tile_rules import Workspace, round_up

MEMORY_LEVELS = (2, 1, 0)


@dataclass(eq=False)
class Slot:
    pool: Literal["input", "output", "accumulator", "temporary", "shared"]
    footprint: Footprint

    @property
    def copies(self) -> int:
        """One copy is loaded or stored while the core computes in the other."""
        return 2 if self.pool in ("input", "output") else 1


@dataclass(eq=False)
class Loan:
    """An idle copy of a slot, lent to temporaries until a step.

    An output's is idle until it is written. An input's spare copy is idle until the input is first
    read, since a load of the next tile that starts then still has a whole tile's time.
    """

    lender: Slot
    until: int
    # Whether the op that then writes the output may do so over its own operand.
    ends_in_place: bool = False

    def can_hold(self, footprint: Footprint, last_read: int) -> bool:
        if last_read == self.until and self.lender.pool == "output":
            return self.ends_in_place and footprint == self.lender.footprint
        return last_read <= self.until and self.lender.footprint.holds(footprint)


@dataclass(frozen=True)
class Allocation:
    """An order of instructions with a slot for every value, and its size at any tile."""

    program: TileProgram
    level: int
    instructions: Sequence[Instruction]
    slots: Sequence[Slot]
    slot_of: Mapping[Node, Slot | Loan]
    # The number of the last step that reads each value.
    last_read: Mapping[Node, int]

    @cached_property
    def late_loads(self) -> dict[Node, int]:
        """The inputs whose spare copy holds temporaries, and the step that frees it to load."""
        lent_until: dict[Slot, int] = {}
        for node, loan in self.slot_of.items():
            if isinstance(loan, Loan) and loan.lender.pool == "input":
                lent_until[loan.lender] = max(lent_until.get(loan.lender, 0), self.last_read[node])
        slots = ((node, self.slot_of[node]) for node in self.program.loads)
        return {node: lent_until[slot] for node, slot in slots if slot in lent_until}

    @cached_property
    def beat(self) -> list[tuple[int, int]]:
        """What a core repeats: each step, and its tile (1 the next, 0 this one, -1 the last).

        It is the hardest order that the pipeline allows: loads early, and stores late.
        """
        if self.level == 0:
            return [(number, 0) for number in range(len(self.instructions))]
        lead = {"load": 1, "compute": 0, "store": -1}

        def moment(number: int) -> float:
            kind, node, _, _ = self.instructions[number]
            is_late = kind == "load" and node in self.late_loads
            return self.late_loads[node] + 0.5 if is_late else number

        return [
            (n, lead[self.instructions[n].kind])
            for n in sorted(range(len(self.instructions)), key=moment)
        ]

    @cached_property
    def _copies_by_footprint(self) -> Counter[Footprint]:
        return Counter(slot.footprint for slot in self.slots for _ in range(slot.copies))

    @cached_property
    def _workspaces(self) -> set[tuple[Workspace, Footprint]]:
        work, worked_on = self.program.work, self.program.worked_on
        return {(rule.workspace, worked_on(node)) for node, rule in work.items() if rule.workspace}

    @cached_property
    def reduced_footprints(self) -> set[Footprint]:
        return {self.program.worked_on(node) for node in self.program.work if node.op == REDUCE}

    @cached_property
    def reserved_bytes(self) -> int:
        return max((rule.reserved_bytes for rule in self.program.work.values()), default=0)

    def buffer_bytes(self, tile: Shape) -> int:
        alignment = self.program.rules.alignment
        return sum(
            footprint.size(tile, alignment) * n
            for footprint, n in self._copies_by_footprint.items()
        )

    def workspace_bytes(self, tile: Shape) -> int:
        """Ops run one at a time, so they share one workspace."""
        return max(
            (rule.bytes_for(footprint.shape(tile)) for rule, footprint in self._workspaces),
            default=0,
        )

    def peak_bytes(self, tile: Shape) -> int:
        workspace = round_up(self.workspace_bytes(tile), self.program.rules.alignment)
        return self.buffer_bytes(tile) + workspace + self.reserved_bytes


def best_allocation(
    program: TileProgram, orders: Sequence[Sequence[Node]], level: int, typical_tile: Shape
) -> Allocation:
    """The plainest is tried first, since it wins a tie."""
    mixings = (False, True) if len(set(program.footprints.values())) > 1 else (False,)
    lendings = (False, True) if level == 1 else (False,)
    tries = []
    for order in orders:
        steps = instructions_for(program, order, pipelined=level > 0)
        for lends, mixes in itertools.product(lendings, mixings):
            tries.append(_allocate(program, steps, level, mixes, lends))
    return min(tries, key=lambda allocation: allocation.buffer_bytes(typical_tile))


def _allocate(
    program: TileProgram, steps: Sequence[Instruction], level: int, mixes: bool, lends: bool
) -> Allocation:
    """With `mixes`, a slot may hold values of several sizes: fewest slots, not always bytes."""
    last_read = {node: number for number, step in enumerate(steps) for node in step.reads}
    doubled = _doubled_slots(program) if level else {}
    free = _FreeSlots(mixes, _loans(program, steps, doubled) if lends else [])
    # An accumulator lives on from tile to tile, so it shares its slot with nothing.
    accumulators = {
        node: Slot("accumulator", program.footprints[node])
        for node in program.work
        if node.op == ACCUMULATE
    }
    slot_of: dict[Node, Slot | Loan] = {**doubled, **accumulators}
    slots = [*doubled.values(), *accumulators.values()]
    kept_apart = {*(program.stores.values() if level == 1 else doubled), *accumulators}

    for number, (kind, node, reads, _) in enumerate(steps):
        dying = [read for read in reads if last_read[read] == number and read not in kept_apart]
        if kind != "store" and node not in slot_of:
            footprint, last = program.footprints[node], last_read[node]
            in_place = [
                read
                for read in dying
                if program.footprints[read] == footprint and _lasts(slot_of[read], footprint, last)
            ]
            if in_place and program.work[node].works_in_place:
                dying.remove(in_place[0])
                slot_of[node] = slot_of[in_place[0]]
            elif taken := free.take(footprint, last):
                slot_of[node] = taken
            else:
                slots.append(Slot("temporary" if level else "shared", footprint))
                slot_of[node] = slots[-1]
        for read in dying:
            free.give(slot_of[read])
    return Allocation(program, level, steps, slots, slot_of, last_read)


def _lasts(slot: Slot | Loan, footprint: Footprint, last_read: int) -> bool:
    return isinstance(slot, Slot) or slot.can_hold(footprint, last_read)


def _doubled_slots(program: TileProgram) -> dict[Node, Slot]:
    inputs = {node: Slot("input", program.footprints[node]) for node in program.loads}
    return inputs | {
        node: Slot("output", program.footprints[node]) for node in program.stores.values()
    }


def _loans(
    program: TileProgram, steps: Sequence[Instruction], doubled: Mapping[Node, Slot]
) -> list[Loan]:
    loans: dict[Node, Loan] = {}
    for number, (kind, node, reads, _) in enumerate(steps):
        if kind == "compute" and node in doubled:
            loans[node] = Loan(doubled[node], number, program.work[node].works_in_place)
        for read in reads:
            if read in doubled and read not in loans:
                loans[read] = Loan(doubled[read], number)
    return list(loans.values())


class _FreeSlots:
    def __init__(self, mixes: bool, loans: list[Loan]) -> None:
        self._mixes = mixes
        self._loans = loans
        self._by_footprint: dict[Footprint, list[Slot]] = {}

    def give(self, slot: Slot | Loan) -> None:
        if isinstance(slot, Loan):
            self._loans.append(slot)
        else:
            self._by_footprint.setdefault(slot.footprint, []).append(slot)

    def take(self, footprint: Footprint, last_read: int) -> Slot | Loan | None:
        """The loan that ends soonest, else a slot of this footprint, else one of another."""
        usable = [loan for loan in self._loans if loan.can_hold(footprint, last_read)]
        if usable:
            loan = min(usable, key=lambda loan: (loan.lender.footprint.itemsize, loan.until))
            self._loans.remove(loan)
            return loan
        if self._by_footprint.get(footprint):
            return self._by_footprint[footprint].pop()
        return self._of_another_footprint(footprint) if self._mixes else None

    def _of_another_footprint(self, footprint: Footprint) -> Slot | None:
        """The smallest slot that holds it, else the largest, grown."""
        stocked = sorted(
            (held for held, slots in self._by_footprint.items() if slots),
            key=lambda held: (held.axes.bit_count(), held.itemsize),
        )
        for held in stocked:
            if held.holds(footprint):
                return self._by_footprint[held].pop()
        for held in reversed(stocked):
            # To grow an input's slot would cost twice.
            for slot in (slot for slot in self._by_footprint[held] if slot.copies == 1):
                self._by_footprint[held].remove(slot)
                slot.footprint = held.joined(footprint)
                return slot
        return None
