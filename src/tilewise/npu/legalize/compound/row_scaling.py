"""d / sqrt(mean(d²) + epsilon), on a chip that has neither Sqrt nor Div.

Three things spoil the plain way, a fit of 1 / sqrt between a mean and a product:

- A quiet row's squares round to zero. So each row is first *lifted* to a least level, going by its
  mean magnitude. That gain may be rough, since the real one is worked out from what it leaves.
- Beside an outlier, so do a loud row's. So large values are squared apart from the rest.
- A tensor can't leave its calibrated range, so no row could get more gain than a calibration row
  did. So a silent row and a loud one go along with the real ones, and are cut off at the end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.legalize.compound.draft import Draft
from tilewise.npu.quantize.calibration import Observed, Range
from tilewise.npu.quantize.schemes import has_8_bits

# Rows down to the loudest one's level over this are not lifted. At 8 bits, their mean squares
# then have 10 codes or more.
_SPREAD, _SPREAD_AT_8_BITS = 16, 4
# The largest gains of a lift. Each of the second kind divides 255, so that a gain of 1 is a code,
# and a row that needs no lift is not rounded again. A row that needs over 17 is under one step.
_LIFTS, _LIFTS_AT_8_BITS = (64, 16, 4), (17, 15, 5, 3)
# How far rows may be louder than the calibrated ones, and how far short a rough lift may fall.
_LOUDER, _SHORT = 1.25, 0.75
# Where an 8-bit step of the squares is this share of their mean, rounding costs the gain 0.2%.
_COARSE_SQUARES = 0.15
# Squares up to this many times the mean then have a fine enough scale of their own.
_SMALL_SQUARES = 25
# An epsilon under this share of a mean square moves the gain by less than a 16-bit fit's error.
_NEGLIGIBLE = 0.002


@dataclass(frozen=True)
class RowStatistics:
    """What calibration saw: the rows' mean magnitudes and root mean squares, and their largest."""

    level: Range
    rms: Range
    # The largest ratio of a row's root mean square to its mean magnitude, and the largest value.
    spikiness: float
    peak: float

    @classmethod
    def of(cls, seen: Sequence[Observed], scale: float) -> Self:
        level, rms, ratio, magnitude = seen
        low, high = (scale * level.low, scale * rms.low), (scale * level.high, scale * rms.high)
        return cls((low[0], high[0]), (low[1], high[1]), ratio.high, scale * magnitude.high)


def probe_rows(build: NodeBuilder, d: ir.Value, axes: Sequence[int]) -> list[ir.Value]:
    """What `RowStatistics.of` needs."""
    magnitude = build.op("Abs", d)
    level = build.along("ReduceMean", magnitude, axes)
    rms = build.op("Sqrt", build.along("ReduceMean", build.op("Mul", d, d), axes))
    nonzero = build.op("Add", level, build.constant(np.finfo(np.float32).tiny, np.float32))
    return [level, rms, build.op("Div", rms, nonzero), magnitude]


def scale_rows(
    draft: Draft,
    d: ir.Value,
    sizes: Sequence[int | None],
    axes: Sequence[int],
    rows: RowStatistics,
    epsilon: float,
) -> ir.Value:
    """Some axis other than the first must be left out of `axes`."""
    is_8_bit = has_8_bits(draft.scheme)
    spread, lifts = (_SPREAD_AT_8_BITS, _LIFTS_AT_8_BITS) if is_8_bit else (_SPREAD, _LIFTS)
    least = max(0.9 * rows.level[0], rows.level[1] / spread)
    loud = _LOUDER * max(rows.rms[1], rows.spikiness * least)
    # Epsilon sets a limit to the gain, which the lift need not pass.
    most = next((it for it in lifts if it**2 * epsilon <= least**2), 1)
    lowest = (_SHORT * least) ** 2
    if most != lifts[0]:
        lowest = min(lowest, most**2 * epsilon)

    sizes, along = list(sizes), max(set(range(len(sizes))) - set(axes))
    is_calibrated = draft.scheme.activations != "float16"
    if is_calibrated:
        d = _with_sentinels(draft, d, sizes, along, loud)
        sizes[along] = None if (size := sizes[along]) is None else size + 2
    per_row = [1 if axis in axes else size for axis, size in enumerate(sizes)]

    lift = None
    if most > 1:
        level = draft.build.along("ReduceMean", draft.math("Abs", d), axes)
        lift = draft.fit(lambda m: least / m.clip(least / most, least), level, (0, loud), per_row)
        d = draft.math("Mul", d, lift)
    typical = max(least, rows.rms[0]) ** 2
    is_coarse = is_8_bit and rows.peak**2 / 255 > _COARSE_SQUARES * typical
    square = _mean_square(
        draft, d, axes, math.sqrt(_SMALL_SQUARES * typical) if is_coarse else None
    )
    if lift is not None and most**2 * epsilon > _NEGLIGIBLE * lowest:
        term = draft.math("Mul", draft.math("Mul", lift, lift), epsilon)
        square, epsilon = draft.math("Add", square, term), 0.0
    gain = draft.fit(
        lambda v: np.maximum(v + epsilon, lowest) ** -0.5, square, (0, loud**2), per_row
    )
    y = draft.math("Mul", d, gain)
    return draft.build.slice(y, along, stop=-2) if is_calibrated else y


def _with_sentinels(
    draft: Draft, d: ir.Value, sizes: list[int | None], along: int, loud: float
) -> ir.Value:
    """Two more rows: one of zeros, and one that is `loud` throughout."""
    levels = np.reshape([0.0, loud], [2 if axis == along else 1 for axis in range(len(sizes))])
    shape = [2 if axis == along else size for axis, size in enumerate(sizes)]
    if None in shape:
        zeros = draft.build.op("Mul", draft.build.slice(d, along, stop=1), 0.0)
        return draft.build.op("Concat", d, draft.build.op("Add", zeros, levels), axis=along)
    return draft.build.op(
        "Concat", d, np.broadcast_to(levels, [it or 1 for it in shape]), axis=along
    )


def _mean_square(draft: Draft, d: ir.Value, axes: Sequence[int], small: float | None) -> ir.Value:
    """d² is c² + (d - c) (d + c), where c is d clipped to what is `small`."""
    if small is None:
        return draft.build.along("ReduceMean", draft.math("Mul", d, d), axes)
    clipped = draft.math("Clip", d, -small, small)
    parts = [
        draft.math("Mul", clipped, clipped),
        draft.math("Mul", draft.math("Sub", d, clipped), draft.math("Add", d, clipped)),
    ]
    return draft.math("Add", *(draft.build.along("ReduceMean", part, axes) for part in parts))
