"""Whether a node of PyTorch's graph can be part of a kernel, and if not, why."""

from collections.abc import Container
from typing import Any

import torch

from tilewise._errors import TilewiseError
from tilewise.frontends.torch.costs import is_for_blas
from tilewise.frontends.torch.lowering import VIEWS, rule_name
from tilewise.frontends.torch.memory import SCATTERS, is_dense
from tilewise.frontends.torch.program import (
    SYMBOLS,
    as_tuple,
    program_of,
    value_of,
)
from tilewise.frontends.torch.rehearsal import rehearse
from tilewise.frontends.torch.running import hints_of, why_not_tensor
from tilewise.frontends.torch.writing import Writer
from tilewise.interop.torch import compat

# No kernel for the op at all, which needs no more words in the log.
NO_RULE = ""
_OTHER_SHAPE = "its shape is not NumPy's"


def _why_not_value(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        return why_not_tensor(value)
    if not isinstance(value, (int, float, *SYMBOLS)):
        return "not a tensor or a number"
    return "a number depends on the data" if hints_of([value]) == (None,) else None


def _is_only_stored(node: Any) -> bool:
    """Whether it is just the new value of some part of a tensor, whose gaps it then has too."""
    return all(
        (user.target in SCATTERS or user.target is torch.ops.aten.copy_.default)
        and user.args[0] is not node
        for user in node.users
    )


class Admission:
    def __init__(self, writer: Writer, updates: Container[Any]) -> None:
        self._writer, self._updates = writer, updates
        self._verdicts: dict[str, str | None] = {}

    def why_not(self, node: Any) -> str | None:
        if node.op != "call_function":
            return NO_RULE
        if (name := rule_name(node.target)) is None or is_for_blas(node):
            # For such a tensor it has not been decomposed into ops that have rules.
            tensors = [
                value for value in map(value_of, node.all_input_nodes) if torch.is_tensor(value)
            ]
            return next(filter(None, map(why_not_tensor, tensors)), NO_RULE)
        results = as_tuple(value_of(node))
        for value in (*map(value_of, node.all_input_nodes), *results):
            if reason := _why_not_value(value):
                return reason
        is_update = node in self._updates
        if node.kwargs.get("pin_memory") or (compat.mutates(node.target) and not is_update):
            return "it does more than compute"
        if name not in VIEWS and not is_update:
            if not (all(map(is_dense, results)) or _is_only_stored(node)):
                return "its result is not dense"
            if not all(map(self._writer.knows_layout, results)):
                return "its result's size does not follow from the arguments'"
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
        if rehearse(node.target, args, kwargs).may_raise:
            return "PyTorch may raise an error for it"
        program, inputs = program_of([node], [node])
        values = list(map(value_of, inputs))
        shapes = [
            hints_of(getattr(value, "shape", ())) for value in values[: len(program.operands)]
        ]
        numbers = hints_of(values[len(program.operands) :])
        sizes = [None if number > 0 else number for number in numbers]
        shapes += [(number,) if number > 0 else () for number in numbers]
        wanted = [hints_of(result.shape) for result in results]
        # A model's layers repeat, so most nodes have been tried.
        if (key := repr((program, shapes, sizes, wanted))) not in self._verdicts:
            try:
                found = program.traced_function(sizes, "high").result_shapes(shapes)
                self._verdicts[key] = None if found[: len(wanted)] == wanted else _OTHER_SHAPE
            except TilewiseError as error:
                self._verdicts[key] = str(error).rstrip(".")
        return self._verdicts[key]
