"""A kernel's function, and the signature that it leaves for each way to call it."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tilewise._errors import BadTypeError, TilewiseError, UnsupportedError
from tilewise._forking import importing
from tilewise.ir.dtypes import BOOL
from tilewise.ops.needs import NeedError, Run, running
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import DEFAULT_PRECISION, Precision
from tilewise.ops.traced import Traced, inline, recorder_of
from tilewise.schedule.signature import Signature
from tilewise.tracing.bindings import Binding
from tilewise.tracing.blame import blaming_the_function
from tilewise.tracing.captures import Captures
from tilewise.tracing.constants import Demand, StandIn
from tilewise.tracing.trace import trace
from tilewise.tracing.type_tests import type_tests
from tilewise.tracing.updates import NOTHING, Updates, Writes, watching, with_written

# The names by which a call gives its last arguments.
Keywords: TypeAlias = tuple[str, ...]
# A way to call a function: with run-time values alone, or with constants too.
Form: TypeAlias = Keywords | Binding

_PACKAGE = str(Path(__file__).parents[1])


class Options(NamedTuple):
    # None: the default, or inside another kernel that kernel's.
    precision: Precision | None = None
    inplace: bool = False
    labels: bool = False


def warn_user(message: str) -> None:
    """At the line that called Tilewise."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


class Tracer:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function = function
        self.options = options
        self.signatures: dict[tuple[Form, tuple[Operand, ...]], Signature] = {}
        # What the function needs of its arguments, and whether that is any value or shape.
        self.demands: dict[Keywords, Demand] = {}
        self.has_needs = False
        self._captures: Captures | None = None
        self._warnings: set[str] = set()

    def __repr__(self) -> str:
        return f"<tilewise kernel {getattr(self.function, '__name__', self.function)}>"

    def signature(self, form: Form, operands: tuple[Operand, ...]) -> Signature:
        found = self.signatures.get((form, operands))
        if found is None:
            found = self.signatures[form, operands] = self._trace(form, operands)
            self._captures = self._captures or Captures(self.function)
        return found

    def forget(self, binding: Binding) -> None:
        for key in list(self.signatures):
            if key[0] is binding:
                self.signatures.pop(key, None)

    def call(self, form: Form, /, *values: Traced) -> Any:
        return self._run(self._current(), form, values)[0]

    def is_first(self, warning: str) -> bool:
        """Each kind of warning is given once."""
        is_new = warning not in self._warnings
        self._warnings.add(warning)
        return is_new

    def argument_names(self, keywords: Keywords, count: int) -> list[str]:
        """The function's own, where it has them."""
        function = self.function
        spelled = inspect.getfullargspec(function).args if inspect.isfunction(function) else []
        names = [*spelled, *(f"input {place}" for place in range(len(spelled), count))]
        return [*names[: count - len(keywords)], *keywords]

    def _current(self) -> Callable[..., Any]:
        return self._captures.restored() if self._captures else self.function

    def _trace(self, form: Form, operands: tuple[Operand, ...]) -> Signature:
        function = self._current()
        try:
            return self._trace_as(function, form, operands)
        except TilewiseError as error:
            with importing():
                from tilewise.tracing.swapping import names_any, with_stand_ins

            if not names_any(self.function):
                raise
            failure = error
        try:
            function = with_stand_ins(self._captures or Captures(self.function))
            return self._trace_as(function, form, operands)
        except Exception as error:
            # A need that the call can meet may be all that is missing, with or without stand-ins.
            can_go_on = [
                it for it in (error, failure) if isinstance(it, NeedError) and it.can_be_met
            ]
            raise next(iter(can_go_on), error) from None

    def _trace_as(
        self, function: Callable[..., Any], form: Form, operands: tuple[Operand, ...]
    ) -> Signature:
        updates: Updates | None = None
        gave_tuple = False

        def outputs(*values: Traced) -> Any:
            nonlocal updates, gave_tuple
            returned, writes = self._run(function, form, values)
            gave_tuple = isinstance(returned, tuple | list)
            if writes.places and self.options.inplace:
                returned, updates = with_written(returned, writes)
            elif writes.places:
                self._report_lost_update(returned)
            return None if isinstance(returned, str) and returned == NOTHING else returned

        graph, _ = trace(outputs, operands)
        precision = self.options.precision or DEFAULT_PRECISION
        return Signature(operands, graph, gave_tuple, precision, updates)

    def _run(
        self, function: Callable[..., Any], form: Form, values: Sequence[Traced]
    ) -> tuple[Any, Writes]:
        typed = [] if recorder_of(values) else values
        binding = form if isinstance(form, Binding) else Binding(form, (None,) * len(values))
        numbers = [it.node for it in typed if it.weak]
        run = Run(form, [it.node for it in typed], numbers, binding.shapes)
        positional, named, check = binding.arguments(values, run)
        if inspect.isfunction(self.function):
            try:
                inspect.signature(self.function, follow_wrapped=False).bind(*positional, **named)
            except TypeError as error:
                raise BadTypeError(f"Wrong arguments for {self!r}: {error}.") from None
        with blaming_the_function(), watching(values, self.options.inplace) as writes, running(run):
            self._answer_type_tests(positional, named)
            returned = function(*positional, **named)
            check()
            for value in returned if isinstance(returned, tuple | list) else [returned]:
                if isinstance(value, Traced) and not value.recorder:
                    _ = value.node  # That of an alias may depend on ranks, which the run has.
        return NOTHING if returned is None and self.options.inplace else returned, writes

    def _answer_type_tests(self, positional: Sequence[Any], named: dict[str, Any]) -> None:
        tests = type_tests(self.function)
        arguments = (*positional, *named.values())
        # An object's methods are not searched for `is True`.
        has_objects = any(isinstance(value, StandIn) for value in arguments)
        for value in arguments:
            if isinstance(value, Traced):
                is_flag = value.weak and value.dtype == BOOL
                if (is_flag and has_objects) or (
                    tests.has_bool_identity and (is_flag or value.recorder)
                ):
                    value.need_value("The kernel's function has `is True` or `is False`.")
            elif isinstance(value, StandIn) and value.__class__ in map(type, tests.identities):
                raise UnsupportedError(
                    f"{self!r} gets a stand-in for a {value.__class__.__name__}, so `is` can't "
                    "tell which one it is. Compare one of its attributes, or use an Enum."
                )
        if tests.typed:
            given = inspect.signature(self.function).bind_partial(*positional, **named).arguments
            for value in map(given.get, tests.typed):
                if isinstance(value, Traced) and value.is_pythons:
                    value.need_value()

    def _report_lost_update(self, returned: Any) -> None:
        message = (
            f"{self!r} updates an argument in place, but a kernel leaves its arguments untouched. "
            "Write @tw.kernel(inplace=True) to have it written back, or p = p - ... to keep it."
        )
        if self.is_first("lost update"):
            warn_user(message)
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
