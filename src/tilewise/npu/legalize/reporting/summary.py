"""From the edits that were chosen to the new model and the report on it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from tilewise.npu.check.placement import running_nodes
from tilewise.npu.check.report import WHOLE_MODEL, CheckReport, Problem, check_model
from tilewise.npu.graph.constants import Folding
from tilewise.npu.graph.mix import wide_tensors_of
from tilewise.npu.graph.values import numeric_outputs, operands
from tilewise.npu.legalize.effort import Effort
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import RefusalError
from tilewise.npu.legalize.report import LegalizeReport, Quality, Rewrite
from tilewise.npu.legalize.reporting import cautions
from tilewise.npu.legalize.reporting.overflow import overflow_of
from tilewise.npu.legalize.reporting.profile import profile
from tilewise.npu.legalize.reporting.remedies import Remedies, deploy_command
from tilewise.npu.legalize.reporting.runnable import require_runnable
from tilewise.npu.legalize.search.confirming import with_vendor_s_figures
from tilewise.npu.legalize.search.selection import Selection
from tilewise.npu.metrics.judge import Scores
from tilewise.npu.metrics.measures import snr_of
from tilewise.npu.pulsar2 import BuildConfig, stretch_entry
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.npu.quantize.schemes import has_8_bits
from tilewise.npu.simulation.cost import Cost, estimate_cost
from tilewise.npu.simulation.running import loadable_format, open_session
from tilewise.npu.simulation.shapes import Shapes, largest_shapes
from tilewise.npu.simulation.slicing import in_slices
from tilewise.npu.vendors.settings import mix_settings
from tilewise.npu.vendors.verdict import overruled
from tilewise.npu.wording import counted, describe_snr
from tilewise.targets.deployment import MIXED, mixed_types

_NO_REWRITE = "Change the model, or run this part on the CPU. Tilewise has no rewrite."
_NO_CONVERSION = RefusalError("it can't be converted", "Export the model again, in such an opset.")
_KEPT = RefusalError("--keep names it", "Leave it out of --keep, or run it on the CPU.")
_NOT_EXACT = "Leave out --exact-only, or run this part on the CPU."
# A model that takes this many times the work is worth another try, with no limit on each rewrite.
_COSTLY = 2


def summarize(selection: Selection, declared: list[ir.Shape | None]) -> LegalizeReport:
    """`declared` are the shapes that the original gives its outputs."""
    job, deployment = selection.job, selection.deployment
    job.progress("Checking the result", 0, None)
    order = {node: index for index, node in enumerate(job.model.graph.all_nodes())}
    edits = sorted(selection.edits, key=lambda edit: order[edit.nodes[-1]])
    rewrites = [*job.rewrites, *(edit.rewrite for edit in edits)]
    model = selection.simulator.finished(edits)
    shapes = largest_shapes(model, job.seen)
    written = _as_written(model, declared)
    inherited = require_runnable(job, written, shapes)
    estimate = estimate_cost(model, shapes, deployment)
    cost = {"before": job.original.cost.totals, "after": estimate.totals}
    snr_db, snr_samples = _in_float(job, model, shapes, cost["after"]) if rewrites else ({}, 0)
    remedies = Remedies(selection)
    warnings = [*dict.fromkeys(cautions.all_warnings(selection, model, remedies)), *inherited]

    left, settings = _check(job, selection, model), mix_settings(model, deployment)
    if selection.outcomes:
        settings = selection.outcomes[1].settings or settings
        pairs = zip(cost.items(), selection.outcomes, strict=True)
        if all(outcome.builds for outcome in selection.outcomes):  # or the two would not compare
            cost = {key: with_vendor_s_figures(own, outcome) for (key, own), outcome in pairs}
    worst = selection.simulator.judge.worst
    original, on_cpu = worst(selection.bar.original), {problem.node for problem in left.problems}
    return LegalizeReport(
        model=ir.to_proto(written),
        target=left.target,
        toolchain=left.toolchain,
        quantize=left.quantize,
        rewrites=rewrites,
        problems=left.problems,
        unknown=left.unknown,
        snr_db=snr_db,
        snr_samples=snr_samples,
        layer_configs=settings.get("layer_configs") or _layer_configs(rewrites, job),
        notes=[*_notes(job, selection, snr_db, cost), *left.notes],
        quality={
            name: Quality(original_db=original[name], legalized_db=snr)
            for name, snr in worst(selection.assessment.snrs).items()
        },
        cost=cost,
        warnings=warnings,
        vendor=left.vendor,
        metrics=selection.assessment.metrics,
        wide_tensors=wide_tensors_of(model, deployment),
        vendor_settings=settings,
        next_command=_next_command(selection, remedies, left.problems),
        _profile=profile(selection, estimate, on_cpu) if job.options.profiles else [],
        _loses_too_much=bool(selection.lost),
    )


def _next_command(selection: Selection, remedies: Remedies, problems: Sequence[Problem]) -> str:
    """What mends the model, or else what takes it to the board. It is empty if nothing is known."""
    job = selection.job
    if selection.assessment.missed:
        return remedies.command
    if selection.withdrawn or selection.bar.missed(selection.assessment):
        can_mix = mixed_types(job.deployment.target) and has_8_bits(job.deployment.scheme)
        if can_mix and not (job.grids or job.deployment.wide_dtype):
            return job.command(quantize=[MIXED])
        return job.command(max_loss=["inf"])
    if job.options.exact_only and any(
        node.name == each.node for node in job.lacking for each in problems
    ):
        return job.command(exact_only=None)
    is_stuck = any(problem.node == WHOLE_MODEL for problem in problems)
    return "" if is_stuck or job.staging else deploy_command(job)


def _as_written(model: ir.Model, declared: list[ir.Shape | None]) -> ir.Model:
    """Shape inference renames and fixes dynamic sizes, and callers go by the declared ones."""
    written = model.clone()
    for output, shape in zip(written.graph.outputs, declared, strict=True):
        output.shape = output.shape if shape is None else shape
    written.ir_version = loadable_format(written)
    return written


def _in_float(
    job: Legalization, model: ir.Model, shapes: Shapes, cost: Cost
) -> tuple[dict[str, float | None], int]:
    """The outputs' SNRs with nothing rounded, and on how many samples."""
    first_cases = job.original.first_cases
    count = min(len(first_cases), Effort.of(model, cost).samples)
    cases = job.track("Comparing", itertools.islice(first_cases, count), count)
    with open_session(in_slices(model, shapes)) as run:
        snrs = snr_of((true, run(sample, "a calibration sample")) for sample, true in cases)
    numeric = numeric_outputs(model)
    outputs = zip(model.graph.outputs, snrs, strict=True)
    return {str(value.name): snr for value, snr in outputs if value in numeric}, count


def _check(job: Legalization, selection: Selection, model: ir.Model) -> CheckReport:
    """The problems that are left, each with why no rewrite took it away."""
    refusals = {node.name: refusal for node, refusal in selection.refusals.items()}
    refusals |= {node.name: _KEPT for node in job.kept} | {WHOLE_MODEL: _NO_CONVERSION}

    def with_cause(problem: Problem) -> Problem:
        if problem.fix:
            return problem
        refusal = refusals.get(problem.node, RefusalError())
        reason = f"{problem.reason}, and {refusal.reason}" if refusal.reason else problem.reason
        usual = _NOT_EXACT if job.options.exact_only and problem.node in refusals else _NO_REWRITE
        return replace(problem, reason=reason, fix=refusal.fix or usual)

    left = check_model(model, selection.deployment)
    left = replace(left, problems=list(map(with_cause, left.problems)))
    scheme = job.deployment.target.schemes[job.deployment.wide_dtype or job.deployment.dtype]
    if scheme.power_of_two and overflow_of(selection, model):
        reason = f"a tensor passes the range of {scheme.activations}, which is fixed point here"
        fix = "Scale the values that the warning names, or use another type."
        left = replace(
            left,
            problems=[Problem(WHOLE_MODEL, "range", "unsupported", reason, fix), *left.problems],
        )
    left = replace(left, problems=[*_without_a_scale(selection, model), *left.problems])
    if not selection.outcomes:
        return left
    return overruled(
        left, model, selection.deployment, selection.outcomes[1], lambda _: _NO_REWRITE
    )


def _without_a_scale(selection: Selection, model: ir.Model) -> Iterator[Problem]:
    """ONNX Runtime gives a tensor with infinities an infinite scale, which the HTP refuses."""
    job = selection.job
    if job.grids or not op_rules(job.deployment.scheme).needs_finite_values:
        return
    seen = selection.simulator.ranges(selection.edits)
    unbounded = {name for name, each in seen.items() if not each.all_finite}
    for node in running_nodes(model, Folding(model), job.deployment.on_host) if unbounded else ():
        names = [value.name for value in (*operands(node), *node.outputs)]
        if (name := next(filter(unbounded.__contains__, names), None)) is not None:
            reason = f"'{name}' is not always finite, so {job.deployment.toolchain} finds no scale"
            fix = "Keep its values finite, as a softer mask does, or use --quantize float16."
            yield Problem(str(node.name), node.op_type, "unsupported", reason, fix)


def _layer_configs(rewrites: list[Rewrite], job: Legalization) -> list[dict[str, object]]:
    """Pulsar2's way to ask for 16 bits."""
    if job.deployment.target.toolchain.config != "pulsar2" or job.deployment.wide_dtype:
        return []
    return [
        stretch_entry([wide.tensor], wide.output, "uint16")
        for rewrite in rewrites
        if (wide := rewrite.needs_16_bits) is not None
    ]


def _notes(
    job: Legalization, selection: Selection, snr_db: Scores, cost: dict[str, Cost]
) -> Iterator[str]:
    before, after = cost["before"], cost["after"]
    growth = max(
        after["bytes"] / max(before["bytes"], 1),
        after["macs"] / before["macs"] if before["macs"] else 0,
    )
    if (
        growth > _COSTLY
        and job.options.tolerance is None
        and not job.options.auto
        and selection.edits
    ):
        yield (
            f"The rewrites make the model {growth:,.1f} times as costly. Try --tolerance auto, "
            "which takes the cheapest that keep it within --max-loss."
        )
    yield from selection.simulator.validation.notes
    if job.deployment.wide_nodes:
        yield "The mix was chosen on those samples too, so other data may give a little less."
    yield from _part_notes(selection)
    yield from (*selection.notes, *job.build.notes, *job.samples.notes, *job.notes)
    gone = {node for edit in selection.edits for node in edit.nodes}
    broken = (it for node, it in job.lacking.items() if node in gone and it.status == "broken")
    for reason, count in Counter(verdict.reason for verdict in broken).items():
        yield f"Rewritten since the build would fail ({counted(count, 'node')}): {reason}."
    if job.grids:
        yield (
            "The model came quantized, and the new nodes are too. Its SNRs are against the same "
            "model with its activations in float."
        )
    if job.build.config is not None and selection.edits:
        yield from _config_notes(job.build.config, [edit.rewrite for edit in selection.edits])
    changed = any(value != math.inf for value in snr_db.values())
    if changed and any(node.op_type.startswith("Random") for node in job.model.graph.all_nodes()):
        yield "The model has random nodes, and whatever noise they add counts against the SNR."


def _part_notes(selection: Selection) -> Iterator[str]:
    figures: dict[str, list[str]] = {}
    for name, part in selection.simulator.judge.truth.parts.items():
        if part.labels:
            figure = f"{describe_snr(selection.assessment.snrs[name])} for {part.origin}"
            figures.setdefault(part.output, []).append(figure)
    for output, each in figures.items():
        how = "tensors of different kinds or ranges, so its worst part counts"
        how = how if each[1:] else "constants to its values, and only the values count"
        yield f"'{output}' joins {how}: {'; '.join(each)}."


def _config_notes(config: BuildConfig, rewrites: list[Rewrite]) -> Iterator[str]:
    if config.calibration_method.lower() != "minmax":
        yield (
            f"The config calibrates by {config.calibration_method}, and the errors here "
            "were simulated for MinMax."
        )
    named = {name for entry in config.layers for name in (*entry.layers, *entry.ops)}
    gone = named.intersection(name for each in rewrites for name in (*each.nodes, *each.ops))
    if gone:
        yield (
            f"The config's layer_configs name {', '.join(sorted(gone))}, which a rewrite replaced. "
            "Name those layers by start_tensor_names and end_tensor_names instead."
        )
