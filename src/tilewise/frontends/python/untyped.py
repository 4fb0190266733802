"""Recording: a function, called on values that have no dtype yet, leaves a list of steps.

Played back on traced values, the steps make the graph that the function itself would make, for
any dtypes. They are plain JSON data, and part of the format that kernels are pickled in.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.aliases import is_array, view
from tilewise.frontends.python.forms.registry import compose
from tilewise.frontends.python.trace import as_results
from tilewise.frontends.python.updates import holds, operated, update
from tilewise.ir.dtypes import DTYPES, DType, as_dtype, unsigned_like
from tilewise.ir.node import constant
from tilewise.ops import conversions
from tilewise.ops.along.registry import along
from tilewise.ops.guards import SpecializationError
from tilewise.ops.registry import Precision
from tilewise.ops.traced import (
    Traced,
    apply,
    apply_operator,
    as_traced,
    at_precision_of,
    current_precision,
    fresh,
)


def _strong(value: Any) -> Traced:
    """A kernel's result has a dtype of its own, even if it was made from Python scalars."""
    return Traced(as_traced(value).node)


class _OtherDtypeError(Exception):
    """The function looked at a dtype, and this recording shows what it did for another."""


def _assume_dtype(value: Traced, dtype: DType) -> Traced:
    if value.dtype != dtype:
        raise _OtherDtypeError
    return value


# Old pickles hold these names, and call the functions with the arguments that they take today.
_STEPS: dict[str, Callable[..., Traced]] = {
    "op": apply,
    "operator": apply_operator,
    "cast": conversions.cast,
    "reinterpret": conversions.reinterpret,
    "quantize": conversions.quantize,
    "dequantize": conversions.dequantize,
    "scalar": fresh,
    "strong": _strong,
    "assume_dtype": _assume_dtype,
    # From format 2 on.
    "update": update,
    "along": along,
    "compose": compose,
    "view": view,
}
_WITH_PRECISION = ("op", "operator", "along", "compose")
_STEP_NAMES = {step.__name__: name for name, step in _STEPS.items()}


class Recording(NamedTuple):
    """Values are numbered in order: the arguments, then one for each step."""

    # [name, arguments, options]
    steps: list[Any]
    results: list[Any]
    returns_tuple: bool
    # In formats 1 and 2, the operators that were `+=` and its like.
    in_place: Sequence[int] = ()


def _encode(item: Any) -> Any:
    if isinstance(item, _Untyped):
        return item.number
    if isinstance(item, Traced):
        raise UnsupportedError("An array that the function makes of a size needs the dtypes.")
    if item is None or isinstance(item, str):
        return item
    if isinstance(item, tuple):
        return {"axes": item}
    if isinstance(item, np.dtype):
        return {"dtype": item.name}
    as_traced(item)  # Refuses all but scalars.
    if isinstance(item, np.generic | np.ndarray):
        dtype = as_dtype(item.dtype)
        return {"dtype": dtype.name, "bits": constant(item, dtype).attribute}
    return {"float": item.hex()} if isinstance(item, float) else {"integer": item}


def _decode(item: Any, values: Sequence[Traced]) -> Any:
    match item:
        case int(number):
            return values[number]
        case {"dtype": name, "bits": bits}:
            dtype = as_dtype(name)
            return np.array(bits, unsigned_like(dtype)).view(dtype)[()]
        case {"dtype": name}:
            return as_dtype(name)
        case {"axes": axes}:
            return tuple(axes)
        case {"float": digits}:
            return float.fromhex(digits)
        case {"integer": number}:
            return number
    return item


class _Untyped(Traced):
    recorder: "_Recorder"
    weak = False

    def __init__(self, recorder: "_Recorder", number: int) -> None:
        self.recorder = recorder
        self.number = number
        self.source = None

    @property
    def dtype(self) -> DType:
        return self.recorder.dtype_of(self)

    def __repr__(self) -> str:
        return "<traced value>"


class _Recorder:
    """One run of the function. When it asks for a dtype, `choices` says which one it is told."""

    def __init__(self, argument_count: int, choices: list[int]) -> None:
        self.arguments = [_Untyped(self, number) for number in range(argument_count)]
        self.steps: list[Any] = []
        self._choices = choices
        self._questions = 0
        self._dtypes: dict[int, DType] = {}

    def add(self, step: Callable[..., Traced], /, *args: Any, **options: Any) -> Traced:
        name = _STEP_NAMES[step.__name__]
        if name in _WITH_PRECISION and current_precision.get() and not options.get("precision"):
            options["precision"] = current_precision.get()
        encoded = {option: _encode(item) for option, item in options.items()}
        result = _Untyped(self, len(self.arguments) + len(self.steps))
        self.steps.append([name, [_encode(item) for item in args], encoded])
        if name == "cast":
            self._dtypes[result.number] = options["dtype"] if "dtype" in options else args[1]
        return result

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], precision: Precision | None
    ) -> Any:
        """Another kernel's function, called from the one that is being recorded."""
        values = [
            argument if isinstance(argument, Traced) else self.add(fresh, argument)
            for argument in arguments
        ]
        start = len(self.steps)
        with at_precision_of(precision):
            try:
                results, several = as_results(function(*values))
            except SpecializationError:
                # It may be a number that the caller has written out.
                del self.steps[start:]
                first = len(self.arguments) + start
                self._dtypes = {n: dtype for n, dtype in self._dtypes.items() if n < first}
                results, several = as_results(function(*arguments))
        results = [
            result if self._is_strong(result) else self.add(_strong, result) for result in results
        ]
        return tuple(results) if several else results[0]

    def _is_strong(self, value: Any) -> bool:
        if isinstance(value, str):
            return True
        place = value.number - len(self.arguments) if isinstance(value, _Untyped) else -1
        return place >= 0 and self.steps[place][0] not in ("operator", "scalar", "update")

    def dtype_of(self, value: _Untyped) -> DType:
        if value.number not in self._dtypes:
            if self._questions == len(self._choices):
                self._choices.append(0)
            self._dtypes[value.number] = DTYPES[self._choices[self._questions]]
            self._questions += 1
            self.add(_assume_dtype, value, self._dtypes[value.number])
        return self._dtypes[value.number]


def record(function: Callable[..., Any], argument_count: int) -> Iterator[Recording | Exception]:
    """What the function does or raises: once, or if it reads `.dtype`, for every answer."""
    choices: list[int] = []
    while True:
        recorder = _Recorder(argument_count, choices)
        try:
            results, several = as_results(function(*recorder.arguments))
            outcome: Recording | Exception = Recording(
                recorder.steps, [_encode(result) for result in results], several
            )
        except Exception as error:
            outcome = error
        yield outcome
        while choices and choices[-1] == len(DTYPES) - 1:
            choices.pop()
        if not choices:
            return
        choices[-1] += 1


def _operated_in_format_1(target: Traced, result: Traced) -> Traced:
    """Where NumPy refuses `target += other`, the kernel that was saved meant `target + other`."""
    if result.dtype == target.dtype or target.weak or not is_array(target):
        return operated(target, result) if result.dtype == target.dtype else result
    fits = holds(target.dtype, result.dtype) and result.ndim <= target.ndim
    return operated(target, result) if fits else result


def play(recording: Recording, arguments: Sequence[Traced]) -> Any:
    """What the function would return, or None if the recording is for other dtypes."""
    values = list(arguments)
    in_place = set(recording.in_place)
    try:
        for place, (name, args, options) in enumerate(recording.steps):
            decoded = {option: _decode(item, values) for option, item in options.items()}
            values.append(_STEPS[name](*(_decode(item, values) for item in args), **decoded))
            if place in in_place:
                values[-1] = _operated_in_format_1(values[args[1]], values[-1])
    except _OtherDtypeError:
        return None
    results = tuple(_decode(item, values) for item in recording.results)
    return results if recording.returns_tuple else results[0]
