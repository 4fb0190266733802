"""The JSON values that the writer and the readers share: call patterns, arrays and graphs."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.axes import Along
from tilewise.ir.dtypes import Array, as_dtype, unsigned_like
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, input_node


class CallPattern(NamedTuple):
    """A way to call a function: how many arguments go by position, and the others' names."""

    positional: int
    keywords: tuple[str, ...]


def pattern_of(saved: dict[str, Any]) -> CallPattern:
    return CallPattern(saved["positional"], tuple(saved["keywords"]))


def usual_pattern(
    parameters: Sequence[str | None], pattern: CallPattern
) -> tuple[CallPattern, list[int]]:
    """The same call with the fewest keywords, sorted, and where each of its values was."""
    places = {name: pattern.positional + place for place, name in enumerate(pattern.keywords)}
    order = list(range(pattern.positional))
    for name in parameters[pattern.positional :]:
        if name not in places:
            break
        order.append(places.pop(name))
    keywords = tuple(sorted(places))
    return CallPattern(len(order), keywords), [*order, *(places[name] for name in keywords)]


def encode_array(array: Array) -> dict[str, Any]:
    dtype = as_dtype(array.dtype)
    data = array.astype(dtype).view(unsigned_like(dtype)).astype(f"<u{dtype.itemsize}").tobytes()
    return {"dtype": dtype.name, "shape": array.shape, "data": base64.b64encode(data).decode()}


def decode_array(saved: dict[str, Any]) -> Array:
    dtype = as_dtype(saved["dtype"])
    words = np.frombuffer(base64.b64decode(saved["data"]), f"<u{dtype.itemsize}")
    return words.astype(unsigned_like(dtype)).view(dtype).reshape(saved["shape"])


def encode_graph(traced_function: TracedFunction, pattern: CallPattern) -> dict[str, Any]:
    graph = traced_function.graph
    numbers = {node: number for number, node in enumerate(graph.inputs)}
    nodes = []
    for node in graph.nodes:
        if node not in numbers:
            nodes.append(
                [
                    node.op,
                    node.dtype.name,
                    [numbers[operand] for operand in node.args],
                    node.attribute,
                ]
            )
            numbers[node] = len(numbers)
    return {
        **pattern._asdict(),
        "operands": [[operand.dtype.name, operand.weak] for operand in traced_function.operands],
        "nodes": nodes,
        "results": [numbers[node] for node in graph.outputs],
        "returns_tuple": traced_function.returns_tuple,
        **({"updates": traced_function.updates} if traced_function.updates else {}),
    }


def decode_graph(saved: dict[str, Any]) -> Graph:
    inputs = [
        input_node(place, as_dtype(operand[0])) for place, operand in enumerate(saved["operands"])
    ]
    nodes = list(inputs)
    for op, dtype, args, attribute in saved["nodes"]:
        if isinstance(attribute, list):
            axes, *rest = attribute
            attribute = Along(None if axes is None else tuple(axes), *rest)
        nodes.append(Node(op, as_dtype(dtype), tuple(nodes[number] for number in args), attribute))
    return Graph(tuple(inputs), tuple(nodes[number] for number in saved["results"]))
