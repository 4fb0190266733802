"""The branches around the stretches of a vector loop that no lane may need."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeAlias, cast

from tilewise.codegen.llvm.emitter import Emitter
from tilewise.codegen.llvm.phis import Block, fork, go
from tilewise.ir.dtypes import BOOL
from tilewise.ir.node import Node
from tilewise.passes.masking import Body, Masked, Tests

# (nodes, each copy's idle lanes if they are under a mask): emits the nodes for all copies.
Write: TypeAlias = Callable[[Sequence[Node], Sequence[str]], None]


def mask_bits(condition: Node) -> int:
    """The width of the integers that hold a condition without being packed."""
    return 64 if any(arg.dtype.itemsize == 8 for arg in condition.args) else 32


class Skipping:
    """Writes a body for some emitters of one vector each. What is skipped gives zeros."""

    def __init__(self, copies: Sequence[Emitter], write: Write) -> None:
        self._copies, self._write = copies, write
        # By their bits: vectors of integers, in which a clear lane asks for the step to be dropped.
        self.kept: dict[int, str] = {}

    def require(self, condition: Node, values: Sequence[str]) -> None:
        """The step is kept only if all lanes of these are true. They are made of the condition."""
        bits = mask_bits(condition)
        self.kept[bits] = self._copies[0].and_masks(values, bits, self.kept.get(bits))

    def emit(self, body: Body, idle: Sequence[str] = (), *, only_idle: bool = False) -> None:
        """With `only_idle`, masked stretches get no code, and a step that needs one is dropped."""
        for is_masked, items in groupby(body, lambda item: isinstance(item, Masked)):
            if not is_masked:
                self._write(cast("list[Node]", list(items)), idle)
                continue
            for stretch in cast("list[Masked]", items):
                lanes = [_idle_lanes(own, stretch.tests) for own in self._copies]
                (self._leave_out if only_idle else self._branch)(stretch, lanes)

    def _leave_out(self, stretch: Masked, idle: Sequence[str]) -> None:
        self.require(stretch.tests[-1].condition, idle)
        for own in self._copies:
            own.values.update({node: ["zeroinitializer"] for node in stretch.results})

    def _branch(self, stretch: Masked, idle: Sequence[str]) -> None:
        first, kept, before = self._copies[0], self.kept, dict(self.kept)
        function, bits = first.function, mask_bits(stretch.tests[-1].condition)
        is_needed = first.has_clear_lane(first.and_masks(idle, bits), bits)
        needed, skipped = Block(function, ()), Block(function, ())
        fork(function, is_needed, (needed, ()), (skipped, ()))

        needed.finish()
        self._forget_rows()
        self.emit(stretch.body, idle)
        self._forget_rows()
        results = [(own, node) for own in self._copies for node in stretch.results]
        types = [own.vector(node.dtype) for own, node in results]
        after = Block(function, [*types, *(f"<{first.lanes} x i{bits}>" for bits in kept)])
        go(function, after, [*(own.values[node][0] for own, node in results), *kept.values()])

        skipped.finish()
        unchanged = (before.get(bits, f"splat (i{bits} -1)") for bits in kept)
        go(function, after, [*["zeroinitializer"] * len(results), *unchanged])

        merged = iter(after.finish())
        for own, node in results:
            own.values[node] = [next(merged)]
        kept.update(zip(list(kept), merged, strict=True))

    def _forget_rows(self) -> None:
        for own in self._copies:
            own.forget_rows()


def _idle_lanes(emitter: Emitter, tests: Tests) -> str:
    """The lanes of one vector that fail a test."""
    value, type_ = emitter.function.value, emitter.vector(BOOL)
    idle = None
    for condition, wanted in tests:
        [fails] = emitter.values[condition]
        emitter.keep_apart(type_, fails)
        fails = value(f"xor {type_} {fails}, splat (i1 true)") if wanted else fails
        idle = fails if idle is None else value(f"or {type_} {idle}, {fails}")
    # A lane that nothing needs may hold poison, which must not decide a branch.
    return value(f"freeze {type_} {idle}")
