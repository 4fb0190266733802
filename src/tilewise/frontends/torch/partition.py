"""Cutting the joint graph into a forward and a backward one.

PyTorch's partitioner saves little and computes the rest again. That is wrong for random numbers,
and for values that come from a tensor which is updated before the backward pass. On a CPU it is
also slow for transcendental functions.
"""

from collections.abc import Sequence
from functools import partial
from itertools import filterfalse
from typing import Any

import torch

from tilewise.frontends.torch.costs import worth_saving
from tilewise.frontends.torch.memory import base_of
from tilewise.frontends.torch.program import value_of
from tilewise.interop.torch import compat

aten = torch.ops.aten


def partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
    _drop_detaches(joint)
    safe = _saved_as_they_are(joint, options.get("static_lifetime_input_indices") or ())
    for node in worth_saving(filterfalse(compat.is_backward, joint.graph.nodes)):
        if compat.may_choose_to_save(node):
            compat.forbid_recomputing(node)
    cut = partial(compat.min_cut, joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    forward, backward = cut()
    if any(map(_is_a_forward_draw, backward.graph.nodes)):  # Under a small memory budget.
        for node in filter(_is_a_forward_draw, joint.graph.nodes):
            compat.checkpoint(node)
        forward, backward = cut()
    _copy_what_may_change(forward, num_fwd_outputs, safe)
    return forward, backward


def _drop_detaches(joint: Any) -> None:
    """Autograd detaches what it saves, and the partitioner would then never compute that again."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        if all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.graph.erase_node(node)
    joint.recompile()


def _is_a_forward_draw(node: Any) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and not compat.is_backward(node)


def _saved_as_they_are(joint: Any, parameters: Sequence[int]) -> set[str]:
    """The names of the nodes that the backward pass may read without a copy.

    Eager saves some of them too, and so forbids their update. The others are arguments that take
    a gradient and are no parameters: activations, whose copies would cost every model time.
    """
    read: set[Any] = set()
    seen = set()
    waiting = list(filter(compat.is_backward, joint.graph.nodes))
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            read.update(map(base_of, node.all_input_nodes))
            waiting += filter(compat.is_checkpointed, node.all_input_nodes)
    arguments = joint.graph.find_nodes(op="placeholder")
    activations = set(compat.arguments_with_gradients(joint)) - {arguments[n] for n in parameters}
    # A custom backward pass may update an argument, and then needs the tensor itself.
    written = {node.args[0] for node in seen if compat.mutates(node.target)}
    updated = {node.args[0] for node in joint.graph.nodes if compat.mutates(node.target)}
    kept = (read | activations) - {*compat.updated_arguments(joint), *updated} | written
    return {node.name for node in kept}


def _copy_what_may_change(forward: Any, result_count: int, safe: set[str]) -> None:
    """Save a copy of each argument and result that the caller, or the graph itself, may update."""
    graph = forward.graph
    output = graph.output_node()
    results, saved = list(output.args[0][:result_count]), list(output.args[0][result_count:])
    shared = {base_of(node) for node in results if isinstance(node, torch.fx.Node)}
    shared.update(graph.find_nodes(op="placeholder"))
    updates = {node.args[0]: node for node in reversed(graph.nodes) if compat.mutates(node.target)}
    for place, node in enumerate(saved):
        tensor, base = value_of(node), base_of(node)
        if isinstance(tensor, torch.Tensor) and base in shared and base.name not in safe:
            with graph.inserting_before(updates.get(base, output)):
                saved[place] = _copy_of(graph, node)
    output.args = ((*results, *saved),)
    forward.recompile()


def _copy_of(graph: Any, node: Any) -> Any:
    """A node that copies a tensor with its strides, on which the backward graph's views rely."""
    tensor = value_of(node)
    with tensor.fake_mode:
        is_dense = tensor.layout != torch.strided or _same_strides(tensor.clone(), tensor)
    copy = graph.call_function(aten.clone.default if is_dense else _copy_with_gaps, (node,))
    copy.meta.update(node.meta)
    if tensor.layout == torch.strided:
        with tensor.fake_mode:
            copy.meta["val"] = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
    return copy


def _same_strides(first: Any, second: Any) -> bool:
    return str(first.stride()) == str(second.stride())


def _copy_with_gaps(tensor: Any) -> Any:
    shape, strides = tensor.shape, tensor.stride()
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = tensor.as_strided([last + 1 if tensor.numel() else 0], [1])
    return memory.clone().as_strided(shape, strides)
