"""The drivers of several calls, joined into one entry that runs them round after round.

Strides and most sizes are pinned, so most of a driver's arithmetic is done here, once. The rest
runs before the loop, or if it follows from what moves, at the start of each round.
"""

from collections.abc import Callable, Container, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tilewise.codegen.cpu import objects
from tilewise.codegen.cpu.arithmetic import Arithmetic
from tilewise.codegen.cpu.driver import Instruction, Opcode
from tilewise.codegen.cpu.header import Header, Parameter
from tilewise.codegen.cpu.routines import compiled_routine
from tilewise.codegen.llvm.machine import host
from tilewise.ir.size_arithmetic import ceiling
from tilewise.ir.size_operators import EVALUATE, Operator
from tilewise.runtime.cpu.call import Entry, host_entry, parameter_of
from tilewise.runtime.cpu.threads import OWN_THREADS
from tilewise.runtime.graph_kernel import GraphKernel, call_cache, traced_function_of

_ALIGNMENT = 128
# What may grow from round to round gets this many times the room of its sample.
_GROWTH, _LEAST_ROOM = 4, 2**16
_NEVER = 2**63 - 1
# More instructions than these at the start of a round are worth some milliseconds of compiling.
_MOST_INTERPRETED = 8
_GUARDS = (Opcode.WITHIN, Opcode.OUTSIDE)


class NotNativeError(Exception):
    """Its text says what keeps a loop from running in machine code."""


class _Pace(IntEnum):
    """How often a register changes."""

    NEVER = 0
    EACH_CALL = 1
    EACH_ROUND = 2
    # With a call's own loops, or from thread to thread.
    WITHIN_A_ROUND = 3


class Placed(NamedTuple):
    """An array or a number as it was in one round, and the registers that place it in any."""

    sample: Any
    address: int
    sizes: tuple[int, ...] = ()


def _records(kind: Any, address: int, count: int) -> list[Any]:
    width = len(kind._fields)
    words = objects.words(address, count * width)
    return [kind(*words[first : first + width]) for first in range(0, len(words), width)]


def _strides(sample: Any) -> tuple[int, ...]:
    return sample.strides if type(sample) is np.ndarray else ()


def _holds(guard: Instruction, first: int, second: int) -> bool:
    return (guard.target <= first - second <= guard.extra) == (guard.opcode == Opcode.WITHIN)


def _measured(entry: Entry, arguments: Sequence[Any], out: Sequence[Any]) -> list[int] | None:
    """Its registers for such a call, which is not made. None if the entry would decline it."""
    header, values = entry.header, (*arguments, *out)
    if (header.takes_out, header.argument_count) != (bool(out), len(arguments)):
        return None
    registers = objects.words(header.registers, header.register_bytes // 8)
    parameters = _records(Parameter, header.parameters, header.parameter_count)
    for place, (value, parameter) in enumerate(zip(values, parameters, strict=False)):
        first = parameter.register
        if parameter != parameter_of(value, first, place >= len(arguments), False):
            return None
        if type(value) is np.ndarray:
            numbers = objects.address_of(value), *value.shape, *value.strides
            registers[first : first + len(numbers)] = numbers
    for step in _records(Instruction, header.measure, header.measure_count):
        operands = registers[step.first], registers[step.second]
        if step.opcode not in _GUARDS:
            registers[step.target] = EVALUATE[step.opcode](*operands)
        elif not _holds(step, *operands):
            return None
    return registers


def _entry_for(
    kernel: GraphKernel, arguments: Sequence[Any], out: Sequence[Any]
) -> tuple[Entry, list[int]]:
    """With its registers for that call."""
    calls = call_cache(kernel)
    for entry in calls.every_entry():
        if isinstance(entry, Entry) and (registers := _measured(entry, arguments, out)):
            return entry, registers
    traced_function = traced_function_of(kernel, arguments)
    if traced_function.steps_between:
        raise NotNativeError("one of its kernels tests indices")
    calls.add(("in a loop",), entry := host_entry(traced_function, arguments, out or None, True))
    registers = _measured(entry, arguments, out)
    assert registers
    return entry, registers


class Assembler:
    """Its entry takes the most rounds to run, an int64 array of cells, and each `argument`.

    The first cell gets the number of rounds that have ended. A guard that fails ends the loop.
    With no cells, it takes just the arguments, and runs one round or declines the call.
    """

    def __init__(self, cells: Any) -> None:
        self._repeats = cells is not None
        self._image: list[int] = []
        self._paces: list[_Pace] = []
        self._known: dict[tuple[int, ...], int] = {}
        self._parameters: list[Parameter] = []
        self._kept: list[object] = []
        self._measure: list[Instruction] = []
        # Before the loop, at the start of a round, and in a round.
        self._before: list[Instruction] = []
        self._start: list[Instruction] = []
        self._steps: list[Instruction] = []
        self._heap_bytes = self._shared_heap_bytes = self._scratch_bytes = 0
        # Of one round, and of its largest call.
        self.work = self._most_work = 0
        # The calls share the end of the heap, behind the temporary arrays.
        self._shared_offset = self._new(_Pace.EACH_CALL)
        self._heap = self._new(_Pace.EACH_CALL if self._repeats else _Pace.EACH_ROUND)
        self._scratch = self._new(_Pace.WITHIN_A_ROUND)
        self._passed: set[int] = set()
        self._limit = self.argument(0).address + 1 if self._repeats else self.constant(1)
        self.cells = self.argument(cells).address if self._repeats else self.constant(0)
        self.round = self._new(_Pace.EACH_ROUND)

    def _new(self, pace: _Pace, value: int = 0) -> int:
        self._image.append(value)
        self._paces.append(pace)
        return len(self._image) - 1

    def _keep(self, numbers: Sequence[Any]) -> int:
        self._kept.append(array := np.array(numbers, np.int64))
        return objects.address_of(array)

    def constant(self, value: int) -> int:
        if (value,) not in self._known:
            self._known[value,] = self._new(_Pace.NEVER, max(-_NEVER, min(value, _NEVER)))
        return self._known[value,]

    def _add(self, instruction: Instruction, pace: _Pace) -> None:
        (self._start if pace is _Pace.EACH_ROUND else self._before).append(instruction)

    def operate(self, opcode: int, first: int, second: int) -> int:
        """An `Operator`, or a `LOAD` of what no round changes."""
        pace = max(self._paces[first], self._paces[second])
        if pace is _Pace.NEVER:
            return self.constant(
                EVALUATE[Operator(opcode)](self._image[first], self._image[second])
            )
        if opcode == Operator.FLOOR_DIVIDE and second == self.constant(1):
            return first
        neutral = {Operator.ADD: 0, Operator.MULTIPLY: 1}.get(opcode)  # type: ignore[call-overload]
        if neutral is not None and self.constant(neutral) in (first, second):
            return first + second - self.constant(neutral)
        if pace is _Pace.WITHIN_A_ROUND:
            self._steps.append(Instruction(opcode, self._new(pace), first, second))
            return self._steps[-1].target
        if (opcode, first, second) not in self._known:
            target = self._known[opcode, first, second] = self._new(pace)
            self._add(Instruction(opcode, target, first, second), pace)
        return self._known[opcode, first, second]

    def plus(self, register: int, number: int) -> int:
        return self.operate(Operator.ADD, register, self.constant(number))

    def times(self, register: int, number: int) -> int:
        return self.operate(Operator.MULTIPLY, register, self.constant(number))

    def guard(self, guard: Instruction) -> None:
        pace = max(self._paces[guard.first], self._paces[guard.second])
        is_sure = pace is _Pace.NEVER and _holds(guard, *(self._image[n] for n in guard[2:4]))
        # In a single round, only the heap is that late, and it lies as the samples did.
        is_sure |= pace is _Pace.EACH_ROUND and not self._repeats
        if not is_sure and guard not in self._known:
            self._known[guard] = 0
            self._add(guard, pace)

    def within(self, low: int, high: int, first: int, second: int | None = None) -> None:
        """A guard on a register, or on the difference of two."""
        second = self.constant(0) if second is None else second
        self.guard(Instruction(Opcode.WITHIN, low, first, second, high))

    def moves(self, register: int) -> bool:
        return self._paces[register] >= _Pace.EACH_ROUND

    def pin(self, register: int, value: int) -> None:
        """It must be the same in each round."""
        if self.moves(register):
            raise NotNativeError("the layout of one of its arrays changes")
        self.within(value, value, register)

    def placed(self, sample: Any, address: int) -> Placed:
        """With the sample's sizes."""
        return Placed(sample, address, tuple(map(self.constant, np.shape(sample))))

    def argument(self, sample: Any, free: Container[int] = ()) -> Placed:
        """Its sizes and then its strides are pinned, but for the `free` ones among them."""
        is_writable = not self._repeats and type(sample) is np.ndarray and sample.flags.writeable
        layout = *np.shape(sample), *_strides(sample)
        first, *others = (self._new(_Pace.EACH_CALL) for _ in range(2 + len(layout)))
        self._parameters.append(parameter_of(sample, first, is_writable, False))
        for place, number in enumerate(layout):
            if place not in free:
                pin = Instruction(Opcode.WITHIN, number, others[place], self.constant(0), number)
                self._measure.append(pin)
                others[place] = self.constant(number)
        return Placed(sample, first, tuple(others[: np.ndim(sample)]))

    def _room(self, register: int, sampled: int) -> int:
        """The bytes to set aside. If they may change, a guard keeps them within that."""
        if self._paces[register] is _Pace.NEVER:
            return sampled
        self.within(0, room := max(_GROWTH * sampled, _LEAST_ROOM), register)
        return room

    def array(self, sample: Any, sizes: Sequence[int]) -> Placed:
        """A dense one with these sizes, that every round has for itself."""
        byte_count = self.constant(sample.itemsize)
        for size in sizes:
            byte_count = self.operate(Operator.MULTIPLY, byte_count, size)
        offset = self._heap_bytes
        room = max(self._room(byte_count, sample.nbytes), 1)
        self._heap_bytes += ceiling(room, _ALIGNMENT) * _ALIGNMENT
        return Placed(sample, self.plus(self._heap, offset), tuple(sizes))

    def variable(self, first: int) -> int:
        """A register that starts as this one, and that `assign` changes."""
        target = self._new(_Pace.EACH_ROUND)
        self._before.append(Instruction(Operator.ADD, target, first, self.constant(0)))
        return target

    # The steps of a round, in their order.

    def _step(self, opcode: int, first: int) -> int:
        target = self._new(_Pace.EACH_ROUND)
        self._steps.append(Instruction(opcode, target, first, self.constant(0)))
        return target

    def test(self, address: int, truth: bool) -> None:
        """The loop ends unless the boolean there is this."""
        opcode, zero = Opcode.OUTSIDE if truth else Opcode.WITHIN, self.constant(0)
        self._steps.append(Instruction(opcode, 0, self._step(Opcode.LOAD_BYTE, address), zero, 0))

    def copy_word(self, source: int, target: int) -> None:
        self._steps.append(Instruction(Opcode.STORE, 0, target, self._step(Opcode.LOAD, source)))

    def assign(self, variables: dict[int, int], cells: dict[int, int]) -> None:
        """All at once, registers get others' values, and words those at other addresses."""
        values = [self._step(Operator.ADD, source) for source in variables.values()]
        words = [self._step(Opcode.LOAD, source) for source in cells.values()]
        for address, word in zip(cells, words, strict=True):
            self._steps.append(Instruction(Opcode.STORE, 0, address, word))
        for target, value in zip(variables, values, strict=True):
            self._steps.append(Instruction(Operator.ADD, target, value, self.constant(0)))

    def call(
        self,
        kernel: GraphKernel,
        inputs: Sequence[Placed],
        out: Sequence[Placed],
        allocate: Callable[[int, Sequence[int]], Placed] | None = None,
    ) -> list[Placed]:
        """With no `out`, each result is allocated by its number and sizes. Returns the results."""
        arguments = [one.sample for one in inputs]
        entry, sampled = _entry_for(kernel, arguments, [one.sample for one in out])
        if entry.begin and int in map(type, arguments):
            raise NotNativeError("an integer must be checked against a narrow dtype")
        header = entry.header
        image = objects.words(header.registers, header.register_bytes // 8)
        shared_heap = self.operate(Operator.ADD, self._heap, self._shared_offset)
        own = {header.heap: shared_heap, header.scratch: self._scratch}

        def register(number: int) -> int:
            return own[number] if number in own else self.constant(image[number])

        parameters = _records(Parameter, header.parameters, header.parameter_count)
        for parameter, (sample, address, sizes) in zip(parameters, (*inputs, *out), strict=False):
            numbers = address, *sizes, *map(self.constant, _strides(sample))
            own.update(enumerate(numbers, parameter.register))
        for step in _records(Instruction, header.measure, header.measure_count):
            first, second = register(step.first), register(step.second)
            if step.opcode in _GUARDS:
                self.guard(step._replace(first=first, second=second))
            else:
                own[step.target] = self.operate(step.opcode, first, second)
        results, layouts = list(out), objects.words(header.shapes, 2 * header.shape_count)
        for number, parameter in enumerate(parameters[len(inputs) + len(out) :]):
            assert allocate
            shape, strides = (
                objects.words(*layouts[n : n + 2]) for n in (4 * number, 4 * number + 2)
            )
            results.append(allocate(number, list(map(register, shape))))
            own[parameter.register] = results[-1].address
            for stride in strides:
                self.pin(register(stride), sampled[stride])

        def add_steps(steps: Sequence[Instruction]) -> None:
            place = 0
            while place < len(steps):
                step, place = steps[place], place + 1
                if step.opcode == Opcode.CALL:
                    given = list(map(register, entry.routine_arguments[step.extra]))
                    self._passed.update(given)
                    self._steps.append(step._replace(extra=self._keep(given)))
                    continue
                first, second = register(step.first), register(step.second)
                if step.opcode not in (Opcode.SERIAL, Opcode.PARALLEL):
                    own[step.target] = self.operate(step.opcode, first, second)
                elif first == self.constant(1):  # Its body just follows.
                    own[step.target] = self.constant(0)
                else:
                    own[step.target], head = self._new(_Pace.WITHIN_A_ROUND), len(self._steps)
                    add_steps(steps[place : place + step.extra])
                    place, length = place + step.extra, len(self._steps) - head
                    loop = Instruction(step.opcode, own[step.target], first, second, length)
                    self._steps.insert(head, loop)

        add_steps(_records(Instruction, header.run, header.run_count))
        work = sampled[header.work]
        heap_bytes, scratch_bytes = (
            self._room(register(n), sampled[n]) for n in (header.heap_bytes, header.scratch_bytes)
        )
        self.work, self._most_work = self.work + work, max(self._most_work, work)
        self._shared_heap_bytes = max(self._shared_heap_bytes, heap_bytes)
        self._scratch_bytes = max(self._scratch_bytes, scratch_bytes)
        self._kept.append(entry)
        return results

    def _compiled_start(self) -> list[Instruction]:
        if len(self._start) <= _MOST_INTERPRETED:
            return self._start
        read = self._passed.union(*((step.first, step.second) for step in self._steps))
        results = frozenset(step.target for step in self._start if step.opcode not in _GUARDS)
        code = Arithmetic(tuple(self._start), self._new(_Pace.EACH_ROUND), results & read)
        self._kept.append(routine := compiled_routine(code, host()))
        return [
            Instruction(Opcode.CALL, routine.address),
            Instruction(Opcode.WITHIN, 1, code.verdict, self.constant(0), 1),
        ]

    def _loop(self) -> list[Instruction]:
        self._steps.append(Instruction(Opcode.STORE, 0, self.cells, self.plus(self.round, 1)))
        body = [*self._compiled_start(), *self._steps]
        rounds = Instruction(Opcode.REPEAT, self.round, self._limit, 0, len(body))
        run = [*self._before, rounds, *body]
        # A guard before the loop ends this outer one, of a single round.
        once = Instruction(Opcode.REPEAT, self._new(_Pace.EACH_CALL), self.constant(1), 0, len(run))
        return [once, *run]

    def entry(self) -> Entry:
        run = self._loop() if self._repeats else [*self._start, *self._steps]
        work = self._new(_Pace.EACH_CALL)
        total = Instruction(Operator.MULTIPLY, work, self._limit, self.constant(self.work))
        measure = [*self._measure, *(() if self._repeats else self._before), total]
        self._image[self._shared_offset] = self._heap_bytes
        heap_bytes = self.constant(self._heap_bytes + self._shared_heap_bytes)
        scratch_bytes = self.constant(self._scratch_bytes)
        image = self._image + [0] * (-len(self._image) % 8)
        least_shared_work = 2 * OWN_THREADS.work_per_thread
        header = Header(
            takes_out=False,
            returns_tuple=True,
            allocates=True,
            gives_scalars=False,
            argument_count=len(self._parameters),
            parameters=self._keep(self._parameters),
            parameter_count=len(self._parameters),
            shapes=0,
            shape_count=0,
            registers=self._keep(image),
            register_bytes=8 * len(image),
            measure=self._keep(measure),
            measure_count=len(measure),
            run=self._keep(run),
            run_count=len(run),
            heap=self._heap,
            heap_bytes=heap_bytes,
            scratch=self._scratch,
            scratch_bytes=scratch_bytes,
            work=work,
            least_shared_work=least_shared_work if self._most_work >= least_shared_work else _NEVER,
        )
        return Entry(np.array(header, np.int64), None, OWN_THREADS.team, True, (), self._kept, {})
