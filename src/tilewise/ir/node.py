"""The one node class. Nodes are immutable and interned, so equal work is the same object."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from tilewise.ir.dtypes import DType, unsigned_like

INPUT = "input"
CONSTANT = "constant"

_interned: "weakref.WeakValueDictionary[Hashable, Node]" = weakref.WeakValueDictionary()


class Node:
    """One value per element: an input, a constant, an op of the catalog, or a primitive."""

    __slots__ = ("__weakref__", "args", "attribute", "dtype", "op")

    op: str
    dtype: DType
    args: tuple["Node", ...]
    attribute: Any

    def __new__(
        cls, op: str, dtype: DType, args: tuple["Node", ...] = (), attribute: Hashable = None
    ) -> "Node":
        # Keyed by id, so that the table keeps no argument alive.
        key = (op, dtype, attribute, *map(id, args))
        node = _interned.get(key)
        if node is None:
            node = super().__new__(cls)
            fill = object.__setattr__
            fill(node, "op", op)
            fill(node, "dtype", dtype)
            fill(node, "args", args)
            fill(node, "attribute", attribute)
            # Racing threads may each make the node. That costs sharing, never correctness.
            _interned[key] = node
        return node

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("Nodes are immutable.")

    def __repr__(self) -> str:
        return f"<{self.op}: {self.dtype}>"

    def with_args(self, args: tuple["Node", ...]) -> "Node":
        return Node(self.op, self.dtype, args, self.attribute)


def input_node(position: int, dtype: DType) -> Node:
    return Node(INPUT, dtype, attribute=position)


def constant(value: Any, dtype: DType) -> Node:
    """A constant, kept as its bits so that -0.0 and NaN intern properly."""
    with np.errstate(over="ignore"):
        bits = np.array(value, dtype).view(unsigned_like(dtype)).item()
    return Node(CONSTANT, dtype, attribute=bits)


def constant_value(node: Node) -> Any:
    """The NumPy scalar that a constant node holds."""
    return np.array(node.attribute, unsigned_like(node.dtype)).view(node.dtype)[()]
