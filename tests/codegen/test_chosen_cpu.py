"""TILEWISE_CPU."""

import os
import subprocess
import sys

import pytest

from tilewise.codegen.llvm.features import implied_features
from tilewise.codegen.llvm.machine import host

_PROGRAM = """
import numpy as np, tilewise as tw
kernel, x = tw.kernel(tw.sin), np.linspace(-9, 9, 1000, dtype=np.float32)
try:
    print("ymm" in kernel.source(x), kernel(x).tobytes().hex())
except tw.TilewiseError as error:
    print(error)
"""
needs_avx2 = pytest.mark.skipif(not host().has("avx2"), reason="needs an x86 with AVX2")


def run_with(cpu):
    environment = os.environ | {"TILEWISE_CPU": cpu}
    return subprocess.check_output([sys.executable, "-c", _PROGRAM], env=environment, text=True)


@needs_avx2
def test_it_changes_the_code_and_not_the_bits():
    (old_is_wide, old), (new_is_wide, new) = (
        run_with(it).split() for it in ("x86-64", " X86-64-v3")
    )
    assert (old_is_wide, new_is_wide) == ("False", "True")
    assert old == new


@needs_avx2
@pytest.mark.parametrize(
    ("cpu", "cause"), [("pentium-9", "doesn't know"), ("bdver4", "lacks fma4")]
)
def test_a_name_that_cannot_serve_is_an_error(cpu, cause):
    message = run_with(cpu)
    assert "TILEWISE_CPU" in message and cause in message


def test_a_name_implies_its_features():
    candidates = ["avx2", "avx512bw", "avx512vbmi", "sse2"]
    for count, cpu in enumerate(["x86-64", "haswell", "skylake-avx512", "znver4"]):
        found = implied_features("x86_64-unknown-linux-gnu", cpu, candidates)
        assert found == [*candidates[:count], "sse2"]
