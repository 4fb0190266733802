import numpy as np
import pytest

import tilewise as tw
from tilewise.backends.llvm.machine import host


@pytest.mark.skipif(not host().is_x86, reason="The mode is only guarded on x86.")
def test_subnormals_survive_a_thread_that_flushes_them():
    torch = pytest.importorskip("torch")
    x = np.float32([1e-40, -100])
    expected = np.float32([np.log(np.float64(x[0])), np.exp(-100)])
    assert torch.set_flush_denormal(True)
    try:
        results = [tw.log(x, precision="exact")[:1], tw.exp(x, precision="exact")[1:]]
        still_flushing = (x * x[::-1]).tobytes() == np.float32([-0.0, -0.0]).tobytes()
    finally:
        torch.set_flush_denormal(False)
    assert np.concatenate(results).tobytes() == expected.tobytes()
    assert still_flushing
