"""A kernel's function, and the signature that it leaves for each way to call it."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from tilewise._errors import BadTypeError
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import DEFAULT_PRECISION, Precision
from tilewise.ops.traced import Traced, inline
from tilewise.schedule.signature import Signature
from tilewise.tracing.trace import trace

# The names by which a call gives its last arguments.
Keywords: TypeAlias = tuple[str, ...]


class Tracer:
    def __init__(self, function: Callable[..., Any], precision: Precision | None) -> None:
        self.function = function
        # None: the default, or inside another kernel that kernel's.
        self.precision = precision
        self.signatures: dict[tuple[Keywords, tuple[Operand, ...]], Signature] = {}

    def __repr__(self) -> str:
        return f"<tilewise kernel {getattr(self.function, '__name__', self.function)}>"

    def signature(self, keywords: Keywords, operands: tuple[Operand, ...]) -> Signature:
        if (keywords, operands) not in self.signatures:
            graph, returns_tuple = trace(lambda *values: self.call(keywords, *values), operands)
            precision = self.precision or DEFAULT_PRECISION
            signature = Signature(operands, graph, returns_tuple, precision)
            self.signatures[keywords, operands] = signature
        return self.signatures[keywords, operands]

    def call(self, keywords: Keywords, /, *values: Any) -> Any:
        count = len(values) - len(keywords)
        positional, named = values[:count], dict(zip(keywords, values[count:], strict=True))
        if inspect.isfunction(self.function):
            try:
                inspect.signature(self.function, follow_wrapped=False).bind(*positional, **named)
            except TypeError as error:
                raise BadTypeError(f"Wrong arguments for {self!r}: {error}.") from None
        return self.function(*positional, **named)


class GraphFunction:
    """Stands in for the function of a kernel that was made from a graph."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    def __call__(self, *values: Traced) -> Any:
        if tuple(Operand(it.dtype, it.weak) for it in values) != self.signature.operands:
            types = ", ".join(it.dtype.name for it in self.signature.operands)
            raise BadTypeError(f"This kernel was made for ({types}), and takes no other types.")
        results = inline(self.signature.graph, values, None)
        return tuple(results) if self.signature.returns_tuple else results[0]
