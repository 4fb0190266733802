"""A kernel's call on NumPy arrays and Python scalars, prepared once per set of layouts."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadValueError
from tilewise.codegen.cpu.walker import ARRAY_DATA
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.dtypes import Array
from tilewise.ir.layout import Layout
from tilewise.ir.primitives import Table
from tilewise.runtime.arguments import host_layout
from tilewise.runtime.cpu.nests import NestLaunch
from tilewise.runtime.cpu.traversal import Traversal
from tilewise.schedule.overlap import Overlaps
from tilewise.schedule.stages import Budget, Schedule, Stage, filling_stage

# One more loop and its array cost a few microseconds of Python.
CPU_BUDGET = Budget(least_size_to_hoist=2**14)

_word_at = ctypes.c_size_t.from_address


def prepare_call(
    traced_function: TracedFunction, arguments: Sequence[Any], out: Sequence[Array] | None
) -> "CpuCall":
    traced_function.check_scalars(arguments)
    targets = None if out is None else list(map(host_layout, out))
    scalars = [place for place, it in enumerate(arguments) if not isinstance(it, np.ndarray)]
    return CpuCall(traced_function, list(map(host_layout, arguments)), scalars, targets)


class CpuCall:
    """`scalars` are the places of the arguments that are Python or NumPy scalars."""

    def __init__(
        self,
        traced_function: TracedFunction,
        arguments: Sequence[Layout],
        scalars: Sequence[int],
        out: Sequence[Layout] | None,
    ) -> None:
        schedule = Schedule(traced_function, arguments, out, CPU_BUDGET)
        self.traced_function = traced_function
        self._scalars = [(place, arguments[place].dtype) for place in scalars]
        self._gives_scalars = len(scalars) == len(arguments) and out is None
        self._results = slice(schedule.results.start, schedule.results.stop)
        self.overlaps = Overlaps(schedule, scalars, out or ())
        self.launches = [_Launch(stage) for stage in schedule.stages if 0 not in stage.shape]
        self._nests = [NestLaunch(nest, len(schedule.layouts)) for nest in schedule.nests]
        self._unwraps = self._gives_scalars or (bool(traced_function.axis_ops) and out is None)
        self.to_allocate = schedule.to_allocate
        self._on_copies: dict[frozenset[int], CpuCall] = {}
        # Whether the whole call is one loop on the caller's thread.
        self.is_small = (
            len(self.launches) == len(schedule.stages) == 1
            and self.launches[0].has_fixed_tables
            and not self._gives_scalars
            and self.launches[0].traversal.is_for_one_thread
        )

    def __call__(self, arguments: Sequence[Any], out: Sequence[Array] | None) -> Any:
        arrays = list(arguments)
        if self._scalars:
            self.traced_function.check_scalars(arguments)
            for place, dtype in self._scalars:
                arrays[place] = np.array(arguments[place], dtype)
        if out is not None:
            if not all(target.flags.writeable for target in out):
                raise BadValueError("out= is read-only. Pass a writable array.")
            arrays += out
            # Several times as quick as any way that NumPy has to tell an address.
            addresses = [_word_at(id(array) + ARRAY_DATA).value for array in arrays]
            if endangered := self.overlaps.endangered_inputs(addresses):
                return self._call_on_copies(arguments, out, frozenset(endangered))

        self.fill(arrays)
        results = arrays[self._results]
        if self._unwraps:
            results = [result if result.ndim else result[()] for result in results]
        return tuple(results) if self.traced_function.returns_tuple else results[0]

    def _call_on_copies(
        self, arguments: Sequence[Any], out: Sequence[Array], copied: frozenset[int]
    ) -> Any:
        safe = [value.copy("K") if n in copied else value for n, value in enumerate(arguments)]
        if copied not in self._on_copies:
            # A copy may lie differently from its original, but alike at every call.
            self._on_copies[copied] = prepare_call(self.traced_function, safe, out)
        return self._on_copies[copied](safe, out)

    def fill(self, arrays: list[Array]) -> None:
        """With no checks. The list has the arguments and `out`, and gains what is allocated."""
        for dtype, shape, strides in self.to_allocate:
            arrays.append(np.ndarray(shape, dtype, None, 0, strides))
        for launch in self.launches:
            launch(arrays)
        for nest in self._nests:
            nest(arrays)


class _Launch:
    """Runs one stage on a call's arrays."""

    def __init__(self, stage: Stage) -> None:
        self._reads, self._writes = stage.reads, stage.writes
        self._tables = [_FilledTable(stage, table) for table in stage.tables]
        self.traversal = Traversal(stage).compile()
        self.has_fixed_tables = all(table.is_fixed for table in self._tables)

    def fixed_operands(self) -> list[int | Array]:
        """Each operand's number among the call's arrays, or for a fixed table the table."""
        return [*self._reads, *(table.entries(()) for table in self._tables), *self._writes]

    def __call__(self, arrays: Sequence[Array]) -> None:
        operands = [arrays[number] for number in self._reads]
        for table in self._tables:
            operands.append(table.entries(arrays))
        for number in self._writes:
            operands.append(arrays[number])
        self.traversal.run(tuple(operands))


class _FilledTable:
    """Fills a table, and keeps it for as long as its scalars stay the same."""

    def __init__(self, stage: Stage, table: Table) -> None:
        self._codes = table.codes
        self._stage = filling_stage(stage, table)
        self._traversal = Traversal(self._stage).compile()
        self.is_fixed = not self._stage.reads
        self._latest: tuple[list[bytes] | None, Array] = None, self._codes

    def entries(self, arrays: Sequence[Array]) -> Array:
        scalars = [arrays[number].tobytes() for number in self._stage.reads]
        filled_for, entries = self._latest
        if filled_for != scalars:
            entries = np.empty(self._stage.shape, self._stage.layouts[-1].dtype)
            taken = (arrays[number] for number in self._stage.reads)
            self._traversal.run((self._codes, *taken, entries))
            self._latest = scalars, entries
        return entries
