"""The index maps of the views that take part of an axis. Sizes may be symbols.

NumPy has accepted the arguments for the sizes at hand. `_require` makes that hold for all sizes of
their class, since each test leaves a guard.
"""

from typing import Any

from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import Affine, Span, View, box_map, box_shape, broadcast, whole
from tilewise.ir.shapes import broadcasts_to
from tilewise.ir.size_arithmetic import ceiling
from tilewise.ir.symbols import is_long


def _require(condition: object) -> None:
    if not condition:
        raise AssertionError("NumPy has accepted a view that has no index map.")


def _span(part: slice, size: int) -> Span:
    step = 1 if part.step is None else int(part.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: int) -> Any:
        if given is None:
            return default
        return max(given + size, low) if given < 0 else min(given, high)

    ends = (low, high) if step > 0 else (high, low)
    start, stop = bound(part.start, ends[0]), bound(part.stop, ends[1])
    reach = stop - start if step > 0 else start - stop
    if reach <= 0 or not is_long(reach - abs(step) + 1):
        return Span(int(reach > 0), start)
    return Span(ceiling(reach, abs(step)), start, step)


def indexing(shape: Shape, *parts: Any) -> View:
    if not any(part is ... for part in parts):
        parts = (*parts, ...)
    sizes, unnamed = iter(shape), len(shape) + 1 - sum(part is not None for part in parts)
    lengths: list[int] = []
    source = []
    for given in parts:
        for part in [slice(None)] * unnamed if given is ... else [given]:
            if part is None:
                lengths.append(1)
            elif isinstance(part, slice):
                length, start, step = _span(part, next(sizes))
                source.append(Affine(start, ((len(lengths), step),) if is_long(length) else ()))
                lengths.append(length)
            else:
                size = next(sizes)
                source.append(Affine(part + size if part < 0 else part))
                _require(0 <= source[-1].start < size)
    return View(tuple(lengths), tuple(source))


def _along(shape: Shape, axis: int, span: Span) -> View:
    """A step of 0 repeats one element."""
    box = [*map(Span, shape)]
    box[axis] = span
    source = [*box_map(tuple(box))]
    if not span.step:
        source[axis] = Affine(span.start)
    return View(box_shape(tuple(box)), tuple(source))


def array_split(shape: Shape, count: int, axis: int, number: int) -> View:
    length, longer = shape[axis] // count, shape[axis] % count
    return _along(
        shape, axis, Span(length + (number < longer), number * length + min(number, longer))
    )


def split(shape: Shape, count: int, axis: int, number: int) -> View:
    _require(shape[axis] % count == 0)
    return array_split(shape, count, axis, number)


def margin(shape: Shape, mode: str, axis: int, width: int, side: int) -> View:
    size, skipped = shape[axis], int(mode == "reflect")
    _require(width >= 0 and (size > 0 or not width or mode == "constant"))
    if mode in ("constant", "edge") or size == 1:
        return _along(shape, axis, Span(width, side * max(size - 1, 0), 0))
    _require(not width or width + skipped <= size)
    if mode == "wrap":
        return _along(shape, axis, Span(width, 0 if side else size - width))
    return _along(shape, axis, Span(width, size - 1 - skipped if side else width - 1 + skipped, -1))


def broadcast_to(shape: Shape, wanted: Shape) -> View:
    _require(broadcasts_to(shape, wanted) and all(size >= 0 for size in wanted))
    return View(wanted, broadcast(whole(wanted), shape))


def sliding_window_view(shape: Shape, window: Shape, axes: Shape | None) -> View:
    lengths, slides = list(shape), [axis % len(shape) for axis in axes or range(len(window))]
    for axis, length in zip(slides, window, strict=True):
        _require(0 <= length <= lengths[axis])
        lengths[axis] -= length - 1
    lengths += window
    owners = [*range(len(shape)), *slides]
    source = (
        Affine(0, tuple((n, 1) for n, own in enumerate(owners) if own == axis and lengths[n] > 1))
        for axis in range(len(shape))
    )
    return View(tuple(lengths), tuple(source))
