"""What only a real GPU can show about PyTorch and CuPy arrays. Each check returns if it held."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import tilewise as tw


@tw.kernel
def _snake(x: Any, alpha: Any) -> Any:
    return x + tw.sin(alpha * x) ** 2 / alpha


@tw.kernel
def _quantized_tanh(codes: Any, scale: Any) -> Any:
    return tw.quantize(tw.tanh(tw.dequantize(codes, scale, 128)), 1 / 128, 128, "uint8")


def _agrees(kernel: Callable[..., Any], *tensors: Any) -> bool:
    return bool(torch.equal(kernel(*tensors).cpu(), kernel(*(it.cpu() for it in tensors))))


def strides_broadcasting_and_tails() -> bool:
    held = []
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(3, 40, 1032, device="cuda").to(dtype)
        alpha = (torch.rand(1032, device="cuda") + 0.5).to(dtype)
        column = alpha[:40, None]
        pairs = [
            (x, alpha),
            (x, column),
            (x[:, :, :1001], column),
            (x[:, :, 8:], alpha[:1024]),
            (x[:, :, ::2], alpha[1:517]),
            (x.transpose(1, 2), alpha[:40]),
            (x.flatten()[1:], alpha[0]),
        ]
        held += [_agrees(_snake, *pair) for pair in pairs]
    return all(held)


def tables() -> bool:
    codes = torch.randint(256, (2**26 + 77,), dtype=torch.uint8, device="cuda")
    return _agrees(_quantized_tanh, codes, torch.tensor(0.03, device="cuda"))


def overlapping_out() -> bool:
    x = torch.randn(2**20, device="cuda")
    expected = -x[:-1]
    tw.negative(x[:-1], out=x[1:])
    return bool(torch.equal(x[1:], expected))


def indices_past_32_bits() -> bool:
    column = torch.arange(5, dtype=torch.uint8, device="cuda")[:, None]
    row = torch.randint(250, (2**30 + 16,), dtype=torch.uint8, device="cuda")
    return all(map(torch.equal, tw.add(column, row), (row + it for it in column)))


def current_stream_and_no_waiting() -> bool:
    """A CUDA graph records only its own stream, and its capture fails if anything waits."""
    x = torch.zeros(2**16, device="cuda")
    _snake(x, 2.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = _snake(x, 2.0)
    x.normal_()
    graph.replay()
    return bool(torch.equal(y.cpu(), _snake(x.cpu(), 2.0)))


def gradients() -> bool:
    on_gpu = torch.randn(5000, device="cuda", requires_grad=True)
    on_cpu = on_gpu.detach().cpu().requires_grad_()
    for x in (on_gpu, on_cpu):
        _snake(x, 0.7).sum().backward()
    return bool(torch.equal(on_gpu.grad.cpu(), on_cpu.grad))


def gradients_through_sums() -> bool:
    """alpha is broadcast, so its gradient is a sum too."""
    given = torch.randn(9, 40, 3000), torch.rand(40, 1) + 0.5
    found = []
    for device in ("cuda", "cpu"):
        x, alpha = (it.detach().to(device).requires_grad_() for it in given)
        total = tw.sum(tw.logsumexp(tw.layer_norm(_snake(x, alpha)), -1))
        found.append([it.cpu() for it in torch.autograd.grad(total, (x, alpha))])
    return all(map(torch.equal, *found))


def cupy_arrays() -> bool:
    import cupy

    x = np.random.default_rng(0).normal(size=(300, 700)).astype(np.float32)
    alpha = np.linspace(0.5, 2, 300, dtype=np.float32)
    with cupy.cuda.Stream(non_blocking=True):
        y = _snake(cupy.asarray(x)[::-1].T, cupy.asarray(alpha))
        return bool(np.array_equal(y.get(), _snake(x[::-1].T, alpha)))


CHECKS = [
    strides_broadcasting_and_tails,
    tables,
    overlapping_out,
    indices_past_32_bits,
    current_stream_and_no_waiting,
    gradients,
    gradients_through_sums,
    *([cupy_arrays] if importlib.util.find_spec("cupy") else []),
]
