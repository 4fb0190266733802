"""The programs with `@tw.kernel` on them, beside NumPy, Numba on the same source, and JAX."""

import copy
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

import tilewise as tw
from benchmarks.conditions import in_new_process
from benchmarks.report import Table
from benchmarks.simulations import IDIOMS, PROGRAMS, Program
from benchmarks.timing import Options, fastest_seconds

_FIRST_CALLS = {"heat_3d": 1, "waves": 2, "denoise": 2, "logistic_regression": 2}
_STEPS = 1000
# A peer whose one run takes this many times NumPy's is not timed further.
_HOPELESS = 5


def _on_copies(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], Any]:
    """A program that updates its arguments goes on from where it was, which takes as long."""
    return partial(function, *copy.deepcopy(arguments))


def _on_numba(program: Program, arguments: tuple[Any, ...], is_parallel: bool) -> Any:
    """None if it does not compile the source."""
    import numba

    compiled = numba.njit(program.function, error_model="numpy", parallel=is_parallel)
    try:
        _on_copies(compiled, arguments)()
    except Exception:
        return None
    return _on_copies(compiled, arguments)


def _on_jax(name: str, arguments: tuple[Any, ...]) -> Callable[[], Any]:
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_enable_x64", True)
    from benchmarks import simulations_in_jax

    compiled, values = jax.jit(getattr(simulations_in_jax, name)), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*values))


def _agrees(found: Any, wanted: Any) -> bool:
    pairs = zip(*(one if isinstance(one, tuple) else [one] for one in (found, wanted)), strict=True)
    return all(np.allclose(got, expected, 1e-6, 1e-6) for got, expected in pairs)


def _seconds(name: str, threads: int, options: Options) -> dict[str, float]:
    program = PROGRAMS[name]
    arguments = program.arguments(np.random.default_rng(0))
    runs = {
        "Tilewise": _on_copies(tw.kernel(program.function), arguments),
        "NumPy": _on_copies(program.function, arguments),
        "Numba": _on_numba(program, arguments, False),
        "parallel Numba": threads > 1 and _on_numba(program, arguments, True),
        "JAX": _on_jax(name, arguments),
    }
    wanted, once = _on_copies(program.function, arguments)(), {}
    for peer, run in runs.items():
        if not run:
            continue
        start, found = time.perf_counter(), run()
        seconds, agrees = time.perf_counter() - start, _agrees(found, wanted)
        # Its rewriting of updates in place does not always keep their meaning.
        assert agrees or peer == "parallel Numba", f"{peer} gets another result for {name}."
        # It has compiled already, and on short rows its threads can make it very slow.
        if agrees and (peer != "parallel Numba" or seconds < _HOPELESS * once["NumPy"]):
            once[peer] = seconds
    best = fastest_seconds({peer: runs[peer] for peer in once}, options.rounds(10), tries=2)
    print(
        f"{name} on {threads}:",
        *(f"{k} {v * 1e3:.3g} ms" for k, v in best.items()),
        file=sys.stderr,
    )
    return best


def measure(threads: int, options: Options) -> dict[str, dict[str, float]]:
    warnings.simplefilter("ignore")  # Numba's, about what it can't make parallel.
    tw.set_num_threads(threads)
    return {name: _seconds(name, threads, options) for name in options.chosen(PROGRAMS)}


def first_call(name: str) -> float:
    """For a process of its own. The start of the compiler counts too."""
    arguments = list(PROGRAMS[name].arguments(np.random.default_rng(0)))
    arguments[_FIRST_CALLS[name]] = _STEPS
    start = time.perf_counter()
    tw.kernel(PROGRAMS[name].function)(*arguments)
    return time.perf_counter() - start


def _idioms(options: Options) -> Iterator[list[str]]:
    for name in options.chosen(IDIOMS):
        function, make = IDIOMS[name]
        arguments = make(np.random.default_rng(0))
        ours, theirs = (_on_copies(one, arguments) for one in (tw.kernel(function), function))
        with warnings.catch_warnings(action="ignore"):  # It may be left to NumPy, and say so.
            outcomes = [(run(), *run.args) for run in (ours, theirs)]  # type: ignore[attr-defined]
        assert _agrees(*(tuple(one for one in found if one is not None) for found in outcomes))
        calls = 200 if name in ("lorenz", "boundaries") else 1
        best = fastest_seconds({"ours": ours, "theirs": theirs}, options.rounds(40), calls, tries=3)
        yield [
            f"idiom: {name}",
            f"{best['ours'] * 1e3:.3g}",
            f"{best['theirs'] / best['ours']:.2f}",
        ]


def programs(options: Options) -> Table:
    one, two = (in_new_process(partial(measure, count, options), count) for count in (1, 2))
    rows, ratios = [], ([], [])  # type: ignore[var-annotated]
    for name in one:
        ours = one[name]["Tilewise"]
        rows.append([name, f"{ours * 1e3:.3g}", f"{one[name]['NumPy'] / ours:.2f}"])
        for seconds, found in zip((one[name], two[name]), ratios, strict=True):
            ours, rival = seconds.pop("Tilewise"), min(seconds, key=seconds.__getitem__)
            found.append(seconds[rival] / ours)
            rows[-1].append(f"{found[-1]:.2f} ({rival})")
    rows += ([*row, "", ""] for row in _idioms(options))
    for name in options.chosen(_FIRST_CALLS):
        seconds = min(in_new_process(partial(first_call, name)) for _ in range(options.rounds(3)))
        rows.append([f"first call: {name}, {_STEPS:,} steps", f"{seconds * 1e3:.0f}", "", "", ""])
    means = [
        f"{geometric_mean(found):.2f} on {threads} (worst case {min(found):.2f})"
        for found, threads in zip(ratios, ("one thread", "two"), strict=True)
        if found
    ]
    return Table(
        "How many times as fast Tilewise is"
        + f". Against the fastest peer, the geometric mean is {' and '.join(means)}" * bool(means),
        ["program", "milliseconds", "against NumPy", "against the fastest peer", "on two threads"],
        rows,
    )
