"""Compare every op's bits between two systems, through a file. `make windows` uses it.

python -m tools.bits write FILE.npz     # on one
python -m tools.bits compare FILE.npz   # on the other
"""

import sys
from collections.abc import Iterable

import numpy as np

from tilewise.ir.dtypes import DType
from tools.op_matrix import (
    EVERY_DTYPE,
    Batch,
    batches,
    conversion_entries,
    mismatches,
    op_entries,
    operands,
)

_INPUTS_PER_FAMILY = 2**10
_OPS_PER_KERNEL = 8


def write(path: str) -> int:
    saved = {}
    for dtype in EVERY_DTYPE:
        inputs = operands(dtype, _INPUTS_PER_FAMILY)
        saved[dtype.name] = np.stack(inputs).view(np.uint8)
        for batch in _batches(dtype):
            results = (result.view(np.uint8) for result in batch.kernel(*inputs))
            saved.update(zip(batch.labels, results, strict=True))
    np.savez(path, **saved)
    return 0


def compare(path: str) -> int:
    saved, count, failures = np.load(path), 0, []
    for dtype in EVERY_DTYPE:
        inputs = list(saved[dtype.name].view(dtype))
        for batch in _batches(dtype):
            kinds = [result.dtype for result in batch.kernel(*inputs)]
            theirs = [saved[it].view(kind) for it, kind in zip(batch.labels, kinds, strict=True)]
            failures += mismatches(batch, inputs, theirs)
            count += len(theirs)
    print(*failures, f"{count - len(failures)} of {count} ops give the same bits.", sep="\n")
    return int(bool(failures))


def _batches(dtype: DType) -> Iterable[Batch]:
    return batches(dtype, op_entries(dtype) + conversion_entries(dtype), size=_OPS_PER_KERNEL)


if __name__ == "__main__":
    sys.exit({"write": write, "compare": compare}[sys.argv[1]](sys.argv[2]))
