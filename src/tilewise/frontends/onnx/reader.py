"""From an ONNX graph of element-wise ops and reductions to a program."""

import dataclasses
import gc
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tilewise._errors import BadValueError, TilewiseError, UnsupportedError
from tilewise.frontends.onnx.loader import load_model, model_inputs, require_known_opset
from tilewise.frontends.onnx.model_file import InputShapes, ModelSource
from tilewise.frontends.onnx.nodes import (
    OPS_ALONG_AXES,
    QUANTIZATION_OPS,
    is_microsoft_quantization,
    node_label,
    opset_of,
)
from tilewise.frontends.onnx.operators import is_elementwise
from tilewise.frontends.onnx.program import AxisView, Program
from tilewise.frontends.onnx.reductions import awaited_axes, settle, with_axes
from tilewise.frontends.onnx.steps import Step, require_supported, step_of
from tilewise.frontends.onnx.tensors import Array, TensorSpec, numpy_dtype

_OPS_NAMED_IN_AN_ERROR = 8
# With this much in constants, a collection takes little time beside reading them.
_BYTES_WORTH_COLLECTING = 2**24


class Model:
    """An ONNX model of element-wise ops and reductions, compiled on its first run."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Compute every output, by name, from an array for each input."""
        return self._program.run(inputs)

    def __repr__(self) -> str:
        inputs = ", ".join(spec.name for spec in self._program.inputs)
        return f"<tilewise.onnx model: {inputs} -> {', '.join(self._program.output_names)}>"


def load(
    model: ModelSource, *, precision: str = "high", input_shape: InputShapes | None = None
) -> Model:
    """Read an ONNX model from a path or a `ModelProto`, which is left unchanged."""
    return Model(read_program(model, precision=precision, input_shape=input_shape))


def read_program(
    source: ModelSource, *, precision: str = "high", input_shape: InputShapes | None = None
) -> Program:
    """Check a whole model, so that a program that is returned can be compiled."""
    model = load_model(source, input_shape=input_shape, for_kernel=True)
    _require_known_ops(model.graph)
    require_known_opset(model)
    program = _ProgramParts(model, model_inputs(model)).finish(precision)
    program = dataclasses.replace(program, overridable=_overridable(model, program))
    del model
    if sum(array.nbytes for array in program.constants.values()) > _BYTES_WORTH_COLLECTING:
        gc.collect()  # The graph has cycles, and holds a second copy of the constants.
    program.kernel  # noqa: B018 - refuses an unknown precision
    return program


def _overridable(model: ir.Model, program: Program) -> Program | None:
    """The program in which an initializer that is listed as an input is only its default."""
    stored = {str(value.name): value for value in model.graph.inputs if value.is_initializer()}
    # Old exporters list every weight, even one that has to be constant, such as Dropout's mode.
    with suppress(TilewiseError):
        if stored:
            defaults = {
                name: program.constants[name] if name in program.constants else _stored_array(value)
                for name, value in stored.items()
            }
            inputs = [*program.inputs, *map(TensorSpec.from_value, stored.values())]
            opened = _ProgramParts(model, inputs).finish(program.precision)
            return dataclasses.replace(opened, defaults=defaults)
    return None


def fits_a_kernel(node: ir.Node) -> bool:
    if node.domain:
        return is_microsoft_quantization(node)
    return node.op_type in ("Constant", *OPS_ALONG_AXES) or is_elementwise(node.op_type)


def _require_known_ops(graph: ir.Graph) -> None:
    foreign = [node for node in graph if not fits_a_kernel(node)]
    if not foreign:
        return
    first = foreign[0]
    cause = "is not an element-wise op or a reduction"
    if first.domain:
        cause = f"is from the domain '{first.domain}', not an element-wise op of standard ONNX"
    counts = Counter(node.op_type for node in foreign[1:]).most_common(_OPS_NAMED_IN_AN_ERROR)
    others = ", ".join(f"{count} {op}" for op, count in counts)
    raise UnsupportedError(
        f"{node_label(first)} {cause}{f'; nor are {others}' if others else ''}.\n"
        "Only graphs of those compile: cut one out with onnx.utils.extract_model. "
        "Whole models work with tilewise check and tilewise legalize."
    )


class _ProgramParts:
    """Collects a program's parts, node by node."""

    def __init__(self, model: ir.Model, inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        for spec in self._inputs:
            require_supported(spec.dtype, f"Input '{spec.name}'")
        self._known = {spec.name: spec for spec in self._inputs}
        self._constants: dict[str, Array] = {}
        self._views: dict[str, AxisView] = {}
        self._steps: list[Step] = []
        for node in model.graph:
            self._add(node)
        self._outputs = [self._spec(value) for value in model.graph.outputs]

    def _add(self, node: ir.Node) -> None:
        if node.op_type == "Constant":
            self._spec(node.outputs[0])
            return
        step = step_of(node, [self._spec(value) if value else None for value in node.inputs])
        if step.op == "Identity" and step.inputs[0] in self._constants:
            # Exporters share equal weights this way, and a per-axis scale must stay a constant.
            self._add_constant(step.outputs[0].name, self._constants[step.inputs[0]])
            return
        if step.op in QUANTIZATION_OPS:
            step = self._align_quantization(step)
        elif step.op == "Pow" and step.inputs[1] in self._constants:
            step = self._retype_exponent(step)
        elif step.op == "Dropout":
            self._require_inference(step)
        elif step.op in OPS_ALONG_AXES:
            step = settle(
                self._with_constant_axes(step), self._known[step.inputs[0]], opset_of(node)
            )
        self._steps.append(step)
        self._known.update({spec.name: spec for spec in step.outputs})

    def finish(self, precision: str) -> Program:
        output_names = [spec.name for spec in self._outputs]
        used = {*output_names, *(name for step in self._steps for name in step.inputs)}
        constants = {name: array for name, array in self._constants.items() if name in used}
        foldable = {name for name, array in constants.items() if array.size == 1}
        if any(spec.shape is None for spec in self._outputs):
            # The axes that such a constant adds can't be put back from the output's declared rank.
            foldable = {name for name in foldable if constants[name].ndim <= 1}
        if any(step.op in OPS_ALONG_AXES for step in self._steps):
            # An axis is counted by the rank, which such a constant may add to.
            foldable = {name for name in foldable if constants[name].ndim == 0}
        # A kernel gives an output that depends on no argument the shape of all its arguments.
        foldable -= _sole_sources(self._steps, output_names, foldable)
        arrays = {name: array for name, array in constants.items() if name not in foldable}
        scalars = {name: constants[name].flat[0] for name in foldable}
        views = list(self._views.values())
        return Program(self._inputs, arrays, views, scalars, self._steps, self._outputs, precision)

    def _spec(self, value: ir.Value) -> TensorSpec:
        name = str(value.name)
        if name not in self._known:
            self._add_constant(name, _stored_array(value))
        return self._known[name]

    def _add_constant(self, name: str, array: Array) -> None:
        self._constants[name] = array
        self._known[name] = TensorSpec(name, array.dtype, array.shape)

    def _with_constant_axes(self, step: Step) -> Step:
        name = awaited_axes(step)
        if name in self._constants:
            return with_axes(step, self._constants[name].reshape(-1).tolist())
        if name and self._known[name] not in self._inputs:
            raise UnsupportedError(
                f"{step.label} takes its axes '{name}' from another node. Make them a constant "
                "or an input."
            )
        return step

    def _require_inference(self, step: Step) -> None:
        training = step.inputs[2] if len(step.inputs) > 2 else ""
        if training and (training not in self._constants or self._constants[training].any()):
            raise UnsupportedError(
                f"{step.label} is random in training mode. Export the model for inference."
            )

    def _retype_exponent(self, step: Step) -> Step:
        """Give a constant exponent the power's dtype, if that is exact.

        Exporters write x ** 2 with an int64 2, which would make the power a float64 one.
        """
        base, name = step.inputs
        exponent = self._constants[name]
        with np.errstate(all="ignore"):
            converted = exponent.astype(step.dtype)
        if exponent.dtype == step.dtype or not np.array_equal(converted, exponent):
            return step
        self._add_constant(f"{name}:{step.dtype}", converted)
        return dataclasses.replace(step, inputs=(base, f"{name}:{step.dtype}"))

    def _align_quantization(self, step: Step) -> Step:
        """Make a per-axis scale and zero point broadcast along their axis."""
        if step.attributes.get("block_size"):
            raise UnsupportedError(
                f"{step.label} uses blocked quantization. Quantize per tensor or per axis."
            )
        data, *parameters = step.inputs
        aligned = [name and self._along_axis(step, self._known[name]) for name in parameters]
        return dataclasses.replace(step, inputs=(data, *aligned))

    def _along_axis(self, step: Step, parameter: TensorSpec) -> str:
        if parameter.shape is None or all(size == 1 for size in parameter.shape):
            return parameter.name
        view = AxisView(parameter, _axes_after(step, parameter))
        if not view.trailing_axes:
            return parameter.name
        if parameter.name in self._constants:
            self._add_constant(view.spec.name, view.apply(self._constants[parameter.name]))
        elif parameter in self._inputs:
            self._views[view.spec.name] = view
        else:
            raise UnsupportedError(
                f"{step.label} takes the per-axis '{parameter.name}' from another node. "
                "Make it a constant or an input."
            )
        return view.spec.name


def _sole_sources(steps: Sequence[Step], outputs: Sequence[str], scalars: set[str]) -> set[str]:
    """The tensors behind those outputs that are computed from `scalars` alone."""
    fixed = {"", *scalars}
    for step in steps:
        if fixed.issuperset(step.data_inputs):
            fixed.update(spec.name for spec in step.outputs)
    sources = fixed.intersection(outputs)
    for step in reversed(steps):
        if any(spec.name in sources for spec in step.outputs if spec.name):
            sources.update(step.data_inputs)
    return sources


def _axes_after(step: Step, parameter: TensorSpec) -> int:
    """How many axes of the data follow the quantization axis."""
    shape = step.outputs[0].shape
    axis: int = step.attributes.get("axis", 1)
    if shape is None:
        raise BadValueError(
            f"{step.label} is per-axis, but the rank of its data is unknown. Use --input-shape."
        )
    if not (-len(shape) <= axis < len(shape)) or not (
        isinstance(shape[axis], str) or parameter.accepts([int(shape[axis])])
    ):
        raise BadValueError(
            f"{step.label}: '{parameter.name}' does not have one value for each index of axis "
            f"{axis} of the data. Check the axis and the shapes."
        )
    return len(shape) - 1 - axis % len(shape)


def _stored_array(value: ir.Value) -> Array:
    """The value of an initializer or a Constant node."""
    label = f"'{value.name}'"
    try:
        tensor = ir.convenience.get_const_tensor(value)
        assert tensor is not None
        require_supported(numpy_dtype(tensor.dtype, label), label)
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            # onnx-ir would read a tensor that has lost its data as zeros.
            return onnx.numpy_helper.to_array(tensor.raw)
        return tensor.numpy()
    except ValueError as error:
        raise BadValueError(f"{label} is damaged ({error}). Export the model again.") from None
