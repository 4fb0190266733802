"""Valid nodes that a vendor's compiler refuses, hangs on or builds wrongly, and their rewrites."""

import numpy as np
import onnx
import pytest

from tests.npu.legalize.networks import network, normal, samples_of, snr_on
from tests.ort_judge import ops, quantized_for_qnn
from tilewise.onnx import check, deploy, legalize

MAP, STEPS = (1, 4, 9, 10), (3, 2, 6)
ARRAYS = {
    **{"k": normal(4, 3, 3, 2), "k2": normal(4, 3, 2, 2), "pointwise": normal(8, 4, 1, 1)},
    **{"w": normal(1, 32, 6), "r": normal(1, 32, 8) / 3, "p": normal(1, 24)},
    **{"w3": normal(1, 24, 6), "r3": normal(1, 24, 8) / 3},
    **{"whole": np.int32([3, 3]), "short": np.int32([3, 2]), "column": [1, 4, 1, 1]},
    **{"pads": [0, 0, -1, 2, 0, 0, 2, -3], "two": [1, 2], "last": [-1], "picks": [0, 5, 2]},
}
POOL = "AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, pads=[1,1,1,1]%s>(x)"
FAULTS = [
    ("rk3588", 'ConvTranspose<auto_pad="SAME_LOWER", strides=[2,1]>(x, k)', MAP),
    ("rk3588", 'ConvTranspose<auto_pad="SAME_UPPER", strides=[2,2]>(x, k2)', MAP),
    ("rv1106", "ConvTranspose<output_shape=[18,19], strides=[2,2]>(x, k)", MAP),
    ("qnn-htp", "ConvTranspose<group=2, dilations=[2,1]>(x, k)", MAP),
    ("qnn-htp", POOL % "", MAP),
    ("qnn-htp", POOL % ", count_include_pad=1", MAP),
    ("qnn-htp", "Pad(x, two, , last)", MAP),
    ("rk3588", "Pad(x, pads)", MAP),
    ("rv1106", 'Pad<mode="reflect">(x, pads)', MAP),
    ("rv1106", "Gather<axis=-1>(x, picks)", MAP),
    ("rk3588", "LSTM<hidden_size=8>(x, w, r, , whole)", STEPS),
    ("rk3588", "LSTM<hidden_size=8>(x, w, r, , , , , p)", STEPS),
    ("qnn-htp", "LSTM<hidden_size=8, input_forget=1>(x, w, r)", STEPS),
    ("qnn-htp", "GRU<hidden_size=8>(x, w3, r3, , short)", STEPS),
    ("qnn-htp", "GRU<hidden_size=8, clip=0.3>(x, w3, r3)", STEPS),
    ("rk3588", "Reshape(x, column) z = Conv(t, pointwise)", (1, 4, 1)),
]


@pytest.mark.parametrize(("target", "call", "shape"), FAULTS)
def test_check_names_the_node_and_legalize_mends_it_exactly(target, call, shape):
    body = f"t = {call} y = Relu({'z' if 'z =' in call else 't'})"
    model, samples = network(body, f"float{list(shape)} x", opset=18, **ARRAYS), samples_of(*shape)
    assert [each.op for each in check(model, target=target).problems] == ops(model)[:1]
    report = legalize(model, target=target, calibration=samples)
    assert not report.problems and snr_on(samples, model, report.model) > 100
    if "whole" in call:
        assert ops(report.model) == ops(model)


SHUFFLE = "a = Reshape({}, halves) b = Transpose<perm=[0,2,1,3,4]>(a) y = Reshape(b, same)"
WIDE_POOL = "Pool<kernel_shape=[5,5], pads=[2,2,2,2], strides=[2,1]>(x)"
NEIGHBOURS = {
    **{"grouped": normal(4, 2, 1, 1), "depthwise": normal(4, 1, 3, 3), "gain": normal(4, 1, 1)},
    **{"wide": normal(32, 4, 1, 1), "thin": normal(16, 1, 3, 3), "bias": normal(32)},
    **{"halves": [1, 2, 2, 9, 10], "same": list(MAP), "sixteens": [16, 16], "uneven": [1, 3]},
    **{"order": [3, 0, 2], "starts": [1, 0], "stops": [99, -1], "spatial": [2, -1]},
    **{"steps": [2, 3], "one": [1], "twos": [2], "back": [-1], "far": [-99], "end": [99]},
    **{"ends": [0, 0, 5, 0, 0, 3], "rim": [0, 0, 1, 1, 0, 0, 1, 1]},
}
IN_PLACE = [
    ("rk3588", "Conv", f"t = Conv<group=2>(x, grouped) {SHUFFLE.format('t')}", MAP),
    (
        "rv1106",
        "Conv",
        't = Conv<group=4, auto_pad="SAME_UPPER">(x, depthwise) u = Mul(t, gain) '
        + SHUFFLE.format("u"),
        MAP,
    ),
    ("rk3588", "Conv", "t = Conv<group=2>(x, grouped) y = Gather<axis=1>(t, order)", MAP),
    (
        "rk3588",
        "Conv",
        "t = Conv<group=2>(x, grouped) a, b = Split<axis=1>(t, uneven) y = Concat<axis=1>(b, a)",
        MAP,
    ),
    ("rk3588", "MaxPool", f"y = Max{WIDE_POOL}", (1, 4, 9, 4)),
    ("rk3588", "Slice", "y = Slice(x, starts, stops, spatial, steps)", MAP),
    ("rv1106", "Slice", "y = Slice(x, one, end, back, twos)", (2, 5, 12)),
    ("rk3588", "Slice", "y = Slice(x, one, end, one, twos)", MAP),
    ("rk3588", "Slice", "y = Slice(x, back, far, one, back)", MAP),
    ("rk3588", "Pad", 'y = Pad<mode="reflect">(x, ends)', (1, 1, 40)),
    ("rk3588", "SpaceToDepth", "y = SpaceToDepth<blocksize=2>(x)", (1, 3, 8, 6)),
    ("rk3588", "ReduceMax", "y = ReduceMax(x, one)", MAP),
    ("rv1106", "ReduceMax", "y = ReduceMax<keepdims=0>(x, spatial)", MAP),
    ("rk3588", "ReduceMin", "y = ReduceMin<keepdims=0>(x, one)", (2, 5, 12)),
    ("ax650", "DepthToSpace", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', (1, 12, 3, 5)),
    (
        "ax650",
        "DepthToSpace",
        't = Conv(x, wide, bias) y = DepthToSpace<blocksize=2, mode="CRD">(t)',
        MAP,
    ),
    (
        "qnn-htp",
        "Split",
        "t = Conv(x, wide) a, b = Split<axis=1>(t, sixteens) y = Conv<group=16>(b, thin)",
        MAP,
    ),
    ("qnn-htp", "AveragePool", f"y = Average{WIDE_POOL}", (1, 4, 9, 4)),
    ("qnn-htp int8", "Pad", "y = Pad(x, rim)", MAP),
    ("qnn-htp uint16", "Sigmoid", "t = Conv(x, wide) s = Sigmoid(t) y = Mul(t, s)", MAP),
]


@pytest.mark.parametrize(("setting", "op", "body", "shape"), IN_PLACE)
def test_a_node_that_fails_for_its_size_or_its_neighbours_is_mended(setting, op, body, shape):
    build = dict(zip(("target", "quantize"), setting.split(), strict=False))
    model = network(body, f"float{list(shape)} x", opset=18, **NEIGHBOURS)
    assert [each.op for each in check(model, **build).problems] == [op]
    report = legalize(model, calibration=(samples := samples_of(*shape)), **build)
    assert not report.problems and snr_on(samples, model, report.model) > 100
    assert ops(report.model).count("Conv") <= max(ops(model).count("Conv"), 1)


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("rk3588", f"t = Conv<group=2>(x, grouped) u = Relu(t) {SHUFFLE.format('u')}"),
        ("rk3588", f"y = Max{WIDE_POOL}"),
        (
            "qnn-htp",
            "t = Conv(x, wide) a, b = Split<axis=1>(t, sixteens) y = Conv<group=16>(a, thin)",
        ),
        ("qnn-htp", "t = Conv(x, wide) s = Sigmoid(t) y = Mul(t, s)"),
    ],
)
def test_the_same_nodes_pass_where_the_compilers_get_them_right(target, body):
    assert check(network(body, f"float{list(MAP)} x", opset=18, **NEIGHBOURS), target=target).ok


def test_pixels_become_floats_before_they_reach_rockchip_s_npu(tmp_path):
    model = network("f = Cast<to=1>(x) y = Conv(f, pointwise)", f"uint8{list(MAP)} x", **ARRAYS)
    samples = [{"x": np.uint8(abs(each["x"]) * 50)} for each in samples_of(*MAP)]
    report = deploy(model, target="rk3588", calibration=samples, directory=tmp_path / "out")
    assert report.ok and [stage["outputs"] for stage in report.stages] == [["f"], ["y"]]


def test_a_model_in_float16_gets_an_opset_that_onnxruntime_can_quantize():
    model = network("t = Tanh(x) y = Mul(t, x)", "float16[1,8] x", "float16[1,8] y")
    samples = [{"x": np.float16(each["x"])} for each in samples_of(1, 8)]
    report = legalize(model, target="qnn-htp", calibration=samples)
    onnx.checker.check_model(quantized_for_qnn(report.model, samples), full_check=True)


def test_a_folded_shape_is_held_as_a_tensor(tmp_path):
    """rknn-toolkit2 can't load a Constant that has `value_ints`."""
    body = "s = Shape(x) f = Flatten(x) t = Tanh(f) u = Reshape(t, s) y = Conv(u, pointwise)"
    model = network(body, f"float{list(MAP)} x", **ARRAYS)
    deploy(model, target="rk3588", calibration=samples_of(*MAP), directory=tmp_path / "out")
    nodes = onnx.load(tmp_path / "out/stage0_npu/model.onnx").graph.node
    assert {node.attribute[0].name for node in nodes if node.op_type == "Constant"} == {"value"}


@pytest.mark.parametrize(
    ("window", "side", "is_coarse"), [(7, 16, True), (9, 16, False), (7, 7, False)]
)
def test_on_rockchip_a_small_pool_keeps_its_input_s_scale(window, side, is_coarse):
    """The average of noise is many times smaller than the noise, and so has few of its codes."""
    body = f"t = Add(x, x) y = AveragePool<kernel_shape=[{window},{window}]>(t)"
    model = network(body, f"float[1,64,{side},{side}] x")
    report = legalize(
        model, target="rk3588", calibration=(samples := samples_of(1, 64, side, side))
    )
    own = legalize(model, target="ax650", calibration=samples).quality["y"]["legalized_db"]
    assert (report.quality["y"]["legalized_db"] < own - 6) == is_coarse


def test_a_layer_norm_stays_one_op_in_16_bits_too():
    body = "t = MatMul(x, square) y = LayerNormalization(t, scale, scale)"
    model = network(body, "float[1,4,16] x", square=normal(16, 16), scale=normal(16))
    report = legalize(model, target="qnn-htp", quantize="uint16", calibration=samples_of(1, 4, 16))
    assert report.ok and "LayerNormalization" in ops(report.model)
