"""Run whole models with onnxruntime."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.npu.datasets.samples import Sample

# onnx stamps a model with its newest format, which onnxruntime refuses even if nothing needs it.
_NEWEST_FORMAT = 10
_FATAL_ONLY = 4

# A sample, and the outputs that are true for it.
Case: TypeAlias = tuple[Sample, list[Any]]
Outputs: TypeAlias = Mapping[str, Any]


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


def run_in_order(
    run: Callable[[Sample], Outputs], samples: Iterable[Sample], states: Mapping[str, str]
) -> Iterator[tuple[Sample, Outputs]]:
    """What was fed and what came out. `states` has the outputs that are the next call's inputs."""
    carried: Sample = {}
    for sample in samples:
        outputs = run(fed := {**sample, **carried})
        carried = {name: outputs[output] for output, name in states.items()}
        yield fed, outputs


@contextmanager
def open_model(model: ir.Model, label: str) -> Iterator[Callable[[Sample], Outputs]]:
    """Yield a function from a sample to the outputs by name. `label` says what the samples are."""
    names = [str(value.name) for value in model.graph.outputs]
    with open_session(model) as run:
        yield lambda sample: dict(zip(names, run(sample, label), strict=True))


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
