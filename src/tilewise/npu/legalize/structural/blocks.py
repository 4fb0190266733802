"""DepthToSpace and SpaceToDepth, which trade a map's channels for blocks of its cells."""

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value, is_standard
from tilewise.npu.graph.values import holds_floats, operands, sole_reader
from tilewise.npu.legalize.structural.recipes import Results, again, known, ranked_sizes, require

_MOST_CHANNELS = 2048


def depth_to_space_by_blocks(node: ir.Node, build: NodeBuilder) -> Results:
    """From the mode CRD, which is PyTorch's, to DCR. A Conv before it reorders at no cost."""
    x, channels, block = _operands(node)
    require(node.attributes.get_string("mode") == "CRD")
    order = np.arange(channels).reshape(-1, block * block).T.ravel()
    conv = x.producer()
    if conv and is_standard(conv, "Conv") and sole_reader(x) and _has_plain_weights(conv):
        terms = (known(constant_value(value))[order] for value in operands(conv)[1:])
        (x,) = again(conv, build, conv.inputs[0], *terms)
    else:
        require(channels <= _MOST_CHANNELS)
        x = build.op("Conv", x, np.eye(channels)[order, :, None, None])
    return again(node, build, x, mode="DCR")


def space_to_depth_as_conv(node: ir.Node, build: NodeBuilder) -> Results:
    """Each new channel has a single 1 in its kernel."""
    x, channels, block = _operands(node)
    require((count := channels * block * block) <= _MOST_CHANNELS)
    weights = np.eye(count).reshape(count, block, block, channels).transpose(0, 3, 1, 2)
    return [build.op("Conv", x, weights, strides=[block, block])]


def _operands(node: ir.Node) -> tuple[ir.Value, int, int]:
    x = known(node.inputs[0])
    require(holds_floats(x))
    return x, known(ranked_sizes(x)[1]), known(node.attributes.get_int("blocksize"))


def _has_plain_weights(conv: ir.Node) -> bool:
    are_known = all(constant_value(value) is not None for value in operands(conv)[1:])
    return are_known and conv.attributes.get_int("group", 1) == 1
