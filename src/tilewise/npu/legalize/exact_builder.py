"""Emit the nodes of an exact rewrite, using only what the target runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from tilewise.npu.check.constants import constant_value, opset_of
from tilewise.npu.check.placement import judge_node
from tilewise.onnx.tensors import Array
from tilewise.targets.deployment import Deployment

Operand: TypeAlias = ir.Value | float | Array | None

_MAX_DEPTH = 4
_BOOLEAN_OPS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "And")
# Of the ops that rules emit, those that runtimes have for integers too.
_INTEGER_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "Max", "Min", "Identity", "Cast", *_BOOLEAN_OPS)


class NotApplicableError(Exception):
    """A rule does not fit this node, or needs an op that the target lacks."""


@dataclass(frozen=True)
class Rule:
    """An identity for one op. `integers` says that it holds for signed integers as well."""

    strategy: str
    expand: "Callable[[Builder, ir.Node], ir.Value]"
    integers: bool = False


class Builder:
    """Collects new nodes. An op that the target lacks is itself rewritten, if a rule allows."""

    def __init__(
        self, replaced: ir.Node, deployment: Deployment, rules: Mapping[str, Sequence[Rule]]
    ) -> None:
        self.nodes: list[ir.Node] = []
        self._replaced = replaced
        self._deployment = deployment
        self._rules = rules
        self._expanding: list[tuple[str, int]] = []
        self._fused = False
        self._count = 0

    def expand(self, node: ir.Node) -> tuple[Rule, ir.Value]:
        """The first rule that works for the node, and its result."""
        # A Max of three inputs may become Max of two, but no op may come back to itself.
        form = (node.op_type, len(node.inputs))
        if form in self._expanding or len(self._expanding) >= _MAX_DEPTH:
            raise NotApplicableError
        dtype = node.inputs[0].dtype if node.inputs and node.inputs[0] is not None else None
        if dtype is None:
            raise NotApplicableError
        whole = dtype == ir.DataType.BOOL or (dtype.is_integer() and dtype.is_signed())
        for rule in self._rules.get(node.op_type, ()):
            if not (dtype.is_floating_point() or (whole and rule.integers)):
                continue
            kept = len(self.nodes)
            self._expanding.append(form)
            try:
                return rule, rule.expand(self, node)
            except NotApplicableError:
                detach(self.nodes[kept:])
                del self.nodes[kept:]
            finally:
                self._expanding.pop()
        raise NotApplicableError

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """The op's result. Numbers and arrays become constants of the first value's type."""
        like = next(operand for operand in operands if isinstance(operand, ir.Value))
        if like.dtype is None or not self._is_defined(op_type, like.dtype):
            raise NotApplicableError
        inputs = [self._value(operand, like.dtype) for operand in operands]
        dtype = ir.DataType.BOOL if op_type in _BOOLEAN_OPS else attributes.get("to", like.dtype)
        name = self._name(op_type)
        result = ir.Value(name=f"{name}_out", type=ir.TensorType(dtype), shape=_broadcast(inputs))
        version = opset_of(self._replaced)
        node = ir.node(op_type, inputs, attributes, outputs=[result], name=name, version=version)
        if self._fused or judge_node(node, self._deployment).status == "npu":
            self.nodes.append(node)
            return result
        try:
            return self.expand(node)[1]
        finally:
            detach([node])

    def negate(self, value: ir.Value) -> Operand:
        """-value, worked out now if it is a constant."""
        array = constant_value(value)
        return self.op("Neg", value) if array is None else -array

    def clip(self, value: ir.Value, low: float | None, high: float | None) -> ir.Value:
        if opset_of(self._replaced) >= 11:
            return self.op("Clip", value, low, *([] if high is None else [high]))
        bounds = {"min": low, "max": high}
        return self.op("Clip", value, **{k: float(v) for k, v in bounds.items() if v is not None})

    @contextmanager
    def fused(self, pattern: str, form: str, *ops: str) -> Iterator[None]:
        """Emit a pattern of `ops` that the toolchain runs as a whole, though not each by itself."""
        verdict = self._deployment.judge_pattern(pattern, form)
        if verdict is None or verdict.status != "npu" or any(map(self._deployment.avoids, ops)):
            raise NotApplicableError
        self._fused = True
        try:
            yield
        finally:
            self._fused = False

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{self._replaced.name}/{kind}_{self._count}"

    def _value(self, operand: Operand, dtype: ir.DataType) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        with np.errstate(over="ignore"):
            array = np.asarray(operand).astype(dtype.numpy())
        if not np.array_equal(np.isfinite(array), np.isfinite(operand)):
            raise NotApplicableError  # It overflows float16.
        name = self._name("constant")
        tensor = ir.tensor(array, name=name)
        return ir.Value(
            name=name, type=ir.TensorType(dtype), shape=ir.Shape(array.shape), const_value=tensor
        )

    def _is_defined(self, op_type: str, dtype: ir.DataType) -> bool:
        """Whether the model's opset has this op for this type."""
        if dtype.is_integer() and op_type not in _INTEGER_OPS:
            return False
        try:
            schema = onnx.defs.get_schema(op_type, opset_of(self._replaced))
        except onnx.defs.SchemaError:
            return False
        return f"tensor({dtype.name.lower()})" in schema.inputs[0].types


def detach(nodes: Sequence[ir.Node]) -> None:
    """Stop nodes that are in no graph from counting as users of their inputs."""
    for node in nodes:
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)


def _broadcast(inputs: Sequence[ir.Value | None]) -> ir.Shape | None:
    shapes = [value.shape for value in inputs if value is not None]
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    rank = max(map(len, known))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in known]
    sizes = [{size for size in column if size != 1} or {1} for column in zip(*padded, strict=True)]
    return ir.Shape([options.pop() if len(options) == 1 else None for options in sizes])
