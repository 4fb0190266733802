"""Rewrites that give the same result in float, up to rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tilewise.npu.check.constants import is_standard
from tilewise.npu.check.patterns import Match, gelu_around
from tilewise.npu.check.placement import place
from tilewise.npu.legalize.building import Names
from tilewise.npu.legalize.exact_activations import fused_gelu
from tilewise.npu.legalize.exact_builder import Builder, NotApplicableError, detach
from tilewise.npu.legalize.exact_opset import fit_opset
from tilewise.npu.legalize.exact_rules import RULES
from tilewise.targets.deployment import Deployment

__all__ = ["ExactRewrite", "exact_rewrite", "fit_opset", "replace_nodes", "rewrite_exactly"]


@dataclass(frozen=True)
class ExactRewrite:
    """A proposal to put `added` in the place of `nodes`. Apply or discard it before the next."""

    nodes: tuple[ir.Node, ...]
    strategy: str
    added: tuple[ir.Node, ...]

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def new_output(self) -> ir.Value:
        return self.added[-1].outputs[0]

    @property
    def inputs(self) -> list[ir.Value]:
        """The model's values that the new nodes read."""
        return [value for value in _outside_values(self.added) if value.graph is not None]

    def make_names_unique(self, names: Names) -> None:
        constants = [value for value in _outside_values(self.added) if value.graph is None]
        results = [node.outputs[0] for node in self.added]
        for node in self.added:
            node.name = names.fresh(str(node.name))
        for value in (*constants, *results):
            value.name = names.fresh(str(value.name))

    def apply(self) -> None:
        replace_nodes(self.nodes, self.added)

    def discard(self) -> None:
        detach(self.added)


def replace_nodes(nodes: Sequence[ir.Node], added: Sequence[ir.Node]) -> None:
    """Put `added` in the graph. The last node of each gives the result, which keeps its name."""
    last = nodes[-1]
    assert last.graph is not None
    for value in _outside_values(added):
        if value.graph is None:
            last.graph.register_initializer(value)
    read = [value for node in nodes for value in node.inputs if value is not None]
    ir.convenience.replace_nodes_and_values(
        last.graph, last, [], added, last.outputs[:1], added[-1].outputs[:1]
    )
    for node in reversed(nodes):
        _remove(node)
    for value in read:
        _drop_unused_constant(value)


def _outside_values(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    own = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    return [value for value in read if value is not None and value not in own]


def exact_rewrite(node: ir.Node, deployment: Deployment) -> ExactRewrite | None:
    """A way to compute the node from ops that the target runs, if there is one."""
    if not is_standard(node):
        return None
    builder = Builder(node, deployment, RULES)
    try:
        if (gelu := gelu_around(node)) is not None:
            return _rewrite_gelu(gelu, builder)
        rule, result = builder.expand(node)
        if not builder.nodes:
            builder.op("Identity", result)
    except NotApplicableError:
        detach(builder.nodes)
        return None
    return ExactRewrite((node,), f"{node.op_type}: {rule.strategy}", tuple(builder.nodes))


def _rewrite_gelu(gelu: Match, builder: Builder) -> ExactRewrite:
    try:
        builder.op("Gelu", gelu.values["x"])
        strategy = "Erf pattern as Gelu"
    except NotApplicableError:
        fused_gelu(builder, gelu.values["x"])
        strategy = "Erf pattern in the form that the toolchain fuses"
    return ExactRewrite(gelu.nodes, strategy, tuple(builder.nodes))


def rewrite_exactly(model: ir.Model, deployment: Deployment) -> list[ExactRewrite]:
    """Apply every exact rewrite that removes a problem."""
    rewrites = []
    for placement in place(model, deployment):
        if placement.verdict.is_problem and placement.node.graph is not None:
            rewrite = exact_rewrite(placement.node, deployment)
            if rewrite is not None:
                rewrite.apply()
                rewrites.append(rewrite)
    return rewrites


def _remove(node: ir.Node) -> None:
    if node.graph is not None:
        node.graph.remove(node, safe=True)


def _drop_unused_constant(value: ir.Value) -> None:
    if value.uses() or value.is_graph_output() or value.is_graph_input():
        return
    producer = value.producer()
    if producer is not None and is_standard(producer, "Constant"):
        _remove(producer)
    elif value.is_initializer() and value.graph is not None:
        del value.graph.initializers[str(value.name)]
