"""The simulation of `qnn-htp`, against onnxruntime's own quantizer for that chip."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests.frontends.onnx.graphs import parse
from tests.helpers import cli, save_model
from tests.ort_judge import quantized_for_qnn, run
from tilewise.onnx import legalize
from tools.judge_cases import snr

RANDOM = np.random.default_rng(0)
SHAPE = (1, 16, 16, 16)
SAMPLES = [{"x": x} for x in RANDOM.normal(size=(2, *SHAPE)).astype(np.float32)]


def with_outlier(*shape):
    values = RANDOM.normal(0, 0.1, shape)
    values.flat[0] = 30
    return values


CONSTANTS = {
    "matrix": with_outlier(16, 16),
    "gains": with_outlier(16),
    "table": with_outlier(64, 16)[::-1],  # No sample reaches the outlier's row.
    "kernel": RANDOM.normal(0, 0.3, (16, 16, 1, 1)),
    "faint_kernel": RANDOM.normal(0, 1e-6, (16, 16, 1, 1)),
    "zeros": np.zeros(16),
    "faint": np.array(1e-6),
    "small": np.array(1e-3),
    "low": np.array(-8.0),
}
NORM = "y = InstanceNormalization(%s, gains, zeros)"
CASES = {
    "a MatMul's weights": "t = MatMul(x, matrix) y = Tanh(t)",
    "a MatMul's weights on the left": "t = MatMul(matrix, x) y = Tanh(t)",
    "a Gemm's weights": "rows = Reshape(x, flat) t = Gemm(rows, matrix) y = Tanh(t)",
    "a faint tensor": "y = Mul(x, faint)",
    "faint weights": "y = Conv(x, faint_kernel)",
    "a small Sigmoid": "t = Add(x, low) y = Sigmoid(t)",
    "a small Tanh": "t = Mul(x, small) y = Tanh(t)",
    "a pool": "t = Conv(x, kernel) y = AveragePool<kernel_shape=[8,8]>(t)",
    "an embedding": "rows = ArgMax<axis=1>(x) y = Gather(table, rows)",
    "a norm's scale": NORM % "x",
    "a norm's scale beside weights": "t = Conv(x, kernel) " + NORM % "t",
}


def model_of(body):
    model = parse(body, inputs=f"float{list(SHAPE)} x", outputs="float y")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    read = {name for node in model.graph.node for name in node.input}
    arrays = {name: array.astype(np.float32) for name, array in CONSTANTS.items()}
    arrays["flat"] = np.array([-1, 16])
    model.graph.initializer.extend(numpy_helper.from_array(arrays[n], n) for n in read & {*arrays})
    return model


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
@pytest.mark.parametrize("case", CASES)
def test_quality_is_what_the_quantizer_gives(case, dtype):
    model = model_of(CASES[case])
    has_weights = any(op in CASES[case] for op in ("Conv", "Gemm", "MatMul"))
    weights = "int8" if has_weights or dtype == "int16" else "uint8"
    judged = quantized_for_qnn(model, SAMPLES, dtype, weights)
    measured = snr(*(np.array([run(each, **x) for x in SAMPLES]) for each in (model, judged)))
    options = {"calibration": SAMPLES, "validation": SAMPLES, "exact_only": True}
    report = legalize(model, target="qnn-htp", quantize=dtype, **options)
    assert report.quality["y"]["original_db"] == pytest.approx(measured, abs=0.5)


def test_run_rounds_a_sigmoid_to_the_fixed_grid(tmp_path):
    model = save_model(model_of(CASES["a small Sigmoid"]), tmp_path / "m.onnx")
    np.save(data := tmp_path / "x.npy", SAMPLES[0]["x"])
    flags = ("--target", "qnn-htp", "--quantize", "uint16", "--calibration", data)
    assert cli("run", model, "--input", f"x={data}", *flags, "-o", tmp_path / "y.npz").status == 0
    codes = np.load(tmp_path / "y.npz")["y"] * 2**16
    assert codes.any() and np.array_equal(codes, codes.round())
