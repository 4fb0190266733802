"""What could replace the nodes that a target lacks.

Nothing here changes the model. A choice of proposals is applied to a copy, so to withdraw one is
only to leave it out of the next copy.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from tilewise.npu.graph.editing import replace_nodes
from tilewise.npu.graph.values import all_values, outside_values
from tilewise.npu.legalize.report import Rewrite


class RefusalError(Exception):
    """Why a node stays, and what the user can do."""

    def __init__(self, reason: str = "", fix: str = "") -> None:
        self.reason, self.fix = reason, fix


class Edit:
    """`added` in the place of `nodes`. The last node of each gives the result, under its name.

    `added` are in no graph, have names from `job.names`, and read the model's values or constants
    of their own. They are taken over, and no longer count as readers of the model's values.

    `tidy` gets the copies of `added` once all edits are in a copy of the model, and may change
    their neighbours too, as by folding a scale into a Conv. A tensor whose values it changes must
    get a new name, since ranges and scales go by name.

    `warnings` reach the user if the edit is chosen.
    """

    def __init__(
        self,
        nodes: Sequence[ir.Node],
        added: Sequence[ir.Node],
        rewrite: Rewrite,
        tidy: Callable[[list[ir.Node]], None] | None = None,
        warnings: Sequence[str] = (),
    ) -> None:
        self.nodes, self.added, self.rewrite, self.tidy = tuple(nodes), tuple(added), rewrite, tidy
        self.warnings = list(warnings)
        self._operands = [tuple(node.inputs) for node in added]
        read = outside_values(added)
        self.inputs = [value for value in read if value.graph is not None]
        self._constants = [value for value in read if value.graph is None]
        for node in added:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)

    def copy_added(self, values: Mapping[ir.Value, ir.Value]) -> list[ir.Node]:
        """New nodes like `added`, which read `values` in the place of `inputs`."""
        own = {value: _like(value) for value in self._constants}
        copies = []
        for node, operands in zip(self.added, self._operands, strict=True):
            inputs = [None if it is None else own.get(it) or values[it] for it in operands]
            own.update((value, _like(value)) for value in node.outputs)
            copy = ir.Node(
                node.domain,
                node.op_type,
                inputs,
                list(node.attributes.values()),
                outputs=[own[value] for value in node.outputs],
                version=node.version,
                name=node.name,
            )
            copies.append(copy)
        return copies


@dataclass(frozen=True, eq=False)
class Proposal:
    """One way to treat a site: edits that share no node, and why any of its nodes stay."""

    edits: Sequence[Edit]
    refusals: Mapping[ir.Node, RefusalError] = field(default_factory=dict)

    @cached_property
    def nodes(self) -> set[ir.Node]:
        return {node for edit in self.edits for node in edit.nodes}


@dataclass(eq=False)
class RewriteSite:
    """Nodes that the target lacks and that stand or fall together. No two sites share one.

    `proposals` are all allowed by the options, and the first is the one to prefer at equal cost.
    `finer` gives ever more accurate ones, and is drawn on only if the site is to blame for a loss.
    Proposals may take in neighbours, but two that take in the same node are never both chosen.
    With no proposal, `refusal` says why.
    """

    nodes: Sequence[ir.Node]
    proposals: list[Proposal]
    finer: Iterator[Proposal] = field(default_factory=lambda: iter(()))
    refusal: RefusalError = field(default_factory=RefusalError)


def apply_edits(model: ir.Model, edits: Iterable[Edit]) -> ir.Model:
    """A copy of the model with the edits in it. It shares the weights."""
    copy = model.clone()
    values = dict(zip(all_values(model), all_values(copy), strict=True))
    nodes = dict(zip(model.graph.all_nodes(), copy.graph.all_nodes(), strict=True))
    # Every new node reads its inputs before any is replaced, so that it is rewired with the rest.
    copies = {edit: edit.copy_added(values) for edit in edits}
    for edit, added in copies.items():
        replace_nodes([nodes[node] for node in edit.nodes], added)
    for edit, added in copies.items():
        if edit.tidy is not None:
            edit.tidy(added)
    return copy


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(
        name=value.name,
        type=None if value.dtype is None else ir.TensorType(value.dtype),
        shape=None if value.shape is None else value.shape.copy(),
        const_value=value.const_value,
    )
