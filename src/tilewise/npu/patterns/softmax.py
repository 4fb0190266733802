"""Find Softmax and LogSoftmax, as ops or written out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of, opset_of
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.values import holds_floats, is_closed, operands
from tilewise.npu.patterns.matcher import Pattern, match
from tilewise.npu.patterns.spellings import reciprocals, softmax_of

# Before this, Softmax took in every axis from the given one on.
FIRST_OPSET_WITH_ONE_AXIS = 13
_SPELLINGS: list[Pattern] = [
    tree
    for value in (("Sub", "x", ("ReduceMax", "x")), "x")
    for inverse in reciprocals(("ReduceSum", ("Exp", value)))
    for tree in (softmax_of(value), ("Mul", ("Exp", value), inverse))
]


@dataclass(frozen=True)
class Softmax:
    nodes: tuple[ir.Node, ...]
    x: ir.Value
    axes: tuple[int, ...]
    is_log: bool = False

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]


def find_softmaxes(nodes: Iterable[ir.Node]) -> Iterator[Softmax]:
    return filter(None, map(softmax_at, nodes))


def softmax_at(last: ir.Node) -> Softmax | None:
    """The softmax whose result this node gives."""
    if is_standard(last, "Softmax", "LogSoftmax") and (x := operands(last)[0]).shape:
        rank = len(x.shape)
        axis = attributes_of(last)["axis"] % rank
        stop = axis + 1 if opset_of(last) >= FIRST_OPSET_WITH_ONE_AXIS else rank
        return Softmax((last,), x, tuple(range(axis, stop)), last.op_type == "LogSoftmax")
    for found in match(_SPELLINGS, last.outputs[0]) if is_standard(last, "Div", "Mul") else ():
        x = found.values["x"]
        if found.axes is not None and is_closed(found.nodes) and x.shape and holds_floats(x):
            return Softmax(found.nodes, x, found.axes)
    return None
