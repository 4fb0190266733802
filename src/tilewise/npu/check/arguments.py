"""A node's attributes and inputs, in the form that a target's limits are tested on."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import onnx
import onnx_ir as ir

from tilewise.npu.check.constants import constant_value, opset_of
from tilewise.targets.limits import Argument, Scalar

_MAX_LISTED_VALUES = 64
_LISTED_KINDS = frozenset(
    ir.AttributeType[kind] for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")
)


class NodeArguments(Mapping[str, Argument]):
    """Keyed by the names in the ONNX schema. Only what a limit asks for is worked out."""

    def __init__(self, node: ir.Node, is_constant: Callable[[ir.Value], bool]) -> None:
        self._node = node
        self._is_constant = is_constant

    def __iter__(self) -> Iterator[str]:
        return iter([*self._attributes, *self._inputs])

    def __len__(self) -> int:
        return len(self._attributes) + len(self._inputs)

    def __getitem__(self, name: str) -> Argument:
        if name in self._attributes:
            return self._attribute(name)
        value = self._inputs[name]
        shape = None
        if value.shape is not None:
            shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        argument = Argument(shape=shape, constant=self._is_constant(value))
        array = constant_value(value) if argument.constant else None
        if array is None:
            return argument
        if array.size > _MAX_LISTED_VALUES:
            return replace(argument, shape=array.shape)
        return Argument(tuple(map(_scalar, array.ravel().tolist())), array.shape)

    @functools.cached_property
    def _schema(self) -> onnx.defs.OpSchema | None:
        node = self._node
        try:
            return onnx.defs.get_schema(node.op_type, opset_of(node), node.domain)
        except onnx.defs.SchemaError:
            return None

    @functools.cached_property
    def _inputs(self) -> dict[str, ir.Value]:
        names = [formal.name for formal in self._schema.inputs] if self._schema else []
        if names and len(self._node.inputs) > len(names):
            # Max's inputs are data_0, data_1 and so on.
            stem = names[-1].removesuffix("_0")
            names += [f"{stem}_{i}" for i in range(1, len(self._node.inputs) - len(names) + 1)]
        pairs = zip(names, self._node.inputs, strict=False)
        return {name: value for name, value in pairs if value is not None}

    @functools.cached_property
    def _attributes(self) -> dict[str, Any]:
        values = {}
        for name, formal in (self._schema.attributes if self._schema else {}).items():
            if formal.default_value.type != onnx.AttributeProto.UNDEFINED:
                values[name] = onnx.helper.get_attribute_value(formal.default_value)
        for name, attribute in self._node.attributes.items():
            values[name] = attribute.value if attribute.type in _LISTED_KINDS else None
        for name in _without_effect(self._node, values):
            values.pop(name, None)
        return values

    def _attribute(self, name: str) -> Argument:
        value = self._attributes[name]
        if value is None:
            return Argument()
        if name == "to" and value in list(ir.DataType)[1:]:
            value = ir.DataType(value).numpy().name
        if name == "axis" and isinstance(value, int) and value >= 0:
            # Counted from the end, so that -1 means the last axis however it was written.
            data = self._node.inputs[0] if self._node.inputs else None
            if data is None or data.shape is None:
                return Argument()
            value -= len(data.shape)
        items = value if isinstance(value, list | tuple) else [value]
        return Argument(tuple(map(_scalar, items)))


def _scalar(item: Scalar | bytes) -> Scalar:
    return item.decode(errors="replace") if isinstance(item, bytes) else item


def _without_effect(node: ir.Node, attributes: Mapping[str, Any]) -> Iterator[str]:
    """Attributes that change nothing on this node, so that no limit should hold them against it."""
    if node.op_type == "AveragePool" and not any(attributes.get("pads") or ()):
        yield "count_include_pad"
    if node.op_type == "Resize" and _scalar(attributes.get("mode", "")) != "nearest":
        yield "nearest_mode"
    if node.op_type == "Gemm" and (len(node.inputs) < 3 or node.inputs[2] is None):
        yield "beta"
