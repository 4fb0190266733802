"""Adding nodes to a graph, under names that the model does not use yet."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from tilewise.npu.graph.editing import detach
from tilewise.npu.graph.values import sizes_of
from tilewise.ops.definitions import NotApplicableError

# The opsets from which these settings are inputs, where they were attributes before.
_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13} | dict.fromkeys(
    ("ReduceMin", "ReduceMax", "ReduceMean"), 18
)
_SLICE_BOUNDS_AS_INPUTS, _CLIP_BOUNDS_AS_INPUTS = 10, 11
_TO_THE_END = 2**31 - 1
# Before this version of the format, every initializer had to be a graph input too.
FREE_INITIALIZERS = 4


class Names:
    """Hands out names for the nodes and values of one model."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._counts: dict[str, int] = {}
        self._taken: set[str | None] = set()
        self._new: set[str] = set()
        # How many nodes its builders have named.
        self.node_count = 0
        for graph in model.graphs():
            self._taken.update(value.name for value in graph.inputs)
            self._taken.update(graph.initializers)
            for node in graph:
                self._taken.update([node.name, *(value.name for value in node.outputs)])

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        self._new.add(name)
        return name

    def is_new(self, name: str | None) -> bool:
        return name in self._new

    def _name_result(self, node: str) -> str:
        self.node_count += 1
        return self.fresh(f"{node}_output")

    def builder(
        self, graph: ir.Graph | None, prefix: str, dtype: ir.DataType | None = None
    ) -> "NodeBuilder":
        """For nodes named after `prefix`, whose constants go into `graph`, if given, at once."""
        self._model.ir_version = max(self._model.ir_version, FREE_INITIALIZERS)
        return NodeBuilder(
            self._model.opset_imports[""],
            lambda kind: self.fresh(f"{prefix}/{kind}"),
            self._name_result,
            graph,
            dtype,
        )


@dataclass
class NodeBuilder:
    """Collects new nodes, in the form that the opset wants. The caller inserts `nodes`."""

    opset: int
    # From an op type or "constant" to a name, and from a node's name to its result's.
    name: Callable[[str], str]
    name_result: Callable[[str], str]
    # With no graph, nothing changes until `replace_nodes`.
    graph: ir.Graph | None = None
    # If given, numbers and arrays among the operands have this type, and so do the results.
    dtype: ir.DataType | None = None
    nodes: list[ir.Node] = field(default_factory=list)

    def constant(self, array: ArrayLike, dtype: DTypeLike) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, dtype), name=self.name("constant"))
        value = ir.val(tensor.name, tensor.dtype, np.shape(array), const_value=tensor)
        if self.graph is not None:
            self.graph.register_initializer(value)
        return value

    def op(
        self, op_type: str, *operands: ir.Value | ArrayLike | None, **attributes: Any
    ) -> ir.Value:
        inputs = list(map(self._value, operands))
        node = ir.node(op_type, inputs, attributes, name=self.name(op_type), version=self.opset)
        result = node.outputs[0]
        result.name = self.name_result(str(node.name))
        if self.dtype is not None and op_type != "Shape":
            result.dtype = attributes.get("to", self.dtype)
        self.nodes.append(node)
        return result

    def _value(self, operand: ir.Value | ArrayLike | None) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        assert self.dtype is not None
        return self.constant(operand, self.dtype.numpy())

    def like(self, node: ir.Node, *operands: ir.Value | ArrayLike | None) -> ir.Value:
        """A node with the same op and attributes, on other operands."""
        result = self.op(node.op_type, *operands)
        self.nodes[-1].attributes.update(node.attributes)
        return result

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back the nodes of a formula that turns out not to apply."""
        kept = len(self.nodes)
        try:
            yield
        except NotApplicableError:
            detach(self.nodes[kept:])
            del self.nodes[kept:]
            raise

    def along(self, op_type: str, x: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """An op that takes axes, in the form that the model's opset wants."""
        if self.opset < _AXES_AS_INPUT[op_type]:
            return self.op(op_type, x, axes=list(axes), **attributes)
        return self.op(op_type, x, self.constant(axes, np.int64), **attributes)

    def clip(
        self, x: ir.Value, low: float | None, high: float | None, dtype: DTypeLike
    ) -> ir.Value:
        if self.opset < _CLIP_BOUNDS_AS_INPUTS:
            given = {"min": low, "max": high}.items()
            return self.op("Clip", x, **{name: float(it) for name, it in given if it is not None})
        bounds = [low] if high is None else [low, high]
        inputs = [None if it is None else self.constant(it, dtype) for it in bounds]
        return self.op("Clip", x, *inputs)

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def reshape_like(self, x: ir.Value, like: ir.Value) -> ir.Value:
        sizes = sizes_of(like)
        if sizes.count(None) > 1:
            return self.op("Reshape", x, self.op("Shape", like))
        return self.reshape(x, [size or -1 for size in sizes])

    def slice(self, x: ir.Value, axis: int, start: int = 0, stop: int = _TO_THE_END) -> ir.Value:
        if self.opset < _SLICE_BOUNDS_AS_INPUTS:
            return self.op("Slice", x, starts=[start], ends=[stop], axes=[axis])
        bounds = (self.constant([bound], np.int64) for bound in (start, stop, axis))
        return self.op("Slice", x, *bounds)
