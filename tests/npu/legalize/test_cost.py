"""Estimated costs, against counts by hand and against rknn-toolkit2's table of layers."""

import numpy as np
import pytest

from tests.helpers import make_model, node
from tilewise.onnx import legalize

CHANNELS, PIXELS = 32, 256
TENSOR, WEIGHTS = CHANNELS * PIXELS, CHANNELS * CHANNELS
CONV = TENSOR + WEIGHTS


def between_convs(*steps, channels=CHANNELS):
    """Each step is an op, and then any constants that it takes."""
    random, shape = np.random.default_rng(0), [1, channels, 16, 16]
    weights = np.float32(random.normal(0, channels**-0.5, (2, channels, channels, 1, 1)))
    constants = {"w": weights[0], "v": weights[1], "k": np.float32(0.7)}
    nodes = [node("Conv", "x w", "t0", name="first")]
    for index, (op, *others) in enumerate(map(str.split, steps)):
        nodes.append(node(op, [f"t{index}", *others], f"t{index + 1}", name=f"n{index}"))
    nodes.append(node("Conv", f"t{len(steps)} v", "y", name="last"))
    samples = [{"x": x} for x in random.normal(size=(3, *shape))]
    return make_model(nodes, {"x": shape}, {"y": shape}, constants), samples


def report_on(*steps, target="rk3588", channels=CHANNELS, **options):
    model, samples = between_convs(*steps, channels=channels)
    return legalize(model, target=target, calibration=samples, max_loss=np.inf, **options)


# The layers that rknn-toolkit2 2.5.0 makes of each, beside the two Convs.
@pytest.mark.parametrize(
    ("steps", "layers"),
    [
        (["Elu"], 0),
        (["Mul k", "Add k", "Tanh"], 0),
        (["Sigmoid", "Mul k", "Add k"], 0),
        (["Elu", "Add k", "Mul k"], 1),
        (["Tanh", "Add k", "Mul k", "Mul k", "Tanh"], 3),
        (["Tanh", "Mul k", "Add k", "Abs"], 2),
    ],
)
def test_what_the_toolchain_fuses_reads_nothing(steps, layers):
    cost = report_on(*steps).cost["before"]
    assert cost["bytes"] == pytest.approx(2 * CONV + layers * TENSOR, abs=4)
    assert cost["macs"] == 2 * WEIGHTS * PIXELS


def test_fusion_and_layout_are_the_target_s_own():
    assert report_on("Tanh", target="ax650").cost["before"]["bytes"] == 2 * CONV + TENSOR
    assert report_on("Relu", channels=1).cost["before"]["bytes"] == 2 * (16 * PIXELS + 1)
    assert report_on("Relu", quantize="float16").cost["before"]["bytes"] == 4 * CONV


@pytest.mark.parametrize(
    ("steps", "nodes", "handovers"), [(["Sin", "Cos"], 2, 2), (["Sin", "Relu", "Cos"], 2, 4)]
)
def test_each_trip_to_the_cpu_is_two_handovers(steps, nodes, handovers):
    before, after = report_on(*steps).cost.values()
    assert (before["cpu_nodes"], before["handovers"]) == (nodes, handovers)
    assert (after["cpu_nodes"], after["handovers"]) == (0, 0)


def test_auto_is_suggested_only_where_the_default_is_costly():
    costly, auto, cheap = report_on("Floor"), report_on("Floor", tolerance="auto"), report_on("Exp")
    assert costly.cost["after"]["bytes"] > 2 * costly.cost["before"]["bytes"]
    suggested = ["--tolerance auto" in " ".join(it.notes) for it in (costly, auto, cheap)]
    assert suggested == [True, False, False]
