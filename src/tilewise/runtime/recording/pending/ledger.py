"""What one recorded run did and gained: for choosing the next call's way, and for explaining it."""

import copy
from collections import Counter
from collections.abc import Callable

from tilewise.frontends.python.blame import current_place
from tilewise.frontends.python.membrane.scopes import Globals
from tilewise.frontends.python.membrane.vocabulary import spelling_of
from tilewise.runtime.recording.inference.operations import Assignment, converted
from tilewise.runtime.recording.inference.tapes import Tape
from tilewise.runtime.recording.pending.segments import Segment

# In nanoseconds, as the costs of segments: of recording a call at all, and of each use of a proxy.
_RECORDING, _USE, _SEGMENT = 55_000, 4_000, 25_000
_SCRIPT = 1_000_000
# To record a step on sizes that have not been seen.
_NEW_SIZE_STEP = 30_000
# The uses that any call may make, and the bytes of work that pay for one more.
_FREE_USES, _BYTES_FOR_A_USE = 3000, 4096
# A loop's body pays for being recorded once it has run this often.
_ROUNDS_FOR_A_RECORDING = 8
# The steps that one run may compile in segments that differ only in their numbers.
_MOST_UNROLLED = 160
# From here on, speed comes before having the bits of the first call.
_SCALAR_BYTES, _LARGE_BYTES = 8, 2**14 * 4


class Ledger:
    def __init__(self, finds_lines: bool, keeps_notes: bool) -> None:
        self._finds_lines = finds_lines or keeps_notes
        self.notes: list[str] | None = [] if keeps_notes else None
        self.allowance = _FREE_USES
        self.deferred = self.largest = 0
        # The steps that no element-wise pass can take in.
        self.breaks = 0
        # Those on more than a single number.
        self.array_steps = 0
        # What the kernels gain, with and without the cost of recording them.
        self.gain = self.saved = 0.0
        # Those that have been fused.
        self.tapes: set[Tape] = set()
        self._variants: dict[tuple[object, ...], set[Tape]] = {}
        self.has_math = self.has_varying_sizes = self.has_used_numpy = self.has_returned = False
        # Whether its path has depended on the elements of an array.
        self.has_tests = False
        # Whether NumPy would have given the bits that the kernels gave.
        self.is_exact = True
        # The first thing that could not be fused.
        self.obstacle: str | None = None

    def scratch(self) -> "Ledger":
        """One that makes the same choices, for work that no later call repeats."""
        scratch = copy.copy(self)
        scratch.notes = None
        return scratch

    def at_line(self, words: str) -> str:
        place = self._finds_lines and current_place(Globals)
        return f"{words}, in {place}" if place else words

    def note_step(self, size: int, is_math: bool, has_axes: bool, is_scalar: bool) -> None:
        self.deferred += 1
        self.breaks += has_axes
        self.array_steps += not is_scalar
        self.allowance += size // _BYTES_FOR_A_USE
        self.largest = max(self.largest, size)
        self.has_math |= is_math

    def note_in_numpy(self, spelled: str, size: int) -> None:
        self.has_used_numpy = True
        self.breaks += 1
        self.array_steps += size > _SCALAR_BYTES
        self.allowance += size // _BYTES_FOR_A_USE
        self.obstacle = self.obstacle or self.at_line(f"{spelled} runs in NumPy")
        self._note(lambda: self.at_line(f"In NumPy: {spelled}"))

    def note_assumed(self) -> None:
        self.has_used_numpy = True
        self._note(lambda: self.at_line("Tested along with the next loops: bool"))

    def note_loop(self, words: str) -> None:
        self._note(lambda: self.at_line(words))

    def note_repeated(self, rounds: int, saved: float, uses: int) -> None:
        """`saved` and `uses` are those of the one round that was recorded."""
        self.gain += rounds * saved
        self.saved += rounds * saved
        self.allowance += rounds * uses // _ROUNDS_FOR_A_RECORDING
        self.breaks += 1

    def note_drawn(self, spelled: str) -> None:
        self.breaks += 1
        self._note(lambda: self.at_line(f"Drawn anew at each call: {spelled}"))

    def is_worth_fusing(self, segment: Segment, can_replay: bool) -> bool:
        """A function that is one graph is always fused, so that its bounds hold at any size."""
        variants = self._variants.setdefault(segment.functions, set())
        variants.add(segment.tape)
        # As in a loop that shifts by its counter, where no stretch is like another.
        is_unrolled = len(variants) > 1 and len(variants) * len(segment.functions) > _MOST_UNROLLED
        if segment.is_fleeting or is_unrolled:
            return segment.saving > 1000 * segment.first_call_cost
        if self.has_varying_sizes:
            return segment.gain > _NEW_SIZE_STEP * len(segment.tape.steps) + _RECORDING + _SEGMENT
        if not can_replay:
            return segment.gain > _RECORDING + _SEGMENT + _USE * len(segment.tape.steps)
        return (self.has_returned and not self.has_used_numpy) or segment.saving > 0

    def note_fused(self, segment: Segment) -> None:
        self.gain += segment.gain - _SEGMENT
        self.saved += segment.gain
        self.tapes.add(segment.tape)
        self.breaks += 1
        self.is_exact &= segment.is_exact or (segment.has_our_ops and len(segment.tape.steps) == 1)

        def note() -> str:
            shapes = list(dict.fromkeys(typed.shape for typed in segment.results))
            loops = "one loop" if len(shapes) == 1 else f"{len(shapes)} loops"
            where = "one nest of loops, for" if segment.has_axes else f"{loops} over"
            return f"Fused into {where} {' and '.join(map(str, shapes))}: {_listed(segment)}"

        self._note(note)

    def note_unfused(self, segment: Segment) -> None:
        self.gain -= _SEGMENT
        self.breaks += 1
        if segment.has_math:
            self._note(lambda: f"In NumPy, since a kernel would gain nothing: {_listed(segment)}")

    def _note(self, make: Callable[[], str]) -> None:
        if self.notes is not None:
            self.notes.append(make())

    def pays_to_record(self, uses: int) -> bool:
        return self.gain > _RECORDING + _USE * uses

    def pays_for_a_script(self) -> bool:
        """Even if that is never replayed."""
        return self.gain > _SCRIPT

    @property
    def is_large(self) -> bool:
        return self.largest >= _LARGE_BYTES


def is_short(uses: int) -> bool:
    """Whether a run may make that many uses of proxies, however small its arrays."""
    return uses <= _FREE_USES


def _listed(segment: Segment) -> str:
    names = Counter(_name(step[0].function) for step in segment.tape.steps)
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in names.items())


def _name(function: object) -> str:
    if isinstance(function, Assignment) or function is converted:
        return "setitem"
    return spelling_of(function).strip("_")
