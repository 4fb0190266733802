"""What a call costs beside its loops. Each figure is a ratio to a peer in the same run."""

import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import tilewise as tw
from benchmarks.conditions import all_cpus, in_new_process
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds, peak_memory

# The work, its figure, the peer, and the ratio of the figure to the peer's.
_Row: TypeAlias = tuple[str, str, str, float]

_VALUES = 75_000


def _random(*shape: int) -> Any:
    return np.random.default_rng(0).random(shape, np.float32)


def _row(work: str, seconds: float, peer: str, peers_seconds: float) -> _Row:
    return work, f"{seconds * 1e6:,.1f} µs", peer, seconds / peers_seconds


def _compared(
    work: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], options: Options
) -> _Row:
    best = fastest_seconds({"ours": ours, "theirs": theirs}, options.rounds(40), calls=50)
    return _row(work, best["ours"], peer, best["theirs"])


def norm(x: Any) -> Any:
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + 1e-6)


def rotary(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    cos, sin = cos[: len(x), :half], sin[: len(x), :half]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _mean_seconds(kernel: Any, calls: list[tuple[Any, ...]]) -> float:
    start = time.perf_counter()
    for arguments in calls:
        kernel(*arguments)
    return (time.perf_counter() - start) / len(calls)


def _new_sizes(options: Options) -> Iterator[_Row]:
    """Each round has 400 sizes that no earlier one had. Two calls before them compile the code."""
    import torch

    data, tables = _random(4 * _VALUES), (_random(2400, 1200), _random(2400, 1200))
    shapes: dict[str, Callable[[int, int], tuple[int, int]]] = {
        "rows": lambda turn, step: (_VALUES // (64 + 2 * turn) - 200 + step, 64 + 2 * turn),
        "columns": lambda turn, step: (64 + turn, _VALUES // (64 + turn) // 2 * 2 - 400 + 2 * step),
    }
    for function, extra in ((norm, ()), (rotary, tables)):
        for kind, convert in (("arrays", np.asarray), ("tensors", torch.from_numpy)):
            for axis, shape_at in shapes.items():
                new, known = [], []
                for turn in range(options.rounds(10)):
                    sizes = [shape_at(turn, step) for step in range(-2, 400)]
                    arrays = [data[: rows * width].reshape(rows, width) for rows, width in sizes]
                    calls = [tuple(map(convert, (x, *extra))) for x in arrays]
                    varying, steady = tw.kernel(function), tw.kernel(function)
                    _mean_seconds(varying, calls[:2])
                    _mean_seconds(steady, [calls[202]] * 5)
                    new.append(_mean_seconds(varying, calls[2:]))
                    known.append(_mean_seconds(steady, [calls[202]] * 400))
                work = f"{function.__name__} of {kind}, at 400 new numbers of {axis}"
                yield _row(work, statistics.median(new), "a known size", statistics.median(known))


def maximum(x: Any) -> Any:
    return x.max()


def stencil(x: Any) -> Any:
    return x[2:] - 2 * x[1:-1] + x[:-2]


def three_updates(p: Any, v: Any, gradient: Any) -> None:
    v *= 0.9
    v += gradient
    p -= 0.01 * v


def _small_calls(options: Options) -> Iterator[_Row]:
    import torch

    def torch_norm(x: Any) -> Any:
        return x / torch.sqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + 1e-6)

    for function, count in ((maximum, 1), (stencil, 1), (norm, 1), (three_updates, 3)):
        arrays = [_random(256) for _ in range(count)]
        tensors = [torch.from_numpy(array.copy()) for array in arrays]
        in_torch = torch_norm if function is norm else function
        for peer, plain, given in (("NumPy", function, arrays), ("PyTorch", in_torch, tensors)):
            work = f"{function.__name__} of 256 values"
            ours, theirs = partial(tw.kernel(function), *given), partial(plain, *given)
            yield _compared(work, ours, peer, theirs, options)


def boundary_rows(grid: Any) -> None:
    grid[0] = grid[1]
    grid[-1] = 0


def two_sweeps(grid: Any) -> None:
    for _ in range(2):
        grid[1:-1, 1:-1] = 0.25 * (
            grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        )


def _peak_bytes(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _updates(options: Options) -> Iterator[_Row]:
    for function, side in ((two_sweeps, 200), (boundary_rows, 2000)):
        grid = _random(side, side).astype(np.float64)
        ours, theirs = partial(tw.kernel(function), grid), partial(function, grid)
        work = f"{function.__name__} of {side} x {side}, in place"
        yield _compared(work, ours, "NumPy", theirs, options)
    extra = _peak_bytes(ours), _peak_bytes(theirs)
    ratio = (grid.nbytes + extra[0]) / (grid.nbytes + extra[1])
    yield "its peak memory", f"{extra[0]:,} bytes more", "NumPy", ratio


def _byte_chain(codes: Any) -> Any:
    return tw.quantize(tw.sin(tw.dequantize(codes, 0.02, 0)), 2 / 255, 128, "uint8")


def _views(options: Options) -> Iterator[_Row]:
    codes = np.random.default_rng(0).integers(256, size=(1024, 1024), dtype=np.uint8)
    inside, outside = tw.kernel(lambda x: _byte_chain(x[:, 8:])), tw.kernel(_byte_chain)
    yield _compared(
        "a uint8 chain, with its slice inside",
        partial(inside, codes), "with it outside", lambda: outside(codes[:, 8:]), options,
    )  # fmt: skip
    a, b = _random(1024, 1024), _random(1024, 1024)
    transposing, add = tw.kernel(lambda a, b: a + b.T), tw.kernel(lambda a, b: a + b)
    calls = {"inside": partial(transposing, a, b), "outside": lambda: add(a, b.T)}
    best = fastest_seconds(calls, options.rounds(40), tries=4)
    yield _row(
        "`a + b.T` of 1024 x 1024, with it inside",
        best["inside"],
        "with it outside",
        best["outside"],
    )


def _threads(options: Options) -> Iterator[_Row]:
    with all_cpus():
        for log2_size in (17, 18, 20, 22):
            x = _random(2**log2_size)
            call = partial(tw.tanh, x, out=np.empty_like(x))
            best = {1: float("inf"), 2: float("inf")}
            for threads in [1, 2] * options.rounds(10):
                tw.set_num_threads(threads)
                seconds = fastest_seconds({"tanh": call}, 4, calls=max(2**22 // x.size, 2))
                best[threads] = min(best[threads], seconds["tanh"])
            yield _row(f"tanh of {x.size:,} values, on two threads", best[2], "one thread", best[1])
    tw.set_num_threads(1)


def alternating_norms(x: Any, steps: int) -> Any:
    for _ in range(steps):
        x = x / x.sum(0)
        x = x / x.sum(1, keepdims=True)
    return x


def row_by_row(x: Any, steps: int) -> Any:
    y = np.zeros_like(x)
    for row in range(1, steps):
        y[row] = 0.9 * y[row - 1] + 0.1 * x[row]
    return y


def growing(x: Any, steps: int) -> Any:
    y = x
    for step in range(steps):
        y = np.concatenate([y, x + step])
    return y


def smoothing(u: Any, steps: int) -> Any:
    for _ in range(steps):
        padded = np.pad(u, 1, "edge")
        u = u + 0.25 * (padded[2:] - 2 * u + padded[:-2])
    return u


# Each with the shape of its argument.
LOOPS = {
    alternating_norms: (200, 200),
    row_by_row: (2000, 1000),
    growing: (1000,),
    smoothing: (50_000,),
}


def first_call(name: str, steps: int, is_strict: bool) -> tuple[float, int]:
    """Its seconds, and the process's peak memory."""
    function = next(loop for loop in LOOPS if loop.__name__ == name)
    x = _random(*LOOPS[function]) + 1
    tw.kernel(lambda x: x / x.sum(0) + 1)(x)  # The compiler's own start does not count.
    kernel, start = tw.kernel(function, strict=is_strict), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # It may be left to NumPy, and say so.
        kernel(x, steps)
    return time.perf_counter() - start, peak_memory()


def _long_loops(options: Options) -> Iterator[_Row]:
    """A strict kernel can't leave a long loop to NumPy."""
    for name in (loop.__name__ for loop in LOOPS):
        for is_strict in (False, True):
            (short, _), (long, peak) = (
                in_new_process(partial(first_call, name, steps, is_strict)) for steps in (200, 2000)
            )
            work = f"first call of {name}{', strict,' * is_strict} for 2,000 steps"
            yield work, f"{long:.2f} s, {peak / 1e6:.0f} MB", "200 steps", long / short


_PARTS = {
    "sizes": _new_sizes,
    "small": _small_calls,
    "updates": _updates,
    "views": _views,
    "threads": _threads,
    "loops": _long_loops,
}


def between(options: Options) -> Table:
    """`--ops` picks among the parts."""
    import torch

    torch.set_num_threads(1)
    rows = [row for name in options.chosen(_PARTS) for row in _PARTS[name](options)]
    return Table(
        "Times on one thread, unless a row says otherwise",
        ["work", "takes", "peer", "times the peer's"],
        [[*words, f"{ratio:.2f}"] for *words, ratio in rows],
    )
