"""The planner's one answer of no."""

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import Shape


class DoesNotFitError(BadValueError):
    """A tile needs more on-chip memory than there is."""

    def __init__(
        self,
        message: str,
        needed_bytes: int = 0,
        memory_bytes: int = 0,
        largest_tile: Shape | None = None,
    ) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.memory_bytes = memory_bytes
        self.largest_tile = largest_tile
