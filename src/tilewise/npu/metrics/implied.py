"""The metric that the graph implies for a part of an output, by the op that it comes from."""

import itertools
import math
from dataclasses import dataclass

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS, attributes_of
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.values import holds_floats, operands
from tilewise.npu.metrics.joins import Joins
from tilewise.npu.patterns.softmax import softmax_at
from tilewise.npu.simulation.shapes import Shapes

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# These keep the axes. A row stays a row if its own axis does not get shorter.
_IN_PLACE = (
    *("Identity", "Dropout", "Cast", "CastLike", "Log", "Concat", "Where", "Pad", "Slice"),
    *("Split", "Resize"),
)


@dataclass(frozen=True)
class Implied:
    """For top1, rows lie along `axis`. `ranked` is what an ArgMax or a TopK picks from."""

    kind: str = "snr"
    axis: int | None = None
    ranked: str | None = None
    sign: int = 1
    # Two softmaxes that are joined along their rows are still two answers.
    source: str | None = None


def implied_by(joins: Joins, route: list[ir.Value], shapes: Shapes) -> Implied:
    if any(map(joins.is_rescaled, route)):
        return Implied()
    route = joins.origin(route)
    while (node := route[-1].producer()) is not None and _passes_on(node, joins):
        route += joins.origin(operands(node)[:1])
    if node is None or not is_standard(node):
        return Implied()
    if node.op_type == "Sigmoid":
        return Implied("threshold")
    if node.op_type in ("ArgMax", "ArgMin", "TopK") and holds_floats(ranked := operands(node)[0]):
        settings = attributes_of(node)
        is_least = node.op_type == "ArgMin" or not settings.get("largest", 1)
        return Implied("top1", settings["axis"], ranked.name, -1 if is_least else 1)
    softmax = softmax_at(node)
    if softmax is None or route[-1].name not in shapes:
        return Implied()
    axes = [axis for axis in softmax.axes if shapes[route[-1].name][axis] > 1]
    axis = _follow(route, axes[0], shapes) if len(axes) == 1 else None
    return Implied() if axis is None else Implied("top1", axis, source=route[-1].name)


def _passes_on(node: ir.Node, joins: Joins) -> bool:
    """The logarithm of a softmax ranks as that does, and a QDQ model rounds after each node."""
    if node.op_type in QUANTIZATION_OPS:
        return True
    source = joins.origin(operands(node)[:1])[-1].producer() if is_standard(node, "Log") else None
    return source is not None and softmax_at(source) is not None


def _follow(route: list[ir.Value], axis: int, shapes: Shapes) -> int | None:
    """Where an axis of the route's source is in its first value, if it is still whole there."""
    for value, result in itertools.pairwise(reversed(route)):
        node = result.producer()
        if node is None or value.name not in shapes or result.name not in shapes:
            return None
        before, after = shapes[value.name], shapes[result.name]
        if node.op_type == "Transpose":
            axis = list(node.attributes.get_ints("perm") or range(len(before))[::-1]).index(axis)
        elif node.op_type in _RESHAPES:
            place = before[axis], math.prod(before[axis + 1 :])
            places = [(size, math.prod(after[at + 1 :])) for at, size in enumerate(after)]
            if place not in places:
                return None
            axis = places.index(place)
        elif node.op_type == "Gather":
            picked = attributes_of(node)["axis"] % len(before)
            if picked == axis:
                return None
            axis += (len(after) - len(before)) * (picked < axis)
        else:
            keeps_axes = node.op_type in (*_IN_PLACE, *QUANTIZATION_OPS) and len(after) == len(
                before
            )
            if not keeps_axes or after[axis] < before[axis]:
                return None
    return axis
