"""Guards on Python's variables that the native entry tests by itself."""

from typing import Any

import numpy as np

from tilewise.codegen.cpu.entry import compiled_readers
from tilewise.codegen.cpu.header import VariableGuard
from tilewise.codegen.cpu.native import python_function
from tilewise.runtime.cpu.call import Entry

_NOTHING = object()


class Guards:
    """What an entry is to test besides its arguments: that variables hold what they do now."""

    def __init__(self) -> None:
        self._guards: dict[VariableGuard, object] = {}

    def _add(self, function: int, first: object, second: object, held: object) -> None:
        # The objects are kept, so that no other can get one's address.
        expected = 0 if held is _NOTHING else id(held)
        self._guards[VariableGuard(function, id(first), id(second), expected)] = first, second, held

    def item(self, space: dict[str, Any], key: str) -> None:
        self._add(python_function("PyDict_GetItem"), space, key, space.get(key, _NOTHING))

    def function(self, function: Any) -> None:
        self._add(python_function("PyFunction_GetCode"), function, None, function.__code__)
        if defaults := function.__defaults__:
            self._add(python_function("PyFunction_GetDefaults"), function, None, defaults)

    def cell(self, cell: Any) -> None:
        self._add(compiled_readers()[0].address, cell, None, cell.cell_contents)

    def context_variable(self, variable: Any) -> None:
        self._add(compiled_readers()[1].address, variable, None, variable.get())

    def on(self, entry: Entry) -> Entry:
        table = np.array(list(self._guards), np.int64)
        kept = table, self._guards
        return entry.changed(kept, variables=table.ctypes.data, variable_count=len(table))
