"""Tilewise away from the headline case: huge and tiny arrays, layouts, rare inputs, compile time.

python -m benchmarks.scaling [PART ...]
"""

import argparse
import os
import resource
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
from benchmarks.timing import fastest_seconds, hardware


def snake(x: Any, alpha: Any, sin: Callable[[Any], Any] = tw.sin) -> Any:
    return x + sin(alpha * x) ** 2 / alpha


def ordinary(*shape: int) -> Any:
    values = np.random.default_rng(0).random(shape, np.float32)
    values += 0.5
    return values


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def memory() -> None:
    """A fused kernel's peak memory, beyond its input and output, at 2**27 elements."""
    kernel, x = tw.kernel(snake), ordinary(2**27)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    y = kernel(x, 1.5)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{(peak - before - y.nbytes) / 1e6:.0f} MB, the compiler included")


def large() -> None:
    """fast sin on all cores, beside a copy on as many threads."""
    threads = tw.get_num_threads()
    for size in (2**26, 10 * 2**26):
        x = ordinary(size)
        y = np.zeros_like(x)
        halves = np.array_split(y, threads), np.array_split(x, threads)
        with ThreadPoolExecutor(threads) as pool:
            contenders = {
                "sin": partial(tw.sin, x, out=y, precision="fast"),
                "copy": lambda halves=halves: list(pool.map(np.copyto, *halves)),
            }
            best = fastest_seconds(contenders, rounds=5)
        speed, each = best["copy"] / best["sin"], best["sin"] / size * 1e9
        print(f"{size:,} on {threads} threads: {each:.3f} ns each, {speed:.0%} of the copy's speed")


def small() -> None:
    """A call on 16 elements, beside torch.sin."""
    import torch

    x = ordinary(16)
    tensor = torch.from_numpy(x)
    contenders = {
        "torch.sin": partial(torch.sin, tensor),
        "tw.sin on an array": partial(tw.sin, x),
        "tw.sin on a tensor": partial(tw.sin, tensor),
    }
    best = fastest_seconds(contenders, calls=200)
    for name, seconds in best.items():
        print(f"{name}: {seconds * 1e6:.2f} us, {seconds / best['torch.sin']:.2f} times")


def first_call(library: str) -> float:
    x, alpha = ordinary(64, 4096), ordinary(64, 1)
    if library == "tilewise":
        return _seconds(lambda: tw.kernel(snake)(x, alpha))
    import torch

    tensors = torch.from_numpy(x), torch.from_numpy(alpha)
    return _seconds(lambda: torch.compile(snake)(*tensors, torch.sin))


def _chain(length: int, x: Any) -> Any:
    for step in range(length // 2):
        x = tw.sin(x) + step
    return x


def compile_time() -> None:
    """Snake's first call in a new process, and the first call of chains of sin and add."""
    with tempfile.TemporaryDirectory() as cache:
        runs = {"Tilewise": "tilewise", "torch.compile": "torch", "with its disk cache": "torch"}
        for label, library in runs.items():
            code = f"from benchmarks.scaling import first_call; print(first_call({library!r}))"
            environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
            seconds = float(subprocess.check_output([sys.executable, "-c", code], env=environment))
            print(f"{label}: {seconds * 1e3:.0f} ms")
    for length in (10, 100, 1000, 10_000):
        seconds = _seconds(partial(tw.kernel(partial(_chain, length)), ordinary(64)))
        print(f"{length:,} ops: {seconds * 1e3:.0f} ms")


def layouts() -> None:
    """Time per element on one thread, as a multiple of the time on contiguous operands."""
    tw.set_num_threads(1)
    cube, triples, square = ordinary(64, 64, 64), ordinary(87381, 3), ordinary(512, 512)
    cases = {
        "contiguous": (cube, cube.copy()),
        "broadcast along axis 0": (cube, ordinary(1, 64, 64)),
        "broadcast along axis 1": (cube, ordinary(64, 1, 64)),
        "broadcast along axis 2": (cube, ordinary(64, 64, 1)),
        "(N, 3) with (3,)": (triples, ordinary(3)),
        "(N, 3) with (N, 1)": (triples, ordinary(87381, 1)),
        "three columns of four": (ordinary(87381, 4)[:, :3], triples),
        "Fortran order": (square.T, square.copy().T),
        "Fortran order with C order": (square, square.copy().T),
        "every other element": (ordinary(2**19)[::2], ordinary(2**18)),
    }
    kernels = {"Snake": tw.kernel(snake), "add": tw.add}
    times = {}
    for name, kernel in kernels.items():
        calls = {case: partial(kernel, *two, out=kernel(*two)) for case, two in cases.items()}
        times[name] = fastest_seconds(calls)
    for case in cases:
        cells = (f"{name} {best[case] / best['contiguous']:.2f}" for name, best in times.items())
        print(f"{case:28}", ", ".join(cells))


def rare_paths() -> None:
    """Time on one thread when every input takes the rare path, beside ordinary inputs."""
    tw.set_num_threads(1)
    x = ordinary(2**18)
    cases = [("sin", 1e6), ("sin", 1e30), ("exp", -1e3), ("log", 1e-40), ("asinh", 1e30)]
    for name, scale in cases:
        function = partial(getattr(tw, name), out=np.zeros_like(x))
        best = fastest_seconds(
            {"rare": partial(function, x * scale), "usual": partial(function, x)}
        )
        each, ratio = best["rare"] / x.size * 1e9, best["rare"] / best["usual"]
        print(f"{name} near {scale:g}: {each:.2f} ns each, {ratio:.1f} times")


def main() -> None:
    # Memory is first, since a process's peak never falls.
    parts = {it.__name__: it for it in (memory, large, small, compile_time, layouts, rare_paths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    print(hardware())
    for name in parser.parse_args().parts or parts:
        print(f"\n{parts[name].__doc__}")
        parts[name]()


if __name__ == "__main__":
    main()
