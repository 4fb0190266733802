"""Which of a graph's tensors share memory, and how each lies in it."""

import math
import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from tilewise.frontends.torch.program import as_tuple, value_of
from tilewise.frontends.torch.running import hints_of
from tilewise.interop.torch import compat
from tilewise.ir.layout import dense_layout

aten = torch.ops.aten

# Their results have the very strides that tracing says. Not every op's have.
PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
# They give a tensor with new values in one view of it. Here is each one's view.
SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        node = node.args[0]
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def base_of(node: Any) -> Any:
    """The node that made the memory of which this one may be a view."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def is_dense(tensor: Any) -> bool:
    """Whether it fills its memory from the start, with its axes in any order."""
    shape, strides = hints_of(tensor.shape), hints_of(tensor.stride())
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    dense = dense_layout(np.dtype(np.uint8), shape, tuple(order)).strides
    has_gaps = any(size > 1 and a != b for size, a, b in zip(shape, strides, dense, strict=True))
    return not has_gaps and hints_of([tensor.storage_offset()]) == (0,)


def is_contiguous(tensor: Any) -> bool:
    """Unlike the tensor's own method, this does not tie the graph to its sizes."""
    shape, strides = hints_of(tensor.shape), hints_of(tensor.stride())
    return all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, stride in enumerate(strides)
    )


def element_count(node: Any) -> int:
    """At the sizes for which the graph is traced. It is 0 for what is no tensor."""
    value = value_of(node)
    return (hints_of([value.numel()])[0] or 0) if torch.is_tensor(value) else 0


def lie_alike(first: Any, second: Any) -> bool:
    """Whether two nodes' tensors have one dtype, shape and strides, whatever the symbols are."""
    layouts = (
        (tensor.dtype, str(tensor.shape), str(tensor.stride()), str(tensor.storage_offset()))
        for tensor in map(value_of, (first, second))
    )
    return bool(operator.eq(*layouts))


def storages_of(node: Any) -> set[Hashable]:
    values = (*as_tuple(value_of(node)), *as_tuple(value_of(base_of(node))))
    return {
        compat.storage_key(value)
        for value in values
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    }


class Aliases:
    """The nodes that share memory, by the storages of the tensors that the graph was traced on."""

    def __init__(self, graph: Any) -> None:
        self._holders: dict[Hashable, list[Any]] = defaultdict(list)
        for node in graph.nodes:
            for storage in storages_of(node):
                self._holders[storage].append(node)

    def of(self, node: Any) -> list[Any]:
        """The node itself is among them."""
        others = (other for storage in storages_of(node) for other in self._holders[storage])
        return list(dict.fromkeys((node, *others)))

    def readers(self, node: Any) -> list[Any]:
        return list(dict.fromkeys(user for alias in self.of(node) for user in alias.users))
