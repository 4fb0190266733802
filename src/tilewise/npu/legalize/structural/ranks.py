"""Ops on tensors of many axes, done on four.

Neighbouring axes that an op treats alike are merged, between Reshapes. Two Reshapes in a row become
one, so a tensor of many axes is gone once the nodes on both sides of it are rewritten.
"""

import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import ARG_OPS, NORM_OPS, SOFTMAX_OPS, attributes_of
from tilewise.frontends.onnx.operators import is_elementwise
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.values import operands
from tilewise.npu.legalize.structural.indexing import pads_of
from tilewise.npu.legalize.structural.recipes import (
    RANK,
    VIEWS,
    Results,
    again,
    before_views,
    fixed_sizes,
    is_used,
    known,
    operand,
    require,
    reshaped,
    setting,
)
from tilewise.npu.legalize.structural.reductions import axes_of

_ALONG_AN_AXIS = (*SOFTMAX_OPS, *ARG_OPS, "Concat", "Split", "Gather", "CumSum", "TopK")
_BY_CHANNEL = ("BatchNormalization", "InstanceNormalization", "GlobalAveragePool", "GlobalMaxPool")
_FIRST_OPSET_SOFTMAX_ON_ONE_AXIS, _FIRST_OPSET_PADS_AS_INPUT = 13, 11


def on_fewer_axes(node: ir.Node, build: NodeBuilder) -> Results:
    ends = [*operands(node), *filter(is_used, node.outputs)]
    require(max(len(fixed_sizes(value)) for value in ends) > RANK)
    op = node.op_type
    if op in (*VIEWS, "Identity"):
        x = known(node.inputs[0])
        require(len(fixed_sizes(node.outputs[0])) <= RANK and before_views(x) is not x)
        results = [x]
    elif is_elementwise(op):
        results = _elementwise(node, build)
    elif op in _ALONG_AN_AXIS:
        results = _along_an_axis(node, build)
    elif op in _BY_CHANNEL:
        sizes = fixed_sizes(node.inputs[0])
        x = reshaped(build, known(node.inputs[0]), [*sizes[:2], math.prod(sizes[2:-1]), sizes[-1]])
        results = again(node, build, x, *node.inputs[1:])
    else:
        steps = _reduce if op.startswith("Reduce") else _norm if op in NORM_OPS else _OTHERS.get(op)
        results = [known(steps)(node, build)]
    return [
        reshaped(build, result, fixed_sizes(old)) if is_used(old) else None
        for old, result in itertools.zip_longest(node.outputs, results)
    ]


def _groups(sizes: Sequence[int], keys: Sequence[Hashable]) -> list[list[int]]:
    """The runs of axes that have one key. Axes of size 1 are left out."""
    long = [axis for axis, size in enumerate(sizes) if size != 1]
    return [list(run) for _, run in itertools.groupby(long, keys.__getitem__)]


def _merged(sizes: Sequence[int], groups: Sequence[Sequence[int]], rank: int = RANK) -> list[int]:
    require(len(groups) <= rank)
    return [1] * (rank - len(groups)) + [math.prod(sizes[axis] for axis in run) for run in groups]


def _around(sizes: Sequence[int], axis: int) -> tuple[list[int], int]:
    """Four sizes of which one is that axis, and its place, which is last if it can be."""
    before, after = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :])
    return ([1, 1, before, sizes[axis]], 3) if after == 1 else ([1, before, sizes[axis], after], 2)


def _broadcast(
    build: NodeBuilder, values: Sequence[ir.Value | None], own_axes: int = 0
) -> list[ir.Value | None]:
    """Operands that broadcast as before. Each keeps its last `own_axes` as they are."""
    shapes = {value: fixed_sizes(value) for value in values if value is not None}
    rank = max(map(len, shapes.values()))
    shapes = {value: [1] * (rank - len(sizes)) + sizes for value, sizes in shapes.items()}
    shared = rank - own_axes
    whole = [max(sizes[axis] for sizes in shapes.values()) for axis in range(shared)]

    def groups() -> list[list[int]]:
        keys = [tuple(sizes[axis] == 1 for sizes in shapes.values()) for axis in range(shared)]
        return _groups(whole, keys)

    stored = {}
    if len(groups()) > RANK - own_axes:  # Then constants are stored in full, to broadcast no more.
        for value, sizes in shapes.items():
            if (array := constant_value(value)) is not None and array.size > 1:
                stored[value] = np.broadcast_to(array, [*whole, *sizes[shared:]])
        shapes |= {value: list(array.shape) for value, array in stored.items()}

    def lowered(value: ir.Value) -> ir.Value:
        if not fixed_sizes(value):
            return value
        sizes = [*_merged(shapes[value], groups(), RANK - own_axes), *shapes[value][shared:]]
        if (array := stored.get(value, constant_value(value))) is not None:
            return build.constant(array.reshape(sizes), array.dtype)
        return reshaped(build, value, sizes)

    return [value and lowered(value) for value in values]


def _elementwise(node: ir.Node, build: NodeBuilder) -> list[ir.Value]:
    require("axis" not in attributes_of(node))
    count = 1 if node.op_type in ("Clip", "CastLike", "Dropout") else len(node.inputs)
    return again(node, build, *_broadcast(build, node.inputs[:count]), *node.inputs[count:])


def _matmul(node: ir.Node, build: NodeBuilder) -> ir.Value:
    require(all(len(fixed_sizes(value)) > 1 for value in node.inputs))
    left, right = _broadcast(build, node.inputs, own_axes=2)
    is_a_matrix = len(fixed_sizes(node.inputs[1])) == 2
    return build.op("MatMul", left, node.inputs[1] if is_a_matrix else right)


def _along_an_axis(node: ir.Node, build: NodeBuilder) -> list[ir.Value]:
    op, rank = node.op_type, len(fixed_sizes(node.inputs[0]))
    axis = int(known(setting(node, 1)).item() if op == "CumSum" else attributes_of(node)["axis"])
    axis %= rank
    count = len(node.inputs) if op == "Concat" else 1
    data, rest = [], list(node.inputs[count:])
    for value in node.inputs[:count]:
        sizes = fixed_sizes(value)
        if op in SOFTMAX_OPS and build.opset < _FIRST_OPSET_SOFTMAX_ON_ONE_AXIS:
            sizes = [*sizes[:axis], math.prod(sizes[axis:])]
        lowered, place = _around(sizes, axis)
        data.append(reshaped(build, known(value), lowered))
    if op == "CumSum":
        return again(node, build, *data, build.constant(place, np.int64))
    if op == "Gather":
        indices = known(rest[0])
        if (stored := constant_value(indices)) is not None:
            rest = [build.constant(stored.ravel(), np.int64)]
        else:
            rest = [reshaped(build, indices, [math.prod(fixed_sizes(indices))])]
    return again(node, build, *data, *rest, axis=place)


def _norm(node: ir.Node, build: NodeBuilder) -> ir.Value:
    require(not any(map(is_used, node.outputs[1:])))
    sizes = fixed_sizes(node.inputs[0])
    row = sizes[attributes_of(node)["axis"] :]
    length = math.prod(row)
    x = reshaped(build, known(node.inputs[0]), [1, 1, math.prod(sizes) // length, length])
    gains = [known(constant_value(value)) for value in operands(node)[1:]]
    require(all(gain.ndim <= len(row) for gain in gains))
    return again(node, build, x, *(np.broadcast_to(gain, row).ravel() for gain in gains), axis=-1)[
        0
    ]


def _reduce(node: ir.Node, build: NodeBuilder) -> ir.Value:
    """One run of axes after another, for the ops that can be done in steps."""
    x, sizes, axes = known(node.inputs[0]), fixed_sizes(node.inputs[0]), axes_of(node)
    groups = _groups(sizes, [axis in axes for axis in range(len(sizes))])
    runs = [run for run in groups if run[0] in axes] or [axes[:1]]
    in_steps = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp")
    require(len(runs) == 1 or node.op_type.removeprefix("Reduce") in in_steps)
    for run in runs:
        first, end = run[0], run[-1] + 1
        lowered, place = _around([*sizes[:first], math.prod(sizes[first:end]), *sizes[end:]], first)
        x = build.along(node.op_type, reshaped(build, x, lowered), [place], keepdims=1)
        sizes[first:end] = [1] * (end - first)
    return x


def _transpose(node: ir.Node, build: NodeBuilder) -> ir.Value:
    """If merging leaves too many axes, each step swaps two neighbouring blocks of them."""
    x, sizes = known(node.inputs[0]), fixed_sizes(node.inputs[0])
    order = node.attributes.get_ints("perm") or range(len(sizes))[::-1]
    wanted = [axis for axis in order if sizes[axis] != 1]
    present = sorted(wanted)
    while present != wanted:
        offsets = {axis: wanted.index(axis) - place for place, axis in enumerate(present)}
        blocks = [list(run) for _, run in itertools.groupby(present, offsets.__getitem__)]
        goal = sorted(blocks, key=lambda block: wanted.index(block[0]))
        if len(blocks) > RANK:
            start = next(place for place, block in enumerate(blocks) if block != goal[place])
            moved = blocks.index(goal[start])
            spans = np.s_[:start, start:moved, moved : moved + 1, moved + 1 :]
            blocks = [list(itertools.chain(*blocks[span])) for span in spans]
            order = [0, 2, 1, 3]
        else:
            blocks = [[]] * (spare := RANK - len(blocks)) + blocks
            order = [*range(spare), *map(blocks.index, goal)]
        x = build.op("Transpose", reshaped(build, x, _merged(sizes, blocks)), perm=order)
        present = [axis for place in order for axis in blocks[place]]
    return x


def _slice(node: ir.Node, build: NodeBuilder) -> ir.Value:
    x, sizes = known(node.inputs[0]), fixed_sizes(node.inputs[0])
    require(operand(node, 1))
    starts, ends, axes, steps = (setting(node, index) for index in range(1, 5))
    count, result = len(known(starts)), fixed_sizes(node.outputs[0])
    for index, axis in enumerate(range(count) if axes is None else axes % len(sizes)):
        lowered, place = _around(sizes, axis)
        bounds = (
            known(starts)[index],
            known(ends)[index],
            place,
            1 if steps is None else steps[index],
        )
        settings = (build.constant([bound], np.int64) for bound in bounds)
        x, sizes[axis] = build.op("Slice", reshaped(build, x, lowered), *settings), result[axis]
    return x


def _pad(node: ir.Node, build: NodeBuilder) -> ir.Value:
    x, sizes = known(node.inputs[0]), fixed_sizes(node.inputs[0])
    require(build.opset >= _FIRST_OPSET_PADS_AS_INPUT)
    for axis, pair in enumerate(pads_of(node)):
        if any(pair):
            (lowered, place), pads = _around(sizes, axis), np.zeros((2, RANK), int)
            pads[:, place] = pair
            settings = build.constant(pads.ravel(), np.int64), *filter(None, [operand(node, 2)])
            (x,) = again(node, build, reshaped(build, x, lowered), *settings)
            sizes[axis] += sum(pair)
    return x


def _repeat(node: ir.Node, build: NodeBuilder) -> ir.Value:
    """Expand and Tile both repeat whole blocks, one axis after another."""
    x, result = known(node.inputs[0]), fixed_sizes(node.outputs[0])
    sizes = [1] * (len(result) - len(fixed_sizes(x))) + fixed_sizes(x)
    for axis, size in enumerate(result):
        if (times := size // sizes[axis]) > 1:
            x = reshaped(build, x, [1, math.prod(sizes[:axis]), 1, math.prod(sizes[axis:])])
            x = build.op(node.op_type, x, build.constant([1, 1, times, 1], np.int64))
            sizes[axis] = size
    return x


_OTHERS = {
    "MatMul": _matmul,
    "Transpose": _transpose,
    "Slice": _slice,
    "Pad": _pad,
    "Expand": _repeat,
    "Tile": _repeat,
}
