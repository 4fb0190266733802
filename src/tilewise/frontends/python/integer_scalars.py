"""Python integers in a kernel: where compiled code would wrap one around, the call is refused.

In Python, `2**-n` is a fraction and `10**n` never overflows. Compiled, both are 64-bit integers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import INT64, INTEGERS, UINT64
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, INPUT, Node, constant_value
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import PROMOTE, check_fits, fits

_WIDTH = 64

# None stands for a result that is no integer. Powers and shifts stop once they can't fit.
_OPERATORS: dict[str, Callable[..., int | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "abs": operator.abs,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "pow": lambda a, b: a ** min(b, _WIDTH + b % 2) if b >= 0 else None,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": lambda a, b: a << min(b, _WIDTH) if b >= 0 else None,
    "bitwise_right_shift": lambda a, b: a >> b if b >= 0 else None,
}


def integer_steps(graph: Graph, operands: Sequence[Operand]) -> list[Node]:
    """The arithmetic on Python integers alone, and their conversions to other integer types."""
    integers: set[Node] = set()
    steps = []
    for node in graph.nodes:
        if node.dtype not in INTEGERS or not integers.issuperset(node.args):
            continue
        is_leaf = node.op == CONSTANT or (node.op == INPUT and operands[node.attribute].weak)
        # An op that is called on scalars for its own result wraps around, as NumPy's does.
        is_arithmetic = node.op in _OPERATORS and node not in graph.outputs
        if is_arithmetic or node.op == PROMOTE:
            steps.append(node)
        if (is_leaf or is_arithmetic) and node.dtype in (INT64, UINT64):
            integers.add(node)
    return steps


def check_integer_steps(steps: Sequence[Node], arguments: Sequence[Any]) -> None:
    computed: dict[Node, int] = {}

    def value_of(node: Node) -> int:
        if node.op == INPUT:
            return int(arguments[node.attribute])
        return int(constant_value(node)) if node.op == CONSTANT else computed[node]

    for step in steps:
        if step.op == PROMOTE:
            check_fits(value_of(step.args[0]), step.dtype)
            continue
        values = [value_of(arg) for arg in step.args]
        result = _OPERATORS[step.op](*values)
        if result is None or not fits(result, step.dtype):
            raise BadValueError(
                f"Inside a kernel, arithmetic on Python integers is done in {step.dtype.name}, "
                f"which can't hold {step.op}({', '.join(map(str, values))}). Use a float, as in "
                "2.0**n, or compute it outside and pass it in."
            )
        computed[step] = result
