import numpy as np
import pytest

import tilewise as tw

X = np.linspace(-3, 3, 13, dtype=np.float32)


def test_an_option_picks_its_op():
    x = X.astype(np.float64)
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(tw.gelu(X, approximate="tanh"), expected, rtol=2e-7)
    assert np.abs(tw.gelu(X) - expected).max() > 1e-4


def test_a_wrong_option_is_answered_with_the_right_ones():
    with pytest.raises(ValueError, match='Use "none" or "tanh"'):
        tw.gelu(X, approximate=True)
    with pytest.raises(TypeError, match="approximate"):
        tw.gelu(X, aproximate="tanh")
    with pytest.raises(TypeError, match="approximate"):
        tw.gelu(X, "tanh")
