"""Groups of element-wise nodes that together are one function of one tensor, and that function."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tilewise.npu.fitting.curve import scattered
from tilewise.npu.graph.constants import (
    Folding,
    constant_scalar,
    is_standard,
    uniform_constant,
)
from tilewise.npu.graph.reference import chain_function, has_reference
from tilewise.npu.graph.values import holds_floats, operands
from tilewise.npu.quantize.calibration import Observed, Range

_MAX_NODES = 64
# How far past a chain to look for nodes that magnify its error.
_NODES_ONWARD = 12
_PROBES = 512
_BOUNDS: dict[str, Range] = {
    **dict.fromkeys(("Relu", "Abs", "Exp", "Sqrt", "Softplus"), (0.0, math.inf)),
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Sin", "Cos", "Erf", "Softsign"), (-1.0, 1.0)),
}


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

    @property
    def ends(self) -> list[ir.Value]:
        """The tensors whose ranges an approximation of the chain needs."""
        quotient = operands(self.nodes[-1]) if self.numerator is not None else []
        return [self.source, self.output, *quotient]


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

    def onward(self, chain: Chain) -> Iterator[Chain]:
        """Chains that hold this one and go on after it, in the order of their last nodes."""
        reached = list(chain.output.consumers())
        for _ in range(_NODES_ONWARD if chain.numerator is None else 0):
            reached = [
                it for it in reached if it.graph is chain.output.graph and self._can_join(it)
            ]
            if not reached:
                return
            last = min(reached, key=self._order.__getitem__)
            reached = [it for it in (*reached, *last.outputs[0].consumers()) if it is not last]
            longer = self._ending_at(last, self._varying_operands(last))
            whole = next((it for it in longer if set(chain.nodes) <= set(it.nodes)), None)
            if whole is not None and holds_floats(whole.output):
                yield whole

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


def magnification(
    chain: Chain, longer: Chain, seen: Mapping[ir.Value, Observed], error: float
) -> float:
    """How many times larger an error of the chain is at the end of the longer one.

    Each error is a fraction of its own tensor's range.
    """
    if any(value not in seen for value in (chain.output, longer.source, longer.output)):
        return 1.0
    inner, outer = (np.ptp([0.0, *seen[it.output].range]) for it in (chain, longer))
    x = scattered(*seen[longer.source].range, _PROBES)
    true, *moved = (
        chain_function(longer.nodes, longer.source, {chain.output: sign * error * inner})(x)
        for sign in (0, -1, 1)
    )
    with np.errstate(all="ignore"):
        change = np.abs(np.clip(moved, *seen[longer.output].range) - true)
        return float(np.nan_to_num(np.fmax.reduce(change, None) / (error * outer), nan=1.0))


def bounds_of(value: ir.Value) -> Range:
    """What the node before it keeps the value within."""
    node = value.producer()
    if node is None or not is_standard(node):
        return -math.inf, math.inf
    if node.op_type == "Clip":
        given = [constant_scalar(it) for it in (*node.inputs, None, None)[1:3]]
        low = node.attributes.get_float("min", -math.inf) if given[0] is None else given[0]
        high = node.attributes.get_float("max", math.inf) if given[1] is None else given[1]
        return low, high
    return _BOUNDS.get(node.op_type, (-math.inf, math.inf))
