"""An entry: a program, linked into the tables that the native entry reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewise._errors import BadValueError
from tilewise.codegen.cpu import objects
from tilewise.codegen.cpu.driver import Driver, Instruction, Opcode
from tilewise.codegen.cpu.header import Header, Kind, Parameter
from tilewise.codegen.cpu.routines import compiled_routine
from tilewise.codegen.llvm.machine import host
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.dtypes import Array, Shape
from tilewise.ir.loops import Program, Space
from tilewise.runtime.arguments import host_layout
from tilewise.runtime.cpu.threads import OWN_THREADS, Threads
from tilewise.schedule.pipeline import CPU, Operands, schedule

# (the arguments, `out`, the shapes that were asked for) to the results, or None to decline.
Begin: TypeAlias = Callable[[tuple[Any, ...], Any, tuple[Shape, ...]], Any]


class Entry(NamedTuple):
    """`codegen/cpu/entry.py` reads the first three."""

    table: Array
    begin: Begin | None
    team: Callable[[int], Array]
    returns_tuple: bool
    # For each argument, the first register of its layout. Then the register that holds 0.
    registers: Sequence[int]
    # The table holds bare addresses, so what they point to is kept here.
    kept: list[object]
    # The registers that each call of a routine passes, by the address of their list.
    routine_arguments: dict[int, Sequence[int]]

    @property
    def header(self) -> Header:
        return Header(*self.table.tolist())

    def changed(self, kept: object, **fields: int) -> "Entry":
        table = np.array(self.header._replace(**fields), np.int64)
        return self._replace(table=table, kept=[self, kept])

    def pinned(self, layouts: Sequence[tuple[Shape, Shape]]) -> "Entry":
        """For arguments of these very shapes and strides alone."""
        *firsts, zero = self.registers
        pins = [
            Instruction(Opcode.WITHIN, number, first + 1 + place, zero, number)
            for first, (shape, strides) in zip(firsts, layouts, strict=True)
            for place, number in enumerate((*shape, *strides))
            if place < len(shape) or shape[place - len(shape)] > 1
        ]
        header, width = self.header, len(Instruction._fields)
        old = objects.words(header.measure, header.measure_count * width)
        measure = np.array([*(word for pin in pins for word in pin), *old], np.int64)
        return self.changed(
            measure, measure=measure.ctypes.data, measure_count=len(measure) // width
        )


class Call(NamedTuple):
    """One call's values, of the types that an entry is to take."""

    arguments: Sequence[Any]
    out: Sequence[Any] | None
    returns_tuple: bool
    # One like each result that `begin` makes. With neither these nor `out`, NumPy's are made.
    samples: Sequence[Any] = ()
    gives_scalars: bool = False


def host_entry(
    traced_function: TracedFunction,
    arguments: Sequence[Any],
    out: Sequence[Array] | None,
    checks_scalars: bool,
) -> Entry:
    """For NumPy's arrays, and scalars."""
    if out is not None and not all(target.flags.writeable for target in out):
        raise BadValueError("out= is read-only. Pass a writable array.")
    values = (*arguments, *(out or ()))
    addresses = [objects.address_of(one) if type(one) is np.ndarray else None for one in values]
    program = schedule(traced_function, Operands(list(map(host_layout, values)), addresses), CPU)
    gives_scalars = bool(traced_function.axis_ops) or all(one is None for one in addresses)

    def begin(arguments: tuple[Any, ...], *_: Any) -> bool:
        traced_function.check_scalars(arguments)
        return True

    call = Call(arguments, out, traced_function.returns_tuple, gives_scalars=gives_scalars)
    results = [] if out is not None else program.buffers_in(Space.RESULT)
    shapes = [sizes for result in results for sizes in result.layout[1:]]
    return link(
        program, call, shapes, begin if checks_scalars and traced_function.narrowed else None
    )


def link(
    program: Program,
    call: Call,
    shapes: Sequence[Shape],
    begin: Begin | None,
    threads: Threads = OWN_THREADS,
) -> Entry:
    """For new arrays of NumPy's, `shapes` has each one's shape and strides."""
    kept: list[object] = []

    def keep(numbers: Sequence[Any]) -> int:
        kept.append(array := np.array(numbers, np.int64))
        return objects.address_of(array)

    new = program.buffers_in(Space.RESULT) if call.out is None else []
    given: list[Sequence[Any]] = [(*symbols, 0) for symbols in program.parameters]
    given += [(result.address, *[0] * 2 * len(result.shape)) for result in new]
    driver = Driver(program, given)
    lists = [(keep(list(map(driver.register, shape))), len(shape)) for shape in shapes]
    registers = [*driver.given[: len(call.arguments)], driver.register(0)]
    driver.add_guards()

    values = [*call.arguments, *(call.out or call.samples)]
    parameters = [
        parameter_of(
            value, register, place >= len(call.arguments), place >= len(program.parameters)
        )
        for place, (value, register) in enumerate(zip(values, driver.given, strict=False))
    ]
    for result, register in zip(
        () if call.samples else new, driver.given[len(values) :], strict=False
    ):
        parameters.append(
            Parameter(Kind.ARRAY, 0, register, len(result.shape), 0, id(result.dtype))
        )
    kept += [*map(type, values), *(result.dtype for result in new)]

    routine_arguments: dict[int, Sequence[int]] = {}

    def linked(instruction: Instruction) -> Instruction:
        if instruction.opcode != Opcode.CALL:
            return instruction
        code, arguments = driver.calls[instruction.target]
        kept.append(routine := compiled_routine(code, host()))
        routine_arguments[address := keep(arguments)] = arguments
        return instruction._replace(target=routine.address, extra=address)

    image = driver.registers + [0] * (-len(driver.registers) % 8)
    header = Header(
        takes_out=call.out is not None,
        returns_tuple=call.returns_tuple,
        allocates=call.out is None and not call.samples,
        gives_scalars=call.gives_scalars,
        argument_count=len(call.arguments),
        parameters=keep(parameters),
        parameter_count=len(parameters),
        shapes=keep(lists),
        shape_count=len(lists),
        registers=keep(image),
        register_bytes=8 * len(image),
        measure=keep(driver.measure),
        measure_count=len(driver.measure),
        run=keep(list(map(linked, driver.run))),
        run_count=len(driver.run),
        heap=driver.heap,
        heap_bytes=driver.heap_bytes,
        scratch=driver.scratch,
        scratch_bytes=driver.scratch_bytes,
        work=driver.work,
        least_shared_work=2 * threads.work_per_thread,
    )
    return Entry(
        np.array(header, np.int64),
        begin,
        threads.team,
        call.returns_tuple,
        registers,
        kept,
        routine_arguments,
    )


def parameter_of(value: Any, register: int, is_result: bool, is_new: bool) -> Parameter:
    kind: Any = type(value)
    if kind is np.ndarray:
        code = objects.dtype_code(value.dtype)
        return Parameter(Kind.ARRAY, id(kind), register, value.ndim, code, is_result)
    if kind is float or issubclass(kind, np.generic):
        return Parameter(Kind.NUMBER, id(kind), register)
    if kind is int or kind is bool:
        return Parameter(Kind.INTEGER if kind is int else Kind.BOOL, id(kind), register)
    described = value.ndim, objects.dlpack_code(value), objects.dlpack_viewer(kind) or 0
    return Parameter(Kind.DLPACK, id(kind), register, *described, 0 if is_new else value.itemsize)
