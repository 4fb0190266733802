"""Arithmetic on indices, as in np.arange and np.tril, gives another count, at no cost."""

from collections.abc import Sequence

from tilewise.ir.dtypes import INT32, INT64, Shape
from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.schedule.on_chip.program import count_behind
from tilewise.schedule.on_chip.windows import Window


def folded_count(op: str, args: Sequence[Node], extents: Shape) -> Window | None:
    """The window of the op's result, if that is a count within int32."""
    counts = [count.attribute for count in map(count_behind, args) if count]
    numbers = [arg for arg in args if arg.op == CONSTANT]
    is_integer = all(arg.dtype in (INT32, INT64) for arg in args)
    if not counts or len(counts) + len(numbers) < len(args) or not is_integer:
        return None
    # Each operand as its first value, and then its step along each axis.
    terms = [
        (count.attribute.offset, *count.attribute.strides)
        if (count := count_behind(arg))
        else (int(constant_value(arg)), *(0 for _ in extents))
        for arg in args
    ]
    if op in ("add", "subtract"):
        sign = 1 if op == "add" else -1
        first, *steps = (left + sign * right for left, right in zip(*terms, strict=True))
    elif op == "negative" or (op == "multiply" and numbers):
        factor = int(constant_value(numbers[0])) if numbers else -1
        first, *steps = (factor * term for term in (counts[0].offset, *counts[0].strides))
    else:
        return None
    window = Window(counts[0].tensor, first, tuple(steps))
    return window if any(steps) and window.reach(extents) < 2**31 else None
