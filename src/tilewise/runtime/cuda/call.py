"""A schedule, made ready to be queued on a GPU."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from tilewise.runtime.cuda.driver import Device
from tilewise.runtime.cuda.nests import plan_grids
from tilewise.schedule.stages import Schedule

_ADDRESS_FORMAT = "Q"


class GpuCall:
    """`misalignments` are as `plan_grids` takes them. `formats` pack what is passed by value."""

    def __init__(
        self,
        schedule: Schedule,
        device: Device,
        misalignments: Sequence[int | None],
        formats: Mapping[int, str],
    ) -> None:
        self._device = device
        self._launches = []
        for grid in plan_grids(schedule, misalignments):
            words = "".join(formats.get(number, _ADDRESS_FORMAT) for number in grid.operands)
            block = struct.Struct(f"<{words}")
            if grid.blocks:
                self._launches.append((device.function(grid.variant), grid, block.pack))

    def queue(self, words: Sequence[Any], stream: int) -> None:
        """A word is an array's address, or a scalar's value."""
        for function, grid, pack in self._launches:
            parameters = pack(*map(words.__getitem__, grid.operands)) + grid.index_words
            self._device.launch(function, grid.blocks, stream, parameters)
