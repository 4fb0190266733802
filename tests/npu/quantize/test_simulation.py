"""A graph that no rewrite would make, against onnxruntime's own quantizer."""

import numpy as np
import pytest

from tests.helpers import make_model, node
from tests.ort_judge import quantized, run
from tilewise.npu.quantize.calibration import Calibration
from tilewise.npu.quantize.simulation import Operation, Quantizer, evaluate
from tilewise.targets.target import Scheme

RANDOM = np.random.default_rng(0)
FIRST = RANDOM.normal(size=(6, 3)).astype("f4"), RANDOM.normal(size=6).astype("f4")
SECOND = RANDOM.normal(size=(3, 6)).astype("f4"), RANDOM.normal(size=3).astype("f4")
SAMPLES = RANDOM.normal(size=(3, 500, 3, 1, 1)).astype("f4")


def convolve(x, weights, bias):
    return x @ weights.T + bias


OPERATIONS = [
    Operation("Conv", ["x"], "wide", convolve, FIRST),
    Operation("Clip", ["wide"], "clipped", np.clip, [np.float32(0), np.float32(1)]),
    Operation("Conv", ["clipped"], "narrow", convolve, SECOND),
    Operation("Mul", ["narrow", "x"], "y", np.multiply),
]


def as_model():
    nodes = [
        node("Conv", "x w1 b1", "wide"),
        node("Clip", "wide low high", "clipped"),
        node("Conv", "clipped w2 b2", "narrow", name="second"),
        node("Mul", "narrow x", "y"),
    ]
    constants = {"low": np.float32(0), "high": np.float32(1), "b1": FIRST[1], "b2": SECOND[1]}
    constants |= {"w1": FIRST[0][..., None, None], "w2": SECOND[0][..., None, None]}
    return make_model(nodes, {"x": [500, 3, 1, 1]}, {"y": [500, 3, 1, 1]}, constants)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("fused", [True, False])
def test_a_graph_gets_the_codes_that_onnxruntime_gives_it(dtype, fused):
    calibration = Calibration()
    for x in SAMPLES[:2]:
        for tensor, values in evaluate(OPERATIONS, {"x": x.squeeze()}).items():
            calibration.observe(tensor, values)
    quantizer = Quantizer(Scheme(dtype, fuses_conv_clip=fused), calibration, OPERATIONS)
    ours = quantizer.run({"x": SAMPLES[2].squeeze()})["y"]

    model = quantized(as_model(), [{"x": x} for x in SAMPLES[:2]], dtype, fused=fused)
    steps = np.abs(ours - run(model, x=SAMPLES[2]).squeeze()) / quantizer.grids["y"].scale
    assert np.mean(steps < 0.01) > 0.99  # A value on a tie may round either way.


def test_a_range_leaves_out_what_is_not_finite():
    calibration = Calibration()
    for values in ([2.0, np.inf], [np.nan], [-1.0], []):
        calibration.observe("some", np.array(values))
    calibration.observe("none", np.array([np.nan]))
    assert calibration["some"].range == (-1, 2) and not calibration["some"].all_finite
    assert calibration["none"].is_empty
    assert Quantizer(Scheme("uint8"), calibration).grids["none"].snap(0.0) == 0
