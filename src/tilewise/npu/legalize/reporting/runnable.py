"""The last check of a model that is about to be written: onnxruntime must load and run it."""

import onnx_ir as ir

from tilewise._errors import UnsupportedError
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.simulation.running import LoadError, RunError, cause_of, open_session
from tilewise.npu.simulation.shapes import Shapes
from tilewise.npu.simulation.slicing import in_slices


def require_runnable(job: Legalization, model: ir.Model, shapes: Shapes) -> list[str]:
    """Raise unless the model runs with onnxruntime's defaults, as users will run it.

    If its optimizer fails on the original too, that gives a warning, which is returned.
    """
    if (failure := _failure(job, model, shapes, optimize=True)) is None:
        return []
    is_inherited = _failure(job, job.original.model, shapes, optimize=True) is not None
    if is_inherited and _failure(job, model, shapes, optimize=False) is None:
        return [
            "Like the original, the model runs in onnxruntime only if graph_optimization_level is "
            f"ORT_DISABLE_ALL. Otherwise {failure}"
        ]
    raise UnsupportedError(
        f"The legalized model is not written, since {failure}\nThe original runs, so this is a "
        "fault in Tilewise. To get round it, --keep the node whose rewrite is named."
    )


def _failure(job: Legalization, model: ir.Model, shapes: Shapes, *, optimize: bool) -> str | None:
    """Of the first calibration samples, one of each shape is run."""
    sliced = in_slices(model, shapes)
    tried = set()
    try:
        if sliced is not model:  # Its wide tensors might not fit in memory, so it is only loaded.
            with open_session(model, optimize=optimize):
                pass
        with open_session(sliced, optimize=optimize) as run:
            for index, (sample, _) in enumerate(job.first_cases):
                if (sizes := tuple(array.shape for array in sample.values())) not in tried:
                    tried.add(sizes)
                    run(sample, f"calibration sample {index}")
    except (LoadError, RunError) as error:
        return cause_of(error)
    return None
