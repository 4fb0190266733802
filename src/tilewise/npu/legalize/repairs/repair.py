"""What all repairs have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.builder import Names
from tilewise.npu.graph.constants import constant_value, is_standard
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

    def initializer(
        self, stem: str, dtype: ir.DataType, sizes: Sequence[int], make: Callable[[], Array]
    ) -> ir.Value:
        """It is made only while the model is written, so weights are never held twice."""
        name, shape = self.names.fresh(stem), ir.Shape(sizes)
        tensor = ir.LazyTensor(lambda: ir.tensor(make()), dtype, shape, name=name)
        value = ir.val(name, dtype, shape, const_value=tensor)
        self.model.graph.register_initializer(value)
        return value


@dataclass(frozen=True, eq=False)
class Repair:
    """`apply` makes it, in a copy that may have any other repairs.

    One that `replaces` the nodes that others change is made after those. One that `is_sure` needs
    no trial of its gain, since it takes a node off the CPU or can only gain.
    """

    nodes: Sequence[ir.Node]
    strategy: str
    exact: bool
    apply: Callable[[WorkingCopy], None]
    notes: Sequence[str] = ()
    replaces: bool = False
    is_sure: bool = False


def is_stored(value: ir.Value | None) -> bool:
    """Whether it holds weights that no caller can replace."""
    while value and (node := value.producer()) and is_standard(node, "Transpose", "Identity"):
        value = node.inputs[0]
    if value is None or value.is_graph_input():
        return False
    return value.const_value is not None or constant_value(value) is not None


def make_repairs(job: Legalization, repairs: Sequence[Repair]) -> tuple[ir.Model, list[Rewrite]]:
    """A copy of the job's model that has the repairs, and the report on each."""
    copy, rewrites = WorkingCopy(job.model), []
    read = [
        copy.value(value) for repair in repairs for node in repair.nodes for value in operands(node)
    ]
    for repair in sorted(repairs, key=lambda each: each.replaces):
        if repair.replaces and copy.node(repair.nodes[-1]).graph is None:
            continue  # Another repair has taken it in.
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
