"""Simulate a whole model, with any choice of edits, under the target's quantizer."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import TypeAlias

import onnx_ir as ir

from tilewise.npu.datasets.samples import Sample
from tilewise.npu.graph.editing import hold_as_a_tensor, write_out_attributes
from tilewise.npu.graph.mix import unshare_constants
from tilewise.npu.graph.values import all_values, holds_floats, with_outputs
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.opset import fit_opset
from tilewise.npu.legalize.proposals import Edit, apply_edits
from tilewise.npu.legalize.search.validation import Validation
from tilewise.npu.metrics.judge import Assessment
from tilewise.npu.simulation.layers import Layers
from tilewise.npu.simulation.ranges import Seen, by_name, measure_ranges
from tilewise.npu.simulation.rounding import Rounding
from tilewise.npu.simulation.running import RunError, open_model, run_in_order
from tilewise.npu.simulation.shapes import largest_shapes
from tilewise.npu.simulation.slicing import in_slices
from tilewise.targets.deployment import Deployment
from tilewise.targets.target import Scheme

# The names of nodes that run in 16 bits.
Mix: TypeAlias = frozenset[str | None]


class Simulator:
    """Each method works on a new copy of the job's model. A `mix` replaces the job's own."""

    def __init__(self, job: Legalization, validation: Validation) -> None:
        self.job, self.validation, self.judge = job, validation, validation.judge
        self._seen: dict[frozenset[Edit], Seen] = {frozenset(): job.seen}
        self._assessments: dict[tuple[frozenset[Edit], Mix], Assessment] = {}

    def assess(self, edits: Collection[Edit] = (), mix: Mix | None = None) -> Assessment:
        """What is left of the outputs on the validation samples, once the model is quantized."""
        key = frozenset(edits), self.deployment(edits, mix).wide_nodes
        if key not in self._assessments:
            self._assessments[key] = self.run(self.rounding(edits, mix))
        return self._assessments[key]

    def run(self, rounding: Rounding) -> Assessment:
        """Round the model, and judge it."""
        job, judge = self.job, self.judge
        wide = f", with {len(rounding.wide)} nodes in 16 bits" * bool(rounding.wide)
        samples = job.track(
            f"Simulating trial {len(self._assessments) + 1}{wide}",
            judge.samples,
            len(judge.truth.cases),
        )
        with open_model(self.rounded(rounding), "a validation sample") as run:
            try:
                return judge.assess(
                    got for _, got in run_in_order(run, samples, job.options.states)
                )
            except RunError:  # The samples ran in float. A rounded length may not fit another.
                return judge.unknown()

    def rounded(self, rounding: Rounding) -> ir.Model:
        if self.job.grids:
            rounding.round_around(self._new_nodes(rounding.model))
        else:
            rounding.round_all()
        return in_slices(rounding.model, rounding.shapes)

    def deployment(self, edits: Collection[Edit], mix: Mix | None = None) -> Deployment:
        """For the model with these edits. New nodes have the type of the last they replace."""
        wide = self.job.deployment.wide_nodes if mix is None else mix
        added = (node.name for edit in edits if edit.nodes[-1].name in wide for node in edit.added)
        return self.job.deployment.widened([*wide, *added])

    def rounding(self, edits: Collection[Edit], mix: Mix | None = None) -> Rounding:
        """Ready to round a copy that has the edits, and the judged tensors as its outputs."""
        job = self.job
        model = with_outputs(apply_edits(job.model, edits), self.judge.truth.tensors)
        types = {job.deployment.scheme.activations, *job.layer_types.values()}
        rounding = self._rounding(model, edits, {} if types == {"float16"} else self.ranges(edits))
        if job.deployment.wide_dtype is None:
            return rounding
        wide_scheme = job.deployment.target.schemes[job.deployment.wide_dtype]
        return replace(
            rounding, wide=self.deployment(edits, mix).wide_nodes, wide_scheme=wide_scheme
        )

    def finished(self, edits: Collection[Edit]) -> ir.Model:
        """The model to write: in float, unless it came quantized."""
        job = self.job
        model = apply_edits(job.model, edits)
        if job.grids and edits:
            seen = self._measure(edits, job.samples)
            self._rounding(model, edits, seen).round_around(self._new_nodes(model))
        model = fit_opset(model, job.deployment)  # A node that stood in the way may be gone.
        unshare_constants(model, self.deployment(edits).wide_nodes)
        for node in self._new_nodes(model, job.original):
            write_out_attributes(node)
        for node in model.graph.all_nodes():
            hold_as_a_tensor(node)
        return model

    def ranges(self, edits: Collection[Edit]) -> Seen:
        """Of every float tensor of the model with these edits."""
        key = frozenset(edits)
        if key not in self._seen:
            self._seen[key] = self._measure(edits, self.validation.extremes)
        return self._seen[key]

    def _measure(self, edits: Collection[Edit], samples: Iterable[Sample]) -> Seen:
        """Only what the edits write. An error that widens a later range shows in the SNR anyway."""
        job = self.job
        model = apply_edits(job.model, edits)
        shapes = largest_shapes(model, job.seen)
        results = {edit.nodes[-1].outputs[0].name for edit in edits}
        old = {value.name for value in all_values(job.model)} - results
        new = {value.name for value in all_values(model) if value.producer()} - old
        model = in_slices(model, shapes)
        values = [it for it in all_values(model) if it.name in new and holds_floats(it)]
        measured = measure_ranges(model, values, lambda: job.track("Calibrating", samples, None))
        seen = dict(job.seen)
        for name, observed in by_name(measured).items():
            whole = replace(observed, shape=shapes.get(name, observed.shape))
            seen[name] = seen[name] | whole if name in seen else whole
        return seen

    def _rounding(self, model: ir.Model, edits: Collection[Edit], seen: Seen) -> Rounding:
        job = self.job.widened(())
        shapes = largest_shapes(model, seen or self.job.seen)
        replaced = {node.name: edit.nodes[-1] for edit in edits for node in edit.added}

        def scheme(node: ir.Node) -> Scheme | None:
            old = replaced.get(node.name)
            dtype = job.dtype(node) if old is None else job.dtype(old, [node.op_type])
            found = job.deployment.target.schemes.get(dtype, job.deployment.scheme)
            if job.grids:
                return replace(_without_habits(found), activations=dtype)
            return None if dtype == "float32" else found

        usual = _without_habits(job.deployment.scheme) if job.grids else job.deployment.scheme
        layers = Layers(model, shapes, job.deployment, usual)
        grids = {value.name: grid for value, grid in job.grids.items()}
        return Rounding(model, shapes, layers, seen, scheme, {**grids})

    def _new_nodes(self, model: ir.Model, since: Legalization | None = None) -> set[ir.Node]:
        old = {node.name for node in (since or self.job).model.graph.all_nodes()}
        return {node for node in model.graph.all_nodes() if node.name not in old}


def _without_habits(scheme: Scheme) -> Scheme:
    """In a QDQ model the nodes say where each rounding is, and the toolchain follows them."""
    return replace(scheme, folds_scales=False, trims_flat_ends=False)
