"""From a plan to its folder, its manifest and its report."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path

from tilewise import __version__
from tilewise._errors import UnsupportedError
from tilewise._files import ignoring_inputs
from tilewise.npu.deploy import manifest
from tilewise.npu.deploy.building import ChainOutcome, calibration_of
from tilewise.npu.deploy.folder import StageFolder, write_json
from tilewise.npu.deploy.partition import LEAST_SHARE, NPU
from tilewise.npu.deploy.planning import Plan, origin_of
from tilewise.npu.deploy.replacing import digest, files_in
from tilewise.npu.deploy.report import DeployReport
from tilewise.npu.deploy.running import open_chain
from tilewise.npu.deploy.stages import Stage
from tilewise.npu.fixes import spell_fix
from tilewise.npu.graph.constants import RANDOM_OPS
from tilewise.npu.graph.mix import wide_tensors_of
from tilewise.npu.graph.values import numeric_outputs
from tilewise.npu.legalize.report import LegalizeReport
from tilewise.npu.metrics.measures import snr_of
from tilewise.npu.simulation.running import open_model
from tilewise.npu.wording import listed

# onnxruntime rounds float16 where a stage ends, and that type has 66 dB in all.
_SAME_DB = 40.0
_MOST_COMPARED = 2


def write_stages(plan: Plan, folder: Path, directory: Path) -> tuple[DeployReport, list[str]]:
    """Returns the report, and the files that the build scripts will write."""
    selection, legalized = plan.selection, plan.report
    job, deployment = selection.job, selection.deployment
    calibration = calibration_of(plan.stages, job.samples)
    outcome = selection.outcomes[1] if selection.outcomes else None
    built = outcome.files if isinstance(outcome, ChainOutcome) else {}
    entries, expected, wide = [], [], dict[str, str]()
    for place, stage in enumerate(plan.stages):
        own = StageFolder(folder, place, stage)
        if stage.device == NPU:
            own.add_build(
                deployment, _layer_types(plan, stage), calibration[place], built.get(place)
            )
            wide |= wide_tensors_of(stage.model, deployment)
        else:
            own.add_object()
            own.entry["reasons"] = list(_reasons(plan, stage))
        entries.append(own.entry)
        expected += own.expected
    inherited = {field.name: getattr(legalized, field.name) for field in fields(LegalizeReport)}
    report = DeployReport(
        **inherited, directory=directory, stages=entries, npu_share=plan.npu_share
    )
    report = replace(
        report,
        wide_tensors=wide,
        warnings=[*_share_warning(plan), *legalized.warnings],
    )
    command = "" if report.ok else _command_with_fixes(plan) or report.next_command
    return replace(report, next_command=command), expected


def _command_with_fixes(plan: Plan) -> str:
    """Work may stay on the CPU for a setting that never varies, such as a sample rate."""
    job = plan.selection.job
    on_cpu = {name for stage in plan.stages if stage.device != NPU for name in stage.inputs}
    if plan.npu_share >= LEAST_SHARE or job.sample_count < 2:
        return ""
    samples = iter(job.samples)
    fixes = {
        name: array.item()
        for name, array in next(samples).items()
        if array.size == 1 and array.dtype.kind in "biu" and name in on_cpu
        if name not in job.options.states.values()
    }
    for sample in samples if fixes else ():
        fixes = {name: value for name, value in fixes.items() if sample[name].item() == value}
    words = [spell_fix(*pair) for pair in {**job.build.fixes, **fixes}.items()]
    return job.command(fix=words) if fixes else ""


def _layer_types(plan: Plan, stage: Stage) -> dict[str, str]:
    """From the mix, or from the user's config. A rewrite's nodes have the type of the old one."""
    job, deployment, types = plan.selection.job, plan.selection.deployment, {}
    for node in stage.model.graph.all_nodes():
        if node.name in deployment.wide_nodes:
            types[str(node.name)] = str(deployment.wide_dtype)
        elif (origin := origin_of(node.name, job.layer_types)) is not None:
            types[str(node.name)] = job.layer_types[origin]
    return types


def _reasons(plan: Plan, stage: Stage) -> Iterator[str]:
    nodes: dict[str, list[str]] = defaultdict(list)
    for node in stage.model.graph:
        if node.name in plan.reasons:
            nodes[plan.reasons[node.name]].append(f"{node.name} ({node.op_type})")
    return (f"{listed(names)}: {reason}" for reason, names in nodes.items())


def _share_warning(plan: Plan) -> Iterator[str]:
    if all(stage.device != NPU for stage in plan.stages):
        share = "No part of the model is"
    elif plan.npu_share < LEAST_SHARE:
        share = f"Only {math.floor(100 * plan.npu_share)}% of the multiply-accumulates are"
    else:
        return
    yield (
        f"{share} on the NPU, where it takes {LEAST_SHARE:.0%} of that work to be ok. "
        "Each CPU stage lists the nodes that had to leave the NPU. Change those, or the target."
    )


def write_manifest(
    plan: Plan, report: DeployReport, folder: Path, expected: Collection[str]
) -> None:
    """It comes last, and the folder must then run as the model that was judged does."""
    job = plan.selection.job
    digests = {name: digest(folder / name) for name in files_in(folder)}
    tensors = {value.name: value for stage in plan.stages for value in stage.model.graph.outputs}
    outputs = (tensors.get(value.name, value) for value in job.model.graph.outputs)
    finite = (
        {**metric, "value": value if value is not None and math.isfinite(value) else None}
        for metric in report.metrics
        for value in [metric["value"]]
    )
    record = {
        "format": manifest.FORMAT,
        "written_by": f"tilewise {__version__}",
        "ok": report.ok,
        "target": report.target,
        "toolchain": report.toolchain,
        "quantize": report.quantize,
        "inputs": list(map(manifest.tensor_entry, job.model.graph.inputs)),
        "outputs": list(map(manifest.tensor_entry, outputs)),
        "state": dict(job.options.states),
        "stages": report.stages,
        "npu_share": report.npu_share,
        "wide_tensors": report.wide_tensors,
        "metrics": list(finite),
        "problems": list(map(asdict, report.problems)),
        "warnings": report.warnings,
        "files": digests | dict.fromkeys(expected),
    }
    write_json(folder / manifest.NAME, record)
    job.progress("Running the stages", 0, None)
    with ignoring_inputs():
        _require_same_results(plan, manifest.read_manifest(folder))


def _require_same_results(plan: Plan, written: manifest.Manifest) -> None:
    selection = plan.selection
    model = selection.simulator.finished(selection.edits)
    samples = list(itertools.islice(selection.job.samples, _MOST_COMPARED))
    with open_chain(written, compiled=False) as run:
        results = list(map(run, samples))
    if any(node.op_type in RANDOM_OPS for node in model.graph.all_nodes()):
        return
    with open_model(model, "a calibration sample") as run_whole:
        wanted = list(map(run_whole, samples))
    for name in (str(value.name) for value in numeric_outputs(model)):
        pairs = (([true[name]], [got[name]]) for true, got in zip(wanted, results, strict=True))
        (snr,) = snr_of(pairs)
        if snr is None or snr < _SAME_DB:
            raise UnsupportedError(
                f"The folder is not written, since its stages give another '{name}' than the whole "
                "model does. This is a fault in Tilewise. To get round it, use tilewise legalize."
            )
