"""The PTX, read as text and judged by NVIDIA's assembler."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tests.op_selection import chosen_entries
from tilewise.codegen.cuda.launches import plan_launches
from tilewise.codegen.cuda.ptx import ptx_source
from tilewise.ir.dtypes import BFLOAT16, FLOAT32
from tilewise.runtime.arguments import host_layout
from tilewise.runtime.graph_kernel import traced_function_of
from tilewise.runtime.kernel import graph_of
from tilewise.schedule.pipeline import GPU, Operands, schedule
from tools.op_matrix import EVERY_DTYPE, batches

_FROM_PIP = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
PTXAS = next(_FROM_PIP, None) or shutil.which("ptxas")
needs_ptxas = pytest.mark.skipif(not PTXAS, reason="needs ptxas: pip install nvidia-cuda-nvcc")

X = np.zeros((4, 8, 1024), np.float32)
ALPHA = np.ones((8, 1), np.float32)


@tw.kernel(precision="fast")
def snake(x, alpha):
    return x + tw.sin(alpha * x) ** 2 / alpha


def assert_is_ieee(ptx):
    assert not re.search(r"\.(approx|ftz|full|sat)\b", ptx)
    # ptxas may contract a multiply and an add only when they name no rounding.
    assert not re.search(r"\b(add|sub|mul|mad|div|rcp|sqrt)\.f(16|32|64)", ptx)


def assert_assembles_without_spills(ptx, folder):
    (folder / "kernel.ptx").write_text(ptx)
    for architecture in ("sm_80", "sm_90"):
        command = [PTXAS, "--verbose", "--warning-as-error", f"-arch={architecture}", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", done.stderr)
        assert len(sizes) >= 3 * ptx.count(".entry")
        assert set(sizes) == {"0"}, done.stderr


def launches_of(kernel, *arrays):
    operands = Operands(list(map(host_layout, arrays)), [0] * len(arrays))
    return plan_launches(schedule(traced_function_of(graph_of(kernel), arrays), operands, GPU), ())


@pytest.mark.parametrize("dtype", EVERY_DTYPE, ids=str)
def test_ops_use_only_ieee_instructions_and_assemble_without_spills(dtype, tmp_path):
    x = np.zeros(4096, dtype)
    kernels = [batch.kernel for batch in batches(dtype, chosen_entries(dtype, FLOAT32), size=1)]
    ptx = ptx_source([one.variant for kernel in kernels for one in launches_of(kernel, x, x, x)])
    assert_is_ieee(ptx)
    if not PTXAS:
        pytest.skip("needs ptxas: pip install nvidia-cuda-nvcc")
    assert_assembles_without_spills(ptx, tmp_path)


@needs_ptxas
def test_every_way_to_read_an_operand_assembles_without_spills(tmp_path):
    def mixed(dense, row, repeated, scattered, uniform, value, codes):
        return dense * row + repeated / scattered - uniform, tw.exp(codes) * value + dense

    arguments = (X, X[0, 0], ALPHA, np.zeros((1024, 8), "f").T, X[0, 0, :1], 0.5, X.astype("u1"))
    assert_assembles_without_spills(tw.kernel(mixed).source(*arguments, target="cuda"), tmp_path)
    for dtype in (np.float32, BFLOAT16):
        ptx = snake.source(X.astype(dtype), ALPHA.astype(dtype), target="cuda")
        assert_assembles_without_spills(ptx, tmp_path)


def test_a_product_and_a_sum_are_not_contracted():
    ptx = tw.kernel(lambda a, b, c: a * b + c).source(X, X, X, target="cuda")
    assert "mul.rn.f32" in ptx and "add.rn.f32" in ptx and "fma" not in ptx


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", BFLOAT16, "int8"], ids=str)
def test_aligned_arrays_move_16_bytes_at_a_time(dtype):
    x = X.astype(dtype)
    ptx = tw.kernel(lambda a, b: a * b).source(x, x[0, 0], target="cuda")
    wide = r"\.global\.(?:v4\.[bu]32|v2\.[bu]64)"
    assert len(re.findall(f"ld{wide}", ptx)) == 2 * len(re.findall(f"st{wide}", ptx)) > 0


def test_an_8_bit_chain_is_a_table_in_shared_memory():
    def chain(q, scale):
        return tw.quantize(tw.sin(tw.dequantize(q, scale, 3)), scale, 128, "uint8")

    ptx = tw.kernel(chain).source(X.astype("u1"), 0.1, target="cuda")
    before, after = ptx.split(".entry")[1].split("bar.sync")
    assert "st.shared" in before and "fma.rn" in before
    assert "ld.shared" in after and ".f32" not in after.split("ret;")[0]


def test_float64_transcendentals_call_no_library_and_hold_their_tables():
    ptx = tw.kernel(tw.sin).source(X.astype("f8"), target="cuda")
    assert "fma.rn.f64" in ptx and "ld.global.nc" in ptx and ".extern" not in ptx


def test_too_many_arrays_for_the_parameter_block_are_refused():
    with pytest.raises(tw.UnsupportedError, match="Split it"):
        tw.kernel(lambda *terms: sum(terms)).source(*[X] * 520, target="cuda")
