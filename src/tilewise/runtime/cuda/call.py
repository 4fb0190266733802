"""A schedule, made ready to be queued on a GPU."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from tilewise._errors import UnsupportedError
from tilewise.runtime.cuda.driver import Device
from tilewise.runtime.cuda.grid import plan_grid
from tilewise.schedule.stages import Schedule

_ADDRESS_FORMAT = "Q"


class GpuCall:
    """`misalignments` are as `plan_grid` takes them, and `formats` pack what is passed by value."""

    def __init__(
        self,
        schedule: Schedule,
        device: Device,
        misalignments: Sequence[int | None],
        formats: Mapping[int, str],
    ) -> None:
        if schedule.nests:
            raise UnsupportedError("Reductions don't run on a GPU. Run the kernel on the CPU.")
        self._device = device
        self._launches = []
        for stage in schedule.stages:
            grid = plan_grid(stage, misalignments)
            operands = (*stage.reads, *stage.writes)
            words = "".join(formats.get(number, _ADDRESS_FORMAT) for number in operands)
            block = struct.Struct(f"<{words}")
            if grid.blocks:
                self._launches.append((device.function(grid.variant), grid, block.pack, operands))

    def queue(self, words: Sequence[Any], stream: int) -> None:
        """A word is an array's address, or a scalar's value."""
        for function, grid, pack, operands in self._launches:
            parameters = pack(*map(words.__getitem__, operands)) + grid.index_words
            self._device.launch(function, grid.blocks, stream, parameters)
