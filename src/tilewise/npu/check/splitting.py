"""Where to cut a model whose shapes come to depend on its data."""

from collections.abc import Sequence

import onnx_ir as ir

from tilewise.npu.graph.constants import Folding

_MAX_NAMED_TENSORS = 12


def where_to_split(model: ir.Model, running: Sequence[ir.Node], folding: Folding) -> str:
    """The advice, naming the tensors that leave the part with fixed shapes."""
    later = {node for node in running if folding.follows_dynamic_shape(node)}
    crossing = dict.fromkeys(
        value
        for node in running
        if node in later
        for value in node.inputs
        if value is not None
        and value.graph is model.graph
        and (source := value.producer()) is not None
        and not folding.is_constant(value)
        and not folding.follows_dynamic_shape(source)
    )
    if not crossing:
        return "Do this step on the CPU, and give the model its result, padded to a fixed size."
    names = [f"'{value.name}'" for value in crossing]
    rest = len(names) - _MAX_NAMED_TENSORS
    listed = ", ".join(names[:_MAX_NAMED_TENSORS]) + (f" and {rest} more" if rest > 0 else "")
    return (
        f"Split the model at {listed}, as tilewise deploy does. It runs the rest on the CPU, as "
        "far as a tensor that is padded to a fixed size."
    )
