"""Compare a rewritten model with the original, in float."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.datasets.samples import Sample
from tilewise.npu.legalize.sessions import open_session
from tilewise.onnx.tensors import Array

MAX_SAMPLES = 8

# Wide rewrites are slow on a CPU, so fewer samples are compared once they add this much work.
_MAX_ADDED_MACS = 3 * 10**11


class Comparison:
    """Keeps the first samples and the original's outputs on disk, until the rewrite is ready."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.count = 0

    def record(self, sample: Sample, outputs: list[Any]) -> None:
        if self.count < MAX_SAMPLES:
            arrays = {f"input {name}": array for name, array in sample.items()}
            arrays |= {f"output {i}": out for i, out in enumerate(outputs) if _is_numeric(out)}
            np.savez(self._folder / f"{self.count}.npz", allow_pickle=False, **arrays)
            self.count += 1

    def limit(self, added_macs: int) -> None:
        self.count = min(self.count, max(1, _MAX_ADDED_MACS // max(added_macs, 1)))

    def snr(self, model: ir.Model, on_sample: Callable[[int], None]) -> dict[str, float | None]:
        """Each numeric output's SNR in dB: infinite if unchanged, None if its shape differs."""
        energies: dict[str, Array] = {}
        with open_session(model) as run:
            for index in range(self.count):
                on_sample(index)
                with np.load(self._folder / f"{index}.npz") as saved:
                    inputs = [key for key in saved if key.startswith("input ")]
                    sample = {key.removeprefix("input "): saved[key] for key in inputs}
                    outputs = run(sample, f"calibration sample {index}, once it is rewritten")
                    for position, value in enumerate(model.graph.outputs):
                        if (key := f"output {position}") in saved:
                            energy = _energies(saved[key], outputs[position])
                            energies[str(value.name)] = energies.get(str(value.name), 0) + energy
        return {name: _decibels(*energy) for name, energy in energies.items()}


@contextmanager
def comparison() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory(prefix="tilewise-") as folder:
        yield Comparison(Path(folder))


def _is_numeric(output: Any) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind in "biuf"


def _energies(original: Array, rewritten: Array) -> Array:
    """Of the signal and of the noise, where the original is finite."""
    if original.shape != rewritten.shape:
        return np.array([np.nan, np.nan])
    finite = np.isfinite(original)
    signal = original[finite].astype(np.float64)
    noise = rewritten[finite] - signal
    return np.array([signal @ signal, noise @ noise])


def _decibels(signal: float, noise: float) -> float | None:
    if math.isnan(noise):
        return None
    if not noise or not signal / noise:
        return -math.inf if noise else math.inf
    return 10 * math.log10(signal / noise)
