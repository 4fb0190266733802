"""Whether a kernel would be quicker than PyTorch's own ops, and a saved tensor than a kernel.

The costs are fixed numbers, so that the choice, and with it the bits, don't depend on a clock. Two
ops or more always gain by a kernel, which saves a pass over memory and a call for each.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilewise.frontends.torch.lowering import COPIES, VIEWS, op_name, rule_name
from tilewise.frontends.torch.memory import PRODUCTS, SCATTERS, element_count, is_contiguous
from tilewise.frontends.torch.program import value_of
from tilewise.frontends.torch.running import hints_of, why_not_tensor
from tilewise.ops.registry import Precision

aten = torch.ops.aten

ONLY_A_COPY, SLOWER = "only a copy", "PyTorch is quicker"

_KERNEL_CALL = 1000
# A kernel ends each sum with some work, which only a small matrix can afford for fewer terms.
_LEAST_TERMS, _SMALL_MATRIX = 256, 2**13


class _Cost(NamedTuple):
    """Nanoseconds on contiguous float32, as measured on one thread of a Zen 5."""

    # Of a call of PyTorch's op, and then for each element.
    call: float
    theirs: float
    ours: Mapping[Precision, float]
    # Whether these are the costs of a node's form of the op.
    holds_for: Callable[[Any], bool]


def _is_along_rows(node: Any) -> bool:
    rank = value_of(node.args[0]).ndim
    dims = node.args[1] if len(node.args) > 1 else None
    return not dims or any(dim in (-1, rank - 1) for dim in dims)


# PyTorch's loops for these are less accurate than ours, and quicker. Its others are no quicker.
_SUM = _Cost(1400, 0.043, {"high": 0.055, "fast": 0.05}, _is_along_rows)
_COSTS = {
    aten.gelu.default: _Cost(
        5600,
        0.2,
        {"high": 0.4, "fast": 0.27},
        lambda node: node.kwargs.get("approximate", "none") == "none",
    ),
    aten.sum.default: _SUM,
    aten.sum.dim_IntList: _SUM,
}


# These take longer than a store and a load, while all their results stay in a last-level cache.
_TRANSCENDENTAL = (
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "erfc", "lgamma"),
    *("atan2", "gelu", "silu", "mish", "softplus"),
)
_MOST_SAVED_BYTES = 2**24


def worth_saving(forward: Iterable[Any]) -> list[Any]:
    """The nodes that the backward pass had better not compute again."""
    calls = (node for node in forward if hasattr(node.target, "overloadpacket"))
    nodes = [node for node in calls if op_name(node.target) in _TRANSCENDENTAL]
    nodes = [node for node in nodes if not why_not_tensor(value_of(node))]
    size = sum(element_count(node) * value_of(node).itemsize for node in nodes)
    return nodes if size <= _MOST_SAVED_BYTES else []


def is_for_blas(node: Any) -> bool:
    """Whether it is a matrix product, other than one row by weights that lie as `Linear`'s do.

    That one only reads the weights, as a kernel does no slower, and its neighbours join it.
    """
    if node.target not in PRODUCTS:
        return False
    row, matrix = map(value_of, node.args[-2:])
    if any(map(why_not_tensor, (row, matrix))) or str(row.shape[-2]) != "1":
        return True
    terms, step = hints_of((row.shape[-1], matrix.stride(-2)))
    is_short = terms < _LEAST_TERMS and element_count(node.args[-1]) > _SMALL_MATRIX
    return bool(step != 1 or is_short)


def why_not_worth_it(members: Sequence[Any], precision: Precision) -> str | None:
    ops = [node for node in members if node.target is not operator.getitem]
    ops = [node for node in ops if rule_name(node.target) not in VIEWS]
    if all(rule_name(node.target) in COPIES for node in ops):
        # PyTorch would copy all of the argument twice, where a kernel stores the part alone.
        is_update = any(node.target is aten.copy_.default for node in ops)
        return None if is_update and any(node.target in SCATTERS for node in ops) else ONLY_A_COPY
    return SLOWER if len(ops) == 1 and _is_slower(ops[0], precision) else None


def _is_slower(node: Any, precision: Precision) -> bool:
    cost = _COSTS.get(node.target)
    if cost is None or precision not in cost.ours or not cost.holds_for(node):
        return False
    operand = value_of(node.args[0])
    if not is_contiguous(operand) or {operand.dtype, value_of(node).dtype} != {torch.float32}:
        return False
    count = element_count(node.args[0])
    return bool(cost.call + count * cost.theirs < _KERNEL_CALL + count * cost.ours[precision])
