"""Functions that are more than one formula, with `@tw.kernel` on them, beside the plain ones."""

import warnings
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.optimize

import tilewise as tw
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds

_SETTINGS = SimpleNamespace(rate=0.5, calls=0)
_WEIGHTS = np.ones(64, np.float32)


def formula(x: Any, rate: Any = 0.5) -> Any:
    """It has ten ops."""
    y = x * rate + 1
    return np.sqrt(np.abs(y)) * np.exp(-y * y) + x / 3


def setting(x: Any) -> Any:
    return formula(x, _SETTINGS.rate)


def random_number(x: Any) -> Any:
    return formula(x, np.random.normal())


def checked_input(x: Any) -> Any:
    if np.any(x < 0):
        raise ValueError("x is negative")
    return formula(x)


def matrix_product(x: Any) -> Any:
    return formula(x) @ _WEIGHTS


def counter(x: Any) -> Any:
    _SETTINGS.calls += 1
    return formula(x)


def cheap_with_counter(x: Any) -> Any:
    _SETTINGS.calls += 1
    return x + 1


def sort_alone(x: Any) -> Any:
    return np.sort(x)


def selection(x: Any) -> Any:
    return np.sqrt(x[x > 0.5] + 1)


def convergence(x: Any) -> Any:
    while x.max() > 0.1:
        x = x / 2
    return x


def row_by_row(x: Any) -> Any:
    y = np.zeros_like(x)
    for row in range(1, min(len(x), 200)):
        y[row] = 0.9 * y[row - 1] + 0.1 * x[row]
    return y


def rosenbrock(x: Any) -> Any:
    return scipy.optimize.rosen(x.ravel())


_FUNCTIONS: list[Callable[..., Any]] = [
    *(formula, setting, random_number, checked_input, matrix_product, counter),
    *(cheap_with_counter, sort_alone, selection, convergence, row_by_row, rosenbrock),
]


def _with_new_setting(function: Callable[..., Any], x: Any) -> Any:
    _SETTINGS.rate = 1.1 - _SETTINGS.rate
    return function(x)


def calls(options: Options) -> Table:
    rows, sizes = [], (14, 18)
    for function in _FUNCTIONS:
        ratios = []
        for log2_size in sizes:
            x = np.random.default_rng(0).random((2**log2_size // 64, 64), np.float32)
            both = {"plain": function, "kernel": tw.kernel(function)}
            runs = {name: partial(_with_new_setting, run, x) for name, run in both.items()}
            with warnings.catch_warnings(action="ignore"):
                seconds = fastest_seconds(runs, options.rounds(40), tries=6)
            ratios.append(f"{seconds['plain'] / seconds['kernel']:.2f}")
        words = both["kernel"].explain(x).partition("\n")[0]
        way = "replayed" if "replayed" in words else "recorded" if "again" in words else "plain"
        rows.append([function.__name__, *ratios, way])
    return Table(
        "How many times as fast the kernel is as its function, on float32 and one thread",
        ["function", *(f"{2**log2_size:,} values" for log2_size in sizes), "way, for the larger"],
        rows,
    )
