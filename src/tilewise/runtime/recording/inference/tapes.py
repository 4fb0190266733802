"""A tape: operations in order, each on earlier values. Traced, it gives a kernel's graph."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.membrane.script import ARGUMENTS, Line, Name, blanks, compiled
from tilewise.frontends.python.membrane.vocabulary import package_of
from tilewise.frontends.python.trace import trace
from tilewise.frontends.python.updates import watching
from tilewise.ir.dtypes import FLOAT64, as_dtype
from tilewise.ir.graph import Graph
from tilewise.ir.symbols import Size
from tilewise.ops.guards import KnownShape, Run, SpecializationError, running
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import Traced, as_traced, at_precision_of
from tilewise.runtime.recording.float_errors import ignoring_float_errors
from tilewise.runtime.recording.inference.operations import Operation, decoded
from tilewise.runtime.recording.inference.typed import Typed

PYTHON_NUMBERS = (bool, int, float)


class Tape(NamedTuple):
    """Its values are numbered: first the leaves, then one for each step."""

    # Each an operation, and then the numbers of its operands.
    steps: tuple[tuple[Any, ...], ...]
    outputs: tuple[int, ...]

    def in_numpy(self, leaf_count: int) -> Callable[[tuple[Any, ...], Any], Any]:
        """A function of (the leaves, None), which takes one step after the other."""
        names = [Name(is_late=True) for _ in range(leaf_count + len(self.steps))]
        lines = [Line("*{0}", (ARGUMENTS,), tuple(names[:leaf_count]))] * bool(leaf_count)
        for name, (operation, *numbers) in zip(names[leaf_count:], self.steps, strict=True):
            operands = operation.bound(), *(names[number] for number in numbers)
            lines.append(Line(f"{{0}}({blanks(len(numbers), 1)})", operands, (name,)))
        results = tuple(names[number] for number in self.outputs)
        returned = Line(blanks(len(results)) if len(results) > 1 else "{0}", results)
        # The steps come too late to warn at the right line, and fused ones never warn.
        return ignoring_float_errors(compiled((), lines, returned))


class Traces(NamedTuple):
    graph: Graph
    operands: tuple[Operand, ...]
    # For a single step: the leaves that it writes to, and the type that holds several results.
    written: tuple[int, ...]
    container: type | None


def traced(tape: Tape, leaves: Sequence[Typed], fixed: tuple[tuple[int, Any], ...] = ()) -> Traces:
    """With no more of the leaves' shapes than it needs, so that one graph serves many.

    `fixed` has the numbers and the values of those leaves that are to be constants.
    """
    constants = dict(fixed)
    inputs = [typed for number, typed in enumerate(leaves) if number not in constants]
    kinds = tuple((typed.kind, typed.dtype) for typed in inputs)
    ranks = tuple((None,) * len(typed.shape) for typed in inputs)
    for shapes in (None, ranks):
        if not isinstance(outcome := _traced(tape, kinds, fixed, shapes), SpecializationError):
            break
    else:
        exact = tuple(tuple(map(operator.index, typed.shape)) for typed in inputs)
        outcome = _traced(tape, kinds, fixed, exact)
    if isinstance(outcome, Exception):
        raise type(outcome)(*outcome.args)
    return outcome


@lru_cache(maxsize=1024)
def _traced(
    tape: Tape,
    kinds: tuple[tuple[type, Any], ...],
    fixed: tuple[tuple[int, Any], ...],
    shapes: Sequence[KnownShape] | None,
) -> Traces | TilewiseError:
    written: list[int] = []
    container: type | None = None

    def play(*inputs: Traced) -> list[Traced]:
        nonlocal container
        nodes = [value.node for value in inputs]
        known = shapes if kinds or shapes is None else [()]
        run = Run(None, nodes, [value.node for value in inputs if value.weak], known)
        run.scalars = {
            n for n, (kind, _) in zip(nodes, kinds, strict=False) if kind not in (np.ndarray, Size)
        }
        with watching(inputs) as writes, running(run), at_precision_of(None, inherits=False):
            # A graph takes no index but those that follow from shapes: see `ruler`.
            values: list[Any] = [
                value.shape[0] if kind is Size else value
                for value, (kind, _) in zip(inputs, kinds, strict=False)
            ]
            for number, part in fixed:
                values.insert(number, as_traced(decoded(part, iter(()))))
            for operation, *numbers in tape.steps:
                result = operation.trace([values[number] for number in numbers])
                # Each step is a function of values, so that no later one may see an alias.
                if isinstance(result, Traced):
                    is_pythons = package_of(operation.function) == "_operator"
                    result = Traced(result.node, result.weak and is_pythons)
                values.append(result)
            results = [values[number] for number in tape.outputs]
            if isinstance(results[0], tuple | list):
                container, results = type(results[0]), list(results[0])
            written.extend(writes.places)
            if written:
                return [Traced(nodes[0])]
            if not results or not all(isinstance(result, Traced) for result in results):
                raise _NoArrayError("It gives something other than arrays.")
            return [Traced(result.node) for result in results]

    try:
        # What makes an array from nothing still needs an input to hang it on.
        operands = tuple(
            Operand(as_dtype(dtype), kind in PYTHON_NUMBERS) for kind, dtype in kinds
        ) or (Operand(FLOAT64, weak=True),)
        graph, _ = trace(play, operands)
    except TilewiseError as error:
        return detached(error)
    return Traces(graph, operands, tuple(written), container)


def detached(error: TilewiseError) -> TilewiseError:
    """With no hold on frames, which would keep their callers' arrays alive and seemingly in use."""
    link: BaseException | None = error
    while link:
        following = link.__cause__ or link.__context__
        link.__traceback__ = link.__cause__ = link.__context__ = None
        link = following
    return error


class _NoArrayError(TilewiseError):
    pass


def single(operation: Operation, count: int) -> Tape:
    return Tape(((operation, *range(count)),), (count,))
