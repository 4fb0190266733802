"""The time and memory that `legalize` takes, each run in a process of its own."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks.legalize_models import SAMPLES, measure, measure_peer, write_samples
from tools.judge_cases import Row, one_op, sweep
from tools.judge_models import kokoro

KOKORO_SECONDS = 180
KOKORO_MEMORY_RATIO = 3
SIN_MEGABYTES = 600
_SIN_SHAPE = (1, 64, 112, 112)  # 3.2 MB


def judge_scale(only: str = "") -> Iterator[Row]:
    for name, judge in (("sin", _large_sample), ("kokoro", _large_model)):
        if only in name:
            with tempfile.TemporaryDirectory() as scratch:
                yield judge(Path(scratch))


def _large_sample(scratch: Path) -> Row:
    model, data = scratch / "sin.onnx", scratch / "x.npy"
    onnx.save(one_op("Sin", _SIN_SHAPE), model)
    np.save(data, sweep(0, 254, _SIN_SHAPE))
    flags = ("--target", "ax620e", "--toolchain", "3.3", "--calibration", data)
    used = measure("-m", "tilewise", "legalize", model, *flags, "-o", scratch / "out.onnx")
    text = f"Sin on a 3.2 MB sample: {used.megabytes:.0f} MB, {used.seconds:.0f} s"
    return used.megabytes < SIN_MEGABYTES, text


def _large_model(scratch: Path) -> Row:
    model, data = kokoro(), write_samples("kokoro", range(SAMPLES), scratch / "data")
    peer = measure_peer(model, data, scratch)
    flags = ("--target", "rk3588", "--calibration", data)
    used = measure("-m", "tilewise", "legalize", model, *flags, "-o", scratch / "out.onnx")
    ratio = used.megabytes / peer.megabytes
    text = (
        f"Kokoro for rk3588: {used.seconds:.0f} s ({used.cpu_seconds:.0f} s of CPU), "
        f"{used.megabytes:.0f} MB, {ratio:.2f} times onnxruntime's"
    )
    return used.seconds < KOKORO_SECONDS and ratio < KOKORO_MEMORY_RATIO, text
