"""The back end of torch.compile on blocks with no matrix product, beside Inductor and eager."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.conditions import all_cpus
from benchmarks.report import Table
from benchmarks.scaling import snake
from benchmarks.timing import Options, fastest_seconds

# The classes of the transformers library, by their names in its table.
ACTIVATIONS = (
    *("gelu", "gelu_10", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_python"),
    *("gelu_pytorch_tanh", "laplace", "mish", "quick_gelu", "relu2", "silu"),
)


def _rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    total = x + residual
    return weight * (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)), total


def _rotary(q: Any, k: Any, cos: Any, sin: Any) -> Any:
    def turned(x: Any) -> Any:
        half = x.shape[-1] // 2
        return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin

    return turned(q), turned(k)


def _focal_loss(logits: Any, labels: Any) -> Any:
    p = logits.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    right = p * labels + (1 - p) * (1 - labels)
    return ((0.25 * labels + 0.75 * (1 - labels)) * entropy * (1 - right) ** 2).mean()


def _lstm_gates(gates: Any, cell: Any) -> Any:
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _group_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.silu(functional.group_norm(x, 32, weight, bias))


def _cases() -> Iterator[tuple[str, Callable[..., Any], list[Any]]]:
    from transformers.activations import ACT2FN

    def leaves(*shapes: tuple[int, ...]) -> list[Any]:
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    for name in ACTIVATIONS:
        yield name, ACT2FN[name], leaves((128, 3072))
    yield "rms_norm", _rms_norm, leaves((512, 768), (512, 768), (768,))
    angles = torch.randn(256, 64)
    heads = leaves((1, 12, 256, 64), (1, 12, 256, 64))
    yield "rotary", _rotary, [*heads, angles.cos(), angles.sin()]
    yield "focal_loss", _focal_loss, [*leaves((4096, 80)), (torch.rand(4096, 80) < 0.1).float()]
    yield "lstm_gates", _lstm_gates, leaves((128, 4096), (128, 1024))
    yield "group_norm", _group_norm, leaves((2, 256, 32, 32), (256,), (256,))
    alpha = (torch.rand(128, 1) + 0.5).requires_grad_()
    yield "snake", partial(snake, sin=torch.sin), [*leaves((1, 128, 2048)), alpha]


def _ratios(block: Callable[..., Any], arguments: list[Any], rounds: int) -> list[float]:
    """Against eager, and against Inductor."""
    torch.compiler.reset()
    wanted = [it for it in arguments if it.requires_grad]
    results = block(*arguments)
    gradients = list(map(torch.randn_like, results if isinstance(results, tuple) else [results]))

    def step(function: Callable[..., Any]) -> Any:
        found = function(*arguments)
        return found, torch.autograd.grad(found, wanted, gradients)

    # A function each, or one back end's guards would be tried on the other's calls.
    steps = {
        "eager": partial(step, block),
        "inductor": partial(step, torch.compile(lambda *given: block(*given))),
        "ours": partial(step, torch.compile(lambda *given: block(*given), backend="tilewise")),
    }
    torch.testing.assert_close(steps["ours"](), steps["eager"](), rtol=1e-4, atol=1e-3)
    best = fastest_seconds(steps, rounds, tries=6)
    return [best[peer] / best["ours"] for peer in ("eager", "inductor")]


def blocks(options: Options) -> Table:
    torch.manual_seed(0)
    cases = [it for it in _cases() if options.chosen(it[:1])]
    rows, headings = [[name] for name, *_ in cases], ["block"]
    means = ["geometric mean, against the faster"]
    with all_cpus() as cpus:
        for threads in sorted({1} if options.quick else {1, cpus}):
            torch.set_num_threads(threads)
            ratios = [_ratios(*case, options.rounds(15)) for _, *case in cases]
            for row, pair in zip(rows, ratios, strict=True):
                row += [f"{it:.2f}" for it in pair]
            label = "1 thread" if threads == 1 else f"{threads} threads"
            headings += [f"eager, {label}", f"Inductor, {label}"]
            means += ["", f"{statistics.geometric_mean(map(min, ratios)):.2f}"]
    torch.set_num_threads(1)
    caption = "A forward and backward pass in float32: how many times as fast as each peer"
    return Table(caption, headings, [*rows, means])
