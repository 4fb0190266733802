"""Gathers by constant indices, Slices with steps, Splits, and Pads."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.values import holds_floats
from tilewise.npu.legalize.structural.recipes import (
    RANK,
    Results,
    again,
    fixed_sizes,
    joined,
    known,
    operand,
    ranked_sizes,
    require,
    reshaped,
    setting,
    transposed,
)

_MOST_SLICES, _MOST_SLICES_OF_A_BORDER = 64, 8
_MOST_ONE_HOT_WEIGHTS = 1 << 22
_LONGEST_STRIDE = 4


def gather_by_a_vector(node: ir.Node, build: NodeBuilder) -> Results:
    x, axis, indices = _gathered(node)
    require(indices.ndim != 1)
    return _as_gathered(node, build, _gather(build, x, axis, indices))


def gather_by_slices(node: ir.Node, build: NodeBuilder) -> Results:
    x, axis, indices = _gathered(node)
    runs = _runs(indices)
    require(len(runs) <= _MOST_SLICES)
    return _as_gathered(node, build, joined(build, _slices(build, x, axis, runs), axis))


def gather_by_a_product(node: ir.Node, build: NodeBuilder) -> Results:
    """Each column of the weights has a single 1."""
    x, axis, indices = _gathered(node)
    sizes = ranked_sizes(x)
    length = known(sizes[axis])
    require(holds_floats(x) and length * indices.size <= _MOST_ONE_HOT_WEIGHTS)
    order = list(range(len(sizes)))
    order[axis], order[-1] = order[-1], order[axis]
    rows = transposed(build, x, order) if sizes[1:] else build.reshape(x, [1, length])
    picked = build.op("MatMul", rows, np.arange(length)[:, None] == indices.ravel())
    picked = transposed(build, picked, order) if sizes[1:] else build.reshape(picked, [-1])
    return _as_gathered(node, build, picked)


def gather_nd_as_gather(node: ir.Node, build: NodeBuilder) -> Results:
    """The axes that the indices address are merged into one."""
    x, indices = known(node.inputs[0]), known(setting(node, 1))
    sizes, batch = fixed_sizes(x), node.attributes.get_int("batch_dims", 0)
    depth = batch + indices.shape[-1]
    coordinates = [*np.indices(indices.shape[:-1])[:batch], *np.moveaxis(indices, -1, 0)]
    flat = np.ravel_multi_index(coordinates, sizes[:depth], mode="wrap")
    rows = reshaped(build, x, [1, math.prod(sizes[:depth]), *sizes[depth:]])
    return [reshaped(build, _gather(build, rows, 1, flat), [*np.shape(flat), *sizes[depth:]])]


def gather_elements_as_gather(node: ir.Node, build: NodeBuilder) -> Results:
    x, indices = known(node.inputs[0]), known(setting(node, 1))
    sizes = fixed_sizes(x)
    coordinates: list[Array] = [*np.indices(indices.shape)]
    coordinates[node.attributes.get_int("axis", 0)] = indices
    flat = np.ravel_multi_index(coordinates, sizes, mode="wrap")
    row = reshaped(build, x, [1, math.prod(sizes)])
    return [reshaped(build, _gather(build, row, 1, flat), indices.shape)]


def split_by_slices(node: ir.Node, build: NodeBuilder) -> Results:
    x = known(node.inputs[0])
    axis = node.attributes.get_int("axis", 0) % len(ranked_sizes(x))
    ends = itertools.accumulate(
        (known(ranked_sizes(part)[axis]) for part in node.outputs), initial=0
    )
    return [build.slice(x, axis, start, stop) for start, stop in itertools.pairwise(ends)]


def slice_by_a_conv(node: ir.Node, build: NodeBuilder) -> Results:
    """A depthwise Conv of ones takes the steps, as its strides."""
    x, sizes, spans = known(node.inputs[0]), ranked_sizes(node.inputs[0]), _spans(node)
    steps = [spans[axis].step if axis in spans else 1 for axis in range(len(sizes))]
    require(holds_floats(x) and len(sizes) in (3, RANK) and steps[:2] == [1, 1])
    require(min(steps) > 0 and 1 < max(steps) <= _LONGEST_STRIDE)
    for axis, span in spans.items():
        if span.start or span.stop < known(sizes[axis]):
            x = build.slice(x, axis, span.start, span.stop)
    channels = len(spans[1]) if 1 in spans else known(sizes[1])
    ones = np.ones([channels, *[1] * (len(sizes) - 1)])
    return [build.op("Conv", x, ones, group=channels, strides=steps[2:])]


def slice_by_gathers(node: ir.Node, build: NodeBuilder) -> Results:
    x, spans = known(node.inputs[0]), _spans(node)
    require(any(span.step != 1 for span in spans.values()))
    for axis, span in spans.items():
        is_plain = span.step == 1
        x = (
            build.slice(x, axis, span.start, span.stop)
            if is_plain
            else _gather(build, x, axis, span)
        )
    return [x]


def _spans(node: ir.Node) -> dict[int, range]:
    """The indices that a Slice with steps takes, by axis."""
    sizes, axes = ranked_sizes(node.inputs[0]), setting(node, 3)
    starts, stops, steps = (known(setting(node, index)).tolist() for index in (1, 2, 4))
    spans = {
        axis % len(sizes): range(known(sizes[axis]))[slice(*bounds)]
        for axis, *bounds in zip(
            range(len(starts)) if axes is None else axes.tolist(), starts, stops, steps, strict=True
        )
    }
    require(all(spans.values()))
    return spans


def pad_as_a_map(node: ir.Node, build: NodeBuilder) -> Results:
    """A signal becomes a map of one row."""
    sizes, pads = ranked_sizes(node.inputs[0]), pads_of(node)
    require(sizes[1:2] == [1] and len(sizes) == 3 and "pads" not in node.attributes)
    row = build.along("Unsqueeze", known(node.inputs[0]), [2])
    widths = build.constant(np.transpose([*pads[:2], [0, 0], pads[2]]).ravel(), np.int64)
    (padded,) = again(node, build, row, widths, *filter(None, [operand(node, 2)]))
    return [build.along("Squeeze", padded, [2])]


def pad_by_copies(node: ir.Node, build: NodeBuilder) -> Results:
    """Borders are counted from their own ends, so the sizes may be dynamic."""
    x, mode = known(node.inputs[0]), node.attributes.get_string("mode", "constant")
    require(mode != "constant")
    for axis, (size, (before, after)) in enumerate(
        zip(ranked_sizes(x), pads_of(node), strict=True)
    ):
        x = _cropped(build, x, axis, before, after)
        size = size and size + min(before, 0) + min(after, 0)
        outside = np.arange(-before, 0), np.arange(after)
        if mode == "edge":
            sources = np.zeros_like(outside[0]), np.full_like(outside[1], -1)
        else:
            require(size is None or max(before, after) <= size - (mode == "reflect"))
            sources = outside if mode == "wrap" else (-outside[0], -2 - outside[1])
        left, right = (_border(build, x, axis, side % size if size else side) for side in sources)
        x = joined(build, [*left, x, *right], axis)
    return [x]


def pad_with_its_value(node: ir.Node, build: NodeBuilder) -> Results:
    is_constant = node.attributes.get_string("mode", "constant") == "constant"
    require(is_constant and operand(node, 1) and not operand(node, 2))
    require(len(ranked_sizes(node.inputs[0])) <= RANK)
    return again(node, build, *node.inputs[:2], np.zeros(()), *node.inputs[3:])


def pad_on_every_axis(node: ir.Node, build: NodeBuilder) -> Results:
    require(operand(node, 3))
    pads = build.constant(np.transpose(pads_of(node)).ravel(), np.int64)
    return again(node, build, node.inputs[0], pads, *filter(None, [operand(node, 2)]))


def pad_after_slices(node: ir.Node, build: NodeBuilder) -> Results:
    """Slices take away what negative pads would."""
    x, pads = known(node.inputs[0]), np.array(pads_of(node))
    require(pads.min() < 0)
    for axis, (before, after) in enumerate(pads.tolist()):
        x = _cropped(build, x, axis, before, after)
    if pads.max() <= 0:
        return [x]
    rest = np.maximum(pads, 0).T.ravel().tolist()
    if "pads" in node.attributes:
        return again(node, build, x, pads=rest)
    return again(node, build, x, build.constant(rest, np.int64), *filter(None, [operand(node, 2)]))


def _cropped(build: NodeBuilder, x: ir.Value, axis: int, before: int, after: int) -> ir.Value:
    if min(before, after) >= 0:
        return x
    return _slice(build, x, axis, max(-before, 0), after if after < 0 else None)


def pads_of(node: ir.Node) -> list[list[int]]:
    """How much a Pad adds before and after each axis."""
    pads, axes = np.zeros((len(ranked_sizes(node.inputs[0])), 2), int), setting(node, 3)
    pads[slice(None) if axes is None else axes] = known(setting(node, 1, "pads")).reshape(2, -1).T
    return [list(pair) for pair in pads.tolist()]


def _gathered(node: ir.Node) -> tuple[ir.Value, int, Array]:
    x, indices = known(node.inputs[0]), known(setting(node, 1))
    sizes = ranked_sizes(x)
    require(indices.size and sizes)
    axis = node.attributes.get_int("axis", 0) % len(sizes)
    return x, axis, np.asarray(indices % length if (length := sizes[axis]) else indices)


def _as_gathered(node: ir.Node, build: NodeBuilder, picked: ir.Value) -> Results:
    """Gives the axis of the picked elements the shape of the indices."""
    x, axis, indices = _gathered(node)
    if indices.ndim == 1:
        return [picked]
    sizes = ranked_sizes(x)
    before, after = sizes[:axis], sizes[axis + 1 :]
    require(after.count(None) <= 1)
    # In a Reshape, 0 keeps the size that the axis has.
    shape = [*(size or 0 for size in before), *indices.shape, *(size or -1 for size in after)]
    return [build.reshape(picked, shape)]


def _gather(build: NodeBuilder, x: ir.Value, axis: int, indices: ArrayLike) -> ir.Value:
    return build.op("Gather", x, build.constant(np.ravel(indices), np.int64), axis=axis)


def _runs(indices: Array) -> list[Array]:
    """Stretches of indices that count up by one. None leads from the last element to the first."""
    flat = indices.ravel()
    return np.split(flat, np.flatnonzero((np.diff(flat) != 1) | (flat[1:] == 0)) + 1)


def _slices(build: NodeBuilder, x: ir.Value, axis: int, runs: Sequence[Array]) -> list[ir.Value]:
    spans = [(int(run[0]), int(run[-1]) + 1 or None) for run in runs]
    pieces = {span: _slice(build, x, axis, *span) for span in dict.fromkeys(spans)}
    return [pieces[span] for span in spans]


def _slice(build: NodeBuilder, x: ir.Value, axis: int, start: int, stop: int | None) -> ir.Value:
    return build.slice(x, axis, start) if stop is None else build.slice(x, axis, start, stop)


def _border(build: NodeBuilder, x: ir.Value, axis: int, indices: Array) -> list[ir.Value]:
    runs = _runs(indices) if indices.size else []
    if len(runs) <= _MOST_SLICES_OF_A_BORDER:
        return _slices(build, x, axis, runs)
    return [_gather(build, x, axis, indices)]
