"""Adding nodes to a graph, under names that the model does not use yet."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

# The opsets from which these settings are inputs, where they were attributes before.
_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceMin": 18}
_CLIP_BOUNDS_AS_INPUTS = 11
# Before this version of the format, every initializer had to be a graph input too.
_FREE_INITIALIZERS = 4


class Names:
    """Hands out names for the nodes and values of one model."""

    def __init__(self, model: ir.Model) -> None:
        self._counts: dict[str, int] = {}
        self._taken: set[str | None] = set()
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
        return name


class Builder:
    """Collects new nodes for `graph`, named after `prefix`. The caller inserts `nodes`."""

    def __init__(self, model: ir.Model, graph: ir.Graph, names: Names, prefix: str) -> None:
        model.ir_version = max(model.ir_version, _FREE_INITIALIZERS)
        self.opset = model.opset_imports[""]
        self.nodes: list[ir.Node] = []
        self._graph, self._names, self._prefix = graph, names, prefix

    def constant(self, array: ArrayLike, dtype: DTypeLike) -> ir.Value:
        name = self._names.fresh(f"{self._prefix}/constant")
        tensor = ir.tensor(np.asarray(array, dtype), name=name)
        value = ir.val(name, tensor.dtype, np.shape(array), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = self._names.fresh(f"{self._prefix}/{op_type}")
        node = ir.node(op_type, inputs, attributes, name=name, version=self.opset)
        node.outputs[0].name = self._names.fresh(f"{name}_output")
        self.nodes.append(node)
        return node.outputs[0]

    def along(self, op_type: str, x: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """An op that takes axes, in the form that the model's opset wants."""
        if self.opset < _AXES_AS_INPUT[op_type]:
            return self.op(op_type, x, axes=list(axes), **attributes)
        return self.op(op_type, x, self.constant(axes, np.int64), **attributes)

    def clip(self, x: ir.Value, low: float, high: float, dtype: DTypeLike) -> ir.Value:
        if self.opset < _CLIP_BOUNDS_AS_INPUTS:
            return self.op("Clip", x, min=low, max=high)
        return self.op("Clip", x, self.constant(low, dtype), self.constant(high, dtype))

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Reshape", x, self.constant(shape, np.int64))
