"""Snake's forward and backward pass on the CPU, beside PyTorch eager.

Run: python -m benchmarks.training

PyTorch's temporary tensors cost it page faults. To take those out, have glibc keep its memory:
MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4000000000 python -m benchmarks.training
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tilewise as tw
from benchmarks.scaling import snake
from benchmarks.timing import fastest_seconds, hardware

# (batch, channels, samples), as in a vocoder. There is one alpha for each channel.
SHAPES = [(1, 128, 2048), (8, 256, 2048), (16, 128, 8192)]


def step(function: Callable[..., Any], x: Any, alpha: Any, seed: Any) -> Any:
    return torch.autograd.grad(function(x, alpha), (x, alpha), seed)


def main() -> None:
    print(hardware())
    functions = {
        "PyTorch": partial(snake, sin=torch.sin),
        "high": tw.kernel(snake),
        "fast": tw.kernel(snake, precision="fast"),
    }
    torch.manual_seed(0)
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        torch.set_num_threads(threads)
        tw.set_num_threads(threads)
        for shape in SHAPES:
            x, seed = torch.randn(shape, requires_grad=True), torch.randn(shape)
            alpha = (torch.rand(shape[1], 1) + 0.5).requires_grad_()
            steps = {name: partial(step, it, x, alpha, seed) for name, it in functions.items()}
            torch.testing.assert_close(steps["high"](), steps["PyTorch"](), rtol=1e-4, atol=1e-3)
            best = fastest_seconds(steps, rounds=5)
            peer = best.pop("PyTorch")
            ratios = ", ".join(f"{name} {peer / it:.1f} times as fast" for name, it in best.items())
            print(f"{threads} threads, {shape}: PyTorch {peer * 1e3:.1f} ms; {ratios}")


if __name__ == "__main__":
    main()
