"""The model, target and options of one build, from flags and a Pulsar2 config together."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from tilewise._errors import BadTypeError, BadValueError
from tilewise._files import AnyPath, protect
from tilewise.frontends.onnx.branches import fold_branches
from tilewise.frontends.onnx.loader import load_model
from tilewise.frontends.onnx.model_file import InputShapes, ModelSource
from tilewise.frontends.onnx.tensors import TensorSpec
from tilewise.npu.check.placement import op_name
from tilewise.npu.datasets.images import Numbers
from tilewise.npu.datasets.samples import JoinedSamples, Samples, SampleSource
from tilewise.npu.fixes import FixedValue, FixLike, fix_inputs, read_fixes, spell_fix
from tilewise.npu.graph.constants import constant_value
from tilewise.npu.pulsar2 import DEFAULT_HARDWARE, BuildConfig, read_config
from tilewise.targets.catalog import TargetLike
from tilewise.targets.deployment import Deployment, deploy
from tilewise.targets.section import did_you_mean
from tilewise.targets.target import Target


@dataclass(frozen=True)
class Build:
    """`flags` are the command-line words that ask for the same build again."""

    source: ModelSource
    deployment: Deployment
    input_shape: InputShapes
    config: BuildConfig | None
    flags: list[str]
    notes: list[str]
    fixes: Mapping[str, FixedValue] = field(default_factory=dict)

    def load_model(self, *, weights: bool = True) -> ir.Model:
        for_kernel = not self.deployment.target.takes_onnx
        model = load_model(
            self.source,
            input_shape=self.input_shape,
            resize=self.config is not None,  # as Pulsar2's input_shapes does
            weights=weights,
            for_kernel=for_kernel,
        )
        if self.deployment.avoid:
            _refuse_misspelt_ops(self.deployment, model)
        if self.fixes:
            fix_inputs(model, self.fixes)
        elif not for_kernel:
            fold_branches(model, constant_value)
        if self.config is not None:
            self.notes.extend(it for it in self.config.notes_on(model) if it not in self.notes)
        return model

    def samples(
        self, inputs: Sequence[TensorSpec], source: SampleSource | None, mean: Numbers, std: Numbers
    ) -> Samples | JoinedSamples:
        """Arguments win over the config, which still says whatever they leave out about images."""
        if source is None:
            assert self.config is not None
            return self.config.samples(inputs, mean, std)
        if self.config is not None and len(datasets := self.config.datasets) == 1:
            mean = datasets[0].mean or None if mean is None else mean
            std = datasets[0].std or None if std is None else std
        bgr = self.config is not None and self.config.is_bgr(inputs)
        of_arrays = normalizes_arrays(self.deployment.target)
        return Samples(source, inputs, mean=mean, std=std, bgr=bgr, normalize_arrays=of_arrays)


def normalizes_arrays(target: Target) -> bool:
    """rknn-toolkit2 applies a mean and std to every sample, and Pulsar2 to images only."""
    return target.toolchain.name.lower().startswith("rknn")


def resolve_build(
    model: ModelSource | None,
    *,
    target: TargetLike | None,
    toolchain: str | None = None,
    avoid: Iterable[str] | None = None,
    quantize: str | None = None,
    input_shape: InputShapes | None = None,
    config: AnyPath | None = None,
    fix: FixLike = None,
) -> Build:
    """Arguments win over the config, as Pulsar2's own flags do."""
    _check_types(avoid, input_shape, config)
    settings = None if config is None else read_config(config)
    source, chip, dtype, shapes, notes = model, target, quantize, {}, []
    if settings is not None:
        protect(*(dataset.path for dataset in settings.datasets))  # even if a flag replaces them
        source = settings.model if model is None else model
        chip = target or settings.target or DEFAULT_HARDWARE
        dtype, shapes = quantize or settings.quantize, settings.input_shapes
        notes += settings.notes
        if quantize:
            settings = settings.without_quantize()
        if not (target or settings.target):
            notes.append(f"The config has no target_hardware, so Pulsar2 builds for {chip}.")
    if source is None:
        lack = "No model is given." if settings is None else f'{settings.path} has no "input".'
        raise BadValueError(f"{lack} Name the ONNX file, or a --config that does.")
    if chip is None:
        raise BadValueError(
            "No target is given. Add --target T, or --config. See: tilewise targets"
        )
    deployment = deploy(chip, toolchain=toolchain, quantize=dtype, avoid=avoid or ())

    flags = []
    if model is not None:
        flags.append("MODEL" if isinstance(model, onnx.ModelProto) else str(model))
    given = {
        "--config": config and os.fspath(config),
        "--target": target and deployment.target.argument,
        "--toolchain": toolchain,
        "--quantize": quantize,
        "--avoid": ",".join(sorted(deployment.avoid)),
    }
    flags += [word for flag, value in given.items() if value for word in (flag, str(value))]
    for name, shape in (input_shape or {}).items():
        flags += ["--input-shape", f"{name}={_listed(shape)}"]
    fixes = read_fixes(fix)
    for name, fixed in fixes.items():
        flags += ["--fix", spell_fix(name, fixed)]
    all_shapes = {**shapes, **(input_shape or {})}
    return Build(source, deployment, all_shapes, settings, flags, notes, fixes)


def _check_types(avoid: object, input_shape: object, config: object) -> None:
    options = (
        ("avoid", avoid, isinstance(avoid, Iterable), "a list of op names"),
        ("input_shape", input_shape, isinstance(input_shape, Mapping), "{input name: shape}"),
        ("config", config, isinstance(config, str | os.PathLike), "a Pulsar2 config's path"),
    )
    for name, value, is_right, wanted in options:
        if value is not None and not is_right:
            raise BadTypeError(f"{name} is {type(value).__name__}. Give {wanted}.")


def _listed(shape: object) -> str:
    return ",".join(map(str, shape)) if isinstance(shape, Iterable) else str(shape)


def _refuse_misspelt_ops(deployment: Deployment, model: ir.Model) -> None:
    """A misspelt op would be avoided in vain, and nobody told."""
    known = {schema.name for schema in onnx.defs.get_all_schemas()}
    known.update(facts[0].op for facts in deployment.target.ops.values())
    known.update(map(op_name, model.graph.all_nodes()))
    lower_case = {name.lower() for name in known}
    for name in sorted(deployment.avoid):
        if name.lower() not in lower_case:
            hint = did_you_mean(name, sorted(known))
            raise BadValueError(f"--avoid names {name}, which is not an ONNX op.{hint}")
