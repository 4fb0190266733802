"""The nodes of a model's main graph that work on its data, and what each reads."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from tilewise.frontends.onnx.loader import true_inputs
from tilewise.frontends.onnx.nodes import subgraphs
from tilewise.npu.graph.constants import Folding
from tilewise.npu.graph.values import operands


def with_bodies(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for body in subgraphs(node):
        yield from body.all_nodes()


def values_read(node: ir.Node) -> list[ir.Value]:
    """Its operands, and what its bodies take from the graph around it."""
    read = [value for member in with_bodies(node) for value in operands(member)]
    return [value for value in dict.fromkeys(read) if value.graph is node.graph]


class Dataflow:
    """Nodes that only compute constants are left out: each stage that needs one gets a copy."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.folding = model, Folding(model)
        self.inputs = true_inputs(model)
        self.reads: dict[ir.Node, list[ir.Value]] = {}
        self.readers: dict[ir.Value, list[ir.Node]] = {value: [] for value in self.inputs}
        for node in model.graph:
            read = [value for value in values_read(node) if value in self.readers]
            is_output = any(value.is_graph_output() for value in node.outputs)
            if read or is_output or not self.folding.folds(node):
                self.reads[node] = read
                self.readers.update((value, []) for value in node.outputs)
                for value in read:
                    self.readers[value].append(node)
        self.nodes = list(self.reads)

    def before(self, node: ir.Node) -> list[ir.Node]:
        return [source for value in self.reads[node] if (source := value.producer()) is not None]

    def after(self, node: ir.Node) -> list[ir.Node]:
        return [reader for value in node.outputs for reader in self.readers[value]]

    def upstream(self, nodes: Iterable[ir.Node]) -> set[ir.Node]:
        """These nodes, and all that they depend on."""
        return _reach(nodes, self.before)

    def downstream(self, nodes: Iterable[ir.Node]) -> set[ir.Node]:
        return _reach(nodes, self.after)


def _reach(nodes: Iterable[ir.Node], step: Callable[[ir.Node], list[ir.Node]]) -> set[ir.Node]:
    reached, waiting = set[ir.Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.add(node)
            waiting += step(node)
    return reached
