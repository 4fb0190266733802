"""A node that the target lacks, written with ops that it runs: the same in float, but for rounding.

The identities stand in the op records, and for ops that only ONNX has, in `onnx.operators`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tilewise._errors import BadValueError
from tilewise.ir.shapes import UNKNOWN_SIZE, broadcast_shape
from tilewise.npu.check.constants import constant_value, is_standard
from tilewise.npu.check.patterns import USUAL_GELU, gelu_around
from tilewise.npu.check.placement import judge_node
from tilewise.npu.legalize.building import Names, NodeBuilder, outside_values
from tilewise.onnx.nodes import opset_of
from tilewise.onnx.operators import identities_of
from tilewise.ops.definitions import NotApplicableError, Tensor, require
from tilewise.ops.registry import OPS, Definition, identity
from tilewise.ops.traced import Traced
from tilewise.passes.decompose import Expander
from tilewise.targets.deployment import Deployment

# Each level multiplies the nodes, and an NPU rounds after every one.
_DEEPEST = 4
_BOOLEAN_OPS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "And")
# Of the ops in identities, those that runtimes have for integers too.
_INTEGER_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "Max", "Min", "Identity", "Cast", *_BOOLEAN_OPS)
[_GELU_BY_ERF] = OPS["gelu"].identities


@dataclass(frozen=True)
class Decomposition:
    """A proposal to put `added` in the place of `nodes`. Make it an edit, or discard it."""

    nodes: tuple[ir.Node, ...]
    strategy: str
    added: tuple[ir.Node, ...]

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def new_output(self) -> ir.Value:
        return self.added[-1].outputs[0]

    @property
    def inputs(self) -> list[ir.Value]:
        """The model's values that the new nodes read."""
        return [value for value in outside_values(self.added) if value.graph is not None]

    def make_names_unique(self, names: Names) -> None:
        constants = [value for value in outside_values(self.added) if value.graph is None]
        results = [node.outputs[0] for node in self.added]
        for node in self.added:
            node.name = names.fresh(str(node.name))
        for value in (*constants, *results):
            value.name = names.fresh(str(value.name))

    def discard(self) -> None:
        _detach(self.added)


def decompose(node: ir.Node, deployment: Deployment) -> Decomposition | None:
    """A way to compute the node from ops that the target runs, if there is one."""
    if not is_standard(node):
        return None
    writer = _Writer(node, deployment)
    nodes: tuple[ir.Node, ...] = (node,)
    try:
        if (gelu := gelu_around(node)) is not None:
            nodes, strategy = gelu.nodes, writer.respell_gelu(gelu.values["x"])
        else:
            definition, result = writer.expand(node)
            strategy = f"{node.op_type}: {definition.strategy}"
            if not writer.nodes:
                writer.write("Identity", result)
    except NotApplicableError:
        _detach(writer.nodes)
        return None
    return Decomposition(nodes, strategy, tuple(writer.nodes))


class _Writer:
    """Turns the ops of a formula into nodes. One that the target lacks is expanded in its turn."""

    def __init__(self, replaced: ir.Node, deployment: Deployment) -> None:
        numbers = count(1)
        self._build = NodeBuilder(
            opset_of(replaced),
            lambda kind: f"{replaced.name}/{kind}_{next(numbers)}",
            lambda node: f"{node}_out",
        )
        self.nodes = self._build.nodes
        self._deployment = deployment
        self._expander = Expander(_DEEPEST)
        self._is_fusing = False

    def expand(self, node: ir.Node) -> tuple[Definition, Traced]:
        """The first identity that works for the node, and its result."""
        operands = [None if value is None else self._tensor(value) for value in node.inputs]
        definitions = identities_of(node)
        if _GELU_BY_ERF in definitions:
            fused = identity("the Erf pattern, which the toolchain fuses", self._fused_gelu)
            definitions.insert(0, fused)

        def attempt(definition: Definition) -> Traced:
            kept = len(self.nodes)
            try:
                return definition.formula(*operands)
            except NotApplicableError:
                _detach(self.nodes[kept:])
                del self.nodes[kept:]
                raise

        # A Max of three inputs may become Max of two.
        return self._expander.expand((node.op_type, len(operands)), definitions, attempt)

    def write(self, op_type: str, *operands: Any, **attributes: Any) -> Traced:
        """The op's result. Numbers and arrays become constants of the first tensor's type."""
        if op_type in ("Add", "Mul") and not isinstance(operands[0], Tensor):
            operands = operands[::-1]
        like = next(operand.value for operand in operands if isinstance(operand, Tensor))
        require(self._is_defined(op_type, like.dtype))
        if op_type == "Clip":
            result = self._build.clip(like, operands[1], operands[2], like.dtype.numpy())
        else:
            inputs = [self._value(operand, like.dtype) for operand in operands]
            result = self._build.op(op_type, *inputs, **attributes)
        node = self.nodes[-1]
        dtype = ir.DataType.BOOL if op_type in _BOOLEAN_OPS else attributes.get("to", like.dtype)
        result.dtype, result.shape = dtype, _result_shape(node)
        if self._is_fusing or judge_node(node, self._deployment).status == "npu":
            return self._tensor(result)
        try:
            return self.expand(self.nodes.pop())[1]
        finally:
            _detach([node])

    def add(self, function: Callable[..., Traced], /, *args: Any, **attributes: Any) -> Traced:
        """As a `Recorder`: a cast, or an op by its name in ONNX or in the catalog."""
        name, *operands = args
        if isinstance(name, Tensor):
            return self.write("Cast", name, to=ir.DataType.from_numpy(operands[0]))
        if name not in OPS:
            return self.write(name, *operands, **attributes)
        op = OPS[name]
        if op.onnx is None:
            return op.identities[0].formula(*operands)
        return self.write(op.onnx, *operands)

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], precision: Any) -> Any:
        return function(*arguments)

    def respell_gelu(self, x: ir.Value) -> str:
        """Writes what a pattern around Erf computes, and says how."""
        with suppress(NotApplicableError):
            self.write("Gelu", self._tensor(x))
            return "Erf pattern as Gelu"
        self._fused_gelu(self._tensor(x))
        return "Erf pattern in the form that the toolchain fuses"

    def _fused_gelu(self, x: Tensor) -> Traced:
        """The toolchain runs these nodes as a whole, though not each by itself."""
        require(x.dtype == np.float32)  # It does not know √2 once that is rounded to 16 bits.
        verdict = self._deployment.judge_pattern("Gelu", USUAL_GELU)
        require(verdict is not None and verdict.status == "npu")
        require(not any(map(self._deployment.avoids, ("Div", "Erf", "Add", "Mul"))))
        self._is_fusing = True
        try:
            return _GELU_BY_ERF.formula(x)
        finally:
            self._is_fusing = False

    def _tensor(self, value: ir.Value) -> Tensor:
        if value.dtype is None:
            raise NotApplicableError
        return Tensor(self, value, constant_value, value.dtype.numpy())

    def _value(self, operand: Any, dtype: ir.DataType) -> Any:
        if isinstance(operand, Tensor):
            return operand.value
        with np.errstate(over="ignore"):
            array = np.asarray(operand).astype(dtype.numpy())
        require(np.array_equal(np.isfinite(array), np.isfinite(operand)))  # float16 may overflow.
        return self._build.constant(array, array.dtype)

    def _is_defined(self, op_type: str, dtype: ir.DataType) -> bool:
        """Whether the model's opset has this op for this type."""
        opset = self._build.opset
        if not onnx.defs.has(op_type, opset) or (
            dtype.is_integer() and op_type not in _INTEGER_OPS
        ):
            return False
        types = onnx.defs.get_schema(op_type, opset).inputs[0].types
        return f"tensor({dtype.name.lower()})" in types


def _detach(nodes: Sequence[ir.Node]) -> None:
    """Stop nodes that are in no graph from counting as users of their inputs."""
    for node in nodes:
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)


def _result_shape(node: ir.Node) -> ir.Shape | None:
    shapes: list[Any] = [value.shape for value in node.inputs if value is not None]
    with suppress(BadValueError):
        if all(shape is not None for shape in shapes):
            sizes = broadcast_shape([tuple(shape) for shape in shapes])
            return ir.Shape([None if size is UNKNOWN_SIZE else size for size in sizes])
    return None
