"""One element-wise node, checked against its schema, with its results' dtypes and shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.onnx.model_file import DEFAULT_DOMAINS
from tilewise.onnx.tensors import Shape, TensorSpec, format_shape, is_float, numpy_dtype

QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")

_FIRST_NUMPY_BROADCASTING_OPSET = 7
# Their other operands give a type or a setting, and no shape.
_SHAPED_BY_FIRST_INPUT = ("CastLike", "Dropout", *QUANTIZATION_OPS)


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


def node_label(node: onnx.NodeProto) -> str:
    return f"{node.name or next(iter(node.output), 'A node')} ({node.op_type})"


def is_standard(node: onnx.NodeProto) -> bool:
    """onnxruntime's quantizer puts its 16-bit nodes in its own domain, with the same meaning."""
    return node.domain in DEFAULT_DOMAINS or (
        node.domain == "com.microsoft" and node.op_type in QUANTIZATION_OPS
    )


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


def read_step(node: onnx.NodeProto, opset: int, known: Mapping[str, TensorSpec]) -> Step:
    """`known` describes the node's inputs."""
    label = node_label(node)
    schema = _schema(node, opset, label)
    operands = [known[name] if name else None for name in node.input]
    attributes = _attributes(node, schema, label)
    if opset < _FIRST_NUMPY_BROADCASTING_OPSET and _has_old_meaning(node, attributes):
        raise UnsupportedError(
            f"{label} had another meaning in opset {opset}. "
            "Convert the model to opset 7 or later with onnx.version_converter."
        )
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise BadValueError(f"{label} has {len(node.output)} outputs. Export the model again.")
    types = _bind_types(schema, operands, label)
    shaping = operands[:1] if node.op_type in _SHAPED_BY_FIRST_INPUT else operands
    shape = _broadcast([operand for operand in shaping if operand], label)
    outputs = tuple(
        TensorSpec(name, _output_dtype(node.op_type, formal, types, attributes, label), shape)
        for name, formal in zip(node.output, schema.outputs, strict=False)
    )
    return Step(label, node.op_type, tuple(node.input), outputs, attributes)


def _schema(node: onnx.NodeProto, opset: int, label: str) -> onnx.defs.OpSchema:
    if node.domain not in DEFAULT_DOMAINS:
        return onnx.defs.get_schema(node.op_type)
    try:
        return onnx.defs.get_schema(node.op_type, max(opset, 0))
    except onnx.defs.SchemaError:
        raise BadValueError(
            f"{label} does not exist in opset {opset}. Export the model with a later opset."
        ) from None


def _has_old_meaning(node: onnx.NodeProto, attributes: Mapping[str, Any]) -> bool:
    return (
        node.op_type in ("PRelu", "Dropout")
        or "axis" in attributes
        or isinstance(attributes.get("to"), str)
    )


def _attributes(node: onnx.NodeProto, schema: onnx.defs.OpSchema, label: str) -> dict[str, Any]:
    given = {attribute.name: attribute for attribute in node.attribute}
    if unknown := given.keys() - schema.attributes.keys():
        raise BadValueError(
            f"{label} has the attribute '{min(unknown)}', which this opset does not define. "
            "Export the model again, with the right opset."
        )
    values = {}
    for name, formal in schema.attributes.items():
        attribute = given.get(name, formal.default_value)
        if attribute.type == formal.type.value:  # type: ignore[attr-defined]
            value = onnx.helper.get_attribute_value(attribute)
            values[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
        elif name in given or formal.required:
            raise BadValueError(
                f"{label} lacks the attribute '{name}', or has it with a wrong type. "
                "Export the model again."
            )
    return values


def _bind_types(
    schema: onnx.defs.OpSchema, operands: Sequence[TensorSpec | None], label: str
) -> dict[str, np.dtype[Any]]:
    """The dtype for each of the schema's type variables."""
    if not schema.min_input <= len(operands) <= schema.max_input:
        raise BadValueError(f"{label} has {len(operands)} inputs. Export the model again.")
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
    """Any width of an allowed kind will do: ONNX added widths opset by opset."""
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
    result: list[int | str] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = {size for size in sizes if size != 1}
        fixed = {size for size in stretched if isinstance(size, int)}
        if len(fixed) > 1:
            raise BadValueError(
                f"{label} can't broadcast the shapes {' and '.join(map(format_shape, shapes))}. "
                "Check the input shapes."
            )
        result.append(fixed.pop() if fixed else "?" if stretched else 1)
    return tuple(reversed(result))
