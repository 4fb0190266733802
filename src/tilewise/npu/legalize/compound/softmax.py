"""The ways to compute a softmax, or its logarithm."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.values import sizes_of
from tilewise.npu.legalize.compound.draft import Draft, Recipe, Statistics
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.patterns.softmax import FIRST_OPSET_WITH_ONE_AXIS, Softmax
from tilewise.npu.quantize.schemes import has_8_bits
from tilewise.ops.definitions import require

# An 8-bit sum that reaches this has 32 codes for a sum of 1. Larger ones are first scaled to half.
_LARGEST_8_BIT_SUM = 8
# Exp is under a 16-bit step from here down.
_VANISHED = -12.0


@dataclass(frozen=True)
class SoftmaxRecipes(Softmax):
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

    def _as_op(self, draft: Draft) -> str:
        is_last = self.axes == (len(sizes_of(self.x)) - 1,)
        require(is_last or (len(self.axes) == 1 and draft.build.opset >= FIRST_OPSET_WITH_ONE_AXIS))
        draft.build.op("Softmax", self.x, axis=-1 if is_last else self.axes[0])
        return "softmax as the op Softmax"

    def _written_out(self, limits: tuple[float, float] | None, draft: Draft) -> str:
        """With the largest sum and the lowest exponent, fits stand in for what the target lacks."""
        sizes = sizes_of(self.x)
        per_row = [1 if axis in self.axes else size for axis, size in enumerate(sizes)]
        shifted = draft.math("Sub", self.x, self._largest(draft, per_row))
        if draft.has("Exp") or (limits is None and not draft.has("Elu")):
            powers = draft.math("Exp", shifted)
        elif limits is None or draft.has("Elu"):
            powers = draft.math(
                "Add", draft.build.op("Elu", shifted), 1.0
            )  # Nothing is above zero.
        else:
            powers = draft.fit(np.exp, shifted, (min(limits[1], -1e-3), 0), sizes, is_small=False)
        total = draft.build.along("ReduceSum", powers, self.axes)
        name = "log-softmax" if self.is_log else "softmax"
        if limits is None:
            if self.is_log:
                draft.math("Sub", shifted, draft.math("Log", total))
            else:
                draft.math("Div", powers, total)
            return f"{name} written out"

        largest = limits[0]
        if self.is_log:
            draft.math("Sub", shifted, draft.fit(np.log, total, (1, largest), per_row))
            return f"{name} written out, with a fitted Log"
        if has_8_bits(draft.scheme) and largest > _LARGEST_8_BIT_SUM:
            half = _LARGEST_8_BIT_SUM / 2
            rough = draft.fit(lambda s: half / np.maximum(s, half), total, (1, largest), per_row)
            powers, largest = draft.math("Mul", powers, rough), 1.5 * half
            total = draft.build.along("ReduceSum", powers, self.axes)
        draft.math("Mul", powers, draft.fit(_reciprocal, total, (1, largest), per_row))
        return f"{name} written out, with a fitted reciprocal"

    def _largest(self, draft: Draft, per_row: list[int | None]) -> ir.Value:
        """By pooling, where the target has no ReduceMax."""
        if draft.has("ReduceMax"):
            return draft.build.along("ReduceMax", self.x, self.axes)
        sizes, x = sizes_of(self.x), self.x
        order = sorted(range(len(sizes)), key=self.axes.__contains__)
        if order != sorted(order):
            x = draft.build.op("Transpose", x, perm=order)
        reduced, kept = (
            [sizes[it] for it in self.axes],
            [sizes[it] for it in order[: -len(self.axes)]],
        )
        require(per_row.count(None) <= 1 and (None not in reduced or None not in kept))
        width, count = (
            -1 if None in it else math.prod(n or 1 for n in it) for it in (reduced, kept)
        )
        pooled = draft.build.op("GlobalMaxPool", draft.build.reshape(x, [1, count, 1, width]))
        return draft.build.reshape(pooled, [size or -1 for size in per_row])


def _reciprocal(total: np.ndarray) -> np.ndarray:
    return np.asarray(1 / np.maximum(total, 1))
