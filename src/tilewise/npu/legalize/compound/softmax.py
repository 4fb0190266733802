"""Softmax and LogSoftmax, as ops or written out, and the ways to compute them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of, opset_of
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_scalar, is_standard
from tilewise.npu.graph.reductions import reduced_axes
from tilewise.npu.graph.values import holds_floats, is_closed, operands, sizes_of
from tilewise.npu.legalize.compound.draft import Composer, Recipe, Statistics
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.quantize.schemes import has_8_bits
from tilewise.ops.definitions import require

# Before this, Softmax took in every axis from the given one on.
_FIRST_OPSET_WITH_ONE_AXIS = 13
# An 8-bit sum that reaches this has 32 codes for a sum of 1. Larger ones are first scaled to half.
_LARGEST_8_BIT_SUM = 8
# Exp is under a 16-bit step from here down.
_VANISHED = -12.0


@dataclass(frozen=True)
class Softmax:
    nodes: tuple[ir.Node, ...]
    x: ir.Value
    axes: tuple[int, ...]
    is_log: bool = False

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return [self.x]

    def probes(self, build: NodeBuilder, *inputs: ir.Value) -> list[ir.Value]:
        x = build.op("Cast", inputs[0], to=ir.DataType.FLOAT)
        shifted = build.op("Sub", x, build.along("ReduceMax", x, self.axes))
        return [build.along("ReduceSum", build.op("Exp", shifted), self.axes), shifted]

    def exact_recipes(self, job: Legalization) -> Iterator[Recipe]:
        if len(self.nodes) > 1:
            yield self._as_op
        yield partial(self._written_out, None)

    def fitted_recipes(self, job: Legalization, statistics: Statistics) -> Iterator[Recipe]:
        total, shifted = statistics()
        # Nothing rounds to the calibrated range in float16, and a sum of n ones can always come.
        size = math.prod(job.calibration[self.x].shape[axis] for axis in self.axes)
        is_float16 = job.scheme(self.nodes[-1]).activations == "float16"
        limits = (
            max(size if is_float16 else total.high, 1.01),
            _VANISHED if is_float16 else shifted.low,
        )
        yield partial(self._written_out, limits)

    def _as_op(self, write: Composer) -> str:
        is_last = self.axes == (len(sizes_of(self.x)) - 1,)
        require(
            is_last or (len(self.axes) == 1 and write.build.opset >= _FIRST_OPSET_WITH_ONE_AXIS)
        )
        write.op("Softmax", self.x, axis=-1 if is_last else self.axes[0])
        return "softmax as the op Softmax"

    def _written_out(self, limits: tuple[float, float] | None, write: Composer) -> str:
        """With the largest sum and the lowest exponent, fits stand in for what the target lacks."""
        sizes = sizes_of(self.x)
        per_row = [1 if axis in self.axes else size for axis, size in enumerate(sizes)]
        shifted = write.math("Sub", self.x, self._largest(write, per_row))
        if write.has("Exp") or (limits is None and not write.has("Elu")):
            powers = write.math("Exp", shifted)
        elif limits is None or write.has("Elu"):
            powers = write.math("Add", write.op("Elu", shifted), 1.0)  # Nothing is above zero.
        else:
            powers = write.fit(np.exp, shifted, (min(limits[1], -1e-3), 0), sizes, is_small=False)
        total = write.reduce("ReduceSum", powers, self.axes)
        name = "log-softmax" if self.is_log else "softmax"
        if limits is None:
            if self.is_log:
                write.math("Sub", shifted, write.math("Log", total))
            else:
                write.math("Div", powers, total)
            return f"{name} written out"

        largest = limits[0]
        if self.is_log:
            write.math("Sub", shifted, write.fit(np.log, total, (1, largest), per_row))
            return f"{name} written out, with a fitted Log"
        if has_8_bits(write.scheme) and largest > _LARGEST_8_BIT_SUM:
            half = _LARGEST_8_BIT_SUM / 2
            rough = write.fit(lambda s: half / np.maximum(s, half), total, (1, largest), per_row)
            powers, largest = write.math("Mul", powers, rough), 1.5 * half
            total = write.reduce("ReduceSum", powers, self.axes)
        write.math("Mul", powers, write.fit(_reciprocal, total, (1, largest), per_row))
        return f"{name} written out, with a fitted reciprocal"

    def _largest(self, write: Composer, per_row: list[int | None]) -> ir.Value:
        """By pooling, where the target has no ReduceMax."""
        if write.has("ReduceMax"):
            return write.reduce("ReduceMax", self.x, self.axes)
        sizes, x = sizes_of(self.x), self.x
        order = sorted(range(len(sizes)), key=self.axes.__contains__)
        if order != sorted(order):
            x = write.op("Transpose", x, perm=order)
        reduced, kept = (
            [sizes[it] for it in self.axes],
            [sizes[it] for it in order[: -len(self.axes)]],
        )
        require(per_row.count(None) <= 1 and (None not in reduced or None not in kept))
        width, count = (
            -1 if None in it else math.prod(n or 1 for n in it) for it in (reduced, kept)
        )
        pooled = write.op("GlobalMaxPool", write.reshape(x, [1, count, 1, width]))
        return write.reshape(pooled, [size or -1 for size in per_row])


def _reciprocal(total: np.ndarray) -> np.ndarray:
    return np.asarray(1 / np.maximum(total, 1))


def find_softmaxes(nodes: Sequence[ir.Node]) -> Iterator[Softmax]:
    for node in nodes:
        if is_standard(node, "Div", "Mul"):
            yield from _written_out(node)
        elif is_standard(node, "Softmax", "LogSoftmax") and (x := operands(node)[0]).shape:
            rank = len(x.shape)
            axis = attributes_of(node)["axis"] % rank
            stop = axis + 1 if opset_of(node) >= _FIRST_OPSET_WITH_ONE_AXIS else rank
            yield Softmax((node,), x, tuple(range(axis, stop)), node.op_type == "LogSoftmax")


def _written_out(last: ir.Node) -> Iterator[Softmax]:
    pair = operands(last)
    for powers, factor in (pair, pair[::-1]) if last.op_type == "Mul" else (pair,):
        exp, nodes = powers.producer(), [last]
        if last.op_type == "Mul":
            if (inverse := factor.producer()) is None or not _is_reciprocal(inverse):
                continue
            factor, nodes = operands(inverse)[-1], [inverse, last]
        total = factor.producer()
        if not (exp and is_standard(exp, "Exp") and total and is_standard(total, "ReduceSum")):
            continue
        axes, x, nodes = reduced_axes(total), operands(exp)[0], [exp, total, *nodes]
        if axes is None or total.inputs[0] is not powers or not is_closed(nodes):
            continue
        if (sub := x.producer()) is not None and is_standard(sub, "Sub"):
            data, top = operands(sub)[0], operands(sub)[1].producer()
            is_top = top and is_standard(top, "ReduceMax") and top.inputs[0] is data
            if top and is_top and reduced_axes(top) == axes and is_closed([top, sub, *nodes]):
                x, nodes = data, [top, sub, *nodes]
        if x.shape and holds_floats(x):
            yield Softmax(tuple(nodes), x, axes)


def _is_reciprocal(node: ir.Node) -> bool:
    divides_one = is_standard(node, "Div") and constant_scalar(node.inputs[0]) == 1
    return divides_one or is_standard(node, "Reciprocal")
