"""`tilewise.onnx.legalize`: measure, rewrite, and check what is left."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Real

import onnx
import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise._files import AnyPath
from tilewise.datasets.samples import JoinedSamples, Sample, Samples, SampleSource
from tilewise.npu.build import Build, resolve_build
from tilewise.npu.check.placement import place
from tilewise.npu.check.prepare import prepare
from tilewise.npu.check.report import WHOLE_MODEL, Problem, check_model
from tilewise.npu.legalize.building import Names
from tilewise.npu.legalize.exact import fit_opset
from tilewise.npu.legalize.ranges import observe
from tilewise.npu.legalize.report import LegalizeReport, Rewrite
from tilewise.npu.legalize.rewriter import Rewriter
from tilewise.npu.legalize.setting import Refusal, Setting
from tilewise.npu.legalize.snr import comparison
from tilewise.onnx.model_file import InputShapes, ModelSource, model_inputs
from tilewise.onnx.tensors import TensorSpec
from tilewise.targets.catalog import TargetLike

# Takes a stage's name, how much of it is done, and of how much, if that is known.
Progress = Callable[[str, int, int | None], None]
Numbers = float | Sequence[float] | None

_NO_REWRITE = Refusal("", "Change the model, or run this part on the CPU. Tilewise has no rewrite.")
_NO_CONVERSION = Refusal("it can't be converted", "Export the model again, in such an opset.")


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
    deployment = build.deployment
    _check_options(build, calibration, tolerance)
    progress("Reading the model", 0, None)
    proto = build.read_model()
    samples = _samples(build, model_inputs(proto), calibration, mean, std)
    model = fit_opset(prepare(proto), deployment)
    lacking = [found.node for found in place(model, deployment) if found.verdict.is_problem]
    rewriter = Rewriter(model, deployment, lacking)

    def counted() -> Iterator[Sample]:
        for index, sample in enumerate(samples):
            progress("Measuring ranges", index, samples.count)
            yield sample

    with comparison() as original:
        observed = observe(model, rewriter.values_to_measure(), counted(), original.record)
        layer_types = build.config.layer_types(model) if build.config else {}
        setting = Setting(model, deployment, tolerance, layer_types, observed, Names(model))
        rewrites, refusals = rewriter.run(
            setting, lambda done: progress("Rewriting nodes", done, len(lacking))
        )
        model = fit_opset(model, deployment)
        snr = {}
        if rewrites:
            original.limit(sum(rewrite.macs for rewrite in rewrites))
            snr = original.snr(model, lambda done: progress("Comparing", done, original.count))

    progress("Checking the result", 0, None)
    left = check_model(model, deployment)
    return LegalizeReport(
        model=_with_interface_of(proto, ir.to_proto(model)),
        target=left.target,
        toolchain=left.toolchain,
        quantize=left.quantize,
        rewrites=rewrites,
        problems=[_with_cause(problem, refusals) for problem in left.problems],
        unknown=left.unknown,
        snr_db=snr,
        snr_samples=original.count if rewrites else 0,
        layer_configs=_layer_configs(rewrites, build),
        notes=[
            *build.notes,
            *_config_notes(build, rewrites),
            *_model_notes(model, snr),
            *left.notes,
        ],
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


def _samples(
    build: Build,
    inputs: list[TensorSpec],
    calibration: SampleSource | None,
    mean: Numbers,
    std: Numbers,
) -> Samples | JoinedSamples:
    """Flags win over the config, which still says whatever they leave out about images."""
    datasets = build.config.datasets if build.config else []
    if calibration is not None:
        if len(datasets) == 1:
            mean = datasets[0].mean or None if mean is None else mean
            std = datasets[0].std or None if std is None else std
        bgr = build.config is not None and build.config.is_bgr(inputs)
        return Samples(calibration, inputs, mean=mean, std=std, bgr=bgr)
    assert build.config is not None
    given = {
        key: tuple(value) if isinstance(value, Iterable) else (value,)
        for key, value in (("mean", mean), ("std", std))
        if value is not None
    }
    datasets = [
        replace(each, mean=given.get("mean", each.mean), std=given.get("std", each.std))
        for each in datasets
    ]
    return replace(build.config, datasets=datasets).samples(inputs)


def _with_interface_of(original: onnx.ModelProto, model: onnx.ModelProto) -> onnx.ModelProto:
    """Shape inference renames and fixes dynamic sizes, and callers go by the declared ones."""
    for declared, output in zip(original.graph.output, model.graph.output, strict=True):
        if declared.type.tensor_type.HasField("shape"):
            output.type.CopyFrom(declared.type)
    return model


def _with_cause(problem: Problem, refusals: dict[str, Refusal]) -> Problem:
    usual = _NO_CONVERSION if problem.node == WHOLE_MODEL else _NO_REWRITE
    refusal = refusals.get(problem.node, usual)
    reason = f"{problem.reason}, and {refusal.reason}" if refusal.reason else problem.reason
    return replace(problem, reason=reason, fix=refusal.fix or _NO_REWRITE.fix)


def _layer_configs(rewrites: list[Rewrite], build: Build) -> list[dict[str, object]]:
    """Pulsar2's way to ask for 16 bits. Tensor names outlast a rewrite; node names do not."""
    if build.deployment.target.toolchain.name.lower() != "pulsar2":
        return []
    return [
        {"start_tensor_names": [wide.tensor], "end_tensor_names": [wide.output], "data_type": "U16"}
        for rewrite in rewrites
        if (wide := rewrite.needs_16_bits) is not None
    ]


def _config_notes(build: Build, rewrites: list[Rewrite]) -> Iterator[str]:
    if build.config is None or not rewrites:
        return
    if build.config.calibration_method.lower() != "minmax":
        yield (
            f"The config calibrates by {build.config.calibration_method}, and the errors here "
            "were simulated for MinMax."
        )
    named = {name for entry in build.config.layers for name in (*entry.layers, *entry.ops)}
    gone = named.intersection(name for each in rewrites for name in (*each.nodes, *each.ops))
    if gone:
        yield (
            f"The config's layer_configs name {', '.join(sorted(gone))}, which a rewrite replaced. "
            "Name those layers by start_tensor_names and end_tensor_names instead."
        )


def _model_notes(model: ir.Model, snr: dict[str, float | None]) -> Iterator[str]:
    changed = any(value != math.inf for value in snr.values())
    if changed and any(node.op_type.startswith("Random") for node in model.graph.all_nodes()):
        yield "The model has random nodes, and whatever noise they add counts against the SNR."
