"""What `legalize` can rewrite, as far as that can be told with no data. `check` advises by this."""

from functools import cached_property

import onnx_ir as ir

from tilewise.npu.check.arguments import at_rank
from tilewise.npu.graph.values import sizes_of
from tilewise.npu.legalize.compound.angles import find_angles
from tilewise.npu.legalize.exact.decompose import decompose
from tilewise.npu.legalize.fitted.approximations import obstacle_to_a_fit
from tilewise.npu.legalize.fitted.chains import ChainFinder
from tilewise.npu.legalize.structural.drafting import Drafter
from tilewise.npu.patterns.norms import find_norms
from tilewise.npu.patterns.softmax import find_softmaxes
from tilewise.targets.deployment import Deployment

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class Rewritable:
    """Of a model that does not change meanwhile."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._chains = ChainFinder(model)
        self._drafters: dict[frozenset[str], Drafter] = {}

    def covers(self, node: ir.Node, deployment: Deployment) -> bool:
        """Whether a rewrite of the node will be proposed. Its accuracy is for the data to show."""
        if node in self._compounds:
            x, needed = self._compounds[node]
            return x.dtype in _FLOATS and all(
                deployment.runs(op, at_rank(len(sizes_of(x)))) for op in needed
            )
        if self._drafter(deployment).covers(node):
            return True
        if (decomposition := decompose(node, deployment)) is not None:
            decomposition.discard()
            return True
        # Every fit scales its input, by one of these.
        chains = self._chains.around(node, ()) if any(map(deployment.runs, ("Conv", "Mul"))) else []
        return any(obstacle_to_a_fit(chain, deployment) is None for chain in chains)

    def _drafter(self, deployment: Deployment) -> Drafter:
        if deployment.avoid not in self._drafters:
            self._drafters[deployment.avoid] = Drafter(self._model, deployment)
        return self._drafters[deployment.avoid]

    @cached_property
    def _compounds(self) -> dict[ir.Node, tuple[ir.Value, tuple[str, ...]]]:
        """For each node of a compound, its input and the ops that every recipe for it needs."""
        nodes = list(self._model.graph.all_nodes())
        found = [
            *((angle.nodes, angle.x, ("Add", "Mul")) for angle in find_angles(nodes)),
            *((each.nodes, each.x, ("Sub", "ReduceSum")) for each in find_softmaxes(nodes)),
            *((norm.nodes, norm.x, ("Mul", "ReduceMean")) for norm in find_norms(nodes, {})),
        ]
        return {node: (x, needed) for members, x, needed in found for node in members}
