"""`make gpu`: on a GPU, check that every op gives the CPU's bits, and then measure speed.

It installs nothing. The Python that runs it needs NumPy, ml_dtypes, llvmlite, SciPy, cuda-bindings
and a CUDA build of PyTorch. The exit status is 1 if a check failed, and 2 if there is no GPU.
"""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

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


def _compare_all(jobs: Sequence[tuple[int, int]]) -> int:
    """How many passed."""
    passed = 0
    with Worker(_MOST_SECONDS) as worker:
        for job in jobs:
            [label] = _kernels(EVERY_DTYPE[job[0]])[job[1]].labels
            passed += _show(attempt(worker, label, compare, job))
    return passed


def _show(failures: Sequence[str]) -> bool:
    for line in failures:
        print(line)
    return not failures


def _check_bits() -> bool:
    jobs = [(n, k) for n, dtype in enumerate(EVERY_DTYPE) for k in range(len(_kernels(dtype)))]
    workers = min(tw.get_num_threads(), _MOST_WORKERS)
    with ThreadPoolExecutor(workers) as pool:
        passed = sum(pool.map(_compare_all, (jobs[first::workers] for first in range(workers))))
    print(f"{passed} of {len(jobs)} kernels give the CPU's bits.")
    with Worker(_MOST_SECONDS) as worker:
        folded = sum(_show(attempt(worker, it, compare_reductions, it)) for it in CASES)
    print(f"{folded} of {len(CASES)} kernels with reductions do.")
    return passed == len(jobs) and folded == len(CASES)


def _run_check(check: Callable[[], bool]) -> list[str]:
    label = check.__name__.replace("_", " ")
    if not check():
        return [f"{label}: FAILED"]
    print(f"{label}: ok")
    return []


def _check_arrays_and_time() -> bool:
    # Imported late, so that the workers for the bits don't each load PyTorch.
    from benchmarks import gpu as benchmark
    from tools.gpu_array_checks import CHECKS

    with Worker(_MOST_SECONDS) as worker:
        passed = [_show(attempt(worker, it.__name__, _run_check, it)) for it in CHECKS]
        for label, function, arguments in benchmark.steps():
            passed.append(_show(attempt(worker, label, function, *arguments)))
    return all(passed)


def main() -> int:
    started = time.monotonic()
    try:
        open_device(0)
    except tw.TilewiseError as error:
        print(error, file=sys.stderr)
        return 2
    passed = _check_bits()
    print(f"{time.monotonic() - started:.0f} s so far.")
    passed &= _check_arrays_and_time()
    print(
        f"\nChecks {'passed' if passed else 'FAILED'}. It took {time.monotonic() - started:.0f} s."
    )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
