"""Judge `legalize` and `check` on whole models, against the original built the same way."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from tilewise.frontends.onnx.loader import annotate, load_model
from tilewise.npu.vendors.jobs import Outcome, VendorJob
from tilewise.npu.vendors.verdict import MOVES, nodes_of
from tilewise.onnx import check, legalize
from tilewise.targets.deployment import Deployment, deploy
from tools.judge_cases import AMPLE_DB, Row, on_grid, snr
from tools.judge_models import Sample, real_case
from tools.judge_tasks import float_outputs, value_of
from tools.random_models import RandomCase, random_case
from tools.vendor_runs import run_jobs

RANDOM_CASES, LEAST_AGREEMENT = 200, 0.98
MAX_PREDICTION_ERROR_DB = 2
# An output is ruined below the first figure, or once it has lost the second: a whole bit.
RUINED_DB, RUINOUS_LOSS_DB = 12, 6


@dataclass(frozen=True)
class Trial:
    """`cycles` and `traffic` are the most that the legalized model may cost, as ratios."""

    case: str
    target: str
    dtype: str
    cycles: float = math.inf
    traffic: float = math.inf


_EXPORTERS = ("script", "dynamo")
TRIALS = (
    Trial("snake", "rk3588", "int8", cycles=1.2, traffic=2),
    Trial("snake", "rk3588", "float16"),
    Trial("conv-exp-conv", "rk3588", "int8", cycles=1.1, traffic=1.5),
    *(Trial(f"smollm2-{exporter}", "rk3588", "float16") for exporter in _EXPORTERS),
    *(Trial(f"dinov2-{exporter}", "rv1106", "int8") for exporter in _EXPORTERS),
    *(Trial(f"dinov2-{exporter}", "qnn-htp", "uint8", traffic=1) for exporter in _EXPORTERS),
    *(Trial("detector", *setting) for setting in (("rk3588", "int8"), ("qnn-htp", "uint8"))),
)


def judge_real_models(only: str = "") -> Iterator[Row]:
    """`legalize` never sees the validation samples, on which the vendor's simulator judges."""
    trials = [it for it in TRIALS if only in f"{it.case} {it.target} {it.dtype}"]
    reports, jobs = [], []
    for trial in trials:
        case, deployment = real_case(trial.case), deploy(trial.target, quantize=trial.dtype)
        data = case.samples("calibration"), case.samples("validation")
        options = {"target": trial.target, "quantize": trial.dtype, "tolerance": "auto"}
        reports.append(legalize(case.model, calibration=data[0], **options))
        model = onnx.load(case.model)
        # On the HTP, the cost to beat is that after ONNX Runtime's own fusions.
        rival = VendorJob(model, deployment, *data, preprocess=trial.target == "qnn-htp")
        jobs += [
            VendorJob(model, deployment, *data),
            rival,
            VendorJob(reports[-1].model, deployment, *data),
        ]
    outcomes = run_jobs(jobs)
    for index, (trial, report) in enumerate(zip(trials, reports, strict=True)):
        job, (original, rival, legalized) = jobs[3 * index], outcomes[3 * index : 3 * index + 3]
        label = f"{trial.case:15} {trial.target:8} {trial.dtype:8}"
        if failures := [it.message for it in (original, rival, legalized) if not it.outputs]:
            yield False, f"{label} {failures[0]}"
            continue
        before, after = _snrs(job.model, job.inputs, original, legalized)
        rows = [
            _placement(not report.problems, original, legalized),
            _cost(trial, rival, legalized),
            *(_accuracy(trial, name, before[name], after[name]) for name in before),
            *(
                _prediction(name, quality, before[name] - after[name])
                for name, quality in report.quality.items()
            ),
            _agreement(job.model, job.deployment, original),
        ]
        yield from ((passed, f"{label} {text}") for passed, text in rows)


def _snrs(
    model: onnx.ModelProto, samples: Sequence[Sample], *outcomes: Outcome
) -> list[dict[str, float]]:
    """Each outcome's, by output, against the model in float."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    true = [dict(zip(names, session.run(None, sample), strict=True)) for sample in samples]

    def joined(results: Sequence[Sample], name: str) -> np.ndarray:
        return np.concatenate([result[name].ravel() for result in results]).astype(np.float64)

    return [
        {name: snr(joined(true, name), joined(it.outputs, name)) for name in names}
        if it.outputs
        else dict.fromkeys(names, math.nan)
        for it in outcomes
    ]


def _math_on_cpu(outcome: Outcome) -> list[str]:
    return [layer.op for layer in outcome.cpu_layers if layer.op not in MOVES]


def _placement(ok: bool, original: Outcome, legalized: Outcome) -> Row:
    left = _math_on_cpu(legalized)
    text = f"math layers on the CPU: {len(_math_on_cpu(original))} before, {left or 'none'} after"
    return ok and legalized.builds and not left, text + ("" if ok else "; the report has problems")


def _cost(trial: Trial, rival: Outcome, legalized: Outcome) -> Row:
    traffic = legalized.bytes / rival.bytes
    text = f"traffic: {rival.bytes // 1024:,} KB, times {traffic:.3f}"
    cycles = legalized.cycles / rival.cycles if rival.cycles else 0
    text += f"; cycles: {rival.cycles:,}, times {cycles:.2f}" if cycles else ""
    return traffic <= trial.traffic and cycles <= trial.cycles, text


def _accuracy(trial: Trial, name: str, before: float, after: float) -> Row:
    is_narrow = trial.dtype.endswith("int8")
    passed = before - after <= 1 if is_narrow else before - after <= 3 or after > AMPLE_DB
    return passed, f"'{name}': {before:.1f} dB before, {after:.1f} after"


def _prediction(name: str, quality: dict[str, float], loss: float) -> Row:
    before, after = quality["original_db"], quality["legalized_db"]
    text = f"'{name}' loses {loss:.1f} dB; predicted {before - after:.1f}, from {before:.1f}"
    return abs(before - after - loss) <= MAX_PREDICTION_ERROR_DB, text


def _agreement(source: onnx.ModelProto, deployment: Deployment, outcome: Outcome) -> Row:
    """Whether `check` names the CPU layers. A fused layer is named by any of its nodes."""
    report = check(source, target=deployment.target, quantize=deployment.dtype)
    named = {problem.node for problem in report.problems}
    found = nodes_of(outcome.cpu_layers, annotate(load_model(source)), deployment)
    groups = [{str(node.name) for node in nodes} for nodes in found]
    pairs = zip(outcome.cpu_layers, groups, strict=True)
    missed = [layer.name for layer, nodes in pairs if layer.op not in MOVES and not nodes & named]
    alarms = sorted(named.difference(*groups))
    text = f"check names {len(named)} nodes; missed: {missed or 'none'}; false: {alarms or 'none'}"
    return not missed and not alarms, text


def _ideal_snr(model: onnx.ModelProto, samples: Sequence[Sample]) -> float:
    """With the input and the output rounded to 8 bits, and nothing else."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    inputs = np.array([sample["x"] for sample in samples])
    true, rounded = (
        np.array([session.run(None, {"x": x})[0] for x in it]) for it in (inputs, on_grid(inputs))
    )
    return snr(true, on_grid(rounded))


def judge_random_models(
    only: str = "", make: Callable[[int], RandomCase] = random_case
) -> Iterator[Row]:
    """The metrics must hold where they do in the vendor's simulator, on unseen samples. None may
    be ok while its output is ruined. `only` is FIRST:END.
    """
    seeds = range(*map(int, only.split(":"))) if only else range(RANDOM_CASES)
    cases, reports, jobs = list(map(make, seeds)), [], []
    for seed, case in zip(seeds, cases, strict=True):
        options = {"target": case.target, "quantize": case.dtype, "calibration": case.calibration}
        reports.append(legalize(case.model, tolerance="auto" if seed % 2 else None, **options))
        setting = deploy(case.target, quantize=case.dtype), case.calibration, case.unseen
        jobs += [VendorJob(case.model, *setting), VendorJob(reports[-1].model, *setting)]
    outcomes, agreed, ruined = run_jobs(jobs), 0, 0
    runs = zip(seeds, cases, reports, outcomes[::2], outcomes[1::2], strict=True)
    for seed, case, report, original, legalized in runs:
        before, after = (snrs["y"] for snrs in _snrs(case.model, case.unseen, original, legalized))
        if case.dtype.endswith("int8"):
            # On the HTP, a model that is all on the CPU is not quantized at all.
            before = np.fmin(before, _ideal_snr(case.model, case.unseen))
        (metric,), theirs = report.metrics, math.nan
        if legalized.outputs:
            true = float_outputs(case.model, case.unseen)
            got = np.reshape([outputs["y"] for outputs in legalized.outputs], true.shape)
            theirs = value_of(metric["kind"], true, got)
        holds = legalized.builds and theirs >= metric["least"]
        # Problems are a verdict of their own: such a model need not build.
        agrees = metric["ok"] == holds or (bool(report.problems) and not legalized.builds)
        spoilt = before - after > RUINOUS_LOSS_DB and after <= AMPLE_DB
        is_ruined = report.ok and (spoilt or not after >= RUINED_DB or not legalized.builds)
        agreed, ruined = agreed + agrees, ruined + is_ruined
        if is_ruined or not agrees:
            figures = f"{metric['kind']} {theirs:.3f}, predicted {metric['value']}"
            figures += f"; {before:.1f} dB before, {after:.1f} after {legalized.message}"
            yield not is_ruined, f"seed {seed}, {case.name}, {case.target} {case.dtype}: {figures}"
    yield agreed >= LEAST_AGREEMENT * len(seeds), f"{agreed} of {len(seeds)} verdicts agree"
    yield not ruined, f"{sum(report.ok for report in reports)} are ok, and {ruined} of those ruined"
