"""The conditions under which every library is at its best, and none has an unfair lead.

Libraries read their settings as they load, so this file imports none of them.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")

ALL_CPUS = os.sched_getaffinity(0)

# PyTorch's math functions are Intel MKL's, which asks these who made the processor, and runs
# generic code, up to 8 times slower, unless it is Intel.
_ANSWERS_FOR_MKL = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
"""

# ONNX Runtime has no such setting, and keeps its AVX-512 code.
_HELD_TO_AVX2 = {
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "NUMBA_CPU_NAME": "x86-64-v3",
    "NUMBA_CPU_FEATURES": "",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    # From a shared cache Inductor takes loops made for AVX-512, and skips half of the elements.
    "TORCHINDUCTOR_CACHE_DIR": str(Path(__file__).parents[1] / "build" / "inductor-avx2"),
}

_PRINT_ASSEMBLY = """
import numpy, tilewise
print(tilewise.kernel(lambda x: x * x).source(numpy.zeros(4096, "float32")))
"""

# The numbers of two of glibc's settings, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def instruction_set() -> str:
    """What Tilewise's code uses here, TILEWISE_CPU considered. Another process loads it to see."""
    assembly = subprocess.check_output([sys.executable, "-c", _PRINT_ASSEMBLY], text=True)
    return "AVX-512" if "zmm" in assembly else "AVX2" if "ymm" in assembly else "128-bit vectors"


def _put_mkl_on_its_fast_path() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "answers.so")
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=_ANSWERS_FOR_MKL, text=True, check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def keep_freed_memory() -> None:
    """Or a library that makes temporary arrays would be timed on its page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def prepare(cpus: int = 1) -> None:
    """Call this before NumPy, PyTorch or JAX is imported."""
    # JAX keeps its default of 256-bit vectors: with 512 it is no faster, and its atan is wrong.
    if instruction_set() == "AVX2":
        os.environ.update(_HELD_TO_AVX2)
    _put_mkl_on_its_fast_path()
    keep_freed_memory()
    # JAX sizes its thread pools by CPU affinity alone.
    os.sched_setaffinity(0, sorted(ALL_CPUS)[-cpus:])


@contextmanager
def all_cpus() -> Iterator[int]:
    """Lift the limit of one CPU, for this thread and those that it starts. Yields their number."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALL_CPUS)
    try:
        yield len(ALL_CPUS)
    finally:
        os.sched_setaffinity(0, before)


def _start(cpus: int, environment: dict[str, str]) -> None:
    prepare(cpus)
    os.environ.update(environment)


def in_new_process(call: Callable[[], _Result], cpus: int = 1, **environment: str) -> _Result:
    """For a first call, and for libraries that read a setting or count their CPUs as they load."""
    fresh = multiprocessing.get_context("spawn")
    with all_cpus(), ProcessPoolExecutor(1, fresh, _start, (cpus, environment)) as pool:
        return pool.submit(call).result()
