"""Buffer planning by liveness: values that are never live together share a slot.

A slot's size is a `Form`, not a number, so one assignment serves every tile shape.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tilewise.ir.node import Node
from tilewise.tiling.ordering import Step
from tilewise.tiling.program import Form, TileProgram


@dataclass(eq=False)
class Slot:
    pool: Literal["input", "output", "temporary", "shared"]
    form: Form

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

    def can_hold(self, form: Form, last_read: int) -> bool:
        if last_read == self.until and self.lender.pool == "output":
            return self.ends_in_place and form == self.lender.form
        return last_read <= self.until and self.lender.form.holds(form)


def assign_slots(
    program: TileProgram,
    steps: Sequence[Step],
    last_read: Mapping[Node, int],
    level: int,
    mixes: bool,
    lends: bool,
) -> tuple[list[Slot], dict[Node, Slot | Loan]]:
    """With `mixes`, a slot may hold values of several sizes: fewest slots, not always bytes."""
    doubled = _doubled_slots(program) if level else {}
    free = _FreeSlots(mixes, _loans(program, steps, doubled) if lends else [])
    slots = list(doubled.values())
    slot_of: dict[Node, Slot | Loan] = dict(doubled)
    kept_apart = set(program.stores.values()) if level == 1 else set(doubled)

    for number, (kind, node, reads, _) in enumerate(steps):
        dying = [it for it in reads if last_read[it] == number and it not in kept_apart]
        if kind != "store" and node not in doubled:
            form, last = program.forms[node], last_read[node]
            in_place = [
                it for it in dying if program.forms[it] == form and _lasts(slot_of[it], form, last)
            ]
            if in_place and program.work[node].works_in_place:
                dying.remove(in_place[0])
                slot_of[node] = slot_of[in_place[0]]
            elif taken := free.take(form, last):
                slot_of[node] = taken
            else:
                slots.append(Slot("temporary" if level else "shared", form))
                slot_of[node] = slots[-1]
        for it in dying:
            free.give(slot_of[it])
    return slots, slot_of


def _lasts(slot: Slot | Loan, form: Form, last_read: int) -> bool:
    return isinstance(slot, Slot) or slot.can_hold(form, last_read)


def _doubled_slots(program: TileProgram) -> dict[Node, Slot]:
    inputs = {node: Slot("input", program.forms[node]) for node in program.loads}
    return inputs | {node: Slot("output", program.forms[node]) for node in program.stores.values()}


def _loans(program: TileProgram, steps: Sequence[Step], doubled: Mapping[Node, Slot]) -> list[Loan]:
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
        self._by_form: dict[Form, list[Slot]] = {}

    def give(self, slot: Slot | Loan) -> None:
        if isinstance(slot, Loan):
            self._loans.append(slot)
        else:
            self._by_form.setdefault(slot.form, []).append(slot)

    def take(self, form: Form, last_read: int) -> Slot | Loan | None:
        """The loan that ends soonest, else a slot of this form, else one of another."""
        usable = [loan for loan in self._loans if loan.can_hold(form, last_read)]
        if usable:
            loan = min(usable, key=lambda it: (it.lender.form.itemsize, it.until))
            self._loans.remove(loan)
            return loan
        if self._by_form.get(form):
            return self._by_form[form].pop()
        return self._of_another_form(form) if self._mixes else None

    def _of_another_form(self, form: Form) -> Slot | None:
        """The smallest slot that holds it, else the largest, grown."""
        stocked = sorted(
            (it for it, slots in self._by_form.items() if slots),
            key=lambda it: (it.axes.bit_count(), it.itemsize),
        )
        for held in stocked:
            if held.holds(form):
                return self._by_form[held].pop()
        for held in reversed(stocked):
            # To grow an input's slot would cost twice.
            for slot in (slot for slot in self._by_form[held] if slot.copies == 1):
                self._by_form[held].remove(slot)
                slot.form = held.joined(form)
                return slot
        return None
