"""Traced values that share an array, so that an update of one shows in the others, as in NumPy.

Such a value has no node of its own: it has a `source`, which works the node out on each reading.
"""

from typing import NoReturn

from tilewise._errors import UnsupportedError
from tilewise.ir.graph import substitute
from tilewise.ir.lazy import lazy
from tilewise.ir.node import Node
from tilewise.ops.guards import current_run
from tilewise.ops.movement.views import written_through
from tilewise.ops.traced import Sharing, Source, Traced, recordable

_UNDECIDED = (
    "An array and a reshape or a view of it are both in use, and one has been updated in place. "
    "Whether the other sees that depends on their order in memory, which a kernel doesn't have. "
    "Use .copy() on the reshaped one, or update before you reshape."
)


def _with_source(value: Traced, source: Source) -> Traced:
    if value.source is None and value.recorder is None:
        del value.node
    value.source = source
    return value


def write(target: Traced, node: Node) -> Traced | None:
    """Write to the target, and return the value that owns its array, or None for a copy."""
    if target.source:
        return target.source.write(node)
    target.node = node
    return target


class _Name:
    """One name of what `+=` has updated. That changes an array, but replaces a NumPy scalar.

    Telling them apart takes ranks, so it is left until an earlier name is read again.
    """

    def __init__(self, cell: Traced, first: Node | None, before: Node | None = None) -> None:
        self.cell, self.first, self.before = cell, first, before

    @lazy
    def is_current(self) -> bool:
        return self.before is None or _is_array(self.before, self.first)

    def read(self) -> Node:
        return self.before if self.before and not self.is_current else self.cell.node

    def write(self, node: Node) -> Traced | None:
        return write(self.cell, node)


def _is_array(node: Node, first: Node | None) -> bool:
    """Whether a value is an array, and not one of NumPy's scalars.

    NumPy's functions return scalars, so only an argument can be an array of no rank.
    """
    run = current_run.get()
    return Traced(node).ndim > 0 or bool(run and first in run.places and first not in run.scalars)


def is_array(value: Traced) -> bool:
    if value.recorder:
        value.guard_value("The kernel's function treats numbers and arrays differently.")
    first = value.source.first if isinstance(value.source, _Name) else value.node
    return not value.weak and _is_array(value.node, first)


def storage(value: Traced) -> Traced:
    """The value that holds an array's contents, which is the same for all its names."""
    return value.source.cell if isinstance(value.source, _Name) else value


def is_same_array(old: object, new: object) -> bool:
    """Whether both name one array, as after `holder.name += 1`, which assigns what it updated."""
    if old is new or not (isinstance(old, Traced) and isinstance(new, Traced)):
        return old is new
    return storage(old) is storage(new) and (old.recorder is not None or is_array(old))


def successor(target: Traced) -> Traced:
    """The value that `target += ...` writes to and gives."""
    before, source = target.node, target.source
    if isinstance(source, _Name) and source.is_current:
        cell, first = source.cell, source.first
    else:
        cell, first = Traced(before), before
        if source and not isinstance(source, _Name):
            _with_source(cell, source)
    _with_source(target, _Name(cell, first, before))
    return _with_source(Traced(before), _Name(cell, first))


def recorded_successor(target: Traced, result: Traced) -> Traced:
    result.source = _Name(storage(target), None)
    return result


class _Undecided:
    def read(self) -> NoReturn:
        raise UnsupportedError(_UNDECIDED)

    def write(self, node: Node) -> NoReturn:
        self.read()


class _View:
    """`node` is a rearrangement of `seen`, which is what the base held at the time."""

    def __init__(self, base: Traced, node: Node, sharing: Sharing) -> None:
        self.base, self.seen, self.node, self.sharing = base, base.node, node, sharing
        self.is_copy = False

    def _shares(self) -> bool:
        if self.sharing == "unless scalar":
            self.is_copy, self.sharing = Traced(self.node).ndim == 0, "always"
        return not self.is_copy

    def read(self) -> Node:
        if not self.is_copy and self.base.node is not self.seen and self._shares():
            if self.sharing == "perhaps" or self._steps() is None:
                raise UnsupportedError(_UNDECIDED)
            now = self.base.node
            [self.node], self.seen = substitute([self.node], {self.seen: now}), now
        return self.node

    def _steps(self) -> list[Node] | None:
        """The view nodes from this view down to its base, or None if another op lies between."""
        steps, node = [], self.node
        while node is not self.seen:
            if node.op != "view":
                return None
            steps.append(node)
            node = node.args[0]
        return steps

    def write(self, node: Node) -> Traced | None:
        written = None
        if self._shares():
            steps = None if self.sharing == "perhaps" else self._steps()
            if steps is not None:
                self.read()
                merged = Traced(node)
                for step in self._steps() or ():
                    merged = written_through(step, merged)
                written = write(self.base, merged.node)
                self.read()
                return written
            written, self.is_copy = _with_source(owner(self.base), _Undecided()), True
        self.node = node
        return written


def owner(value: Traced) -> Traced:
    while True:
        source = value.source
        if isinstance(source, _Name):
            value = source.cell
        elif isinstance(source, _View) and not source.is_copy:
            value = source.base
        else:
            return value


@recordable
def view(rearranged: Traced, base: Traced, sharing: Sharing) -> Traced:
    return _with_source(Traced(rearranged.node), _View(base, rearranged.node, sharing))
