"""What `legalize` does to a model, as a list of passes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from tilewise.npu.check.placement import place
from tilewise.npu.legalize.approximations import approximate_chain
from tilewise.npu.legalize.chains import ChainFinder, holds_floats
from tilewise.npu.legalize.decompose import decompose
from tilewise.npu.legalize.decomposition_errors import find_flaw, measure_decomposition
from tilewise.npu.legalize.opset import fit_opset
from tilewise.npu.legalize.ranges import measure_ranges
from tilewise.npu.legalize.report import Rewrite
from tilewise.npu.legalize.state import Legalization, RefusalError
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
    """The nodes that the NPU won't run, and what could replace each."""
    placements = place(job.model, job.deployment)
    lacking = dict.fromkeys(found.node for found in placements if found.verdict.is_problem)
    finder = ChainFinder(job.model)
    job.lacking = {node: finder.around(node, lacking) for node in lacking}
    for node in lacking:
        if (proposal := decompose(node, job.deployment)) is not None:
            job.decomposable[node] = [*proposal.inputs, proposal.output]
            proposal.discard()


def calibrate(job: Legalization) -> None:
    """The ranges that a rewrite may need, and in the same run the outputs to compare with."""
    values = [value for chains in job.lacking.values() for it in chains for value in it.ends]
    values += [value for ends in job.decomposable.values() for value in ends]
    samples = job.track("Measuring ranges", job.samples, job.samples.count)
    floats = filter(holds_floats, values)
    job.calibration = measure_ranges(job.model, floats, samples, job.original.record)


def read_layer_types(job: Legalization) -> None:
    """While the nodes that a build config names are still there."""
    if job.build.config is not None:
        job.layer_types = job.build.config.layer_types(job.model)


def rewrite_nodes(job: Legalization) -> None:
    """From the end, so that a chain is met whole, and its source is still the measured value."""
    for node in job.track("Rewriting nodes", reversed(job.lacking), len(job.lacking)):
        try:
            if node.graph is not None:
                job.rewrites.append(_rewrite(node, job))
        except RefusalError as refusal:
            job.refusals[str(node.name)] = refusal.reason, refusal.fix
    job.rewrites.reverse()


def compare_outputs(job: Legalization) -> None:
    """With the original's, in float."""
    if job.rewrites:
        job.original.limit(sum(rewrite.macs for rewrite in job.rewrites))
        count = job.original.count
        job.snr_db = job.original.snr(job.model, job.track("Comparing", range(count), count))


def _rewrite(node: ir.Node, job: Legalization) -> Rewrite:
    """Decompose the node if that holds once quantized, else approximate it."""
    chains = [chain for chain in job.lacking[node] if chain.is_intact]
    # A chain that must be approximated anyway may as well take this node in.
    if len(chains) > 1 and any(_needs_approximating(it, job) for it in chains[0].nodes):
        with suppress(RefusalError):
            return approximate_chain(chains.pop(0), job)

    proposal = decompose(node, job.deployment)
    if proposal is None:
        if not chains:
            raise RefusalError
        return approximate_chain(chains[-1], job)
    rewrite = measure_decomposition(proposal, job)
    flaw = find_flaw(rewrite, proposal, job.scheme(node), can_approximate=bool(chains))
    if flaw is None:
        proposal.make_names_unique(job.names)
        proposal.apply()
        return rewrite
    proposal.discard()
    if not chains:
        raise RefusalError(flaw, "Clip its inputs in the model, or run this on the CPU.")
    try:
        rewrite = approximate_chain(chains[-1], job)
    except RefusalError as refusal:
        raise RefusalError(f"{refusal.reason}; {flaw}", refusal.fix) from None
    return replace(rewrite, notes=[f"Approximated, because {flaw}.", *rewrite.notes])


def _needs_approximating(node: ir.Node, job: Legalization) -> bool:
    return node in job.lacking and node not in job.decomposable
