"""Some of a kernel's outputs, as a kernel of just the arguments that they need."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tilewise.ir.graph import positions, subgraph
from tilewise.runtime.signature import Signature


def shaping_inputs(signature: Signature, output: int) -> tuple[int, ...]:
    """The arguments that an output depends on, or for a constant all of them."""
    graph = signature.graph
    return positions(graph.sources[graph.outputs[output]]) or tuple(range(len(graph.inputs)))


@lru_cache(maxsize=256)
def restrict(signature: Signature, outputs: tuple[int, ...]) -> tuple[Signature, list[int]]:
    """A signature that returns a tuple of these outputs, and the arguments that it takes."""
    inputs = sorted({place for output in outputs for place in shaping_inputs(signature, output)})
    graph = subgraph(
        [signature.graph.inputs[place] for place in inputs],
        [signature.graph.outputs[output] for output in outputs],
    )
    operands = [signature.operands[place] for place in inputs]
    return Signature(operands, graph, True, signature.precision), inputs


def group_by_shape(shapes: Iterable[tuple[int, Any]]) -> list[tuple[Any, tuple[int, ...]]]:
    """Each distinct shape of (output, shape) pairs, with its outputs."""
    # No dictionary: the symbolic sizes of torch.compile can be compared, but not hashed.
    distinct: list[Any] = []
    groups: list[list[int]] = []
    for output, shape in shapes:
        if shape not in distinct:
            distinct.append(shape)
            groups.append([])
        groups[distinct.index(shape)].append(output)
    return list(zip(distinct, map(tuple, groups), strict=True))
