"""What the structural rewrites share.

A recipe writes new nodes that do what one node does, and returns their results in the order of
that node's own. It knows nothing of the target, and raises `NotApplicableError` where it can't.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value, is_standard
from tilewise.npu.graph.values import sizes_of
from tilewise.ops.definitions import NotApplicableError

Results: TypeAlias = Sequence[ir.Value | None]
_Known = TypeVar("_Known")

# Every target takes tensors of this many axes.
RANK = 4
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def require(condition: object) -> None:
    if not condition:
        raise NotApplicableError


def known(thing: _Known | None) -> _Known:
    if thing is None:
        raise NotApplicableError
    return thing


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def setting(node: ir.Node, index: int, attribute: str = "") -> Array | None:
    """An input that must be constant, or the attribute that it was in older opsets, if given."""
    if (value := operand(node, index)) is not None:
        return known(constant_value(value))
    return np.asarray(node.attributes[attribute].value) if attribute in node.attributes else None


def ranked_sizes(value: ir.Value | None) -> list[int | None]:
    known(known(value).shape)
    return sizes_of(value)


def fixed_sizes(value: ir.Value | None) -> list[int]:
    sizes = list(map(known, ranked_sizes(value)))
    require(all(sizes))
    return sizes


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def before_views(x: ir.Value) -> ir.Value:
    while (view := x.producer()) is not None and is_standard(view, *VIEWS):
        x = known(view.inputs[0])
    return x


def reshaped(build: NodeBuilder, x: ir.Value, sizes: Sequence[int | None]) -> ir.Value:
    """With one dynamic size at most. It starts from before any reshapes that gave `x`."""
    require(list(sizes).count(None) <= 1 and 0 not in sizes)
    x = before_views(x)
    if x.shape is not None and sizes_of(x) == list(sizes):
        return x
    return build.reshape(x, [size or -1 for size in sizes])


def transposed(build: NodeBuilder, x: ir.Value, order: Sequence[int]) -> ir.Value:
    return x if list(order) == sorted(order) else build.op("Transpose", x, perm=list(order))


def joined(build: NodeBuilder, pieces: Sequence[ir.Value], axis: int) -> ir.Value:
    return build.op("Concat", *pieces, axis=axis) if pieces[1:] else pieces[0]


def again(
    node: ir.Node, build: NodeBuilder, *operands: ir.Value | Array | None, **changes: Any
) -> list[ir.Value]:
    """The same op on other operands, with some attributes changed, or dropped if given as None."""
    build.like(node, *operands)
    copy = build.nodes[-1]
    for name, value in changes.items():
        copy.attributes.pop(name, None)
        if value is not None:
            copy.attributes.add(ir.convenience.convert_attribute(name, value))
    copy.resize_outputs(len(node.outputs))
    for result in copy.outputs[1:]:
        result.name = build.name_result(str(copy.name))
    return list(copy.outputs)
