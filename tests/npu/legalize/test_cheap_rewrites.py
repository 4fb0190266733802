"""With `tolerance="auto"`, a rewrite is a few narrow nodes, and its scales go into the Convs."""

import numpy as np
import pytest
from onnx import helper

from tests.ort_judge import ops, quantized, run
from tilewise.onnx import legalize
from tools.judge_cases import MAP_SHAPE, build_model, conv_network, noise_samples, snr

SAMPLES, (UNSEEN,) = noise_samples(4, seed=1), noise_samples(1, seed=2)


def between_convs(op, size):
    random, channels = np.random.default_rng(0), MAP_SHAPE[1]
    w1, w2 = random.normal(0, channels**-0.5 / size, (2, channels, channels, size, size))
    nodes = [
        helper.make_node("Conv", ["x", "w1"], ["h"], pads=[size // 2] * 4),
        helper.make_node(op, ["h"], ["f"]),
        helper.make_node("Conv", ["f", "w2"], ["y"], pads=[size // 2] * 4),
    ]
    return build_model(nodes, {"w1": w1, "w2": w2})


def cheaply(model, **options):
    report = legalize(model, target="rk3588", calibration=SAMPLES, tolerance="auto", **options)
    assert report.ok
    return report.model


@pytest.mark.parametrize("size", [1, 3])
def test_exp_is_an_elu_and_a_shift(size):
    model = between_convs("Exp", size)
    legal = cheaply(model)
    assert ops(legal) == ["Conv", "Elu", "Add", "Conv"]
    assert snr(run(model, **SAMPLES[0]), run(legal, **SAMPLES[0])) > 30


@pytest.mark.parametrize("model", [between_convs("Asinh", 1), conv_network("snake")])
def test_other_curves_need_no_conv_of_their_own(model):
    legal, true = cheaply(model, max_loss=3), run(model, **UNSEEN)
    assert ops(legal).count("Conv") == 2 and not {"Asinh", "Sin", "Pow"} & set(ops(legal))
    before, after = (snr(true, run(quantized(it, SAMPLES), **UNSEEN)) for it in (model, legal))
    assert after > before - 3


@pytest.mark.parametrize("shape", [(5, 16), (2, 5, 16), ("batch", 5, 16)])
def test_a_matmul_takes_in_its_bias_where_the_toolchain_would_not(shape):
    random = np.random.default_rng(0)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("Add", ["b", "h"], ["y"]),
    ]
    constants = {"w": random.normal(size=(16, 16)), "b": random.normal(size=16)}
    model = build_model(nodes, constants, shape)
    x = random.normal(size=[3 if it == "batch" else it for it in shape]).astype(np.float32)
    options = {"calibration": [{"x": x}], "input_shape": {"x": x.shape}}
    legal = legalize(model, target="qnn-htp", tolerance="auto", **options).model
    assert [op for op in ops(legal) if op != "Reshape"] == ["Gemm"]
    np.testing.assert_allclose(run(legal, x=x), run(model, x=x), atol=1e-5)
    for target, tolerance in [("qnn-htp", None), ("rk3588", "auto")]:
        assert not legalize(model, target=target, tolerance=tolerance, **options).rewrites
