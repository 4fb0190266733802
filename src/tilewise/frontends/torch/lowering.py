"""What one ATen op is in Tilewise's ops: the table of rules, and what a rule is written with.

A rule takes a `Site`, then the op's arguments in the order of its schema. Tensors and symbolic
numbers are traced values. It raises `UnsupportedError` for a case that PyTorch should keep.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.ir.dtypes import BOOL, FLOAT32, FLOATS, HALVES, INTEGERS, DType, carrier
from tilewise.ops.along.rows import to
from tilewise.ops.conversions import cast
from tilewise.ops.traced import Traced, as_traced

Rule: TypeAlias = Callable[..., Any]
# None stands for a symbolic size.
Sizes: TypeAlias = tuple[int | None, ...]

# By an op's name, as "aten.sum", or an overload's, as "aten.max.dim", which goes first.
RULES: dict[str, Rule] = {}
# The ops whose result is a view of their operand.
VIEWS: set[str] = set()
# The ops that only move data. PyTorch does them as quickly, unless they are fused with others.
COPIES: set[str] = set()
# The ops that take indices, whose rules return a `Checked`.
CHECKING: set[str] = set()


class Checked(NamedTuple):
    value: Any
    # One bool: whether eager would raise an error for an index.
    is_bad: Traced


class Site(NamedTuple):
    """One use of an op, as the graph types it."""

    # The dtype of the op's first result.
    dtype: DType
    # What PyTorch converts the operands to.
    common: DType
    # The shape of each argument that is a tensor.
    shapes: tuple[Sizes | None, ...]

    def rank(self, place: int = 0) -> int:
        return len(self.shapes[place] or ())

    def load(self, x: Any) -> Traced:
        """An operand in the common dtype. As in eager, that rounds a scalar to 16 bits too."""
        return convert(x, self.common)

    def load_factor(self, x: Any) -> Traced:
        """The second operand of `mul` or `div`. Eager keeps it in float32 if it is one number."""
        is_one_number = all(size == 1 for size in self.shapes[1] or ())
        if self.common in HALVES and is_one_number:
            return to(convert(x, FLOAT32), self.common)
        return self.load(x)


def rounded(number: float, dtype: DType) -> float:
    """A Python number in a float dtype. PyTorch goes to 16 bits by way of float32."""
    with np.errstate(over="ignore"):
        return float(np.array(float(number), carrier(dtype)).astype(dtype))


def convert(x: Any, dtype: DType) -> Traced:
    """Convert to a dtype, as `Tensor.to` does."""
    value = as_traced(x)
    if value.dtype in FLOATS and dtype in INTEGERS:
        raise UnsupportedError("out of range, PyTorch's result depends on the processor")
    if value.dtype == dtype:
        return Traced(value.node)
    if value.weak and dtype not in (BOOL, *HALVES):
        return to(value, dtype)
    if dtype in HALVES and not isinstance(x, Traced):
        # It stays a constant, which ops such as pow have quicker forms for.
        return to(as_traced(rounded(x, dtype)), dtype)
    return cast(cast(value, FLOAT32) if dtype in HALVES else value, dtype)


def rule(*names: str, kind: set[str] | None = None) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in names:
            full = name if name.startswith("prims.") else f"aten.{name}"
            RULES[full] = function
            if kind is not None:
                kind.add(full)
        return function

    return register


def rule_name(target: Any) -> str | None:
    overload = str(target)
    return next((name for name in (overload, overload.rpartition(".")[0]) if name in RULES), None)


def op_name(target: Any) -> str:
    name = str(getattr(target, "overloadpacket", None) or target.__name__)
    return name.removeprefix("aten.")


def constant(value: Any, what: str) -> Any:
    if isinstance(value, Traced):
        raise UnsupportedError(f"its {what} is not a constant")
    return value
