"""The ways to compute a norm: as the target's own op, in its usual spelling, or with fits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.values import sizes_of
from tilewise.npu.legalize.compound.draft import Draft, Recipe, Statistics
from tilewise.npu.legalize.compound.row_scaling import RowStatistics, probe_rows, scale_rows
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.patterns.norms import LEAST_EPSILON, Norm
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.ops.definitions import require

_FLOAT16 = np.finfo(np.float16)
# BERT's. It changes no float32 result unless a row's deviation is under 0.004.
_NEGLIGIBLE_EPSILON = 1e-12
_PADS_AS_INPUTS = 11

# Writes the norm itself, of a tensor, without its gain, scale and bias.
_Core = Callable[[Draft, Norm, ir.Value], ir.Value]


@dataclass(frozen=True)
class NormRecipes:
    norm: Norm

    @property
    def nodes(self) -> Sequence[ir.Node]:
        return self.norm.nodes

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return [self.norm.x]

    def probes(self, build: NodeBuilder, *inputs: ir.Value) -> list[ir.Value]:
        x = build.op("Cast", inputs[0], to=ir.DataType.FLOAT)
        x = build.reshape(x, [0, self.norm.groups, -1]) if self.norm.groups else x
        if self.norm.centred:
            x = build.op("Sub", x, build.along("ReduceMean", x, self.norm.axes))
        return probe_rows(build, x, self.norm.axes)

    def shrinking(self, job: Legalization) -> float:
        """The power of two that keeps the squares within float16, over the margin too."""
        seen = job.calibration.get(self.norm.x)
        types = job.scheme(self.nodes[-1]).activations, self.norm.x.dtype
        if seen is None or (types[0] != "float16" and types[1] != ir.DataType.FLOAT16):
            return 1.0
        # Taking the mean off can't make a value larger than the range is wide.
        peak = seen.high - seen.low if self.norm.centred else max(seen.high, -seen.low)
        excess = peak * (1 + job.options.margin) / math.sqrt(_FLOAT16.max)
        return 2.0 ** -math.ceil(math.log2(excess)) if excess > 1 else 1.0

    def exact_recipes(self, job: Legalization) -> Iterator[Recipe]:
        if job.options.exact_only and not self.norm.is_exact:
            return
        shrinking = self.shrinking(job)
        for op in _ops_for(self.norm):
            if op != self.nodes[0].op_type or shrinking != 1:
                yield partial(self._write, f"as the op {op}", partial(_as_op, op), shrinking)
        # Where the quantizer's own norms are refused, this is the one op that hides the squares.
        if "LayerNormalization" in op_rules(job.scheme(self.nodes[-1])).weighted_norms:
            yield partial(self._write, "by the op LpNormalization", _by_unit_length, shrinking)
        yield partial(self._write, "written out as toolchains fuse it", _spelled, shrinking)
        yield partial(self._write, "written out", partial(_spelled, expands=True), shrinking)

    def fitted_recipes(self, job: Legalization, statistics: Statistics) -> Iterator[Recipe]:
        shrinking = self.shrinking(job)
        core = partial(_fitted, RowStatistics.of(statistics(), shrinking))
        yield partial(self._write, "written out, with a fitted 1 / sqrt", core, shrinking)

    def _write(self, how: str, core: _Core, shrinking: float, draft: Draft) -> str:
        norm, x = self.norm, self.norm.x
        is_float16 = "float16" in (draft.scheme.activations, draft.dtype.name)
        least = float(_FLOAT16.smallest_subnormal) if is_float16 else LEAST_EPSILON
        if not norm.is_exact:
            draft.is_exact = False
            how += ", with its guard against zero moved under the root"
        if shrinking != 1:
            x = draft.build.op("Mul", x, shrinking)
            how += f", on its input over {1 / shrinking:g}, which keeps the squares within float16"
        x.shape = norm.x.shape
        if norm.groups:
            batch, *rest = sizes_of(x)
            size = None if None in rest else math.prod(it or 1 for it in rest) // norm.groups
            x = draft.build.reshape(x, [0, norm.groups, -1])
            x.shape = ir.Shape([batch, norm.groups, size])
        y = core(draft, replace(norm, epsilon=max(norm.epsilon * shrinking**2, least)), x)
        if norm.groups:
            y = draft.build.reshape_like(y, norm.x)
        if norm.gain != 1:
            y = draft.build.op("Mul", y, norm.gain)
        for op, operand, neutral in (("Mul", norm.scale, 1), ("Add", norm.bias, 0)):
            array = constant_value(operand)
            if operand is not None and (array is None or (array != neutral).any()):
                y = draft.build.op(op, y, _lined_up(draft, norm, operand))
        return f"{'layer' if norm.centred else 'RMS'} norm {how}"


def _lined_up(draft: Draft, norm: Norm, operand: ir.Value) -> ir.Value:
    if not norm.by_channel:
        return operand
    _, channels, *rest = sizes_of(norm.x)
    shape, array = [-1] + [1] * len(rest), constant_value(operand)
    if array is None:
        require(not norm.groups or sizes_of(operand) == [channels])
        return draft.build.reshape(operand, shape)
    require(channels or not norm.groups)
    # Before opset 21, a group norm has one number for each group.
    return draft.build.constant(
        np.repeat(array, (channels or array.size) // array.size).reshape(shape), draft.dtype
    )


def _ops_for(norm: Norm) -> Iterator[str]:
    rank = 3 if norm.groups else len(sizes_of(norm.x))
    if norm.centred and norm.axes == tuple(range(2, rank)) and (norm.by_channel or rank > 3):
        yield "InstanceNormalization"
    if norm.axes == tuple(range(norm.axes[0], rank)):
        yield "LayerNormalization" if norm.centred else "RMSNormalization"


def _as_op(op: str, draft: Draft, norm: Norm, x: ir.Value) -> ir.Value:
    sizes = sizes_of(x)
    is_instance = op == "InstanceNormalization"
    shape = sizes[1:2] if is_instance else sizes[norm.axes[0] :]
    require(None not in shape and draft.has(op))
    ones = np.ones([size or 1 for size in shape])
    terms = [ones, 0 * ones] if norm.centred else [ones]
    axis = {} if is_instance else {"axis": norm.axes[0] - len(sizes)}
    return draft.build.op(op, x, *terms, epsilon=norm.epsilon, **axis)


def _by_unit_length(draft: Draft, norm: Norm, x: ir.Value) -> ir.Value:
    """A row is made one entry longer, whose square adds epsilon to the mean of the others'."""
    sizes, build = sizes_of(x), draft.build
    size, axis = sizes[-1] or 0, len(sizes) - 1
    require(size and norm.axes == (axis,) and draft.has("LpNormalization"))
    # Qualcomm's compiler may move a Pad before the Sub of a mean, which spoils the new entry.
    require(not norm.centred)
    is_padded = norm.epsilon > _NEGLIGIBLE_EPSILON
    if is_padded:
        require(build.opset >= _PADS_AS_INPUTS)
        pads = build.constant([0] * (2 * axis + 1) + [1], np.int64)
        x = build.op("Pad", x, pads, math.sqrt(size * norm.epsilon))
    unit = build.op("LpNormalization", x, axis=-1, p=2)
    return build.op(
        "Mul", build.slice(unit, axis, stop=size) if is_padded else unit, math.sqrt(size)
    )


def _spelled(draft: Draft, norm: Norm, x: ir.Value, *, expands: bool = False) -> ir.Value:
    op = draft.math if expands else draft.build.op
    d = op("Sub", x, draft.build.along("ReduceMean", x, norm.axes)) if norm.centred else x
    mean_square = draft.build.along("ReduceMean", op("Mul", d, d), norm.axes)
    return op("Div", d, op("Sqrt", op("Add", mean_square, norm.epsilon)))


def _fitted(rows: RowStatistics, draft: Draft, norm: Norm, x: ir.Value) -> ir.Value:
    like, axes, sizes = x, norm.axes, sizes_of(x)
    is_flattened = set(axes) >= set(range(1, len(sizes)))
    if is_flattened:
        # The rows need an axis that is not the batch.
        count = 1 if 0 in axes else sizes[0]
        x = draft.build.reshape(x, [1 if 0 in axes else 0, -1])
        x = draft.build.along("Unsqueeze", x, [0])
        width = None if None in sizes[axes[0] :] else math.prod(it or 1 for it in sizes[axes[0] :])
        axes, sizes = (2,), [1, count, width]
    d = draft.math("Sub", x, draft.build.along("ReduceMean", x, axes)) if norm.centred else x
    y = scale_rows(draft, d, sizes, axes, rows, norm.epsilon)
    return draft.build.reshape_like(y, like) if is_flattened else y
