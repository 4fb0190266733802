"""The hot loop really is vector code, as wide as the machine's registers."""

import re

import numpy as np
import pytest

import tilewise as tw
from tilewise.backends.cpu.loop import loop_module
from tilewise.backends.llvm.codegen import assembly
from tilewise.backends.llvm.machine import CORTEX_A53, X86_64_V3, Machine
from tilewise.runtime.cpu.call import HostCall

AVX512 = Machine(X86_64_V3.triple, "x86-64-v4", "+avx2,+f16c,+avx512bw")


def hot_loop(kernel, machine, *arguments):
    [launch] = HostCall(kernel._signature_for(arguments), arguments, None).launches
    text = assembly(loop_module(launch.graph, launch.traversal.modes, machine).text(), machine)
    loops = re.findall(
        r"^tilewise_(?:vectors|steps):.*?^\.Lfunc_end", text, re.DOTALL | re.MULTILINE
    )
    return loops[-1]


@pytest.mark.parametrize("precision", ["fast", "high", "exact"])
@pytest.mark.parametrize(
    ("machine", "vector_fma", "scalar_math"),
    [
        (X86_64_V3, r"vfmadd\d+p[sd]\s.*%ymm", r"\bv(fn?m\w+|mul|add|sub|div)s[sd]\b"),
        (AVX512, r"vfmadd\d+p[sd]\s.*%zmm", r"\bv(fn?m\w+|mul|add|sub|div)s[sd]\b"),
        (CORTEX_A53, r"fmla\s+v\d+\.(4s|2d)", r"\bf(madd|mul|add|sub|div)\s+[sd]\d"),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_transcendentals_are_vector_instructions(machine, vector_fma, scalar_math, precision):
    kernel = tw.kernel(lambda x: tw.sin(x) + tw.exp(x), precision=precision)
    code = hot_loop(kernel, machine, np.zeros(100, np.float32))
    assert len(re.findall(vector_fma, code)) >= 20
    assert not re.search(scalar_math, code)


@pytest.mark.parametrize(("machine", "shuffle"), [(X86_64_V3, "vpshufb"), (CORTEX_A53, "tbx")])
def test_a_chain_on_bytes_is_shuffles_and_no_arithmetic(machine, shuffle):
    kernel = tw.kernel(
        lambda q, scale: tw.quantize(tw.sin(tw.dequantize(q, scale, 3)), 0.01, 128, "uint8")
    )
    code = hot_loop(kernel, machine, np.zeros(100, np.uint8), 0.1)
    assert shuffle in code
    assert not re.search("fmadd|fmla|div", code)


def test_a_users_product_and_sum_are_not_contracted():
    x = np.zeros(100, np.float32)
    code = hot_loop(tw.kernel(lambda a, b, c: a * b + c), X86_64_V3, x, x, x)
    assert "vmulps" in code
    assert "fmadd" not in code
