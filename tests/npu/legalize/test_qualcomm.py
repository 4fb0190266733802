"""The forms that Qualcomm's tools need, judged by what ONNX Runtime's quantizer makes of them."""

import numpy as np
import onnx
import pytest

from tests.npu.legalize.networks import network, normal, samples_of, snr_on
from tests.ort_judge import ops, quantized_for_qnn
from tilewise.onnx import check, deploy, legalize

WIDTH = 32
OUTLIERS = np.where(np.arange(WIDTH) < 2, 25, 1)
ARRAYS = {
    **{"g": np.where(OUTLIERS > 1, 0.05, 1 + normal(WIDTH) / 8), "b": normal(WIDTH, seed=2) / 9},
    **{"w": normal(WIDTH, WIDTH), "uneven": normal(WIDTH, WIDTH) * OUTLIERS},
    **{"two": 2.0, "tiny": 1e-5, "six": 6.0, "zero": 0.0, "rows": [-1, WIDTH], "all": [1, -1]},
}
SPELLED = (
    "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q) "
    "e = Add(v, tiny) s = Sqrt(e) "
)
NORMS = {
    "op": ("n = LayerNormalization(x, g, b)", 17),
    "op, then its bias": ("u = LayerNormalization(x, g) n = Add(b, u)", 17),
    "TorchScript": (SPELLED + "u = Div(d, s) k = Mul(u, g) n = Add(k, b)", 11),
    "reciprocal": (SPELLED + "r = Reciprocal(s) u = Mul(d, r) n = Mul(g, u)", 14),
}
SAMPLES = [{"x": np.float32(x * OUTLIERS)} for x in normal(4, 1, 8, WIDTH, seed=3)]


def model_of(body, opset=17):
    return network(body, f"float[1,8,{WIDTH}] x", opset=opset, **ARRAYS)


def stored_type(quantized, op, index):
    """That of the codes which this input of the only such node is made from."""
    (reader,) = (node for node in quantized.graph.node if node.op_type == op)
    (source,) = (node for node in quantized.graph.node if reader.input[index] in node.output)
    (zero,) = (each for each in quantized.graph.initializer if each.name == source.input[2])
    return onnx.numpy_helper.to_array(zero)


@pytest.mark.parametrize("spelling", NORMS)
def test_a_layer_norm_is_one_op_whose_scale_the_stock_quantizer_stores_unsigned(spelling):
    body, opset = NORMS[spelling]
    model = model_of(f"{body} y = MatMul(n, w)", opset)
    report = legalize(model, target="qnn-htp", calibration=SAMPLES)
    assert report.ok and check(report.model, target="qnn-htp").ok
    assert ops(report.model) == ["Constant", "LayerNormalization", "MatMul"]
    assert snr_on(SAMPLES, model, report.model) > 110
    on_chip = quantized_for_qnn(report.model, SAMPLES)
    assert stored_type(on_chip, "LayerNormalization", 1).dtype == np.uint8
    predicted = report.quality["y"]["legalized_db"]
    assert snr_on(SAMPLES, model, on_chip) == pytest.approx(predicted, abs=1)
    scale = report.model.graph.node[0].output[0]
    assert report.vendor_settings == {"init_overrides": {scale: [{"quant_type": "QUInt8"}]}}


def test_a_norm_stays_written_out_where_its_op_is_avoided_or_kept():
    model = model_of(NORMS["op"][0] + " y = MatMul(n, w)")
    options = {"target": "qnn-htp", "calibration": SAMPLES, "max_loss": np.inf}
    avoided = legalize(model, avoid=["LayerNormalization"], **options)
    assert "LayerNormalization" not in ops(avoided.model) and not avoided.problems
    assert legalize(model, keep=["LayerNormalization:n"], **options).problems


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, uneven)",
        "t = Transpose(w) u = MatMul(x, t) h = MatMul(u, uneven) y = Add(h, b)",
    ],
)
def test_weights_with_uneven_channels_get_a_scale_for_each(body):
    model, samples = model_of(body), samples_of(1, 8, WIDTH)
    report = legalize(model, target="qnn-htp", calibration=samples, quantize="uint16")
    assert snr_on(samples, model, report.model) > 110
    assert stored_type(quantized_for_qnn(report.model, samples), "Gemm", 1).shape == (WIDTH,)
    assert report.quality["y"]["legalized_db"] > report.quality["y"]["original_db"] + 3


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w) a = Add(h, b) y = Relu(a)",
        "h = MatMul(x, w) t = Transpose(h) r = Reshape(t, all) y = Clip(r, zero, six)",
        "f = Reshape(x, rows) h = Gemm(f, w) r = Reshape(h, all) y = Relu(r)",
        "f = Reshape(x, rows) h = Gemm(f, uneven) r = Reshape(h, all) y = Tanh(r)",
    ],
)
def test_no_reshape_changes_its_scale(body, tmp_path):
    """Qualcomm's compiler runs out of memory on some models that have one."""
    model, samples = model_of(body), samples_of(1, 8, WIDTH)
    report = deploy(model, target="qnn-htp", calibration=samples, directory=tmp_path / "out")
    stage = onnx.load(tmp_path / "out" / report.stages[0]["file"])
    assert snr_on(samples, model, stage) > 90
    assert ops(stage)[ops(stage).index("Gemm") + 1] in ("Relu", "Clip")


def test_a_repair_that_only_shows_in_16_bits_is_kept_for_a_mix():
    """The offset leaves 8 bits nothing but noise, with or without a Clip."""
    body = "e = Exp(x) t = Mul(e, e) p = Tanh(t) u = Add(p, far) a = Abs(u) y = Sub(a, far)"
    model, samples = network(body, "float[8,8] x", far=2000.0), samples_of(8, 8)
    for sample in samples:
        sample["x"][0, 0] = 7
    report = legalize(model, target="qnn-htp", calibration=samples, quantize="mixed")
    assert report.ok and "is clipped" in report.rewrites[0].strategy


def test_an_infinite_mask_is_softened_however_little_it_matters_or_else_is_a_problem():
    arrays = {"mask": np.where(np.tri(8), 0, -np.inf), "faint": 1e-4}
    body = "t = Add(x, mask) p = Softmax(t) u = Mul(p, faint) y = Add(u, x)"
    model, samples = network(body, "float[8,8] x", **arrays), samples_of(8, 8)
    softened, exact = (
        legalize(model, target="qnn-htp", calibration=samples, exact_only=only)
        for only in (False, True)
    )
    for report in (softened, exact):
        stored = quantized_for_qnn(report.model, samples).graph.initializer
        scales = [onnx.numpy_helper.to_array(each) for each in stored if "scale" in each.name]
        assert np.isfinite(scales).all() == report.ok
    assert softened.ok and "'t' is not always finite" in exact.problems[0].reason
