"""Views. That of a NumPy leaf is real, and any other is derived from its owner at each use."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.runtime.recording.inference.operations import OPERAND, Operation
from tilewise.runtime.recording.inference.outcomes import Role, Weight
from tilewise.runtime.recording.inference.typed import Typed, is_contiguous
from tilewise.runtime.recording.inference.view_outcomes import RESHAPES, view_outcome
from tilewise.runtime.recording.pending.operands import NotFusedError, checked, is_array, values_of
from tilewise.runtime.recording.pending.values import Value, ViewStep, number_value, pending
from tilewise.runtime.recording.steps.encoding import Encoder, Lifting

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

# Past this, real memory is cheaper than a graph.
_MOST_VIEWS = 16
_COPYING = Weight(has_axes=True)


def view(
    recorder: "Recorder",
    function: Callable[..., Any],
    arguments: Sequence[Any],
    named: Mapping[str, Any],
) -> Any:
    """A function that gives views of its first argument, or where it can't, a copy."""
    if not arguments or not is_array(arguments[0]):
        raise NotFusedError
    encoder = Encoder(recorder, Lifting.NONE)
    operation = Operation(
        function, (OPERAND, *encoder.template(function, arguments, named, 1)), tuple(named)
    )
    if len(encoder.operands) > encoder.size_count:
        raise NotFusedError
    encoder.guard_constants()
    return viewed(recorder, arguments[0], operation, encoder.operands)


def _is_surely_one_view(operation: Operation, typed: Typed) -> bool:
    name = operation.function.__name__
    if name not in RESHAPES:
        return "split" not in name
    return is_contiguous(typed) and not (operation.keywords or operation.has_text)


def viewed(
    recorder: "Recorder",
    base: Proxy,
    operation: Operation,
    operands: Sequence[Proxy] = (),
    is_target: bool = False,
) -> Any:
    """`operands` are the sizes that the operation takes."""
    handle, arrays = base._tw, recorder.arrays
    sizes = tuple(map(number_value, operands))
    if handle.node.mask:
        recorder.outside.gather([handle])
    if len(handle.views) >= _MOST_VIEWS:
        arrays.settle([handle])
    arrays.rebase_if_cheaper(handle)
    node = handle.node
    is_leaf = node.array is not None and not node.library and node.typed.kind is np.ndarray
    if is_leaf and _is_surely_one_view(operation, node.typed):
        return _real_view(recorder, base, operation, sizes)
    outcome = checked(view_outcome(operation, tuple([value.typed for value in (node, *sizes)])))
    if outcome.role is Role.SAME:
        return base
    # A slice of a Dask array is an array of its own.
    is_apart = node.library and not (node.library.updates_in_place or is_target)
    results = []
    for place, typed in enumerate(outcome.results):
        own = operation._replace(pick=place) if outcome.container else operation
        if outcome.role is Role.NEW or is_apart:
            values = values_of(recorder, [base, *operands])
            results.append(recorder.defer(pending(own, values, typed, _COPYING)))
        elif is_leaf:
            results.append(_real_view(recorder, base, own, sizes))
        else:
            described = Value(typed, None, None, node.library, node.is_data)
            owner = base if handle.owner is None else handle.owner
            owner._tw.viewed_by.add(own)
            results.append(arrays.proxy(described, owner))
            results[-1]._tw.views = (
                *handle.views,
                ViewStep(own, sizes, typed, outcome.is_writable),
            )
    return outcome.container(results) if outcome.container else results[0]


def _real_view(
    recorder: "Recorder", base: Proxy, operation: Operation, sizes: tuple[Value, ...]
) -> Proxy:
    try:
        value = recorder.arrays.view(base._tw.node, operation, sizes)
    except Exception:
        raise NotFusedError from None
    assert value
    return base if value is base._tw.node else recorder.arrays.proxy(value)
