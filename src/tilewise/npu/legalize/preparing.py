"""What `legalize` learns about a model before it rewrites anything, as a list of passes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewise._errors import BadValueError
from tilewise.npu.check.placement import place
from tilewise.npu.datasets.samples import Sample
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.editing import write_out_attributes
from tilewise.npu.graph.values import all_values, holds_floats, operands
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.opset import fit_opset
from tilewise.npu.legalize.qdq import annotate_through_quantization, given_grids
from tilewise.npu.legalize.weights import spool_weights
from tilewise.npu.simulation.ranges import measure_ranges
from tilewise.targets.section import did_you_mean

_MAX_COMPARED_SAMPLES = 8


def passes() -> list[Callable[[Legalization], None]]:
    return [
        infer_shapes,
        convert_opset,
        spell_out_defaults,
        set_weights_aside,
        read_layer_types,
        read_scales,
        find_lacking_nodes,
        calibrate,
    ]


def infer_shapes(job: Legalization) -> None:
    annotate_through_quantization(job.model)


def convert_opset(job: Legalization) -> None:
    """To an opset that the toolchain takes, where that is possible."""
    job.model = fit_opset(job.model, job.deployment)


def spell_out_defaults(job: Legalization) -> None:
    """rknn-toolkit2 crashes on a layer norm that leaves one out, and Pulsar2 6.0 on an Elu.

    Other nodes stay as they are, since a compiler may also refuse a default written out.
    """
    for node in job.model.graph.all_nodes():
        if is_standard(node, "LayerNormalization", "Elu"):
            write_out_attributes(node)


def set_weights_aside(job: Legalization) -> None:
    spool_weights(job.model)


def read_layer_types(job: Legalization) -> None:
    if job.build.config is not None:
        job.layer_types = job.build.config.layer_types(job.model)


def read_scales(job: Legalization) -> None:
    """A QDQ model's own types win over the options. A node has the widest of its tensors'."""
    job.grids = given_grids(job.model)
    if not job.grids:
        return
    ((usual, _),) = Counter(grid.dtype for grid in job.grids.values()).most_common(1)
    if usual in job.deployment.target.schemes:
        job.deployment = replace(job.deployment, dtype=usual)
    types = {}
    for node in job.model.graph.all_nodes():
        own = [job.grids[it].dtype for it in (*operands(node), *node.outputs) if it in job.grids]
        types[str(node.name)] = max(own, key=lambda dtype: dtype.endswith("16"), default=usual)
    job.layer_types = types


def find_lacking_nodes(job: Legalization) -> None:
    """The nodes that the NPU won't run, but for those that the user wants kept."""
    nodes = {str(node.name): node for node in job.model.graph.all_nodes()}
    for name in sorted(job.options.keep - nodes.keys()):
        hint = did_you_mean(name, nodes) or " tilewise check lists the names."
        raise BadValueError(f"--keep names {name!r}, which is not a node of the model.{hint}")
    job.kept = {nodes[name] for name in job.options.keep}
    job.lacking = {
        found.node: found.verdict
        for found in place(job.model, job.deployment)
        if found.verdict.is_problem and found.node not in job.kept
    }


def calibrate(job: Legalization) -> None:
    """Every tensor's range, and in the same run the outputs to compare with in float."""

    def record(sample: Sample, outputs: list[Any]) -> None:
        job.sample_count += 1
        if job.sample_count <= _MAX_COMPARED_SAMPLES:
            job.first_cases.append((sample, outputs))

    job.calibration = measure_ranges(
        job.model,
        [it for it in all_values(job.model) if it.const_value is None and holds_floats(it)],
        lambda: job.track("Measuring ranges", job.samples, job.samples.count),
        record,
    )
    # A fit must hold on every code of a scale that is given, whatever this data reaches.
    for value in job.grids.keys() & job.calibration.keys():
        low, high = job.grids[value].limits.tolist()
        job.calibration[value] = replace(job.calibration[value], low=low, high=high, set_by=())
