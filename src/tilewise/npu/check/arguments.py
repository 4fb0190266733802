"""A node's attributes and inputs, as the limits of a target file see them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from tilewise.npu.check.constants import constant_value
from tilewise.npu.check.no_effect import without_effect
from tilewise.npu.check.weights import is_norms_weight
from tilewise.onnx.nodes import attributes_of, schema_of
from tilewise.targets.limits import OPERANDS, Argument, Scalar

_MAX_LISTED_VALUES = 64
_BROADCASTING = ("Add", "Sub", "Mul", "Div")


class NodeArguments(Mapping[str, Argument]):
    """By their names in the schema, with a few more that say how the node is used.

    Each is worked out only when a limit asks for it. One that changes nothing is not there.
    """

    def __init__(self, node: ir.Node, is_constant: Callable[[ir.Value], bool]) -> None:
        self._node = node
        self._is_constant = is_constant

    def __iter__(self) -> Iterator[str]:
        return (name for name in (*self._attributes, *self._inputs) if name not in self._idle)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Argument:
        if name == OPERANDS:
            return _operand_type(self._node)
        if name == "new_batch" and self._node.op_type == "Expand":
            return Argument((_makes_a_batch(self._node),))
        if name in self._idle:
            raise KeyError(name)
        if name in self._attributes:
            return self._attribute(name)
        return self._input(self._inputs[name])

    @cached_property
    def _inputs(self) -> dict[str, ir.Value]:
        schema = schema_of(self._node)
        names = [formal.name for formal in schema.inputs] if schema else []
        if names and len(self._node.inputs) > len(names):
            # Max's inputs are data_0, data_1 and so on.
            stem = names[-1].removesuffix("_0")
            names += [f"{stem}_{i}" for i in range(1, len(self._node.inputs) - len(names) + 1)]
        pairs = zip(names, self._node.inputs, strict=False)
        return {name: value for name, value in pairs if value is not None}

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return attributes_of(self._node)

    @cached_property
    def _idle(self) -> set[str]:
        return set(without_effect(self._node, self._attributes, self._inputs))

    def _input(self, value: ir.Value) -> Argument:
        shape = None
        if value.shape is not None:
            shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        constant = self._is_constant(value)
        weight = constant and is_norms_weight(self._node, value)
        argument = Argument(shape=shape, constant=constant, weight=weight)
        array = constant_value(value) if constant else None
        if array is None:
            return argument
        if array.size > _MAX_LISTED_VALUES:
            return replace(argument, shape=array.shape)
        values = tuple(map(_scalar, array.ravel().tolist()))
        return replace(argument, values=values, shape=array.shape)

    def _attribute(self, name: str) -> Argument:
        value = self._attributes[name]
        if name == "to" and value in list(ir.DataType)[1:]:
            value = ir.DataType(value).numpy().name
        if name == "axis" and isinstance(value, int) and value >= 0:
            # Counted from the end, so that -1 means the last axis however it was written.
            data = self._node.inputs[0] if self._node.inputs else None
            if data is None or data.shape is None:
                return Argument()
            value -= len(data.shape)
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, int | float | str | bytes) for item in items):
            return Argument()  # tensors or graphs
        return Argument(tuple(map(_scalar, items)))


def _scalar(item: Scalar | bytes) -> Scalar:
    return item.decode(errors="replace") if isinstance(item, bytes) else item


def _operand_type(node: ir.Node) -> Argument:
    data = next(iter(node.inputs[node.op_type == "Where" :]), None)
    if data is None or not data.dtype:
        return Argument()
    return Argument((data.dtype.name.lower(),))


def _makes_a_batch(expand: ir.Node) -> bool:
    """Whether it lengthens the first of three or more axes, for more than arithmetic to read."""
    source, result = expand.inputs[0], expand.outputs[0]
    if source is None or source.shape is None or result.shape is None or len(result.shape) < 3:
        return False
    before = source.shape[0] if len(source.shape) == len(result.shape) else 1
    readers = [reader.op_type for reader in result.consumers()]
    is_implied = bool(readers) and all(op in _BROADCASTING for op in readers)
    return isinstance(result.shape[0], int) and result.shape[0] != before and not is_implied
