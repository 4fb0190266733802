"""An order of steps with a slot for every value: its size at any tile, and the best of them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewise.ir.dtypes import Shape
from tilewise.ir.node import Node
from tilewise.targets.tile_rules import Workspace, round_up
from tilewise.tiling.ordering import Step, candidate_orders, steps_for
from tilewise.tiling.program import Form, TileProgram
from tilewise.tiling.slots import Loan, Slot, assign_slots

MEMORY_LEVELS = (2, 1, 0)


@dataclass(frozen=True)
class Allocation:
    program: TileProgram
    level: int
    steps: Sequence[Step]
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
            return [(number, 0) for number in range(len(self.steps))]
        lead = {"load": 1, "compute": 0, "store": -1}

        def moment(number: int) -> float:
            kind, node, _, _ = self.steps[number]
            is_late = kind == "load" and node in self.late_loads
            return self.late_loads[node] + 0.5 if is_late else number

        return [(n, lead[self.steps[n].kind]) for n in sorted(range(len(self.steps)), key=moment)]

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
            self._best[level] = min(self._tries(level), key=lambda it: it.buffer_bytes(self._tile))
        return self._best[level]

    def _tries(self, level: int) -> Iterator[Allocation]:
        """The plainest first, since it wins a tie."""
        program = self._program
        mixings = (False, True) if len(set(program.forms.values())) > 1 else (False,)
        lendings = (False, True) if level == 1 else (False,)
        for order in self._orders:
            steps = steps_for(program, order, pipelined=level > 0)
            last_read = {node: number for number, step in enumerate(steps) for node in step.reads}
            for lends, mixes in itertools.product(lendings, mixings):
                slots, slot_of = assign_slots(program, steps, last_read, level, mixes, lends)
                yield Allocation(program, level, steps, slots, slot_of, last_read)
