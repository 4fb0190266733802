"""Running whole models with onnxruntime."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.datasets.samples import Sample

# onnx stamps a model with its newest format, which onnxruntime refuses even if nothing needs it.
_NEWEST_FORMAT = 10
_FATAL_ONLY = 4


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
