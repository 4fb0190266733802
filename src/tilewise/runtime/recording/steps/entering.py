"""The arrays that enter a recorded run: their proxies, and the guards that a replay needs."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.membrane.crossing import is_individual
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.script import ARRAY_GUARD, Name, Work
from tilewise.frontends.python.membrane.vocabulary import NUMBERS
from tilewise.runtime.recording.copying import copied
from tilewise.runtime.recording.inference.typed import Typed, has_symbols, typed_of
from tilewise.runtime.recording.libraries import Library, installed
from tilewise.runtime.recording.pending.operands import is_array
from tilewise.runtime.recording.pending.values import FRESH, Value
from tilewise.runtime.recording.steps import dispatching

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


class Origin(NamedTuple):
    """Of the arrays that are coming in."""

    # Whether they are what the kernel is there to work on, and not just captured or made up.
    is_data: bool = True
    # Whether nothing else can have seen them.
    is_fresh: bool = False
    is_argument: bool = False


ANYWHERE, CAPTURED, ARGUMENT = Origin(), Origin(False), Origin(is_argument=True)


def wrap_array(recorder: "Recorder", value: Any, name: Name | None, origin: Origin) -> Any:
    """The inner form of an array or of a NumPy scalar. None if no kernel computes on the value."""
    kind = type(value)
    if (kind is np.ndarray or kind is np.memmap) and not value.dtype.hasobject:
        typed = _guarded_array(recorder, value, name)
    elif issubclass(kind, np.generic) and not issubclass(kind, np.flexible):
        typed = _guarded_scalar(recorder, value, name)
        if kind is np.bool_ and origin is CAPTURED and recorder.tests_identity:
            recorder.give_up("it may test for np.True_ or np.False_ with `is`")
    else:
        library = installed.library_of(kind)
        if library is None or (library.is_on_host and not origin.is_argument):
            return None
        leaf = Value(_guarded_foreign(recorder, value, name, library), value, name, library, True)
        recorder.libraries.add(library)
        return recorder.remember(value, recorder.arrays.proxy(leaf), name)
    if not (recorder.can_wait or recorder.must_fuse or recorder.tests_identity):
        return value
    leaf = Value(typed, value, name, None, origin.is_data and typed.kind is np.ndarray)
    if origin.is_fresh and typed.kind is np.ndarray and value.base is None:
        leaf.root = FRESH
    return recorder.remember(value, recorder.arrays.proxy(leaf), name)


def _guarded_array(recorder: "Recorder", array: Any, name: Name | None) -> Typed:
    typed = recorder.sizes.of_array(array, typed_of(array), name, "{0}.strides")
    if not has_symbols(typed):
        recorder.script.require(ARRAY_GUARD, name or array, type(array), *typed[1:])
    return typed


def _guarded_scalar(recorder: "Recorder", scalar: Any, name: Name | None) -> Typed:
    recorder.script.guard("type({0}) is {1}", name, type(scalar))
    if type(scalar) in (np.datetime64, np.timedelta64):
        recorder.script.guard("{0}.dtype == {1}", name, scalar.dtype)
    return typed_of(scalar)


def _guarded_foreign(
    recorder: "Recorder", array: Any, name: Name | None, library: Library
) -> Typed:
    try:
        typed = library.typed(array)
    except TilewiseError as error:
        recorder.stop(str(error), error, library)
    library.check_class(recorder.script, array)
    if template := library.strides_template:
        typed = recorder.sizes.of_array(array, typed, name, template, typed.dtype.itemsize)
    if recorder.script.is_open and not has_symbols(typed):
        library.guard(recorder.script, name, array)
    return typed


def copied_argument(recorder: "Recorder", inner: Any) -> Any:
    """For a kernel that must not write to its arguments."""
    kind = recorder.class_of(inner) if type(inner) is Proxy else type(inner)
    if is_array(inner):
        if inner._tw.node.typed.kind is not np.ndarray or dispatching.is_labelled(inner._tw):
            return inner
        return recorder.call_outside(np.copy, None, (inner,), {})
    if kind in (tuple, list):
        return kind(map(recorder.copied, inner))
    if kind is dict:
        return {key: recorder.copied(value) for key, value in inner.items()}
    if type(inner) is not Proxy or kind in NUMBERS or is_individual(inner._tw.value):
        return inner
    if recorder.arrays.written:
        recorder.arrays.commit()
    step = recorder.script.step("{0}({1})", copied, recorder.name_of(inner), work=Work.READS)
    return recorder.wrap(copied(inner._tw.value), step)
