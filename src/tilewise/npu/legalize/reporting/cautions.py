"""The warnings of a report: what may ruin a model that has no problem left."""

import json
from collections.abc import Collection, Iterator

import onnx_ir as ir

from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.reporting.overflow import overflow_warning
from tilewise.npu.legalize.reporting.remedies import Remedies
from tilewise.npu.legalize.search.choosing import RUINED_DB, Bar, Scores
from tilewise.npu.legalize.search.selection import Selection
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.pulsar2 import stretch_entry
from tilewise.npu.simulation.ranges import Seen
from tilewise.npu.wording import describe_snr, listed

# New data passes a min-max range by a few percent as a matter of course.
_USUAL_EXCESS = 0.1


def all_warnings(job: Legalization, selection: Selection, model: ir.Model) -> Iterator[str]:
    """`model` is the one that has the selection's edits."""
    simulator, edits = selection.simulator, selection.edits
    yield from _loss(selection.bar, selection.scores, selection.judge)
    yield from _ruin(job, simulator, edits, selection.bar, selection.scores)
    if overflow := overflow_warning(model, simulator.ranges(edits), job.deployment.scheme):
        yield overflow
    yield from _ranges_left(job, edits, simulator.validation.seen)
    yield from _types_lost(job, edits, model)
    yield from (text for edit in edits for text in edit.warnings)
    yield from (it.message for it in selection.outcomes[1:] if it.builds and it.message)


def _loss(bar: Bar, scores: Scores, judge: str) -> Iterator[str]:
    for name in bar.missed(scores):
        before, after = describe_snr(bar.original[name]), describe_snr(scores[name])
        yield (
            f"{name} loses more than the {bar.max_loss:g} dB of --max-loss {judge}: it goes from "
            f"{before} to {after}. Raise --max-loss if that is enough, try more bits with "
            "--quantize, or leave a node to the CPU with --keep."
        )


def _ruin(
    job: Legalization, simulator: Simulator, edits: Collection[Edit], bar: Bar, scores: Scores
) -> Iterator[str]:
    dtype = job.deployment.scheme.activations
    for name in (name for name, snr in simulator.validation.worst(scores).items() if snr is None):
        yield (
            f"The quality of '{name}' is unknown: in {dtype} it holds NaN, or a shape is not "
            "what it is in float. Judge it by other means, or split the model before the node "
            "that decides that shape."
        )
    ruined = {name: snr for name, snr in scores.items() if snr is not None and snr < RUINED_DB}
    worst_first = sorted(ruined, key=ruined.__getitem__)
    remedies = Remedies(job, simulator, edits, worst_first)
    for name in worst_first:
        before = bar.original[name]
        text = f"{name} is ruined in {dtype}: its SNR is {describe_snr(ruined[name])}"
        if before is None or before < RUINED_DB + bar.max_loss:
            text += f", and quantization alone brings the original to {describe_snr(before)}"
        yield " ".join([f"{text}.", *remedies.sentences(name)])


def _ranges_left(job: Legalization, edits: Collection[Edit], validated: Seen) -> Iterator[str]:
    """In float16 nothing is clamped: an exact rewrite holds anywhere, and a fit over the margin."""
    excesses: dict[str, float] = {}
    for edit in edits:
        is_float = edit.rewrite.quantize == "float16"
        for value in () if is_float and edit.rewrite.exact else edit.inputs:
            if value not in job.calibration or value.name not in validated:
                continue
            (low, high), (least, most) = job.calibration[value].range, validated[value.name].range
            ends = (low, high) if is_float else (min(low, 0), max(high, 0))
            excess = max(ends[0] - least, most - ends[1]) / (ends[1] - ends[0] or 1)
            if excess > (job.options.margin if is_float else _USUAL_EXCESS):
                text = f"'{value.name}' runs from {least:.4g} to {most:.4g}"
                excesses[f"{text} (calibrated: {low:.4g} to {high:.4g})"] = excess
    if excesses:
        worst = sorted(excesses, key=excesses.__getitem__, reverse=True)
        yield (
            f"The validation data leaves the range that a rewrite is made for: {listed(worst)}. "
            "Calibrate on data that is like it."
        )


def _types_lost(job: Legalization, edits: Collection[Edit], model: ir.Model) -> Iterator[str]:
    """An entry that names a replaced node, or its op, types nothing in the new model."""
    if job.build.config is None or job.grids:
        return
    types, entries = job.build.config.layer_types(model), []
    for edit in edits:
        last, usual = edit.nodes[-1], job.deployment.dtype
        if any(
            types.get(str(it.name), usual) != job.dtype(last, [it.op_type]) for it in edit.added
        ):
            start = (str(value.name) for value in edit.inputs if value in job.calibration)
            entries.append(stretch_entry(start, str(last.outputs[0].name), job.dtype(last)))
    if entries:
        yield (
            "The config gives types to nodes that are now replaced, and the rewrites are made for "
            "those types. For Pulsar2 to use them, add to layer_configs: "
            + ", ".join(map(json.dumps, entries))
        )
