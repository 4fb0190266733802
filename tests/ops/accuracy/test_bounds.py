"""Every op keeps its bounds: on all 16-bit inputs, and at float32's boundaries and random bits."""

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits, offers_exact, quick_inputs
from tilewise.ir.dtypes import FLOAT32, FLOAT64, HALVES
from tilewise.ops.registry import OPS
from tilewise.runtime.functions import op_kernel
from tilewise.verify import samples
from tilewise.verify.cases import Case, select_cases
from tilewise.verify.close_calls import REFERENCE_ERROR, precise_value
from tilewise.verify.measure import check_inputs

APPROXIMATIONS = sorted(name for name, op in OPS.items() if op.precise)


@pytest.mark.parametrize("name", sorted(OPS))
def test_an_op_keeps_its_bounds(name):
    for case in select_cases([name]):
        for precision, tally in check_inputs(case, quick_inputs(case)).items():
            assert tally.failures == 0, (case.dtype.name, precision, tally)


@pytest.mark.parametrize("name", APPROXIMATIONS)
@np.errstate(all="ignore")
def test_high_in_16_bits_is_the_float32_result_rounded(name):
    kernel = op_kernel(name, "high")
    for dtype in HALVES:
        inputs = quick_inputs(Case(name, dtype, ("high",)))
        wide = kernel(*(array.astype(FLOAT32) for array in inputs))
        assert_same_bits(kernel(*inputs), wide.astype(dtype), inputs)


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_exact_is_refused_where_it_is_not_offered(name):
    arity = OPS[name].arity
    for dtype in (FLOAT64,) if offers_exact(name) else (FLOAT64, FLOAT32, *HALVES):
        with pytest.raises(tw.UnsupportedError, match=f"{name} .*exact"):
            op_kernel(name, "exact")(*[np.ones(3, dtype)] * arity)


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_the_float64_reference_is_as_good_as_the_verifier_assumes(name):
    case = Case(name, FLOAT32)
    batches = [samples.random_inputs(FLOAT32, case.op.arity, seed, 100) for seed in (0, 1)]
    inputs = [np.concatenate(operand) for operand in zip(*batches, strict=True)]
    reference = case.reference(inputs)
    in_range = np.flatnonzero((np.abs(reference) > 2.0**-150) & (np.abs(reference) < 2.0**128))
    assert len(in_range) > 20
    for place in in_range:
        operands = [float(array[place]) for array in inputs]
        true = precise_value(case.op, *operands)
        assert abs(float(reference[place]) - true) <= abs(true) * REFERENCE_ERROR / 2, operands


@pytest.mark.parametrize(
    ("name", "place"),
    [("lgamma", 0.5625), ("exp", np.log(2.0**128)), ("exp", np.log(2.0**-150))],
    ids=["start of a table", "overflow", "underflow"],
)
def test_boundaries_come_from_the_code_and_from_the_function(name, place):
    around = np.nextafter(np.float32(place), np.float32([-np.inf, place, np.inf]))
    assert np.isin(around, samples.boundaries(Case(name, FLOAT32, ("high",)))).all()
