"""SciPy's own functions inside kernels, beside the same calls outside."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import integrate, special, stats

import tilewise as tw
from benchmarks.conditions import in_new_process
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds

# Each takes two samples and an axis.
FUNCTIONS: dict[str, Callable[[Any, Any, int], Any]] = {
    "zscore": lambda x, y, axis: stats.zscore(x, axis=axis),
    "skew": lambda x, y, axis: stats.skew(x, axis=axis),
    "kurtosis": lambda x, y, axis: stats.kurtosis(x, axis=axis),
    "sem": lambda x, y, axis: stats.sem(x, axis=axis),
    "variation": lambda x, y, axis: stats.variation(x, axis=axis),
    "moment": lambda x, y, axis: stats.moment(x, 3, axis=axis),
    "gmean": lambda x, y, axis: stats.gmean(x, axis=axis),
    "hmean": lambda x, y, axis: stats.hmean(x, axis=axis),
    "circmean": lambda x, y, axis: stats.circmean(x, axis=axis),
    "entropy": lambda x, y, axis: stats.entropy(x, axis=axis),
    "pearsonr": lambda x, y, axis: stats.pearsonr(x, y, axis=axis),
    "describe": lambda x, y, axis: stats.describe(x, axis=axis),
    "ttest_ind": lambda x, y, axis: stats.ttest_ind(x, y, axis=axis),
    "ttest_1samp": lambda x, y, axis: stats.ttest_1samp(x, 0.6, axis=axis),
    "chisquare": lambda x, y, axis: stats.chisquare(x, axis=axis),
    "logsumexp": lambda x, y, axis: special.logsumexp(x, axis=axis),
    "softmax": lambda x, y, axis: special.softmax(x, axis=axis),
    "log_softmax": lambda x, y, axis: special.log_softmax(x, axis=axis),
    "simpson": lambda x, y, axis: integrate.simpson(x, axis=axis),
    "trapezoid": lambda x, y, axis: integrate.trapezoid(x, axis=axis),
}
# The shape of a sample, and the axis.
_CASES = {
    "rows of 1024²": ((1024, 1024), -1),
    "columns of 1024²": ((1024, 1024), 0),
    "2²⁰ values": ((2**20,), 0),
    "1,000 values": ((1000,), 0),
}


def _numbers(result: Any) -> Any:
    is_several = isinstance(result, tuple)
    return np.concatenate(list(map(_numbers, result))) if is_several else np.ravel(result)


def _ratio(name: str, shape: tuple[int, ...], axis: int, rounds: int) -> float:
    x, y = np.random.default_rng(0).uniform(0.1, 1.1, (2, *shape))
    both = {"plain": FUNCTIONS[name], "kernel": tw.kernel(FUNCTIONS[name])}
    runs = {way: partial(function, x, y, axis) for way, function in both.items()}
    np.testing.assert_allclose(_numbers(runs["kernel"]()), _numbers(runs["plain"]()), 1e-8, 1e-11)
    seconds = fastest_seconds(runs, rounds, tries=3)
    return seconds["plain"] / seconds["kernel"]


def measure(rounds: int, names: list[str]) -> dict[str, list[float]]:
    tw.set_num_threads(1)
    return {name: [_ratio(name, *case, rounds) for case in _CASES.values()] for name in names}


def scipy(options: Options) -> Table:
    # SciPy reads its setting as it loads, and the other sections must not have that.
    call = partial(measure, options.rounds(10), options.chosen(FUNCTIONS))
    ratios = in_new_process(call, SCIPY_ARRAY_API="1")
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    rows = [*ratios.items(), ("geometric mean", means)]
    return Table(
        "How many times as fast a kernel is as SciPy's own call, on float64 and one thread",
        ["function", *_CASES],
        [[name, *(f"{ratio:.1f}" for ratio in row)] for name, row in rows],
    )
