"""The jobs with `@tw.kernel` on them, beside the fastest peer for each."""

import copy
from functools import partial
from statistics import geometric_mean
from typing import Any

import numexpr
import numpy as np
import torch

import tilewise as tw
from benchmarks.job_peers import PEERS
from benchmarks.jobs import JOBS, Job
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds


def _check(name: str, found: Any, wanted: Any) -> None:
    """It only guards against timing a wrong formula. A byte may round the other way."""
    pairs = zip(*(it if isinstance(it, tuple) else [it] for it in (found, wanted)), strict=True)
    for got, expected in pairs:
        tolerance = 1 if expected.dtype == np.uint8 else 1e-4
        np.testing.assert_allclose(np.asarray(got, "f8"), expected, 1e-4, tolerance, err_msg=name)


def _seconds(job: Job, options: Options) -> dict[str, float]:
    arguments = job.arguments(np.random.default_rng(0), options.size(20))
    fresh = partial(copy.deepcopy, arguments) if job.inplace else lambda: arguments
    kernel = tw.kernel(job.function, inplace=job.inplace, precision=options.precision)
    runs = {name: run for name, peer in PEERS.items() if (run := peer(job, fresh()))}
    runs["Tilewise"] = partial(kernel, *fresh())
    wanted = job.function(*fresh())
    for name, run in runs.items():
        _check(name, run(), wanted)
    return fastest_seconds(runs, options.rounds(5), tries=6)


def jobs(options: Options) -> Table:
    torch.set_num_threads(1)
    numexpr.set_num_threads(1)
    rows, bars, plain = [], {}, {}
    for name in options.chosen(JOBS):
        seconds = _seconds(JOBS[name], options)
        ours, rival = seconds.pop("Tilewise"), min(seconds, key=seconds.__getitem__)
        bars[name], plain[name] = seconds[rival] / ours, seconds["NumPy"] / ours
        cells = f"{ours * 1e3:.2f}", f"{plain[name]:.1f}", f"{bars[name]:.2f}"
        rows.append([name, *cells, rival])
        print(*rows[-1], flush=True)
    return Table(
        f"How many times as fast Tilewise is at `{options.precision}`, on one thread and about "
        f"{options.size(20):,} elements. Against the fastest peer, the geometric mean is "
        f"{geometric_mean(bars.values()):.2f}, and the worst case {min(bars.values()):.2f}",
        ["job", "milliseconds", "against NumPy", "against the fastest peer", "which is"],
        rows,
        {
            "against NumPy": plain,
            "against the fastest of NumPy, numexpr, Numba, JAX and torch.compile": bars,
        },
    )
