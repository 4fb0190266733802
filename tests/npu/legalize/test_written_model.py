"""What holds for every model that `legalize` writes."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from tests.npu.legalize.test_quality import model_of, uniform
from tests.ort_judge import quantized
from tilewise import TilewiseError
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.onnx import legalize

WEIGHTS = "float[4, 4, 1, 1] w = {" + ", ".join(["0.3", "-0.2"] * 8) + "}"
WINDOW = {"kernel_shape", "strides", "dilations", "pads"}


def left_out(node, opset):
    formals = onnx.defs.get_schema(node.op_type, opset).attributes.items()
    wanted = {name for name, formal in formals if formal.default_value.type}
    return (wanted | WINDOW if node.op_type == "Conv" else wanted) - {
        a.name for a in node.attribute
    }


@pytest.mark.parametrize(
    ("body", "options", "emitted"),
    [
        ("y = Celu<alpha=2.0>(x)", {"target": "ax650", "toolchain": "6.0"}, "Elu"),
        ("e = Elu(x) y = Neg(e)", {"target": "ax650"}, "Elu"),
        ("h = Conv(x, w) e = Exp(h) y = Conv(e, w)", {"target": "rk3588"}, "Conv"),
        ("y = LogSoftmax(x)", {"target": "rv1106", "avoid": ["Softmax"]}, "Reshape"),
        ("y = HardSwish(x)", {"target": "qnn-htp", "avoid": ["HardSwish"]}, "HardSigmoid"),
    ],
)
def test_every_attribute_is_written_out(body, options, emitted):
    model = model_of(body, constants=WEIGHTS)
    written = legalize(model, calibration=uniform(-2, 2), max_loss=np.inf, **options).model
    assert emitted in {node.op_type for node in written.graph.node}
    (opset,) = (each.version for each in written.opset_import if not each.domain)
    changed = [node for node in written.graph.node if "w" not in node.input]
    assert not [(node.op_type, names) for node in changed if (names := left_out(node, opset))]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_new_quantization_nodes_get_only_the_attributes_that_they_have(dtype):
    data = uniform(-2, 2)
    model = quantized(model_of("y = Celu(x)"), data, dtype)
    report = legalize(model, target="qnn-htp", calibration=data, max_loss=np.inf)
    assert report.rewrites
    onnxruntime.InferenceSession(report.model.SerializeToString()).run(None, data[0])


def test_the_newest_file_format_is_lowered_to_one_that_onnxruntime_reads():
    model, data = model_of("y = Relu(x)"), uniform(-1, 1)
    model.ir_version = onnx.IR_VERSION + 1
    written = legalize(model, target="rk3588", calibration=data).model
    onnxruntime.InferenceSession(written.SerializeToString()).run(None, data[0])


def test_a_model_that_would_not_load_is_not_returned(monkeypatch):
    finished = Simulator.finished

    def spoilt(simulator, edits):
        model = finished(simulator, edits)
        model.graph[0].attributes.add(ir.AttrInt64("stray", 1))
        return model

    monkeypatch.setattr(Simulator, "finished", spoilt)
    with pytest.raises(TilewiseError, match=r"(?s)not written.*stray.*fault in Tilewise"):
        legalize(model_of("y = Relu(x)"), target="rk3588", calibration=uniform(-1, 1))


def test_a_model_with_a_sequence_is_measured_and_written():
    body = "r = Relu(x) s = SequenceConstruct(r, x) y = ConcatFromSequence<axis=0>(s)"
    data = uniform(-1, 1)
    report = legalize(model_of(body, "float[2,4,32,32] y"), target="rk3588", calibration=data)
    assert report.quality["y"]["legalized_db"] > 40
    onnxruntime.InferenceSession(report.model.SerializeToString()).run(None, data[0])
