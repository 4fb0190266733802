"""Running a float model as an NPU would: every tensor is rounded to its own integer grid."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from tilewise._errors import BadValueError
from tilewise.onnx.execute import execute
from tilewise.onnx.node_rules import Operand, convert
from tilewise.onnx.program import Program
from tilewise.onnx.steps import QUANTIZATION_OPS
from tilewise.onnx.tensors import Array, TensorSpec, is_float
from tilewise.quantization.quantizer import Quantizer, code_range
from tilewise.quantization.schemes import activation_grid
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
    tensors: Mapping[str, Quantizer]
    errors: Mapping[str, Deviation]
    notes: list[str]


@dataclass
class _Range:
    low: float = math.inf
    high: float = -math.inf
    saw_non_finite: bool = False

    def include(self, values: Array) -> None:
        finite = np.isfinite(values)
        if not finite.all():
            self.saw_non_finite = True
            values = values[finite]
        if values.size:
            self.low = min(self.low, float(values.min()))
            self.high = max(self.high, float(values.max()))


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
    ranges = _calibrate(program, samples)
    tensors = {name: _quantizer(scheme, span) for name, span in ranges.items()}

    def snap(name: str, value: Operand) -> Operand:
        if name not in tensors:
            return value
        scale, zero_point = np.float32(tensors[name].scale), tensors[name].zero_point
        codes = tw.quantize(convert(value, np.float32), scale, zero_point, tensors[name].dtype)
        return tw.dequantize(codes, scale, zero_point)

    outputs = execute(dataclasses.replace(program, visit=snap), feeds, target)
    exact = execute(program, feeds, target)
    errors = {name: _deviation(outputs[name], exact[name]) for name in outputs}
    notes = [
        f"'{name}' was NaN or infinite on some calibration values; its range leaves those out."
        for name, span in ranges.items()
        if span.saw_non_finite
    ]
    notes += [
        f"Output '{name}' has NaN or infinite values in float; its error leaves those out."
        for name, values in exact.items()
        if not np.isfinite(values).all()
    ]
    return QuantizedRun(outputs, tensors, errors, notes)


def _quantizer(scheme: Scheme, span: _Range) -> Quantizer:
    grid = activation_grid(scheme, span.low, span.high)
    if not isinstance(grid, Quantizer):
        raise BadValueError("The target's own type is float16. Name an integer type: --quantize.")
    return grid


def _calibrate(program: Program, samples: Iterable[Mapping[str, Array]]) -> dict[str, _Range]:
    ranges = {name: _Range() for name in _tensors_to_quantize(program)}

    def observe(name: str, value: Operand) -> Operand:
        if name in ranges:
            ranges[name].include(np.asarray(value))
        return value

    # Node by node, so that memory holds only the live tensors of one sample.
    observer = dataclasses.replace(program, visit=observe)
    for sample in samples:
        observer.evaluate(observer.bind(sample), program.scalars)
    for name, span in ranges.items():
        if span.low > span.high:
            raise BadValueError(
                f"'{name}' has no finite value on the calibration data, so it has no range. "
                "Calibrate with inputs like the real ones."
            )
    return ranges


def _tensors_to_quantize(program: Program) -> list[str]:
    """Every float tensor but scalar constants and exponents, which an NPU builds into its ops."""
    computed: list[TensorSpec] = []
    exact = {"", *program.scalars}
    exponents = set()
    for step in program.steps:
        if step.op in QUANTIZATION_OPS:
            raise BadValueError(
                f"{step.label} shows that the model is quantized already. "
                "Run it without --quantize and --calibration."
            )
        if exact.issuperset(step.data_inputs):
            exact.update(spec.name for spec in step.outputs)
        elif step.op == "Pow" and step.inputs[1] in program.constants:
            exponents.add(step.inputs[1])
        computed += step.outputs
    skipped = exact | exponents
    tensors = [*program.arguments, *computed]
    return [spec.name for spec in tensors if is_float(spec.dtype) and spec.name not in skipped]


def _deviation(quantized: Array, exact: Array) -> Deviation:
    finite = np.isfinite(exact)
    distance = np.abs(quantized[finite].astype(np.float64) - exact[finite].astype(np.float64))
    if not distance.size:
        return Deviation(0.0, 0.0)
    return Deviation(float(distance.max()), math.sqrt(np.mean(distance**2)))
