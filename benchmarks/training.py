"""Snake's forward and backward pass on the CPU, beside PyTorch eager."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tilewise as tw
from benchmarks.conditions import all_cpus
from benchmarks.report import Table
from benchmarks.scaling import snake
from benchmarks.timing import Options, fastest_seconds

# (batch, channels, samples), as in a vocoder. There is one alpha for each channel.
SHAPES = [(1, 128, 2048), (8, 256, 2048), (16, 128, 8192)]


def _step(function: Callable[..., Any], x: Any, alpha: Any, seed: Any) -> Any:
    return torch.autograd.grad(function(x, alpha), (x, alpha), seed)


def _ratios(shape: tuple[int, ...], rounds: int) -> list[str]:
    functions = {
        "PyTorch": partial(snake, sin=torch.sin),
        "high": tw.kernel(snake),
        "fast": tw.kernel(snake, precision="fast"),
    }
    x, seed = torch.randn(shape, requires_grad=True), torch.randn(shape)
    alpha = (torch.rand(shape[1], 1) + 0.5).requires_grad_()
    steps = {name: partial(_step, it, x, alpha, seed) for name, it in functions.items()}
    torch.testing.assert_close(steps["high"](), steps["PyTorch"](), rtol=1e-4, atol=1e-3)
    best = fastest_seconds(steps, rounds, tries=4)
    return [f"{best['PyTorch'] / best[precision]:.1f}" for precision in ("high", "fast")]


def training(options: Options) -> Table:
    torch.manual_seed(0)
    rows = []
    with all_cpus() as cpus:
        for threads in sorted({1, cpus}):
            torch.set_num_threads(threads)
            tw.set_num_threads(threads)
            for shape in SHAPES:
                size = " x ".join(f"{length:,}" for length in shape)
                rows.append([size, str(threads), *_ratios(shape, options.rounds(4))])
    torch.set_num_threads(1)
    return Table(
        "Snake's forward and backward pass in float32: how many times as fast as PyTorch eager",
        ["batch x channels x samples", "threads", "`high`", "`fast`"],
        rows,
    )
