"""`make gpu`: on a GPU, check that every op gives the CPU's bits, and then measure speed.

It installs nothing. The Python that runs it needs NumPy, ml_dtypes, llvmlite, SciPy, cuda-bindings
and a CUDA build of PyTorch. The exit status is 1 if a check failed, and 2 if there is no GPU.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np

import tilewise as tw
from tilewise.ir.dtypes import BOOL, Array, DType
from tilewise.runtime.cuda.driver import open_device
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.verify.samples import every_value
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
    return mismatches(batch, inputs, run_on_gpu(batch.kernel, inputs))


def _check_bits() -> bool:
    jobs = [(n, k) for n, dtype in enumerate(EVERY_DTYPE) for k in range(len(_kernels(dtype)))]
    workers = min(tw.get_num_threads(), _MOST_WORKERS)
    # A forked child can't use its parent's CUDA context.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, tw.set_num_threads, (1,)) as pool:
        failures = [line for lines in pool.map(compare, jobs, chunksize=8) for line in lines]
    for line in failures:
        print(line)
    print(f"{len(jobs) - len(failures)} of {len(jobs)} kernels give the CPU's bits.")
    return not failures


def main() -> int:
    started = time.monotonic()
    try:
        open_device(0)
    except tw.TilewiseError as error:
        print(error, file=sys.stderr)
        return 2
    passed = _check_bits()
    print(f"{time.monotonic() - started:.0f} s so far.")

    # Imported late, so that the workers above don't each load PyTorch.
    from benchmarks import gpu as benchmark
    from tools.gpu_array_checks import CHECKS

    for check in CHECKS:
        held = check()
        print(f"{check.__name__.replace('_', ' ')}: {'ok' if held else 'FAILED'}")
        passed &= held
    benchmark.main()
    print(
        f"\nChecks {'passed' if passed else 'FAILED'}. It took {time.monotonic() - started:.0f} s."
    )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
