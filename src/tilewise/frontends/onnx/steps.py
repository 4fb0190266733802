"""One node of a kernel, checked against its schema, with its results' dtypes and shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.onnx.nodes import (
    OPS_ALONG_AXES,
    QUANTIZATION_OPS,
    attributes_of,
    node_label,
    opset_of,
    schema_of,
)
from tilewise.frontends.onnx.tensors import Shape, TensorSpec, is_float, numpy_dtype
from tilewise.ir.shapes import broadcast_shape, format_shape

_FIRST_NUMPY_BROADCASTING_OPSET = 7
# Their other operands give a type or a setting, and no shape.
_SHAPED_BY_FIRST_INPUT = ("CastLike", "Dropout", *QUANTIZATION_OPS, *OPS_ALONG_AXES)


@dataclass(frozen=True)
class Step:
    """A node. An absent optional input has the name ""; attributes include their defaults."""

    label: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[TensorSpec, ...]
    attributes: Mapping[str, Any]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.outputs[0].dtype

    @property
    def data_inputs(self) -> tuple[str, ...]:
        """The inputs whose values reach the outputs."""
        return self.inputs[:1] if self.op in ("CastLike", "Dropout") else self.inputs


def require_supported(dtype: np.dtype[Any], owner: str) -> np.dtype[Any]:
    """Refuse the types that kernels lack: float8, 4-bit, string and complex."""
    if not (
        issubclass(dtype.type, np.bool_ | np.integer | np.floating) or dtype.name == "bfloat16"
    ):
        name = "string" if dtype.hasobject else dtype.name
        raise UnsupportedError(
            f"{owner} has the type {name}, which Tilewise does not compute in. "
            "Use floats of 16 to 64 bits, integers of 8 to 64 bits, or bool."
        )
    return dtype


def step_of(node: ir.Node, operands: Sequence[TensorSpec | None]) -> Step:
    """`operands` describe the inputs of a node of a loaded model, and give their names."""
    label, schema, attributes = node_label(node), schema_of(node), attributes_of(node)
    if schema is None:
        raise BadValueError(
            f"{label} does not exist in opset {opset_of(node)}. "
            "Export the model with a later opset."
        )
    _check_attributes(schema, attributes, label)
    if not node.domain and _has_old_meaning(node, attributes):
        raise UnsupportedError(
            f"{label} had another meaning in opset {opset_of(node)}. "
            "Convert the model to opset 7 or later with onnx.version_converter."
        )
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        raise BadValueError(f"{label} has {len(node.outputs)} outputs. Export the model again.")
    types = _bind_types(schema, operands, label)
    shaping = operands[:1] if node.op_type in _SHAPED_BY_FIRST_INPUT else operands
    shape = _broadcast([operand for operand in shaping if operand], label)
    dtypes = (
        _output_dtype(node.op_type, formal, types, attributes, label) for formal in schema.outputs
    )
    outputs = tuple(
        TensorSpec(str(value.name), dtype, shape)
        for value, dtype in zip(node.outputs, dtypes, strict=False)
    )
    inputs = tuple(operand.name if operand else "" for operand in operands)
    return Step(label, node.op_type, inputs, outputs, attributes)


def _has_old_meaning(node: ir.Node, attributes: Mapping[str, Any]) -> bool:
    return opset_of(node) < _FIRST_NUMPY_BROADCASTING_OPSET and (
        node.op_type in ("PRelu", "Dropout")
        or ("axis" in attributes and node.op_type not in OPS_ALONG_AXES)
        or isinstance(attributes.get("to"), str)
    )


def _check_attributes(schema: onnx.defs.OpSchema, given: Mapping[str, Any], label: str) -> None:
    if unknown := given.keys() - schema.attributes.keys():
        raise BadValueError(
            f"{label} has the attribute '{min(unknown)}', which this opset does not define. "
            "Export the model again, with the right opset."
        )
    for name, formal in schema.attributes.items():
        if formal.required and given.get(name) is None:
            raise BadValueError(f"{label} lacks the attribute '{name}'. Export the model again.")


def _bind_types(
    schema: onnx.defs.OpSchema, operands: Sequence[TensorSpec | None], label: str
) -> dict[str, np.dtype[Any]]:
    """The dtype for each of the schema's type variables."""
    types: dict[str, np.dtype[Any]] = {}
    for position, operand in enumerate(operands):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if operand is None:
            if formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
                raise BadValueError(f"{label} lacks its input {formal.name}. Export it again.")
            continue
        if not _is_allowed(operand.dtype, formal):
            raise BadTypeError(
                f"{label} can't take '{operand.name}', which is {operand.dtype}. Add a Cast."
            )
        if types.setdefault(formal.type_str, operand.dtype) != operand.dtype:
            raise BadTypeError(
                f"{label} mixes {types[formal.type_str]} with '{operand.name}', which is "
                f"{operand.dtype}. Add a Cast."
            )
    return types


def _is_allowed(dtype: np.dtype[Any], formal: onnx.defs.OpSchema.FormalParameter) -> bool:
    """Whether a schema's parameter takes this kind of dtype.

    Any width of an allowed kind will do: ONNX added widths opset by opset.
    """
    kind = "float" if is_float(dtype) else "bool" if dtype.kind == "b" else "int"
    return any(kind in name for name in formal.types)


def _output_dtype(
    op: str,
    formal: onnx.defs.OpSchema.FormalParameter,
    types: Mapping[str, np.dtype[Any]],
    attributes: Mapping[str, Any],
    label: str,
) -> np.dtype[Any]:
    named = attributes.get("to", attributes.get("output_dtype") or None)
    if named is not None:
        return require_supported(numpy_dtype(named, label), label)
    if formal.type_str in types:
        return types[formal.type_str]
    if op == "DequantizeLinear":  # The type of its scale, in opsets that allow a choice.
        return next(dtype for dtype in types.values() if is_float(dtype))
    return np.dtype(np.uint8 if op == "QuantizeLinear" else np.bool_)


def _broadcast(operands: Sequence[TensorSpec], label: str) -> Shape | None:
    shapes = [operand.shape for operand in operands if operand.shape is not None]
    if len(shapes) < len(operands):
        return None
    try:
        return broadcast_shape(shapes)
    except BadValueError:
        raise BadValueError(
            f"{label} can't broadcast the shapes {' and '.join(map(format_shape, shapes))}. "
            "Check the input shapes."
        ) from None
