"""Deploy whole networks with one command each, and judge the folders that it writes."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tilewise.npu.vendors.verdict import MOVES
from tools.judge_cases import Row, snr
from tools.judge_models import FOLDER, Sample, real_case
from tools.vendor_runs import ROOT

_VENDORS = {"rk3588": ".venv-rknn", "rv1106": ".venv-rknn", "qnn-htp": ".venv-qnn"}
_STATES = ("--state", "next_past=past", "next_hidden=hidden", "next_tail=tail")
# The chain in float differs from the original only by approximated functions and softer masks.
_LEAST_FLOAT_DB = 30
_RKNN_LAYER = re.compile(r"\] \d+ +(\S+) +\S+ +(NPU|CPU|GPU) .*? \d+/\d+/\d+ ")
_QNN_LAYER = re.compile(r"(?m)^(NPU|CPU) (\S+) ")
_NO_LAYERS = ("InputOperator", "OutputOperator", "QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Trial:
    """`samples` is how many of the validation samples are judged."""

    case: str
    target: str
    flags: Sequence[str] = ()
    samples: int = 64


TRIALS = (
    Trial("detector-with-nms", "rv1106"),
    *(Trial("denoiser", chip, _STATES, 192) for chip in ("rk3588", "rv1106", "qnn-htp", "ax650")),
    *(
        Trial(case, chip, flags)
        for case, flags in (
            ("distilbert-script", ("--metric", "top1")),
            ("whisper-decoder", ("--metric", "top1")),
            ("detr", ()),
        )
        for chip in ("rk3588", "qnn-htp")
    ),
)


def judge_deployments(only: str = "") -> Iterator[Row]:
    """Each folder stays in build/judges/deployed."""
    if only in "sine ax620e":
        yield _sine()
    for trial in TRIALS:
        if only in (label := f"{trial.case} {trial.target}"):
            yield from ((passed, f"{label:27} {text}") for passed, text in _judge(trial))


def _tilewise(*words: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "tilewise", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def _run(model: Path, sample: Sample, *flags: object) -> Sample:
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(given := Path(scratch, "in.npz"), **sample)
        _tilewise("run", model, *flags, "--input", given, "-o", Path(scratch, "out.npz"))
        return dict(np.load(Path(scratch, "out.npz")))


def _sine() -> Row:
    source, folder = FOLDER / "sine", FOLDER / "deployed" / "sine-ax620e"
    subprocess.run([sys.executable, ROOT / "examples/sin_model.py", source], check=True)
    chip, data = ("--target", "ax620e", "--toolchain", "3.3"), source / "input_data.tar"
    report = _tilewise("deploy", source / "sin.onnx", *chip, "--calibration", data, "-o", folder)
    x = np.load(source / "x.npy")
    (stage,) = report["stages"]
    (layers,) = json.loads((folder / stage["config"]).read_text())["quant"]["layer_configs"]
    nodes = {node.name for node in onnx.load(folder / stage["file"]).graph.node}
    is_wide = layers["data_type"] == "U16" and set(layers["layer_names"]) == nodes
    rounding = ("--target", "ax620e", "--quantize", "uint16", "--calibration", data)
    results = _run(folder, {"x": x}), _run(folder / stage["file"], {"x": x}, *rounding)
    errors = [np.abs(result["z"] - np.sin(x.astype(np.float64))).max() for result in results]
    text = "sine ax620e: {:.2g} from the true sine in float, {:.2g} in its config's uint16"
    return report["ok"] and is_wide and max(errors) < 0.01, text.format(*errors)


def _judge(trial: Trial) -> Iterator[Row]:
    case, folder = real_case(trial.case), FOLDER / "deployed" / f"{trial.case}-{trial.target}"
    vendor = ROOT / _VENDORS[trial.target] / "bin/python" if trial.target in _VENDORS else None
    with tempfile.TemporaryDirectory() as unseen:
        for path in sorted((case.folder / "validation").iterdir())[: trial.samples]:
            shutil.copy(path, unseen)
        report = _tilewise(
            *("deploy", case.model, "--target", trial.target, "-o", folder, *trial.flags),
            *("--calibration", case.folder / "calibration", "--validation", unseen),
            *(("--vendor", vendor) if vendor else ()),
        )
    if "error" in report:
        yield False, report["error"]
        return
    folder.with_suffix(".json").write_text(json.dumps(report, indent=2))
    stages, wide = report["stages"], len(report["wide_tensors"])
    layout = (
        f"{' '.join(stage['device'] for stage in stages)}; {report['npu_share']:.1%} on the NPU"
    )
    problems = "".join(f"; {each['node']}: {each['reason']}" for each in report["problems"][:3])
    yield report["ok"], f"{layout}; {wide} tensors in 16 bits{problems}"
    is_theirs = any("'s simulator." in note for note in report["notes"])
    judged = "in the vendor's simulator" if is_theirs else "in our simulation"
    holds = all(metric["ok"] for metric in report["metrics"])
    yield holds and is_theirs == bool(vendor), f"{judged}: {_metrics(report)}"

    sample = case.samples("validation")[10 % len(case.samples("validation"))]
    yield _in_float(case.model, folder, sample)
    if vendor:
        yield from _builds(report, folder, vendor)
    for stage in stages:
        if "object" in stage:
            yield _under_qemu(folder, stages, stage, sample)


def _metrics(report: dict[str, Any]) -> str:
    figures = (
        f"{each['part'] or each['output']} {each['kind']} {_figure(each)}"
        for each in report["metrics"]
    )
    return ", ".join(dict.fromkeys(figures))


def _figure(metric: dict[str, Any]) -> str:
    """JSON has null for an infinite value, as for an unknown one."""
    if metric["value"] is None:
        return "exact" if metric["ok"] else "unknown"
    return f"{metric['value']:.3g}"


def _run_onnx(path: Path, tensors: Sample) -> Sample:
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {each.name: tensors[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def _in_float(model: Path, folder: Path, sample: Sample) -> Row:
    true, got = _run_onnx(model, sample), _run(folder, sample)
    least = min(
        np.inf if np.array_equal(true[name], got[name]) else snr(true[name], got[name])
        for name in true
    )
    return least >= _LEAST_FLOAT_DB, f"tilewise run, against the original: {least:.1f} dB at least"


def _builds(report: dict[str, Any], folder: Path, vendor: Path) -> Iterator[Row]:
    """A copy of each stage is built again by its script, with nothing of Tilewise's to import."""
    stages = [stage for stage in report["stages"] if stage["device"] == "npu"]
    left = sorted(layer.partition(":")[0] for layer in report["vendor"]["cpu_layers"])
    sizes = [(folder / stage["built"]).stat().st_size for stage in stages if "built" in stage]
    text = f"built, {sum(sizes):,} bytes; layers on the CPU: {left or 'none'}"
    yield len(sizes) == len(stages) and MOVES.issuperset(left), text
    layers, are_written = [], True
    for stage in (stage for stage in stages if "built" in stage):
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(shutil.copytree((folder / stage["script"]).parent, Path(scratch, "stage")))
            (built := copy / Path(stage["built"]).name).unlink()
            ran = subprocess.run([vendor, "-I", copy / "build.py"], capture_output=True, text=True)
            are_written &= ran.returncode == 0 and built.exists()
        layers += _RKNN_LAYER.findall(ran.stdout + ran.stderr)
        layers += [(op, place) for place, op in _QNN_LAYER.findall(ran.stdout)]
    theirs = sorted(op for op, place in layers if place != "NPU" and op not in _NO_LAYERS)
    ours = [op for op in left if op not in _NO_LAYERS]
    text = f"its script builds {len(layers)} layers; on the CPU: {theirs or 'none'}"
    yield are_written and bool(layers) and theirs == ours, text


def _under_qemu(
    folder: Path, stages: Sequence[dict[str, Any]], stage: dict[str, Any], sample: Sample
) -> Row:
    from tests.c_programs import ARM, Call, run_calls

    tensors = dict(sample)
    for earlier in stages[: stages.index(stage)]:
        tensors |= _run_onnx(folder / earlier["file"], tensors)
    inputs = {name: tensors[name] for name in stage["inputs"]}
    wanted = list(map(_run(folder / stage["file"], inputs).get, stage["outputs"]))
    has_workspace = "WORKSPACE_BYTES" in (folder / stage["header"]).read_text()
    call = Call(Path(stage["object"]).stem, list(inputs.values()), wanted, has_workspace)
    with tempfile.TemporaryDirectory() as scratch:
        for key in ("object", "header"):
            shutil.copy(folder / stage[key], scratch)
        (got,) = run_calls(ARM.values[0], Path(scratch), [call])
    is_same = [array.tobytes() for array in got] == [array.tobytes() for array in wanted]
    return is_same, f"{stage['object']} under qemu: {'the same' if is_same else 'other'} bits"
