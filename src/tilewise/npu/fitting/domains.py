"""How far beyond its calibrated range a fit should hold."""

from dataclasses import replace

import numpy as np

from tilewise.npu.fitting.task import Task
from tilewise.npu.quantize.calibration import Range
from tilewise.npu.quantize.grids import IntegerGrid, code_range

# A function that grows past this many times its calibrated size is taken to be nearing a pole.
_TAME = 32
_PROBES = 257


def widened(task: Task, margin: float, bounds: Range) -> Task:
    """The task over every code of its input; in float16, which has no last code, over a margin.

    `bounds` are the values that the input can take at all.
    """
    (low, high), grid = task.input_range, task.input_grid
    if not isinstance(grid, IntegerGrid):
        ends = [_margin_end(task, low, -margin, bounds), _margin_end(task, high, margin, bounds)]
    else:
        ends = [min(low, 0.0), max(high, 0.0)]
        if task.scheme.power_of_two:
            # The codes reach up to twice as far as the data. Only a sign that was seen counts.
            first, last = grid.dequantize(code_range(grid.dtype)).tolist()
            ends = [first if low < 0 else 0.0, last if high > 0 else 0.0]
        ends = np.clip(ends, *bounds).tolist()
        ends = [_last_finite(task, low, ends[0]), _last_finite(task, high, ends[1])]
    return replace(task, widened_range=(min(ends[0], low), max(ends[1], high)))


def _margin_end(task: Task, end: float, margin: float, bounds: Range) -> float:
    """A share of the range farther out. Where Log or 1 / x is in the way, a share of the end."""
    largest = max(map(abs, task.output_range))
    limit = float(np.finfo(np.float16).max)
    width = task.input_range[1] - task.input_range[0]
    toward_zero = margin * end < 0
    nearby = end / (1 + abs(margin)) if toward_zero else end * (1 + abs(margin))
    for wanted in (end + margin * max(width, abs(end)), nearby):
        x = np.linspace(end, np.clip(np.clip(wanted, *bounds), -limit, limit), _PROBES)
        with np.errstate(all="ignore"):
            tame = np.abs(task.function(x)) <= min(_TAME * largest, limit)
        crosses_zero = x[0] * x[-1] < 0 and not np.isfinite(_at_zero(task))
        if tame.all() and not crosses_zero:
            return float(x[-1])
    return float(x[max(int(tame.argmin()) - 1, 0)])


def falls_short(task: Task, margin: float, bounds: Range) -> bool:
    """Whether the function goes on, within the margin, where a float16 task has stopped."""
    (low, high), (first, last) = task.input_range, task.domain
    wanted = [low * (1 + margin) ** -np.sign(low), high * (1 + margin) ** np.sign(high)]
    start, stop = np.clip(wanted, *bounds)
    step = (high - low) / _PROBES
    beyond = [first - step] * bool(start < first - step) + [last + step] * bool(stop > last + step)
    with np.errstate(all="ignore"):
        return bool(beyond) and not np.isnan(task.function(np.array(beyond))).all()


def holds_at_every_code(task: Task, bounds: Range) -> bool:
    """Whether a fit that saturates beyond the calibrated range is right there too."""
    wide = widened(task, 0.0, bounds)
    error = np.abs(wide.saturated(wide.codes) - wide.saturated(wide.codes.clip(*task.input_range)))
    return bool(error.max() <= task.tolerance * task.span)


def _at_zero(task: Task) -> float:
    with np.errstate(all="ignore"):
        return float(task.function(np.zeros(1))[0])


def _last_finite(task: Task, start: float, stop: float) -> float:
    """Infinity counts as finite, since the output's codes cut it off."""
    x = np.linspace(start, stop, _PROBES)
    with np.errstate(all="ignore"):
        undefined = np.isnan(task.function(x))
    return float(x[max(int(undefined.argmax()) - 1, 0)]) if undefined.any() else stop
