"""Views of arrays that are in memory, and their lines in the script."""

from typing import TYPE_CHECKING

from tilewise.frontends.python.membrane.script import Work
from tilewise.ir.symbols import hint
from tilewise.runtime.recording.inference.operations import Operation
from tilewise.runtime.recording.inference.outcomes import Outcome, Role
from tilewise.runtime.recording.inference.typed import fitted, fixed, has_symbols, typed_of
from tilewise.runtime.recording.inference.view_outcomes import view_outcome
from tilewise.runtime.recording.libraries import Library
from tilewise.runtime.recording.pending.values import Value

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


def real_view(
    recorder: "Recorder", leaf: Value, operation: Operation, sizes: tuple[Value, ...]
) -> Value | None:
    """None if the leaf's library has no such view."""
    operands = leaf, *sizes
    if leaf.library:
        return _view_in(leaf.library, recorder, operation, operands)
    array = operation.run([value.array for value in operands])
    if array is leaf.array:
        return leaf
    typed = typed_of(array)
    if any(has_symbols(value.typed) for value in operands):
        outcome = _outcome(operation, operands)
        if outcome and outcome.role is Role.VIEW:
            typed = fitted(outcome.results[operation.pick or 0], typed)
        else:
            for value in operands:
                fixed(value.typed)
    line = (
        operation.line([value.operand for value in operands]) if recorder.script.is_open else [""]
    )
    view = Value(typed, array, recorder.script.step(*line, work=Work.ARRANGES), None, leaf.is_data)
    view.source = operation, operands
    return view


def _outcome(operation: Operation, operands: tuple[Value, ...]) -> Outcome | None:
    types = tuple([value.typed for value in operands])
    outcome = view_outcome(operation._replace(pick=None), types)
    return outcome if isinstance(outcome, Outcome) else None


def _view_in(
    library: Library, recorder: "Recorder", operation: Operation, operands: tuple[Value, ...]
) -> Value | None:
    leaf, outcome, pick = operands[0], _outcome(operation, operands), operation.pick or 0
    if outcome and outcome.role is Role.SAME:
        return leaf
    if not (outcome and outcome.offsets) or outcome.results[pick].dtype != leaf.typed.dtype:
        return None
    typed, offset = outcome.results[pick], outcome.offsets[pick]
    layout = leaf.typed.strides, typed.shape, typed.strides
    own, shape, strides = (tuple(map(hint, part)) for part in layout)
    array = library.view(leaf.array, own, shape, strides, hint(offset))
    if array is None:
        return None
    given = map(recorder.sizes.operand, (*layout, offset))
    name = recorder.script.step("{0}({1}, {2}, {3}, {4}, {5})", library.view, leaf.operand, *given)
    recorder.script.guard_placement("{0} is not None", name)
    return Value(fitted(typed, library.typed(array)), array, name, library, leaf.is_data)
