import math

import numpy as np
import pytest
import scipy.special
from ml_dtypes import bfloat16, finfo

import tilewise as tw

INF, NAN = math.inf, math.nan


def f4(*values):
    return np.array(values, "f4")


def ulps(found, wanted, floor=0):
    info = finfo(found.dtype)
    size = np.maximum(abs(wanted), max(float(info.smallest_normal), floor))
    return np.max(abs(found.astype("f8") - wanted) / 2 ** (np.floor(np.log2(size)) - info.nmant))


def log_softmax(x):
    """SciPy's loses the digits of a result near zero."""
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log1p(np.sort(np.exp(shifted))[..., :-1].sum(-1, keepdims=True))


def layer_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def rms_norm(x, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


@pytest.mark.parametrize("precision", ["high", "fast"])
def test_values_that_other_libraries_have_got_wrong(precision):
    def call(name, x):
        return getattr(tw, name)(x, precision=precision)

    assert call("softmax", f4(1, 2, 3) * np.float32(-1.7e14)).tolist() == [1, 0, 0]
    assert np.isnan(call("softmax", f4(-INF, -INF))).all()
    assert (call("softmax", np.zeros(4096, "f2")) == 2.0**-12).all()
    assert (call("log_softmax", f4(1e8, 1e8)) == np.float32(-0.6931472)).all()
    assert call("log_softmax", f4(20, 0))[0] == pytest.approx(-2.0611536e-9, rel=2e-7, abs=0)
    assert call("log_softmax", f4(-INF, 0, 0))[0] == -INF
    assert not call("layer_norm", np.full(256, 1234, "f4")).any()
    ramp = (100 + 0.001 * np.arange(16)).astype("f4")
    assert call("layer_norm", ramp)[0] == pytest.approx(-1.3415, abs=5e-5)
    assert call("rms_norm", f4(1e25, 1e25)).tolist() == [1, 1]


def test_a_sure_choice_is_exactly_one_and_a_masked_one_zero():
    x = np.random.default_rng(0).uniform(-300, 300, (999, 1)).astype("f4") + f4(0, -INF, -1e30)
    assert (tw.softmax(x) == [1, 0, 0]).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_values_are_scipys(dtype):
    values = (-INF, INF, NAN, 0, 3e38, -3e38)
    x = np.array([(a, b, c) for a in values for b in values for c in values], dtype)
    for name in ("softmax", "log_softmax", "logsumexp"):
        with np.errstate(all="ignore"):
            wanted = getattr(scipy.special, name)(x.astype("f8"), axis=-1).astype(dtype)
        np.testing.assert_allclose(getattr(tw, name)(x, -1), wanted, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "precision", "bound"),
    [("f4", "high", 4), ("f4", "fast", 12), ("f2", "high", 0.51), (bfloat16, "high", 0.51)],
)
def test_errors_are_within_their_bounds(dtype, precision, bound):
    rng = np.random.default_rng(0)
    spread = rng.choice([0.01, 1, 8, 40], (400, 1))
    centre = rng.choice([0, 0, 30, -200, 255, -257, 1e4], (400, 1))
    x = (rng.standard_normal((400, 77)) * spread + centre).astype(dtype)
    wide = x.astype("f8")
    references = {
        "softmax": scipy.special.softmax(wide, -1),
        "log_softmax": log_softmax(wide),
        "layer_norm": layer_norm(wide),
        "rms_norm": rms_norm(wide),
    }
    for name, wanted in references.items():
        assert ulps(getattr(tw, name)(x, precision=precision), wanted) <= bound, name
    found = tw.logsumexp(x, -1, precision=precision)
    assert ulps(found, scipy.special.logsumexp(wide, -1), floor=1) <= bound


def test_norms_hold_over_the_whole_range():
    rows = np.random.default_rng(0).uniform(-1, 1, (8, 40))
    x = (rows * [[3e38], [1e30], [1e19], [1], [1e-19], [1e-30], [1e-38], [1e-43]]).astype("f4")
    x[0, 1:] = 3e38
    x[0, 0] = -3e38
    assert ulps(tw.layer_norm(x, eps=0.0), layer_norm(x.astype("f8"), 0)) <= 4
    assert ulps(tw.rms_norm(x, eps=0.0), rms_norm(x.astype("f8"), 0)) <= 1
    assert np.signbit(tw.rms_norm(np.stack([x[:, 0], -0.0 * abs(x[:, 0])], 1))[:, 1]).all()


def test_weights_and_biases_broadcast():
    rng = np.random.default_rng(0)
    x, weight, bias = rng.standard_normal((6, 4, 5)), *rng.standard_normal((2, 4, 5))
    plain = layer_norm(x.reshape(6, 20)).reshape(x.shape)
    for given, wanted in [
        ((weight, bias), plain * weight + bias),
        ((weight,), plain * weight),
        ((None, bias), plain + bias),
    ]:
        np.testing.assert_allclose(tw.layer_norm(x, *given, axis=(1, 2)), wanted, atol=1e-14)
    np.testing.assert_allclose(tw.rms_norm(x, weight[0], eps=0.1), rms_norm(x, 0.1) * weight[0])
    with pytest.raises(ValueError, match="rms_norm takes a number as eps"):
        tw.rms_norm(x, eps=weight)
