"""The loops of a code object, and the places in them at which its variables are all of its state.

An instruction that is not known here reads every variable that it names, and falls through. So a
new Python may find fewer such places, or more variables in use, and never the reverse.
"""

import dis
import inspect
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_NAMING = frozenset((*dis.haslocal, *dis.hasfree))
# How many of the variables that an instruction names, from the first, it only assigns.
_ASSIGNED = {"STORE_FAST": 1, "STORE_FAST_LOAD_FAST": 1, "STORE_FAST_STORE_FAST": 2}
_ATTRIBUTE_LOADS = ("LOAD_METHOD", "LOAD_ATTR")
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_SUSPENDED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Site(NamedTuple):
    """The head of a `for` statement, or the test of an `if` or a `while` within a loop."""

    offset: int
    # The offsets of the innermost loop around it.
    loop: range
    # Those of the innermost `for` around it, which may be the same.
    statement: range | None
    # The variables that may be read from here on, before they are assigned.
    live: frozenset[str]
    # Those of them that the loop uses only to call their `append`.
    appended: frozenset[str]
    is_comparison: bool


class ControlFlow(NamedTuple):
    # By the offset at which a `for` asks for its iterator, and in `for ... in f(...)` looks up `f`.
    heads: dict[int, Site]
    # By the offset of the instruction that asks for the truth, or that compares.
    tests: dict[int, Site]
    # By any offset within a loop: what may be read from the start of its statement on.
    live: dict[int, frozenset[str]]


def _is_branch(step: dis.Instruction) -> bool:
    return step.opname.startswith("POP_JUMP") and step.opname.endswith(("TRUE", "FALSE"))


def _named(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if type(step.argval) is tuple else (step.argval,)


class _Code:
    def __init__(self, code: CodeType) -> None:
        bytecode, self._code = dis.Bytecode(code), code
        self.steps: list[dis.Instruction] = []
        # By offset. A jump may go to the prefix of an instruction.
        self._places: dict[int, int] = {}
        for step in bytecode:
            self._places[step.offset] = len(self.steps)
            self.steps += [step] * (step.opname != "EXTENDED_ARG")
        self._handlers = bytecode.exception_entries  # type: ignore[attr-defined]
        self.statements = [
            range(step.offset, step.argval) for step in self.steps if step.opname == "FOR_ITER"
        ]
        ends = {
            self.steps[self._places[step.argval]].offset: step.offset + 1
            for step in self.steps
            if step.opcode in _JUMPS and step.argval <= step.offset
        }
        ends |= {statement.start: statement.stop for statement in self.statements}
        self.loops = [range(*pair) for pair in ends.items()]

    def _successors(self, place: int) -> Iterator[tuple[int, bool]]:
        """Each with whether it is reached by a jump."""
        step = self.steps[place]
        if step.opcode in _JUMPS:
            yield self._places[step.argval], True
        if step.opname not in (*_ENDS, *_ALWAYS_JUMP) and place + 1 < len(self.steps):
            yield place + 1, False

    def depths(self) -> dict[int, int]:
        """Of the stack before each instruction that is reached with no exception, by offset."""
        depths, waiting = {0: 0}, [0]
        while waiting:
            place = waiting.pop()
            step = self.steps[place]
            for following, jumps in self._successors(place):
                if following not in depths:
                    effect = dis.stack_effect(step.opcode, step.arg, jump=jumps)
                    depths[following] = depths[place] + effect
                    waiting.append(following)
        return {self.steps[place].offset: depth for place, depth in depths.items()}

    def live(self) -> list[frozenset[str]]:
        """Before each instruction."""
        shared = frozenset((*self._code.co_cellvars, *self._code.co_freevars))
        live, has_changed = [shared] * len(self.steps), True
        while has_changed:
            has_changed = False
            for place, step in reversed([*enumerate(self.steps)]):
                names = shared.union(*(live[after] for after, _ in self._successors(place)))
                if step.opcode in _NAMING:
                    named, count = _named(step), _ASSIGNED.get(step.opname, 0)
                    names = names.difference(named[:count]).union(named[count:], shared)
                for handler in self._handlers:
                    if handler.start <= step.offset < handler.end:
                        names |= live[self._places[handler.target]]
                has_changed |= names != live[place]
                live[place] = names
        return live

    def only_appended(self, loop: range) -> frozenset[str]:
        # A `while` may be left and entered again unseen, through the other `while`s around it.
        for _ in self.loops if loop not in self.statements else ():
            for other in self.loops:
                is_around = any(
                    loop.start in one and other.start <= one.start for one in self.statements
                )
                if other.start < loop.stop and loop.start < other.stop and not is_around:
                    loop = range(min(loop.start, other.start), max(loop.stop, other.stop))
        appended, others = set[str](), {*self._code.co_cellvars, *self._code.co_freevars}
        for step, following in pairwise(self.steps):
            if step.opcode in _NAMING and step.offset in loop:
                *first, last = _named(step)
                is_append = following.opname in _ATTRIBUTE_LOADS and following.argval == "append"
                (appended if is_append else others).add(last)
                others.update(first)
        return frozenset(appended - others)

    def is_comprehension(self, loop: range) -> bool:
        """Whether it adds to a container on the stack, which lies below its own iterator."""
        inner = [one for one in self.statements if one.start in loop[1:]]
        return any(
            (step.arg or 0) - 1 > sum(step.offset in one for one in inner)
            for step in self.steps
            if step.opname in _COLLECTING and step.offset in loop
        )


def _innermost(loops: Sequence[range], offset: int) -> range | None:
    return min((loop for loop in loops if offset in loop), key=len, default=None)


@lru_cache(maxsize=256)
def control_flow_of(code: CodeType) -> ControlFlow:
    flow, parsed = ControlFlow({}, {}, {}), _Code(code)
    if code.co_flags & _SUSPENDED or not parsed.loops:
        return flow
    steps, depths, live = parsed.steps, parsed.depths(), parsed.live()

    def site(place: int) -> Site | None:
        offset = steps[place].offset
        loop = _innermost(parsed.loops, offset)
        if loop is None or loop.start not in depths or parsed.is_comprehension(loop):
            return None
        statement, appended = _innermost(parsed.statements, offset), parsed.only_appended(loop)
        is_comparison = steps[place].opname == "COMPARE_OP"
        return Site(offset, loop, statement, live[place], appended, is_comparison)

    in_statement = frozenset[str]()
    for place, (step, following) in enumerate(pairwise(steps)):
        if step.offset not in depths:
            continue
        # The stack may hold a variable's value with no reference of its own.
        loop = _innermost(parsed.loops, step.offset)
        is_start = depths[step.offset] <= (depths.get(loop.start, 0) if loop else 0)
        in_statement = live[place] if is_start else in_statement | live[place]
        if loop:
            flow.live.update(dict.fromkeys(range(step.offset, following.offset, 2), in_statement))
        if (step.opname, following.opname) == ("GET_ITER", "FOR_ITER") and (
            head := site(place + 1)
        ):
            flow.heads[step.offset] = head
        if step.opname == "LOAD_GLOBAL" and "NULL" in step.argrepr.split():
            # The call has ended once a single value stands where its function was loaded.
            result = depths[step.offset] + 1
            later = range(place + 1, len(steps))
            end = next((n for n in later if depths.get(steps[n].offset, 0) <= result), place)
            names = [one.opname for one in steps[end - 1 : end + 2]]
            if names == ["CALL", "GET_ITER", "FOR_ITER"] and (head := site(end + 1)):
                flow.heads[step.offset] = head
        branch = following if step.opname in ("COMPARE_OP", "TO_BOOL") else step
        test = site(place) if _is_branch(branch) else None
        # No part of a larger expression may wait on the stack.
        if test and depths[branch.offset] == depths[test.loop.start] + 1:
            flow.tests[step.offset] = test
    return flow
