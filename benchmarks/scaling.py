"""Tilewise away from the headline case: odd values, huge and tiny arrays, layouts and starting."""

import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import tilewise as tw
from benchmarks.conditions import all_cpus
from benchmarks.inputs import RANGES, Array, aligned, arguments_of, largest_ulp_error, uniform
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds, peak_memory


def snake(x: Any, alpha: Any, sin: Callable[[Any], Any] = tw.sin) -> Any:
    return x + sin(alpha * x) ** 2 / alpha


def ordinary(*shape: int) -> Array:
    return uniform(0.5, 1.5, shape)


def _call_of(op: str, arguments: list[Array], y: Array, options: Options) -> Callable[[], object]:
    return partial(getattr(tw, op), *arguments, out=y, precision=options.precision)


def _printed_by(code: str, **environment: str) -> float:
    """The number that a program prints. Its imports may be what it measures."""
    command = [sys.executable, "-c", code]
    return float(subprocess.check_output(command, env=os.environ | environment))


def _product(exponent: int, x: Any) -> Any:
    if exponent < 0:
        return 1 / _product(-exponent, x)
    if exponent == 1:
        return x
    half = _product(exponent // 2, x)
    return half * half * x if exponent % 2 else half * half


def powers(options: Options) -> Table:
    x = uniform(-4, 4, options.size(16))
    y, kernel = aligned(x), partial(tw.kernel, precision=options.precision)
    rows = []
    for exponent in (2, 3, 4, 5, 8, -1, -2):
        calls = {
            "products": partial(kernel(partial(_product, exponent)), x, out=y),
            "kernel": partial(kernel(partial(lambda n, x: x**n, exponent)), x, out=y),
            "op": _call_of("pow", [x, exponent], y, options),
        }
        best, truth = fastest_seconds(calls, options.rounds(200)), x.astype(np.float64) ** exponent
        ratios = [f"{best[name] / best['products']:.2f}" for name in ("kernel", "op")]
        errors = [f"{largest_ulp_error(calls[it](), truth):.2f}" for it in ("kernel", "products")]
        rows.append([str(exponent), *ratios, *errors])
    return Table(
        f"Time of a whole power at `{options.precision}`, as a multiple of the plain products'",
        ["n", "`x**n` in a kernel", "`tw.pow(x, n)`", "ULP of `x**n`", "ULP of the products"],
        rows,
    )


def odd(options: Options) -> Table:
    values = {"-inf": [-np.inf], "NaN": [np.nan], "0": [0], "200": [200]}
    values["all four"] = [-np.inf, np.nan, 0, 200]
    size, random = options.size(16), np.random.default_rng(0)
    places = random.permutation(size)[: size // 5]
    rows = []
    for op in options.chosen(RANGES):
        x, *others = arguments_of(op, size)
        y = aligned(x)
        calls = {"ordinary": _call_of(op, [x, *others], y, options)}
        for name, choices in values.items():
            spoiled = aligned(x)
            spoiled[places] = random.choice(choices, places.size)
            calls[name] = _call_of(op, [spoiled, *others], y, options)
        best = fastest_seconds(calls, options.rounds(100))
        rows.append([op, *(f"{best[name] / best['ordinary']:.2f}" for name in values)])
    return Table(
        f"Time at `{options.precision}` with this value in a random fifth of the places, "
        "as a multiple of the usual time",
        ["op", *values],
        rows,
    )


def extreme(options: Options) -> Table:
    cases = [("sin", 1e6), ("sin", 1e30), ("exp", -1e3), ("log", 1e-40), ("asinh", 1e30)]
    x = ordinary(options.size(16))
    y, rows = aligned(x), []
    for op, scale in cases:
        if options.chosen([op]):
            inputs = {"usual": x, "extreme": aligned(x * scale)}
            calls = {name: _call_of(op, [it], y, options) for name, it in inputs.items()}
            best = fastest_seconds(calls, options.rounds(100))
            rows.append([op, f"{scale:g}", f"{best['extreme'] / best['usual']:.1f}"])
    caption = f"Time at `{options.precision}` when every input is extreme"
    return Table(caption, ["op", "inputs near", "times the usual"], rows)


def small(options: Options) -> Table:
    import torch

    x, y, kernel = ordinary(16), ordinary(16), tw.kernel(snake)
    tensor, target = torch.from_numpy(x.copy()), torch.empty(16)
    calls = {
        "torch.sin(tensor)": lambda: torch.sin(tensor),
        "np.sin(array)": lambda: np.sin(x),
        "tw.sin(array)": lambda: tw.sin(x),
        "tw.sin(array, out=array)": lambda: tw.sin(x, out=y),
        "tw.multiply(array, 1.5)": lambda: tw.multiply(x, 1.5),
        "snake(array, 1.5)": lambda: kernel(x, 1.5),
        "snake(array, 1.5, out=array)": lambda: kernel(x, 1.5, out=y),
        "tw.sin(tensor)": lambda: tw.sin(tensor),
        "tw.sin(tensor, out=tensor)": lambda: tw.sin(tensor, out=target),
        "snake(tensor, 1.5)": lambda: kernel(tensor, 1.5),
    }
    best = fastest_seconds(calls, options.rounds(100), calls=200)
    peer = best["torch.sin(tensor)"]
    rows = [[f"`{call}`", f"{it * 1e6:.2f}", f"{it / peer:.2f}"] for call, it in best.items()]
    headings = ["call", "microseconds", "times `torch.sin`'s"]
    return Table("The time of one call on 16 float32 elements", headings, rows)


def large(options: Options) -> Table:
    size, rows = options.size(26), []
    with all_cpus() as threads, ThreadPoolExecutor(threads) as pool:
        tw.set_num_threads(threads)
        for op in options.chosen(RANGES) if options.ops else ("sin", "exp", "log", "tanh"):
            arguments = arguments_of(op, size)
            y = aligned(arguments[0])
            parts = np.array_split(y, threads), np.array_split(arguments[0], threads)
            calls = {
                "op": _call_of(op, arguments, y, options),
                "copy": lambda parts=parts: list(pool.map(np.copyto, *parts)),
            }
            best = fastest_seconds(calls, options.rounds(15))
            rows.append([op, f"{best['op'] / size * 1e9:.3f}", f"{best['copy'] / best['op']:.0%}"])
    return Table(
        f"{size:,} float32 elements at `{options.precision}`, on {threads} threads",
        ["op", "ns per element", "speed, against a copy on as many threads"],
        rows,
    )


def layouts(options: Options) -> Table:
    cube, triples = ordinary(64, 64, 64), ordinary(87381, 3)
    cases = {
        "64 x 64 x 64, broadcast along axis 0": (cube, ordinary(1, 64, 64)),
        "64 x 64 x 64, broadcast along axis 1": (cube, ordinary(64, 1, 64)),
        "64 x 64 x 64, broadcast along axis 2": (cube, ordinary(64, 64, 1)),
        "87,381 x 3, with one row": (triples, ordinary(3)),
        "87,381 x 3, with one column": (triples, ordinary(87381, 1)),
        "87,381 x 3, one operand cut from four columns": (ordinary(87381, 4)[:, :3], triples),
        "262,144, one operand every other element": (ordinary(2**19)[::2], ordinary(2**18)),
        "512 x 512, Fortran order": (ordinary(512, 512).T, ordinary(512, 512).T),
    }
    for side in (256, 512, 1000, 1024, 2048):
        mixed = ordinary(side, side), ordinary(side, side).T
        cases[f"{side:,} x {side:,}, C order with Fortran order"] = mixed
    kernels = [tw.kernel(it, precision=options.precision) for it in (snake, lambda a, b: a + b)]
    rows = []
    for case, operands in cases.items():
        plain = [aligned(array) for array in np.broadcast_arrays(*operands)]
        y = aligned(plain[0])
        in_its_order = y if operands[0].strides[-1] <= operands[0].strides[0] else y.T
        cells = []
        for kernel in kernels:
            calls = {
                "case": partial(kernel, *operands, out=in_its_order),
                "plain": partial(kernel, *plain, out=y),
            }
            best = fastest_seconds(calls, options.rounds(50))
            cells.append(f"{best['case'] / best['plain']:.2f}")
        rows.append([case, *cells])
    caption = "Time on one thread, as a multiple of the time on two contiguous float32 operands"
    return Table(caption, ["operands", "Snake", "`a + b`"], rows)


def start(options: Options) -> Table:
    first_call = "import numpy, tilewise; tilewise.sin(numpy.ones(1000, 'float32'))"
    programs = {
        "`import scipy.special`": "import scipy.special",
        "`import tilewise`": "import tilewise",
        "`import tilewise`, and `sin` of a float32 array": first_call,
    }
    best = dict.fromkeys(programs, float("inf"))
    for _ in range(options.rounds(10)):
        for name, code in programs.items():
            timed = f"from time import perf_counter as now; t = now(); {code}; print(now() - t)"
            best[name] = min(best[name], _printed_by(timed))
    peer = best["`import scipy.special`"]
    rows = [[name, f"{it * 1e3:.0f}", f"{it / peer:.2f}"] for name, it in best.items()]
    headings = ["program", "milliseconds", "times `scipy.special`'s"]
    return Table("Starting in a new process, NumPy's import included", headings, rows)


def _seconds(run: Callable[[], object]) -> float:
    begun = time.perf_counter()
    run()
    return time.perf_counter() - begun


def first_call(library: str) -> float:
    x, alpha = ordinary(64, 4096), ordinary(64, 1)
    if library == "tilewise in float64":
        x, alpha = x.astype(np.float64), alpha.astype(np.float64)
    if library != "torch":
        return _seconds(lambda: tw.kernel(snake)(x, alpha))
    import torch

    tensors = torch.from_numpy(x), torch.from_numpy(alpha)
    return _seconds(lambda: torch.compile(snake)(*tensors, torch.sin))


def _chain(length: int, x: Any) -> Any:
    for step in range(length // 2):
        x = tw.sin(x) + step
    return x


def compiling(options: Options) -> Table:
    runs = {"Snake, in a new process": "tilewise", "the same in float64": "tilewise in float64"}
    if not options.quick:
        runs["in float32 by `torch.compile`"] = "torch"
        runs["the same by `torch.compile`, from its disk cache"] = "torch"
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        for label, library in runs.items():
            code = f"from benchmarks.scaling import first_call; print(first_call({library!r}))"
            seconds[label] = _printed_by(code, TORCHINDUCTOR_CACHE_DIR=cache)
    tw.sin(ordinary(64))  # The compiler's own start is in the first row.
    for length in (100, 1000, 10_000):
        call = partial(tw.kernel(partial(_chain, length), strict=True), ordinary(64))
        seconds[f"a chain of {length:,} sines and additions"] = _seconds(call)
    rows = [[label, f"{it:.2f}"] for label, it in seconds.items()]
    return Table("The time of a kernel's first call", ["kernel", "seconds"], rows)


def extra_bytes(size: int) -> int:
    """A process's peak never falls, so this needs a new one."""
    kernel, x = tw.kernel(snake), np.ones(size, np.float32)
    before = peak_memory()
    y = kernel(x, 1.5)
    return peak_memory() - before - y.nbytes


def memory(options: Options) -> Table:
    size = options.size(27)
    with all_cpus():
        code = f"from benchmarks.scaling import extra_bytes; print(extra_bytes({size}))"
        extra = _printed_by(code)
    caption = "Snake's peak memory beyond its input and output, the compiler included"
    return Table(caption, ["float32 elements", "MB"], [[f"{size:,}", f"{extra / 1e6:.0f}"]])


def growth_in_bytes(first: int, last: int) -> int:
    """Between two counts of kernels, each of which is made, called and dropped."""
    import psutil

    x, resident = ordinary(100), []
    for number in range(1, last + 1):
        kernel = tw.kernel(lambda x, number=number: x * 0.5 + number)
        for _ in range(3):
            kernel(x)
        if number in (first, last):
            gc.collect()
            resident.append(psutil.Process().memory_info().rss)
    return int(resident[1] - resident[0])


def turnover(options: Options) -> Table:
    first, last = 1500, 2500 if options.quick else 5000
    code = (
        f"from benchmarks.scaling import growth_in_bytes; print(growth_in_bytes({first}, {last}))"
    )
    rows = [[f"{first:,} to {last:,}", f"{_printed_by(code) / 1e6:.1f}"]]
    return Table("How much the process grows with short-lived kernels", ["kernels", "MB"], rows)
