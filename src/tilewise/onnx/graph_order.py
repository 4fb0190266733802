"""The nodes that a model's outputs need, flattened and in an order that can be run."""

import graphlib

import onnx
import onnx.inliner

from tilewise._errors import BadValueError
from tilewise.onnx.model_file import inlined_size
from tilewise.onnx.steps import node_label

MAX_KERNEL_NODES = 20_000


def needed_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Local functions are inlined. Each node comes after those that compute its inputs."""
    size = inlined_size(model)
    if size > MAX_KERNEL_NODES:
        raise BadValueError(
            f"The model has {size:,} nodes, over the limit of {MAX_KERNEL_NODES:,} for one kernel. "
            "Split it with onnx.utils.extract_model."
        )
    graph = _inline(model).graph if model.functions else model.graph
    nodes = list(graph.node)
    producers = _producers(graph)
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    pending = [producers[info.name] for info in graph.output if info.name in producers]
    reached = set()
    while pending:
        index = pending.pop()
        if index not in reached:
            reached.add(index)
            sources = [producers[name] for name in nodes[index].input if name in producers]
            sorter.add(index, *sources)
            pending.extend(sources)
    try:
        return [nodes[index] for index in sorter.static_order()]
    except graphlib.CycleError as error:
        raise BadValueError(
            f"{node_label(nodes[error.args[1][0]])} depends on its own result. "
            "Export the model again."
        ) from None


def _producers(graph: onnx.GraphProto) -> dict[str, int]:
    given = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    producers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise BadValueError(
                    f"{node_label(node)} defines '{name}' a second time. Give it another name."
                )
            producers[name] = index
    return producers


def _inline(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise BadValueError(
            f"The model's local functions can't be inlined ({error}). Export it without them."
        ) from None
