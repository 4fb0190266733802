"""What each use of a proxy does: run inside, run outside as a step, or count as a side effect."""

import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tilewise.frontends.python.membrane.assignments import store
from tilewise.frontends.python.membrane.attributes import (
    ABSENT,
    class_attribute,
    is_plain_attribute,
)
from tilewise.frontends.python.membrane.built_ins import BUILT_INS
from tilewise.frontends.python.membrane.containers import UPDATES, is_update
from tilewise.frontends.python.membrane.crossing import IMMUTABLE, is_individual
from tilewise.frontends.python.membrane.instances import (
    Super,
    allocate,
    can_construct,
    construct,
    is_inside,
)
from tilewise.frontends.python.membrane.introspection import QUESTIONS, fingerprint, is_unchanged
from tilewise.frontends.python.membrane.proxies import CONVERSIONS, METHODS, Proxy
from tilewise.frontends.python.membrane.purity import is_foreign_dtype, is_pure
from tilewise.frontends.python.membrane.script import ITEM, Name, Script
from tilewise.frontends.python.membrane.stepping import Stepping
from tilewise.frontends.python.membrane.vocabulary import (
    TRANSPARENT,
    Effect,
    as_ufunc,
    asks_about_types,
    can_enter,
    effect_of,
    facts_of,
    is_followed,
    is_plain_container,
    package_of,
)
from tilewise.frontends.python.wrapper import Inlined, Wrapper
from tilewise.ir.dtypes import as_dtype
from tilewise.ops.registry import Precision

_NO_KEYWORDS: dict[str, Any] = {}
# Each call inside takes several of Python's frames.
_DEEPEST = 64


def why_not_entered(function: FunctionType) -> str:
    """For a user's function that is called outside, as the end of a sentence."""
    return facts_of(function.__code__).obstacle or "is nested too deeply"


class Membrane(Stepping):
    def __init__(self, script: Script, precision: Precision | None) -> None:
        super().__init__(script)
        # That of the innermost kernel that names one.
        self.precision = precision
        # How often the function has used a proxy, which is what a run costs.
        self.uses = 0
        self._depth = 0

    @property
    def is_in_function(self) -> bool:
        return self._depth > 0

    def copied(self, inner: Any) -> Any:
        """An argument of a kernel that must not write to it."""
        raise NotImplementedError

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """An operator, a subscript or an assignment to an attribute."""
        if not self.is_active:
            return self.forward(function, operands, _NO_KEYWORDS)
        self.uses += 1
        first = operands[0]
        kind = self.class_of(first) if type(first) is Proxy else type(first)
        if function in (setattr, operator.setitem, delattr, operator.delitem):
            return store(self, function, kind, operands)
        if function in (operator.mul, operator.imul) and self.repeats(operands):
            return NotImplemented  # Python then asks for the count, and repeats the items itself.
        if kind in (list, set) and type(first) is kind and is_update(self, function, operands[1]):
            return UPDATES[function][1](first, kind(operands[1]))
        method = class_attribute(kind, METHODS.get(function, ""))
        if function is operator.getitem and can_enter(method):
            self.script.require("{0}.__getitem__ is {1}", kind, method)
            return self._enter(method, operands, _NO_KEYWORDS)
        spelled = f"{kind.__name__}.{METHODS.get(function, '__pow__')}"
        effect = Effect.PURE if is_pure(self, function, kind, operands) else Effect.UNKNOWN
        return self.perform(function, None, operands, _NO_KEYWORDS, effect, spelled)

    def repeats(self, operands: Sequence[Any]) -> bool:
        """Whether a product is of an integer and a sequence that the function has made."""
        sequences = [type(operand) in (list, tuple, str) for operand in operands]
        count = operands[sequences[0]]
        return any(sequences) and issubclass(self.class_of(count), int | np.integer)

    def convert(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """`bool`, `float`, `len`, `str` and the like, whose result must be real."""
        if not self.is_active:
            return self.forward(function, operands, _NO_KEYWORDS)
        self.uses += 1
        kind = self.class_of(operands[0])
        spelled = f"{kind.__name__}.{CONVERSIONS[function]}"
        is_key = function is operator.contains and issubclass(kind, dict | set | frozenset)
        if is_pure(self, len if is_key else function, kind, operands):
            return self.reveal(*self.step(function, None, operands, _NO_KEYWORDS, spelled))
        return self.real(
            self.perform(function, None, operands, _NO_KEYWORDS, Effect.UNKNOWN, spelled)
        )

    def iterate(self, proxy: Proxy, backward: bool = False) -> Iterator[Any]:
        function: Any = reversed if backward else iter
        if not self.is_active:
            return self.forward(function, (proxy,), _NO_KEYWORDS)  # type: ignore[no-any-return]
        kind = self.class_of(proxy)
        if not is_plain_container(kind):
            spelled = f"a loop over a {kind.__name__}"
            return self.perform(function, None, (proxy,), _NO_KEYWORDS, Effect.UNKNOWN, spelled)  # type: ignore[no-any-return]
        if not issubclass(kind, list | tuple):
            items = self.perform(tuple, None, (proxy,), _NO_KEYWORDS, Effect.PURE)
            return self._live_items(function(proxy._tw.value), function(items))
        return self.items(proxy, backward)

    def _live_items(self, live: Iterator[Any], earlier: Iterator[Any]) -> Iterator[Any]:
        """After a side effect, the container may no longer hold what it held."""
        for value in live:
            yield next(earlier) if self.script.is_open else self.wrap(value, self.script.step(""))

    def items(self, sequence: Proxy, backward: bool) -> Iterator[Any]:
        """The function may change the length as it goes."""
        place = len(sequence) - 1 if backward else 0
        while 0 <= place < len(sequence):
            yield self.operate(operator.getitem, (sequence, place))
            place += -1 if backward else 1

    def manage(self, proxy: Proxy, name: str, details: tuple[Any, ...]) -> Any:
        """Enter or leave a `with` block."""
        manager = proxy._tw.value
        if not hasattr(type(manager), name):
            raise TypeError(
                f"{type(manager).__name__!r} object does not support the context manager protocol"
            )
        if self.quieting.knows(manager):
            is_entry = name == "__enter__"
            return (
                self.quieting.enter(manager) if is_entry else self.quieting.leave(manager, details)
            )
        if type(manager) is np.errstate or not self.is_active:
            self.script.close("it sets how NumPy handles errors")
            return getattr(manager, name)(*details)
        spelled = f"a `with` block of a {type(manager).__name__}"
        return self.perform(getattr(manager, name), None, details, {}, Effect.UNKNOWN, spelled)

    def hand_over(self, proxy: Proxy, dtype: Any, copy: Any) -> Any:
        """NumPy wants a real array, for code that has got past the membrane."""
        if self.is_active:
            self.give_up("other code turns one of its values into an array")
        return self.forward(np.array, (proxy, dtype), {"copy": copy})

    def attribute(self, proxy: Proxy, name: str) -> Any:
        if not self.is_active:
            return self.forward(getattr, (proxy, name), _NO_KEYWORDS)
        self.uses += 1
        value, own, script = proxy._tw.value, proxy._tw.name, self.script
        kind = type(value)
        if kind is ModuleType and name in (space := value.__dict__):
            if type(found := space[name]) is float and value.__name__ in ("numpy", "math"):
                return self.wrap(found, None)
            return self.capture(found, script.step(ITEM, space, name))
        if name == "__class__":
            return self.wrap(self.class_of(proxy), None)
        holder = value.__thisclass__.__mro__[1] if kind is super else kind
        found = class_attribute(holder, name)
        if found is ABSENT and issubclass(kind, type):
            found = class_attribute(value, name)
        elif type(found) is property and can_enter(found.fget) and kind is not super:
            script.require("{0}({1}, {2}) is {3}", class_attribute, kind, name, found)
            return self._enter(found.fget, (proxy,), _NO_KEYWORDS)  # type: ignore[arg-type]
        if found is ABSENT and is_foreign_dtype(kind):
            return getattr(self.wrap(as_dtype(value), None), name)
        if not self.reads_plainly(value, name, found):
            spelled = f"{kind.__name__}.{name}"
            return self.perform(getattr, None, (proxy, name), _NO_KEYWORDS, Effect.UNKNOWN, spelled)
        try:
            result = getattr(value, name)
        except AttributeError:
            script.require("not hasattr({0}, {1})", own or value, name)
            raise
        return self.wrap(result, script.step("getattr({0}, {1})", own or value, name))

    def reads_plainly(self, value: Any, name: str, found: Any) -> bool:
        return is_plain_attribute(value, name, found)

    def call(self, proxy: Proxy, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self.call_function(proxy._tw.value, proxy._tw.name, arguments, named)

    def call_function(
        self, function: Any, name: Name | None, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        if not self.is_active:
            return self.forward(function, arguments, named)
        self.uses += 1
        function = as_ufunc(function)
        kind, script, own = type(function), self.script, name or function
        if kind is FunctionType and can_enter(function) and self._depth < _DEEPEST:
            return self._enter(function, arguments, named)
        if id(function) in TRANSPARENT:
            return function(*arguments, **named)
        if self._depth < _DEEPEST and can_construct(self, function, (*arguments, *named.values())):
            return construct(self, function, arguments, named)
        if not named and (made := allocate(self, function, arguments)) is not ABSENT:
            return made
        if (built_in := BUILT_INS.get(id(function))) and not named:
            if (result := built_in(self, *arguments)) is not ABSENT:
                return result
        elif kind is MethodType:
            plain = function.__func__
            script.guard("{0}.__func__ is {1}", name, plain)
            if can_enter(plain) or isinstance(plain, Wrapper):
                first = self.wrap(function.__self__, script.step("{0}.__self__", own))
                return self.call_function(plain, None, (first, *arguments), named)
        elif kind is partial:
            inner, first, options = (
                self.wrap(getattr(function, part), script.step(f"{{0}}.{part}", own))
                for part in ("func", "args", "keywords")
            )
            return inner(*first, *arguments, **{**options, **named})
        elif issubclass(kind, Wrapper):
            if function._inlined and (function._owns_out or "out" not in named):
                return self.enter_kernel(function._inlined, arguments, named)
        elif kind is BuiltinMethodType:
            bound = name, function.__name__, type(function.__self__)
            script.guard("{0}.__name__ == {1} and type({0}.__self__) is {2}", *bound)
        elif not is_individual(function) and can_enter(call := class_attribute(kind, "__call__")):
            script.require("{0}.__call__ is {1}", kind, call)
            return self._enter(call, (self.wrap(function, name), *arguments), named)
        if package_of(function) in ("numpy", "tilewise") or kind is np.ufunc:
            arguments, named = self.with_numpys_dtypes(arguments, named)
        return self.call_outside(function, name, arguments, named)

    def with_numpys_dtypes(
        self, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """NumPy code may hand a tensor's dtype to NumPy."""

        def converted(inner: Any) -> Any:
            if not self.is_object(inner) or not is_foreign_dtype(self.class_of(inner)):
                return inner
            self.script.guard("{0} is {1}", inner._tw.name, inner._tw.value)
            return self.wrap(as_dtype(inner._tw.value), None)

        if "torch" not in sys.modules:
            return arguments, named
        return tuple(map(converted, arguments)), {k: converted(v) for k, v in named.items()}

    def call_outside(
        self, function: Any, name: Name | None, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        if function is np.errstate or (function is warnings.catch_warnings and not named):
            manager = self.quieting.manager(function, arguments, self._revealed(named))
            return self.wrap_object(manager, None)
        if function is warnings.simplefilter and self.quieting.ignore(*arguments, **named):
            return None
        is_question = any(function is one for one in QUESTIONS)
        if is_question and len(arguments) == 1 and self.is_object(arguments[0]):
            subject = arguments[0]._tw.value
            if not named and (parts := fingerprint(subject)):
                self.script.require("{0}({1}, {2})", is_unchanged, subject, parts)
                return self.wrap(function(subject), None)
        arrays = [type(one) is Proxy and self.is_array(one) for one in arguments]
        given = (*arguments, *named.values())
        plain = (one._tw.value if self.is_object(one) else one for one in given)
        if asks_about_types(function, plain):
            return self.wrap(*self.step(function, name, arguments, named))
        effect = effect_of(function, arrays, named)
        owner = getattr(function, "__self__", None)
        is_lookup = effect is Effect.PURE and is_plain_container(type(owner))
        operands = (*arguments[: 1 if is_lookup else None], *named.values())
        if effect is Effect.PURE and not all(map(self.is_data, operands)):
            effect = Effect.UNKNOWN
        spelled = None
        if type(function) is FunctionType and is_followed(function):
            spelled = f"{function.__name__}, which {why_not_entered(function)},"
        return self.perform(function, name, arguments, named, effect, spelled)

    def _revealed(self, named: Mapping[str, Any]) -> dict[str, Any]:
        if not all(type(value) in IMMUTABLE for value in named.values()):
            self.script.close("it sets how NumPy handles errors")
        return self.real(dict(named))  # type: ignore[no-any-return]

    def _enter(self, function: FunctionType, arguments: Any, named: Mapping[str, Any]) -> Any:
        code = function.__code__
        facts = facts_of(code)
        self.tests_identity |= facts.tests_identity
        self.formats |= facts.formats
        copy = self.scopes.inner(function)
        if "__class__" in code.co_freevars and "super" in code.co_names and arguments:
            cell = function.__closure__[code.co_freevars.index("__class__")]  # type: ignore[index]
            implied = (self.wrap(cell.cell_contents, None), arguments[0])
            copy = self.scopes.with_super(copy, partial(self._super, implied))
        self._depth += 1
        try:
            return copy(*arguments, **named)
        finally:
            self._depth -= 1

    def _super(self, implied: tuple[Any, ...], *given: Any) -> Any:
        operands = given or implied
        real = partial(self.perform, super, None, operands, {}, Effect.PURE)
        if len(operands) == 2 and is_inside(operands[1]) and self.is_object(operands[0]):
            after = operands[0]._tw.value
            if after in self.class_of(operands[1]).__mro__:
                return Super(after, operands[1], real)
        return real()

    def enter_kernel(self, kernel: Inlined, arguments: Any, named: Mapping[str, Any]) -> Any:
        if not kernel.inplace:
            arguments = tuple(map(self.copied, arguments))
            named = {key: self.copied(value) for key, value in named.items()}
        outer = self.precision
        self.precision = kernel.precision or outer
        try:
            return self.call_function(kernel.function, None, arguments, dict(named))
        finally:
            self.precision = outer

    def namespace_of(self, array: Proxy, /, *, api_version: Any = None) -> Any:
        """Of the array API standard: NumPy, whose names a kernel fuses on any library's arrays."""
        return self.wrap(np.empty(0).__array_namespace__(api_version=self.real(api_version)), None)

    def in_loop(self, built_in: Any) -> Callable[..., Any] | None:
        """What stands for a built-in that is being looked up, so that a loop can be repeated."""
        return None

    def to_integer(self, /, *arguments: Any, **named: Any) -> Any:
        return int(*arguments, **named)

    def length(self, value: Any) -> Any:
        return len(value)
