"""atan2, which exporters spell with Div, Atan, comparisons and Where.

The quotient has no range to speak of, so it is never formed. The angle's size is a gentle function
of x / (|x| + |y|), which is within -1 and 1, and its sign is y's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import is_standard, uniform_constant
from tilewise.npu.graph.reference import as_operation, has_reference
from tilewise.npu.graph.values import is_closed, operands, outside_values, sizes_of
from tilewise.npu.legalize.compound.draft import Draft, Recipe, Statistics
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.quantize.calibration import Range
from tilewise.npu.quantize.schemes import has_8_bits
from tilewise.npu.quantize.simulation import evaluate
from tilewise.ops.definitions import NotApplicableError

# The longest spelling, PyTorch's newer one, has ten nodes.
_MOST_NODES = 16
# Exporters write π in float32 at worst, and float16 holds it to this.
_SAME_ANGLE = 2e-3
# A rough reciprocal spans this ratio: at 8 bits it is then within 10%, and the next mends that.
_ROUGH, _ROUGH_AT_8_BITS = 128, 51
_LEAST_LENGTH = 0.25


@dataclass(frozen=True)
class Angle:
    """`on_the_cut` is the sign of the angle where y is zero and x is negative."""

    nodes: tuple[ir.Node, ...]
    y: ir.Value
    x: ir.Value
    on_the_cut: float

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return [self.y, self.x]

    def probes(self, build: NodeBuilder, *inputs: ir.Value) -> list[ir.Value]:
        return [build.op("Add", *(build.op("Abs", it) for it in inputs)), inputs[0]]

    def exact_recipes(self, job: Legalization) -> Iterator[Recipe]:
        return iter(())

    def fitted_recipes(self, job: Legalization, statistics: Statistics) -> Iterator[Recipe]:
        length, y = statistics()
        is_float16 = job.scheme(self.nodes[-1]).activations == "float16"
        top = length.high * (1 + job.options.margin * is_float16)
        yield partial(
            self._write, (length.low, top), (min(y.low, -top / 255), max(y.high, top / 255))
        )

    def _write(self, lengths: Range, heights: Range, draft: Draft) -> str:
        fit = partial(draft.fit, sizes=sizes_of(self.nodes[-1].outputs[0]), is_small=False)
        length = draft.math("Add", draft.math("Abs", self.x), draft.math("Abs", self.y))
        try:
            with draft.build.attempt():
                tiny = float(
                    np.finfo(np.float16).smallest_subnormal
                )  # The origin has an angle of 0.
                share = draft.math("Div", *(draft.math("Add", it, tiny) for it in (self.x, length)))
        except NotApplicableError:
            ratio = _ROUGH_AT_8_BITS if has_8_bits(draft.scheme) else _ROUGH
            least = max(lengths[0], lengths[1] / ratio)
            rough = fit(lambda n: 1 / np.maximum(n, least), length, lengths)
            x, y = (draft.math("Mul", it, rough) for it in (self.x, self.y))
            length = draft.math("Add", draft.math("Abs", x), draft.math("Abs", y))
            # At the longest, the rough fit's error is as large as this beside its value.
            limits = 0.9 * lengths[0] / least, 1.5
            share = draft.math("Mul", x, fit(lambda n: 1 / n.clip(_LEAST_LENGTH), length, limits))
        size = fit(lambda p: np.arctan2(1 - np.abs(p.clip(-1, 1)), p), share, (-1, 1))
        sign = draft.fit(self._sign, self.y, heights, sizes_of(self.y), is_small=False)
        draft.math("Mul", size, sign)
        return "atan2 as a fit of x / (|x| + |y|), with the sign of y"

    def _sign(self, y: Array) -> Array:
        return np.where(y == 0, self.on_the_cut, np.sign(y))


def find_angles(nodes: Sequence[ir.Node]) -> Iterator[Angle]:
    """Whatever follows an Atan of a quotient, and comes to atan2 of its two terms."""
    order = {node: index for index, node in enumerate(nodes)}
    for atan in (node for node in nodes if is_standard(node, "Atan")):
        quotient = operands(atan)[0].producer()
        if quotient is None or not is_standard(quotient, "Div") or not has_reference(quotient):
            continue
        y, x = operands(quotient)
        if x is y or x.shape is None or x.shape != y.shape:
            continue
        found, reached = None, [atan]
        for _ in range(_MOST_NODES):
            if not reached:
                break
            last = min(reached, key=order.__getitem__)
            reached = [it for it in reached if it is not last]
            if (members := _ancestors(last, (y, x))) is not None:
                reached += [it for it in last.outputs[0].consumers() if it.graph is atan.graph]
                found = _as_angle(sorted(members, key=order.__getitem__), y, x) or found
        if found is not None:
            yield found


def _ancestors(last: ir.Node, sources: Sequence[ir.Value]) -> set[ir.Node] | None:
    """The nodes from the sources to this one, if they are element-wise and read nothing else."""
    members, waiting = set[ir.Node](), [last]
    while waiting:
        node = waiting.pop()
        if not has_reference(node) or len(members) > _MOST_NODES or node.graph is not last.graph:
            return None
        members.add(node)
        for value in operands(node):
            if value not in sources and uniform_constant(value) is None:
                if (producer := value.producer()) is None:
                    return None
                waiting += [] if producer in members else [producer]
    return members


def _as_angle(nodes: list[ir.Node], y: ir.Value, x: ir.Value) -> Angle | None:
    output = nodes[-1].outputs[0]
    if output.dtype != x.dtype or output.shape is None or not is_closed(nodes):
        return None
    turns = np.linspace(-3.1, 3.1, 24) + np.zeros((3, 1))
    radii = np.array([[1e-3], [1.0], [1e3]])
    ys, xs = np.append(radii * np.sin(turns), 0.0), np.append(radii * np.cos(turns), -1.0)
    read = {value: uniform_constant(value) for value in outside_values(nodes)}
    numbers = {value: number for value, number in read.items() if number is not None}
    angles = evaluate(map(as_operation, nodes), {**numbers, y: ys, x: xs})[output]
    is_angle = np.allclose(np.abs(angles[-1]), np.pi, atol=_SAME_ANGLE)
    is_angle &= np.allclose(angles[:-1], turns.ravel(), atol=_SAME_ANGLE)
    return Angle(tuple(nodes), y, x, float(np.sign(angles[-1]))) if is_angle else None
