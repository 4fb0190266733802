"""Patterns of ATen ops that have a quicker form with the same meaning."""

from typing import Any

import torch

from tilewise.frontends.torch.memory import is_contiguous
from tilewise.frontends.torch.program import value_of
from tilewise.frontends.torch.running import why_not_tensor

aten = torch.ops.aten

# From the repeated heads back to the shared ones, as `repeat_interleave` and models write it.
_REPEATING = (
    (aten._unsafe_view.default, aten.view.default),
    (aten.clone.default,),
    (aten.expand.default,),
    (aten.unsqueeze.default,),
)


def rewrite(graph: Any, is_inference: bool) -> None:
    if is_inference:
        _share_heads(graph)
    _reshape_where_strided(graph)
    _pick_where_summed(graph)
    _sum_before_reshaping(graph)


def _reshape_where_strided(graph: Any) -> None:
    """Some of PyTorch's decompositions write a plain reshape as `as_strided`."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        tensors = value_of(node.args[0]), value_of(node)
        if not any(map(why_not_tensor, tensors)) and all(map(is_contiguous, tensors)):
            sizes = [(str(tensor.numel()), str(tensor.storage_offset())) for tensor in tensors]
            if sizes[0] == sizes[1] and sizes[0][1] == "0":
                node.target, node.args, node.kwargs = aten.view.default, node.args[:2], {}


def _call(graph: Any, op: Any, *args: Any) -> Any:
    node = graph.call_function(op, args)
    with value_of(args[0]).fake_mode:
        node.meta["val"] = op(*map(value_of, args))
    return node


def _sum_before_reshaping(graph: Any) -> None:
    """A bias's gradient sums a matrix. In its source's shape, it shares that one's loop."""
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        view = total.args[0]
        if view.target is not aten.view.default or total.args[1:] != ([0], True) or total.kwargs:
            continue
        source, matrix = value_of(view.args[0]), value_of(view)
        if why_not_tensor(source) or matrix.ndim != 2 or source.ndim <= 2:
            continue
        if str(source.shape[-1]) == str(matrix.shape[-1]):
            with graph.inserting_before(total):
                row = _call(graph, total.target, view.args[0], list(range(source.ndim - 1)))
                total.replace_all_uses_with(_call(graph, aten.unsqueeze.default, row, 0))
            graph.erase_node(total)


def _pick_where_summed(graph: Any) -> None:
    """Cross-entropy's backward pass sums rows that are zero, except at their targets."""
    for rows in graph.find_nodes(op="call_function", target=aten.nll_loss_backward.default):
        gradient, target = value_of(rows), rows.args[2]
        if why_not_tensor(gradient) or gradient.ndim != 2 or not isinstance(gradient.shape[1], int):
            continue
        for total in [user for user in rows.users if user.target is aten.sum.dim_IntList]:
            is_plain = total.args[1:] in (([1], True), ([-1], True)) and not total.kwargs
            if is_plain and value_of(target).dtype == torch.int64:
                with graph.inserting_before(total):
                    known = _call(graph, aten.clamp.default, target, 0, gradient.shape[1] - 1)
                    places = _call(graph, aten.unsqueeze.default, known, 1)
                    total.replace_all_uses_with(_call(graph, aten.gather.default, rows, 1, places))
                graph.erase_node(total)


def _share_heads(graph: Any) -> None:
    """PyTorch's kernel does the repeating itself, if it gets fewer heads than the queries have."""
    attention = aten._scaled_dot_product_flash_attention_for_cpu.default
    for node in graph.find_nodes(op="call_function", target=attention):
        query, *repeated = node.args[:3]
        keys, values = map(_repetition, repeated)
        if keys and values and str(value_of(keys[-1]).shape) == str(value_of(values[-1]).shape):
            node.args = (query, keys[-1], values[-1], *node.args[3:])
            for step in dict.fromkeys((*keys[:-1], *values[:-1])):
                if not step.users:
                    graph.erase_node(step)


def _repetition(node: Any) -> list[Any]:
    """The nodes that repeat each head of a tensor, and last that tensor. Or none."""
    steps = [node]
    for targets in _REPEATING:
        if steps[-1].target not in targets:
            return []
        steps.append(steps[-1].args[0])
    merged, _, spread, single, shared = (list(map(str, value_of(step).shape)) for step in steps)
    fits = (
        len(shared) == len(merged) == 4
        and single == [*shared[:2], "1", *shared[2:]]
        and [*spread[:2], *spread[3:]] == shared
        and [merged[0], *merged[2:]] == [shared[0], *shared[2:]]
    )
    return steps if fits and str(value_of(steps[-1]).stride(-1)) == "1" else []
