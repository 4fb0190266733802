import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits

BYTES = np.arange(256, dtype=np.uint8)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("codes", [BYTES, BYTES.view(np.int8)], ids=["uint8", "int8"])
def test_a_byte_over_a_constant_has_the_bits_of_the_division(codes, dtype):
    divisors = [255, 127.5, 256, 3, -255, 1e-30, np.inf, *np.random.default_rng(0).uniform(0, 9, 9)]

    def function(x):
        wrapped = x.astype(np.uint32).astype(dtype) / 255
        return wrapped, *(x.astype(dtype) / float(it) for it in divisors)

    for found, wanted in zip(tw.kernel(function)(codes), function(codes), strict=True):
        assert_same_bits(found, wanted, [codes])


def test_scaling_an_image_takes_no_division():
    assert "div" not in tw.kernel(lambda x: x / 255).source(BYTES, target="aarch64")
