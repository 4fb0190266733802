"""The membrane of a trace that is to be kept as a graph: for a pickle, a plan, or a compiler.

Its arrays are `Traced` values, which may lack shapes and even dtypes. Whatever the function reads
from outside becomes a constant, and whatever a graph can't hold is refused.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise._forking import imported
from tilewise.frontends.python import aliases, trace
from tilewise.frontends.python.constants import StandIn
from tilewise.frontends.python.membrane.crossing import Abandoned
from tilewise.frontends.python.membrane.instances import is_inside
from tilewise.frontends.python.membrane.membrane import Membrane
from tilewise.frontends.python.membrane.proxies import IN_PLACE, Proxy
from tilewise.frontends.python.membrane.script import Name, Script, Work
from tilewise.frontends.python.membrane.vocabulary import (
    NUMBERS,
    Effect,
    can_enter,
    facts_of,
    is_grid,
    is_known_ufunc,
    makes_from_sizes,
    package_of,
    traceable,
)
from tilewise.frontends.python.tensor_methods import check_scan, differs_on_tensors, outline
from tilewise.frontends.python.wrapper import CAPTURED
from tilewise.ir.dtypes import BOOL, DType
from tilewise.ops.guards import SpecializationError, current_run
from tilewise.ops.traced import Traced, at_precision_of, fresh

_TAKE_TABLES = (np.interp, np.polyval, np.digitize, np.isin)


class Purpose(Enum):
    # A plan, or source or object code.
    CODE = auto()
    PICKLE = auto()
    # A call on arrays whose sizes are symbols.
    CALL = auto()


class Tracing:
    """How a user's function is to be traced, and what its traces have found."""

    def __init__(self, purpose: Purpose, library: Any = None, captured: Sequence[Any] = ()) -> None:
        self.purpose, self.library = purpose, library
        # The arrays that the function gets as further keywords, and those that it should get too.
        self.captured, self.wanted = captured, list[Any]()
        # Whether the graph depends on nothing but what `guards` test.
        self.is_guarded = True
        self.guards = Script(purpose is Purpose.CALL)
        # One that the graph has in NumPy's sense, where PyTorch has another.
        self.numpys_method: str | None = None

    @property
    def keywords(self) -> tuple[str, ...]:
        return tuple(f"{CAPTURED}{place}" for place in range(len(self.captured)))

    def run(self, function: Callable[..., Any], positional: Any, named: Any, swaps: bool) -> Any:
        """With `swaps`, even `np.zeros(3)` gives a traced value, which can then be written to."""
        membrane = _Symbolic(self, [named.pop(keyword) for keyword in self.keywords], swaps)
        try:
            return membrane.run(function, positional, named)
        except Abandoned as abandoned:
            error = abandoned.error or _no_graph(abandoned.reason)
            raise error.with_traceback(abandoned.__traceback__) from None
        finally:
            membrane.close()


def _no_graph(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"The kernel is not wholly a graph, as a pickle, a plan or an export must be: {reason}. "
        "Do that outside the kernel."
    )


def _is_traced(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, Traced) or kind.__module__ == "tilewise.frontends.python.forms.sizes"


def _index_dtype(part: Any) -> DType | None:
    is_array = type(part) is np.ndarray or (isinstance(part, Traced) and not part.is_pythons)
    return part.dtype if is_array else None


def _stands_for_traced(inner: Any) -> bool:
    return type(inner) is Proxy and _is_traced(inner._tw.value)


def _is_same(first: Any, second: Any) -> bool:
    types = [(array.dtype, array.shape) for array in (first, second)]
    return types[0] == types[1] and first.tobytes() == second.tobytes()


class _Symbolic(Membrane):
    def __init__(self, tracing: Tracing, captured: Sequence[Traced], swaps: bool) -> None:
        super().__init__(tracing.guards, None)
        self._tracing, self._captured, self._swaps = tracing, captured, swaps
        self._steps = 0
        self._arguments: list[Traced] = []
        # The containers and objects that were built for this run. Their builder sees any change.
        self._given: dict[int, Any] = {}
        # Real arrays that this run has made, and so may write to.
        self._made: dict[int, Any] = {}
        self._ambiguous: dict[int, tuple[Any, str]] = {}

    def run(self, function: Callable[..., Any], positional: Any, named: Any) -> Any:
        self._note_given([*positional, *named.values()])
        arguments = tuple(self.wrap(value, None) for value in positional)
        options = {key: self.wrap(value, None) for key, value in named.items()}
        try:
            result = self.call_function(function, None, arguments, options)
        except Exception:
            if not self.failure:
                raise
        if self.failure:
            raise self.failure
        self.synchronize()
        results = self.real(result)
        if type(results) in (tuple, list):
            return type(results)(map(self._as_result, results))
        return None if results is None else self._as_result(results)

    def _as_result(self, value: Any) -> Any:
        purpose = self._tracing.purpose
        if id(value) in self._ambiguous:
            self._refuse(UnsupportedError(self._ambiguous[id(value)][1]))
        if isinstance(value, Traced):
            if not value.recorder:
                owner = aliases.owner(value)
                is_view = any(owner is aliases.storage(given) for given in self._arguments)
                self._tracing.is_guarded &= not (is_view or value.weak)
            return value
        is_number = isinstance(value, int | float | np.number | np.bool_)
        # As a constant of the graph, it would take the shape of the arguments.
        if purpose is Purpose.PICKLE and (is_number or type(value) is np.ndarray):
            return self._captured_input(np.asarray(value))
        if purpose is not Purpose.CODE or not is_number:
            self.abandon(f"it returns a value of the type {type(value).__name__}")
        return value

    def _note_given(self, values: Any) -> None:
        for value in values:
            if isinstance(value, Traced):
                self._arguments.append(value)
            elif type(value) in (list, tuple, dict) or issubclass(type(value), StandIn):
                self._given[id(value)] = value
                if not issubclass(type(value), StandIn):
                    self._note_given(value.values() if type(value) is dict else value)

    def _refuse(self, error: TilewiseError) -> NoReturn:
        self.abandon(str(error), error)

    def note_effect(self, reason: str) -> None:
        self.abandon(reason)

    def lose_track(self, reason: str) -> None:
        self.abandon(reason)

    def prepare(
        self, spelled: str | None, operands: Sequence[Any], effect: Effect, is_deep: bool
    ) -> Work:
        return Work.NONE

    def wrap(self, value: Any, name: Name | None) -> Any:
        if type(value) not in NUMBERS:
            return super().wrap(value, name)
        self.script.guard("type({0}) is {1}", name, type(value))
        return self.reveal(value, name)

    def wrap_result(self, value: Any, name: Name | None) -> Any:
        if type(value) is np.ndarray and value.base is None and id(value) not in self._proxies:
            self._made[id(value)] = value
        return self.wrap(value, name)

    def wrap_object(self, value: Any, name: Name | None) -> Any:
        kind = type(value)
        if issubclass(kind, np.number | np.bool_):
            self.script.guard("type({0}) is {1} and {0} == {2}", name, kind, value)
        elif hasattr(kind, "__array__") and not _is_traced(value) and id(value) not in self._made:
            self._tracing.is_guarded = False
        given = (other for other in self._given.values() if issubclass(type(other), StandIn))
        if self.tests_identity and any(other.__class__ is kind for other in given):
            self.abandon(f"`is` can't tell which {kind.__name__} it has been given")
        return super().wrap_object(value, name)

    def is_array(self, proxy: Proxy) -> bool:
        value = None if is_inside(proxy) else proxy._tw.value
        return _is_traced(value) or type(value) is np.ndarray or issubclass(type(value), np.generic)

    def class_of(self, proxy: Proxy) -> type:
        if is_inside(proxy):
            return super().class_of(proxy)
        value = proxy._tw.value
        if not issubclass(type(value), Traced):
            return tuple if _is_traced(value) else value.__class__
        return self._guarded(self._class_of_traced, value)  # type: ignore[no-any-return]

    def _class_of_traced(self, value: Traced) -> type:
        if value.weak:
            return type(value.dtype.type(0).item())
        if value.recorder or value.is_pythons:
            value.guard_value("The kernel's function tests the type of an argument.")
        if self._tracing.library:
            return self._tracing.library.result_class  # type: ignore[no-any-return]
        return np.ndarray if aliases.is_array(value) else value.dtype.type

    def copied(self, inner: Any) -> Any:
        is_traced = type(inner) is Proxy and isinstance(inner._tw.value, Traced)
        return self.wrap(fresh(inner._tw.value), None) if is_traced else inner

    def _enter(self, function: Any, arguments: Any, named: Mapping[str, Any]) -> Any:
        if facts_of(function.__code__).tests_flags:
            for value in self._arguments:
                if value.recorder or (value.weak and value.dtype == BOOL):
                    self._guarded(
                        value.guard_value, "The kernel's function has `is True` or `is False`."
                    )
        return super()._enter(function, arguments, named)

    def _guarded(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        """Call `function`, so that a `try` in the user's code can't take our errors for its own."""
        try:
            return function(*arguments, **named)
        except TilewiseError as error:
            self._refuse(error)
        except Exception as error:
            run = current_run.get()
            if cause := (run and run.unmet) or (
                isinstance(error.__cause__, SpecializationError) and error.__cause__
            ):
                self._refuse(cause)
            raise

    def _has_traced(self, inner: Any) -> bool:
        if type(inner) is Proxy:
            value = inner._tw.value
            if id(value) in self._given and type(value) is list:
                return any(isinstance(item, Traced) for item in value)
            return _is_traced(value)
        if type(inner) is slice:
            return any(map(self._has_traced, (inner.start, inner.stop, inner.step)))
        return type(inner) in (tuple, list) and any(map(self._has_traced, inner))

    def _input(self, value: Any) -> Any:
        """A real array that meets a traced one."""
        if type(value) in (list, tuple):
            return type(value)(map(self._input, value))
        is_array = type(value) is np.ndarray and value.ndim > 0
        is_kept = is_array and self._tracing.purpose is Purpose.PICKLE
        return self._captured_input(value) if is_kept else value

    def _captured_input(self, value: Any) -> Traced:
        for array, traced in zip(self._tracing.captured, self._captured, strict=True):
            if _is_same(array, value):
                return traced
        if not any(_is_same(array, value) for array in self._tracing.wanted):
            self._tracing.wanted.append(value.copy())
        self.abandon("it has captured an array")

    def _apply(self, function: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """Apply a function to traced values, which refuse what they can't do."""
        self._steps += 1
        if self._steps > trace.MAX_NODES:
            self._refuse(trace.too_many_nodes())
        given, options = self.real(list(arguments)), self.real(dict(named))
        if function not in _TAKE_TABLES:
            # What is written to must not be mistaken for an input.
            first = int(
                function in IN_PLACE or function in (operator.setitem, np.copyto, np.putmask)
            )
            given[first:] = self._input(given[first:])
            options = {k: v if k == "out" else self._input(v) for k, v in options.items()}
        with at_precision_of(self.precision):
            result = self._guarded(function, *given, **options)
        if type(result) is list:
            return [self.wrap(item, None) for item in result]
        return self.wrap(result, None)

    def _is_own(self, inner: Any) -> bool:
        value = inner._tw.value if type(inner) is Proxy else None
        while type(value) is np.ndarray and type(value.base) is np.ndarray:
            value = value.base
        return id(value) in self._made or id(value) in self._given

    def _check_use(self, proxy: Any) -> None:
        if type(proxy) is Proxy and id(proxy._tw.value) in self._ambiguous:
            self._refuse(UnsupportedError(self._ambiguous[id(proxy._tw.value)][1]))

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        first = operands[0]
        if not self.is_active:
            return super().operate(function, operands)
        is_store = function in (setattr, operator.setitem) or function in IN_PLACE
        if function is operator.getitem:
            self._check_use(first)
            grid = first._tw.value
            if is_grid(grid):
                return self.call_outside(grid.__getitem__, None, operands[1:], {})
            if self._tracing.library and _stands_for_traced(first):
                parts = operands[1] if type(operands[1]) is tuple else operands[1:]
                values = [part._tw.value if type(part) is Proxy else part for part in parts]
                self._guarded(
                    lambda: self._tracing.library.check_index(outline(values, _index_dtype))
                )
        if is_store and self._is_own(first):
            return self._apply(function, operands, {})
        is_traced = list(map(_stands_for_traced, operands))
        if self.is_object(first) and (is_store or function is operator.getitem):
            if is_traced[1]:
                operands = (first, self._guarded(_plain_key, operands[1]._tw.value), *operands[2:])
        elif any(is_traced) or (not self.is_no_array(first) and self._has_traced(operands)):
            return self._apply(function, operands, {})
        return super().operate(function, operands)

    def convert(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if self.is_active and any(map(_stands_for_traced, operands)):
            value = operands[0]._tw.value
            if function in (str, repr, format) and isinstance(value, Traced):
                self._guarded(value.guard_value)
            return self._guarded(function, *self.real(operands))
        return super().convert(function, operands)

    def length(self, value: Any) -> Any:
        if type(value) is Proxy and isinstance(value._tw.value, Traced):
            return self._apply(
                imported("tilewise.frontends.python.forms.protocols").STAND_INS[len], (value,), {}
            )
        return len(value)

    def iterate(self, proxy: Proxy, backward: bool = False) -> Iterator[Any]:
        if self.is_active and self.is_array(proxy):
            self._check_use(proxy)
            items = self._guarded(list, proxy._tw.value)
            return (self.wrap(item, None) for item in (items[::-1] if backward else items))
        return super().iterate(proxy, backward)

    def attribute(self, proxy: Proxy, name: str) -> Any:
        value, library = proxy._tw.value, self._tracing.library
        if not self.is_active or name == "__class__":
            return super().attribute(proxy, name)
        if issubclass(type(value), StandIn):
            found = getattr(value.__class__, name, None)
            if isinstance(found, property) and can_enter(found.fget):
                return self._enter(found.fget, (proxy,), {})
            found = self._guarded(getattr, value, name)
            self._note_given([found])
            return self.wrap(found, None)
        if _is_traced(value):
            self._check_use(proxy)
            if name == "__array_namespace__":
                return partial(self.namespace_of, proxy)
            if name == "device" and not library:
                return "cpu"
            if name == "flags" and self._is_new(value):
                return SimpleNamespace(writeable=True)
            found = self._guarded(getattr, value, name)
            if callable(found):
                return partial(self._call_method, proxy, name)
            return self.wrap(library.dtype(found) if library and name == "dtype" else found, None)
        return super().attribute(proxy, name)

    def _is_new(self, value: Any) -> bool:
        """Whether the function has computed it, so that it is neither an argument nor a view."""
        if not isinstance(value, Traced) or aliases.owner(value) is not aliases.storage(value):
            return False
        return not any(aliases.storage(value) is aliases.storage(one) for one in self._arguments)

    def reads_plainly(self, value: Any, name: str, found: Any) -> bool:
        return type(value) is np.ndarray or super().reads_plainly(value, name, found)

    def _call_method(self, proxy: Proxy, name: str, /, *arguments: Any, **named: Any) -> Any:
        arguments, named = self.with_numpys_dtypes(arguments, named)
        refusal = None
        if library := self._tracing.library:
            self._guarded(check_scan, name, proxy, arguments, named)
            name, refusal = self._guarded(library.method, name, arguments, named)
        elif differs_on_tensors(name, arguments, named):
            self._tracing.numpys_method = name
        result = self._apply(getattr(proxy._tw.value, name), arguments, named)
        if refusal:
            self._ambiguous[id(result._tw.value)] = result._tw.value, refusal
        return result

    def call(self, proxy: Proxy, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self.is_active and issubclass(type(proxy._tw.value), StandIn):
            return self.attribute(proxy, "__call__")(*arguments, **named)
        return super().call(proxy, arguments, named)

    def call_outside(
        self, function: Any, name: Name | None, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        has_traced = any(map(self._has_traced, (*arguments, *named.values())))
        package, owner = package_of(function), getattr(function, "__self__", None)
        if function is np.isscalar and has_traced and type(arguments[0]) is Proxy:
            return issubclass(self.class_of(arguments[0]), (*NUMBERS, np.generic))
        if function is np.piecewise and has_traced:
            return imported("tilewise.frontends.python.forms.protocols").NUMPY_FORMS["piecewise"](
                *arguments, **named
            )
        if (
            package == "tilewise"
            and getattr(function, "__name__", "") == "kernel"
            and not has_traced
        ):
            return self.wrap(function(*map(self.escape, arguments), **self.real(named)), None)
        is_maker = package == "numpy" and (
            makes_from_sizes(function) or traceable(function) is not function
        )
        is_known = (
            is_known_ufunc(function)
            or is_known_ufunc(owner)
            or package in ("numpy", "math", "tilewise", "torch")
        )
        if (has_traced and is_known) or (is_maker and self._swaps):
            if str(getattr(function, "__module__", "")).startswith("numpy.random"):
                self.abandon("it draws random numbers")
            return self._apply(traceable(function), arguments, named)
        if has_traced and owner is not None and type(owner) in (list, tuple, dict):
            return self._guarded(super().call_outside, function, name, arguments, named)
        return super().call_outside(function, name, arguments, named)


def _plain_key(value: Any) -> Any:
    """A container's key must have a value."""
    return value.guard_value() if isinstance(value, Traced) else tuple(value)
