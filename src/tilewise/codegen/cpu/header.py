"""The records that tell the native entry how to make a call."""

from enum import IntEnum
from typing import NamedTuple


class Header(NamedTuple):
    """Lists are given by their address and their length."""

    takes_out: int
    returns_tuple: int
    # Whether the results are new NumPy arrays, and if so whether those of no rank become scalars.
    allocates: int
    gives_scalars: int
    argument_count: int
    # A `Parameter` for each argument, and then for each result.
    parameters: int
    parameter_count: int
    # Lists of registers: each new result's shape and strides, and then any that `begin` wants.
    shapes: int
    shape_count: int
    # What the registers hold at first, padded to whole cache lines.
    registers: int
    register_bytes: int
    # Instructions.
    measure: int
    measure_count: int
    run: int
    run_count: int
    # Registers.
    heap: int
    heap_bytes: int
    scratch: int
    scratch_bytes: int
    work: int
    least_shared_work: int
    # A `VariableGuard` for each thing, besides the arguments, that must be as it was.
    variables: int = 0
    variable_count: int = 0


class VariableGuard(NamedTuple):
    """It holds if `function(first, second)`, which returns a borrowed object, gives this one."""

    function: int
    first: int
    second: int
    expected: int


class Kind(IntEnum):
    ARRAY = 0
    # Any array whose type has DLPack's table of C functions.
    DLPACK = 1
    # A Python float or a NumPy scalar, which holds its number where an array holds its address.
    NUMBER = 2
    INTEGER = 3
    BOOL = 4


class Parameter(NamedTuple):
    kind: Kind
    type_: int
    # The first of those that get its address, its shape and its strides. A scalar has two.
    register: int
    rank: int = 0
    # As `objects.dtype_code` or `objects.dlpack_code` gives it.
    code: int = 0
    # ARRAY: the dtype object, if it is a result. DLPACK: the function that describes it.
    detail: int = 0
    # DLPACK: 0 for a new result, which may be empty and so have no address.
    itemsize: int = 0


class Team(NamedTuple):
    threads: int
    work_per_thread: int
    parallel_for: int
    run_team: int
    polls: int
