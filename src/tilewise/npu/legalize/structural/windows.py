"""Convolutions and pools, without the attributes that some compilers refuse."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.legalize.structural.recipes import (
    Results,
    again,
    is_used,
    joined,
    known,
    ranked_sizes,
    require,
    setting,
)

_MOST_WEIGHTS = 1 << 24


@dataclass(frozen=True)
class _Axis:
    """The window along one spatial axis, with the pads that are written out."""

    size: int | None
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def _axes(node: ir.Node) -> list[_Axis]:
    given = node.attributes.get_ints
    kernel = given("kernel_shape") or list(map(known, ranked_sizes(node.inputs[1])[2:]))
    ones, rank = [1] * len(kernel), len(kernel)
    is_explicit = node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    pads = (given("pads") if is_explicit else None) or [0, 0] * rank
    sizes = ranked_sizes(node.inputs[0])[2:]
    columns = sizes, kernel, given("strides") or ones, given("dilations") or ones
    return list(map(_Axis, *columns, pads[:rank], pads[rank:]))


def _shared_out(node: ir.Node, total: int) -> tuple[int, int]:
    """The odd one goes to the end with SAME_UPPER, and otherwise to the start."""
    is_upper = node.attributes.get_string("auto_pad") == "SAME_UPPER"
    before = total // 2 if is_upper else total - total // 2
    return before, total - before


def _is_same(node: ir.Node) -> bool:
    return node.attributes.get_string("auto_pad", "").startswith("SAME")


def _pads(node: ir.Node, axis: _Axis) -> tuple[int, int]:
    if not _is_same(node):
        return axis.before, axis.after
    last = 1 if axis.stride == 1 else known(axis.size) % axis.stride or axis.stride
    # Runtimes disagree on where the windows lie if the stride skips more than one element.
    require(axis.reach - last >= -(node.attributes.get_string("auto_pad") == "SAME_UPPER"))
    return _shared_out(node, max(axis.reach - last, 0))


def _flat(pads: list[tuple[int, int]]) -> list[int]:
    return [pair[side] for side in (0, 1) for pair in pads]


def explicit_pads(node: ir.Node, build: NodeBuilder) -> Results:
    require(node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET")
    pads = _flat([_pads(node, axis) for axis in _axes(node)])
    return again(node, build, *node.inputs, auto_pad=None, pads=pads)


def plain_conv_transpose(node: ir.Node, build: NodeBuilder) -> Results:
    """Zeros in the kernel stand for its dilations, and for whatever lengthens the result."""
    axes, given = _axes(node), node.attributes.get_ints
    extras = given("output_padding") or [0] * len(axes)
    shape = given("output_shape")
    pads, zeros = [], []
    for index, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        before, after = axis.before, axis.after
        if shape:
            whole = (known(axis.size) - 1) * axis.stride + axis.reach + extra
            total = whole - shape[index - len(axes)]
            before, after = _shared_out(node, total) if total > 0 else (0, total)
        elif _is_same(node):
            require(axis.reach + extra >= axis.stride)
            before, after = _shared_out(node, axis.reach + extra - axis.stride)
        pads.append((before, max(after - extra, 0)))
        zeros.append(max(extra - after, 0))
    weights: ir.Value | Array | None = node.inputs[1]
    kernel = [axis.reach + count for axis, count in zip(axes, zeros, strict=True)]
    if kernel != [axis.kernel for axis in axes]:
        stored = known(setting(node, 1))
        weights = np.zeros([*stored.shape[:2], *kernel], stored.dtype)
        weights[:, :, *(slice(0, axis.reach, axis.dilation) for axis in axes)] = stored
    dropped = dict.fromkeys(("auto_pad", "dilations", "output_padding", "output_shape"))
    operands = node.inputs[0], weights, *node.inputs[2:]
    return again(node, build, *operands, kernel_shape=kernel, pads=_flat(pads), **dropped)


def in_one_group(node: ir.Node, build: NodeBuilder) -> Results:
    """The groups' weights lie along a diagonal, among zeros."""
    groups, stored = node.attributes.get_int("group", 1), known(setting(node, 1))
    require(groups > 1 and groups * stored.size <= _MOST_WEIGHTS)
    inputs, outputs = len(stored) // groups, stored.shape[1]
    weights = np.zeros([len(stored), groups * outputs, *stored.shape[2:]], stored.dtype)
    for group in range(groups):
        rows = slice(group * inputs, (group + 1) * inputs)
        weights[rows, group * outputs : (group + 1) * outputs] = stored[rows]
    return again(node, build, node.inputs[0], weights, *node.inputs[2:], group=1)


def unsqueezed(node: ir.Node, build: NodeBuilder) -> Results:
    """For a Reshape that only adds a last axis."""
    sizes = ranked_sizes(node.inputs[0])
    require(ranked_sizes(node.outputs[0]) == [*sizes, 1] and sizes.count(None) <= 1)
    return [build.along("Unsqueeze", known(node.inputs[0]), [len(sizes)])]


def max_pool_after_copies(node: ir.Node, build: NodeBuilder) -> Results:
    """Copies of the edges stand for the padding, where the window is longer than the map.

    A Pad would do, but compilers fold it back into the pool.
    """
    x, axes = known(node.inputs[0]), _axes(node)
    require(not node.attributes.get_int("ceil_mode") and not any(map(is_used, node.outputs[1:])))
    pads = [_pads(node, axis) for axis in axes]
    for index, (axis, (before, after)) in enumerate(zip(axes, pads, strict=True)):
        if axis.kernel > known(axis.size):
            require(axis.dilation == 1)
            first, last = build.slice(x, index + 2, 0, 1), build.slice(x, index + 2, -1)
            x = joined(build, [*[first] * before, x, *[last] * after], index + 2)
            pads[index] = (0, 0)
    require(x is not node.inputs[0])
    return again(node, build, x, auto_pad=None, pads=_flat(pads))


def pool_with_its_padding(node: ir.Node, build: NodeBuilder) -> Results:
    """The average counts the padding's zeros, and a factor for each window makes up for them.

    A window that `ceil_mode` adds gets padding of its own, which no average counts.
    """
    is_counted = bool(node.attributes.get_int("count_include_pad"))
    require(not is_counted or node.attributes.get_int("ceil_mode"))
    pads, factors = [], []
    for axis in _axes(node):
        size, (before, after) = known(axis.size), _pads(node, axis)
        room = size + before + after - axis.reach
        last = room + axis.stride - 1 if node.attributes.get_int("ceil_mode") else room
        starts = np.arange(0, last + 1, axis.stride) - before
        taps = starts[starts < size, None] + np.arange(0, axis.reach, axis.dilation)
        counts = ((taps >= -before * is_counted) & (taps < size + after * is_counted)).sum(1)
        require(counts.size and counts.all())
        pads.append((before, max(int(taps.max()) + 1 - size, 0)))
        require(max(pads[-1]) < axis.kernel)
        factors.append(axis.kernel / counts)
    changes = {"auto_pad": None, "ceil_mode": None, "count_include_pad": 1, "pads": _flat(pads)}
    (average,) = again(node, build, node.inputs[0], **changes)
    factor = reduce(np.multiply.outer, factors)[None, None]
    return [average if (factor == 1).all() else build.op("Mul", average, factor)]
