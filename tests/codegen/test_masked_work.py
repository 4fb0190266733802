"""Work under a mask is skipped where no lane needs it, and no bit of a result changes."""

import random
import re

import numpy as np
import pytest
from scipy import special

import tilewise as tw
from tests.c_programs import ARM, NATIVE, Call, run_calls
from tests.fake_gpu import gpu, to_gpu  # noqa: F401
from tests.loop_code import loop_text, run_loop
from tests.numbers import assert_same_bits
from tilewise.codegen.cpu import loop
from tilewise.codegen.cpu.width import Width
from tilewise.codegen.llvm.machine import host
from tilewise.frontends.python.trace import trace
from tilewise.ir.dtypes import FLOAT32
from tilewise.ops.promotion import Operand
from tilewise.passes.expand import expand

X = np.random.default_rng(0).random(40_000, np.float32)
# Cached code outlives the test that made it.
COUNTERS = []


@pytest.fixture
def fma_count(monkeypatch):
    """A counter that the loops compiled from here on raise at each vector's fma."""
    count, add_to = np.zeros(1, np.int64), loop.LoopCode.add_to
    COUNTERS.append(count)
    tick = f"atomicrmw add ptr inttoptr (i64 {count.ctypes.data} to ptr), i64 1 monotonic\n"

    def counting(self, module, *arguments):
        add_to(self, module, *arguments)
        for function in module.functions:
            function._lines[:] = (re.sub(r"^(?=.*@llvm\.fma)", tick, s) for s in function._lines)

    monkeypatch.setattr(loop.LoopCode, "add_to", counting)
    return count


def long_formula(x):
    return special.gammaln(x + 1) + np.sin(x) ** 2.3 * np.arctan(x) + np.log1p(np.exp(x))


def assigned(x, share):
    y, mask = x.copy(), x < share
    y[mask] = long_formula(x[mask] + 0.01)
    return y


def in_place(x, share):
    mask = x < share
    x[mask] = np.tanh(x[mask] + 0.02)


def shared_by_two(x, share):
    mask, costly = x < share, np.exp(x + 0.03)
    return np.where(mask, costly * 2, x), np.where(mask, costly + x, 0)


@pytest.mark.parametrize(
    "function",
    [
        assigned,
        in_place,
        shared_by_two,
        lambda x, share: np.where(x < share, np.log(x + 0.04), x),
        lambda x, share: np.where(x >= share, x, np.log(x + 0.05)),
        lambda x, share: np.select([x < 0, x < share], [np.sin(x), np.exp(x + 0.06)], x),
        lambda x, share: np.piecewise(x, [x < share], [lambda t: np.cos(t + 0.07), 1]),
        lambda x, share: np.arctan(x + 0.08, out=x, where=x < share),
        lambda x, share: long_formula(x[x < share] + 0.09).sum(),
        # The other lanes would take the rare path.
        lambda x, share: np.where(x < share, tw.lgamma(share - x), x),
    ],
)
def test_a_sparse_mask_spares_most_of_the_work(function, fma_count):
    kernel, counts = tw.kernel(function, precision="high"), []
    for share in (1.5, 0.001, 0.0):
        ours, theirs, fma_count[0] = X.copy(), X.copy(), 0
        found = kernel(ours, share)
        counts.append(fma_count[0])
        wanted = function(theirs, share)
        np.testing.assert_allclose(ours, theirs, 1e-5)
        if wanted is not None:
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-6)
    everywhere, sparse, nowhere = counts
    assert nowhere == 0 < sparse < everywhere / 5


def random_function(seed):
    """Masks that nest, that share work, and that are themselves costly."""
    rng = random.Random(seed)
    costly = [tw.exp, tw.sin, tw.erf, tw.lgamma, tw.digamma, tw.log, tw.tanh, tw.negative]
    steps = [
        (
            rng.random(),
            rng.choice(costly),
            rng.choice([-1, 0.002, 0.02, 0.5, 0.998]),
            [int(rng.expovariate(0.4)) for _ in range(3)],
        )
        for _ in range(rng.randint(4, 22))
    ]

    def function(x, y):
        values, masks = [x, y], [x < 0.003, y < 0.02]
        for choice, op, level, distances in steps:
            a, b = (values[-1 - back % len(values)] for back in distances[:2])
            mask = masks[-1 - distances[2] % len(masks)]
            if choice < 0.15:
                masks.append(a < level)
            elif choice < 0.25:
                values.append(a - b)
            elif choice < 0.45:
                values.append(op(a))
            elif choice < 0.8:
                values.append(tw.where(mask, op(a), b))
            else:
                values.append(tw.where(mask, b, op(a)))
        return values[-1], values[-1 - seed % 3]

    return function


@pytest.mark.parametrize("seed", range(40))
def test_random_masks_give_the_bits_of_the_ops_one_by_one(seed):
    function, dtype = random_function(seed), ["f4", "f8"][seed % 2]
    x, y = X[:3001].astype(dtype), X[5000:8001].astype(dtype)
    with np.errstate(all="ignore"):
        wanted = function(x, y)
    for found, own in zip(tw.kernel(function, strict=True)(x, y), wanted, strict=True):
        assert_same_bits(found, own)
    total = tw.kernel(lambda x, y: np.nansum(function(x, y)[0]), strict=True)(x, y)
    assert_same_bits(total, tw.sum(np.where(np.isnan(wanted[0]), 0, wanted[0])))


def two_sided(x):
    return tw.where(x < 0.002, tw.lgamma(x - 0.001), tw.where(x > 0.99, tw.erf(x), x))


@pytest.mark.parametrize("width", [Width(1, 1), Width(2, 3), Width(8, 1), Width(32, 2)], ids=str)
def test_every_width_gives_the_same_bits(width):
    graph, out = expand(trace(two_sided, [Operand(FLOAT32)])[0], "high"), np.empty_like(X)
    run_loop(loop_text(graph, host(), width), host(), (X, out))
    assert_same_bits(out, two_sided(X))


def test_an_integer_division_never_sees_a_skipped_divisor():
    def function(x):
        divisor = (tw.exp(x) * 3).astype(np.int64)
        return np.where(x < 0.002, np.where(x < 0.001, 1000 // divisor, divisor), 7)

    assert np.array_equal(tw.kernel(function, strict=True)(X), function(X))


@pytest.mark.parametrize("toolchain", [NATIVE, ARM])
def test_exported_code_gives_the_same_bits(toolchain, tmp_path):
    tw.kernel(two_sided).export(X, target=toolchain.target, directory=tmp_path, name="masked")
    [[found]] = run_calls(toolchain, tmp_path, [Call("masked", [X], [X])])
    assert_same_bits(found, two_sided(X))


@pytest.mark.usefixtures("gpu")
def test_a_gpu_gives_the_same_bits():
    assert_same_bits(tw.kernel(two_sided)(to_gpu(X[:4000])).host, two_sided(X[:4000]))
