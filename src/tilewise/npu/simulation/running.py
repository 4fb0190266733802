"""Run whole models with onnxruntime, and compare a rewritten one with the original."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.datasets.samples import Sample

# onnx stamps a model with its newest format, which onnxruntime refuses even if nothing needs it.
_NEWEST_FORMAT = 10
_FATAL_ONLY = 4

# A sample, and the outputs that are true for it.
Case: TypeAlias = tuple[Sample, list[Any]]


class LoadError(UnsupportedError):
    """onnxruntime refuses the model."""


class RunError(BadValueError):
    """onnxruntime has loaded the model, and fails on one sample."""


@contextmanager
def open_session(
    model: ir.Model, *, optimize: bool = False
) -> Iterator[Callable[[Sample, str], list[Any]]]:
    """Yield `run(sample, label)`, which returns every output in order.

    With `optimize`, onnxruntime rewrites the graph as it does by default.
    """
    import onnxruntime  # Slow to import, and `check` and `load` do without it.

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if not optimize:  # Its rewrites would move, merge and add roundings.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the order of the graph, a tensor is measured as soon as it is made, and then freed.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False
    options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of each weight
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory(prefix="tilewise-") as folder:
        path = Path(folder, "model.onnx")
        _save(model, path)
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors share no base class.
            cause = str(error).replace(str(path), "the model")
            raise LoadError(
                f"onnxruntime can't load the model: {cause}\n"
                "Export the model with standard ops, in an opset that onnxruntime knows."
            ) from None

        def run(sample: Sample, label: str) -> list[Any]:
            try:
                return list(session.run(None, sample))
            except Exception as error:
                raise RunError(
                    f"onnxruntime can't run the model on {label}: {error}\n"
                    "Check the sample's shapes and values."
                ) from None

        try:
            yield run
        finally:
            session = None  # It maps the files that are about to be removed.


def loadable_format(model: ir.Model) -> int:
    """The model's version of the file format, or an older one if its opset allows that."""
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    needed = onnx.helper.find_min_ir_version_for([opset], ignore_unknown=True)
    return min(model.ir_version, max(needed, _NEWEST_FORMAT))


def loads(model: ir.Model, *, optimize: bool = False) -> bool:
    try:
        with open_session(model, optimize=optimize):
            return True
    except LoadError:
        return False


def cause_of(error: LoadError | RunError) -> str:
    """What went wrong, without the last line's advice."""
    return str(error).rpartition("\n")[0].rstrip()


def _save(model: ir.Model, path: Path) -> None:
    """The weights go to a file of their own, which needs no copy in memory and has no limit."""
    version = model.ir_version
    model.ir_version = loadable_format(model)
    try:
        ir.save(model, path, external_data="weights", size_threshold_bytes=1 << 16)
    finally:
        model.ir_version = version


def compare(model: ir.Model, cases: Iterable[Case], label: str) -> list[float | None]:
    """The SNR of each of the model's outputs. `label` says what the samples are."""
    with open_session(model) as run:
        return snr_of(
            (true, run(sample, f"{label} {index}")) for index, (sample, true) in enumerate(cases)
        )


def snr_of(results: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> list[float | None]:
    """In dB, for each output, over pairs of true and other outputs.

    It is infinite if they are the same, and None if the other holds NaN or has another shape.
    """
    energies = [list(map(_energies, true, other)) for true, other in results]
    return [_decibels(*energy) for energy in np.sum(energies, axis=0).tolist()]


def _energies(original: Any, rewritten: Any) -> Array:
    """Of the signal and of the noise, where the original is finite."""
    is_numeric = isinstance(original, np.ndarray) and original.dtype.kind in "biuf"
    if not is_numeric or original.shape != rewritten.shape:
        return np.array([np.nan, np.nan])
    finite = np.isfinite(original)
    signal = original[finite].astype(np.float64)
    noise = rewritten[finite] - signal
    with np.errstate(all="ignore"):
        return np.array([signal @ signal, noise @ noise])


def _decibels(signal: float, noise: float) -> float | None:
    if math.isnan(noise):
        return None
    if not noise or not signal / noise:
        return -math.inf if noise else math.inf
    return 10 * math.log10(signal / noise)
