"""Pulsar2's quant.layer_configs: which type each node of a model is quantized to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

EVERY = "DEFAULT"


@dataclass(frozen=True)
class LayerType:
    """One entry: a type for named layers, kinds of op, or a stretch between tensors."""

    dtype: str
    layers: tuple[str, ...]
    ops: tuple[str, ...]
    start: tuple[str, ...]
    end: tuple[str, ...]

    @property
    def is_whole_model(self) -> bool:
        return self.start == self.end == (EVERY,)


def node_types(entries: Sequence[LayerType], model: ir.Model) -> dict[str, str]:
    """By node name. Names win over ops, ops over stretches, and those over the whole model."""
    types: dict[str, str] = {}
    for entry in sorted(entries, key=lambda entry: not entry.is_whole_model):
        types |= {str(node.name): entry.dtype for node in _stretch(model.graph, entry)}
    by_op = op_types(entries)
    by_name = {name: entry.dtype for entry in entries for name in entry.layers}
    for node in model.graph.all_nodes():
        if dtype := by_name.get(str(node.name)) or by_op.get(node.op_type):
            types[str(node.name)] = dtype
    return types


def op_types(entries: Sequence[LayerType]) -> dict[str, str]:
    return {op: entry.dtype for entry in entries for op in entry.ops}


def absent_names(entries: Sequence[LayerType], model: ir.Model) -> Iterator[str]:
    """The layers and tensors that are named in vain."""
    nodes = {node.name for node in model.graph.all_nodes()}
    tensors = {EVERY, *ir.convenience.create_value_mapping(model.graph)}
    for entry in entries:
        yield from (name for name in entry.layers if name not in nodes)
        yield from (name for name in (*entry.start, *entry.end) if name not in tensors)


def _stretch(graph: ir.Graph, entry: LayerType) -> set[ir.Node]:
    """The nodes on a path from a start tensor to an end tensor."""
    if not entry.start or not entry.end:
        return set()
    values = ir.convenience.create_value_mapping(graph)

    def named(names: tuple[str, ...], default: Iterable[ir.Value]) -> list[ir.Value]:
        return list(default) if EVERY in names else [values[n] for n in names if n in values]

    first = [user for value in named(entry.start, graph.inputs) for user in value.consumers()]
    last = [node for value in named(entry.end, graph.outputs) if (node := value.producer())]
    return _reach(first, ir.Node.successors) & _reach(last, ir.Node.predecessors)


def _reach(nodes: list[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    reached: set[ir.Node] = set()
    while nodes:
        node = nodes.pop()
        if node not in reached:
            reached.add(node)
            nodes.extend(step(node))
    return reached
