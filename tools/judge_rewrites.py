"""Have the vendors' compilers judge `legalize`: `make judges`, or

    python -m tools.judge_rewrites [TARGET ...]

Each transcendental op that a target lacks must land wholly on its NPU within 2 steps, and each
small network must do so at most 3 dB worse than with the op left on the CPU.
"""

import argparse
import sys
from collections.abc import Iterator

import numpy as np
import onnxruntime

from tilewise.npu.legalize.report import LegalizeReport
from tilewise.npu.vendors.jobs import Job, Outcome
from tilewise.onnx import legalize
from tilewise.targets.deployment import deploy
from tools import judge_cases as cases
from tools.vendor_runs import run_jobs

TARGETS = ("rk3588", "rv1106", "qnn-htp")
MAX_STEPS = 2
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

Row = tuple[bool, str]


def judge_ops(target: str) -> Iterator[Row]:
    """One-op models over several ranges, then one op over several shapes."""
    deployment = deploy(target)
    trials: list[tuple[str, cases.Range, tuple[int, ...]]] = [
        (op, limits, cases.MAP_SHAPE)
        for op, (_, ranges) in cases.TRANSCENDENTALS.items()
        if deployment.judge(op).is_problem
        for limits in ranges
    ]
    trials += [("Asinh", (-6, 10), shape) for shape in _SHAPES]
    reports, jobs = [], []
    for op, limits, shape in trials:
        data = [{"x": cases.sweep(*limits, shape)}]
        reports.append(legalize(cases.one_op(op, shape), target=target, calibration=data))
        jobs.append(Job(reports[-1].model, deployment, data, [{"x": cases.on_grid(data[0]["x"])}]))
    outcomes = run_jobs(jobs)
    for (op, limits, shape), report, job, outcome in zip(
        trials, reports, jobs, outcomes, strict=True
    ):
        steps = np.inf
        if outcome.outputs:
            x, y = job.calibration[0]["x"], outcome.outputs[0]["y"]
            steps = cases.steps_from_ideal(cases.TRANSCENDENTALS[op][0], x, y.reshape(x.shape))
        passed = report.ok and _on_npu(outcome) and steps <= MAX_STEPS + _STEP_ROUNDING
        name = f"{op} {limits[0]:.4g}..{limits[1]:.4g}"
        name += "" if shape == cases.MAP_SHAPE else f" {list(shape)}"
        yield passed, f"{name:32} {steps:5.2f} steps  {_describe(report, outcome)}"


def judge_networks(target: str) -> Iterator[Row]:
    """Where the target runs the op, it is avoided, and the rewrite stands against the native op."""
    calibration, unseen = cases.noise_samples(8, seed=1), cases.noise_samples(4, seed=2)
    for kind, ops in _NETWORKS.items():
        model = cases.conv_network(kind)
        report = legalize(model, target=target, calibration=calibration, avoid=ops)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        true = np.array([session.run(None, sample)[0] for sample in unseen])
        jobs = [Job(each, deploy(target), calibration, unseen) for each in (model, report.model)]
        original, rewritten = run_jobs(jobs)
        before, after = (
            cases.snr(true, np.array([outputs["y"] for outputs in outcome.outputs]))
            if outcome.outputs
            else np.nan
            for outcome in (original, rewritten)
        )
        passed = report.ok and _on_npu(rewritten) and before - after <= MAX_LOSS_DB
        place = "NPU" if _on_npu(original) else "CPU"
        figures = f"{after:.1f} dB, against {before:.1f} with the op on the {place}"
        yield passed, f"{kind + ' network':32} {figures}  {_describe(report, rewritten)}"


def _on_npu(outcome: Outcome) -> bool:
    return outcome.builds and not outcome.cpu_layers


def _describe(report: LegalizeReport, outcome: Outcome) -> str:
    strategies = "; ".join(rewrite.strategy for rewrite in report.rewrites) or "no rewrite"
    trouble = "" if _on_npu(outcome) else f"  [{outcome.message or outcome.cpu_layers}]"
    return strategies + trouble


def main() -> int:
    parser = argparse.ArgumentParser(description="Judge legalize by the vendors' compilers.")
    parser.add_argument("targets", nargs="*", default=TARGETS, metavar="TARGET")
    failures = 0
    for target in parser.parse_args().targets:
        results = []
        for judge in (judge_ops, judge_networks):
            for passed, text in judge(target):
                print(f"{target:8} {'ok  ' if passed else 'FAIL'} {text}", flush=True)
                results.append(passed)
        print(f"{target}: {sum(results)} of {len(results)} passed\n")
        failures += results.count(False)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
