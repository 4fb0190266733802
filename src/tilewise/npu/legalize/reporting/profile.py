"""Follow the SNR along the model, from layer to layer, on one sample."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.check.placement import running_nodes
from tilewise.npu.datasets.samples import Sample
from tilewise.npu.graph.builder import Names
from tilewise.npu.legalize.job import Staging
from tilewise.npu.legalize.qdq import without_rounding
from tilewise.npu.legalize.report import LayerProfile
from tilewise.npu.legalize.search.selection import Selection
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.metrics.measures import snr_of
from tilewise.npu.simulation.cost import Estimate
from tilewise.npu.simulation.ranges import Seen
from tilewise.npu.simulation.running import LoadError, RunError, open_session

_MOST_POINTS = 200
# Of a larger tensor only a share is compared, spread evenly.
_MOST_VALUES = 1 << 16
_FIRST_OPSET_WITH_STEPS = 10


def profile(
    selection: Selection, cost: Estimate, on_cpu: Iterable[str | None]
) -> list[LayerProfile]:
    """`cost` is that of the model with the selection's edits, and `on_cpu` names its problems."""
    job, simulator, edits = selection.job, selection.simulator, selection.edits
    job.progress("Following the SNR along the model", 0, None)
    replaced = {node.name: edit.nodes[-1] for edit in edits for node in edit.added}
    rounding = simulator.rounding(edits)
    running = running_nodes(
        rounding.model, rounding.layers.folding, (job.staging or Staging()).cuts
    )
    layers = [node for node in running if node.outputs]
    on_cpu = {*on_cpu, *job.deployment.on_host}
    stored = [
        node.outputs[0].name
        for node in layers
        if node.graph is rounding.model.graph and node.outputs[0] not in rounding.layers.unrounded
        if node.outputs[0].name in job.seen and node.outputs[0].name in job.original.seen
    ]
    names = [str(name) for name in stored[:: -math.ceil(len(stored) / _MOST_POINTS) or 1]]
    rows = [
        LayerProfile(
            str(node.name),
            node.op_type,
            "CPU" if node.name in on_cpu else job.dtype(replaced.get(node.name, node)),
            cost.cycles.get(node.name, 0.0),
        )
        for node in layers
    ]
    results = [node.outputs[0].name for node in layers]
    source = Simulator(job.original, simulator.validation)
    sample = next(simulator.judge.samples)
    plain = without_rounding(source.job.model) if job.grids else source.job.model.clone()
    true = _tensors(plain, names, job.seen, sample)
    snrs = []
    for each, own in ((source, source.rounding(())), (simulator, rounding)):
        own.model.graph.outputs.extend(_values(own.model, names, new_only=True))
        got = _tensors(each.rounded(own), names, job.seen, sample)
        shared = [name for name in true if name in got]
        pairs = [([true[name] for name in shared], [got[name] for name in shared])]
        snrs.append(dict(zip(shared, snr_of(pairs), strict=True)))
    # The SNR of a whole output would hide a part that is ruined.
    judge = simulator.judge
    joined = {part.output: part.tensor for part in judge.truth.parts.values() if part.labels}
    for known, scores in zip(
        snrs, (selection.bar.original, selection.assessment.snrs), strict=True
    ):
        known.update({tensor: judge.worst(scores)[output] for output, tensor in joined.items()})
    return [
        replace(row, original_db=snrs[0].get(str(name)), legalized_db=snrs[1].get(str(name)))
        for row, name in zip(rows, results, strict=True)
    ]


def _values(model: ir.Model, names: Iterable[str], *, new_only: bool = False) -> list[ir.Value]:
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    found = (values[name] for name in names if name in values)
    return [value for value in found if not (new_only and value.is_graph_output())]


def _tensors(model: ir.Model, names: Iterable[str], seen: Seen, sample: Sample) -> dict[str, Array]:
    """It takes `model` apart. The result is empty if that does not run."""
    build, thinned = Names(model).builder(model.graph, "tilewise/profile"), {}
    for value in _values(model, names):
        flat = build.reshape(value, [-1])
        step = (seen[value.name].size // _MOST_VALUES) | 1  # Odd, so that it meets every channel.
        if build.opset >= _FIRST_OPSET_WITH_STEPS:
            flat = build.op(
                "Slice", flat, *(build.constant([n], np.int64) for n in (0, 2**62, 0, step))
            )
        flat.type, thinned[str(value.name)] = value.type, flat
    model.graph.extend(build.nodes)
    model.graph.outputs[:] = thinned.values()
    try:
        with open_session(model) as run:
            return dict(zip(thinned, run(sample, "a validation sample"), strict=True))
    except (LoadError, RunError):
        return {}
