"""Softmax and the norms beside PyTorch and JAX, and plain reductions beside NumPy."""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import scipy.special
import torch
from torch.nn import functional

import tilewise as tw
from benchmarks import peers
from benchmarks.inputs import Array, aligned
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds

LENGTHS = (128, 768, 32_000)
# With the most that a result may be off by, as a fraction of the largest. It only guards against
# timing a wrong formula, so it is wide enough for the peers that compute in bfloat16.
DTYPES = {np.dtype(np.float32): 1e-5, np.dtype(ml_dtypes.bfloat16): 0.05}


class RowFunctions(NamedTuple):
    """One function of (x, weight, bias, each row's place, each column's) for each library."""

    ours: Callable[..., Any]
    torch: Callable[..., Any]
    # It takes jax first, or in float64 a stand-in, and is then the reference.
    jax: Callable[..., Any]


def _jax_norm(jax: Any, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    """As Flax has it, with the statistics in float32. No bias makes it an RMS norm."""
    wide = x.astype(jax.numpy.promote_types(x.dtype, np.float32))
    if bias is not None:
        wide = wide - wide.mean(-1, keepdims=True)
    y = wide * ((wide * wide).mean(-1, keepdims=True) + eps) ** -0.5 * weight
    return (y if bias is None else y + bias).astype(x.dtype)


WORKLOADS = {
    "softmax": RowFunctions(
        lambda x, *_: tw.softmax(x),
        lambda x, *_: torch.softmax(x, -1),
        lambda jax, x, *_: jax.nn.softmax(x, -1),
    ),
    "causal": RowFunctions(
        lambda x, w, b, i, j: tw.softmax(tw.where(j <= i, x * 0.125, -np.inf)),
        lambda x, w, b, i, j: torch.softmax(torch.where(j <= i, x * 0.125, -np.inf), -1),
        lambda jax, x, w, b, i, j: jax.nn.softmax(jax.numpy.where(j <= i, x * 0.125, -np.inf), -1),
    ),
    "logsumexp": RowFunctions(
        lambda x, *_: tw.logsumexp(x, -1),
        lambda x, *_: torch.logsumexp(x, -1),
        lambda jax, x, *_: jax.nn.logsumexp(x, -1),
    ),
    "layer_norm": RowFunctions(
        lambda x, w, b, *_: tw.layer_norm(x, w, b),
        lambda x, w, b, *_: functional.layer_norm(x, w.shape, w, b),
        lambda jax, x, w, b, *_: _jax_norm(jax, x, w, b, 1e-5),
    ),
    "rms_norm": RowFunctions(
        lambda x, w, *_: tw.rms_norm(x, w),
        lambda x, w, *_: functional.rms_norm(x, w.shape, w, 1e-6),
        lambda jax, x, w, *_: _jax_norm(jax, x, w, None, 1e-6),
    ),
}


class _Reference:
    nn, numpy = scipy.special, np


def _arguments(dtype: Any, count: int, length: int) -> list[Array]:
    rng = np.random.default_rng(0)
    floats = [3 * rng.standard_normal((count, length)), *rng.standard_normal((2, length))]
    # About half of the elements are masked, whatever the shape.
    places = np.arange(count)[:, None] * -(-length // count) % length
    indices = [it.astype(np.int32) for it in (places, np.arange(length))]
    return [aligned(it) for it in (*(it.astype(dtype) for it in floats), *indices)]


def _row_seconds(work: RowFunctions, dtype: Any, length: int, options: Options) -> dict[str, float]:
    """For each element. Every library allocates its result, but JAX may reuse its last."""
    arrays = _arguments(dtype, max(1, options.size(20) // length), length)
    tensors = list(map(peers.as_tensor, arrays))
    runs: dict[str, Callable[[], Any]] = {
        "Tilewise": partial(tw.kernel(work.ours, precision=options.precision), *arrays),
        "PyTorch": partial(work.torch, *tensors),
    }
    if not options.quick:
        import jax

        torch.compiler.reset()
        runs["torch.compile"] = partial(torch.compile(work.torch, dynamic=False), *tensors)
        runs["JAX"] = peers.jax_compiled(
            lambda _, *values: (work.jax(jax, *values),), arrays, [runs["Tilewise"]()]
        ).run
    wide = [it if it.dtype.kind == "i" else it.astype(np.float64) for it in arrays]
    wanted = work.jax(_Reference, *wide)
    for name, run in runs.items():
        found = run()
        found = found.float().numpy() if isinstance(found, torch.Tensor) else np.array(found)
        error = abs(found.astype(np.float64) - wanted).max() / abs(wanted).max()
        if not error <= DTYPES[dtype]:
            raise SystemExit(f"{name} is off by {error} of the largest result.")
    best = fastest_seconds(runs, options.rounds(4), tries=5)
    return {name: seconds / arrays[0].size for name, seconds in best.items()}


def rows(options: Options) -> Table:
    lines, ratios = [], []
    for dtype in DTYPES:
        for name in options.chosen(WORKLOADS):
            cells = []
            for length in LENGTHS:
                seconds = _row_seconds(WORKLOADS[name], dtype, length, options)
                ours, rival = seconds.pop("Tilewise"), min(seconds, key=seconds.__getitem__)
                ratios.append(seconds[rival] / ours)
                cells.append(f"{ratios[-1]:.2f} × {rival} ({ours * 1e9:.2f} ns)")  # noqa: RUF001
            lines.append([name, dtype.name, *cells])
    return Table(
        f"How many times as fast Tilewise is at `{options.precision}` as the fastest peer, and its "
        f"time for an element, on one thread and {options.size(20):,} elements. The geometric mean "
        f"is {geometric_mean(ratios):.2f}, and the worst case {min(ratios):.2f}",
        ["op", "dtype", *(f"rows of {length:,}" for length in LENGTHS)],
        lines,
    )


def sums(options: Options) -> Table:
    size, lines = options.size(22), []
    side = 2 ** (size.bit_length() // 2)
    square, triples = (size // side, side), (size // 3, 3)
    for shape, axis in ((square, 1), (square, 0), (triples, 1), (triples, 0), (square, None)):
        x = aligned(np.random.default_rng(0).standard_normal(shape, np.float32))
        cells = []
        for name in ("sum", "max"):
            ours = partial(getattr(tw, name), x, axis, precision=options.precision)
            theirs = partial(getattr(np, name), x, axis)
            np.testing.assert_allclose(ours(), getattr(np, name)(x.astype("f8"), axis), atol=1e-2)
            # NumPy takes tens of milliseconds over short rows.
            rounds = options.rounds(2 if shape is triples else 5)
            best = fastest_seconds({"ours": ours, "theirs": theirs}, rounds, tries=4)
            cells.append(
                f"{best['theirs'] / best['ours']:.2f} ({best['ours'] / x.size * 1e9:.2f} ns)"
            )
        lines.append([" x ".join(f"{it:,}" for it in shape), str(axis), *cells])
    return Table(
        "How many times as fast as NumPy Tilewise is in float32, and its time for an element, on "
        "one thread",
        ["shape", "axis", "sum", "max"],
        lines,
    )
