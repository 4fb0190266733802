"""The iterators of `for` statements over ranges and arrays. Their state is a pair of numbers."""

import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewise.frontends.python.membrane.control_flow import Site
from tilewise.frontends.python.membrane.script import Name
from tilewise.runtime.recording.loops.rounds import is_late, operand_of, real_of
from tilewise.runtime.recording.pending.operands import is_array, number_in

if TYPE_CHECKING:
    from tilewise.runtime.recording.loops.checkpoints import Loops

# A shorter loop is unrolled, so that its rounds fuse with each other.
FEWEST_ROUNDS = 10


class Counter:
    """It counts from `start` to `stop`, which may be proxies, and gives `item` of each number."""

    def __init__(self, loops: "Loops", site: Site, steps: "_Steps") -> None:
        self._loops, self.site, self._step, self._item = loops, site, steps.step, steps.item
        # The next number, where it stops, and the arrays that the items come from.
        self.state = [steps.start, steps.stop, *steps.arrays]

    @property
    def rest(self) -> int:
        """How many rounds are left, with no guard for that."""
        start, stop = map(real_of, self.state[:2])
        return max(-((start - stop) // self._step), 0)

    @property
    def moves(self) -> bool:
        """Whether its numbers follow from the counter of a loop."""
        return any(type(name) is Name and name.moves for name in map(operand_of, self.state[:2]))

    def reveal(self, is_in_round: bool) -> None:
        """Plain numbers are quicker to count with, but would hold for one round of a loop alone."""
        if not (is_in_round and self.moves):
            self.state[:2] = [n if is_late(n) else operator.index(n) for n in self.state[:2]]

    def has_more(self) -> bool:
        start, stop = self.state[:2]
        return start < stop if self._step > 0 else start > stop  # type: ignore[no-any-return]

    def iterator(self) -> Iterator[Any]:
        """Only the statement holds it, so that it dies with a `break`."""
        iterator = _Iterator(self)
        self._iterator = weakref.ref(iterator)
        return iterator

    @property
    def is_left(self) -> bool:
        return self._iterator() is None

    def next_item(self, frame: FrameType) -> Any:
        self._loops.at_head(self, frame)
        if not self.has_more():
            self._loops.leave(self)
            raise StopIteration
        number = self.state[0]
        self.state[0] = number + self._step
        return self._item(number)


class _Iterator:
    def __init__(self, counter: Counter) -> None:
        self._counter = counter

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._counter.next_item(sys._getframe(1))


class _Steps(NamedTuple):
    start: Any
    stop: Any
    step: int
    item: Callable[[Any], Any] = lambda number: number
    arrays: Sequence[Any] = ()


def _range(*bounds: Any) -> _Steps:
    if not 1 <= len(bounds) <= 3 or any(type(number_in(bound)) is not int for bound in bounds):
        real = range(*bounds)
        return _Steps(real.start, real.stop, real.step)
    start, stop, step = (*(0,) * (len(bounds) == 1), *bounds, 1)[:3]
    return _Steps(start, stop, range(0, 0, step).step)


def _items(*given: Any) -> _Steps | None:
    """Of one long range or array, by their places."""
    sequence: Any = given[0] if len(given) == 1 else None
    if type(sequence) is range and sequence[FEWEST_ROUNDS - 1 :] and not sequence[sys.maxsize :]:
        return _Steps(0, len(sequence), 1, lambda place: sequence.start + place * sequence.step)
    node = sequence._tw.node if is_array(sequence) else None
    if node and node.typed.shape and not node.mask and node.typed.shape[0] >= FEWEST_ROUNDS:
        return _Steps(0, len(sequence), 1, lambda place: sequence[place], [sequence])
    return None


def _reversed(*given: Any) -> _Steps | None:
    steps = _items(*given)
    return steps and steps._replace(start=steps.stop - 1, stop=-1, step=-1)


def _enumerate(sequence: Any = None, first: Any = 0, *rest: Any) -> _Steps | None:
    steps = _items(sequence) if type(first) is int and not rest else None
    return steps and steps._replace(item=lambda place: (place + first, steps.item(place)))


def _zip(*sequences: Any) -> _Steps | None:
    parts = [steps for sequence in sequences if (steps := _items(sequence))]
    if not parts or len(parts) < len(sequences):
        return None
    stop, arrays = min(part.stop for part in parts), [one for part in parts for one in part.arrays]
    return _Steps(0, stop, 1, lambda place: tuple([part.item(place) for part in parts]), arrays)


STEPS: dict[Any, Callable[..., _Steps | None]] = {
    range: _range,
    iter: _items,
    reversed: _reversed,
    enumerate: _enumerate,
    zip: _zip,
}
