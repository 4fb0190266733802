"""Exported objects with reductions, slices, gathers and scans."""

import numpy as np
import pytest

import tilewise as tw
from examples.tile_kernels import CASES
from tests.c_programs import ARM, NATIVE, Call, run_calls, symbols
from tests.numbers import assert_same_bits
from tests.numpy_programs import random_program

on_both = pytest.mark.parametrize("toolchain", [NATIVE, ARM])


def exported(function, name, examples, run, toolchain, folder):
    kernel = tw.kernel(function, precision="high")
    path, header = kernel.export(*examples, target=toolchain.target, directory=folder, name=name)
    assert symbols(path)[1] <= {"memcpy", "memset"}
    results = kernel(*run)
    outputs = [np.asarray(one) for one in (results if isinstance(results, tuple) else [results])]
    return Call(name, list(run), outputs, "void *workspace" in header.read_text())


def assert_as_on_the_cpu(toolchain, folder, calls):
    for call, results in zip(calls, run_calls(toolchain, folder, calls), strict=True):
        for found, wanted in zip(results, call.outputs, strict=True):
            assert_same_bits(found, wanted)


@on_both
def test_tile_kernels_in_batches(toolchain, tmp_path):
    calls = [
        exported(function, f"f_{name}", make(rows=2), make(rows=6), toolchain, tmp_path)
        for name, (function, make) in CASES.items()
    ]
    assert_as_on_the_cpu(toolchain, tmp_path, calls)


@on_both
def test_random_programs(toolchain, tmp_path):
    programs = [random_program(seed, mixed=seed % 2) for seed in range(12)]
    calls = [
        exported(program, f"program{number}", arrays, arrays, toolchain, tmp_path)
        for number, (program, arrays) in enumerate(programs)
        if np.size(program(*arrays)[0])
    ]
    assert_as_on_the_cpu(toolchain, tmp_path, calls)


@on_both
def test_a_square_example_keeps_its_weights_out_of_the_batch(toolchain, tmp_path):
    x, weight = np.random.default_rng(0).random((24, 8), "f4"), np.arange(8, dtype="f4")
    given = (x[:8], weight), (x, weight)
    call = exported(lambda x, w: tw.rms_norm(x, w), "norm", *given, toolchain, tmp_path)
    assert_as_on_the_cpu(toolchain, tmp_path, [call])


@on_both
def test_large_temporaries_take_a_workspace(toolchain, tmp_path):
    x = [np.random.default_rng(0).random((300, 5000), "f4")]
    call = exported(lambda x: x.cumsum(1)[:, ::7] - x.sum(0)[::7], "big", x, x, toolchain, tmp_path)
    assert call.has_workspace
    assert_as_on_the_cpu(toolchain, tmp_path, [call])


@on_both
def test_an_index_out_of_range_is_clamped(toolchain, tmp_path):
    table, indices = np.arange(10.0), np.array([3, -1, 10, 2**40, -11, -(2**63)])
    kernel = tw.kernel(lambda table, indices: table[indices])
    _, header = kernel.export(table, indices, target=toolchain.target, directory=tmp_path, name="f")
    assert "clamped" in header.read_text()
    wanted = np.array([3.0, 9, 9, 9, 0, 0])
    assert_as_on_the_cpu(toolchain, tmp_path, [Call("f", [table, indices], [wanted])])


@on_both
def test_a_table_as_long_as_the_result_is_not_batched(toolchain, tmp_path):
    x, xp = np.random.default_rng(0).random(15), np.linspace(0, 1, 5)
    given = (x[:5], xp, xp**2), (x, xp, xp**2)
    call = exported(lambda x, a, b: np.interp(x, a, b), "curve", *given, toolchain, tmp_path)
    assert_as_on_the_cpu(toolchain, tmp_path, [call])
