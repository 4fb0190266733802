"""Guards: what a trace depends on beyond its arguments' dtypes, be it a value, a rank or a shape.

A stand-in that is asked for one raises `SpecializationError`. If the call has the answer, the
kernel traces again with that as a constant: see `runtime.specializing`. If not, the error is the
user's.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import NoReturn, TypeAlias

from tilewise._errors import BadTypeError
from tilewise.ir.graph import topological_order
from tilewise.ir.node import INPUT, Node

# A size that the trace does not depend on is None.
KnownShape: TypeAlias = tuple[int | None, ...]

# The ops that read the shape of their operand, and none of its values.
SIZE_OPS: set[str] = set()

# x[mask], whose size no trace can have: (x, mask), and the mask's first axis. See `forms.masks`.
MASKED = "masked"

_UNKNOWN_SHAPE = (
    "The kernel's function reads a shape, so it is pickled only for the calls that it has had. "
    "Call it first."
)


class GuardKind(Enum):
    RANK = auto()
    SHAPE = auto()
    VALUE = auto()


class SpecializationError(BadTypeError):
    """Asks for a new trace under more `guards`, each on the argument of `run` at some place."""

    run: "Run | None" = None
    guards: Sequence[tuple[int, GuardKind]] = ()

    @property
    def can_be_met(self) -> bool:
        return self.run is not None and self.run.unmet is self


class Run:
    """One run of a kernel's function. `form` is the way that it was called."""

    def __init__(
        self,
        form: object,
        inputs: Sequence[Node],
        numbers: Sequence[Node],
        shapes: Sequence[KnownShape] | None,
    ) -> None:
        self.form, self.shapes = form, shapes
        self.places = {node: place for place, node in enumerate(inputs)}
        # The inputs that are certain to have a value: Python's numbers and tuples.
        self.numbers = set(numbers)
        # Those that are NumPy's scalars, which is known once the ranks are.
        self.scalars: set[Node] = set()
        self.has_masked_parts = False
        # The first request that a call can certainly meet. NumPy or the function may catch it.
        self.unmet: SpecializationError | None = None

    def fail(self, message: str, guards: Sequence[tuple[Node, GuardKind]]) -> NoReturn:
        error = SpecializationError(message)
        if all(node in self.places for node, _ in guards):
            error.run, error.guards = self, [(self.places[node], guard) for node, guard in guards]
            if all(guard is not GuardKind.VALUE or node in self.numbers for node, guard in guards):
                self.unmet = self.unmet or error
        raise error


current_run: ContextVar[Run | None] = ContextVar("current_run", default=None)


@contextmanager
def running(run: Run) -> Iterator[None]:
    token = current_run.set(run)
    try:
        yield
    except Exception as error:
        # NumPy reports a failed conversion as an error of its own.
        cause = error.__cause__ if isinstance(error.__cause__, SpecializationError) else error
        if (reported := run.unmet or cause) is error:
            raise
        raise reported.with_traceback(error.__traceback__) from None
    finally:
        current_run.reset(token)
    if run.unmet:
        raise run.unmet


def fail(message: str) -> NoReturn:
    """Fail the run, for what a recording can't know, even if the function catches the error."""
    if run := current_run.get():
        run.fail(message, [])
    raise SpecializationError(message)


def guard_value(node: Node, message: str) -> NoReturn:
    """Ask for a trace in which the node is a number. `message` is the error if it is an array."""
    nodes = topological_order(
        [node], arguments=lambda reached: () if reached.op in SIZE_OPS else reached.args
    )
    guards = [(reached, GuardKind.VALUE) for reached in nodes if reached.op == INPUT]
    run = current_run.get()
    if run and any(reached.op in SIZE_OPS for reached in nodes):
        guards += [(source, GuardKind.SHAPE) for source in run.places]
    if run is None or not guards:
        raise SpecializationError(message)
    run.fail(message, guards)


def input_shapes(exact: bool = False) -> Mapping[Node, KnownShape]:
    """The arguments' shapes. The trace then depends on the ranks, or if `exact` on the sizes."""
    run = current_run.get()
    if run is None or not run.places:
        fail(_UNKNOWN_SHAPE)
    if run.shapes is None or (exact and any(None in shape for shape in run.shapes)):
        run.fail(
            _UNKNOWN_SHAPE,
            [(source, GuardKind.SHAPE if exact else GuardKind.RANK) for source in run.places],
        )
    return dict(zip(run.places, run.shapes, strict=True))
