"""The warnings of a report: what may ruin a model that has no problem left."""

import json
from collections.abc import Collection, Iterator

import onnx_ir as ir

from tilewise.npu.check.constants import is_standard
from tilewise.npu.legalize.choosing import RUINED_DB, Bar, Scores
from tilewise.npu.legalize.proposals import Edit, all_values
from tilewise.npu.legalize.quality import Simulator
from tilewise.npu.legalize.ranges import Seen
from tilewise.npu.legalize.report import describe_snr
from tilewise.npu.legalize.selection import Selection
from tilewise.npu.legalize.sensitivity import find_culprits
from tilewise.npu.legalize.state import Legalization
from tilewise.npu.pulsar2 import stretch_entry
from tilewise.quantization.grids import FLOAT16_MAX
from tilewise.quantization.schemes import has_8_bits, largest_fixed_point
from tilewise.targets.target import Scheme

# New data passes a min-max range by a few percent as a matter of course.
_USUAL_EXCESS = 0.1
_MOST_LISTED = 3


def all_warnings(job: Legalization, selection: Selection, model: ir.Model) -> Iterator[str]:
    """`model` is the one that has the selection's edits."""
    simulator, edits = selection.simulator, selection.edits
    yield from _loss(selection.bar, selection.scores, selection.judge)
    yield from _ruin(job, simulator, edits, selection.bar, selection.scores)
    scheme = job.deployment.scheme
    if scheme.activations == "float16" or scheme.power_of_two:
        yield from _overflow(model, simulator.ranges(edits), scheme)
    yield from _ranges_left(job, edits, simulator.validation.seen)
    yield from _types_lost(job, edits, model)
    yield from (text for edit in edits for text in edit.warnings)
    yield from (it.message for it in selection.outcomes[1:] if it.builds and it.message)


def _loss(bar: Bar, scores: Scores, judge: str) -> Iterator[str]:
    for name in bar.missed(scores):
        before, after = describe_snr(bar.original[name]), describe_snr(scores[name])
        yield (
            f"'{name}' loses more than the {bar.max_loss:g} dB of --max-loss {judge}: it goes from "
            f"{before} to {after}. Raise --max-loss if that is enough, try more bits with "
            "--quantize, or leave a node to the CPU with --keep."
        )


def _ruin(
    job: Legalization, simulator: Simulator, edits: Collection[Edit], bar: Bar, scores: Scores
) -> Iterator[str]:
    dtype = job.deployment.scheme.activations
    for name in (name for name, snr in scores.items() if snr is None):
        yield (
            f"The quality of '{name}' is unknown: in {dtype} it holds NaN, or a shape is not "
            "what it is in float. Judge it by other means, or split the model before the node "
            "that decides that shape."
        )
    ruined = {name: snr for name, snr in scores.items() if snr is not None and snr < RUINED_DB}
    for place, name in enumerate(sorted(ruined, key=ruined.__getitem__)):
        before = bar.original[name]
        text = f"'{name}' is ruined in {dtype}: its SNR is {describe_snr(ruined[name])}"
        if before is None or before < RUINED_DB + bar.max_loss:
            text += f", and quantization alone brings the original to {describe_snr(before)}"
        yield f"{text}.{_advice(job, simulator, edits, name) if place == 0 else ''}"


def _advice(job: Legalization, simulator: Simulator, edits: Collection[Edit], output: str) -> str:
    if job.grids:
        return " Quantize the model again, with more bits."
    job.progress("Finding the tensors that need more bits", 0, None)
    found = find_culprits(simulator, edits, output, job.effort.plus(it.rewrite for it in edits))
    if found is None or not found.tensors:
        return ""
    names = ", ".join(f"'{name}'" for name in found.tensors)
    are_8_bits = has_8_bits(job.deployment.scheme)
    remedy = "16 bits would help most for" if are_8_bits else "Most of the noise is from rounding"
    text = (
        f" {remedy} {names}: unrounded, {'they' if found.tensors[1:] else 'it'} would give "
        f"{describe_snr(found.snr_without)}, and all tensors {describe_snr(found.snr_without_any)}."
    )
    wider = [it for it in job.deployment.target.schemes if it.endswith("16") and are_8_bits]
    return text + (f" For all, use --quantize {' or '.join(wider)}." if wider else "")


def _overflow(model: ir.Model, seen: Seen, scheme: Scheme) -> Iterator[str]:
    is_float = scheme.activations == "float16"
    limit = FLOAT16_MAX if is_float else largest_fixed_point(scheme)

    def is_clipped(value: ir.Value) -> bool:
        """A Conv's result is never stored if it is fused with a Clip."""
        return bool(value.consumers()) and all(is_standard(it, "Clip") for it in value.consumers())

    largest = {
        value: max(seen[value.name].range, key=abs)
        for value in all_values(model)
        if value.name in seen and (is_float or not is_clipped(value))
        if max(map(abs, seen[value.name].range)) > limit
    }
    masks: set[ir.Value] = set()
    for value in reversed(largest):
        if is_float and seen[str(value.name)].high <= limit and not value.is_graph_output():
            readers = value.consumers()
            if all(is_standard(it, "Softmax") or masks.issuperset(it.outputs) for it in readers):
                masks.add(value)  # Softmax makes 0 of minus infinity, as it does of the mask.
    found = [f"'{it.name}' reaches {size:.3g}" for it, size in largest.items() if it not in masks]
    if found and not is_float:
        yield (
            f"{scheme.activations} is fixed point here, and holds up to {limit:,.0f}, but "
            f"{_listed(found)}. The compiler may refuse the model. Scale those values down in it, "
            "or use another type."
        )
    elif found:
        yield (
            f"float16 overflows above {FLOAT16_MAX:,.0f}, and {_listed(found)}. The chip may give "
            "infinity or NaN. Scale those values down in the model, or use an integer type."
        )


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
            f"The validation data leaves the range that a rewrite is made for: {_listed(worst)}. "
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


def _listed(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f", and {rest:,} more" if rest > 0 else "")
