"""Rewriting a graph of ATen ops, so that each connected group that we can fuse is one call.

Nodes are taken in order. One that we can fuse joins the open groups of its operands, and any other
closes them. So no group needs its own result, and PyTorch's ops keep their order, as seeds need.
A group fills new tensors, dead ones and updated arguments. Views of those are made outside it, and
alias as they should.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch

from tilewise.frontends.torch.admission import Admission
from tilewise.frontends.torch.costs import ONLY_A_COPY, why_not_worth_it
from tilewise.frontends.torch.lowering import CHECKING, VIEWS, op_name, rule_name
from tilewise.frontends.torch.memory import PRODUCTS, Aliases, base_of, is_view, lie_alike
from tilewise.frontends.torch.program import program_of, value_of
from tilewise.frontends.torch.running import FusedCall, why_not_tensor
from tilewise.frontends.torch.updates import after, move_updates
from tilewise.frontends.torch.writing import Writer
from tilewise.interop.torch import compat
from tilewise.ops.registry import Precision

aten = torch.ops.aten

# Compiling takes longer than in proportion, and more values than these don't stay in registers.
_MOST_MEMBERS = 200

_kernels: WeakValueDictionary[str, Callable[..., Any]] = WeakValueDictionary()


def _is_kind(node: Any, kind: set[str]) -> bool:
    return rule_name((node.args[0] if node.target is operator.getitem else node).target) in kind


def _computes(node: Any) -> bool:
    is_op = node.op == "call_function" and node.target not in (operator.getitem, after)
    gives_tensors = isinstance(value_of(node), torch.Tensor | tuple | list)
    return is_op and gives_tensors and not _is_kind(node, VIEWS)


def _is_op(node: Any) -> bool:
    return node.target is not operator.getitem


def _is_constant(node: Any) -> bool:
    """Whether the node reads no tensor, so that each group that needs it makes its own."""
    reads = any(isinstance(value_of(operand), torch.Tensor) for operand in node.all_input_nodes)
    return not reads and node.target is not operator.getitem


def _stays_in_place(node: Any) -> bool:
    """Whether each element of the node's result comes from the same place in its operands."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in (
        aten._to_copy.default,
        torch.ops.prims.convert_element_type.default,
    )


def _keeps_rows(node: Any) -> bool:
    """Whether it moves no element, but may combine those of a row."""
    is_reduction = torch.Tag.reduction in getattr(node.target, "tags", ())
    is_norm = node.target in (aten._softmax.default, aten.native_layer_norm.default)
    return is_reduction or is_norm or not _is_op(node) or _stays_in_place(node)


class Fusion:
    """`graph` is the result. `fused` counts ops by name, and `left` by name and reason."""

    def __init__(self, original: Any, precision: Precision, is_backward: bool) -> None:
        self.kernel_count = 0
        self.fused: Counter[str] = Counter()
        self.left: Counter[tuple[str, str]] = Counter()
        self._precision = precision
        # What a backward graph gets may overlap in ways that nothing has checked.
        updates = None if is_backward else move_updates(original)
        self._updates = updates or {}
        self._is_pure = updates is not None or not any(
            compat.mutates(node.target) for node in original.nodes
        )
        self._writer, self._aliases = Writer(original), Aliases(original)
        self.graph = self._writer.graph
        admission = Admission(self._writer, self._updates)
        self._places = {node: place for place, node in enumerate(original.nodes)}
        self._reasons: dict[Any, str | None] = {}
        for node in self._places:
            is_part = node.target is operator.getitem and self._reasons[node.args[0]] is None
            self._reasons[node] = None if is_part else admission.why_not(node)
        # Each node that has been seen is in one of these, or else is made when it is first needed.
        self._made: dict[Any, Any] = dict(self._writer.arguments)
        self._open: dict[Any, list[Any]] = {}
        self._seen: set[Any] = set(self._made)
        # The nodes whose memory is their own, and lies as it was traced.
        self._owners: set[Any] = set()
        for node in self._places:
            if node not in self._seen:
                self._take(node)

    def _take(self, node: Any) -> None:
        """Fuse or copy one node.

        It counts as seen only afterwards, or a group that it closes would take in its users.
        """
        if self._reasons[node] is None:
            self._join(node)
        elif node.target is aten.sym_size.int and self._writer.knows([value_of(node)]):
            # Asking the tensor itself would close its group.
            self._made[node] = self._writer.number(value_of(node))
        else:
            if _computes(node):
                self._close_finished()
            if compat.mutates(node.target) or node.op == "output":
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
        operands = [*node.all_input_nodes, *self._updates.get(node, ())]
        self._keep_checks_from_updates(node, operands)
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

    def _keep_checks_from_updates(self, node: Any, operands: list[Any]) -> None:
        """An index is found to be wrong when its kernel has run, and no update may precede that."""
        if node in self._updates:
            self._close_all([member for member in self._open if _is_kind(member, CHECKING)])
        elif self._updates:
            members = [node, *(member for group in self._groups(operands) for member in group)]
            if any(_is_kind(member, CHECKING) for member in members):
                self._close_all([member for member in members if member in self._updates])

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
            if is_ready and self._updates:
                is_ready = self._may_come_early(node, self._open[group[0]])
            if is_ready or node.target is operator.getitem:
                self._take(node)
                waiting += node.users
        return self._open[group[0]]

    def _may_come_early(self, node: Any, group: list[Any]) -> bool:
        """An update must wait for its turn, and so must what it stores."""
        if any(one in self._updates for one in (node, *node.users)):
            return False
        others = (member for other in self._groups(node.all_input_nodes) for member in other)
        members = [node, *group, *others]
        has_checks = any(_is_kind(member, CHECKING) for member in members)
        return not (has_checks and any(member in self._updates for member in members))

    def _close(self, group: list[Any]) -> None:
        members = sorted(self._absorb(group), key=self._places.__getitem__)
        inside, escaping = set(members), set()
        for node in reversed(members):
            del self._open[node]
            if node in self._updates or any(
                user not in inside or (user in escaping and _is_kind(user, VIEWS))
                for user in node.users
            ):
                escaping.add(node)
        results = [
            member for member in members if member in escaping and not _is_kind(member, VIEWS)
        ]
        if not results:
            return
        needed = self._needed_for(results, inside)
        if reason := why_not_worth_it(needed, self._precision):
            self._reasons |= {node: reason for node in needed if _computes(node) and node in inside}
            for node in needed:
                if _computes(node) and node in inside:
                    self._need(node)
            for node in results:
                self._need(node)
        else:
            self._call_kernel(needed, results, inside)

    def _call_kernel(self, members: list[Any], results: list[Any], inside: set[Any]) -> None:
        targets = {node: node.args[0] for node in results if node in self._updates}
        targets |= self._dead_operands(members, results, inside)
        members = self._needed_for(results, inside, set(targets.values()))
        program, inputs = program_of(members, results)
        written = {alias for target in targets.values() for alias in self._aliases.of(target)}
        shared = [
            place
            for place, node in enumerate((*inputs, *(targets.get(node) for node in results)))
            if node in written
        ]
        key = repr((program, shared, self._precision))
        if (kernel := _kernels.get(key)) is None:
            kernel = _kernels[key] = FusedCall(program, shared, self._precision).function()

        writer, count = self._writer, len(program.operands)
        operands = [self._need(node) for node in inputs[:count]]
        operands += [writer.ruler(value_of(node), self._need(node)) for node in inputs[count:]]
        out = [
            self._need(targets[node]) if node in targets else writer.new(value_of(node))
            for node in results
        ]
        writer.call(kernel, tuple(operands), tuple(out))
        self._made.update(zip(results, out, strict=True))
        self._owners.update(node for node in results if node not in self._updates)
        self.kernel_count += 1
        self.fused.update(op_name(node.target) for node in members if _is_op(node))

    def _dead_operands(
        self, members: list[Any], results: list[Any], inside: set[Any]
    ) -> dict[Any, Any]:
        """For some results, an operand that nothing needs any more, and whose memory they take.

        Only where no element is read after its place is written, which would cost a copy.
        """
        own = [node for node in members if node in inside]
        if not self._is_pure or any(_is_kind(node, CHECKING) for node in own):
            return {}
        shapes = {str(getattr(value_of(node), "shape", None)) for node in results}
        is_one_loop = len(shapes) == 1 and all(map(_stays_in_place, own))
        if not is_one_loop and (len(results) > 1 or not all(map(_keeps_rows, own))):
            return {}
        operands = {
            operand: None
            for node in own
            for operand in node.all_input_nodes
            if operand not in inside
        }
        dead = [operand for operand in operands if self._dies_in(operand, operands, inside)]
        taken = {}
        for result in (node for node in results if node not in self._updates):
            if operand := next((node for node in dead if lie_alike(node, result)), None):
                dead.remove(operand)
                taken[result] = operand
        return taken

    def _dies_in(self, operand: Any, operands: Iterable[Any], inside: set[Any]) -> bool:
        base = base_of(operand)
        if base not in self._owners or not torch.is_tensor(value_of(operand)):
            return False
        aliases = self._aliases.of(base)
        if sum(other in aliases for other in operands) > 1:
            return False
        is_whole = str(value_of(base).numel()) == str(value_of(operand).numel())
        return is_whole and all(
            reader in inside or is_view(reader) or self._has_run(reader)
            for reader in self._aliases.readers(base)
        )

    def _has_run(self, node: Any) -> bool:
        """Whether it is done with its operands. An op that is not PyTorch's own may keep one."""
        if self._reasons[node] is None:
            return node in self._seen and node not in self._open
        return node in self._made and getattr(node.target, "namespace", None) == "aten"

    def _needed_for(
        self, results: list[Any], inside: set[Any], unfolded: Iterable[Any] = ()
    ) -> list[Any]:
        needed, waiting = set(), list(results)
        while waiting:
            if (node := waiting.pop()) not in needed:
                needed.add(node)
                waiting += [
                    operand
                    for operand in node.all_input_nodes
                    if operand in inside or (operand not in unfolded and self._is_folded(operand))
                ]
        return sorted(needed, key=self._places.__getitem__)

    def _is_folded(self, node: Any) -> bool:
        """Whether each kernel that reads the node makes its own: a constant, or a view."""
        if self._reasons[node] is not None:
            return False
        if not _is_kind(node, VIEWS):
            return _is_constant(node)
        # A symbolic size would cost a ruler, which takes as long as the view.
        return len((node.args[0] if node.target is operator.getitem else node).all_input_nodes) == 1

    def _need(self, node: Any) -> Any:
        self._close_all([node])
        if node not in self._made:
            self._copy(node)
        return self._made[node]

    def _copy(self, node: Any) -> None:
        if (base := self._owner_under(node)) is not None:
            self._made[node] = self._writer.view(self._made[base], value_of(node))
            return
        self._made[node] = self._writer.copy(node, self._need)
        tensors = filter(torch.is_tensor, map(value_of, node.all_input_nodes))
        if node.target in PRODUCTS and not any(map(why_not_tensor, tensors)):
            self._owners.add(node)
        if _computes(node):
            reason = self._reasons[node]
            self.left[op_name(node.target), ONLY_A_COPY if reason is None else reason] += 1

    def _owner_under(self, view: Any) -> Any:
        """The tensor of which the node is a plain view, if one step can make that view."""
        tensor, node = value_of(view), view
        while self._reasons[node] is None and _is_kind(node, VIEWS):
            node = node.args[0]
        if node is view or not torch.is_tensor(tensor) or not self._is_pure:
            return None
        self._need(node)
        if node not in self._owners or not self._writer.knows_layout(tensor):
            return None
        # Autograd must know of the views that the caller gets.
        is_result = any(reader.op == "output" for reader in self._aliases.readers(node))
        return None if is_result else node
