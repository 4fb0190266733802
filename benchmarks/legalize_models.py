"""Time and peak memory of `check` and `legalize` on three real models.

    python benchmarks/legalize_models.py FOLDER [--only MODEL:TARGET ...]

FOLDER holds these files from Hugging Face:

    minilm.onnx   Xenova/all-MiniLM-L6-v2, onnx/model.onnx
    piper.onnx    rhasspy/piper-voices, en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
    kokoro.onnx   onnx-community/Kokoro-82M-v1.0-ONNX, onnx/model.onnx

Inputs are random token ids, and for Kokoro a random style. Every figure is of a whole process.
The peer for memory is onnxruntime, with its default options, running the same samples.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

RUNS = [f"{m}:{t}" for m in ("minilm", "piper", "kokoro") for t in ("qnn-htp", "rk3588", "ax620e")]
SAMPLES = 4

# Runs MODEL on each sample in FOLDER, and keeps the last first output in RESULT.
_RUN = """
import pathlib, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    result = session.run(None, dict(numpy.load(path)))[0]
numpy.save(sys.argv[3], result)
"""


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    megabytes: float
    stdout: str


def measure(*arguments: object) -> Usage:
    """Run Python with these arguments."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"This failed: {' '.join(command)}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Usage(time.perf_counter() - start, cpu_seconds, usage.ru_maxrss / 1024, stdout)


def measure_peer(model: Path, data: Path, scratch: Path) -> Usage:
    """Run the samples in onnxruntime, which leaves the last first output in result.npy."""
    return measure("-c", _RUN, model, data, scratch / "result.npy")


def make_sample(model: str, seed: int) -> dict[str, NDArray[Any]]:
    random = np.random.default_rng(seed)
    if model == "minilm":
        ids = random.integers(1000, 20000, (1, 128))
        return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    if model == "piper":
        # These scales turn its noise off.
        scales = np.array([0, 1, 0], np.float32)
        phonemes = random.integers(1, 120, (1, 60))
        return {"input": phonemes, "input_lengths": np.array([60]), "scales": scales}
    style = random.normal(0, 0.1, (1, 256)).astype(np.float32)
    ids = np.pad(random.integers(1, 150, (1, 20)), ((0, 0), (1, 1)))
    return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}


def write_samples(model: str, seeds: Sequence[int], folder: Path) -> Path:
    folder.mkdir()
    for seed in seeds:
        np.savez(folder / f"{seed}.npz", allow_pickle=False, **make_sample(model, seed))
    return folder


def unseen_snr(model: str, original: Path, rewritten: Path, scratch: Path) -> str:
    unseen = write_samples(model, [10_000], scratch / "unseen")
    results = []
    for path in (original, rewritten):
        measure_peer(path, unseen, scratch)
        results.append(np.load(scratch / "result.npy").astype(np.float64))
    true, got = results
    if true.shape != got.shape:
        return "another length"
    noise = np.sum((got - true) ** 2)
    return f"{10 * np.log10(np.sum(true**2) / noise):.1f} dB" if noise else "identical"


def benchmark(path: Path, target: str, samples: int, scratch: Path) -> None:
    data, output = write_samples(path.stem, range(samples), scratch / "data"), scratch / "out.onnx"
    peer = measure_peer(path, data, scratch)
    options = (path, "--target", target, "--json")
    check = measure("-m", "tilewise", "check", *options)
    legalize = measure("-m", "tilewise", "legalize", *options, "--calibration", data, "-o", output)
    before, after = json.loads(check.stdout), json.loads(legalize.stdout)
    rewritten = Counter("+".join(rewrite["ops"]) for rewrite in after["rewrites"])
    left = Counter(problem["op"] for problem in after["problems"])
    ratio = legalize.megabytes / peer.megabytes
    print(f"{path.stem} for {target}, on {samples} samples")
    found = len(before["problems"])
    print(f"  check     {check.seconds:.1f} s ({check.cpu_seconds:.1f} s of CPU), {found} problems")
    print(f"  legalize  {legalize.seconds:.1f} s ({legalize.cpu_seconds:.1f} s of CPU)")
    print(f"  memory    {legalize.megabytes:.0f} MB, {ratio:.2f} times {peer.megabytes:.0f} MB")
    print(f"  rewrote   {dict(rewritten)}")
    print(f"  left      {dict(left)}")
    print(f"  SNR on unseen input: {unseen_snr(path.stem, path, output, scratch)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Benchmark check and legalize on real models.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=RUNS, metavar="MODEL:TARGET")
    parser.add_argument("--samples", type=int, default=SAMPLES)
    arguments = parser.parse_args()
    for run in arguments.only:
        model, target = run.split(":")
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(arguments.folder / f"{model}.onnx", target, arguments.samples, Path(scratch))


if __name__ == "__main__":
    main()
