"""What the benchmarks of torch.compile's back end share: the peers, and the table beside them."""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks.conditions import all_cpus
from benchmarks.report import Table
from benchmarks.timing import Options

_TITLES = {"eager": "eager", "inductor": "Inductor", "fused": "`fused=True`"}


def contenders(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """A function each, or one back end's guards would be tried on the other's calls."""
    return {
        "eager": function,
        "ours": torch.compile(lambda *args, **named: function(*args, **named), backend="tilewise"),
        "inductor": torch.compile(lambda *args, **named: function(*args, **named)),
    }


def beside_peers(
    caption: str,
    heading: str,
    cases: Mapping[str, Callable[[], dict[str, float]]],
    options: Options,
) -> Table:
    """Each case gives the contenders' seconds, on as many threads as PyTorch has."""
    rows, headings = [[name] for name in cases], [heading]
    means = ["geometric mean, against the faster of eager and Inductor"]
    with all_cpus() as cpus:
        for threads in sorted({1} if options.quick else {1, cpus}):
            torch.set_num_threads(threads)
            label = "1 thread" if threads == 1 else f"{threads} threads"
            ratios = []
            for name, measure in cases.items():
                torch.compiler.reset()
                torch.manual_seed(0)
                seconds = measure()
                ours = seconds.pop("ours")
                ratios.append({peer: theirs / ours for peer, theirs in seconds.items()})
                print(f"{name}, {label}: {ours * 1e3:.3f} ms", _cells(ratios[-1]), flush=True)
            peers = [peer for peer in _TITLES if any(peer in found for found in ratios)]
            for row, found in zip(rows, ratios, strict=True):
                row += [_cells(found).get(peer, "") for peer in peers]
            headings += [f"{_TITLES[peer]}, {label}" for peer in peers]
            least = [min(found["eager"], found["inductor"]) for found in ratios]
            means += ["", f"{statistics.geometric_mean(least):.2f}", *[""] * len(peers[2:])]
    torch.set_num_threads(1)
    return Table(caption, headings, [*rows, means])


def _cells(ratios: Mapping[str, float]) -> dict[str, str]:
    return {peer: f"{ratio:.2f}" for peer, ratio in ratios.items()}
