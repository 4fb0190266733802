"""Write formulas as nodes that the target runs, by the identities of whatever it lacks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from tilewise._errors import BadValueError
from tilewise.frontends.onnx.operators import identities_of
from tilewise.ir.shapes import UNKNOWN_SIZE, broadcast_shape
from tilewise.npu.check.placement import judge_node
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.editing import detach
from tilewise.npu.patterns.spellings import USUAL_GELU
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


class Identities:
    """Runs formulas on a builder. An op that the target lacks is expanded in its turn."""

    def __init__(self, build: NodeBuilder, deployment: Deployment) -> None:
        self.build, self.nodes = build, build.nodes
        self._deployment = deployment
        self._expander = Expander(_DEEPEST)
        self._is_fusing = False

    def expand(self, node: ir.Node) -> tuple[Definition, Traced]:
        """The first identity that works for the node, and its result."""
        operands = [None if value is None else self.tensor(value) for value in node.inputs]
        definitions = identities_of(node)
        if _GELU_BY_ERF in definitions:
            fused = identity("the Erf pattern, which the toolchain fuses", self._fused_gelu)
            definitions.insert(0, fused)

        def attempt(definition: Definition) -> Traced:
            with self.build.attempt():
                return definition.formula(*operands)

        # A Max of three inputs may become Max of two.
        return self._expander.expand((node.op_type, len(operands)), definitions, attempt)

    def write(self, op_type: str, *operands: Any, **attributes: Any) -> Traced:
        """The op's result. Numbers and arrays become constants of the first tensor's type."""
        if op_type in ("Add", "Mul") and not isinstance(operands[0], Tensor):
            operands = operands[::-1]
        like = next(operand.value for operand in operands if isinstance(operand, Tensor))
        require(self._is_defined(op_type, like.dtype))
        if op_type == "Clip":
            result = self.build.clip(like, operands[1], operands[2], like.dtype.numpy())
        else:
            inputs = [self._value(operand, like.dtype) for operand in operands]
            result = self.build.op(op_type, *inputs, **attributes)
        node = self.nodes[-1]
        dtype = ir.DataType.BOOL if op_type in _BOOLEAN_OPS else attributes.get("to", like.dtype)
        result.dtype, result.shape = dtype, _result_shape(node)
        if self._is_fusing or judge_node(node, self._deployment).status == "npu":
            return self.tensor(result)
        try:
            return self.expand(self.nodes.pop())[1]
        finally:
            detach([node])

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
            self.write("Gelu", self.tensor(x))
            return "Erf pattern as Gelu"
        self._fused_gelu(self.tensor(x))
        return "Erf pattern in the form that the toolchain fuses"

    def _fused_gelu(self, x: Tensor) -> Traced:
        """The toolchain runs these nodes as a whole, though not each by itself."""
        require(fuses_gelu(self._deployment, x.dtype))
        self._is_fusing = True
        try:
            return _GELU_BY_ERF.formula(x)
        finally:
            self._is_fusing = False

    def tensor(self, value: ir.Value) -> Tensor:
        if value.dtype is None:
            raise NotApplicableError
        return Tensor(self, value, constant_value, value.dtype.numpy())

    def _value(self, operand: Any, dtype: ir.DataType) -> Any:
        if isinstance(operand, Tensor):
            return operand.value
        with np.errstate(over="ignore"):
            array = np.asarray(operand).astype(dtype.numpy())
        require(np.array_equal(np.isfinite(array), np.isfinite(operand)))  # float16 may overflow.
        return self.build.constant(array, array.dtype)

    def _is_defined(self, op_type: str, dtype: ir.DataType) -> bool:
        """Whether the model's opset has this op for this type."""
        opset = self.build.opset
        if not onnx.defs.has(op_type, opset) or (
            dtype.is_integer() and op_type not in _INTEGER_OPS
        ):
            return False
        types = onnx.defs.get_schema(op_type, opset).inputs[0].types
        return f"tensor({dtype.name.lower()})" in types


def fuses_gelu(deployment: Deployment, dtype: DTypeLike) -> bool:
    """Whether the toolchain runs the usual pattern around Erf as one op."""
    verdict = deployment.judge_pattern("Gelu", USUAL_GELU)
    avoided = any(map(deployment.avoids, ("Div", "Erf", "Add", "Mul")))
    # It does not know √2 once that is rounded to 16 bits.
    return dtype == np.float32 and verdict is not None and verdict.status == "npu" and not avoided


def _result_shape(node: ir.Node) -> ir.Shape | None:
    shapes: list[Any] = [value.shape for value in node.inputs if value is not None]
    with suppress(BadValueError):
        if all(shape is not None for shape in shapes):
            sizes = broadcast_shape([tuple(shape) for shape in shapes])
            return ir.Shape([None if size is UNKNOWN_SIZE else size for size in sizes])
    return None
