"""Judge single rewrites in the vendors' simulators.

Each transcendental op that a target lacks must land wholly on its NPU within the default
tolerance, and each small network must do so at most 3 dB worse than with the op left on the CPU.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnxruntime

from tilewise.npu.legalize.report import LegalizeReport
from tilewise.npu.vendors.jobs import Outcome, VendorJob
from tilewise.onnx import legalize
from tilewise.targets.deployment import Deployment, deploy
from tools import judge_cases as cases
from tools.judge_cases import Row
from tools.vendor_runs import run_jobs

SETTINGS = (
    *("rk3588 int8", "rv1106 int8", "qnn-htp uint8"),
    *("rk3588 int16", "rk3588 float16", "qnn-htp uint16", "qnn-htp float16"),
)
MAX_STEPS = 2
MAX_WIDE_ERROR = 0.004  # of the output's range
MAX_LOSS_DB = 3

# Steps are whole only up to float32's rounding of the two scales.
_STEP_ROUNDING = 1e-3
_NETWORKS = {"snake": ["Sin"], "fourier": ["Sin", "Cos"], "log": ["Log"]}
# Below rank 4, rk3588 reshapes on its CPU unless the last axis is a multiple of 16.
_SHAPES = (
    (256,),
    (4, 256),
    (1, 24, 96),
    (1, 128, 512),
    (1, 32, 56, 56),
    (1, 1024, 7, 7),
    (2, 3, 20, 20),
)


def _deployments(only: str) -> Iterator[tuple[str, Deployment]]:
    for setting in SETTINGS:
        if only in setting:
            target, dtype = setting.split()
            yield setting, deploy(target, quantize=dtype)


def _legalize(deployment: Deployment, model: object, **options: object) -> LegalizeReport:
    return legalize(model, target=deployment.target, quantize=deployment.dtype, **options)


def judge_ops(only: str = "") -> Iterator[Row]:
    """One-op models over several ranges; at 8 bits, over more of them, and over several shapes."""
    for setting, deployment in _deployments(only):
        dtype = deployment.dtype
        is_narrow = dtype.endswith("int8")
        trials: list[tuple[str, cases.Range, tuple[int, ...]]] = [
            (op, limits, cases.MAP_SHAPE)
            for op, (_, ranges) in cases.TRANSCENDENTALS.items()
            if deployment.judge(op).is_problem
            for limits in (ranges if is_narrow else ranges[:2])
        ]
        trials += [("Asinh", (-6, 10), shape) for shape in _SHAPES if is_narrow]
        reports, jobs = [], []
        for op, limits, shape in trials:
            x = cases.sweep(*limits, shape)
            # The error of one op is judged here, not what a whole model would lose by it.
            options = {"calibration": [{"x": x}], "max_loss": math.inf}
            reports.append(_legalize(deployment, cases.one_op(op, shape), **options))
            jobs.append(
                VendorJob(
                    reports[-1].model, deployment, [{"x": x}], [{"x": cases.on_grid(x, dtype)}]
                )
            )
        for (op, limits, shape), report, outcome in zip(
            trials, reports, run_jobs(jobs), strict=True
        ):
            accurate, figure = _op_error(op, cases.sweep(*limits, shape), dtype, outcome)
            name = f"{op} {limits[0]:.4g}..{limits[1]:.4g}"
            name += "" if shape == cases.MAP_SHAPE else f" {list(shape)}"
            text = f"{setting:15} {name:32} {figure}  {_describe(report, outcome)}"
            yield not report.problems and _on_npu(outcome) and accurate, text


def _op_error(op: str, x: cases.Array, dtype: str, outcome: Outcome) -> Row:
    if not outcome.outputs:
        return False, "not simulated"
    function, y = cases.TRANSCENDENTALS[op][0], outcome.outputs[0]["y"].reshape(x.shape)
    if dtype.endswith("int8"):
        steps = cases.steps_from_ideal(function, x, y)
        return steps <= MAX_STEPS + _STEP_ROUNDING, f"{steps:5.2f} steps"
    true = function(cases.on_grid(x, dtype).astype(np.float64))
    error = np.abs(y - true).max() / (max(true.max(), 0) - min(true.min(), 0))
    return error <= MAX_WIDE_ERROR, f"{error:6.3%} of the range"


def judge_networks(only: str = "") -> Iterator[Row]:
    """Where the target runs the op, it is avoided, and the rewrite stands against the native op."""
    calibration, unseen = cases.noise_samples(8, seed=1), cases.noise_samples(4, seed=2)
    trials, jobs = [], []
    for setting, deployment in _deployments(only):
        for kind, ops in _NETWORKS.items():
            if kind == "fourier" and deployment.judge("Concat").is_problem:
                continue  # No rewrite could put it wholly on the NPU.
            model = cases.conv_network(kind)
            report = _legalize(deployment, model, calibration=calibration, avoid=ops)
            trials.append((f"{setting:15} {kind + ' network':16}", model, report))
            jobs += [
                VendorJob(each, deployment, calibration, unseen) for each in (model, report.model)
            ]
    outcomes = run_jobs(jobs)
    for (name, model, report), original, rewritten in zip(
        trials, outcomes[::2], outcomes[1::2], strict=True
    ):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        true = np.array([session.run(None, sample)[0] for sample in unseen])
        before, after = (
            cases.snr(true, np.array([outputs["y"] for outputs in outcome.outputs]))
            if outcome.outputs
            else math.nan
            for outcome in (original, rewritten)
        )
        accurate = before - after <= MAX_LOSS_DB or after > cases.AMPLE_DB
        place = "NPU" if _on_npu(original) else "CPU"
        figures = f"{after:.1f} dB, against {before:.1f} with the op on the {place}"
        text = f"{name} {figures}  {_describe(report, rewritten)}"
        yield not report.problems and _on_npu(rewritten) and accurate, text


def _on_npu(outcome: Outcome) -> bool:
    return outcome.builds and not outcome.cpu_layers


def _describe(report: LegalizeReport, outcome: Outcome) -> str:
    strategies = "; ".join(rewrite.strategy for rewrite in report.rewrites) or "no rewrite"
    on_cpu = " ".join(layer.op for layer in outcome.cpu_layers)
    trouble = "" if _on_npu(outcome) else f"  [{outcome.message or f'on the CPU: {on_cpu}'}]"
    return strategies + trouble + "  [problems are left]" * bool(report.problems)
