"""The type of each array that enters a recorded run, and the guards that a replay needs for it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.membrane.script import ARRAY_GUARD, Name
from tilewise.runtime.recording.libraries import Library
from tilewise.runtime.recording.typed import Typed, has_symbols, typed_of

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder


def guarded_array(recorder: "Recorder", array: Any, name: Name | None) -> Typed:
    typed = recorder.sizes.of_array(array, typed_of(array), name, "{0}.strides")
    if not has_symbols(typed):
        recorder.script.require(ARRAY_GUARD, name or array, type(array), *typed[1:])
    return typed


def guarded_scalar(recorder: "Recorder", scalar: Any, name: Name | None) -> Typed:
    recorder.script.guard("type({0}) is {1}", name, type(scalar))
    if type(scalar) in (np.datetime64, np.timedelta64):
        recorder.script.guard("{0}.dtype == {1}", name, scalar.dtype)
    return typed_of(scalar)


def guarded_foreign(recorder: "Recorder", array: Any, name: Name | None, library: Library) -> Typed:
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
