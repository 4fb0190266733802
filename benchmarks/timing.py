"""Timing several contenders in turn, so that all of them meet the same machine."""

import os
import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def fastest_seconds(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 30, calls: int = 1
) -> dict[str, float]:
    """Each one's best time per call. A turn begins with an untimed call, to warm the caches."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            run()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


def use_one_cpu() -> None:
    """Call this before importing JAX, which sizes its thread pools by CPU affinity alone."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} CPUs"
