"""Timing several contenders in turn, so that all of them meet the same machine."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm


class Options(NamedTuple):
    """What the command line narrows a run to. The defaults are the full run."""

    ops: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    log2_size: int | None = None
    quick: bool = False

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.ops or name in self.ops]

    def size(self, log2_default: int) -> int:
        return 2 ** (log2_default if self.log2_size is None else self.log2_size)

    def rounds(self, full: int) -> int:
        return max(full // 5, 2) if self.quick else full

    @property
    def precision(self) -> str:
        """For a section that times only one."""
        return self.precisions[0] if self.precisions else "high"


def fastest_seconds(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 30,
    calls: int = 1,
    tries: int = 1,
    warming_seconds: float = 0,
) -> dict[str, float]:
    """Each one's best time per call. A turn begins with an untimed call, to warm the caches.

    Arrays of megabytes take several calls to settle in the last level, so give those more `tries`.
    One library's threads spin for a while after its turn, so on all cores give `warming_seconds`.
    """
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            warm = time.perf_counter() + warming_seconds
            run()
            while time.perf_counter() < warm:
                run()
            for _ in range(tries):
                start = time.perf_counter()
                for _ in range(calls):
                    run()
                best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


def peak_memory() -> int:
    """The most bytes that this process has held."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def hardware() -> str:
    """A virtual machine may hide the model's number, so LLVM's name for the core is added."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    model = names[0] if names else platform.machine()
    return f"{model} ({llvm.get_host_cpu_name()}, {os.cpu_count()} CPUs)"
