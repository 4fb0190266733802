"""A function of arrays as a pending value or an update, where that is sure to be the same."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.ir.symbols import Size
from tilewise.runtime.recording.caches import keep
from tilewise.runtime.recording.float_errors import raises_float_errors
from tilewise.runtime.recording.inference.operations import Operation
from tilewise.runtime.recording.inference.outcomes import Outcome, Role, Weight, outcome_of
from tilewise.runtime.recording.inference.typed import NUMBER_TYPES, Typed, fixed
from tilewise.runtime.recording.pending import products
from tilewise.runtime.recording.pending.operands import (
    GREATEST_INTEGER,
    NotFusedError,
    arrays_in,
    checked,
    is_operand,
    numbers_fit,
    values_of,
)
from tilewise.runtime.recording.pending.values import Value, number_value, pending
from tilewise.runtime.recording.steps import masks, updates
from tilewise.runtime.recording.steps.encoding import Encoder, Lifting

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

_POWERS = (operator.pow, operator.ipow, np.power)
# By a constant, these cost far less.
_INTEGER_DIVISIONS = (
    *(operator.floordiv, operator.mod, operator.ifloordiv, operator.imod),
    *(np.floor_divide, np.remainder),
)
_ONE_PASS = Weight(passes=1)

# The steps on floats that needed none of the checks below, by function and operands' types.
_simple: dict[Hashable, tuple[Operation, Typed, Weight, object]] = {}
_MOST_SIMPLE_STEPS = 4096


def _is_cheap_exponent(value: Value) -> bool:
    """NumPy has quick and exact ways for these."""
    return value.typed.kind in NUMBER_TYPES and value.array in (2, 1, 0.5, -1)


def _simple_key(function: Any, precision: Any, values: Sequence[Value]) -> Hashable:
    """Types are told by their identity, which is quick, so an entry keeps them alive."""
    exponent = function in _POWERS and _is_cheap_exponent(values[-1])
    return function, precision, exponent, *[id(value.typed) for value in values]


def apply_again(recorder: "Recorder", function: Any, operands: Sequence[Any]) -> Proxy | None:
    """The same as `apply` for a simple step that has been met before, in a tenth of the time."""
    if recorder.arrays.written or recorder.is_intricate or raises_float_errors():
        return None
    values = []
    for inner in operands:
        kind = type(inner)
        if kind is Proxy:
            handle = inner._tw
            value = handle.node
            if value is None or handle.owner is not None or value.typed.kind is int:
                return None
            values.append(value)
        elif kind is float or (kind is int and abs(inner) <= GREATEST_INTEGER):
            values.append(number_value(inner))
        else:
            return None
    found = _simple.get(_simple_key(function, recorder.precision, values))
    if found is None:
        return None
    if function in _POWERS and values[-1].typed.kind is float:
        values[-1].is_fixed = True
    operation, typed, weight, _ = found
    return recorder.defer(pending(operation, tuple(values), typed, weight))


def apply(
    recorder: "Recorder",
    function: Callable[..., Any],
    arguments: Sequence[Any],
    named: Mapping[str, Any],
    lifting: Lifting,
) -> Any:
    """A function that makes new arrays, or updates one."""
    cause = None
    for attempt, lifts_sizes in ((lifting, True), (Lifting.NONE, False)):
        encoder = Encoder(recorder, attempt, lifts_sizes)
        if attempt is Lifting.ALL and not named and all(map(is_operand, arguments)):
            operation, operands = Operation(function, None, (), recorder.precision), arguments
        else:
            operation, operands = encoder.operation(function, arguments, named), encoder.operands
        values = values_of(recorder, operands)
        outcome = outcome_of(operation, tuple([value.typed for value in values]))
        if not isinstance(outcome, Outcome):
            cause = outcome
        elif numbers_fit(recorder, values, outcome):
            encoder.guard_constants()
            return _record(recorder, operation, operands, values, outcome)
    raise NotFusedError(cause)


def _again(recorder: "Recorder", operation: Operation, operands: Sequence[Any]) -> Any:
    """Once some operands have been settled."""
    values = values_of(recorder, operands)
    outcome = checked(outcome_of(operation, tuple([value.typed for value in values])))
    return _record(recorder, operation, operands, values, outcome)


def _record(
    recorder: "Recorder",
    operation: Operation,
    operands: Sequence[Any],
    values: tuple[Value, ...],
    outcome: Outcome,
) -> Any:
    function, weight = operation.function, outcome.weight
    if function is np.arange:
        _check_range(values, outcome.results[0])
    if outcome.role is Role.SAME:
        if any(value.library and value.library.is_on_host for value in values):
            raise NotFusedError
        return operands[outcome.operand]
    mask = next((value.mask for value in values if value.mask), None)
    if mask and not masks.takes_parts(recorder, operation, values, outcome):
        recorder.outside.gather(arrays_in(operands))
        return _again(recorder, operation, operands)
    if mask and weight.has_axes:
        values = tuple(map(masks.own_copy, values))
    if weight.is_product and products.is_for_numpy(operation, values, recorder.must_fuse):
        raise NotFusedError
    _check_libraries(function, values, outcome)
    if function in _POWERS and len(values) > 1:
        weight = _check_power(recorder, operands[1], values[1], outcome)
    elif function in _INTEGER_DIVISIONS and values[-1].typed.kind is int:
        values[-1].is_fixed = True
    if raises_float_errors() and not any(value.library for value in values):
        _raise_as_numpy(recorder, operation, operands, outcome)
        values = values_of(recorder, operands)
    if outcome.role is Role.UPDATE:
        target = operands[outcome.operand]
        if updates.make_writable(recorder, target._tw):
            return _again(recorder, operation, operands)
        updates.update(recorder, operation, operands, values, outcome)
        return None if outcome.gives_none else target
    if outcome.container:
        return outcome.container(
            recorder.defer(pending(operation._replace(pick=place), values, typed, weight), mask)
            for place, typed in enumerate(outcome.results)
        )
    [typed] = outcome.results
    is_simple = operation.template is None and not (weight.has_axes or outcome.gives_number)
    types = [typed, *(value.typed for value in values)]
    if is_simple and all(one.kind is int or one.dtype.kind in "fb" for one in types):
        key = _simple_key(function, operation.precision, values)
        keep(_simple, key, (operation, typed, weight, types), _MOST_SIMPLE_STEPS)
    result = recorder.defer(pending(operation, values, typed, weight), mask)
    return recorder.outside.as_number(result) if outcome.gives_number else result


def _check_libraries(function: Any, values: Sequence[Value], outcome: Outcome) -> None:
    libraries = {value.library for value in values if value.library}
    for library in libraries:
        if library.is_on_host and (len(libraries) > 1 or outcome.role is not Role.NEW):
            raise NotFusedError
        operands = [(value.library, value.typed) for value in values]
        if not library.accepts(function, operands, outcome.results[0]):
            raise NotFusedError


def _check_range(values: Sequence[Value], result: Typed) -> None:
    """Whether a range of narrow integers is an error depends on its very ends."""
    for value in values:
        if value.typed.kind is Size and result.dtype.kind != "f":
            is_wide = result.dtype.kind == "i" and result.dtype.itemsize >= 4
            if not (is_wide and value.typed.shape[0] < 2**30):
                fixed(value.typed)


def _check_power(recorder: "Recorder", exponent: Any, value: Value, outcome: Outcome) -> Weight:
    """NumPy raises an error for an integer to a negative power."""
    is_integer = outcome.results[0].dtype.kind in "iu"
    if value.typed.kind not in NUMBER_TYPES:
        may_be_negative = is_integer and value.typed.dtype.kind == "i" and not value.library
        if may_be_negative and recorder.test(lambda: (exponent < 0).any()):
            raise NotFusedError
        return outcome.weight
    value.is_fixed = True
    if is_integer:
        if value.array < 0:
            raise NotFusedError
        recorder.script.guard("{0} >= 0", value.name)
    return _ONE_PASS if _is_cheap_exponent(value) and outcome.weight.costly < 2 else outcome.weight


def _raise_as_numpy(
    recorder: "Recorder", operation: Operation, operands: Sequence[Any], outcome: Outcome
) -> None:
    """If the step must be fused, NumPy does it too, for the sake of its errors alone."""
    recorder.script.close("NumPy is set to raise floating-point errors")
    if not recorder.must_fuse:
        raise NotFusedError
    if outcome.role is Role.UPDATE:
        operation = operation._replace(target=outcome.operand)
    operation.run([recorder.real(inner) for inner in operands])
