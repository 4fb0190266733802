"""Scripts as functions of (arguments, out), in the quickest form that each allows."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from tilewise.codegen.cpu.entry import compiled_entry
from tilewise.frontends.python.membrane.script import (
    ABSENT_GUARD,
    LAYOUT_GUARD,
    WRITABLE_GUARD,
    Line,
    Name,
    Script,
    Work,
    blanks,
    compiled,
    without_unused,
)
from tilewise.ir.dtypes import Shape
from tilewise.runtime.arguments import frameworks
from tilewise.runtime.cpu.call import Entry
from tilewise.runtime.graph_kernel import GraphKernel, call_cache
from tilewise.runtime.joining.assembler import NotNativeError
from tilewise.runtime.recording.calls.native_guards import guarded_entry
from tilewise.runtime.recording.float_errors import SETTINGS_GUARD
from tilewise.runtime.recording.loops.bodies import Body, in_python
from tilewise.runtime.recording.loops.native_rounds import single_round
from tilewise.runtime.recording.pending.sizes import Sizes

Replay: TypeAlias = Callable[[tuple[Any, ...], Any], Any]

# The guards of a plain call only keep it from serving calls that could be fused.
_MOST_PLAIN_GUARDS = 48
_MOST_JOINED_STEPS = 32


def count_tests(script: Script) -> int:
    """How many of its guards depend on the elements of arrays."""
    return sum(
        not (line.results or line.work is Work.MEASURES or line.template.startswith("type("))
        for line in script.late
    )


def plain_replay(script: Script, sizes: Sizes, call: Line, argument_lines: int) -> Replay:
    """It tests the arguments, and those values on which the run's path has depended."""
    lines, needed = [], set[int]()
    for place, line in reversed([*enumerate(script.early[: argument_lines + _MOST_PLAIN_GUARDS])]):
        is_choice = not line.results and type(line.operands[-1]) in (bool, type(None), str)
        is_wanted = (
            place < argument_lines or is_choice or not needed.isdisjoint(map(id, line.results))
        )
        if is_wanted and line.template not in (SETTINGS_GUARD, ABSENT_GUARD):
            lines.append(line)
            needed.update(map(id, line.operands))
    names = (name for line in lines for name in line.results)
    return compiled([*reversed(lines), *sizes.as_they_are(names)], (), call)


def _is_one_kernel(script: Script) -> bool:
    """Whether all else that is late just puts its results in a container."""
    callee = script.late[0].operands[0] if script.late else None
    is_kernel = isinstance(getattr(callee, "__self__", None), GraphKernel)
    return is_kernel and all(line.work is Work.ARRANGES for line in script.late[1:])


def whole_replay(
    script: Script, result: Any, adopt: Callable[[Replay | Entry], None] | None
) -> Replay:
    """`adopt` is given something quicker, if later calls show that there can be such a thing."""
    late, returned = list(script.late), Line("{0}", (result,))
    if adopt and _is_one_kernel(script):
        run = _watching_for_entry(script.early, script.late, returned, adopt)
        late[0] = late[0]._replace(operands=(run, *late[0].operands[1:]))
    elif adopt and _only_updates(script, result):
        early, body = _as_body(script, result)
        run, given = _watching_for_round(early, body, returned, adopt), body.given
        call = Line(f"{{0}}({blanks(len(given), 1)})", (run, *given), (Name(),), Work.WRITES)
        return compiled(early, [call], returned)
    return compiled([*script.early, *late[: script.doubtful]], late[script.doubtful :], returned)


def _only_updates(script: Script, result: Any) -> bool:
    """Whether it is a few writes that can't fail, with no new array and nothing to return."""
    is_returned = type(result) is Name and result.is_late
    if not all(line.targets or line.template.startswith(("{0}[", "(")) for line in script.late):
        return False
    return 1 < len(script.late) <= _MOST_JOINED_STEPS and not (script.doubtful or is_returned)


def _as_body(script: Script, result: Any) -> tuple[list[Line], Body]:
    """The early lines but for views, and those with the late ones as a body with no state."""
    early = without_unused(script.early, {id(result)})
    kept = set(map(id, early))
    lines = [*(line for line in script.early if id(line) not in kept), *script.late]
    lines = without_unused(lines, set())
    made = {name for line in lines for name in line.results}
    used = (one for line in lines for one in line.operands if type(one) is Name)
    given = tuple(name for name in dict.fromkeys(used) if name not in made)
    return early, Body((), (), (), (), (), (), given, (), [], [], lines, Work.WRITES)


def _watching_for_round(
    early: list[Line], body: Body, returned: Line, adopt: Callable[[Replay | Entry], None]
) -> Callable[..., None]:
    """Runs the lines. From the values of its first run, it joins them into one entry if it can."""
    names = [*body.given, *(name for line in body.lines for name in line.results)]
    script, is_first = in_python(body), True

    def run_and_watch(*given: Any) -> None:
        nonlocal is_first
        if not is_first:
            script([], given, 1)
            return
        is_first, samples = False, list[Any]()
        in_python(body, names)([], given, 1, samples)
        with suppress(NotNativeError):
            entry, inputs = single_round(body, dict(zip(names, samples, strict=True)))
            call = Line("", (None, None, *inputs))
            lines = [line for line in early if not _is_tested_by_round(line, inputs)]
            adopt(_with_entry(lines, [call], returned, compiled_entry().call, entry))

    return run_and_watch


def _is_tested_by_round(line: Line, inputs: list[Any]) -> bool:
    return line.template == WRITABLE_GUARD and any(line.operands[0] is one for one in inputs)


def _watching_for_entry(
    early: list[Line], late: list[Line], returned: Line, adopt: Callable[[Replay | Entry], None]
) -> Replay:
    """Runs the one kernel of a script, until one of that kernel's entries proves to fit."""
    run = late[0].operands[0]
    calls = call_cache(run.__self__)
    is_found = False

    def run_and_watch(inputs: tuple[Any, ...], out: Any) -> Any:
        nonlocal is_found
        for entry in () if is_found else calls.recent:
            results = calls.attempt((entry,), inputs, out)
            if results is not None:
                is_found, entry = True, entry.pinned(list(map(_sizes, inputs)))
                adopt(_with_entry(early, late, returned, calls.attempt, entry))
                if guarded := guarded_entry(early, late, returned, entry):
                    adopt(guarded)
                return results
        return run(inputs, out)

    return run_and_watch


def _sizes(value: Any) -> tuple[Shape, Shape]:
    """The shape and strides of an array, a tensor or a scalar."""
    return frameworks.place(value).layout[1:]


def _with_entry(
    early: list[Line], late: list[Line], returned: Line, attempt: Any, entry: Entry
) -> Replay:
    """An entry tests its inputs' layouts in machine code, so the script need not."""
    call, *rest = late
    _, out, *inputs = call.operands
    used = {
        id(operand)
        for line in (*early, *rest, returned)
        if not line.template.startswith(LAYOUT_GUARD)
        for operand in line.operands
    }
    tested, lines = set(map(id, inputs)), []
    for line in early:
        if not (line.template.startswith(LAYOUT_GUARD) and id(line.operands[0]) in tested):
            lines.append(line)
        elif id(line.operands[0]) in used:  # On an array of any layout, early lines do no harm.
            lines.append(Line("type({0}) is {1}", line.operands[:2]))
    results, template = Name(), f"{{0}}({{1}}, ({blanks(len(inputs), 3)}), {{2}})"
    lines += [
        Line(template, (attempt, (entry,), out, *inputs), (results,)),
        Line("{0} is not None", (results,)),
    ]
    if call.results:
        lines.append(Line("*{0}" if call.template[0] == "*" else "{0}", (results,), call.results))
    return compiled(lines, rest, returned)
