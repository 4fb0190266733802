"""What Python itself asks of an array's proxy: its truth, a number, its length or its items."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.crossing import MOST_ITEMS
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.vocabulary import Effect
from tilewise.runtime.recording.pending.operands import is_array
from tilewise.runtime.recording.steps import dispatching
from tilewise.runtime.recording.steps.bookkeeping import NOT_KEPT

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


def convert(recorder: "Recorder", function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """`bool`, `float`, `len`, `str` and the like of an array. Their results must be real."""
    if function is bool:
        operands = recorder.loops.at_test(bool, operands)
    handle = operands[0]._tw
    if function is len and handle.node.typed.shape and not dispatching.is_labelled(handle):
        return operator.index(dispatching.known_type(recorder, operands[0]).shape[0])
    recorder.uses += 1
    if (result := recorder.books.attempt(function, operands, {})) is not NOT_KEPT:
        return result
    recorder.ledger.has_tests |= function is bool and handle.node.is_data
    if function is bool and (truth := recorder.arrays.assume(handle)) is not None:
        recorder.ledger.note_assumed()
        return truth
    if function in (str, repr, format):  # To print an array computes nothing.
        return recorder.real(recorder.perform(function, None, operands, {}, Effect.HARMLESS))
    if not all(map(recorder.is_data, operands)):
        return recorder.real(recorder.perform(function, None, operands, {}, Effect.UNKNOWN))
    return recorder.reveal(*recorder.step(function, None, operands, {}, function.__name__))


def to_float(recorder: "Recorder", /, *arguments: Any, **named: Any) -> Any:
    """For `float` in a loop. Python's own needs the very value, which holds for one round."""
    [number] = arguments if len(arguments) == 1 and not named else [None]
    kind = recorder.class_of(number) if type(number) is Proxy else None
    if (
        kind in (float, int, np.float64, np.float32)
        and recorder.can_repeat
        and not recorder.is_strict
    ):
        return recorder.perform(float, None, arguments, {}, Effect.PURE, "float")
    return float(*arguments, **named)


def length(recorder: "Recorder", value: Any) -> Any:
    if not is_array(value) or recorder.books.holds(value):
        return len(value)
    has_rows = recorder.is_active and value._tw.node.typed.shape
    if has_rows and not dispatching.is_labelled(value._tw):
        return recorder.size_proxy(dispatching.known_type(recorder, value).shape[0])
    return recorder.size_proxy(len(value))


def iterate(recorder: "Recorder", proxy: Proxy, backward: bool) -> Iterator[Any]:
    counter = None if backward else recorder.loops.stand_in(iter)
    if counted := counter and counter(proxy):
        return counted  # type: ignore[no-any-return]
    shape, function = proxy._tw.node.typed.shape, reversed if backward else iter
    items: Iterator[Any] = recorder.items(proxy, backward)
    if not shape:
        items = recorder.perform(function, None, (proxy,), {}, Effect.UNKNOWN, "a loop")
    elif (
        len(shape) == 1 and shape[0] > MOST_ITEMS and not (recorder.must_fuse or recorder.libraries)
    ):
        recorder.give_up("it loops over the elements of an array")
        items = items if recorder.tests_identity else recorder.forward(function, (proxy,), {})
    return items
