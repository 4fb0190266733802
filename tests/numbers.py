"""Inputs for an op, and comparison of results bit for bit, for tests."""

import numpy as np

from tilewise.ops.registry import OPS
from tilewise.verify import samples

SPECIAL_FUNCTIONS = ("lgamma", "digamma", "erfinv", "ndtr", "log_ndtr", "ndtri", "logit", "xlogy")


def offers_exact(name):
    """Whether an op that approximates has "exact" in float32 and narrower."""
    return OPS[name].arity == 1 and name not in (*SPECIAL_FUNCTIONS, "gamma")


def quick_inputs(case, batch=1024):
    """All inputs of a 16-bit unary op. Else its boundaries, and some of each random family."""
    if case.op.arity == 1 and case.dtype.itemsize <= 2:
        return [samples.every_value(case.dtype)]
    size = batch if case.op.arity < 3 else 32
    batches = [samples.structured_inputs(case)]
    for seed in range(samples.PAIR_FAMILIES):
        batches.append(samples.random_inputs(case.dtype, case.op.arity, seed, size))
    return [np.concatenate(operand) for operand in zip(*batches, strict=True)]


@np.errstate(all="ignore")
def assert_same_bits(actual, expected, inputs=()):
    """Zeros must have the same sign. Any NaN matches any other."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    same = (actual.view(bits) == expected.view(bits)) | (np.isnan(actual) & np.isnan(expected))
    assert same.all(), (
        f"{(~same).sum()} differ in {actual.dtype}: at {[it[~same][:4] for it in inputs]} "
        f"got {actual[~same][:4]}, not {expected[~same][:4]}"
    )
