"""Write a rewrite that is made of exact ops, with fits for the functions that the target lacks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from tilewise.frontends.onnx.loader import annotate
from tilewise.npu.check.arguments import at_rank
from tilewise.npu.check.placement import fused_groups, place
from tilewise.npu.fitting.approximation import Approximation
from tilewise.npu.fitting.curve import Function
from tilewise.npu.fitting.search import Miss, approximate, most_accurate
from tilewise.npu.fitting.task import Task
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.editing import detach
from tilewise.npu.graph.values import outside_values
from tilewise.npu.legalize.exact.identities import Identities
from tilewise.npu.legalize.fitted.approximations import plot_of
from tilewise.npu.legalize.fitted.emit import (
    FITTING_OPS,
    ConvLayout,
    choose_layout,
    emit,
    multiply_adds,
    offered_ops,
)
from tilewise.npu.legalize.fitted.tidying import tidy_around
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit, RefusalError
from tilewise.npu.legalize.report import Rewrite
from tilewise.npu.quantize.calibration import Observed, Range
from tilewise.npu.quantize.schemes import element_bytes
from tilewise.ops.definitions import NotApplicableError

# Gives what calibration saw of a compound's probes, in their order.
Statistics: TypeAlias = Callable[[], Sequence[Observed]]
# Writes one way to compute a compound, and says what that is.
Recipe: TypeAlias = Callable[["Draft"], str]


class Compound(Protocol):
    @property
    def nodes(self) -> Sequence[ir.Node]:
        """In order. Only the last one's result is read from outside."""

    @property
    def inputs(self) -> Sequence[ir.Value]:
        """The tensors that vary."""

    def probes(self, build: NodeBuilder, *inputs: ir.Value) -> list[ir.Value]:
        """Nodes for the inner tensors whose ranges the fits need."""

    def exact_recipes(self, job: Legalization) -> Iterator[Recipe]: ...

    def fitted_recipes(self, job: Legalization, statistics: Statistics) -> Iterator[Recipe]: ...


class Draft:
    """One recipe on its way to an edit: its nodes, which are in `build`, and its fits.

    Anything that the target can't run raises `NotApplicableError`.
    """

    def __init__(self, compound: Compound, job: Legalization) -> None:
        self._compound, self._job = compound, job
        last = compound.nodes[-1]
        self._deployment = job.deployment.at(last.name)
        self.scheme, self.runs = job.scheme(last, FITTING_OPS), self._deployment.runs
        dtype = compound.inputs[0].dtype
        assert dtype is not None
        self.build, self.dtype = job.names.builder(None, str(last.name), dtype), dtype.numpy()
        self._identities = Identities(self.build, self._deployment)
        self._fits: list[Approximation] = []
        self._macs = 0
        self.is_exact = True

    def has(self, op_type: str) -> bool:
        rank = len(self._compound.inputs[0].shape or ())
        return onnx.defs.has(op_type, self.build.opset) and self.runs(op_type, at_rank(rank))

    def math(self, op_type: str, *operands: Any) -> ir.Value:
        """An element-wise op, by its identities if the target lacks it."""
        given = [self._identities.tensor(it) if isinstance(it, ir.Value) else it for it in operands]
        result: ir.Value = self._identities.write(op_type, *given).value
        return result

    def fit(
        self,
        function: Function,
        x: ir.Value,
        limits: Range,
        sizes: Sequence[int | None],
        *,
        is_small: bool = True,
    ) -> ir.Value:
        """A monotone function of x, which has these sizes, and goes no farther than `limits`."""
        job, ends = self._job, function(np.array(limits))
        tolerance = job.tolerance(self.scheme)
        task = Task(function, limits, (ends.min(), ends.max()), self.scheme, tolerance)
        offered = offered_ops(self._deployment, self.build.opset, self.dtype, len(sizes))
        search = most_accurate if is_small else approximate
        found = search(replace(task, storage=self.dtype.name), offered)
        if isinstance(found, Miss):
            raise RefusalError(
                f"no fit in it meets the tolerance, from {limits[0]:.3g} to {limits[1]:.3g}",
                "Raise --tolerance, or run this part on the CPU.",
            )
        seen = [size or 1 for size in sizes]
        x.shape = ir.Shape(sizes) if x.graph is None else x.shape
        layout = choose_layout(x, seen, found.output, self._deployment)
        if is_small and layout.channels > 1:
            layout = ConvLayout(sizes, reshaped=True)
        self._fits.append(found)
        self.is_exact = False
        self._macs += math.prod(seen) * multiply_adds(found.output, layout)
        return emit(self._identities, found.output, x, layout)

    def edit(self, recipe: Recipe) -> Edit | None:
        """The recipe as an edit, if the target runs all of it."""
        job, nodes, added = self._job, self._compound.nodes, self.build.nodes
        try:
            strategy = recipe(self)
        except (NotApplicableError, RefusalError) as error:
            detach(added)
            if isinstance(error, RefusalError):
                raise
            return None
        tidy = partial(tidy_around, job=job, folds=not job.has_several_types)
        edit = Edit(nodes, added, self._report(strategy), tidy)
        alone = _as_model(edit, job.model)
        if place(alone, self._deployment):
            return None
        rewrite = edit.rewrite
        written = [it.shape for node in alone.graph for it in node.outputs]
        size = job.calibration.get(nodes[-1].outputs[0], Observed()).size
        values = sum(math.prod(it.numpy()) if it and it.is_static() else size for it in written)
        item = element_bytes(self.scheme)
        edit.rewrite = replace(rewrite, memory_bytes=item * values, native_memory_bytes=item * size)
        is_native = any(node.op_type.endswith(("Normalization", "Softmax")) for node in added)
        if rewrite.exact and (is_native or fused_groups(alone, self._deployment)):
            edit.rewrite = replace(edit.rewrite, error=0.0, error_floor=0.0)
        else:
            rewrite.notes.append("What rounding its tensors costs shows in the model's SNR.")
        return edit

    def _report(self, strategy: str) -> Rewrite:
        job, nodes, added = self._job, self._compound.nodes, self.build.nodes
        rewrite = Rewrite(
            nodes=[str(node.name) for node in nodes],
            ops=[node.op_type for node in nodes],
            strategy=f"exact, {strategy}" if self.is_exact else strategy,
            exact=self.is_exact,
            quantize=self.scheme.activations,
            tolerance=job.tolerance(self.scheme),
            added_nodes=len(added),
            macs=self._macs,
        )
        if not self._fits:
            return rewrite
        worst = max(self._fits, key=lambda found: found.error)
        return replace(
            rewrite,
            error=min(worst.error, rewrite.tolerance),  # At most a float32 rounding above it.
            error_floor=worst.task.error_floor,
            float_error=worst.float_error,
            output_span=worst.task.span,
            notes=["The errors and the plot are those of its least accurate fit."],
            plot=plot_of(worst),
        )


def _as_model(edit: Edit, like: ir.Model) -> ir.Model:
    """The edit's nodes by themselves, so that they can be judged as a group."""
    stand_ins = {}
    for value in edit.inputs:
        array = constant_value(value)
        tensor = None if array is None else ir.tensor(array)
        stand_ins[value] = ir.Value(
            name=value.name, type=value.type, shape=value.shape, const_value=tensor
        )
    nodes = edit.copy_added(stand_ins)
    read = outside_values(nodes)
    graph = ir.Graph(
        [value for value in read if value.const_value is None],
        nodes[-1].outputs,
        nodes=nodes,
        initializers=[value for value in read if value.const_value is not None],
        opset_imports=dict(like.opset_imports),
        name="edit",
    )
    model = ir.Model(graph, ir_version=like.ir_version)
    annotate(model)
    return model
