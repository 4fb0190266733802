"""Exported objects, linked into C programs, against the kernels that they came from."""

import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tests.c_programs import ARM, NATIVE, Call, run_calls, symbols
from tests.numbers import assert_same_bits
from tests.op_selection import chosen_entries
from tilewise.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tools.op_matrix import EVERY_DTYPE, batches, mismatches, operands

EXAMPLES = Path(__file__).parents[2] / "examples"
RANDOM = np.random.default_rng(3)
on_both = pytest.mark.parametrize("toolchain", [NATIVE, ARM])


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def snake(x, alpha):
    return x + tw.sin(alpha * x) ** 2 / alpha


def assert_ops_agree(toolchain, folder, dtypes, complete):
    cases, calls = [], []
    for dtype in dtypes:
        inputs = operands(dtype, 40)
        for batch in batches(dtype, chosen_entries(dtype, *complete)):
            name = f"batch{len(calls)}"
            path, _ = batch.kernel.export(
                *inputs, target=toolchain.target, directory=folder, name=name
            )
            defined, needed = symbols(path)
            assert defined == {name} and needed <= {"memcpy", "memset"}, batch.labels
            cases.append((batch, inputs))
            calls.append(Call(name, inputs, batch.kernel(*inputs)))
    for (batch, inputs), results in zip(cases, run_calls(toolchain, folder, calls), strict=True):
        assert mismatches(batch, inputs, results) == []


@pytest.mark.parametrize("toolchain", [ARM])
@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, FLOAT16, BFLOAT16], ids=str)
def test_every_op_and_precision_gives_the_same_bits_on_arm(toolchain, dtype, tmp_path):
    assert_ops_agree(toolchain, tmp_path, [dtype], complete=[dtype])


@on_both
def test_a_signalling_nan_does_not_hide_the_comparison_beside_it(toolchain, tmp_path):
    def tests(a, b):
        return (a < 1) | (b < 1), ~(a > 2) & ~(b > 2), tw.where(a <= -1, True, b <= -1)

    nan = np.full(70, 0x7F800001, np.uint32).view(np.float32)
    others = np.linspace(-5, 5, 70, dtype=np.float32)
    tw.kernel(tests).export(nan, others, target=toolchain.target, directory=tmp_path)
    with np.errstate(invalid="ignore"):
        wanted = others < 1, ~(others > 2), others <= -1
    [found] = run_calls(toolchain, tmp_path, [Call("tests", [nan, others], wanted)])
    np.testing.assert_array_equal(found, wanted)


@on_both
def test_ops_in_other_dtypes_give_the_same_bits_and_need_no_libm(toolchain, tmp_path):
    dtypes = EVERY_DTYPE if toolchain.target == "cpu" else EVERY_DTYPE[3:]
    assert_ops_agree(toolchain, tmp_path, dtypes, complete=[])


@on_both
def test_any_count_and_broadcasting_in_one_program(toolchain, tmp_path):
    kernel, calls = tw.kernel(snake), []

    def export(name, examples, *runs):
        kernel.export(*examples, target=toolchain.target, directory=tmp_path, name=name)
        for run in runs:
            calls.append(Call(name, list(map(np.asarray, run)), [np.asarray(kernel(*run))]))

    counts = (0, 1, 3, 4, 31, 32, 33, 1000)
    export("same", (normal(1), normal(1)), *((normal(n), normal(n)) for n in counts))
    export("scalar", (normal(9), 0.1), (normal(77), 0.3))
    export("single", (normal(9), normal(1)), (normal(77), normal(1)))
    export("scalars", (np.float32(1), np.float32(1)), (normal(5), normal(5)))
    batch_of_two = (normal(2, 3, 37), normal(3, 1))
    export("channels", (normal(1, 3, 37), normal(3, 1)), batch_of_two)
    export("last_axis", (normal(5, 3), normal(3)), (normal(50, 3), normal(3)))
    export("outer", (normal(4, 1, 9), normal(6, 1)), (normal(4, 1, 9), normal(6, 1)))
    for call, [result] in zip(calls, run_calls(toolchain, tmp_path, calls), strict=True):
        assert_same_bits(result, call.outputs[0])


@on_both
@pytest.mark.parametrize(("channels", "loops"), [(6, 3), (5000, 1)], ids=["small", "too large"])
def test_work_on_broadcast_inputs_is_hoisted_onto_the_stack(toolchain, tmp_path, channels, loops):
    @tw.kernel
    def scaled(x, alpha, beta):
        return x * tw.exp(tw.sin(alpha) + beta) + tw.tanh(alpha)

    example = normal(1, channels, 5, 7), normal(channels, 1, 1), normal(5, 1)
    path, _ = scaled.export(*example, target=toolchain.target, directory=tmp_path)
    assert path.read_bytes().count(b"_loop\0") == loops
    batch = [normal(3, channels, 5, 7), *example[1:]]
    [[result]] = run_calls(toolchain, tmp_path, [Call("scaled", batch, [scaled(*batch)])])
    assert_same_bits(result, scaled(*batch))


@on_both
def test_bytes_of_no_rank_are_not_taken_for_a_scalar(toolchain, tmp_path):
    kernel = tw.kernel(lambda q, scale: tw.sin(tw.dequantize(q, scale, 3)))
    examples = np.uint8(1), np.float32(1)
    kernel.export(*examples, target=toolchain.target, directory=tmp_path, name="single")
    run = [np.arange(40, dtype=np.uint8), normal(40)]
    [[result]] = run_calls(toolchain, tmp_path, [Call("single", run, [kernel(*run)])])
    assert_same_bits(result, kernel(*run))


@on_both
def test_tables_follow_the_scalars_of_each_call(toolchain, tmp_path):
    @tw.kernel
    def chain(q, unused, scale):
        y = tw.tanh(tw.dequantize(q, scale, 3))
        return tw.quantize(y, 0.01, 3, "int8"), y, y > 0.5

    q = np.arange(1000).astype(np.uint8)
    chain.export(q, q[:7], 0.5, target=toolchain.target, directory=tmp_path)
    calls = [Call("chain", [q, None, np.array(it)], chain(q, q, it)) for it in (0.02, 0.3)]
    for call, results in zip(calls, run_calls(toolchain, tmp_path, calls), strict=True):
        for result, expected in zip(results, call.outputs, strict=True):
            assert np.array_equal(result, expected)


@on_both
def test_float64_transcendentals_give_the_same_bits_and_need_no_libm(toolchain, tmp_path):
    """Huge angles and the logarithm in pow read tables that the object holds."""
    kernel = tw.kernel(lambda x, y: (tw.sin(x), tw.pow(abs(x), y)))
    x, y = normal(99).astype("f8") * np.logspace(-20, 300, 99), normal(99).astype("f8")
    path, _ = kernel.export(x, y, target=toolchain.target, directory=tmp_path, name="both")
    assert symbols(path)[1] <= {"memcpy", "memset"}
    [results] = run_calls(toolchain, tmp_path, [Call("both", [x, y], kernel(x, y))])
    for result, expected in zip(results, kernel(x, y), strict=True):
        assert_same_bits(result, expected)


@on_both
def test_the_c_example_prints_what_python_computes(toolchain, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["export_snake.py", str(tmp_path), toolchain.target])
    runpy.run_path(EXAMPLES / "export_snake.py", run_name="__main__")
    printed = toolchain.run(tmp_path, EXAMPLES / "call_snake.c", tmp_path / "snake.o")
    values = np.array([line.split()[-1] for line in printed.splitlines()], np.float32)
    x, alpha = np.arange(-2, 3, dtype=np.float32), np.array([[0.5], [2]], np.float32)
    assert_same_bits(values, tw.kernel(snake)(x, alpha).ravel())


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_header_works_in_cxx_with_awkward_names(tmp_path):
    kernel = tw.kernel(lambda new, I, errno, size_t, count, é: new + I + errno + size_t + count + é)  # noqa: E741
    arrays = [np.ones(2, it) for it in ("f4", "f2", "u1", "i8", "?", "f8")]
    _, header = kernel.export(*arrays, directory=tmp_path)
    assert (
        "void lambda_kernel(const float *new_1, const uint16_t *i, const uint8_t *errno_1, "
        "const int64_t *size_t_1, const bool *count_1, const double *tensor, double *out, "
        "size_t count);"
    ) in header.read_text()
    command = ["c++", "-fsyntax-only", "-Werror", "-include", "cerrno", "-x", "c++", "-"]
    subprocess.run(command, input=f'#include "{header}"\n' * 2, text=True, check=True)


def test_results_of_two_shapes_are_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(tw.UnsupportedError, match="one count"):
        tw.kernel(lambda a, b: (a + b, -b)).export(normal(2, 3), normal(3), directory=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_an_empty_example_is_refused(tmp_path):
    with pytest.raises(ValueError, match="empty"):
        tw.kernel(snake).export(normal(0), 1.0, directory=tmp_path)
