"""Judge repairs, mixes and verdicts on whole networks, by what their tasks need.

`legalize` runs as a user runs it, with no vendor, and never sees the validation samples.
"""

import json
import tempfile
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from benchmarks.legalize_models import Usage, measure, measure_peer
from tilewise.frontends.onnx.loader import annotate
from tilewise.npu.graph.values import holds_floats, operands
from tilewise.npu.vendors.jobs import Outcome, VendorJob
from tilewise.npu.vendors.verdict import MOVES
from tilewise.targets.deployment import deploy
from tools.judge_cases import Array, Row, snr
from tools.judge_models import Case, Sample, real_case
from tools.vendor_runs import run_auto_hybrid, run_jobs

LEAST_ANSWERS, LEAST_F1 = 0.95, 0.95
MOST_SECONDS, MOST_MEMORY_RATIO = 300, 4
# The boxes of the detector's output. Its other rows are scores.
_BOXES = 4


@dataclass(frozen=True)
class Task:
    case: str
    target: str
    quantize: str
    metric: str = ""

    def __str__(self) -> str:
        return f"{self.case} {self.target} {self.quantize}"


TASKS = (
    Task("distilbert-dynamo", "rk3588", "mixed"),
    Task("distilbert-dynamo", "qnn-htp", "uint8", "top1"),
    *(
        Task(f"distilbert-{exporter}", "rk3588", "int8", "top1")
        for exporter in ("script", "dynamo")
    ),
    Task("whisper-encoder", "rk3588", "int8"),
    Task("whisper-encoder", "rk3588", "mixed"),
    Task("whisper-encoder", "qnn-htp", "mixed"),
    Task("whole-dinov2", "rk3588", "mixed"),
    Task("trained-detector", "rk3588", "int8"),
    *(Task("trained-detector", target, "mixed") for target in ("rk3588", "qnn-htp")),
)


def judge_tasks(only: str = "") -> Iterator[Row]:
    for task in (task for task in TASKS if only in str(task)):
        with tempfile.TemporaryDirectory() as scratch:
            rows = _judge(task, real_case(task.case), Path(scratch))
            yield from ((passed, f"{task}: {text}") for passed, text in rows)


def _judge(task: Task, case: Case, scratch: Path) -> Iterator[Row]:
    flags = ["--target", task.target, "--quantize", task.quantize, "--json"]
    flags += ["--calibration", case.folder / "calibration", "-o", scratch / "out.onnx"]
    used = measure(
        "-m",
        "tilewise",
        "legalize",
        case.model,
        *flags,
        *["--metric", task.metric] * bool(task.metric),
    )
    report, is_mixed = json.loads(used.stdout), task.quantize == "mixed"
    if is_mixed and task.case.startswith("distilbert"):
        yield _effort(used, measure_peer(case.model, case.folder / "calibration", scratch))

    model = annotate(ir.load(scratch / "out.onnx"))
    deployment = deploy(task.target, quantize=task.quantize)
    deployment = deployment.widened(wide_nodes_of(model, report["wide_tensors"]))
    job = VendorJob(model, deployment, case.samples("calibration"), case.samples("validation"))
    (outcome,) = run_jobs([job])
    if not (outcome.builds and outcome.outputs):
        yield False, outcome.message
        return
    true = float_outputs(onnx.load(case.model), job.inputs)
    got = _outputs(outcome, true)
    yield _verdict(report["metrics"], true, got)
    foreseen = {problem["op"] for problem in report["problems"]}
    on_cpu = {layer.op for layer in outcome.cpu_layers} - MOVES
    text = f"{len(report['wide_tensors'])} wide tensors; on the CPU: {sorted(on_cpu) or 'no math'}"
    yield on_cpu <= foreseen, text

    if task.case.startswith("distilbert"):
        share = value_of("top1", true, got)
        yield share >= LEAST_ANSWERS, f"{share:.1%} of the float answers, on {len(true)} sentences"
    elif is_mixed and task.case == "trained-detector":
        f1 = value_of("threshold", true[..., _BOXES:, :], got[..., _BOXES:, :])
        convs = [node.name for node in model.graph if node.op_type == "Conv"]
        wide = len(deployment.wide_nodes.intersection(convs))
        yield f1 >= LEAST_F1 and not wide, f"F1 of {f1:.3f}, with {wide} of {len(convs)} Convs wide"
    elif is_mixed and task.target == "rk3588":
        yield from _rivals(job, outcome, true)


def wide_nodes_of(model: ir.Model, tensors: Container[str | None]) -> set[str | None]:
    """The nodes that give these tensors, by name. One that gives no floats goes by its inputs."""
    return {
        node.name
        for node in model.graph.all_nodes()
        for deciding in [list(filter(holds_floats, node.outputs)) or operands(node)]
        if any(value.name in tensors for value in deciding)
    }


def _effort(used: Usage, peer: Usage) -> Row:
    ratio = used.megabytes / peer.megabytes
    text = (
        f"{used.seconds:.0f} s ({used.cpu_seconds:.0f} s of CPU), {used.megabytes:.0f} MB, "
        f"{ratio:.2f} times onnxruntime's"
    )
    return used.seconds < MOST_SECONDS and ratio < MOST_MEMORY_RATIO, text


def _verdict(metrics: Sequence[Mapping[str, Any]], true: Array, got: Array) -> Row:
    """Whether each of our metrics holds where the vendor's does. Only the detector has parts."""
    agrees, texts = True, []
    for metric in metrics:
        rows = slice(None, _BOXES) if metric["kind"] == "snr" else slice(_BOXES, None)
        pair = (true[..., rows, :], got[..., rows, :]) if metric["part"] else (true, got)
        theirs = value_of(metric["kind"], *pair)
        agrees &= metric["ok"] == (theirs >= metric["least"])
        texts.append(f"{metric['kind']} {theirs:.3f}, predicted {metric['value']:.3f}")
    return agrees, "; ".join(texts)


def _rivals(job: VendorJob, mixed: Outcome, true: Array) -> Iterator[Row]:
    """Both are built from the legalized model, so that they have its repairs too."""
    target = job.deployment.target
    automatic = run_auto_hybrid(replace(job, deployment=deploy(target, quantize="int8")))
    (wide,) = run_jobs([replace(job, deployment=deploy(target, quantize="float16"), inputs=())])
    ours, theirs = (snr(true, _outputs(outcome, true)) for outcome in (mixed, automatic))
    yield ours >= theirs, f"{ours:.1f} dB, and auto_hybrid gives {theirs:.1f}"
    text = (
        f"{mixed.cycles:,} cycles; auto_hybrid takes {automatic.cycles:,}, float16 {wide.cycles:,}"
    )
    yield mixed.cycles <= automatic.cycles and mixed.cycles < wide.cycles, text


def float_outputs(model: onnx.ModelProto, samples: Sequence[Sample]) -> Array:
    """The only output, for each sample."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.array([session.run(None, sample)[0] for sample in samples], np.float64)


def _outputs(outcome: Outcome, like: Array) -> Array:
    return np.reshape([outputs["y"] for outputs in outcome.outputs], like.shape)


def value_of(kind: str, true: Array, got: Array) -> float:
    """By the plain definitions, and with none of Tilewise's code. Near ties count."""
    if kind == "top1":
        return float(np.mean(true.argmax(-1) == got.argmax(-1)))
    if kind == "threshold":
        return float(
            2 * np.sum((true > 0.5) & (got > 0.5)) / (np.sum(true > 0.5) + np.sum(got > 0.5))
        )
    return snr(true, got)
