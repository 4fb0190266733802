"""What `legalize` does to a model, as a list of passes."""

from collections.abc import Callable

from tilewise.npu.check.placement import place
from tilewise.npu.legalize.chains import holds_floats
from tilewise.npu.legalize.opset import fit_opset
from tilewise.npu.legalize.proposals import Edit, all_values, apply_edits
from tilewise.npu.legalize.proposing import find_pieces
from tilewise.npu.legalize.ranges import measure_ranges
from tilewise.npu.legalize.state import Legalization
from tilewise.onnx.loader import annotate


def passes() -> list[Callable[[Legalization], None]]:
    return [
        infer_shapes,
        convert_opset,
        find_lacking_nodes,
        calibrate,
        read_layer_types,
        rewrite_nodes,
        convert_opset,  # again, since a node that stood in the way may be gone
        compare_outputs,
    ]


def infer_shapes(job: Legalization) -> None:
    annotate(job.model)


def convert_opset(job: Legalization) -> None:
    """To an opset that the toolchain takes, where that is possible."""
    job.model = fit_opset(job.model, job.deployment)


def find_lacking_nodes(job: Legalization) -> None:
    """The nodes that the NPU won't run, but for those that the user wants kept."""
    job.kept = {node for node in job.model.graph.all_nodes() if node.name in job.options.keep}
    lacking = (found.node for found in place(job.model, job.deployment) if found.verdict.is_problem)
    job.lacking = dict.fromkeys(node for node in lacking if node not in job.kept)


def calibrate(job: Legalization) -> None:
    """The ranges that a rewrite may need, and in the same run the outputs to compare with."""
    values = [value for value in all_values(job.model) if value.const_value is None]
    samples = job.track("Measuring ranges", job.samples, job.samples.count)
    floats = filter(holds_floats, values)
    job.calibration = measure_ranges(job.model, floats, samples, job.original.record)


def read_layer_types(job: Legalization) -> None:
    """While the nodes that a build config names are still there."""
    if job.build.config is not None:
        job.layer_types = job.build.config.layer_types(job.model)


def rewrite_nodes(job: Legalization) -> None:
    edits: list[Edit] = []
    for piece in find_pieces(job):
        refusals = dict.fromkeys(piece.nodes, piece.refusal)
        if piece.proposals:
            edits += piece.proposals[0].edits
            refusals = dict(piece.proposals[0].refusals)
        job.refusals.update((str(node.name), (it.reason, it.fix)) for node, it in refusals.items())
    order = {node: index for index, node in enumerate(job.model.graph.all_nodes())}
    edits.sort(key=lambda edit: order[edit.nodes[-1]])
    job.rewrites = [edit.rewrite for edit in edits]
    job.model = apply_edits(job.model, edits)


def compare_outputs(job: Legalization) -> None:
    """With the original's, in float."""
    if job.rewrites:
        job.original.limit(sum(rewrite.macs for rewrite in job.rewrites))
        count = job.original.count
        job.snr_db = job.original.snr(job.model, job.track("Comparing", range(count), count))
