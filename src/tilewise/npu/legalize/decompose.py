"""Rewrites that give the same result in float, up to rounding."""

from dataclasses import dataclass

import onnx_ir as ir

from tilewise.npu.check.constants import is_standard
from tilewise.npu.check.patterns import Match, gelu_around
from tilewise.npu.check.placement import place
from tilewise.npu.legalize.building import Names, outside_values, replace_nodes
from tilewise.npu.legalize.exact_activations import fused_gelu
from tilewise.npu.legalize.exact_builder import Builder, NotApplicableError, detach
from tilewise.npu.legalize.exact_rules import RULES
from tilewise.targets.deployment import Deployment


@dataclass(frozen=True)
class Decomposition:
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
        return [value for value in outside_values(self.added) if value.graph is not None]

    def make_names_unique(self, names: Names) -> None:
        constants = [value for value in outside_values(self.added) if value.graph is None]
        results = [node.outputs[0] for node in self.added]
        for node in self.added:
            node.name = names.fresh(str(node.name))
        for value in (*constants, *results):
            value.name = names.fresh(str(value.name))

    def apply(self) -> None:
        replace_nodes(self.nodes, self.added)

    def discard(self) -> None:
        detach(self.added)


def decompose(node: ir.Node, deployment: Deployment) -> Decomposition | None:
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
    return Decomposition((node,), f"{node.op_type}: {rule.strategy}", tuple(builder.nodes))


def _rewrite_gelu(gelu: Match, builder: Builder) -> Decomposition:
    try:
        builder.op("Gelu", gelu.values["x"])
        strategy = "Erf pattern as Gelu"
    except NotApplicableError:
        fused_gelu(builder, gelu.values["x"])
        strategy = "Erf pattern in the form that the toolchain fuses"
    return Decomposition(gelu.nodes, strategy, tuple(builder.nodes))


def rewrite_exactly(model: ir.Model, deployment: Deployment) -> list[Decomposition]:
    """Apply every exact rewrite that removes a problem."""
    rewrites = []
    for placement in place(model, deployment):
        if placement.verdict.is_problem and placement.node.graph is not None:
            rewrite = decompose(placement.node, deployment)
            if rewrite is not None:
                rewrite.apply()
                rewrites.append(rewrite)
    return rewrites
