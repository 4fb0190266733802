"""Making a graph update its arguments in place.

Tracing computes an argument's new value aside, and copies it back at the graph's end. Here each
copy moves up to where the old value is last read, so that a kernel can store straight into it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from tilewise.frontends.torch.memory import (
    SCATTERS,
    Aliases,
    base_of,
    is_view,
    lie_alike,
    storages_of,
)
from tilewise.frontends.torch.program import value_of
from tilewise.frontends.torch.running import why_not_tensor
from tilewise.interop.torch import compat

aten = torch.ops.aten

# They copy all of a tensor to change a few elements, which their twins change in place.
_TWINS = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}


def move_updates(graph: Any) -> dict[Any, list[Any]] | None:
    """For each update, the nodes that must come before it, since they read the old value.

    Those that read the new one then take it from the update. None if the graph changes memory in
    other ways too, and so stays as it is.
    """
    copies = [node for node in graph.nodes if compat.mutates(node.target)]
    targets = [node.args[0] for node in copies if node.target is aten.copy_.default]
    if len(set(targets)) < len(copies) or not all(map(_is_plain_argument, targets)):
        return None
    if not copies:
        return {}
    aliases = Aliases(graph)
    if any(alias.op == "placeholder" for one in targets for alias in aliases.of(one)[1:]):
        return None
    places = {node: place for place, node in enumerate(graph.nodes)}
    for copy in copies:
        late = (node for node in aliases.readers(copy.args[0]) if places[node] > places[copy])
        if any(node.op != "output" for node in late):
            return None
    mover = _Mover(graph, aliases)
    updates = dict(map(mover.moved, copies))
    remaining = set(graph.nodes)
    return {
        update: [reader for reader in readers if reader in remaining]
        for update, readers in updates.items()
    }


def _is_plain_argument(node: Any) -> bool:
    return node.op == "placeholder" and why_not_tensor(value_of(node)) is None


def after(argument: Any, update: Any) -> Any:
    """The argument, once a view of it has been updated."""
    return argument


class _Mover:
    def __init__(self, graph: Any, aliases: Aliases) -> None:
        self._graph, self._aliases = graph, aliases
        # They sort as the nodes stand. A moved node's is its predecessor's, with one more number.
        self._places: dict[Any, tuple[int, ...]] = {
            node: (place,) for place, node in enumerate(graph.nodes)
        }
        self._countdown = itertools.count(0, -1)

    def moved(self, copy: Any) -> tuple[Any, list[Any]]:
        target, value = copy.args[:2]
        readers = [node for node in self._aliases.readers(target) if node is not copy]
        readers = [node for node in readers if self._places[node] < self._places[copy]]
        last = max([value, *readers], key=self._places.__getitem__)
        while last.next.op == "placeholder":
            last = last.next
        if last.next is not copy:
            last.append(copy)
        self._places[copy] = (*self._places[last], next(self._countdown))
        if self._may_stand_for(target, value):
            for user in [user for user in value.users if self._places[user] > self._places[copy]]:
                user.replace_input_with(value, copy)
            if len(value.users) == 1 and (steps := _steps_to_twin(target, value)):
                return self._by_twin(copy, steps, readers)
        return copy, readers

    def _may_stand_for(self, target: Any, value: Any) -> bool:
        """A result of the graph must not turn into an alias of an argument."""
        readers = self._aliases.readers(value)
        is_kept = any(node.op == "output" for node in readers)
        is_copied = sum(node.target is aten.copy_.default for node in readers) > 1
        is_own = base_of(value).op == "call_function"
        return is_own and not is_kept and not is_copied and lie_alike(target, value)

    def _by_twin(
        self, copy: Any, steps: Sequence[Any], readers: list[Any]
    ) -> tuple[Any, list[Any]]:
        target, op = copy.args[0], steps[-1]
        shared = set(self._aliases.of(target))
        if shared.intersection(op.all_input_nodes[1:]) or op.args[0] in op.args[1:]:
            return copy, readers
        # The twin runs in the copy's place, where its operands must still be what they were.
        read, between = set().union(*map(storages_of, op.all_input_nodes)), op.next
        while between is not copy:
            if compat.mutates(between.target) and read & storages_of(between.args[0]):
                return copy, readers
            between = between.next
        with self._graph.inserting_before(copy):
            twin = self._graph.call_function(_TWINS[op.target], op.args, op.kwargs)
            updated = self._graph.call_function(after, (target, twin))
        for new, old in ((twin, op.args[0]), (updated, target)):
            new.meta["val"], self._places[new] = value_of(old), self._places[copy]
        copy.replace_all_uses_with(updated)
        for node in (copy, *steps):
            self._graph.erase_node(node)
        return twin, readers


def _steps_to_twin(target: Any, value: Any) -> list[Any]:
    """From the new value, through the scatters into views, to an op that has a twin. Or none."""
    scatters: list[Any] = []
    while value.target in SCATTERS and len(value.args[1].users) == 1:
        scatters.append(value)
        value = value.args[1]
    steps = [*scatters, value]
    if value.target not in _TWINS or steps[0].args[0] is not target:
        return []
    for depth, step in enumerate(steps):
        view = step.args[0]
        for scatter in reversed(scatters[:depth]):
            is_same = is_view(view) and view.target is SCATTERS[scatter.target]
            if not is_same or _settings(view)[1:] != _settings(scatter)[2:]:
                return []
            view = view.args[0]
        if view is not target:
            return []
    return steps


def _settings(node: Any) -> list[Any]:
    return [one.value for one in compat.arguments_of(node.target, node.args, node.kwargs)]
