"""A call that comes again is made by machine code, which must refuse all that the first would."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime.cache import CallCache


def warmed(function, *arguments, **options):
    kernel = tw.kernel(function)
    for _ in range(3):
        kernel(*arguments, **options)
    return kernel


@pytest.mark.parametrize("scalar", [1.5, -3, np.float32(2.5), np.int8(-2), np.float16(3)])
@pytest.mark.parametrize("with_out", [False, True])
def test_a_repeated_call_reads_new_values_and_runs_no_python_loop(scalar, with_out, monkeypatch):
    def function(x, k):
        return x * k, x + k

    x = np.arange(12, dtype=np.float32).reshape(3, 4).T
    out = (np.empty_like(x), np.empty_like(x)) if with_out else None
    kernel = warmed(function, x, scalar, out=out)
    monkeypatch.delattr(CallCache, "call")
    for other in (type(scalar)(0), scalar):
        results = kernel(x + 1, other, out=out)
        np.testing.assert_array_equal(results, function(x + 1, other), strict=True)
        assert results is out or results[0].strides == x.strides


def test_calls_that_differ_in_one_thing_are_told_apart():
    base = np.arange(64, dtype=np.int32)
    arrays = [base[:8], base[:16:2], base[:9], base[:8].view("u4"), base[:8].view(">i4")]
    arrays += [base[:8, None], base[7::-1], base[:8].view("f4"), base[:0], base[3, ...], base[:8]]
    kernel = tw.kernel(lambda x, k: x + k)
    for _ in range(4):
        for x in arrays:
            for k in (1, 1.0, True):
                for _ in range(2):
                    np.testing.assert_array_equal(kernel(x, k), np.asarray(x + k), strict=True)


def test_overlaps_and_read_only_results_are_still_noticed():
    memory = np.arange(40.0)
    kernel = warmed(lambda x: -x, memory[:20], out=memory[20:])
    for start in (0, 1, 19, 20):
        memory[:] = np.arange(40.0)
        kernel(memory[:20], out=memory[start : start + 20])
        np.testing.assert_array_equal(memory[start : start + 20], -np.arange(20.0))
    frozen = np.zeros(20)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernel(memory[:20], out=frozen)
    pair = warmed(lambda x: (x, -x), frozen, out=(memory[:20], memory[20:]))
    with pytest.raises(ValueError, match="overlap"):
        pair(frozen, out=(memory[:20], memory[:20]))


def test_integers_are_still_checked():
    x = np.ones(4, np.int8)
    kernel = warmed(lambda x, k: x + k, x, 1)
    for _ in range(3):
        tw.add(x, 1)
    for k in (128, -129, 2**63):
        with pytest.raises(OverflowError):
            kernel(x, k)
        with pytest.raises(tw.TilewiseError):
            tw.add(x, k)


def test_no_reference_is_kept_or_lost():
    x, out = np.ones(4), np.ones(4)
    kernel = warmed(lambda x: -x, x)
    for _ in range(3):
        kernel(x, out=out)
    gc.collect()
    before = sys.getrefcount(x), sys.getrefcount(out)
    for _ in range(100):
        kernel(x, out=out)
    assert (sys.getrefcount(x), sys.getrefcount(out)) == before
    made, plain = kernel(x), np.ones(4)
    assert sys.getrefcount(made) == sys.getrefcount(plain)


@pytest.mark.parametrize("huge", [2**63, 2**70, -(2**70)])
def test_a_huge_integer_leaves_no_entry_for_a_small_one(huge):
    x = np.ones(4)
    assert warmed(lambda x, k: x * k, x, huge)(x, -3).tolist() == [-3] * 4


def test_a_table_serves_repeated_calls_and_follows_its_scalars():
    def function(codes, scale=0.1):
        return tw.quantize(tw.sin(tw.dequantize(codes, scale, 0)), 1 / 127, 0, "int8")

    codes = np.arange(5000).astype(np.uint8)
    for arguments in ([codes], [codes, 0.1]):
        kernel = warmed(function, *arguments)
        np.testing.assert_array_equal(kernel(*arguments), function(codes))
    np.testing.assert_array_equal(kernel(codes, 0.3), function(codes, 0.3))


def test_a_thread_with_a_small_stack_can_call():
    program = """
import threading, numpy as np, tilewise as tw
kernel = tw.kernel(lambda x: (e := np.exp(x)) / e.sum(-1, keepdims=True))
arrays = [np.ones(shape) for shape in ((4, 100), (7, 1000), (1, 7000), (1000, 1000))]
for x in arrays * 4:
    kernel(x)
threading.stack_size(65536)
threading.Thread(target=lambda: print(round(sum(kernel(x).sum() for x in arrays)))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"1012"
