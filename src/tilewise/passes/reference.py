"""A graph's mathematical meaning, from its ops' references and not from their expansions."""

from collections.abc import Callable, Sequence

import numpy as np

from tilewise.ir.dtypes import FLOAT64, FLOATS, INTEGERS, Array, DType
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, INPUT, Node, constant_value
from tilewise.ops.registry import OPS
from tilewise.ops.traced import CAST, PROMOTE, REINTERPRET

_TO_WHOLE: dict[str, Callable[[Array], Array]] = {
    "rint": np.rint,
    "round": lambda x: np.trunc(x) + np.trunc(2 * np.fmod(x, 1)),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}


def evaluate_reference(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of a graph of ops, with every float held in float64 and never rounded."""
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            args = [values[arg] for arg in node.args]
            if node.op == INPUT:
                result = arrays[node.attribute]
            elif node.op == CONSTANT:
                result = constant_value(node)
            elif node.op == CAST and node.dtype in INTEGERS and node.args[0].dtype in FLOATS:
                result = _saturated(_TO_WHOLE[node.attribute](args[0]), node.dtype)
            elif node.op in (CAST, PROMOTE):
                result = args[0]
            elif node.op == REINTERPRET:
                result = args[0].astype(node.args[0].dtype).view(node.dtype)
            else:
                result = OPS[node.op].reference(*args)
            values[node] = np.asarray(result).astype(
                FLOAT64 if node.dtype in FLOATS else node.dtype
            )
    return [values[output] for output in graph.outputs]


def _saturated(whole: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    in_range = np.maximum(np.nan_to_num(whole), limits.min).astype(dtype)
    return np.asarray(np.where(whole >= float(limits.max), limits.max, in_range), dtype)
