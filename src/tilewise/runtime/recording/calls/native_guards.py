"""A whole replay in machine code, for a small call that is one kernel on its own arguments.

Each guard says that a variable still holds the very object that it holds now. All else that the
script reads, computes and tests follows from those objects, since they can't change.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.frontends.python.membrane import script
from tilewise.frontends.python.membrane.crossing import IMMUTABLE, is_individual
from tilewise.frontends.python.membrane.script import ARGUMENTS, OUT, Line, Name, compiled
from tilewise.runtime.cpu.call import Entry
from tilewise.runtime.cpu.variables import Guards
from tilewise.runtime.recording.float_errors import SETTINGS, SETTINGS_GUARD
from tilewise.runtime.recording.pending.operands import GREATEST_INTEGER, LEAST_INTEGER, RANGE_GUARD
from tilewise.runtime.recording.pending.values import is_sure_arithmetic

_IDENTITY_GUARDS = ("{0} is {1}", "type({0}) is {1}")


def _is_frozen(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_frozen, value))
    return type(value) in IMMUTABLE or is_individual(value)


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    is_built_in = type(value) is type and value.__module__ in ("builtins", "numpy")
    return type(value) in IMMUTABLE or is_built_in or isinstance(value, np.dtype)


def _is_tested_by_entry(line: Line, arguments: Sequence[Name]) -> bool:
    first = line.operands[0]
    if not any(first is name for name in arguments):
        return first is OUT
    is_whole_range = line.template == RANGE_GUARD and line.operands[1:] == (
        LEAST_INTEGER,
        GREATEST_INTEGER,
    )
    return (
        is_whole_range
        or line.template.startswith(script.LAYOUT_GUARD)
        or line.template == "type({0}) is {1}"
    )


def _add_guard(guards: Guards, template: str, operands: Sequence[Any]) -> bool:
    """Returns whether the line is then sure to give the same at each call."""
    if template == script.ITEM and type(operands[0]) is dict:
        guards.item(*operands)
    elif template == script.ABSENT_GUARD:
        guards.item(operands[1], operands[0])
    elif template == script.CELL:
        guards.cell(*operands)
    elif template in (script.CODE_GUARD, script.DEFAULTS_GUARD):
        guards.function(operands[0])
    elif template == SETTINGS_GUARD:
        guards.context_variable(SETTINGS)
    elif template not in _IDENTITY_GUARDS:
        # A module, a function or a class stays itself, but what it holds may change.
        data = operands[1:] if template.startswith("{0}(") else operands
        return _is_frozen(operands[0]) and all(map(_is_constant, data))
    else:
        return all(map(_is_frozen, operands))
    return True


def guarded_entry(
    early: Sequence[Line], late: Sequence[Line], returned: Line, entry: Entry
) -> Entry | None:
    call, *rest = late
    unpacking = next((line for line in early if line.operands[0] is ARGUMENTS), None)
    arguments = unpacking.results if unpacking else ()
    results = [*rest[0].operands] if len(rest) == 1 and rest[0].template.startswith("(") else None
    is_returned = (
        (results, returned.operands) == ([*call.results], rest[0].results)
        if call.template.startswith("*") and rest
        else not rest and returned.operands == call.results
    )
    has_own_out = call.operands[1] is not None and call.operands[1] is not OUT
    if (
        not is_returned
        or has_own_out
        or list(map(id, call.operands[2:])) != list(map(id, arguments))
    ):
        return None
    guards, known = Guards(), dict[int, Any]()
    derived = list[Name]()
    for line in early:
        if line is unpacking or _is_tested_by_entry(line, arguments):
            continue
        function, *given = line.operands
        is_known = [type(one) is not Name or id(one) in known for one in given]
        if line.results and is_sure_arithmetic(function, given) and not all(is_known):
            derived += line.results  # The kernel does this too. Any other use finds it unknown.
            continue
        if line.template == "type({0}) is {1}" and any(function is name for name in derived):
            continue
        if any(type(operand) is Name and id(operand) not in known for operand in line.operands):
            return None
        operands = [known.get(id(operand), operand) for operand in line.operands]
        if not _add_guard(guards, line.template, operands):
            return None
        # Another thread may have changed a variable since the script ran.
        value = compiled((), (), Line(line.template, tuple(operands)))((), None)
        if not (line.results or value):
            return None
        known.update((id(name), value) for name in line.results)
    return guards.on(entry)
