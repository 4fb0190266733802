"""Scripts as functions of (arguments, out), in the quickest form that each allows."""

from collections.abc import Callable
from typing import Any, TypeAlias

from tilewise.frontends.python.membrane.script import (
    ABSENT_GUARD,
    LAYOUT_GUARD,
    Line,
    Name,
    Script,
    Work,
    blanks,
    compiled,
)
from tilewise.ir.dtypes import Shape
from tilewise.runtime.arguments import frameworks
from tilewise.runtime.cpu.call import Entry
from tilewise.runtime.graph_kernel import GraphKernel, call_cache
from tilewise.runtime.recording.float_errors import SETTINGS_GUARD
from tilewise.runtime.recording.native_guards import guarded_shortcut
from tilewise.runtime.recording.sizes import Sizes

Replay: TypeAlias = Callable[[tuple[Any, ...], Any], Any]

# The guards of a plain call only keep it from serving calls that could be fused.
_MOST_PLAIN_GUARDS = 48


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
        run = _watching_for_shortcut(script.early, script.late, returned, adopt)
        late[0] = late[0]._replace(operands=(run, *late[0].operands[1:]))
    return compiled([*script.early, *late[: script.doubtful]], late[script.doubtful :], returned)


def _watching_for_shortcut(
    early: list[Line], late: list[Line], returned: Line, adopt: Callable[[Replay | Entry], None]
) -> Replay:
    """Runs the one kernel of a script, until one of that kernel's shortcuts proves to fit."""
    run = late[0].operands[0]
    calls = call_cache(run.__self__)
    is_found = False

    def run_and_watch(inputs: tuple[Any, ...], out: Any) -> Any:
        nonlocal is_found
        for shortcut in () if is_found else calls.recent:
            results = calls.attempt((shortcut,), inputs, out)
            if results is not None:
                is_found, shortcut = True, shortcut.pinned(list(map(_sizes, inputs)))
                adopt(_with_shortcut(early, late, returned, calls.attempt, shortcut))
                if guarded := guarded_shortcut(early, late, returned, shortcut):
                    adopt(guarded)
                return results
        return run(inputs, out)

    return run_and_watch


def _sizes(value: Any) -> tuple[Shape, Shape]:
    """The shape and strides of an array, a tensor or a scalar."""
    return frameworks.place(value).layout[1:]


def _with_shortcut(
    early: list[Line], late: list[Line], returned: Line, attempt: Any, shortcut: Entry
) -> Replay:
    """A shortcut tests its inputs' layouts in machine code, so the script need not."""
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
        Line(template, (attempt, (shortcut,), out, *inputs), (results,)),
        Line("{0} is not None", (results,)),
        Line("*{0}" if call.template.startswith("*") else "{0}", (results,), call.results),
    ]
    return compiled(lines, rest, returned)
