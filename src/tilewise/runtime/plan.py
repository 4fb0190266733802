"""`Plan`: a kernel tiled for a chip's on-chip memory, which can be printed and run."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.ir.dtypes import UINT8, Array, Shape
from tilewise.runtime.arguments import as_host_argument, is_python_scalar, operand_of
from tilewise.runtime.signature import Signature
from tilewise.tiling.listing import Listing, plain
from tilewise.tiling.placement import Pass
from tilewise.tiling.planner import Chip, Job
from tilewise.tiling.simulator import NOTICE, POISON, run_pass
from tilewise.tiling.space import format_shape

_FIGURES = (
    "tile_shape",
    "tile_count",
    "cores",
    "memory_level",
    "peak_bytes",
    "memory_bytes",
    "workspace_bytes",
)


class Plan:
    """The tile, the tile program and the memory layout of a kernel. Make one with `Kernel.plan`.

    Results whose shapes don't broadcast together take a pass each. The tile shape and the memory
    level are then the first pass's, which is the largest.
    """

    def __init__(self, signature: Signature, job: Job, chip: Chip, passes: Sequence[Pass]) -> None:
        self._signature = signature
        self._job = job
        self._chip = chip
        self._passes = passes

    @property
    def target(self) -> str:
        return self._chip.target.name

    @property
    def tile_shape(self) -> Shape:
        return self._passes[0].grid.tile

    @property
    def tile_count(self) -> int:
        return sum(planned.grid.tile_count for planned in self._passes)

    @property
    def cores(self) -> int:
        """How many cores get a tile."""
        return max(len(planned.tiles_by_core) for planned in self._passes)

    @property
    def memory_level(self) -> int:
        return self._passes[0].level

    @property
    def peak_bytes(self) -> int:
        """What one core needs: every buffer, the workspace, and anything set aside."""
        return max(planned.peak_bytes for planned in self._passes)

    @property
    def memory_bytes(self) -> int:
        return self._chip.memory_bytes

    @property
    def workspace_bytes(self) -> int:
        """The largest scratch area of one op."""
        areas = (area for planned in self._passes for area in planned.workspaces.values())
        return max((area.size for area in areas), default=0)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Where the chip may be less accurate than Tilewise, or the plan may not suit it."""
        found = [warning for planned in self._passes for warning in planned.program.warnings]
        real = self._chip.target.memory.bytes
        if real is not None and self.peak_bytes > real:
            found.append(f"The plan needs more than the {real:,} bytes that {self.target} has.")
        return tuple(map(plain, dict.fromkeys(found)))

    def run(self, /, *arguments: Any) -> Any:
        """The results from the tile machine, for arguments of the planned dtypes and shapes.

        The machine models memory, not the chip's rounding or timing: a wrong plan gives wrong
        numbers, and a right one gives the numbers of Tilewise's own kernels.
        """
        inputs = self._checked(list(map(as_host_argument, arguments)))
        described = zip(self._job.outputs, self._job.graph.outputs, strict=True)
        results = [np.empty(tensor.shape, node.dtype) for tensor, node in described]
        for result in results:
            result.reshape(-1).view(UINT8).fill(POISON)
        for planned in self._passes:
            run_pass(planned, self.memory_bytes, inputs, results, self._job.evaluate)
            for place, source in planned.program.aliases.items():
                results[place] = inputs[source]
        if "torch" in sys.modules and any(map(sys.modules["torch"].is_tensor, arguments)):
            from tilewise.frameworks.torch.tensors import as_tensor

            results = list(map(as_tensor, results))
        return tuple(results) if self._signature.returns_tuple else results[0]

    def _checked(self, arguments: Sequence[Any]) -> list[Array]:
        tensors, operands = self._job.inputs, self._signature.operands
        if len(arguments) != len(tensors):
            raise BadTypeError(
                f"The plan takes {len(tensors)} arguments, not {len(arguments)}: "
                f"{', '.join(tensor.name for tensor in tensors)}."
            )
        for value, tensor, operand in zip(arguments, tensors, operands, strict=True):
            if (operand_of(value), is_python_scalar(value)) != (operand, tensor.is_scalar):
                kind = "Python scalar" if tensor.is_scalar else "array"
                raise BadTypeError(
                    f"The plan was made for a {operand.dtype.name} {kind} as {tensor.name!r}. "
                    "Pass one, or plan again."
                )
            if np.shape(value) != tensor.shape:
                raise BadValueError(
                    f"The plan was made for {format_shape(tensor.shape)} as {tensor.name!r}, not "
                    f"{format_shape(np.shape(value))}. Plan again for this shape."
                )
        self._signature.check_scalars(arguments)
        return [np.asarray(it, dtype) for it, (dtype, _) in zip(arguments, operands, strict=True)]

    @cached_property
    def _listings(self) -> list[Listing]:
        return [Listing(self._job, planned, self.memory_bytes) for planned in self._passes]

    def _notes(self) -> list[str]:
        notes = (note for listing in self._listings for note in listing.notes())
        return [*dict.fromkeys(notes), NOTICE]

    def _to_json(self) -> dict[str, Any]:
        passes = [
            {
                "shape": listing.planned.grid.shape,
                "tile_shape": listing.planned.grid.tile,
                "program": [line._asdict() for line in listing.lines()],
                "memory": [row._asdict() for row in listing.memory()],
            }
            for listing in self._listings
        ]
        figures = {key: getattr(self, key) for key in ("target", *_FIGURES, "warnings")}
        return {**figures, "notes": self._notes(), "passes": passes}

    def _tables(self) -> str:
        parts = []
        for number, listing in enumerate(self._listings, 1):
            which = f", pass {number} of {len(self._passes)}" if len(self._passes) > 1 else ""
            parts.append(f"Plan for {plain(self.target)}{which}\n{listing}")
        return "\n\n".join([*parts, "\n".join(self._notes())])

    def __str__(self) -> str:
        return "\n".join([self._tables(), *(f"warning: {text}" for text in self.warnings)])

    def __repr__(self) -> str:
        figures = ", ".join(f"{key}={getattr(self, key)}" for key in _FIGURES)
        return f"<Plan for {self.target}: {figures}>"
