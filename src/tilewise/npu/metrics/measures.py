"""How near one array is to the true one, by each kind of metric, over any number of samples.

A measure takes one sample at a time. It is None if any has NaN, or a wrong shape.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilewise.frontends.onnx.tensors import Array

# Two entries are tied if they differ by less than this share of a row's usual lead over its third.
_NEAR_TIE = 0.05
_ROWS_FOR_TIES = 4096


class Measure(ABC):
    def __init__(self) -> None:
        self._totals: Any = 0.0

    def add(self, true: Any, got: Any, own: Array | None = None) -> None:
        """With `own`, only the entries count where that is true."""
        is_numeric = isinstance(true, np.ndarray) and true.dtype.kind in "biuf"
        if not is_numeric or true.shape != np.shape(got):
            self._totals += np.nan
            return
        counted = np.isfinite(true) if own is None else own & np.isfinite(true)
        if np.isnan(got[counted]).any():
            self._totals += np.nan
        elif counted.any():
            with np.errstate(all="ignore"):
                self._totals += np.array(self._sums(true, got, counted), np.float64)

    @property
    def value(self) -> float | None:
        if np.isnan(self._totals).any():
            return None
        return self._value(*np.broadcast_to(self._totals, 2).tolist())

    @abstractmethod
    def _sums(self, true: Array, got: Array, counted: Array) -> tuple[float, float]: ...

    def _value(self, whole: float, wrong: float) -> float:
        return 1 - wrong / whole if whole else 1.0


class Snr(Measure):
    """In dB. It is infinite if the two are the same."""

    def _sums(self, true: Array, got: Array, counted: Array) -> tuple[float, float]:
        signal = true[counted].astype(np.float64)
        noise = got[counted] - signal
        return float(signal @ signal), float(noise @ noise)

    def _value(self, whole: float, wrong: float) -> float:
        if not wrong or not whole / wrong:
            return -math.inf if wrong else math.inf
        return 10 * math.log10(whole / wrong)


class Threshold(Measure):
    """The F1 score of the entries above 0.5."""

    def _sums(self, true: Array, got: Array, counted: Array) -> tuple[float, float]:
        wanted, found = true[counted] > 0.5, got[counted] > 0.5
        return wanted.sum() + found.sum(), (wanted != found).sum()


class Cosine(Measure):
    """The least cosine of a row. A row whose true entries are all zero has no direction."""

    def __init__(self) -> None:
        super().__init__()
        self._least = 1.0

    def _sums(self, true: Array, got: Array, counted: Array) -> tuple[float, float]:
        a, b = (rows_of(np.where(counted, x, 0), None).astype(np.float64) for x in (true, got))
        lengths = np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)
        cosines = np.nan_to_num((a * b).sum(1) / (lengths[0] * lengths[1]))[lengths[0] > 0]
        self._least = float(cosines.min(initial=self._least))
        return 0, 0

    def _value(self, whole: float, wrong: float) -> float:
        return self._least


class Top1(Measure):
    """The share of rows whose largest entry stays, or with a `sign` of -1 their least.

    A row whose first two are within `tie` does not count, unless a third takes their place.
    """

    def __init__(self, axis: int | None, sign: int = 1, tie: float = 0.0) -> None:
        super().__init__()
        self._axis, self._sign, self._tie = axis, sign, tie

    def add_picks(self, true: Array, picks: Array) -> None:
        """For a model that gives only the index of each row's largest entry."""
        rows = self._rows(true, np.isfinite(true))
        fits = picks.size == len(rows) and bool(((picks >= 0) & (picks < rows.shape[1])).all())
        self._totals += np.array(self._count(rows, picks.ravel().astype(int))) if fits else np.nan

    def usual_tie(self, samples: Iterable[tuple[Array, Array | None]]) -> float:
        """From true arrays, each with its own entries marked. Masked entries have no part in it."""
        leads = []
        for true, own in samples:
            rows = self._rows(true, np.isfinite(true) if own is None else own & np.isfinite(true))
            top = np.sort(rows[:: max(1, len(rows) // _ROWS_FOR_TIES)], axis=1)[:, ::-1][:, :3]
            top = top[np.isfinite(top[:, :1]).any(1)]
            leads.append(
                top[:, :1].ravel() - np.where(np.isfinite(top), top, np.inf).min(1, initial=np.inf)
            )
        each = np.concatenate(leads)
        return _NEAR_TIE * float(np.quantile(each, 0.75)) if each.size else 0.0

    def _rows(self, x: Array, counted: Array) -> Array:
        return rows_of(np.where(counted, self._sign * x.astype(np.float64), -np.inf), self._axis)

    def _sums(self, true: Array, got: Array, counted: Array) -> tuple[float, float]:
        return self._count(self._rows(true, counted), self._rows(got, counted).argmax(1))

    def _count(self, rows: Array, picks: Array) -> tuple[float, float]:
        leaders = rows >= rows.max(1, keepdims=True) - self._tie
        wrong = ~np.take_along_axis(leaders, picks[:, None], 1)[:, 0]
        return (wrong | (leaders.sum(1) == 1)).sum(), wrong.sum()


def rows_of(x: Array, axis: int | None) -> Array:
    """As a matrix whose rows lie along `axis`: by default the last that is longer than 1."""
    x = np.atleast_1d(np.squeeze(x)) if axis is None else np.moveaxis(x, axis, -1)
    return x.reshape(-1, x.shape[-1] or 1)


def snr_of(results: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> list[float | None]:
    """For each output, over pairs of true and other outputs."""
    measures: dict[int, Snr] = defaultdict(Snr)
    for true, other in results:
        for index, pair in enumerate(zip(true, other, strict=True)):
            measures[index].add(*pair)
    return [measure.value for measure in measures.values()]
