"""What all repairs have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tilewise.npu.graph.builder import Names
from tilewise.npu.graph.editing import drop_unread
from tilewise.npu.graph.values import all_values, operands
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.report import Rewrite


class WorkingCopy:
    """A copy of a model that shares its weights, with the twin of each node and value."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model.clone()
        self.names = Names(self.model)
        self._nodes = dict(zip(model.graph.all_nodes(), self.model.graph.all_nodes(), strict=True))
        self._values = dict(zip(all_values(model), all_values(self.model), strict=True))
        # What one repair has written and others can use, by any key.
        self.shared: dict[object, ir.Value] = {}

    def node(self, original: ir.Node) -> ir.Node:
        return self._nodes[original]

    def value(self, original: ir.Value) -> ir.Value:
        return self._values[original]


@dataclass(frozen=True, eq=False)
class Repair:
    """`apply` makes it, in a copy that may have any other repairs."""

    nodes: Sequence[ir.Node]
    strategy: str
    exact: bool
    apply: Callable[[WorkingCopy], None]
    notes: Sequence[str] = ()


def make_repairs(job: Legalization, repairs: Sequence[Repair]) -> tuple[ir.Model, list[Rewrite]]:
    """A copy of the job's model that has the repairs, and the report on each."""
    copy, rewrites = WorkingCopy(job.model), []
    read = [
        copy.value(value) for repair in repairs for node in repair.nodes for value in operands(node)
    ]
    for repair in repairs:
        before, scheme = copy.names.node_count, job.scheme(repair.nodes[-1])
        repair.apply(copy)
        rewrite = Rewrite(
            nodes=[str(node.name) for node in repair.nodes],
            ops=[node.op_type for node in repair.nodes],
            strategy=f"exact, {repair.strategy}" if repair.exact else repair.strategy,
            exact=repair.exact,
            quantize=scheme.activations,
            tolerance=job.tolerance(scheme),
            added_nodes=copy.names.node_count - before,
            error=0.0,
            error_floor=0.0,
            notes=list(repair.notes),
            repair=True,
        )
        rewrites.append(rewrite)
    # Only now, since a later repair may have needed what an earlier one left unread.
    for value in read:
        drop_unread(value)
    return copy.model, rewrites
