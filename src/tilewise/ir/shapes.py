"""Broadcasting, for shapes whose sizes are numbers or, where a model leaves them open, names."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import Shape
from tilewise.ir.symbols import Size

UNKNOWN_SIZE = "?"


def broadcast_shape(shapes: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """NumPy's rule. A name gives way to a number above 1, and two names to `UNKNOWN_SIZE`."""
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        numbers = [size for size in sizes if isinstance(size, int | Size) and size != 1]
        if any(size != numbers[0] for size in numbers):
            raise BadValueError(
                f"Shapes {', '.join(map(str, map(tuple, shapes)))} don't broadcast together. "
                "Counted from the right, sizes must be equal or 1: reshape an argument."
            )
        choices = numbers[:1] or [*{size for size in sizes if size != 1}] or [1]
        result.append(choices[0] if len(choices) == 1 else UNKNOWN_SIZE)
    return tuple(reversed(result))


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    sizes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, extent) for size, extent in sizes)


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def format_extents(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"
