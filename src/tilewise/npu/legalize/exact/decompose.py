"""A node that the target lacks, written with ops that it runs: the same in float, but for rounding.

The identities stand in the op records, and for ops that only ONNX has, in `onnx.operators`.
"""

from dataclasses import dataclass
from itertools import count

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import opset_of
from tilewise.npu.graph.builder import Names, NodeBuilder
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.editing import detach
from tilewise.npu.graph.values import outside_values
from tilewise.npu.legalize.exact.identities import Identities
from tilewise.npu.patterns.spellings import gelu_around
from tilewise.ops.definitions import NotApplicableError
from tilewise.targets.deployment import Deployment


@dataclass(frozen=True)
class Decomposition:
    """A proposal to put `added` in the place of `nodes`. Make it an edit, or discard it."""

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

    def discard(self) -> None:
        detach(self.added)


def decompose(node: ir.Node, deployment: Deployment) -> Decomposition | None:
    """A way to compute the node from ops that the target runs, if there is one."""
    if not is_standard(node):
        return None
    numbers = count(1)
    build = NodeBuilder(
        opset_of(node), lambda kind: f"{node.name}/{kind}_{next(numbers)}", lambda it: f"{it}_out"
    )
    identities = Identities(build, deployment)
    nodes: tuple[ir.Node, ...] = (node,)
    try:
        if (gelu := gelu_around(node)) is not None:
            nodes, strategy = gelu.nodes, identities.respell_gelu(gelu.values["x"])
        else:
            definition, result = identities.expand(node)
            strategy = f"{node.op_type}: {definition.strategy}"
            if not identities.nodes:
                identities.write("Identity", result)
    except NotApplicableError:
        detach(identities.nodes)
        return None
    return Decomposition(nodes, strategy, tuple(identities.nodes))
