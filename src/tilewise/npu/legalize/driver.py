"""`tilewise.onnx.legalize`: run the passes, and report on what they did and left."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Real

import onnx
import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise._files import AnyPath
from tilewise.datasets.images import Numbers
from tilewise.datasets.samples import SampleSource
from tilewise.npu.build import Build, resolve_build
from tilewise.npu.check.report import WHOLE_MODEL, Problem, check_model
from tilewise.npu.legalize.options import Options
from tilewise.npu.legalize.passes import passes
from tilewise.npu.legalize.report import LegalizeReport, Rewrite
from tilewise.npu.legalize.running import Comparison
from tilewise.npu.legalize.state import Legalization, Progress
from tilewise.npu.pulsar2 import BuildConfig
from tilewise.onnx.loader import model_inputs
from tilewise.onnx.model_file import InputShapes, ModelSource
from tilewise.targets.catalog import TargetLike

_NO_REWRITE = "Change the model, or run this part on the CPU. Tilewise has no rewrite."
_NO_CONVERSION = "it can't be converted", "Export the model again, in such an opset."


def legalize(
    model: ModelSource | None = None,
    *,
    target: TargetLike | None = None,
    calibration: SampleSource | None = None,
    quantize: str | None = None,
    tolerance: float | None = None,
    toolchain: str | None = None,
    avoid: Iterable[str] = (),
    input_shape: InputShapes | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    config: AnyPath | None = None,
) -> LegalizeReport:
    """Rewrite the nodes of a model, a path or a ModelProto, that the target's NPU won't run.

    `calibration` is a path or an iterable of {input name: array}. `tolerance` is a fraction of
    each rewritten output's range. The report has `ok`, `rewrites`, `problems` and the new `model`;
    the one that was given is not changed.
    """
    build = resolve_build(
        model,
        target=target,
        toolchain=toolchain,
        avoid=avoid,
        quantize=quantize,
        input_shape=input_shape,
        config=config,
    )
    return legalize_build(build, calibration, tolerance, mean, std, lambda *_: None)


def legalize_build(
    build: Build,
    calibration: SampleSource | None,
    tolerance: float | None,
    mean: Numbers,
    std: Numbers,
    progress: Progress,
) -> LegalizeReport:
    _check_options(build, calibration, tolerance)
    progress("Reading the model", 0, None)
    model = build.load_model()
    declared = [ir.serde.serialize_value(value) for value in model.graph.outputs]
    samples = build.samples(model_inputs(model), calibration, mean, std)
    with tempfile.TemporaryFile() as file:
        job = Legalization(model, build, samples, Options(tolerance), progress, Comparison(file))
        for run_pass in passes():
            run_pass(job)

    progress("Checking the result", 0, None)
    left = check_model(job.model, build.deployment)
    return LegalizeReport(
        model=_with_outputs(declared, ir.to_proto(job.model)),
        target=left.target,
        toolchain=left.toolchain,
        quantize=left.quantize,
        rewrites=job.rewrites,
        problems=[_with_cause(problem, job) for problem in left.problems],
        unknown=left.unknown,
        snr_db=job.snr_db,
        snr_samples=job.original.count if job.rewrites else 0,
        layer_configs=_layer_configs(job.rewrites, build),
        notes=[*build.notes, *samples.notes, *_notes(job), *left.notes],
    )


def _check_options(build: Build, calibration: SampleSource | None, tolerance: object) -> None:
    target = build.deployment.target
    if not target.takes_onnx:
        raise UnsupportedError(
            f"Tilewise compiles for {target.name} itself, so there is nothing to legalize. "
            "Use tilewise run, plan or export, or name an NPU. See: tilewise targets"
        )
    if calibration is None and not (build.config and build.config.datasets):
        raise BadValueError("Rewrites need each tensor's range. Add --calibration DATA.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) <= 1):
        raise BadValueError(
            f"The tolerance is {tolerance!r}. Give a fraction of the output's range, above 0 and "
            "at most 1, such as 0.01."
        )


def _with_outputs(original: list[onnx.ValueInfoProto], model: onnx.ModelProto) -> onnx.ModelProto:
    """Shape inference renames and fixes dynamic sizes, and callers go by the declared ones."""
    for declared, output in zip(original, model.graph.output, strict=True):
        if declared.type.tensor_type.HasField("shape"):
            output.type.CopyFrom(declared.type)
    return model


def _with_cause(problem: Problem, job: Legalization) -> Problem:
    usual = _NO_CONVERSION if problem.node == WHOLE_MODEL else ("", "")
    cause, fix = job.refusals.get(problem.node, usual)
    reason = f"{problem.reason}, and {cause}" if cause else problem.reason
    return replace(problem, reason=reason, fix=fix or _NO_REWRITE)


def _layer_configs(rewrites: list[Rewrite], build: Build) -> list[dict[str, object]]:
    """Pulsar2's way to ask for 16 bits. Tensor names outlast a rewrite; node names do not."""
    if build.deployment.target.toolchain.config != "pulsar2":
        return []
    return [
        {"start_tensor_names": [wide.tensor], "end_tensor_names": [wide.output], "data_type": "U16"}
        for rewrite in rewrites
        if (wide := rewrite.needs_16_bits) is not None
    ]


def _notes(job: Legalization) -> Iterator[str]:
    if job.build.config is not None and job.rewrites:
        yield from _config_notes(job.build.config, job.rewrites)
    changed = any(value != math.inf for value in job.snr_db.values())
    if changed and any(node.op_type.startswith("Random") for node in job.model.graph.all_nodes()):
        yield "The model has random nodes, and whatever noise they add counts against the SNR."


def _config_notes(config: BuildConfig, rewrites: list[Rewrite]) -> Iterator[str]:
    if config.calibration_method.lower() != "minmax":
        yield (
            f"The config calibrates by {config.calibration_method}, and the errors here "
            "were simulated for MinMax."
        )
    named = {name for entry in config.layers for name in (*entry.layers, *entry.ops)}
    gone = named.intersection(name for each in rewrites for name in (*each.nodes, *each.ops))
    if gone:
        yield (
            f"The config's layer_configs name {', '.join(sorted(gone))}, which a rewrite replaced. "
            "Name those layers by start_tensor_names and end_tensor_names instead."
        )
