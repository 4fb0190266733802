"""A kernel's function, and the signature that it leaves for each way to call it."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tilewise._errors import BadTypeError
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import DEFAULT_PRECISION, Precision
from tilewise.ops.traced import Traced, inline
from tilewise.schedule.signature import Signature
from tilewise.tracing.captures import Captures
from tilewise.tracing.trace import trace
from tilewise.tracing.updates import NOTHING, Updates, Writes, watching, with_written

# The names by which a call gives its last arguments.
Keywords: TypeAlias = tuple[str, ...]

_PACKAGE = str(Path(__file__).parents[1])


class Options(NamedTuple):
    # None: the default, or inside another kernel that kernel's.
    precision: Precision | None = None
    inplace: bool = False
    labels: bool = False


class Tracer:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function = function
        self.options = options
        self.signatures: dict[tuple[Keywords, tuple[Operand, ...]], Signature] = {}
        self._captures: Captures | None = None
        self._has_warned = False

    def __repr__(self) -> str:
        return f"<tilewise kernel {getattr(self.function, '__name__', self.function)}>"

    def signature(self, keywords: Keywords, operands: tuple[Operand, ...]) -> Signature:
        if (keywords, operands) not in self.signatures:
            self.signatures[keywords, operands] = self._trace(keywords, operands)
            self._captures = self._captures or Captures(self.function)
        return self.signatures[keywords, operands]

    def call(self, keywords: Keywords, /, *values: Traced) -> Any:
        return self._run(keywords, values)[0]

    def _trace(self, keywords: Keywords, operands: tuple[Operand, ...]) -> Signature:
        updates: Updates | None = None
        gave_tuple = False

        def outputs(*values: Traced) -> Any:
            nonlocal updates, gave_tuple
            returned, writes = self._run(keywords, values)
            gave_tuple = isinstance(returned, tuple | list)
            if writes.places and self.options.inplace:
                returned, updates = with_written(returned, writes)
            elif writes.places:
                self._report_lost_update(returned)
            return None if isinstance(returned, str) and returned == NOTHING else returned

        graph, _ = trace(outputs, operands)
        precision = self.options.precision or DEFAULT_PRECISION
        return Signature(operands, graph, gave_tuple, precision, updates)

    def _run(self, keywords: Keywords, values: Sequence[Traced]) -> tuple[Any, Writes]:
        count = len(values) - len(keywords)
        positional, named = values[:count], dict(zip(keywords, values[count:], strict=True))
        if inspect.isfunction(self.function):
            try:
                inspect.signature(self.function, follow_wrapped=False).bind(*positional, **named)
            except TypeError as error:
                raise BadTypeError(f"Wrong arguments for {self!r}: {error}.") from None
        function = self._captures.restored() if self._captures else self.function
        with watching(values, self.options.inplace) as writes:
            returned = function(*positional, **named)
        return NOTHING if returned is None and self.options.inplace else returned, writes

    def _report_lost_update(self, returned: Any) -> None:
        message = (
            f"{self!r} updates an argument in place, but a kernel leaves its arguments untouched. "
            "Write @tw.kernel(inplace=True) to have it written back, or p = p - ... to keep it."
        )
        if not self._has_warned:
            self._has_warned = True
            level, frame = 1, inspect.currentframe()
            while frame and frame.f_code.co_filename.startswith(_PACKAGE):
                level, frame = level + 1, frame.f_back
            warnings.warn(message, stacklevel=level)
        if returned is None:
            raise BadTypeError(f"The kernel returned nothing. {message}")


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
