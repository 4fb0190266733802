"""What each use of a proxy does: run inside, run outside as a step, or count as a side effect."""

import operator
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    UnionType,
)
from typing import Any

import numpy as np

from tilewise.frontends.python.blame import stack_level
from tilewise.frontends.python.membrane.attributes import (
    ABSENT,
    class_attribute,
    is_plain_attribute,
)
from tilewise.frontends.python.membrane.built_ins import BUILT_INS
from tilewise.frontends.python.membrane.containers import (
    UPDATES,
    is_update,
    makes_container,
    may_keep_container,
)
from tilewise.frontends.python.membrane.crossing import (
    IMMUTABLE,
    MOST_ITEMS,
    Crossing,
    is_individual,
)
from tilewise.frontends.python.membrane.instances import (
    Super,
    allocate,
    can_construct,
    construct,
    is_inside,
)
from tilewise.frontends.python.membrane.introspection import QUESTIONS, fingerprint, is_unchanged
from tilewise.frontends.python.membrane.proxies import CONVERSIONS, IN_PLACE, METHODS, Proxy
from tilewise.frontends.python.membrane.quieting import Quieting
from tilewise.frontends.python.membrane.script import ITEM, Name, Script, Work, blanks
from tilewise.frontends.python.membrane.vocabulary import (
    TRANSPARENT,
    Effect,
    as_ufunc,
    asks_about_types,
    can_enter,
    effect_of,
    facts_of,
    is_followed,
    is_logging,
    is_named_tuple,
    is_plain_container,
    package_of,
    spelling_of,
)
from tilewise.frontends.python.wrapper import Inlined, Wrapper
from tilewise.ir.dtypes import as_dtype
from tilewise.ops.registry import Precision

_INERT = (*IMMUTABLE, np.dtype, np.finfo, np.iinfo, np.number, np.bool_, Enum, type, UnionType)
# These look at a container itself, and at none of its items.
_SHALLOW = (operator.getitem, len, bool, tuple, isinstance, getattr)
_NO_KEYWORDS: dict[str, Any] = {}
# Each call inside takes several of Python's frames.
_DEEPEST = 64


def _is_foreign_dtype(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == ("torch", "dtype")


def why_not_entered(function: FunctionType) -> str:
    """For a user's function that is called outside, as the end of a sentence."""
    return facts_of(function.__code__).obstacle or "is nested too deeply"


class Membrane(Crossing):
    def __init__(self, script: Script, precision: Precision | None) -> None:
        super().__init__(script)
        # That of the innermost kernel that names one.
        self.precision = precision
        # How often the function has used a proxy, which is what a run costs.
        self.uses = 0
        self._depth = 0
        self.quieting = Quieting()

    @property
    def is_in_function(self) -> bool:
        return self._depth > 0

    # A subclass knows more about arrays.

    def class_of(self, proxy: Proxy) -> type:
        return proxy._tw.kind if is_inside(proxy) else type(proxy._tw.value)

    def is_array(self, proxy: Proxy) -> bool:
        raise NotImplementedError

    def prepare(
        self, spelled: str | None, operands: Sequence[Any], effect: Effect, is_deep: bool
    ) -> Work:
        """Before code outside runs. If `is_deep`, it may read arrays inside its operands.

        What only moves its operands into a container is not spelled.
        """
        raise NotImplementedError

    def copied(self, inner: Any) -> Any:
        """An argument of a kernel that must not write to it."""
        raise NotImplementedError

    def forward(self, function: Callable[..., Any], arguments: Any, named: Any) -> Any:
        """Once the run has ended."""
        if self.failure and not self.has_effects:
            raise self.failure
        return function(*self.real(tuple(arguments)), **self.real(dict(named)))

    def perform(
        self,
        function: Callable[..., Any],
        name: Name | None,
        arguments: Sequence[Any],
        named: Mapping[str, Any],
        effect: Effect,
        spelled: str | None = None,
    ) -> Any:
        """Call something outside, and bring its result in."""
        if effect < Effect.STORES and may_keep_container(self, function, arguments, named):
            effect = Effect.STORES
        if effect is Effect.PURE:
            result, step = self.step(function, name, arguments, named, spelled)
            inner = self.wrap_result(result, step)
            is_short = type(result) in (list, dict) and len(result) <= MOST_ITEMS
            # What the function does to a container that is new concerns nobody else.
            is_own = is_short and type(inner) is Proxy and makes_container(function, arguments)
            return type(result)(inner) if is_own else inner
        spelled = spelled or spelling_of(function)
        self.prepare(spelled, (*arguments, *named.values()), effect, True)
        self.note_effect(f"it uses {spelled}, which may have a side effect")
        self.synchronize(is_last=False)
        cross = self.real if effect is Effect.HARMLESS else self.escape
        given, options = list(map(cross, arguments)), {k: cross(v) for k, v in named.items()}
        self.forget_copies([*given, *options.values()])
        if function is warnings.warn or (effect is Effect.HARMLESS and is_logging(function)):
            self.scopes.share_warnings()
            level = given.pop(2) if function is warnings.warn and len(given) == 3 else 1
            options["stacklevel"] = stack_level(max(options.get("stacklevel", level), 1))
        try:
            result = function(*given, **options)
        finally:
            self.resynchronize()
        return self.wrap_result(result, self.script.step(""))

    def step(
        self,
        function: Callable[..., Any],
        name: Name | None,
        arguments: Sequence[Any],
        named: Mapping[str, Any],
        spelled: str | None = None,
        work: Work | None = None,
    ) -> tuple[Any, Name]:
        """A pure call's real result, and its name in the script."""
        script, operands = self.script, (*arguments, *named.values())
        owner: Any = getattr(function, "__self__", None)
        if operands and (owner is None or type(owner) is ModuleType):
            owner = operands[0]
        kind = self.class_of(owner) if self.is_object(owner) else type(owner)
        is_key = function is operator.contains and kind in (dict, set, frozenset)
        is_deep = not (is_key or function in _SHALLOW) and any(map(self._holds_items, operands))
        only_moves = is_named_tuple(function) or (
            is_plain_container(kind)
            and package_of(function) != "numpy"
            and all(map(self._is_no_array, operands[: 2 if function in METHODS else 0]))
        )
        spelled = None if only_moves else spelled or spelling_of(function)
        own_work = self.prepare(spelled, operands, Effect.PURE, is_deep)
        work = work or own_work
        given = list(map(self.real, operands))
        count, result = len(arguments), None
        try:
            result = function(*given[:count], **dict(zip(named, given[count:], strict=True)))
        except Exception:
            script.close("it handles an exception")
            raise
        finally:
            self.forget_copies([copy for copy in given if copy is not result])
        if not script.is_open:
            return result, script.step("")
        names = list(map(self.name_of, (*arguments, *([dict(named)] if named else ()))))
        callee: Any = name or function
        # Python's own arithmetic and containers give no warnings.
        may_warn = "numpy" in (package_of(function), package_of(type(result))) or work >= Work.READS
        if may_warn and (quietly := self.quieting.wrapper):
            callee, names, count = quietly, [callee, *names], count + 1
        template = f"{{0}}({blanks(count, 1)}{f'**{{{count + 1}}}' if named else ''})"
        if work is Work.NONE and type(result) not in IMMUTABLE:
            work = Work.MAKES
        return result, script.step(template, callee, *names, work=work)

    def is_object(self, inner: Any) -> bool:
        return type(inner) is Proxy and not self.is_array(inner)

    def _is_no_array(self, inner: Any) -> bool:
        return type(inner) is not Proxy or not self.is_array(inner)

    def _holds_items(self, inner: Any) -> bool:
        if type(inner) in (list, tuple):
            return any(map(self._holds_items, inner))
        return self.is_object(inner) and is_plain_container(self.class_of(inner))

    def is_data(self, inner: Any) -> bool:
        """Whether using it as an operand runs none of the user's code."""
        kind = type(inner)
        if kind is Proxy:
            if self.is_array(inner):
                return True
            if is_inside(inner) and not is_named_tuple(self.class_of(inner)):
                return False
            inner = inner._tw.value
            kind = type(inner)
        if kind is slice:
            return all(map(self.is_data, (inner.start, inner.stop, inner.step)))
        if is_plain_container(kind):
            return all(map(self.is_data, inner.values() if isinstance(inner, dict) else inner))
        if kind is np.ndarray:
            return not inner.dtype.hasobject
        return issubclass(kind, _INERT) or kind is type(np._NoValue)

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """An operator, a subscript or an assignment to an attribute."""
        if not self.is_active:
            return self.forward(function, operands, _NO_KEYWORDS)
        self.uses += 1
        first = operands[0]
        kind = self.class_of(first) if type(first) is Proxy else type(first)
        if function in (setattr, operator.setitem, delattr, operator.delitem):
            return self._store(function, kind, operands)
        if function in (operator.mul, operator.imul) and self.repeats(operands):
            return NotImplemented  # Python then asks for the count, and repeats the items itself.
        if kind in (list, set) and type(first) is kind and is_update(self, function, operands[1]):
            return UPDATES[function][1](first, kind(operands[1]))
        method = class_attribute(kind, METHODS.get(function, ""))
        if function is operator.getitem and can_enter(method):
            self.script.require("{0}.__getitem__ is {1}", kind, method)
            return self._enter(method, operands, _NO_KEYWORDS)
        is_pure = self._is_pure(function, kind, operands)
        spelled = f"{kind.__name__}.{METHODS.get(function, '__pow__')}"
        effect = Effect.PURE if is_pure else Effect.UNKNOWN
        return self.perform(function, None, operands, _NO_KEYWORDS, effect, spelled)

    def repeats(self, operands: Sequence[Any]) -> bool:
        """Whether a product is of an integer and a sequence that the function has made."""
        sequences = [type(operand) in (list, tuple, str) for operand in operands]
        count = operands[sequences[0]]
        return any(sequences) and issubclass(self.class_of(count), int | np.integer)

    def _is_pure(self, function: Callable[..., Any], kind: type, operands: Sequence[Any]) -> bool:
        first = operands[0]
        if function is next or (function in IN_PLACE and is_plain_container(kind)):
            return False
        if kind is defaultdict and function is operator.getitem:
            return bool(self.convert(operator.contains, tuple(operands)))
        if function in _SHALLOW and is_plain_container(kind):
            return all(map(self.is_data, operands[1:]))
        if (
            function is operator.getitem
            and type(first) is Proxy
            and kind.__module__.startswith("numpy.lib")
        ):
            return all(map(self.is_data, operands[1:]))  # As `np.s_` and `np.r_`.
        if function in (operator.eq, operator.ne, hash, bool):
            names = (
                ("__bool__", "__len__") if function is bool else ("__eq__", "__ne__", "__hash__")
            )
            return all(self.is_data(one) or self._inherits(one, names) for one in operands)
        if function in IN_PLACE.values():  # Without such a method, there is only an error.
            both = METHODS[function], f"__r{METHODS[function][2:]}"
            return all(self.is_data(one) or self._inherits(one, both) for one in operands)
        return all(map(self.is_data, operands))

    def _inherits(self, inner: Any, names: Sequence[str]) -> bool:
        """Whether it has no such method of its own."""
        kind = self.class_of(inner) if type(inner) is Proxy else type(inner)
        return _is_foreign_dtype(kind) or all(
            class_attribute(kind, name) is class_attribute(object, name) for name in names
        )

    def _store(self, function: Callable[..., Any], kind: type, operands: tuple[Any, ...]) -> Any:
        holder, key, *value = operands
        if function in (setattr, delattr):
            descriptor = class_attribute(kind, key)
            is_plain = type(class_attribute(kind, "__setattr__")) is type(object.__setattr__) and (
                type(descriptor) is MemberDescriptorType or not hasattr(descriptor, "__set__")
            )
            is_there = is_plain and key in getattr(holder._tw.value, "__dict__", ())
            if package_of(class_attribute(kind, "__setattr__")) == "torch":
                is_there = hasattr(holder._tw.value, key)
            read: Callable[[], Any] = partial(self.attribute, holder, key)
        else:
            is_plain = kind in (list, dict, defaultdict, deque) and self.is_data(key)
            real, at = holder._tw.value, self.real(key) if is_plain else None
            is_there = kind in (dict, list) and type(at) in (int, str)
            is_there = is_there and (
                at in real if kind is dict else at in range(-len(real), len(real))
            )
            read = partial(self.operate, operator.getitem, (holder, key))
        # The last step of `holder.array += ...` changes nothing.
        is_array = bool(value) and not self._is_no_array(value[0])
        if is_there and is_array and read() is value[0]:
            return None
        spelled = f"an assignment to a {kind.__name__}"
        effect = Effect.STORES if is_plain else Effect.UNKNOWN
        return self.perform(function, None, operands, _NO_KEYWORDS, effect, spelled)

    def convert(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """`bool`, `float`, `len`, `str` and the like, whose result must be real."""
        if not self.is_active:
            return self.forward(function, operands, _NO_KEYWORDS)
        self.uses += 1
        kind = self.class_of(operands[0])
        spelled = f"{kind.__name__}.{CONVERSIONS[function]}"
        is_key = function is operator.contains and issubclass(kind, dict | set | frozenset)
        if self._is_pure(len if is_key else function, kind, operands):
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
        if found is ABSENT and _is_foreign_dtype(kind):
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
            if function._inlined and (function._inlined.owns_out or "out" not in named):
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
            if not self.is_object(inner) or not _is_foreign_dtype(self.class_of(inner)):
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
