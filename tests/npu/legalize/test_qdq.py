"""Models that come quantized."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.npu.legalize.test_cost import between_convs
from tests.ort_judge import ops, quantized, run
from tilewise.onnx import legalize
from tools.judge_cases import snr


def scales(model):
    """Of each QuantizeLinear, by its name."""
    stored = {it.name: numpy_helper.to_array(it) for it in model.graph.initializer}
    nodes = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    return {node.name: [stored[name].item() for name in node.input[1:]] for node in nodes}


def assert_wholly_quantized(model):
    made_by = {name: node.op_type for node in model.graph.node for name in node.output}
    floats = {it.name for it in model.graph.initializer if it.data_type == onnx.TensorProto.FLOAT}
    for node in model.graph.node:
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            data = node.input[:1] if node.op_type in ("Clip", "Reshape") else node.input
            assert {made_by.get(name) for name in data} == {"DequantizeLinear"}, node.name
            readers = {it.op_type for it in model.graph.node if node.output[0] in it.input}
            assert readers == {"QuantizeLinear"}, node.name
            assert floats.isdisjoint(data)


@pytest.mark.parametrize(
    ("op", "target", "dtype"),
    [
        ("Sin", "qnn-htp", "uint8"),
        ("Floor", "qnn-htp", "uint8"),
        ("Sin", "qnn-htp", "uint16"),
        ("Exp", "rk3588", "int8"),
    ],
)
def test_it_comes_out_wholly_quantized_on_its_own_scales(op, target, dtype):
    original, samples = between_convs(op, channels=8)
    samples = [{"x": np.float32(sample["x"])} for sample in samples]
    model = quantized(original, samples, dtype)
    options = {"target": target, "avoid": [op, "Ceil"], "max_loss": 3}
    report = legalize(model, calibration=samples, validation=samples, **options)
    assert report.ok and report.quantize == dtype and op not in ops(report.model)
    onnx.checker.check_model(report.model, full_check=True)
    assert_wholly_quantized(report.model)
    assert scales(model).items() <= scales(report.model).items()

    true, before, after = (
        [run(it, **s) for s in samples] for it in (original, model, report.model)
    )
    assert snr(np.array(true), np.array(after)) > snr(np.array(true), np.array(before)) - 3


def test_a_node_that_the_quantizer_left_in_float_is_quantized_too():
    original, samples = between_convs("Sin", channels=8)
    samples = [{"x": np.float32(sample["x"])} for sample in samples]
    model = quantized(original, samples)
    output = model.graph.output[0]
    model.graph.node.append(onnx.helper.make_node("Atan", ["y"], ["z"], "last/Atan"))
    output.name = "z"
    report = legalize(model, target="qnn-htp", avoid=["Atan"], calibration=samples, max_loss=np.inf)
    assert_wholly_quantized(report.model)
    assert list(report.model.graph.output) == [output]
    assert snr(run(model, **samples[0]), run(report.model, **samples[0])) > 30
