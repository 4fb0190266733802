"""Which stretches of a loop's body only some lanes need, because a `where` discards the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewise.ir.dtypes import FLOATS
from tilewise.ir.graph import Graph, topological_order
from tilewise.ir.node import CONSTANT, INPUT, Node
from tilewise.ir.primitives import MASK, Primitive
from tilewise.passes.split import cost

# In primitives. A cheaper stretch saves less than a mispredicted branch costs.
_WORTH_SKIPPING = 12
# Of nested conditions, so many of the innermost are tested.
_MOST_TESTS = 4
_SKIPPABLE = {INPUT, *Primitive} - {Primitive.FETCH}


class Test(NamedTuple):
    condition: Node
    value: bool


Tests: TypeAlias = tuple[Test, ...]


class Masked(NamedTuple):
    """A stretch on which no output depends in a lane that fails one of the tests."""

    body: "Body"
    tests: Tests
    # The nodes that are read after it.
    results: Sequence[Node]


Body: TypeAlias = Sequence[Node | Masked]


def masked_body(graph: Graph, order: Sequence[Node]) -> Body:
    """The nodes of `order`, as nearly in that order as can be. All others are known already."""
    tests = _tests_of(graph)
    if not any(tests.values()):
        return order
    return _nested(order, graph.outputs, tests, 0)


def _is_always_run(node: Node) -> bool:
    """A fetch or an integer division would trap on what a skipped stretch leaves as operands."""
    return node.op not in _SKIPPABLE or (node.op == Primitive.DIVIDE and node.dtype not in FLOATS)


def _tests_of(graph: Graph) -> dict[Node, Tests]:
    """For each node, the tests that lie on every way from it to an output, the outermost first."""
    tests: dict[Node, Tests] = dict.fromkeys(graph.outputs, ())
    for node in reversed(graph.nodes):
        if _is_always_run(node):
            tests[node] = ()
        is_mask = node.op == Primitive.SELECT and node.attribute == MASK
        for place, arg in enumerate(node.args):
            own = tests[node]
            if is_mask and place and (test := Test(node.args[0], place == 1)) not in own:
                own = (*own, test)[-_MOST_TESTS:]
            tests[arg] = tuple(test for test in tests.get(arg, own) if test in own)
    return tests


def _is_costly(items: Iterable[Node | Masked]) -> bool:
    return sum(cost(item) for item in items if isinstance(item, Node)) >= _WORTH_SKIPPING


def _nested(
    order: Sequence[Node], results: Sequence[Node], tests: Mapping[Node, Tests], depth: int
) -> Body:
    """The body for nodes that have their first `depth` tests in common."""
    places = {node: place for place, node in enumerate(order)}
    needs = {
        node: [
            one for one in (*(test.condition for test in tests[node]), *node.args) if one in places
        ]
        for node in order
    }
    masks = {node: tests[node][: depth + 1] for node in order if len(tests[node]) > depth}
    # A run is one vertex, for which its last node stands.
    runs = {nodes[-1]: nodes for nodes in _runs(needs, masks)}
    if not runs:
        return order
    heads = {node: head for head, nodes in runs.items() for node in nodes}

    def vertices(nodes: Iterable[Node]) -> list[Node]:
        found = {heads.get(node, node) for node in nodes if node in places}
        return sorted(found, key=places.__getitem__)

    def arguments(vertex: Node) -> list[Node]:
        return vertices(arg for node in runs.get(vertex, [vertex]) for arg in needs[node])

    read = {arg for node in order for arg in needs[node] if heads.get(arg) is not heads.get(node)}
    read.update(results)
    body: list[Node | Masked] = []
    for vertex in topological_order(vertices(results), arguments=arguments):
        if vertex not in runs:
            body.append(vertex)
            continue
        own = [node for node in runs[vertex] if node in read]
        inner = _nested(runs[vertex], own, tests, depth + 1)
        # An inner stretch makes the outer tests too.
        body += [Masked(inner, masks[vertex], own)] if _is_costly(inner) else inner
    return body


def _runs(needs: Mapping[Node, Sequence[Node]], masks: Mapping[Node, Tests]) -> list[list[Node]]:
    """The costly runs of nodes under one mask. A way that leaves a run never comes back to it."""
    # The most runs that are left on any way from a node to a result.
    exits: Counter[Node] = Counter()
    for node in reversed(topological_order(needs, arguments=needs.__getitem__)):
        for arg in needs[node]:
            leaves = arg in masks and masks[arg] != masks.get(node)
            exits[arg] = max(exits[arg], exits[node] + leaves)
    runs: dict[tuple[Tests, int], list[Node]] = defaultdict(list)
    for node in needs:
        if node in masks and node.op != CONSTANT:
            runs[masks[node], exits[node]].append(node)
    return list(filter(_is_costly, runs.values()))
