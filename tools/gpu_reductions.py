"""Kernels with reductions that must give the CPU's bits on a GPU, real or emulated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tilewise as tw
from tilewise.ir.dtypes import Array, as_dtype
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.kernel import graph_of

# A real GPU also gets this many times the rows, and rows this many times as long.
_SCALES = ((1, 1), (301, 1), (1, 97))


class Case(NamedTuple):
    function: Callable[..., tuple[Any, ...]]
    dtype: str
    rows: int
    columns: int


CASES = {
    "softmax": Case(lambda x: (tw.softmax(x),), "float32", 7, 700),
    "short rows": Case(lambda x: (tw.log_softmax(x), tw.argmax(x, 1)), "float32", 100, 3),
    "norms in bfloat16": Case(lambda x: (tw.layer_norm(x) + tw.rms_norm(x),), "bfloat16", 5, 130),
    "columns": Case(lambda x: (tw.var(x, 0), tw.sum(tw.sin(x * 1e4), 0)), "float32", 290, 20),
    "integers": Case(lambda x: (x.sum(1), x.min(1), (x > 5).any(0)), "int8", 9, 50),
    "a stencil": Case(lambda x: (np.roll(x, 1, 1)[1:] - x[:-1], x.T.ravel()), "float32", 9, 40),
    "everything": Case(lambda x: (x / tw.std(x), tw.max(x)), "float64", 6, 300),
}


def case_arrays(name: str, rows: int = 1, columns: int = 1) -> list[Array]:
    case = CASES[name]
    noise = np.random.default_rng(0).standard_normal((case.rows * rows, case.columns * columns))
    return [(4 * noise).astype(as_dtype(case.dtype))]


def compare_reductions(name: str) -> list[str]:
    """Where the first GPU differs from the CPU."""
    kernel, failures = tw.kernel(CASES[name].function), []
    for scale in _SCALES:
        arrays = case_arrays(name, *scale)
        pairs = zip(run_on_gpu(graph_of(kernel), arrays), kernel(*arrays), strict=True)
        if any(found.tobytes() != wanted.tobytes() for found, wanted in pairs):
            failures.append(f"reductions, {name}: other bits than the CPU's at {arrays[0].shape}")
    return failures
