"""The CPU's renderer: a program becomes a driver, which does its arithmetic and calls its loops.

A driver is a list of instructions on 64-bit registers, each of which is written in one place. In
this process `interpreter.py` runs it, so that a new class of layouts costs no machine code. For an
exported object, `codegen/c/function.py` translates it.
"""

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from tilewise.codegen.cpu.calls import Prefetch, choose_loop, fetches_ahead, plan_prefetches
from tilewise.codegen.cpu.copies import choose_copy
from tilewise.codegen.cpu.memoized import MemoizedLoop, has_few_inputs
from tilewise.codegen.cpu.routines import Code
from tilewise.ir.loops import Compute, For, Leaf, Program, Statement, accesses
from tilewise.ir.size_arithmetic import maximum, running_sum, steps_to, substituted
from tilewise.ir.size_operators import Operator
from tilewise.ir.symbols import TILE, Size
from tilewise.schedule.packing import element_cost
from tilewise.schedule.vectors import MEMORY_COST

_LARGEST = 2**63 - 1
# In elements. A shorter loop may well find the table out of the cache.
_LEAST_TO_MEMOIZE = 2**12


class Opcode(IntEnum):
    """Those below are the `Operator`s, which set the register `target`."""

    # A guard: `target <= first - second <= extra`, or not. These two are no registers.
    WITHIN = len(Operator)
    OUTSIDE = WITHIN + 1
    # `target` is the call's number.
    CALL = WITHIN + 2
    # `target` counts up to `first`, and the next `extra` instructions are the body.
    SERIAL = WITHIN + 3
    # The same, for tiles. `second` is the work of one, in primitives times elements.
    PARALLEL = WITHIN + 4
    # The rest are for `runtime/joining/`. As `SERIAL`, but a guard that fails ends the loop.
    REPEAT = WITHIN + 5
    # `target` gets the word or the byte at the address `first`.
    LOAD = WITHIN + 6
    LOAD_BYTE = WITHIN + 7
    # The word at the address `first` gets `second`.
    STORE = WITHIN + 8


class Instruction(NamedTuple):
    opcode: int
    target: int
    first: int = 0
    second: int = 0
    extra: int = 0


class RoutineCall(NamedTuple):
    code: Code
    # Registers.
    arguments: Sequence[int]


class _Scope(NamedTuple):
    """The instructions at one depth of loops, and the register of each number that they know."""

    instructions: list[Instruction]
    registers: dict[int, int]


class Driver:
    """`measure` checks the guards, and computes all that depends on the arguments alone.

    `run` needs the addresses of the results, the heap and the scratch too.
    """

    def __init__(self, program: Program, given: Iterable[Sequence[int]]) -> None:
        """Each of `given` gets neighbouring registers, which the caller fills."""
        assert program.heap and program.scratch
        self._program, self._scratch = program, program.scratch
        # What each register holds at first.
        self.registers: list[int] = []
        self.calls: list[RoutineCall] = []
        self._constants: dict[int, int] = {}
        self._scopes = [_Scope([], {}), _Scope([], {})]
        self.given = [self._reserve(symbols) for symbols in given]
        self.heap = self._reserve([program.heap.address])
        self.scratch = self._reserve([0])
        self._work_bytes = work = 0
        for statement in program.body:
            self._scopes.append(_Scope([], {id(self._scratch.address): self.scratch}))
            work = running_sum(work, self._top_level(statement))
            self._scopes[-2].instructions.extend(self._scopes.pop().instructions)
        self.work = self.register(work)
        self.heap_bytes = self.register(program.heap.byte_count)
        self.scratch_bytes = self.register(self._scratch.byte_count + self._work_bytes)
        self.measure, self.run = (scope.instructions for scope in self._scopes)

    def _reserve(self, symbols: Sequence[int]) -> int:
        first = len(self.registers)
        for number, symbol in enumerate(symbols, first):
            if isinstance(symbol, Size):
                self._scopes[symbol.level].registers[id(symbol)] = number
        self.registers += [0] * len(symbols)
        return first

    def register(self, number: int) -> int:
        """The instructions that compute it go into the outermost scope that can have them."""
        if not isinstance(number, Size):
            if number not in self._constants:
                self._constants[number] = len(self.registers)
                self.registers.append((number + 2**63) % 2**64 - 2**63)
            return self._constants[number]
        scopes = self._scopes
        for size, (operator, first, second) in steps_to(
            number, lambda size: id(size) in scopes[size.level].registers
        ):
            operands = self.register(first), self.register(second)
            scopes[size.level].instructions.append(
                Instruction(operator, self._reserve([size]), *operands)
            )
        return scopes[number.level].registers[id(number)]

    def add_guards(self) -> None:
        """Last of all, since any question about a size may add one."""
        guards: list[Instruction] = []
        for first, second, low, high, is_within in self._program.symbols.guards():
            known = len(self.measure)
            operands = self.register(first), self.register(second)
            low, high = (int(max(-_LARGEST, min(end, _LARGEST))) for end in (low, high))
            guard = Instruction(
                Opcode.WITHIN if is_within else Opcode.OUTSIDE, low, *operands, high
            )
            # Those on plain sizes come first, so that a call of another class is soon refused.
            is_plain = all(self._is_given(operand) for operand in operands) and known == len(
                self.measure
            )
            (guards if is_plain else self.measure).append(guard)
        self.measure[:0] = guards

    def _is_given(self, register: int) -> bool:
        return register < self.heap or register in self._constants.values()

    def _top_level(self, statement: Statement) -> int:
        """Returns its work."""
        if not (isinstance(statement, For) and statement.is_parallel):
            return self._statement(statement, None)
        prefetches, scope = plan_prefetches(self._program, statement), self._scopes[-1]
        variable, work = self._reserve([statement.variable]), 0
        for place, inner in enumerate(statement.body):
            work = running_sum(work, self._statement(inner, statement, prefetches.get(place, ())))
        # A single tile needs no loop, since its variable's register starts at 0.
        if isinstance(statement.extent, Size) or statement.extent != 1:
            operands = self.register(statement.extent), self.register(work)
            scope.instructions.insert(
                0, Instruction(Opcode.PARALLEL, variable, *operands, len(scope.instructions))
            )
        return work * statement.extent

    def _statement(
        self, statement: Statement, tiles: For | None, prefetches: Sequence[Prefetch] = ()
    ) -> int:
        """Returns its work in a whole tile."""
        if not isinstance(statement, For):
            return self._leaf(statement, tiles, prefetches)
        extent = self.register(statement.extent)
        self._scopes.append(_Scope([], {}))
        variable = self._reserve([statement.variable])
        work = sum(self._statement(inner, tiles) for inner in statement.body)
        body = self._scopes.pop().instructions
        loop = Instruction(Opcode.SERIAL, variable, extent, 0, len(body))
        self._scopes[-1].instructions.extend([loop, *body])
        return work * (
            substituted(statement.extent, tiles.variable, 0) if tiles else statement.extent
        )

    def _leaf(self, leaf: Leaf, tiles: For | None, prefetches: Sequence[Prefetch]) -> int:
        extents = tiles.at_first(leaf.extents) if tiles else leaf.extents
        cost = MEMORY_COST * len(accesses(leaf))
        code: Code
        if isinstance(leaf, Compute):
            work_memory = self._scratch.address + self._scratch.byte_count
            if leaf.is_pipelined:
                prefetches = fetches_ahead(self._program, leaf)
            code, arguments = choose_loop(self._program, leaf, work_memory, prefetches)
            rows, columns = (1, 1, *extents)[-2:]
            self._work_bytes = maximum(self._work_bytes, code.work_bytes(columns, rows))
            cost += element_cost(leaf)
            if tiles and has_few_inputs(code) and math.prod(extents) >= _LEAST_TO_MEMOIZE:
                code = MemoizedLoop(code)
        else:
            code, arguments = choose_copy(self._program, leaf)
        self.calls.append(RoutineCall(code, list(map(self.register, arguments))))
        assert len(self._scopes) > TILE
        self._scopes[-1].instructions.append(Instruction(Opcode.CALL, len(self.calls) - 1))
        return cost * math.prod(extents)
