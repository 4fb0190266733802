"""A function of traced values, and the graphs that tracing it has given."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tilewise._errors import BadTypeError, TilewiseError
from tilewise.frontends.python.bindings import Binding
from tilewise.frontends.python.blame import blaming_the_function
from tilewise.frontends.python.constants import Specialization
from tilewise.frontends.python.trace import trace
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.frontends.python.updates import NOTHING, Updates, Writes, watching, with_written
from tilewise.ops.guards import Run, SpecializationError, running
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import DEFAULT_PRECISION, Precision
from tilewise.ops.traced import Traced, at_precision_of, inline, recorder_of

if TYPE_CHECKING:
    from tilewise.frontends.python.symbolic import Tracing

# The names by which a call gives its last arguments.
Keywords: TypeAlias = tuple[str, ...]
# A way to call a function: with run-time values alone, or with constants too.
CallForm: TypeAlias = Keywords | Binding


class Options(NamedTuple):
    # None: the default, or inside another kernel that kernel's.
    precision: Precision | None = None
    inplace: bool = False
    labels: bool = False
    strict: bool = False


class Tracer:
    """Traces a function. A user's comes with a `tracing`, and then runs behind a membrane."""

    def __init__(
        self, function: Callable[..., Any], options: Options, tracing: "Tracing | None" = None
    ) -> None:
        self.function, self.options, self.tracing = function, options, tracing
        self.traced_functions: dict[tuple[CallForm, tuple[Operand, ...]], TracedFunction] = {}
        # What the traces depend on in the arguments, and whether that is any value or shape.
        self.specializations: dict[Keywords, Specialization] = {}
        self.is_specialized = False

    def __repr__(self) -> str:
        return f"<tilewise kernel {getattr(self.function, '__name__', self.function)}>"

    def traced_function(self, form: CallForm, operands: tuple[Operand, ...]) -> TracedFunction:
        found = self.traced_functions.get((form, operands))
        if found is None:
            found = self.traced_functions[form, operands] = self._trace(form, operands)
        return found

    def forget(self, binding: Binding) -> None:
        for key in list(self.traced_functions):
            if key[0] is binding:
                self.traced_functions.pop(key, None)

    def call(self, form: CallForm, /, *values: Traced) -> Any:
        return self._run(form, values, False)[0]

    def argument_names(self, count: int) -> list[str]:
        """Names for the arguments: the function's own, where it has them."""
        function = self.function
        spelled = inspect.getfullargspec(function).args if inspect.isfunction(function) else []
        return [*spelled, *(f"input {place}" for place in range(len(spelled), count))][:count]

    def _trace(self, form: CallForm, operands: tuple[Operand, ...]) -> TracedFunction:
        try:
            return self._trace_as(form, operands, False)
        except TilewiseError as error:
            if self.tracing is None or (
                isinstance(error, SpecializationError) and error.can_be_met
            ):
                raise
            failure = error
        try:
            return self._trace_as(form, operands, True)
        except Exception as error:
            raise (
                error if isinstance(error, SpecializationError) and error.can_be_met else failure
            ) from None

    def _trace_as(
        self, form: CallForm, operands: tuple[Operand, ...], swaps: bool
    ) -> TracedFunction:
        updates: Updates | None = None
        gave_tuple = False

        def outputs(*values: Traced) -> Any:
            nonlocal updates, gave_tuple
            returned, writes = self._run(form, values, swaps)
            gave_tuple = isinstance(returned, tuple | list)
            if writes.places and self.options.inplace:
                returned, updates = with_written(returned, writes)
            return None if isinstance(returned, str) and returned == NOTHING else returned

        with at_precision_of(None, inherits=False):
            graph, _ = trace(outputs, operands)
        precision = self.options.precision or DEFAULT_PRECISION
        return TracedFunction(operands, graph, gave_tuple, precision, updates)

    def _run(self, form: CallForm, values: Sequence[Traced], swaps: bool) -> tuple[Any, Writes]:
        typed = [] if recorder_of(values) else values
        binding = form if isinstance(form, Binding) else Binding(form, (None,) * len(values))
        numbers = [value.node for value in typed if value.weak]
        run = Run(form, [value.node for value in typed], numbers, binding.shapes)
        positional, named, check = binding.arguments(values, run)
        with blaming_the_function(), watching(values) as writes, running(run):
            if self.tracing:
                returned = self.tracing.run(self.function, positional, named, swaps)
            else:
                returned = self.function(*positional, **named)
            check()
            for value in returned if isinstance(returned, tuple | list) else [returned]:
                if isinstance(value, Traced) and not value.recorder:
                    _ = value.node  # That of an alias may depend on ranks, which the run has.
        return NOTHING if returned is None and self.options.inplace else returned, writes


class GraphFunction:
    """Stands in for the function of a kernel that was made from a graph."""

    def __init__(self, traced_function: TracedFunction) -> None:
        self.traced_function = traced_function

    def __call__(self, *values: Traced) -> Any:
        if (
            tuple(Operand(value.dtype, value.weak) for value in values)
            != self.traced_function.operands
        ):
            types = ", ".join(operand.dtype.name for operand in self.traced_function.operands)
            raise BadTypeError(f"This kernel was made for ({types}), and takes no other types.")
        results = inline(self.traced_function.graph, values, None)
        return tuple(results) if self.traced_function.returns_tuple else results[0]
