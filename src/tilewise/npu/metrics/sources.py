"""The floats by which an output is judged, where its own elements can't be compared."""

import onnx_ir as ir

from tilewise.npu.graph.constants import Folding, is_standard
from tilewise.npu.graph.values import has_fixed_shape, holds_floats, operands
from tilewise.npu.simulation.layers import WEIGHTED_OPS

_SELECTIONS = ("NonMaxSuppression", "NonZero", "Compress", "Unique")
_GATHERS = ("Gather", "GatherElements", "GatherND")


def floats_behind(output: ir.Value, folding: Folding) -> list[ir.Value]:
    """The output itself, unless it holds integers, or rows that the data selects.

    One swap or one more row would shift all later rows, so the floats that they are selected from
    count instead: for a detector, all of its boxes and scores.
    """
    if not (pools := _pools(output, folding)):
        return [_before_integers(output, folding)]
    sources = list(dict.fromkeys(_before_integers(value, folding) for value in pools))
    # The model's own inputs would always pass.
    return [output] if all(value.is_graph_input() for value in sources) else sources


def _before_integers(output: ir.Value, folding: Folding) -> ir.Value:
    """An SNR means nothing for a class's number or a code, so the floats before them count."""
    value = output
    while not holds_floats(value) and (node := value.producer()) is not None:
        varying = [operand for operand in operands(node) if not folding.is_constant(operand)]
        if len(varying) != 1 or node.op_type in ("If", "Loop", "Scan"):
            break
        (value,) = varying
    return value if holds_floats(value) else output


def _pools(output: ir.Value, folding: Folding) -> list[ir.Value]:
    """What the selections before an output read. Empty if it is more than a list of their picks."""
    needed, ancestors = {output}, []
    for node in reversed(output.graph or ()):
        if not needed.isdisjoint(node.outputs) and not folding.folds(node):
            needed.update(operands(node))
            ancestors.append(node)
    after: dict[ir.Node, None] = {}
    for node in reversed(ancestors):
        if is_standard(node, "TopK", *_SELECTIONS) or not after.keys().isdisjoint(
            node.predecessors()
        ):
            after[node] = None
    is_ranked = any(
        is_standard(node, *_GATHERS) and operands(node)[1].producer() in after for node in after
    )
    is_cut = any(is_standard(node, *_SELECTIONS) for node in after) and not has_fixed_shape(output)
    if not (is_ranked or is_cut) or any(is_standard(node, *WEIGHTED_OPS) for node in after):
        return []
    if has_fixed_shape(output) and any(node.op_type.startswith("Reduce") for node in after):
        return []
    read = (value for node in after for value in operands(node) if not folding.is_constant(value))
    return [_before_maximum(value) for value in read if value.producer() not in after]


def _before_maximum(value: ir.Value) -> ir.Value:
    """A box's best score is judged with all of its scores, which show what kind they are."""
    node = value.producer()
    return operands(node)[0] if node is not None and is_standard(node, "ReduceMax") else value
