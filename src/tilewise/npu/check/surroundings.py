"""What a target file may ask about a node's neighbours.

A compiler joins neighbours before it builds them, so it can fail on a node in one place only.
"""

import onnx_ir as ir

from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.values import sizes_of, sole_reader
from tilewise.targets.limits import Argument

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MAP_RANK = 4


def shared_input(node: ir.Node) -> Argument:
    """Whether anything else reads the first input. A new node will take one reader's place."""
    data = next(iter(node.inputs), None)
    if data is None or data.graph is None:
        return Argument()
    readers = [reader for reader in data.consumers() if reader.graph is not None]
    return Argument((len(readers) > 1 or data.is_graph_output(),))


def column_for_a_conv(node: ir.Node) -> Argument:
    """Whether it makes (N, C, 1, 1) of (N, C, 1), and a Conv reads that."""
    before, after = sizes_of(next(iter(node.inputs), None)), sizes_of(node.outputs[0])
    is_read = any(reader.op_type == "Conv" for reader in node.outputs[0].consumers())
    return Argument((is_read and before[2:] == [1] and after == [*before, 1],))


def makes_a_batch(expand: ir.Node) -> bool:
    """Whether it lengthens the first of three or more axes, for more than arithmetic to read."""
    source, result = expand.inputs[0], expand.outputs[0]
    if source is None or source.shape is None or result.shape is None or len(result.shape) < 3:
        return False
    before = source.shape[0] if len(source.shape) == len(result.shape) else 1
    readers = [reader.op_type for reader in result.consumers()]
    is_implied = bool(readers) and all(op in _ARITHMETIC for op in readers)
    return isinstance(result.shape[0], int) and result.shape[0] != before and not is_implied


def gates_a_conv(node: ir.Node) -> Argument:
    """Whether its input is a Conv's result, which a Mul multiplies by its own, as in Swish."""
    x = next(iter(node.inputs), None)
    source = x.producer() if x else None
    while source is not None and source.op_type == "BatchNormalization":
        source = next(iter(source.predecessors()), None)
    is_gate = any(each.op_type == "Mul" and x in each.inputs for each in node.successors())
    return Argument((is_gate and source is not None and source.op_type == "Conv",))


def depthwise_part(node: ir.Node) -> Argument:
    """The most channels in a Split's later parts that a window reads channel by channel."""
    if not _is_along_channels(node):
        return Argument((0,))
    widths = [
        width or 0
        for part in node.outputs[1:]
        for width in sizes_of(part)[1:2]
        for reader in part.consumers()
        if reader.op_type == "AveragePool" or reader.attributes.get_int("group") == width
    ]
    return Argument((max(widths, default=0),))


def reordered(node: ir.Node) -> Argument:
    """Whether the channels of its map are only picked or put in another order, once scaled."""
    result = node.outputs[0]
    while (reader := sole_reader(result)) is not None and _is_affine(reader):
        result = reader.outputs[0]
    is_map = len(sizes_of(result)) == _MAP_RANK and not result.is_graph_output()
    return Argument((is_map and (_is_picked(result) or _is_shuffled(result) or _is_recut(result)),))


def _is_affine(node: ir.Node) -> bool:
    has_constant = any(constant_value(value) is not None for value in node.inputs)
    return node.op_type == "BatchNormalization" or (node.op_type in _ARITHMETIC and has_constant)


def _is_along_channels(node: ir.Node) -> bool:
    return node.attributes.get_int("axis", 0) in (1, 1 - len(sizes_of(node.outputs[0])))


def _is_picked(x: ir.Value) -> bool:
    gather = sole_reader(x)
    if gather is None or gather.op_type != "Gather":
        return False
    return _is_along_channels(gather) and len(sizes_of(gather.outputs[0])) == _MAP_RANK


def _is_shuffled(x: ir.Value) -> bool:
    result = x
    for op in ("Reshape", "Transpose", "Reshape"):
        if (reader := sole_reader(result)) is None or reader.op_type != op:
            return False
        result = reader.outputs[0]
    return sizes_of(result)[1:] == sizes_of(x)[1:]


def _is_recut(x: ir.Value) -> bool:
    cuts = x.consumers()
    joins = {join for cut in cuts for join in cut.successors()}
    if len(joins) != 1 or any(cut.op_type not in ("Split", "Slice") for cut in cuts):
        return False
    (join,) = joins
    is_whole = set(join.predecessors()) <= set(cuts)
    is_as_large = sizes_of(join.outputs[0])[2:] == sizes_of(x)[2:]
    return join.op_type == "Concat" and _is_along_channels(join) and is_whole and is_as_large
