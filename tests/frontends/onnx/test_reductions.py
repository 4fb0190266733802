import pickle

import numpy as np
import onnxruntime
import pytest

import tilewise as tw
import tilewise.onnx
from tests.helpers import cli, make_model, node, save_model, unary_model

X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype("f4")


def assert_as_onnxruntime(model, feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    found = pickle.loads(pickle.dumps(tilewise.onnx.load(model))).run(feeds)
    for output, wanted in zip(session.get_outputs(), session.run(None, feeds), strict=True):
        np.testing.assert_allclose(found[output.name], wanted, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("attributes", [{}, {"axis": 1}, {"axis": -3}])
def test_softmax_took_all_later_axes_before_opset_13(opset, attributes):
    assert_as_onnxruntime(unary_model("Softmax", X.shape, opset=opset, **attributes), {"x": X})


def test_a_constant_of_one_element_counts_toward_the_rank():
    nodes = [node("Mul", "x c", "y"), node("ReduceMean", "y", "z", axes=[1], keepdims=0)]
    constants = {"c": np.full((1, 1, 1, 1), 2, "f4")}
    model = make_model(nodes, {"x": ["n", 3, 4]}, {"z": None}, constants)
    assert_as_onnxruntime(model, {"x": X})


def test_axes_that_are_an_input_may_change_from_run_to_run():
    nodes = [node("ReduceSum", "x axes", "y", keepdims=0), node("Softmax", "y", "z")]
    model = make_model(nodes, {"x": [2, 3, 4], "axes": ("int64", ["k"])}, {"z": None})
    loaded = tilewise.onnx.load(model)
    for axes in ((0,), (2, 0), (0,)):
        found = loaded.run({"x": X, "axes": np.array(axes)})["z"]
        np.testing.assert_array_equal(found, tw.softmax(tw.sum(X, axes)))


def test_bad_and_computed_axes_name_the_node():
    with pytest.raises(ValueError, match=r"/ArgMax \(ArgMax\) works along the axes \[2\]"):
        tilewise.onnx.load(unary_model("ArgMax", axis=2))
    nodes = [node("Neg", "a", "axes"), node("ReduceSum", "x axes", "z")]
    model = make_model(nodes, {"x": [2], "a": ("int64", [1])}, {"z": None})
    with pytest.raises(tw.UnsupportedError, match="takes its axes 'axes' from another node"):
        tilewise.onnx.load(model)


def test_the_command_line_runs_a_reduction_and_does_not_plan_one(tmp_path):
    model, out = (
        save_model(unary_model("Softmax", X.shape), tmp_path / "m.onnx"),
        tmp_path / "o.npz",
    )
    np.save(tmp_path / "x.npy", X)
    run = ("run", model, "--input", f"x={tmp_path / 'x.npy'}", "-o", out)
    assert cli(*run).status == 0
    np.testing.assert_array_equal(np.load(out)["z"], tw.softmax(X))
    assert cli(*run, "--quantize", "uint8", "--calibration", tmp_path / "x.npy").status == 0
    np.testing.assert_allclose(np.load(out)["z"], tw.softmax(X), atol=0.02)
    assert cli(*run, "--target", "ascend-a2").status == 0
    np.testing.assert_allclose(np.load(out)["z"], tw.softmax(X), rtol=1e-6)
    refused = cli("plan", model, "--target", "ax620e")
    assert refused.status and "softmax works along an axis" in refused.stderr
