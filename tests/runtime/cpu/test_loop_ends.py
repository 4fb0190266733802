import numpy as np
import pytest

import tilewise as tw


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_every_alignment_and_length_writes_its_own_elements_once(dtype):
    kernel = tw.kernel(lambda x: x + 1)
    start = np.arange(4300).astype(dtype)
    for first in range(64 // start.itemsize + 1):
        for length in (1, 7, 63, 4096, 4133):
            memory, expected = start.copy(), start.copy()
            part = memory[first : first + length]
            kernel(part, out=part)
            expected[first : first + length] += 1
            np.testing.assert_array_equal(memory, expected)
