"""`make gpu`: on a GPU, check that every op gives the CPU's bits, and then measure speed.

Arguments name the parts to run, of bits, reductions, arrays, triton and speed.
The default is all.

It installs nothing. The Python that runs it needs NumPy, ml_dtypes, llvmlite, SciPy, cuda-bindings
and a CUDA build of PyTorch. The exit status is 1 if a check failed, and 2 if none could run.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import tilewise as tw
from tilewise.ir.dtypes import BOOL, Array, DType
from tilewise.runtime.cuda.driver import open_device
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.kernel import graph_of
from tilewise.verify.samples import every_value
from tools.gpu_reductions import CASES, compare_reductions
from tools.isolation import Failed, Worker
from tools.op_matrix import (
    EVERY_DTYPE,
    Batch,
    batches,
    conversion_entries,
    mismatches,
    op_entries,
    operands,
)

# Compiling takes most of the time. Each worker costs a CUDA context.
_MOST_WORKERS = 12
_INPUTS_PER_FAMILY = 2**14
# Far more than one kernel takes, or one torch.compile.
_MOST_SECONDS = 180

# A label, a function that returns a line for each failure, and its arguments.
Job: TypeAlias = tuple[str, Callable[..., Any], tuple[Any, ...]]


@cache
def _kernels(dtype: DType) -> list[Batch]:
    return list(batches(dtype, op_entries(dtype) + conversion_entries(dtype), size=1))


@cache
def _inputs(dtype: DType) -> list[Array]:
    """The first operand of a narrow dtype also takes every value."""
    arrays = operands(dtype, _INPUTS_PER_FAMILY)
    if dtype.itemsize > 2 or dtype == BOOL:
        return arrays
    values = every_value(dtype)
    extras = [values, *(array[-len(values) :] for array in arrays[1:])]
    return [np.concatenate(pair) for pair in zip(arrays, extras, strict=True)]


def compare(job: tuple[int, int]) -> list[str]:
    """Where one kernel of one dtype, each given by its number, differs between GPU and CPU."""
    dtype = EVERY_DTYPE[job[0]]
    batch, inputs = _kernels(dtype)[job[1]], _inputs(dtype)
    return mismatches(batch, inputs, run_on_gpu(graph_of(batch.kernel), inputs))


def attempt(worker: Worker, label: str, function: Callable[..., Any], *arguments: Any) -> list[str]:
    """The function's own lines, or one that names what failed."""
    try:
        return worker.call(function, *arguments) or []
    except Failed as error:
        return [f"{label}: FAILED. {error}"]


def _show(failures: Sequence[str]) -> bool:
    for line in failures:
        print(line)
    return not failures


def count_passes(jobs: Sequence[Job], most_workers: int) -> int:
    """Each worker takes the next job once it is free. With one worker, they run in order."""
    waiting = deque(jobs)

    def work(_: int) -> int:
        passed = 0
        with Worker(_MOST_SECONDS) as worker, suppress(IndexError):
            while True:
                label, function, arguments = waiting.popleft()
                passed += _show(attempt(worker, label, function, *arguments))
        return passed

    workers = min(most_workers, tw.get_num_threads())
    with ThreadPoolExecutor(workers) as pool:
        return sum(pool.map(work, range(workers)))


def _bits_jobs() -> list[Job]:
    return [
        (batch.labels[0], compare, ((number, place),))
        for number, dtype in enumerate(EVERY_DTYPE)
        for place, batch in enumerate(_kernels(dtype))
    ]


def _reductions_jobs() -> list[Job]:
    return [(name, compare_reductions, (name,)) for name in CASES]


def _run_check(check: Callable[[], bool]) -> list[str]:
    return [] if check() else [f"{check.__name__}: FAILED"]


def _arrays_jobs() -> list[Job]:
    # Imported late, so that the workers for the bits don't each load PyTorch.
    from tools.gpu_array_checks import CHECKS

    return [(check.__name__, _run_check, (check,)) for check in CHECKS]


def _check_triton() -> list[str]:
    from tools import triton_check

    return triton_check.faults("gpu", is_sample=True)


def _triton_jobs() -> list[Job]:
    return [("exported Triton", _check_triton, ())]


def _speed_jobs() -> list[Job]:
    from benchmarks.gpu import steps

    return list(steps())


class Part(NamedTuple):
    jobs: Callable[[], list[Job]]
    most_workers: int
    summary: str


_CHECKS = {
    "bits": Part(_bits_jobs, _MOST_WORKERS, "kernels give the CPU's bits"),
    "reductions": Part(_reductions_jobs, 4, "kernels with reductions give the CPU's bits"),
    "arrays": Part(_arrays_jobs, 2, "checks on PyTorch's and CuPy's arrays hold"),
    "triton": Part(_triton_jobs, 1, "checks of exported Triton files hold"),
}
_PARTS = {**_CHECKS, "speed": Part(_speed_jobs, 1, "steps of the benchmark ran")}


def _run_part(name: str) -> bool:
    started, part = time.monotonic(), _PARTS[name]
    jobs = part.jobs()
    passed = count_passes(jobs, part.most_workers)
    print(f"{name}: {passed} of {len(jobs)} {part.summary}, in {time.monotonic() - started:.0f} s.")
    return passed == len(jobs)


def main(names: Sequence[str] = ()) -> int:
    started = time.monotonic()
    if unknown := [name for name in names if name not in _PARTS]:
        print(f"There is no part {unknown[0]!r}. Use any of: {' '.join(_PARTS)}.", file=sys.stderr)
        return 2
    try:
        open_device(0)
    except tw.TilewiseError as error:
        print(error, file=sys.stderr)
        return 2
    chosen = names or list(_PARTS)
    with ThreadPoolExecutor(len(_CHECKS)) as pool:
        passed = all(list(pool.map(_run_part, [name for name in _CHECKS if name in chosen])))
    # Only now, so that it has the GPU and the processors to itself.
    if "speed" in chosen:
        passed &= _run_part("speed")
    print(
        f"\nChecks {'passed' if passed else 'FAILED'}. It took {time.monotonic() - started:.0f} s."
    )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
