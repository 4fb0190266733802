"""Training on the CPU, beside PyTorch: a kernel's forward and backward pass, and optimizers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tilewise as tw
from benchmarks.conditions import all_cpus
from benchmarks.pytorch_peers import beside_peers, contenders
from benchmarks.report import Table
from benchmarks.scaling import snake
from benchmarks.timing import Options, fastest_seconds

# (batch, channels, samples), as in a vocoder. There is one alpha for each channel.
SHAPES = [(1, 128, 2048), (8, 256, 2048), (16, 128, 8192)]
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "AdamW": {},
    "Adam": {},
    "SGD": {"momentum": 0.9},
    "RMSprop": {},
}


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


def _optimizer_seconds(name: str, foreach: bool, rounds: int) -> dict[str, float]:
    """On the 6.3 million parameters of a transformer of two layers."""

    def made(**way: bool) -> Any:
        torch.manual_seed(0)
        layers = [torch.nn.TransformerEncoderLayer(512, 8) for _ in range(2)]
        weights = [weight for layer in layers for weight in layer.parameters()]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer = getattr(torch.optim, name)(weights, lr=1e-3, **OPTIMIZERS[name], **way)
        optimizer.step()
        return optimizer

    runs = contenders(lambda optimizer: optimizer.step())
    optimizers = {who: made(foreach=foreach) for who in runs}
    steps = {who: partial(run, optimizers[who]) for who, run in runs.items()}
    for step in steps.values():
        step()
    weights = (optimizers[who].param_groups[0]["params"] for who in ("ours", "eager"))
    torch.testing.assert_close(*weights)
    if name.startswith("Adam"):
        steps["fused"] = made(fused=True).step
    return fastest_seconds(steps, rounds, tries=2)


def optimizers(options: Options) -> Table:
    cases = {
        name + ", `foreach`" * foreach: partial(
            _optimizer_seconds, name, foreach, options.rounds(15)
        )
        for name in options.chosen(OPTIMIZERS)
        for foreach in (False, True)
    }
    caption = "A step on 6.3 million parameters in float32: how many times as fast as each peer"
    return beside_peers(caption, "optimizer", cases, options)
