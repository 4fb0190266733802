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
