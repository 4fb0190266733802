"""Groups of element-wise nodes that together are one function of one tensor."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from tilewise.npu.check.constants import Folding, is_standard
from tilewise.npu.legalize.functions import (
    has_reference,
    holds_floats,
    operands,
    uniform_constant,
)

_MAX_NODES = 64


@dataclass(frozen=True)
class Chain:
    """Nodes in order. Only the last one's result is read from outside.

    With a `numerator`, the last node is a Div, and only its divisor is a function of `source`.
    """

    nodes: tuple[ir.Node, ...]
    source: ir.Value
    numerator: ir.Value | None = None

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


class ChainFinder:
    """Finds chains in a model that does not change meanwhile."""

    def __init__(self, model: ir.Model) -> None:
        self._folding = Folding(model)
        self._order = {node: index for index, node in enumerate(model.graph.all_nodes())}

    def around(self, node: ir.Node, lacking: Container[ir.Node]) -> list[Chain]:
        """The chains that could replace `node`: with the lacking nodes before it, then alone.

        A node that the target runs is taken in only where it lies between two that it lacks,
        or where the chain would not otherwise go from one float tensor to one float tensor.
        """
        last = self._float_end(node)
        found = [] if last is None else list(self._ending_at(last, self._varying_operands(last)))
        if not found and is_standard(node, "Div") and has_reference(node):
            numerator, divisor = operands(node)
            if holds_floats(divisor) and not self._folding.is_constant(divisor):
                found = [replace(c, numerator=numerator) for c in self._ending_at(node, [divisor])]
                found = [c for c in found if numerator.producer() not in c.nodes]
        found = [chain for chain in found if node in chain.nodes]
        if not found:
            return []
        longest = max(found, key=lambda chain: sum(member in lacking for member in chain.nodes))
        return list(dict.fromkeys([longest, found[0]]))

    def _float_end(self, node: ir.Node) -> ir.Node | None:
        """The node itself, or for a comparison the node that makes a number of it again."""
        while self._can_join(node):
            result = node.outputs[0]
            if holds_floats(result):
                return node
            if len(result.consumers()) != 1:
                break
            node = result.consumers()[0]
        return None

    def _ending_at(self, last: ir.Node, reads: list[ir.Value]) -> Iterator[Chain]:
        """Ever longer chains, found by taking in the latest node that is still read."""
        members = [last]
        needed = set(reads)
        while needed and len(members) <= _MAX_NODES:
            latest = max(needed, key=self._position)
            if len(needed) == 1 and latest.dtype == last.outputs[0].dtype:
                yield Chain(tuple(reversed(members)), latest)
            producer = latest.producer()
            if producer is None or producer.graph is not last.graph or not self._can_join(producer):
                return
            if latest.is_graph_output() or any(user not in members for user in latest.consumers()):
                return
            members.append(producer)
            needed = (needed - {latest}) | set(self._varying_operands(producer))

    def _can_join(self, node: ir.Node) -> bool:
        return has_reference(node) and all(
            uniform_constant(value) is not None
            for value in operands(node)
            if self._folding.is_constant(value)
        )

    def _varying_operands(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in operands(node) if not self._folding.is_constant(value)]

    def _position(self, value: ir.Value) -> int:
        producer = value.producer()
        return -1 if producer is None else self._order[producer]
