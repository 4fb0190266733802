"""Calls of code outside the membrane. Each is a step of the script, or else a side effect."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from types import ModuleType, UnionType
from typing import Any

import numpy as np

from tilewise.frontends.python.blame import stack_level
from tilewise.frontends.python.membrane.containers import makes_container, may_keep_container
from tilewise.frontends.python.membrane.crossing import IMMUTABLE, MOST_ITEMS, Crossing
from tilewise.frontends.python.membrane.instances import is_inside
from tilewise.frontends.python.membrane.proxies import METHODS, Proxy
from tilewise.frontends.python.membrane.quieting import Quieting
from tilewise.frontends.python.membrane.script import Name, Script, Work, blanks
from tilewise.frontends.python.membrane.vocabulary import (
    Effect,
    is_logging,
    is_named_tuple,
    is_plain_container,
    package_of,
    spelling_of,
)

_INERT = (*IMMUTABLE, np.dtype, np.finfo, np.iinfo, np.number, np.bool_, Enum, type, UnionType)
# These look at a container itself, and at none of its items.
SHALLOW = (operator.getitem, len, bool, tuple, isinstance, getattr)


class Stepping(Crossing):
    """A subclass says which proxies are arrays, and brings those up to date before a step."""

    def __init__(self, script: Script) -> None:
        super().__init__(script)
        self.quieting = Quieting()

    def class_of(self, proxy: Proxy) -> type:
        return proxy._tw.kind if is_inside(proxy) else type(proxy._tw.value)

    def is_array(self, proxy: Proxy) -> bool:
        raise NotImplementedError

    def is_object(self, inner: Any) -> bool:
        return type(inner) is Proxy and not self.is_array(inner)

    def is_no_array(self, inner: Any) -> bool:
        return type(inner) is not Proxy or not self.is_array(inner)

    def holds_items(self, inner: Any) -> bool:
        if type(inner) in (list, tuple):
            return any(map(self.holds_items, inner))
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

    def prepare(
        self, spelled: str | None, operands: Sequence[Any], effect: Effect, is_deep: bool
    ) -> Work:
        """Before code outside runs. If `is_deep`, it may read arrays inside its operands.

        What only moves its operands into a container is not spelled.
        """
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
        is_deep = not (is_key or function in SHALLOW) and any(map(self.holds_items, operands))
        only_moves = is_named_tuple(function) or (
            is_plain_container(kind)
            and package_of(function) != "numpy"
            and all(map(self.is_no_array, operands[: 2 if function in METHODS else 0]))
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
