"""Attention on keys and values that several heads share, without a copy for each head."""

from typing import Any

import torch

from tilewise.frontends.torch.program import value_of

aten = torch.ops.aten

# From the repeated heads back to the shared ones, as `repeat_interleave` and models write it.
_REPEATING = (
    (aten._unsafe_view.default, aten.view.default),
    (aten.clone.default,),
    (aten.expand.default,),
    (aten.unsqueeze.default,),
)


def share_heads(graph: Any) -> None:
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
