"""A program, made ready to be queued on a GPU for any call of its class."""

import struct
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

from tilewise.codegen.cuda.launches import plan_launches
from tilewise.codegen.python import Arithmetic
from tilewise.ir.dtypes import UINT8, DType, Shape
from tilewise.ir.loops import Program, Space
from tilewise.ir.symbols import ALLOCATED, level_of
from tilewise.runtime.cuda.driver import Device

# (the dtype, the shape, the strides in elements) to a new array and its address.
Allocate: TypeAlias = Callable[[DType, Shape, Shape], tuple[Any, int]]


class GpuCall:
    """`by_value` are the arguments whose bits stand in for their addresses.

    `units` has the bytes that each operand's strides count.
    """

    def __init__(
        self, program: Program, device: Device, by_value: Container[int], units: Sequence[int]
    ) -> None:
        assert program.heap
        launches = plan_launches(program, by_value)
        self._launch = device.launch
        self._functions = [device.function(launch.variant) for launch in launches]
        results = program.buffers_in(Space.RESULT)
        new = [
            (result.address, result.dtype, result.shape, result.layout.strides)
            for result in results
            if level_of(result.address) == ALLOCATED
        ]
        self._result_count = len(new)
        if any(buffer.space is Space.HEAP for buffer in program.buffers):
            new.append((program.heap.address, UINT8, (program.heap.byte_count,), (1,)))
        layouts = [
            (address, dtype, shape, tuple(step // dtype.itemsize for step in strides))
            for address, dtype, shape, strides in new
        ]

        code = Arithmetic(program, units, "allocate")
        for number, (address, dtype, shape, strides) in enumerate(layouts):
            given = f"{code.constant(dtype)}, {code.tuple(shape)}, {code.tuple(strides)}"
            code.add(f"array{number}, {code.define(address)} = allocate({given})")
        queued = (
            f"({code.number(blocks)}, {code.constant(struct.Struct(f'<{len(words)}q').pack)}"
            f"{code.tuple(words)}), "
            for _, blocks, words in launches
        )
        arrays = "".join(f"array{number}, " for number in range(len(layouts)))
        self._plan = code.compiled(f"({arrays}), ({''.join(queued)})")

    def queue(
        self, numbers: Sequence[int], allocate: Allocate, stream: int
    ) -> tuple[Any, ...] | None:
        """The new results, or None for a call of another class.

        `numbers` has each operand's address, shape and strides.
        """
        planned = self._plan(*numbers, allocate)
        if planned is None:
            return None
        # The arena may go while its work is queued: allocators reuse memory by stream.
        arrays, launches = planned
        for function, (blocks, parameters) in zip(self._functions, launches):  # noqa: B905
            self._launch(function, blocks, stream, parameters)
        return arrays[: self._result_count]  # type: ignore[no-any-return]
