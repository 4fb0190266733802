"""Which values of a bound graph are stored, and which loop computes each.

Reductions and scans must be, what a gather takes from, and the concats that no loop can be cut at.
Three more kinds are stored if that is cheaper than computing them again: those that a loop would
repeat along an axis, which is hoisting, those that several loops need, and those that are read
through many views.
"""

import math
from collections.abc import Container, Mapping, Sequence, Set
from operator import attrgetter
from typing import NamedTuple

from tilewise.ir.axes import ADDRESS, COMBINING, CONCAT, VIEW
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph
from tilewise.ir.node import INPUT, Node
from tilewise.ir.symbols import hint
from tilewise.passes.split import WORTH_STORING, cost
from tilewise.schedule.routes import worth_one_copy

# Hoisted work is a loop and a buffer of its own, so it must be a small part of the job.
_LEAST_REPEATS = 3
# What more phases need is worth its memory, even outside the cache.
_MOST_USERS = 2
_rank = attrgetter("rank")


class Hoisting(NamedTuple):
    """What a device can spend on doing the work on broadcast operands ahead."""

    # In elements. A smaller loop gains less than one more costs to start.
    least_size: int
    most_bytes: int | None = None


class Phase(NamedTuple):
    """What can share a loop."""

    # The most values that must be stored on any way to it.
    depth: int
    shape: Shape

    @property
    def rank(self) -> tuple[int, int, Shape]:
        """In this order, each phase comes after those whose results it can't do without."""
        sizes = tuple(map(hint, self.shape))
        return self.depth, math.prod(sizes), sizes


class Stores:
    """Of the values that need not be stored, only the `allowed` ones are. None allows all.

    A value that many phases need is stored too, if it has at most `spare_elements`.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[Node, Shape],
        result_shapes: Sequence[Shape],
        hoisting: Hoisting,
        allowed: Container[Node] | None,
        spare_elements: int,
        slow_inputs: Container[Node] = (),
    ) -> None:
        self._graph, self._shapes, self._allowed = graph, shapes, allowed
        self._hoisting = hoisting
        concats = {arg for node in graph.nodes for arg in node.args if arg.op == CONCAT}
        merges = {node for node in concats if not all(part.is_box for part in node.attribute.parts)}
        sources = (node.args[0] for node in graph.nodes if node.op == ADDRESS)
        self.gathered = {node for node in sources if node.op != INPUT}
        self.required = merges | self.gathered | {n for n in graph.nodes if n.op in COMBINING}
        self.required |= worth_one_copy(graph, shapes, self.required)
        self._depths: dict[Node, int] = {}
        for node in graph.nodes:
            below = max((self._depths[arg] for arg in node.args), default=0)
            self._depths[node] = below + (node in self.required)
        pairs = zip(graph.outputs, result_shapes, strict=True)
        self.results = [Phase(self._depths[node], shape) for node, shape in pairs]
        # What each value takes to compute from stored ones, up to WORTH_STORING.
        self.work: dict[Node, int] = {}
        self.hoisted: set[Node] = set()
        self.popular: set[Node] = set()
        self.spare_elements = spare_elements
        self._hoist(slow_inputs)
        self.phases = self._phases()

    def _space(self, node: Node) -> Shape:
        """The shape that a node's arguments are needed in."""
        return node.attribute.shape if node.op in COMBINING else self._shapes[node]

    def _may_store(self, node: Node) -> bool:
        return self._allowed is None or node in self._allowed

    def _hoist(self, slow_inputs: Container[Node]) -> None:
        for node in self._graph.nodes:
            space = None if node.op == CONCAT else self._space(node)
            below = sum(self._work_within(arg, space) for arg in dict.fromkeys(node.args))
            own = 0 if node.op in (VIEW, CONCAT) else cost(node)
            own += (WORTH_STORING - 1) * (node in slow_inputs)
            is_free = node in self.required or node.op == ADDRESS
            self.work[node] = 0 if is_free else min(own + below, WORTH_STORING)
        for node, phase in zip(self._graph.outputs, self.results, strict=True):
            self._work_within(node, phase.shape)

    def _work_within(self, node: Node, space: Shape | None) -> int:
        """What a value adds to each element of a loop over this shape."""
        work, shape = self.work[node], self._shapes[node]
        if not work or space is None or shape == space:
            return work
        own, size = math.prod(shape), math.prod(space)
        if own >= size:
            return work
        if node in self.hoisted or not self._may_store(node):
            return 0
        # What follows a reduction is stored in cache, which costs next to nothing.
        if (self._depths[node] or work >= WORTH_STORING) and own > 1:
            least_size, spare = self._hoisting
            if not self._depths[node] and (size < least_size or size < _LEAST_REPEATS * own):
                return 0
            if spare is not None:
                if (spare := spare - own * node.dtype.itemsize) < 0:
                    return 0
                self._hoisting = Hoisting(least_size, spare)
            self.hoisted.add(node)
        return 0

    def _is_worth_sharing(self, node: Node, users: Set[Phase], first: Phase) -> bool:
        if self.work[node] < WORTH_STORING or first.shape != self._shapes[node]:
            return False
        size = math.prod(first.shape)
        if len(users) > _MOST_USERS and hint(size) <= self.spare_elements:
            self.popular.add(node)
        return size > 1 and (node in self.popular or self._may_store(node))

    def _phases(self) -> dict[Node, Phase]:
        """Each value that is stored, and the phase that computes it."""
        phases: dict[Node, Phase] = {}
        # The first few phases that need each value.
        users: dict[Node, Set[Phase]] = {}

        def use(node: Node, more: Set[Phase]) -> None:
            known = users.setdefault(node, more)
            if known is not more:
                users[node] = set(sorted(known | more, key=_rank)[: _MOST_USERS + 1])

        for node, phase in zip(self._graph.outputs, self.results, strict=True):
            use(node, {phase})
        for node in reversed(self._graph.nodes):
            own = users.pop(node)
            if node in self.required or node in self.hoisted:
                depth = self._depths[node] - (node in self.required)
                phases[node] = Phase(depth, self._space(node))
            elif len(own) > 1 and self._is_worth_sharing(node, own, first := min(own, key=_rank)):
                phases[node] = first
            own = {phases[node]} if node in phases else own
            for arg in node.args:
                if arg.args:
                    use(arg, own)
                else:
                    users[arg] = set()
        return dict(reversed(phases.items()))
