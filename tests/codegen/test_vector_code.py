"""The hot loop really is vector code, as wide as the machine's registers."""

import re

import numpy as np
import pytest

import tilewise as tw


@pytest.fixture
def target(request, tmp_path):
    if request.param == "aarch64":
        return "aarch64"
    cpu, more = {"avx2": ("x86-64-v3", ""), "avx512": ("x86-64-v4", ",+avx512bw")}[request.param]
    path = tmp_path / "x86.toml"
    path.write_text(
        'format = 1\nkind = "cpu"\n[processor]\ntriple = "x86_64-unknown-linux-gnu"\n'
        f'cpu = "{cpu}"\nfeatures = "+avx2,+fma,+f16c{more}"\n'
    )
    return path


def hot_loop(kernel, target, *arguments):
    text = kernel.source(*arguments, target=target)
    loops = re.findall(r"^tilewise_\d+_loop:.*?^\.Lfunc_end", text, re.DOTALL | re.MULTILINE)
    return loops[-1]


@pytest.mark.parametrize("precision", ["fast", "high", "exact"])
@pytest.mark.parametrize(
    ("target", "vector_fma", "scalar_math"),
    [
        ("avx2", r"vfmadd\d+p[sd]\s.*%ymm", r"\bv(fn?m\w+|mul|add|sub|div)s[sd]\b"),
        ("avx512", r"vfmadd\d+p[sd]\s.*%zmm", r"\bv(fn?m\w+|mul|add|sub|div)s[sd]\b"),
        ("aarch64", r"fmla\s+v\d+\.(4s|2d)", r"\bf(madd|mul|add|sub|div)\s+[sd]\d"),
    ],
    indirect=["target"],
    ids=["avx2", "avx512", "neon"],
)
def test_transcendentals_are_vector_instructions(target, vector_fma, scalar_math, precision):
    kernel = tw.kernel(lambda x: tw.sin(x) + tw.exp(x), precision=precision)
    code = hot_loop(kernel, target, np.zeros(100, np.float32))
    assert len(re.findall(vector_fma, code)) >= 20
    assert not re.search(scalar_math, code)


@pytest.mark.parametrize(
    ("target", "shuffle"), [("avx2", "vpshufb"), ("aarch64", "tbx")], indirect=["target"]
)
def test_a_chain_on_bytes_is_shuffles_and_no_arithmetic(target, shuffle):
    kernel = tw.kernel(
        lambda q, scale: tw.quantize(tw.sin(tw.dequantize(q, scale, 3)), 0.01, 128, "uint8")
    )
    code = hot_loop(kernel, target, np.zeros(1000, np.uint8), 0.1)
    assert shuffle in code
    assert not re.search("fmadd|fmla|div", code)


@pytest.mark.parametrize("target", ["avx2"], indirect=True)
def test_a_users_product_and_sum_are_not_contracted(target):
    x = np.zeros(100, np.float32)
    code = hot_loop(tw.kernel(lambda a, b, c: a * b + c), target, x, x, x)
    assert "vmulps" in code
    assert "fmadd" not in code


def test_a_sum_of_tiny_rows_pairs_no_blocks():
    kernel = tw.kernel(lambda x: (x * x).sum(-1))
    tiny, longer = (
        kernel.source(np.ones((500, length), "f4"), target="aarch64") for length in (16, 64)
    )
    # Pairing the blocks counts bits.
    assert "rbit" in longer
    assert "rbit" not in tiny


@pytest.mark.parametrize("target", ["avx2", "avx512"], indirect=True)
def test_spilled_vectors_are_aligned(target):
    """Where they cross cache lines, a long body runs at as little as half its speed."""
    source = tw.kernel(tw.gelu).source(np.ones(999), target=target)
    moves = re.findall(r"(vmov\w+)\s+%[yz]mm\d+, \d*\(%rsp\)", source)
    assert moves and all(move.startswith(("vmova", "vmovdqa")) for move in moves)
