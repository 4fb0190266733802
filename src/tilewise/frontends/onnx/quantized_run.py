"""Running a float model as an NPU would: every tensor is rounded to its own integer grid."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tilewise._errors import BadValueError
from tilewise.frontends.onnx.execute import execute
from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS
from tilewise.frontends.onnx.operators import TensorLike, convert
from tilewise.frontends.onnx.program import Program
from tilewise.frontends.onnx.tensors import Array, TensorSpec, is_float
from tilewise.npu.quantize.calibration import Calibration, Observed
from tilewise.npu.quantize.grids import IntegerGrid, code_range
from tilewise.npu.quantize.schemes import tensor_grid
from tilewise.runtime import functions as tw
from tilewise.targets.catalog import load_target
from tilewise.targets.deployment import deploy
from tilewise.targets.target import Scheme, Target


@dataclass(frozen=True)
class Deviation:
    """How far an output is from the float result, where that is finite."""

    max_error: float
    rms_error: float


@dataclass(frozen=True)
class QuantizedRun:
    """The dequantized outputs, each tensor's grid, and the errors against float."""

    outputs: Mapping[str, Array]
    tensors: Mapping[str, IntegerGrid]
    errors: Mapping[str, Deviation]
    notes: list[str]


def run_quantized(
    program: Program,
    feeds: Mapping[str, Array],
    samples: Iterable[Mapping[str, Array]],
    target: Target,
    dtype: str | None,
) -> QuantizedRun:
    """Calibrate on `samples`, then run the program both quantized and in float.

    An NPU that only its vendor's tools can reach is simulated on the CPU, with its own scheme.
    """
    if dtype is not None:
        code_range(dtype)  # Refuses all but the integer types.
    if target.takes_onnx:
        scheme = deploy(target, quantize=dtype).scheme
        target = load_target("cpu")
    else:
        scheme = Scheme(dtype or "uint8")
    program = program.with_axes_from(feeds)
    calibration = _calibrate(program, samples)
    ops = {spec.name: step.op for step in program.steps for spec in step.outputs}
    grids = {
        name: tensor_grid(scheme, seen.range, ops.get(name, ""))
        for name, seen in calibration.items()
    }
    tensors = {name: grid for name, grid in grids.items() if isinstance(grid, IntegerGrid)}
    if len(tensors) < len(grids):
        raise BadValueError("The target's own type is float16. Name an integer type: --quantize.")

    def snap(name: str, value: TensorLike) -> TensorLike:
        if name not in tensors:
            return value
        scale, zero_point = np.float32(tensors[name].scale), tensors[name].zero_point
        codes = tw.quantize(convert(value, np.float32), scale, zero_point, tensors[name].dtype)
        return tw.dequantize(codes, scale, zero_point)

    outputs = execute(dataclasses.replace(program, visit=snap), feeds, target)
    in_float = execute(program, feeds, target)
    errors = {name: _deviation(outputs[name], in_float[name]) for name in outputs}
    notes = [
        f"'{name}' was NaN or infinite on some calibration values; its range leaves those out."
        for name, seen in calibration.items()
        if not seen.all_finite
    ]
    notes += [
        f"Output '{name}' has NaN or infinite values in float; its error leaves those out."
        for name, values in in_float.items()
        if not np.isfinite(values).all()
    ]
    return QuantizedRun(outputs, tensors, errors, notes)


def _calibrate(program: Program, samples: Iterable[Mapping[str, Array]]) -> Calibration[str]:
    calibration = Calibration({name: Observed() for name in _tensors_to_quantize(program)})

    def observe(name: str, value: TensorLike) -> TensorLike:
        if name in calibration:
            calibration.observe(name, np.asarray(value))
        return value

    # Node by node, so that memory holds only the live tensors of one sample.
    observer = dataclasses.replace(program, visit=observe)
    for sample in samples:
        observer.evaluate(observer.bind(sample), program.scalars)
    for name, seen in calibration.items():
        if seen.is_empty:
            raise BadValueError(
                f"'{name}' has no finite value on the calibration data, so it has no range. "
                "Calibrate with inputs like the real ones."
            )
    return calibration


def _tensors_to_quantize(program: Program) -> list[str]:
    """Every float tensor but scalar constants and exponents, which an NPU builds into its ops."""
    computed: list[TensorSpec] = []
    scalars = {
        "",
        *program.scalars,
        *(k for k, array in program.defaults.items() if array.size == 1),
    }
    exponents = set()
    for step in program.steps:
        if step.op in QUANTIZATION_OPS:
            raise BadValueError(
                f"{step.label} shows that the model is quantized already. "
                "Run it without --quantize and --calibration."
            )
        if scalars.issuperset(step.data_inputs):
            scalars.update(spec.name for spec in step.outputs)
        elif step.op == "Pow" and step.inputs[1] in {*program.constants, *program.defaults}:
            exponents.add(step.inputs[1])
        computed += step.outputs
    skipped = scalars | exponents
    tensors = [*program.arguments, *computed]
    return [spec.name for spec in tensors if is_float(spec.dtype) and spec.name not in skipped]


def _deviation(quantized: Array, in_float: Array) -> Deviation:
    finite = np.isfinite(in_float)
    distance = np.abs(quantized[finite].astype(np.float64) - in_float[finite].astype(np.float64))
    if not distance.size:
        return Deviation(0.0, 0.0)
    return Deviation(float(distance.max()), math.sqrt(np.mean(distance**2)))
