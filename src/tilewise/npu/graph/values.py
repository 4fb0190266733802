"""Small questions about the values of a graph."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from tilewise.frontends.onnx.tensors import is_float

# These only move the values of their first input, so their results keep its grid.
MOVING_OPS = (
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast"),
    *("Slice", "Split", "Gather", "Expand", "Tile", "MaxPool", "DepthToSpace", "SpaceToDepth"),
)


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def holds_floats(value: ir.Value) -> bool:
    """Whether it is a tensor of floats. A sequence of them has their dtype too."""
    return isinstance(value.type, ir.TensorType) and is_float(value.type.dtype.numpy())


def sizes_of(value: ir.Value | None) -> list[int | None]:
    """Empty where the rank is not known."""
    shape = () if value is None or value.shape is None else value.shape
    return [size if isinstance(size, int) else None for size in shape]


def has_fixed_shape(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def sole_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def all_values(model: ir.Model) -> list[ir.Value]:
    values: list[ir.Value] = []
    for graph in model.graphs():
        values += [*graph.inputs, *graph.initializers.values()]
        values += [value for node in graph for value in node.outputs]
    return values


def outside_values(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    own = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    return [value for value in read if value is not None and value not in own]


def is_closed(nodes: Sequence[ir.Node]) -> bool:
    """Whether the nodes are in one graph, and only the last one's result is read from outside."""
    inner = [value for node in nodes[:-1] for value in node.outputs]
    stays = all(not it.is_graph_output() and set(it.consumers()) <= set(nodes) for it in inner)
    return stays and all(node.graph is nodes[-1].graph for node in nodes)


def with_outputs(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """The model, or a copy of it, with these tensors as its outputs."""
    names = list(dict.fromkeys(names))
    if names == [value.name for value in model.graph.outputs]:
        return model
    copy = model.clone()
    values = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    copy.graph.outputs[:] = [values[name] for name in names]
    return copy


def numeric_outputs(model: ir.Model) -> list[ir.Value]:
    tensors = (it for it in model.graph.outputs if isinstance(it.type, ir.TensorType | None))
    return [value for value in tensors if value.dtype != ir.DataType.STRING]
