"""Graphs of nodes, and walks over them. Nothing here recurses, so depth is no limit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter, or_
from typing import TypeVar

from tilewise.ir.lazy import lazy
from tilewise.ir.node import INPUT, Node, input_node

_Vertex = TypeVar("_Vertex")


@dataclass(frozen=True)
class Graph:
    """A function from inputs to outputs. Each input node's attribute is its position."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @lazy
    def nodes(self) -> tuple[Node, ...]:
        """Every node that an output needs, each after its arguments."""
        return tuple(topological_order(self.outputs))

    @lazy
    def sources(self) -> Mapping[Node, int]:
        """For each node, a bit mask of the input positions that it depends on."""
        masks: dict[Node, int] = {}
        for node in self.nodes:
            mask = 1 << node.attribute if node.op == INPUT else 0
            for arg in node.args:
                mask |= masks[arg]
            masks[node] = mask
        return masks

    def rewrite(self, rule: Callable[[Node, tuple[Node, ...]], Node]) -> "Graph":
        """Replace each node by `rule(node, its rewritten arguments)`."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = rule(node, tuple(new[arg] for arg in node.args))
        return Graph(self.inputs, tuple(new[output] for output in self.outputs))

    def needs(self, outputs: Iterable[int]) -> int:
        """A mask of the inputs that the outputs at these positions depend on."""
        return reduce(or_, (self.sources[self.outputs[output]] for output in outputs), 0)

    def part(self, inputs: Sequence[int], outputs: Sequence[int]) -> "Graph":
        """The graph between the inputs and the outputs at these ascending positions."""
        if (len(inputs), tuple(outputs)) == (len(self.inputs), tuple(range(len(self.outputs)))):
            return self
        return subgraph(
            [self.inputs[place] for place in inputs], [self.outputs[place] for place in outputs]
        )

    def applied_to(self, arguments: Sequence[Node]) -> tuple[Node, ...]:
        """The outputs, with these nodes in place of the inputs."""

        def place(node: Node, args: tuple[Node, ...]) -> Node:
            placed: Node = arguments[node.attribute] if node.op == INPUT else node.with_args(args)
            return placed

        return self.rewrite(place).outputs


def topological_order(
    roots: Iterable[_Vertex],
    known: Iterable[_Vertex] = (),
    arguments: Callable[[_Vertex], Sequence[_Vertex]] = attrgetter("args"),
) -> list[_Vertex]:
    """The nodes under `roots`, arguments first, stopping at and leaving out `known` ones."""
    order: list[_Vertex] = []
    seen = set(known)
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, arguments_done = stack.pop()
        if arguments_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(arguments(node)))
    return order


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    new = dict(replacements)
    for node in topological_order(roots, known=replacements):
        new[node] = node.with_args(tuple(new[arg] for arg in node.args))
    return tuple(new[root] for root in roots)


def subgraph(inputs: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    """The graph from any nodes to any later ones, its inputs numbered anew."""
    numbered = tuple(input_node(position, node.dtype) for position, node in enumerate(inputs))
    return Graph(numbered, substitute(outputs, dict(zip(inputs, numbered, strict=True))))


def side_by_side(graphs: Iterable[Graph]) -> Graph:
    """One graph with the inputs of each in turn, and likewise the outputs."""
    inputs: list[Node] = []
    outputs: list[Node] = []
    for graph in graphs:
        own = [
            input_node(place, node.dtype) for place, node in enumerate(graph.inputs, len(inputs))
        ]
        inputs += own
        outputs += graph.applied_to(own)
    return Graph(tuple(inputs), tuple(outputs))


def positions(mask: int) -> tuple[int, ...]:
    """The input positions in a mask of `Graph.sources`."""
    return tuple(position for position in range(mask.bit_length()) if mask >> position & 1)
