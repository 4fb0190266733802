"""Build and simulate models with the vendors' own compilers, with no chip attached.

Each compiler lives in a virtual environment of its own (tools/vendor_envs.sh), so a worker script
runs there and talks to us through one folder per job.
"""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Sample = Mapping[str, NDArray[Any]]

_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Job:
    """A float model, the data to quantize it by, and the inputs to simulate, if any."""

    model: onnx.ModelProto
    calibration: Sequence[Sample]
    dtype: str
    inputs: Sequence[Sample] = ()


@dataclass(frozen=True)
class Outcome:
    """`status` is npu (wholly), cpu (in part), unsupported (refused, or not lowered) or crashed.

    `layers` are (op, NPU or CPU, name) and come from Rockchip's compiler only. It simulates what
    it cannot lower, so `outputs` may be there whatever the status.
    """

    status: str
    message: str = ""
    layers: list[tuple[str, str, str]] = field(default_factory=list)
    outputs: list[Sample] = field(default_factory=list)


def run_vendor(target: str, jobs: Sequence[Job]) -> list[Outcome]:
    """Run the jobs for a Rockchip target or qnn-htp. Starting up takes seconds, so batch them."""
    vendor = "qnn" if target == "qnn-htp" else "rknn"
    python = _ROOT / f".venv-{vendor}" / "bin" / "python"
    if not python.exists():
        raise SystemExit(f"{python} is missing. Build it: tools/vendor_envs.sh {vendor}")
    worker = Path(__file__).with_name(f"{vendor}_worker.py")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [_write(job, target, Path(scratch) / str(i)) for i, job in enumerate(jobs)]
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "TMPDIR": scratch}
        while waiting := [folder for folder in folders if not (folder / "log").exists()]:
            # A compiler that crashes takes its worker along; the next one does the other jobs.
            done = subprocess.run(
                [python, worker, *waiting], cwd=scratch, env=environment, capture_output=True
            )
            if not (waiting[0] / "log").exists():
                raise SystemExit(f"{worker.name} did not start:\n{done.stderr.decode()}")
        return [_read(folder) for folder in folders]


def _write(job: Job, target: str, folder: Path) -> Path:
    folder.mkdir()
    onnx.save(job.model, folder / "model.onnx")
    names = [value.name for value in job.model.graph.input]
    for kind, samples in (("calibration", job.calibration), ("input", job.inputs)):
        for index, sample in enumerate(samples):
            np.savez(folder / f"{kind}{index:05}.npz", *(sample[name] for name in names))
    outputs = [value.name for value in job.model.graph.output]
    request = {"target": target, "dtype": job.dtype, "inputs": names, "outputs": outputs}
    (folder / "request.json").write_text(json.dumps(request))
    return folder


def _read(folder: Path) -> Outcome:
    if not (folder / "result.json").exists():
        log = (folder / "log").read_text(errors="replace")
        return Outcome("crashed", log[-400:])
    result = json.loads((folder / "result.json").read_text())
    names = json.loads((folder / "request.json").read_text())["outputs"]
    outputs: list[Sample] = []
    for path in sorted(folder.glob("output*.npz")):
        with np.load(path) as arrays:
            outputs.append(dict(zip(names, arrays.values(), strict=True)))
    layers = [(op, place, name) for op, place, name in result.get("layers", [])]
    return Outcome(result["status"], result.get("message", ""), layers, outputs)
