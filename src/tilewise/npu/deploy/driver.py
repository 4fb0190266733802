"""`tilewise.onnx.deploy`: plan the stages, write their folder, and check what was written."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tilewise._errors import BadTypeError
from tilewise._files import AnyPath, atomic_folder, guarding_inputs, protect
from tilewise.frontends.onnx.model_file import InputShapes, ModelSource
from tilewise.npu.build import Build, resolve_build
from tilewise.npu.datasets.images import Numbers
from tilewise.npu.datasets.samples import SampleSource
from tilewise.npu.deploy.planning import plan
from tilewise.npu.deploy.preparing import fix_input_shapes, simplify
from tilewise.npu.deploy.replacing import require_own
from tilewise.npu.deploy.report import DeployReport
from tilewise.npu.deploy.writing import write_manifest, write_stages
from tilewise.npu.fixes import FixLike
from tilewise.npu.legalize.driver import begin, read_model
from tilewise.npu.legalize.job import Progress, Request, Staging
from tilewise.npu.legalize.options import DEFAULT_MARGIN, Options, read_options
from tilewise.npu.metrics.requests import MetricLike
from tilewise.npu.simulation.streams import StateLike
from tilewise.targets.catalog import TargetLike
from tilewise.targets.deployment import mixed_types


def deploy(
    model: ModelSource | None = None,
    *,
    target: TargetLike | None = None,
    calibration: SampleSource | None = None,
    directory: AnyPath,
    split_at: Iterable[str] = (),
    quantize: str | None = None,
    tolerance: float | str | None = "auto",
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
) -> DeployReport:
    """Legalize a model, cut it into stages for the NPU and the CPU, and write them to a folder.

    `split_at` names tensors at which to cut as well. The other keywords are those of `legalize`,
    but `quantize` is "mixed" unless it is given. The report has `ok`, `stages` and `npu_share`,
    and all that `legalize` reports, for the whole chain.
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
    with guarding_inputs():
        build = resolve_deployed_build(
            model,
            target=target,
            toolchain=toolchain,
            avoid=avoid,
            quantize=quantize,
            input_shape=input_shape,
            config=config,
            fix=fix,
        )
        data = calibration, validation, mean, std
        return deploy_build(build, options, *data, directory, split_at, lambda *_: None)


def resolve_deployed_build(model: ModelSource | None, **settings: Any) -> Build:
    """In mixed precision, if neither a flag nor the config names a type, and the target has it."""
    build = resolve_build(model, **settings)
    types = mixed_types(build.deployment.target)
    if settings["quantize"] or (build.config and build.config.quantize) or types is None:
        return build
    return replace(build, deployment=replace(build.deployment, dtype=types[0], wide_dtype=types[1]))


def deploy_build(
    build: Build,
    options: Options,
    calibration: SampleSource | None,
    validation: SampleSource | None,
    mean: Numbers,
    std: Numbers,
    directory: AnyPath,
    split_at: Iterable[str] | None,
    progress: Progress,
    finish: Callable[[DeployReport, Path], None] = lambda report, folder: None,
) -> DeployReport:
    """`finish` may add to the folder, which is not yet in its place."""
    if not isinstance(directory, str | os.PathLike):
        raise BadTypeError(f"directory is {type(directory).__name__}. Give a folder's path.")
    if not isinstance(split_at, Iterable | None):
        raise BadTypeError(f"split_at is {type(split_at).__name__}. Give a list of tensor names.")
    tensors = [split_at] if isinstance(split_at, str) else list(map(str, split_at or ()))
    sources = build.source, calibration, validation, options.vendor, *build.fixes.values()
    protect(*(path for path in sources if isinstance(path, str | os.PathLike)))
    protect(*build.deployment.target.files)
    options = replace(options, auto=options.tolerance is None)
    flags = [
        *(word for name in tensors for word in ("--split-at", name)),
        "-o",
        os.fspath(directory),
    ]

    def prepare(model: ir.Model, request: Request) -> Request:
        notes = fix_input_shapes(model, request.samples, request.validation or ())
        cuts = frozenset(simplify(model, request.samples, tensors))
        return replace(request, notes=[*request.notes, *notes], staging=Staging(cuts))

    with atomic_folder(directory, require_own) as folder:
        model = read_model(build, options, calibration, progress)
        data = calibration, validation, mean, std
        chosen = plan(begin(model, build, options, *data, progress, flags, prepare))
        progress("Writing the stages", 0, None)
        report, expected = write_stages(chosen, folder, Path(directory))
        finish(report, folder)
        write_manifest(chosen, report, folder, expected)
    return report
