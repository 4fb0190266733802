"""What a user is warned of, even where no problem is left."""

import numpy as np
import pytest

from tests.npu.legalize.test_quality import model_of, uniform
from tilewise.onnx import legalize


def test_a_ruined_output_names_the_tensor_that_needs_16_bits():
    model = model_of(
        "big = Abs(x) up = Add(big, far) near = Sub(up, far) y = Tanh(near)",
        constants="float far = {200}",
    )
    report = legalize(model, target="qnn-htp", calibration=uniform(-1, 1))
    (warning,) = report.warnings
    assert not report.ok and report.quality["y"]["legalized_db"] < 15
    assert "16 bits would help most for 'up':" in warning
    assert not legalize(
        model, target="qnn-htp", quantize="uint16", calibration=uniform(-1, 1)
    ).warnings


@pytest.mark.parametrize("cause", ["weights", "offset"])
def test_16_bits_are_not_advised_where_they_would_not_help(cause):
    """The HTP's weights keep 8 bits, and beside 1e7 a 16-bit step is 150."""
    if cause == "weights":
        weights = np.random.default_rng(0).normal(0, 0.05, (32, 32))
        weights[0] = 100
        listed = ", ".join(map(str, weights.ravel()))
        mask = ", ".join(["0"] + ["1"] * 31)
        constants = f"float[32, 32] w = {{{listed}}}, float[32] mask = {{{mask}}}"
        model = model_of("m = Mul(x, mask) y = MatMul(m, w)", constants=constants)
    else:
        model = model_of("up = Add(x, far) y = Sub(up, far)", constants="float far = {1e7}")
    options = {"target": "qnn-htp", "calibration": uniform(-4, 4)}
    (warning,) = legalize(model, **options).warnings
    assert "ruined" in warning and "would help" not in warning and "int16" not in warning
    assert legalize(model, quantize="uint16", **options).quality["y"]["legalized_db"] < 6


@pytest.mark.parametrize(("size", "warned"), [(100, False), (1500, True)])
def test_an_overflow_of_float16_is_named(size, warned):
    model = model_of("square = Mul(x, x) y = ReduceMean<axes = [3]>(square)", "float[1,4,32,1] y")
    samples = uniform(-size, size)
    report = legalize(model, target="rk3588", quantize="float16", calibration=samples)
    assert any("'square' reaches" in text for text in report.warnings) == warned
    assert bool(report.warnings) == warned


def test_a_mask_before_a_softmax_is_no_overflow():
    mask = ", ".join(["0", "-1e9"] * 16)
    model = model_of("m = Add(x, mask) y = Softmax(m)", constants=f"float[32] mask = {{{mask}}}")
    report = legalize(model, target="rk3588", quantize="float16", calibration=uniform(-3, 3))
    assert not report.warnings and report.quality["y"]["legalized_db"] > 50


@pytest.mark.parametrize(("high", "warned"), [(1.05, False), (1.6, True)])
def test_validation_that_leaves_a_rewrite_s_range_is_pointed_out(high, warned):
    options = {"calibration": uniform(-1, 1), "validation": uniform(-1, high), "max_loss": np.inf}
    report = legalize(model_of("y = Atan(x)"), target="rk3588", **options)
    assert (
        any("'x' runs from -0.99" in it or "'x' runs from -1" in it for it in report.warnings)
        == warned
    )


def test_an_output_whose_shape_changes_has_no_quality():
    body = "g = Greater(x, zero) i = NonZero(g) f = Cast<to = 1>(i) y = Relu(f)"
    model = model_of(body, "float[4,N] y", "float zero = {0}")
    report = legalize(model, target="qnn-htp", calibration=uniform(-1, 1))
    assert report.quality["y"] == {"original_db": None, "legalized_db": None}
    assert "unknown" in report.warnings[0]


def test_nor_has_a_model_whose_lengths_disagree_once_rounded():
    """Range rounds its limit up and Cast rounds it down, as in Piper's mask of durations."""
    body = """
        m = ReduceMax<keepdims = 0>(x) n = Ceil(m) r = Range(zero, n, one)
        i = Cast<to = 7>(n) s = Reshape(i, flat) y = Reshape(r, s)
    """
    model = model_of(body, "float[N] y", "float zero = {0}, float one = {1}, int64[1] flat = {1}")
    samples = [uniform(0, high, 1)[0] for high in (7, 100, 37)]
    report = legalize(model, target="qnn-htp", calibration=samples, validation=samples)
    assert report.quality["y"] == {"original_db": None, "legalized_db": None}
    assert any("unknown" in it for it in report.warnings)


@pytest.mark.parametrize(("size", "warned"), [(100, False), (200, True)])
def test_a_value_past_fixed_point_is_named(size, warned):
    options = {"target": "rk3588", "quantize": "int16", "calibration": uniform(-size, size)}
    report = legalize(model_of("y = Mul(x, x)"), **options)
    assert any("fixed point" in it and "'y' reaches" in it for it in report.warnings) == warned
    assert report.ok != warned


def test_the_squares_inside_a_fused_norm_may_pass_fixed_point():
    body = "s = Mul(x, x) m = ReduceMean<axes=[-1]>(s) e = Add(m, tiny) r = Sqrt(e) y = Div(x, r)"
    options = {"target": "rk3588", "quantize": "int16", "calibration": uniform(-200, 200)}
    assert legalize(model_of(body, constants="float tiny = {0.00001}"), **options).ok
