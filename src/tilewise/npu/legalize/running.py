"""Run whole models with onnxruntime, and compare a rewritten one with the original."""

import math
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.datasets.samples import Sample
from tilewise.onnx.tensors import Array

# onnx stamps a model with its newest format, which onnxruntime refuses even if nothing needs it.
_NEWEST_FORMAT = 10
_FATAL_ONLY = 4
_MAX_COMPARED_SAMPLES = 8
# Wide rewrites are slow on a CPU, so fewer samples are compared once they add this much work.
_MAX_ADDED_MACS = 3 * 10**11


@contextmanager
def open_session(model: ir.Model) -> Iterator[Callable[[Sample, str], list[Any]]]:
    """Yield `run(sample, label)`, which returns every output in order."""
    import onnxruntime  # Slow to import, and `check` and `load` do without it.

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    # In the order of the graph, a tensor is measured as soon as it is made, and then freed.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of each weight
    with tempfile.TemporaryDirectory(prefix="tilewise-") as folder:
        path = Path(folder, "model.onnx")
        _save(model, path)
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            cause = str(error).replace(str(path), "the model")
            raise UnsupportedError(
                f"onnxruntime can't load the model, so its ranges can't be measured: {cause}\n"
                "Export the model with standard ops, in an opset that onnxruntime knows."
            ) from None

        def run(sample: Sample, label: str) -> list[Any]:
            try:
                return list(session.run(None, sample))
            except Exception as error:
                raise BadValueError(
                    f"onnxruntime can't run the model on {label}: {error}\n"
                    "Check the sample's shapes and values."
                ) from None

        try:
            yield run
        finally:
            session = None  # It maps the files that are about to be removed.


def _save(model: ir.Model, path: Path) -> None:
    """The weights go to a file of their own, which needs no copy in memory and has no limit."""
    version = model.ir_version
    model.ir_version = min(version, _NEWEST_FORMAT)
    try:
        ir.save(model, path, external_data="weights", size_threshold_bytes=1 << 16)
    finally:
        model.ir_version = version


class Comparison:
    """Keeps the first samples and the original's outputs in a nameless file, to spare memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.count = 0

    def record(self, sample: Sample, outputs: list[Any]) -> None:
        if self.count < _MAX_COMPARED_SAMPLES:
            pickle.dump((sample, outputs), self._file, pickle.HIGHEST_PROTOCOL)
            self.count += 1

    def limit(self, added_macs: int) -> None:
        self.count = min(self.count, max(1, _MAX_ADDED_MACS // max(added_macs, 1)))

    def snr(self, model: ir.Model, indices: Iterable[int]) -> dict[str, float | None]:
        """Each numeric output's SNR in dB: infinite if unchanged, None if its shape differs."""
        energies: dict[str, Array] = {}
        names = [str(value.name) for value in model.graph.outputs]
        self._file.seek(0)
        with open_session(model) as run:
            for index in indices:
                sample, before = pickle.load(self._file)
                after = run(sample, f"calibration sample {index}, once it is rewritten")
                for name, old, new in zip(names, before, after, strict=True):
                    if isinstance(old, np.ndarray) and old.dtype.kind in "biuf":
                        energies[name] = energies.get(name, 0) + _energies(old, new)
        return {name: _decibels(*energy) for name, energy in energies.items()}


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
