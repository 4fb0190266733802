"""Speed on a GPU, beside PyTorch eager, torch.compile and a copy. `make gpu` runs it."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import tilewise as tw
from benchmarks.timing import fastest_seconds

# 2**28 elements.
SHAPE = (16, 512, 2**15)
_ROUNDS = 20
_LAUNCHES = 200


def _snake(library: Any, x: Any, alpha: Any) -> Any:
    return x + library.sin(alpha * x) ** 2 / alpha


def _torch_snake(x: Any, alpha: Any) -> Any:
    return _snake(torch, x, alpha)


def _torch_softmax(x: Any) -> Any:
    return torch.softmax(x, -1)


def _torch_rms_norm(x: Any) -> Any:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


class Workload(NamedTuple):
    label: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    dtype: Any = torch.float32
    takes_alpha: bool = False
    # The length of a row, for an op along the last axis.
    row: int | None = None


_FAST_SNAKE = tw.kernel(partial(_snake, tw), precision="fast")
WORKLOADS = (
    Workload("sin float32 high", tw.sin, torch.sin),
    Workload("exp float32 high", tw.exp, torch.exp),
    Workload("erf float32 high", tw.erf, torch.erf),
    Workload("Snake float32 fast", _FAST_SNAKE, _torch_snake, torch.float32, True),
    Workload("Snake bfloat16 fast", _FAST_SNAKE, _torch_snake, torch.bfloat16, True),
    *(
        Workload(f"{ours.__name__} {row} {name}", ours, theirs, getattr(torch, name), row=row)
        for ours, theirs in ((tw.softmax, _torch_softmax), (tw.rms_norm, _torch_rms_norm))
        for name in ("float32", "bfloat16")
        for row in (128, 4096, 2**15)
    ),
)


def _median_milliseconds(run: Callable[[], object]) -> float:
    """By CUDA events. Calls queue up behind each other, so the host's time is left out."""
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    run()
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    times: list[float] = [events[n].elapsed_time(events[n + 1]) for n in range(_ROUNDS)]
    return statistics.median(times)


def _arguments(workload: Workload, shape: tuple[int, ...]) -> list[Any]:
    x = (3 * torch.randn(shape, device="cuda")).to(workload.dtype)
    alpha = (0.5 + torch.rand(shape[1], 1, device="cuda")).to(workload.dtype)
    x = x.view(-1, workload.row) if workload.row else x
    return [x, alpha] if workload.takes_alpha else [x]


def _report_throughput(number: int) -> None:
    workload = WORKLOADS[number]
    arguments = _arguments(workload, SHAPE)
    x = arguments[0]
    # Or one function at several shapes would reach the limit on compiling it again.
    torch.compiler.reset()
    peers = {
        "copy": partial(torch.empty_like(x).copy_, x),
        "eager": partial(workload.theirs, *arguments),
        "torch.compile": partial(torch.compile(workload.theirs, dynamic=False), *arguments),
    }
    ours = _median_milliseconds(partial(workload.ours, *arguments))
    ratios = [f"{_median_milliseconds(run) / ours:.2f}x {name}" for name, run in peers.items()]
    bandwidth = 2 * x.nbytes / ours / 1e6
    print(f"{workload.label:24} {ours:6.3f} ms {bandwidth:5.0f} GB/s  {'  '.join(ratios)}")


def _report_launch(number: int) -> None:
    workload = WORKLOADS[number]
    arguments = _arguments(workload, (1, 4, 64))
    contenders = {
        "ours": partial(workload.ours, *arguments),
        "theirs": partial(workload.theirs, *arguments),
    }
    ours, theirs = fastest_seconds(contenders, calls=_LAUNCHES).values()
    torch.cuda.synchronize()
    print(f"{workload.label:20} {ours * 1e6:5.1f} us, {ours / theirs:.2f} times PyTorch eager's")


def _report_device() -> None:
    print(f"\nSpeed on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}, at {SHAPE}.")
    print("A ratio above 1 means that Tilewise is faster.")


def steps() -> Iterator[tuple[str, Callable[..., None], tuple[Any, ...]]]:
    """Each step's name, function and arguments. Any of them can run in a process of its own."""
    yield "naming the GPU", _report_device, ()
    for number, workload in enumerate(WORKLOADS):
        yield workload.label, _report_throughput, (number,)
    yield "heading", print, ("\nThe host's time for one call on 256 elements:",)
    for number in (0, 3):
        yield WORKLOADS[number].label, _report_launch, (number,)


if __name__ == "__main__":
    for _, function, arguments in steps():
        function(*arguments)
