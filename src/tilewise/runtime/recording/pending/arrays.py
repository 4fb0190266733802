"""The pending arrays and pending writes of one run, and the kernels that settle them."""

import operator
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.proxies import Proxy, proxy_of
from tilewise.frontends.python.membrane.script import Work, blanks
from tilewise.ir.symbols import hint
from tilewise.runtime.recording.inference.operations import Operation
from tilewise.runtime.recording.inference.outcomes import Weight
from tilewise.runtime.recording.inference.typed import size_of, typed_of, whole_of
from tilewise.runtime.recording.pending.assumptions import Assumptions
from tilewise.runtime.recording.pending.real_views import real_view
from tilewise.runtime.recording.pending.running import run_segment
from tilewise.runtime.recording.pending.segments import Segments, bytes_of
from tilewise.runtime.recording.pending.values import (
    FRESH,
    UNKNOWN_SIZE,
    ArrayHandle,
    Value,
    number_value,
    pending,
)

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

VIEW = Weight(has_axes=True)
# A longer trace is cut. It has many divisors, so that the stretches of a loop tend to be equal.
_STEPS_IN_A_KERNEL = 480
# Each of these is a loop of its own, and takes that much longer to compile.
_STEPS_FOR_AXES = 12
_MOST_IN_GRAPHS = 32
# What is this many times smaller than its source is stored, and what takes so few steps is not.
_LEAST_REDUCTION, _MOST_CHEAP_STEPS = 8, 8
_NO_TARGETS: Mapping[Value, Value] = {}
_order = operator.attrgetter("order")


def _steps_to(outputs: Iterable[Value], only_parts: bool = False) -> list[Value]:
    """The pending values that these need, in the order in which they were recorded."""
    found, waiting = set(outputs), list(outputs)
    while waiting:
        for operand in waiting.pop().operands:
            if operand.array is None and operand not in found and (operand.mask or not only_parts):
                found.add(operand)
                waiting.append(operand)
    return sorted(found, key=_order)


def _is_reduced(value: Value, widest: int) -> bool:
    """Whether to store it costs next to nothing, beside a pass over that many bytes."""
    return value.is_data and hint(bytes_of(value)) * _LEAST_REDUCTION <= widest


def _is_dear(value: Value, wanted: int) -> bool:
    """Whether it is larger than what is wanted now, and slower to compute again than to store."""
    steps = _steps_to([value])
    is_long = len(steps) > _MOST_CHEAP_STEPS or any(step.weight.costly for step in steps)
    return is_long and bytes_of(value) > wanted


def _are_related(first: Value, second: Value) -> bool:
    """Whether they are different parts of one array, which may meet at other sizes."""
    is_part = first.root or second.root
    return (
        first is not second
        and bool(is_part)
        and (whole_of(first.array) is whole_of(second.array) or first.root is not FRESH)
    )


def _copy_masked(target: Any, new: Any, mask: Any, axes_after: int) -> None:
    np.copyto(target, new, where=mask.reshape(mask.shape + (1,) * axes_after))


class Arrays:
    def __init__(self, recorder: "Recorder", segments: Segments) -> None:
        self._recorder, self.segments, self._script = recorder, segments, recorder.script
        # The proxies whose arrays may still be pending.
        self._owners: list[weakref.ref[Proxy]] = []
        # Those that are views of such arrays.
        self._derived: list[weakref.ref[Proxy]] = []
        # The leaves that have an update waiting. No two of them overlap.
        self.written: list[Value] = []
        # For those of them that are written under a mask: that, and how many axes follow its own.
        self.masks: dict[Value, tuple[Value, int]] = {}
        self._views: dict[tuple[Value, Operation, tuple[Value, ...]], Value] = {}
        # Those of them that have been handed out, each with its proxy.
        self._shown: weakref.WeakKeyDictionary[Value, Any] = weakref.WeakKeyDictionary()
        # Since everything was last settled.
        self.deferred = self.made_outside = 0
        self._assumptions = Assumptions(recorder)

    def proxy(self, value: Value, owner: Proxy | None = None) -> Proxy:
        handle = ArrayHandle(self._recorder, value)
        proxy = proxy_of(handle)
        handle.proxy, handle.owner = weakref.ref(proxy), owner
        if value.array is None and owner is None:
            self._owners.append(handle.proxy)
        elif owner is not None:
            self._derived.append(handle.proxy)
            self._recorder.ledger.breaks += 1
        return proxy

    def live(self) -> list[Value]:
        """The pending values that the function can still reach."""
        proxies = [reference() for reference in self._owners]
        handles = [proxy._tw for proxy in proxies if proxy is not None]
        handles = [handle for handle in handles if handle.node.array is None]
        self._owners = [handle.proxy for handle in handles]
        return [handle.node for handle in handles]

    def _forget_dead(self) -> None:
        for proxy in self._recorder.loops.drop_dead():
            if type(handle := proxy._tw) is ArrayHandle:
                handle.node, handle.owner, handle.views = number_value(0), None, ()

    def detach(self, handle: ArrayHandle) -> None:
        """A view that nothing will be written through becomes an array of its own."""
        handle.node, handle.owner, handle.views = self.current(handle), None, ()
        self._owners.append(handle.proxy)

    # Reading.

    def before_reading(self, operands: Iterable[Any]) -> None:
        """A leaf's memory must be up to date, unless its very update can be used."""
        for inner in operands:
            handle = inner._tw if type(inner) is Proxy else inner
            if type(handle) is not ArrayHandle:
                continue
            self.rebase_if_cheaper(handle)
            if self.written:
                leaf = (handle if handle.owner is None else handle.owner._tw).node
                is_stale = leaf.array is not None and leaf.update is None
                if is_stale and any(self.overlap(leaf, other) for other in self.written):
                    self.commit()

    def current(self, handle: ArrayHandle) -> Value:
        if handle.owner is None:
            return handle.node.update or handle.node
        value = self.current(handle.owner._tw)
        for operation, sizes, typed, _ in handle.views:
            value = pending(operation, (value, *sizes), typed, VIEW)
        return value

    def rebase_if_cheaper(self, handle: ArrayHandle) -> None:
        """Other libraries' views stay in the graph, where their gradients are fused too.

        Those of a loop over an array's rows do not, since each would make a graph of its own.
        """
        owner = None if handle.owner is None else handle.owner._tw
        if owner and (handle.node.library is None or len(owner.viewed_by) > _MOST_IN_GRAPHS):
            self.rebase(handle)

    def rebase_all(self) -> None:
        """Before code that may give an owner another shape."""
        derived, self._derived = self._derived, []
        for reference in derived:
            if (proxy := reference()) is not None:
                self.rebase_if_cheaper(proxy._tw)

    def rebase(self, handle: ArrayHandle) -> None:
        """Once its owner is a leaf, a view becomes a real one."""
        leaf: Value | None = handle.owner._tw.node  # type: ignore[union-attr]
        for operation, sizes, _, _ in handle.views:
            if leaf is None or leaf.array is None:
                return
            leaf = self.view(leaf, operation, sizes)
        if leaf is not None and leaf.array is not None:
            handle.node, handle.owner, handle.views = leaf, None, ()

    def view(self, leaf: Value, operation: Operation, sizes: tuple[Value, ...]) -> Value | None:
        """Equal views are one value, so that each sees the other's update."""
        key = leaf, operation, sizes
        self._recorder.ledger.breaks += 1
        if key not in self._views:
            value = real_view(self._recorder, leaf, operation, sizes)
            if value is None or value is leaf:
                return value
            value.root, self._views[key] = leaf.root or leaf, value
        return self._views[key]

    def overlap(self, first: Value, second: Value) -> bool:
        """Whether two leaves may share memory. A replay must find the same."""
        if first.typed.kind is not np.ndarray or second.typed.kind is not np.ndarray:
            return False
        if first.library is not second.library:  # As after `torch.from_numpy`.
            return True
        test = first.library.overlaps if first.library else np.may_share_memory
        roots = first.root or first, second.root or second
        if FRESH not in roots and roots[0] is not roots[1]:
            does = bool(test(roots[0].array, roots[1].array))
            self._script.require(
                "{0}({1}, {2}) is {3}", test, *(root.operand for root in roots), does
            )
            return does
        if self._script.outer and self._recorder.sizes.are_general:
            # A later round may make them meet.
            return bool(test(whole_of(first.array), whole_of(second.array)))
        does = bool(test(first.array, second.array))
        if self._recorder.sizes.are_general and not first.library and _are_related(first, second):
            self._recorder.sizes.hold(
                "{0}({1}, {2}) is {3}", test, first.operand, second.operand, does
            )
        return does

    # Settling.

    def assume(self, handle: ArrayHandle) -> bool | None:
        """The truth of a pending array, if a replay can put that test off."""
        node = handle.node
        if node.array is not None or node.mask or not node.is_data or size_of(node.typed) != 1:
            return None
        self.before_reading([handle])
        condition = self.current(handle)
        return self._assumptions.answer(_steps_to([condition])) if condition.array is None else None

    def verify(self) -> None:
        """The script tests what it has assumed."""
        if waiting := self._assumptions.waiting:
            self.evaluate(waiting)

    def settled(self, handle: ArrayHandle) -> Value:
        self._recorder.books.release(handle.node)
        if handle.owner is not None or handle.node.array is None or self.written:
            self.settle([handle])
        if (
            handle.node.source
            and self._shown.setdefault(handle.node, handle.proxy) is not handle.proxy
        ):
            handle.node = self._own_view(handle.node)
        node, proxy = handle.node, handle.proxy()
        if node.root is not None and proxy is not None and self._recorder.is_active:
            self._recorder.remember(node.array, proxy, node.name)
        return node

    def _own_view(self, shared: Value) -> Value:
        """Equal views are one value, but code outside must get an object for each."""
        name = self._script.step("{0}[{1}]", shared.operand, ..., work=Work.ARRANGES)
        view = Value(shared.typed, shared.array[...], name, None, shared.is_data)
        view.root = shared.root
        return view

    def settle(self, handles: Sequence[ArrayHandle]) -> None:
        """Give each a real array. Other values stay pending where that costs nothing."""
        self.before_reading(handles)
        bases = [(handle if handle.owner is None else handle.owner._tw).node for handle in handles]
        if any(base.update for base in bases):
            self.commit()
        if wanted := [base for base in bases if base.array is None]:
            steps, largest = _steps_to(wanted), max(map(bytes_of, wanted))
            # What a reduction has passed over is likely to be used again.
            is_repeated = any(step.was_computed for step in steps)
            among = set(steps)
            widest = max(hint(bytes_of(one)) for step in steps for one in (step, *step.operands))
            tested = set(_steps_to(self._assumptions.waiting)) if steps[-1].is_data else set()
            kept = [
                value
                for value in self.live()
                if not value.mask
                and (
                    (value in among and (is_repeated or _is_dear(value, largest)))
                    or ((value in among or value in tested) and _is_reduced(value, widest))
                )
            ]
            if is_repeated and any(leaf.update in among for leaf in self.written):
                self.commit()  # Or each later kernel would go through all the updates again.
            self.evaluate([*wanted, *kept])
        for handle in handles:
            if handle.owner is not None:
                self.rebase(handle)
            if handle.owner is not None:
                self.detach(handle)
                self.evaluate([handle.node])

    def settle_all(self, first: Sequence[Value] = ()) -> None:
        """Results come out in the order of `first`."""
        if self.written:
            self.commit()
        elif self._owners:
            self._forget_dead()
            self.evaluate([*first, *self.live()])
        self.verify()
        self.deferred = self.made_outside = 0
        self._views.clear()

    def commit(self) -> None:
        """Make the waiting writes. Whatever has read the old contents is computed first."""
        self.verify()
        self._forget_dead()
        targets = {leaf.update: leaf for leaf in self.written if leaf.update}
        live, library = self.live(), self.written[0].library
        if any(leaf.library is not library for leaf in self.written):
            library = next(leaf.library for leaf in self.written if leaf.library)
        if library is None:
            whole = {update: leaf for update, leaf in targets.items() if leaf not in self.masks}
            self.evaluate([*live, *(mask for mask, _ in self.masks.values()), *targets], whole)
        else:
            self.evaluate([mask for mask, _ in self.masks.values()])
            self._evaluate_for_library(live, targets)
        for update, leaf in targets.items():
            if leaf in self.masks:
                mask, axes_after = self.masks.pop(leaf)
                copy = Operation(partial(_copy_masked, axes_after=axes_after))
                self.store(leaf, copy, leaf, update, mask)
            elif update.array is not leaf.array:
                store = leaf.library.store if leaf.library else np.copyto
                self.store(leaf, Operation(store), leaf, update)
            leaf.update = None
        self.written = []

    def _evaluate_for_library(self, live: list[Value], targets: Mapping[Value, Value]) -> None:
        steps = _steps_to([value for value in (*live, *targets) if value.array is None])
        leaves = {operand for step in steps for operand in step.operands if operand.library}
        leaves = {
            leaf for leaf in (*leaves, *targets.values()) if leaf.library and leaf.array is not None
        }
        library = next(iter(leaves)).library
        assert library
        can_write = library.can_write(*(leaf.array for leaf in leaves))
        template = f"{{0}}({blanks(len(leaves), 2)}) is {{1}}"
        self._script.require(
            template, library.can_write, can_write, *(leaf.operand for leaf in leaves)
        )
        # Autograd saves what a kernel reads, and must not see that change.
        kept = [
            (leaf, leaf.array, leaf.name)
            for leaf in leaves
            if not can_write and any(self.overlap(leaf, target) for target in targets.values())
        ]
        for leaf, array, _ in kept:
            name = self._script.step("{0}({1})", library.copy, leaf.operand, work=Work.COMPUTES)
            leaf.array, leaf.name = library.copy(array), name
        try:
            if can_write:
                self.evaluate(live)
                self.evaluate(list(targets), targets)
            else:
                self.evaluate([*live, *targets])
        finally:
            for leaf, array, old_name in kept:
                leaf.array, leaf.name = array, old_name

    def store(self, target: Value, operation: Operation, *operands: Value) -> None:
        """A write that involves no arithmetic."""
        work = self.note_writes([target])
        self._recorder.ledger.breaks += 1
        operation.run([operand.array for operand in operands])
        if self._script.is_open:
            self._script.step(*operation.line([value.operand for value in operands]), work=work)
            self._script.note_targets([target.operand])

    def note_writes(self, targets: Collection[Value]) -> Work:
        if all(target.root is FRESH for target in targets):
            return Work.UPDATES if targets else Work.COMPUTES
        self._recorder.before_change("it updates an array")
        return Work.WRITES

    def evaluate(
        self, wanted: Sequence[Value], targets: Mapping[Value, Value] = _NO_TARGETS, out: Any = None
    ) -> bool:
        """Make leaves of these. If a kernel computes an update, that goes straight to its target.

        Returns whether `out`, which has an array for each, has got the results.
        """
        if targets or out is not None:
            self.verify()
        elif any(value.is_data for value in wanted) and (answers := self._assumptions.take()):
            self._evaluate([*wanted, *answers], targets, None)
            self._assumptions.guard(answers)
            return False
        return self._evaluate(wanted, targets, out)

    def _evaluate(self, wanted: Sequence[Value], targets: Mapping[Value, Value], out: Any) -> bool:
        if any(value.mask for value in wanted):
            # Parts may have steps in common, so none can stay behind.
            for value in (*wanted, *self.live()):
                if value.mask is not None:
                    self._gather(value)
        outputs = [value for value in dict.fromkeys(wanted) if value.array is None]
        if not outputs:
            return False
        steps = _steps_to(outputs)
        if len(steps) * _STEPS_FOR_AXES > _STEPS_IN_A_KERNEL:
            self._cut(steps, outputs)
        # A kernel gives all its results the library of its inputs, and constants their shape.
        groups: dict[Any, list[Value]] = {}
        for value in outputs:
            if value.array is None:
                groups.setdefault((value.has_leaves, bool(value.library)), []).append(value)
        *others, last = [groups[key] for key in sorted(groups)] or [[]]
        for group in others:
            run_segment(self._recorder, _steps_to(group), group, _NO_TARGETS, None)
        if others or not steps or len(last) < len(outputs):
            last = [value for value in last if value.array is None]
            steps = _steps_to(last)
        out = out if len(last) == len(wanted) else None
        return bool(last) and run_segment(self._recorder, steps, last, targets, out)

    def _cut(self, steps: list[Value], outputs: Sequence[Value]) -> None:
        """Compute all but the last stretch of a long trace, and if there are any, empty `steps`."""
        stretches: list[list[Value]] = [[]]
        weight = 0
        for step in steps:
            if weight >= _STEPS_IN_A_KERNEL:
                stretches.append([])
                weight = 0
            stretches[-1].append(step)
            weight += _STEPS_FOR_AXES if step.weight.has_axes and step.weight.passes else 1
        if len(stretches) == 1:
            return
        steps.clear()
        needed, frontiers = set(outputs), []
        for stretch in reversed(stretches):
            frontier = []
            for step in reversed(stretch):
                # These are cheaper to derive again than to store.
                if step in needed and step.mask is None and step.weight is not VIEW:
                    frontier.append(step)
                elif step in needed:
                    needed.update(step.operands)
            frontiers.append(frontier[::-1])
            needed.update(operand for step in stretch for operand in step.operands)
        del stretches, stretch, frontier, needed, step
        while len(frontiers) > 1:
            waiting = [value for value in frontiers.pop() if value.array is None]
            for has_leaves in (False, True):
                if group := [value for value in waiting if value.has_leaves is has_leaves]:
                    run_segment(self._recorder, _steps_to(group), group, _NO_TARGETS, None)

    def _gather(self, part: Value) -> None:
        """Its length must be known, so NumPy picks the elements under the mask."""
        self._recorder.outside.note_varying_size()
        # Those behind a whole array belong to an earlier assignment, which needs them pending.
        for step in _steps_to([part], only_parts=True):
            if step.operation and step.operation.function is operator.getitem:
                self.evaluate([operand for operand in step.operands if operand.mask is None])
                array = step.operation.run([operand.array for operand in step.operands])
                step.become_leaf(array, self._script.step(""))
            else:
                shape = np.broadcast_shapes(*(operand.typed.shape for operand in step.operands))
                place = step.typed.shape.index(UNKNOWN_SIZE) - len(step.typed.shape)
                shape = tuple(shape[place] if n == UNKNOWN_SIZE else n for n in step.typed.shape)
                step.typed, step.mask = typed_of(np.empty(shape, step.typed.dtype)), None
