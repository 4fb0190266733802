"""The jobs with `@tw.kernel` on them, beside the fastest peer for each."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import numexpr
import numpy as np
import torch

import tilewise as tw
from benchmarks import conditions
from benchmarks.job_peers import PEERS
from benchmarks.jobs import JOBS, Job
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds

_PRECISIONS = ("high", "fast")
# It becomes a table, and would lift any mean by a quarter.
_TABULATED = "image_gamma"


def _check(name: str, found: Any, wanted: Any) -> None:
    """It only guards against timing a wrong formula. A byte may round the other way."""
    pairs = zip(*(it if isinstance(it, tuple) else [it] for it in (found, wanted)), strict=True)
    for got, expected in pairs:
        tolerance = 1 if expected.dtype == np.uint8 else 1e-4
        np.testing.assert_allclose(np.asarray(got, "f8"), expected, 1e-4, tolerance, err_msg=name)


def _copy_of_its_bytes(arguments: Sequence[Any], results: Any) -> Callable[[], Any]:
    """It reads and writes as many bytes in all as the job must."""
    arrays = (*arguments, *(results if isinstance(results, tuple) else [results]))
    count = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    return np.ones(count // 2, np.uint8).copy


def _seconds(job: Job, options: Options) -> dict[str, float]:
    arguments = job.arguments(np.random.default_rng(0), options.size(20))
    fresh = partial(copy.deepcopy, arguments) if job.inplace else lambda: arguments
    runs = {name: run for name, peer in PEERS.items() if (run := peer(job, fresh()))}
    for precision in _PRECISIONS:
        runs[precision] = partial(tw.kernel(job.function, precision=precision), *fresh())
    wanted = job.function(*fresh())
    for name, run in runs.items():
        _check(name, run(), wanted)
    runs["copy"] = _copy_of_its_bytes(arguments, wanted)
    warming = 0.02 if tw.get_num_threads() > 1 else 0
    return fastest_seconds(runs, options.rounds(8), tries=6, warming_seconds=warming)


def measure(threads: int, options: Options) -> dict[str, dict[str, float]]:
    for library in (torch, numexpr, tw):
        library.set_num_threads(threads)
    return {name: _seconds(JOBS[name], options) for name in options.chosen(JOBS)}


def _rival(seconds: dict[str, float]) -> str:
    return min(seconds.keys() & PEERS.keys(), key=seconds.__getitem__)


def _summary(heading: str, ratios: dict[str, float], names: Sequence[str]) -> list[str]:
    worst = min(names, key=ratios.__getitem__)
    mean = geometric_mean(ratios[name] for name in names)
    return [heading, f"{mean:.2f}", f"{ratios[worst]:.2f} ({worst})"]


def jobs(options: Options) -> Table:
    count = len(conditions.ALL_CPUS)
    one, every = (
        measure(1, options),
        conditions.in_new_process(partial(measure, count, options), count),
    )
    strict = {
        name: {peer: seconds for peer, seconds in own.items() if peer != "Numba"}
        for name, own in one.items()
    }
    columns = {
        "`high`": (one, "high"),
        "`high`, no `fastmath`": (strict, "high"),
        "`fast`": (one, "fast"),
        "`high`, all cores": (every, "high"),
    }
    ratios = {
        heading: {name: own[_rival(own)] / own[precision] for name, own in found.items()}
        for heading, (found, precision) in columns.items()
    }
    plain = {name: own["NumPy"] / own["high"] for name, own in one.items()}
    rows = [
        [
            name,
            f"{own['high'] * 1e3:.2f}",
            f"{own['high'] / own['copy']:.2f}",
            f"{plain[name]:.1f}",
            _rival(own),
            *(f"{column[name]:.2f}" for column in ratios.values()),
        ]
        for name, own in one.items()
    ]
    counted = [name for name in one if name != _TABULATED] or [_TABULATED]
    for title, summary in (("geometric mean", geometric_mean), ("worst case", min)):
        figures = (summary([column[name] for name in counted]) for column in ratios.values())
        rows.append([title, "", "", "", "", *(f"{figure:.2f}" for figure in figures)])
    return Table(
        f"On about {options.size(20):,} elements and one thread. The last four columns say how "
        "many times as fast Tilewise is as the fastest peer, and their summaries leave out "
        f"`{_TABULATED}`",
        ["job", "ms", "times a copy's time", "times NumPy's speed", "fastest peer", *columns],
        rows,
        {
            "against NumPy": plain,
            "against the fastest of NumPy, numexpr, Numba, JAX and torch.compile": ratios["`high`"],
        },
        Table(
            f"How many times as fast {len(counted)} NumPy functions are as on the fastest peer",
            ["precision", "geometric mean", "worst case"],
            [_summary(heading, column, counted) for heading, column in ratios.items()],
        ),
    )
