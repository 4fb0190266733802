"""Each use of an array's proxy, sent to what can record it. What nothing can, NumPy does."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.frontends.python.membrane.proxies import IN_PLACE, Proxy
from tilewise.frontends.python.membrane.vocabulary import (
    NUMBERS,
    Effect,
    effect_of,
    is_known_ufunc,
    makes_from_sizes,
    spelling_of,
)
from tilewise.frontends.python.tensor_methods import check_scan
from tilewise.runtime.recording.float_errors import raises_float_errors
from tilewise.runtime.recording.inference.operations import attribute, method
from tilewise.runtime.recording.inference.typed import Typed, ghost, hinted, size_of
from tilewise.runtime.recording.pending.operands import (
    NotFusedError,
    arrays_in,
    is_array,
    number_in,
)
from tilewise.runtime.recording.pending.values import ArrayHandle, Value
from tilewise.runtime.recording.steps import fusing, preconditions, subscripts, views
from tilewise.runtime.recording.steps.encoding import Lifting
from tilewise.runtime.recording.steps.flags import flags_of
from tilewise.runtime.recording.steps.uses import Use, rewritten, use_of_method

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

_NOT_FUSED: Any = object()
_FACTS: dict[str, Callable[[Typed], Any]] = {
    "shape": lambda typed: typed.shape,
    "ndim": lambda typed: len(typed.shape),
    "size": size_of,
    "itemsize": lambda typed: typed.dtype.itemsize,
    "nbytes": lambda typed: size_of(typed) * typed.dtype.itemsize,
}
_FROM_LISTS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray)
_SYMBOLS = {operator.getitem: "indexing", operator.setitem: "an assignment", operator.matmul: "@"}


def is_labelled(handle: ArrayHandle) -> bool:
    """Whether it is an array of a library of which element-wise math alone is fused."""
    library = handle.node.library
    return bool(library and library.is_on_host)


def _attempt(recorder: "Recorder", way: Callable[..., Any], *arguments: Any) -> Any:
    if recorder.may_defer():
        try:
            return way(recorder, *arguments)
        except NotFusedError as error:
            recorder.outside.cause = error.cause
    return _NOT_FUSED


def _elementwise(
    recorder: "Recorder", function: Any, operands: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    def as_operand(inner: Any) -> Any:
        if type(inner) is np.ndarray:
            recorder.lose_track("it has got hold of a real array")
            return recorder.wrap(inner, None)
        kind = recorder.class_of(inner) if type(inner) is Proxy else type(inner)
        if kind in (list, tuple) and recorder.is_data(inner):
            return call(recorder, np.asarray, Use.OTHER, (inner,), {})
        return inner

    converted = list(map(as_operand, operands))
    return _attempt(recorder, fusing.apply, function, converted, named, Lifting.ALL)


def _effect(recorder: "Recorder", on_data: Effect, operands: Sequence[Any]) -> Effect:
    return on_data if all(map(recorder.is_data, operands)) else Effect.UNKNOWN


def operate(recorder: "Recorder", function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """An operator with an array among its operands, or a subscript of an array."""
    first = operands[0]
    if function in IN_PLACE and _is_replaced(first):
        function = IN_PLACE[function]
    result = _NOT_FUSED
    can_write = function is operator.setitem and first._tw.node.typed.kind is np.ndarray
    if (can_write or function is operator.getitem) and _is_flag(first, operands[1]):
        if is_array(operands[1]):
            return function(first[None], operands[1][None], *operands[2:])
        rows = first[None][: int(operands[1])]
        return function(rows, ..., operands[2]) if can_write else np.copy(rows)
    if function is operator.getitem or function is operator.setitem:
        recorder.check_use(first._tw)
        way = subscripts.read if function is operator.getitem else subscripts.write
        if not is_labelled(first._tw):
            result = _attempt(recorder, way, *operands)
    elif function is operator.mul and recorder.repeats(operands):
        return NotImplemented
    elif function is operator.mul and _repeats_outer(recorder, operands):
        pass
    elif function is not round and function.__module__ != "math":
        result = _elementwise(recorder, function, operands, {})
    if result is not _NOT_FUSED:
        return result
    index = arrays_in(operands[1:]) if function is operator.getitem else ()
    if any(handle.node.typed.dtype.kind == "b" for handle in index):
        recorder.outside.note_varying_size()
    writes = function in IN_PLACE or function is operator.setitem
    effect = Effect.UNKNOWN if writes else _effect(recorder, Effect.PURE, operands)
    spelled = _SYMBOLS.get(function) or function.__name__.strip("_")
    return recorder.perform(function, None, operands, {}, effect, spelled)


def _is_flag(array: Proxy, index: Any) -> bool:
    """Whether an index is a mask with no axes, which is the same as one along a new axis."""
    if is_array(index) and not index._tw.node.library:
        is_mask = index._tw.node.typed[1:3] == (np.dtype(bool), ())
    else:
        is_mask = type(index) is bool
    return is_mask and not array._tw.node.library


def _repeats_outer(recorder: "Recorder", operands: Sequence[Any]) -> bool:
    """Whether a product is of one of NumPy's integers and a list from outside."""
    kinds = [recorder.class_of(one) if type(one) is Proxy else type(one) for one in operands]
    return any(kind in (list, tuple) for kind in kinds) and np.ndarray not in kinds


def _is_replaced(target: Any) -> bool:
    """Whether `+=` gives it a new value, and leaves the old one alone."""
    if not is_array(target):
        return number_in(target) is not None
    node: Value = target._tw.node
    return node.typed.kind is not np.ndarray or bool(
        node.library and not node.library.updates_in_place
    )


def call(
    recorder: "Recorder", function: Any, use: Use, arguments: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    """One of NumPy's, SciPy's or Tilewise's functions that may be fused."""
    if function is np.where or function in _FROM_LISTS[:2]:
        arguments = tuple(_without_labels(recorder, inner, function) for inner in arguments)
    result = _attempt_call(recorder, function, use, arguments, named)
    if result is not _NOT_FUSED:
        return result
    if function is np.where and len(arguments) == 1:
        recorder.outside.note_varying_size()
    is_grid = getattr(function, "__name__", "") == "__getitem__"
    on_data = Effect.PURE if is_grid else effect_of(function, list(map(is_array, arguments)), named)
    effect = _effect(recorder, on_data, (*arguments, *named.values()))
    if recorder.precision and is_known_ufunc(function) and effect is not on_data:
        foreign = next(
            inner for inner in (*arguments, *named.values()) if not recorder.is_data(inner)
        )
        kind = recorder.class_of(foreign) if type(foreign) is Proxy else type(foreign)
        recorder.refuse(
            UnsupportedError(
                f"{spelling_of(function)} of a {kind.__name__} would not run at the precision "
                f'"{recorder.precision}". Pass a NumPy array, or leave precision= out.'
            )
        )
    return recorder.perform(function, None, arguments, named, effect)


def _without_labels(recorder: "Recorder", inner: Any, function: Any) -> Any:
    """For the functions that take any library's array as a plain one."""
    if not (is_array(inner) and is_labelled(inner._tw)):
        return inner
    array = np.asarray(inner._tw.value)
    if function is np.asarray and recorder.must_fuse and array.flags.writeable:
        recorder.lose_track("it has two arrays that share memory")
    return recorder.wrap(array, recorder.script.step(""))


def _attempt_call(
    recorder: "Recorder", function: Any, use: Use, arguments: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    handles = arrays_in((*arguments, *named.values()))
    other = rewritten(function)
    if any(map(is_labelled, handles)) and (other or use in (Use.FACT, Use.VIEW)):
        return _NOT_FUSED
    if other:
        arrays = arguments[: 1 if function is np.piecewise else None]
        has_axes = all(is_array(one) and one._tw.node.typed.shape for one in arrays)
        if arrays and (
            has_axes or (function is np.broadcast_arrays and all(map(is_array, arrays)))
        ):
            return other(*arguments, **named)
    if use is Use.FACT:
        return _NOT_FUSED if named else _fact(recorder, function, arguments)
    if use is Use.VIEW:
        return _attempt(recorder, views.view, function, arguments, named)
    if _is_numpys_to_make(recorder, function, arguments, named, handles):
        return _NOT_FUSED
    if not preconditions.holds(recorder, getattr(function, "__name__", ""), arguments, named):
        return _NOT_FUSED
    if use is Use.OTHER:
        lifting = Lifting.NONE if function is np.arange else Lifting.FLOATS
        return _attempt(recorder, fusing.apply, function, arguments, named, lifting)
    if is_known_ufunc(function) and not function.signature and named.get("where", True) is not True:
        out = named.get("out")
        target: Any = out[0] if type(out) is tuple and len(out) == 1 else out
        if is_array(target) and target._tw.node.array is not None and not target._tw.node.library:
            return _update_where(recorder, function, arguments, named, target)
    return _elementwise(recorder, function, arguments, named)


def _is_numpys_to_make(
    recorder: "Recorder",
    function: Any,
    arguments: Sequence[Any],
    named: Mapping[str, Any],
    handles: Sequence[ArrayHandle],
) -> bool:
    """A table is better read than spelled out in the loop, unless that runs on another device."""
    if function in _FROM_LISTS and not handles:
        is_outer = not arguments or (
            type(arguments[0]) is Proxy and number_in(arguments[0]) is None
        )
        return is_outer or not recorder.libraries
    has_order = "order" in named or any(type(one) is str and one in ("C", "F") for one in arguments)
    return has_order and makes_from_sizes(function)


def _update_where(
    recorder: "Recorder",
    ufunc: np.ufunc,
    operands: Sequence[Any],
    named: Mapping[str, Any],
    target: Proxy,
) -> Any:
    """Only the elements under the mask may be written, and only they may raise an error."""
    if len(named) > 2 or raises_float_errors() or not target._tw.node.array.flags.writeable:
        return _NOT_FUSED
    result = _elementwise(recorder, ufunc, operands, {})
    if result is _NOT_FUSED:
        return _NOT_FUSED
    if not np.can_cast(result._tw.node.typed.dtype, target._tw.node.typed.dtype, "same_kind"):
        return _NOT_FUSED
    mask = named["where"]
    if result._tw.node.weight.costly and is_array(mask):  # The loop then skips idle vectors.
        masked = _elementwise(recorder, np.where, (mask, result, 0), {})
        result = result if masked is _NOT_FUSED else masked
    call(recorder, np.copyto, Use.ELEMENTWISE, (target, result), {"where": mask})
    return target


def known_type(recorder: "Recorder", proxy: Proxy) -> Typed:
    """With all of its sizes."""
    recorder.check_use(proxy._tw)
    if proxy._tw.node.mask:
        recorder.outside.gather([proxy._tw])
    return proxy._tw.node.typed  # type: ignore[no-any-return]


def _example(recorder: "Recorder", inner: Any, needs_sizes: bool = True) -> Any:
    """Something of the same type, whose elements nobody may read."""
    if not is_array(inner):
        return recorder.real(inner)
    typed = hinted(known_type(recorder, inner) if needs_sizes else inner._tw.node.typed)
    return ghost(typed) if typed.kind is np.ndarray else np.zeros((), typed.dtype)[()]


def _fact(recorder: "Recorder", function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Of a number, only the type counts, which is guarded already."""
    for place, inner in enumerate(arguments):
        if type(inner) is not Proxy:
            items = inner if type(inner) is tuple and function is np.isdtype else (inner,)
            is_known = all(type(one) in (type, str, bool, NoneType, *NUMBERS) for one in items)
        elif is_array(inner) or inner._tw.name is None:
            is_known = True
        else:
            is_known = number_in(inner) is not None and not (place and function is np.size)
        if not is_known:
            return _NOT_FUSED
    try:
        needs_sizes = function in (np.shape, np.size)
        fact = function(*(_example(recorder, inner, needs_sizes) for inner in arguments))
    except Exception:
        return _NOT_FUSED
    if function not in (np.shape, np.size):
        return recorder.wrap(fact, None)
    if is_array(arguments[0]):
        shape = known_type(recorder, arguments[0]).shape
        axis = _example(recorder, arguments[1]) if arguments[1:] else None
        fact = shape if function is np.shape else math.prod(shape) if axis is None else shape[axis]
    return recorder.size_proxy(fact)


def read_attribute(recorder: "Recorder", proxy: Proxy, name: str) -> Any:
    node: Value = proxy._tw.node
    kind = recorder.class_of(proxy)
    if name == "__class__":
        return recorder.wrap(kind, None)
    if not is_labelled(proxy._tw):
        if name == "dtype":
            dtype = node.typed.dtype
            return recorder.wrap(node.library.dtype(dtype) if node.library else dtype, None)
        if name in _FACTS:
            fact = _FACTS[name](known_type(recorder, proxy))
            return fact if name in ("ndim", "itemsize") else recorder.size_proxy(fact)
        if name == "device" and not node.library and hasattr(kind, name):
            return "cpu"
        if name == "__array_namespace__" and (node.library or hasattr(kind, name)):
            return partial(recorder.namespace_of, proxy)
        if name == "flags" and (flags := flags_of(recorder, proxy)) is not None:
            return flags
        if name in ("T", "mT", "real", "imag"):
            recorder.books.release(node)
            use = Use.VIEW if name.endswith("T") else Use.OTHER
            result = _attempt_call(recorder, attribute(name), use, (proxy,), {})
            if result is not _NOT_FUSED:
                return result
        elif callable(getattr(node.typed.kind, name, None)):
            return partial(recorder.call_method, proxy, name)
        elif not hasattr(kind, name):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    return recorder.perform(attribute(name), None, (proxy,), {}, Effect.PURE, f".{name}")


def call_method(
    recorder: "Recorder", proxy: Proxy, name: str, arguments: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    node, refusal = proxy._tw.node, None
    if node.library:
        try:
            check_scan(name, proxy, arguments, named)
            name, refusal = node.library.method(name, arguments, named)
        except TilewiseError as error:
            recorder.refuse(error)
    given, use = (proxy, *arguments), use_of_method(name)
    result = _attempt_call(recorder, method(name), use, given, named) if use else _NOT_FUSED
    if result is not _NOT_FUSED:
        if refusal:
            result._tw.refusal = refusal
        return result
    like = np.zeros((), node.typed.dtype)[... if node.typed.kind is np.ndarray else ()]
    on_data = effect_of(getattr(like, name), list(map(is_array, arguments)), named)
    effect = _effect(recorder, on_data, (*arguments, *named.values()))
    return recorder.perform(method(name), None, given, named, effect, f".{name}")
