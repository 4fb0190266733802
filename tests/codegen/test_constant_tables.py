"""A constant table gives the entry that the index names, in registers or in memory."""

import numpy as np
import pytest

from tests.loop_code import loop_text, run_loop
from tilewise.codegen.cpu.width import Width
from tilewise.codegen.llvm.codegen import assembly
from tilewise.codegen.llvm.machine import Machine, host
from tilewise.ir.dtypes import FLOAT32, FLOAT64, signed_like
from tilewise.ops.numerics.value import pick, pick_row, subroutine

AVX512 = Machine("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx2,+avx512f,+avx512bw")
NEON = Machine("aarch64-unknown-linux-gnu", "cortex-a53", "+neon")


def module_text(entries, dtype, machine, lanes):
    """Entries with several columns give one hexadecimal digit each."""

    def read(index):
        if entries.ndim == 1:
            return pick(index, list(entries), dtype)
        return sum(it * 16**n for n, it in enumerate(pick_row(index, entries.tolist(), dtype)))

    graph = subroutine(read, signed_like(dtype))
    return loop_text(graph, machine, Width(lanes, 1))


def picked(entries, index, dtype, lanes):
    out = np.empty(len(index), dtype)
    run_loop(module_text(entries, dtype, host(), lanes), host(), (index, out))
    return out


@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_the_low_bits_of_any_index_pick_the_entry(dtype, lanes):
    random = np.random.default_rng(0)
    limits = np.iinfo(signed_like(dtype))
    index = random.integers(limits.min, limits.max, 1001, limits.dtype)
    for count in (2, 4, 8, 16, 32, 64, 128):
        entries = random.normal(size=count).astype(dtype)
        assert np.array_equal(picked(entries, index, dtype, lanes), entries[index % count])


@pytest.mark.parametrize("lanes", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_row_gives_each_of_its_columns(dtype, lanes):
    random = np.random.default_rng(0)
    index = random.integers(-999, 999, 1001, signed_like(dtype))
    for count in (8, 128):
        rows = random.integers(16, size=(count, 5))
        expected = rows[index % count] @ 16 ** np.arange(5)
        assert np.array_equal(picked(rows, index, dtype, lanes), expected)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize(
    ("machine", "size", "permute"),
    [(AVX512, 64, "vperm"), (AVX512, 256, "vperm"), (NEON, 16, "tbl"), (NEON, 64, "tbl")],
)
def test_small_tables_are_permuted_in_registers(machine, size, permute, dtype):
    entries = np.random.default_rng(0).normal(size=size // dtype.itemsize)
    code = assembly(module_text(entries, dtype, machine, 16), machine)
    assert permute in code and "tilewise_table" not in code
