from hypothesis import given, settings
from hypothesis import strategies as st

from tilewise.codegen.cuda.indexing import reciprocal

_NEAR_POWERS = st.builds(lambda bits, step: 2**bits + step, st.integers(2, 62), st.integers(-2, 2))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(2, 2**63 - 1) | _NEAR_POWERS, st.integers(0, 2**63 - 1))
def test_multiplying_by_the_reciprocal_divides_any_index_exactly(extent, index):
    multiplier, shift = reciprocal(extent)
    assert multiplier < 2**64
    last_multiple = (2**63 - 1) // extent * extent
    for n in (index, extent - 1, extent, last_multiple - 1, last_multiple, 2**63 - 1):
        assert (n * multiplier) >> (64 + shift) == n // extent
