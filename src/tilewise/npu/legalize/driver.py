"""`tilewise.onnx.legalize`: study the model, propose rewrites, choose among them and report."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise._files import AnyPath
from tilewise.frontends.onnx.loader import model_inputs
from tilewise.frontends.onnx.model_file import InputShapes, ModelSource
from tilewise.npu.build import Build, resolve_build
from tilewise.npu.datasets.images import Numbers
from tilewise.npu.datasets.samples import JoinedSamples, Samples, SampleSource, Spool
from tilewise.npu.fixes import FixLike
from tilewise.npu.legalize.job import Legalization, Progress, Request
from tilewise.npu.legalize.options import DEFAULT_MARGIN, Options, read_options
from tilewise.npu.legalize.preparing import normalize, study
from tilewise.npu.legalize.repairs.choosing import repair
from tilewise.npu.legalize.report import LegalizeReport
from tilewise.npu.legalize.reporting.summary import summarize
from tilewise.npu.legalize.search.rounds import search
from tilewise.npu.legalize.structural.restructuring import make_runnable, restructure
from tilewise.npu.metrics.requests import MetricLike, check_outputs
from tilewise.npu.simulation.running import LoadError, cause_of, loads
from tilewise.npu.simulation.streams import StateLike, as_stream, check_states
from tilewise.npu.vendors.compiler import check_vendor
from tilewise.targets.catalog import TargetLike


def legalize(
    model: ModelSource | None = None,
    *,
    target: TargetLike | None = None,
    calibration: SampleSource | None = None,
    quantize: str | None = None,
    tolerance: float | str | None = None,
    toolchain: str | None = None,
    avoid: Iterable[str] = (),
    input_shape: InputShapes | None = None,
    mean: Numbers = None,
    std: Numbers = None,
    config: AnyPath | None = None,
    fix: FixLike = (),
    max_loss: float | None = None,
    validation: SampleSource | None = None,
    margin: float = DEFAULT_MARGIN,
    exact_only: bool = False,
    keep: Iterable[str] = (),
    vendor: AnyPath | None = None,
    metric: MetricLike = (),
    state: StateLike = (),
) -> LegalizeReport:
    """Rewrite the nodes of a model, a path or a ModelProto, that the target's NPU won't run.

    `calibration` and `validation` are paths or iterables of {input name: array}. `tolerance` is a
    fraction of each rewritten output's range, or "auto". `max_loss` is how many dB of SNR an output
    of the quantized model may lose. `metric` lists "[OUTPUT=]KIND[:LEAST]" or (function, least),
    and `state` is {output: input}. The report has `ok`, `metrics`, `cost`, `warnings`, `rewrites`,
    `wide_tensors`, `problems` and the new `model`; the one that was given is not changed.
    """
    options = read_options(
        tolerance=tolerance,
        max_loss=max_loss,
        margin=margin,
        exact_only=exact_only,
        keep=keep,
        vendor=vendor,
        metric=metric,
        state=state,
    )
    build = resolve_build(
        model,
        target=target,
        toolchain=toolchain,
        avoid=avoid,
        quantize=quantize,
        input_shape=input_shape,
        config=config,
        fix=fix,
    )
    return legalize_build(build, options, calibration, validation, mean, std, lambda *_: None)


def legalize_build(
    build: Build,
    options: Options,
    calibration: SampleSource | None,
    validation: SampleSource | None,
    mean: Numbers,
    std: Numbers,
    progress: Progress,
    result_flags: Sequence[str] = ("-o", "OUT.onnx"),
) -> LegalizeReport:
    """`result_flags` say where the results go, for the commands that the report advises."""
    model = read_model(build, options, calibration, progress)
    declared = [copy.copy(value.shape) for value in model.graph.outputs]
    data = calibration, validation, mean, std
    job = begin(model, build, options, *data, progress, result_flags)
    return summarize(search(repair(restructure(job))), declared)


def read_model(
    build: Build, options: Options, calibration: SampleSource | None, progress: Progress
) -> ir.Model:
    _check_build(build, options, calibration)
    progress("Reading the model", 0, None)
    model = build.load_model()
    check_outputs(model, options.metrics)
    check_states(model, options.states)
    return model


def begin(
    model: ir.Model,
    build: Build,
    options: Options,
    calibration: SampleSource | None,
    validation: SampleSource | None,
    mean: Numbers,
    std: Numbers,
    progress: Progress,
    result_flags: Sequence[str],
    prepare: Callable[[ir.Model, Request], Request] = lambda model, request: request,
) -> Legalization:
    """Read the data, and study the model on it. Between the two, `prepare` may change the model."""
    flags = [*_data_flags(calibration, validation, mean, std), *result_flags]

    def read(source: SampleSource | None) -> tuple[Samples | JoinedSamples, list[str]]:
        # A stream may be read twice: with its state, and without.
        source = Spool(source) if options.states and isinstance(source, Iterator) else source
        samples = partial(build.samples, source=source, mean=mean, std=std)
        if options.states:
            return as_stream(model, options.states, samples)
        return samples(model_inputs(model)), []

    try:
        model = normalize(model, build.deployment)
        rewrites = make_runnable(model, build.deployment)
        samples, notes = read(calibration)
        held_out, more = (
            (None, []) if validation is None else _validation(partial(read, validation))
        )
        request = Request(build, options, samples, held_out, progress, flags, [*notes, *more])
        return replace(study(model, prepare(model, request)), rewrites=tuple(rewrites))
    except LoadError as error:
        if not (build.input_shape and loads(replace(build, input_shape={}).load_model())):
            raise
        raise BadValueError(
            f"{cause_of(error)}\nIt loads with the shapes that it declares, so a part of it can't "
            "take those of --input-shape. Give others, or export the model for these, without "
            "the branches that they never take."
        ) from None


def _check_build(build: Build, options: Options, calibration: SampleSource | None) -> None:
    target = build.deployment.target
    if not target.takes_onnx:
        raise UnsupportedError(
            f"Tilewise compiles for {target.name} itself, so there is nothing to legalize. "
            "Use tilewise run, plan or export, or name an NPU. See: tilewise targets"
        )
    if calibration is None and not (build.config and build.config.datasets):
        raise BadValueError("Rewrites need each tensor's range. Add --calibration DATA.")
    if options.vendor is not None:
        check_vendor(options.vendor, target)


def _data_flags(
    calibration: SampleSource | None, validation: SampleSource | None, mean: Numbers, std: Numbers
) -> Iterator[str]:
    for flag, source in (("--calibration", calibration), ("--validation", validation)):
        if source is not None:
            yield from (
                flag,
                os.fspath(source) if isinstance(source, str | os.PathLike) else "DATA",
            )
    for flag, numbers in (("--mean", mean), ("--std", std)):
        if numbers is not None:
            yield from (flag, ",".join(map(str, np.ravel(numbers))))


def _validation(
    read: Callable[[], tuple[Samples | JoinedSamples, list[str]]],
) -> tuple[Samples | JoinedSamples, list[str]]:
    """Read once now, so that bad data is refused before the slow part, and under its own name."""
    try:
        samples, notes = read()
        for _ in samples:
            pass
    except (BadTypeError, BadValueError) as error:
        text = re.sub(r"(^|^The )[Cc]alibration (?=data|sample)", "The validation ", str(error))
        raise type(error)(f"--validation: {text}") from None
    return samples, notes
