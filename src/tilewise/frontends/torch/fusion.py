"""Rewriting a graph of ATen ops, so that each connected group that we can fuse is one call.

Nodes are taken in order. One that we can fuse joins the open groups of its operands, and any other
closes them. So no group needs its own result, and PyTorch's ops keep their order, as seeds need.
A group returns only new tensors: views of those are made by PyTorch, and alias as they should.
"""

import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch

from tilewise.frontends.torch.admission import Admission
from tilewise.frontends.torch.lowering import COPIES, VIEWS, rule_name
from tilewise.frontends.torch.program import program_of, value_of
from tilewise.frontends.torch.running import FusedCall, Result
from tilewise.interop.torch import compat
from tilewise.ops.registry import Precision

# Compiling takes longer than in proportion, and more values than these don't stay in registers.
_MOST_MEMBERS = 200

_calls: WeakValueDictionary[str, FusedCall] = WeakValueDictionary()


def _is_kind(node: Any, kind: set[str]) -> bool:
    return rule_name((node.args[0] if node.target is operator.getitem else node).target) in kind


def _computes(node: Any) -> bool:
    is_op = node.op == "call_function" and node.target is not operator.getitem
    gives_tensors = isinstance(value_of(node), torch.Tensor | tuple | list)
    return is_op and gives_tensors and not _is_kind(node, VIEWS)


def _is_constant(node: Any) -> bool:
    """Whether the node reads no tensor, so that each group that needs it makes its own."""
    reads = any(isinstance(value_of(operand), torch.Tensor) for operand in node.all_input_nodes)
    return not reads and node.target is not operator.getitem


class Fusion:
    """`graph` is the result. `fused` counts ops by name, and `left` by name and reason."""

    def __init__(self, original: Any, precision: Precision) -> None:
        self.graph = torch.fx.Graph()
        self.kernel_count = 0
        self.fused: Counter[str] = Counter()
        self.left: Counter[tuple[str, str]] = Counter()
        self._precision = precision
        admission = Admission()
        self._places = {node: place for place, node in enumerate(original.nodes)}
        self._reasons: dict[Any, str | None] = {}
        for node in self._places:
            is_part = node.target is operator.getitem and self._reasons[node.args[0]] is None
            self._reasons[node] = None if is_part else admission.why_not(node)
        self._is_pure = not any(compat.mutates(node.target) for node in self._places)
        # Each node that has been seen is in one of these, or else is made when it is first needed.
        self._made: dict[Any, Any] = {}
        self._open: dict[Any, list[Any]] = {}
        self._seen: set[Any] = set()
        # By a symbolic size's formula, a tensor that is made and the axis that has it.
        self._sizes: dict[str, tuple[Any, int]] = {}
        for node in self._places:
            if node not in self._seen:
                self._take(node)

    def _take(self, node: Any) -> None:
        """Fuse or copy one node.

        It counts as seen only afterwards, or a group that it closes would take in its users.
        """
        if self._reasons[node] is None:
            self._join(node)
        elif node.target is torch.ops.aten.sym_size.int and str(value_of(node)) in self._sizes:
            # Asking the tensor itself would close its group.
            size = self._sizes[str(value_of(node))]
            self._made[node] = self.graph.call_function(node.target, size)
        else:
            if _computes(node):
                self._close_finished()
            if compat.mutates(node.target):
                self._close_all(self._open)
            self._copy(node)
        self._seen.add(node)

    def _groups(self, nodes: Iterable[Any]) -> list[list[Any]]:
        groups = (self._open[node] for node in nodes if node in self._open)
        return list({id(group): group for group in groups}.values())

    def _close_all(self, nodes: Iterable[Any]) -> None:
        for group in self._groups(nodes):
            if group[0] in self._open:
                self._close(self._open[group[0]])

    def _close_finished(self) -> None:
        """Close the groups that can't grow.

        Left open, one would keep its operands alive, and let them leave the cache.
        """
        for group in self._groups(self._open):
            users = (user for node in group for user in node.users if user not in self._open)
            if not any(self._reasons[user] is None and not _is_kind(user, VIEWS) for user in users):
                self._close_all(group[:1])

    def _join(self, node: Any) -> None:
        operands = node.all_input_nodes
        is_full = sum(map(len, self._groups(operands))) >= _MOST_MEMBERS
        if is_full and node.target is not operator.getitem:
            self._close_all(operands)  # The last of them may take this node in.
        is_plain_view = _is_kind(node, VIEWS) and node.args[0] not in self._open
        if node in self._seen or is_plain_view or _is_constant(node):
            return
        groups = self._groups(operands)
        group = max(groups, key=len, default=[])
        for member in (
            *(member for other in groups if other is not group for member in other),
            node,
        ):
            group.append(member)
            self._open[member] = group

    def _absorb(self, group: list[Any]) -> list[Any]:
        """Take in the later nodes that read the group, and whose operands are all there."""
        waiting = [user for node in group for user in node.users]
        while waiting:
            node, size = waiting.pop(), len(self._open[group[0]])
            if node in self._seen or self._reasons[node] is not None:
                continue
            operands = node.all_input_nodes
            fits = size + sum(map(len, self._groups(operands))) < _MOST_MEMBERS
            is_ready = self._is_pure and fits and self._seen.issuperset(operands)
            if is_ready or node.target is operator.getitem:
                self._take(node)
                waiting += node.users
        return self._open[group[0]]

    def _close(self, group: list[Any]) -> None:
        members = sorted(self._absorb(group), key=self._places.__getitem__)
        inside, escaping = set(members), set()
        for node in reversed(members):
            del self._open[node]
            if any(
                user not in inside or (user in escaping and _is_kind(user, VIEWS))
                for user in node.users
            ):
                escaping.add(node)
        results = [
            member for member in members if member in escaping and not _is_kind(member, VIEWS)
        ]
        members = self._needed_for(results, inside)
        if all(_is_kind(member, VIEWS) or _is_kind(member, COPIES) for member in members):
            for node in results:
                self._need(node)
            return

        program, inputs = program_of(members, results)
        layouts = [layout for node in results if (layout := Result.of(value_of(node)))]
        key = repr((program, layouts, self._precision))
        call = _calls.setdefault(key, FusedCall(program, layouts, self._precision))
        made = self.graph.call_function(call, tuple(map(self._need, inputs)))
        for place, node in enumerate(results):
            self._note(node, self.graph.call_function(operator.getitem, (made, place)))
        self.kernel_count += 1
        self.fused.update(
            _name(member) for member in members if member.target is not operator.getitem
        )

    def _needed_for(self, results: list[Any], inside: set[Any]) -> list[Any]:
        needed, waiting = set(), list(results)
        while waiting:
            if (node := waiting.pop()) not in needed:
                needed.add(node)
                waiting += [
                    operand
                    for operand in node.all_input_nodes
                    if operand in inside
                    or (self._reasons[operand] is None and _is_constant(operand))
                ]
        return sorted(needed, key=self._places.__getitem__)

    def _need(self, node: Any) -> Any:
        self._close_all([node])
        if node not in self._made:
            self._copy(node)
        return self._made[node]

    def _copy(self, node: Any) -> None:
        self._note(node, self.graph.node_copy(node, self._need))
        if _computes(node):
            reason = self._reasons[node]
            self.left[_name(node), "only a copy" if reason is None else reason] += 1

    def _note(self, node: Any, made: Any) -> None:
        self._made[node] = made
        tensor = value_of(node)
        if node.op == "placeholder" and isinstance(tensor, torch.Tensor) and not tensor.is_nested:
            for axis, size in enumerate(tensor.shape):
                self._sizes.setdefault(str(size), (made, axis))


def _name(node: Any) -> str:
    name = str(getattr(node.target, "overloadpacket", None) or node.target.__name__)
    return name.removeprefix("aten.")
