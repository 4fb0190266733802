"""Hoisting: work that depends only on broadcast operands is done once, on their own shape."""

from typing import NamedTuple

from tilewise.ir.graph import Graph, positions, subgraph
from tilewise.passes.split import worthwhile_frontier


class Hoisted(NamedTuple):
    # Takes the inputs at `early_inputs`.
    early: Graph
    early_inputs: tuple[int, ...]
    # Takes the original inputs, then the early graph's outputs.
    late: Graph


def hoist(graph: Graph, small: int, scalars: int) -> Hoisted | None:
    """Split off what depends on the `small` inputs alone. Both arguments are masks of positions.

    Work on scalars alone stays: a back end does it once, outside its loop.
    """
    sources = graph.sources
    frontier = worthwhile_frontier(graph, lambda node: not sources[node] & ~small)
    frontier = [node for node in frontier if sources[node] & ~scalars]
    if not frontier:
        return None
    needed = 0
    for node in frontier:
        needed |= sources[node]
    early_inputs = positions(needed)
    return Hoisted(
        subgraph([graph.inputs[position] for position in early_inputs], frontier),
        early_inputs,
        subgraph([*graph.inputs, *frontier], graph.outputs),
    )
