"""The warnings of a report: what may ruin a model that has no problem left."""

import json
from collections.abc import Collection, Iterator

import onnx_ir as ir

from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.reporting.overflow import overflow_of
from tilewise.npu.legalize.reporting.remedies import Remedies
from tilewise.npu.legalize.search.selection import Selection
from tilewise.npu.metrics.judge import describe_metric
from tilewise.npu.pulsar2 import stretch_entry
from tilewise.npu.simulation.ranges import by_name, measure_ranges
from tilewise.npu.wording import describe_snr, listed
from tilewise.targets.deployment import MIXED

# New data passes a min-max range by a few percent as a matter of course.
_USUAL_EXCESS = 0.1


def all_warnings(selection: Selection, model: ir.Model, remedies: Remedies) -> Iterator[str]:
    """`model` is the one that has the selection's edits."""
    job, edits = selection.job, selection.edits
    yield from _loss(selection)
    yield from _ruin(selection, remedies)
    if overflow := overflow_of(selection, model):
        yield overflow
    yield from _ranges_left(job, edits)
    yield from _types_lost(job, edits, model)
    yield from (text for edit in edits for text in edit.warnings)
    yield from (each.message for each in selection.outcomes[1:] if each.builds and each.message)


def _loss(selection: Selection) -> Iterator[str]:
    bar, assessment = selection.bar, selection.assessment
    for name in selection.lost:
        before, after = describe_snr(bar.before[name]), describe_snr(assessment.snrs[name])
        yield (
            f"{name} loses more than the {bar.allowed(assessment):g} dB of --max-loss "
            f"{selection.judged}: it goes from {before} to {after}. Raise --max-loss if that is "
            "enough, try more bits with --quantize, or leave a node to the CPU with --keep."
        )


def _ruin(selection: Selection, remedies: Remedies) -> Iterator[str]:
    dtype = selection.job.deployment.quantize.replace(MIXED, "mixed precision")
    for check in selection.assessment.missed:
        kind, value = check.request.kind, selection.assessment.values[check]
        if value is None:
            text = (
                f"The quality of {check.name} is unknown: in {dtype} it holds NaN, or a shape is "
                "not what it is in float. Judge it by other means, or split the model before the "
                "node that decides that shape."
            )
        else:
            text = (
                f"{check.name[0].upper()}{check.name[1:]} is ruined in {dtype}: its "
                f"{check.title} is {describe_metric(kind, value)}, and must "
                f"be at least {describe_metric(kind, check.request.least)}."
            )
            if selection.edits and check not in selection.bar.baseline.missed:
                text += " The rewrites are to blame."
        yield " ".join([text, *remedies.sentences(check)])


def _ranges_left(job: Legalization, edits: Collection[Edit]) -> Iterator[str]:
    """In float16 nothing is clamped: an exact rewrite holds anywhere, and a fit over the margin."""
    inputs = [value for edit in edits for value in edit.inputs if value in job.calibration]
    if (samples := job.validation) is None or not inputs:
        return
    validated = by_name(
        measure_ranges(job.model, inputs, lambda: samples, label="validation sample")
    )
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
    if job.build.config is None or job.grids or job.deployment.wide_nodes:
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
