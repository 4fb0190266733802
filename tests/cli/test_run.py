import pickle

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from tests.helpers import cli, make_model, node, npy_bytes, save_model, sin_case, unary_model

X = np.arange(255, dtype=np.float32).reshape(1, 255)
RUN = ("run", "sin.onnx", "--input", "x=x.npy", "-o", "out.npz")
CALIBRATE = ("--calibration", "input_data.tar")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sin_case(tmp_path)
    np.save("x.npy", X.astype(np.float64))
    return tmp_path


def outputs():
    with np.load("out.npz") as file:
        return dict(file)


def snap(values, low, high, levels=255):
    """Min-max quantization and back, written apart from the product's."""
    low, high = min(float(low), 0), max(float(high), 0)
    scale = (high - low) / levels
    zero = round(-low / scale)
    codes = np.clip(np.rint(values / np.float32(scale)) + zero, 0, levels)
    return (codes - zero) * np.float32(scale)


def test_a_float64_file_runs_in_the_models_float32():
    result = cli(*RUN, "--json")
    assert (result.status, result.stderr) == (0, "")
    assert result.json["outputs"] == {"z": {"dtype": "float32", "shape": [1, 255]}}
    expected = np.sin(X.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_max_ulp(outputs()["z"], expected, 1)


def test_the_sin_model_gets_the_scales_of_pulsar2s_log():
    report = cli(*RUN, "--quantize", "uint8", *CALIBRATE, "--json").json
    grids = {name: (round(t["scale"], 8), t["zero_point"]) for name, t in report["tensors"].items()}
    assert grids == {"x": (0.99607843, 0), "z": (0.00784275, 128)}
    assert report["errors"]["z"]["max_error"] == pytest.approx(0.49, abs=0.01)
    expected = snap(np.sin(snap(X, 0, 254)), np.sin(X).min(), np.sin(X).max())
    np.testing.assert_array_equal(outputs()["z"], expected, strict=True)
    text = cli(*RUN, "--quantize", "UINT8", *CALIBRATE).stdout
    assert all(figure in text for figure in ("0.99607843", "0.00784275", "128", "0.49"))


@pytest.mark.parametrize(
    ("dtype", "zero_point", "bound"),
    [("int8", -128, 0.5), ("uint16", 0, 0.003), ("int16", -32768, 0.003)],
)
def test_other_types_follow_the_same_rule(dtype, zero_point, bound):
    report = cli(*RUN, "--quantize", dtype, *CALIBRATE, "--json").json
    assert report["tensors"]["x"]["zero_point"] == zero_point
    assert 0 < np.abs(outputs()["z"] - np.sin(X)).max() < bound


def test_an_npu_target_brings_its_own_type_and_rule():
    def input_grid(*flags):
        return cli(*RUN, *CALIBRATE, "--json", *flags).json["tensors"]["x"]

    assert input_grid("--target", "AX630C")["dtype"] == "uint8"
    assert input_grid("--target", "rk3588")["dtype"] == "int8"
    power_of_two = input_grid("--target", "rk3588", "--quantize", "int16")
    assert (power_of_two["scale"], power_of_two["zero_point"]) == (2**-7, 0)


def test_inner_tensors_and_weights_are_quantized_but_exponents_are_not(folder):
    weights = np.linspace(-1, 0.3, 255, dtype=np.float32)
    nodes = [node("Mul", "x w", "m"), node("Pow", "m two", "z")]
    constants = {"w": weights, "two": np.float32(2)}
    save_model(make_model(nodes, {"x": [1, 255]}, {"z": [1, 255]}, constants), "sin.onnx")
    report = cli(*RUN, "--quantize", "uint8", *CALIBRATE, "--json").json
    assert list(report["tensors"]) == ["x", "w", "m", "z"]
    m = X * weights
    inner = snap(snap(X, 0, 254) * snap(weights, -1, weights.max()), m.min(), m.max())
    np.testing.assert_array_equal(outputs()["z"], snap(inner * inner, 0, (m * m).max()))


def test_infinite_values_are_left_out_of_a_range_with_a_note():
    save_model(unary_model("Log"), "sin.onnx")
    report = cli(*RUN, "--quantize", "uint8", *CALIBRATE, "--json").json
    assert report["tensors"]["z"]["scale"] == pytest.approx(np.log(254) / 255)
    assert "'z' was NaN or infinite" in report["notes"][0]


def test_images_take_a_mean_and_a_std():
    save_model(unary_model("Neg", [1, 3, 2, 2]), "sin.onnx")
    Image.new("RGB", (4, 4), (10, 20, 30)).save("a.png")
    flags = ["--mean", "-2", "0", "2", "--std", "2,4,7", "--calibration", "a.png", "--json"]
    report = cli("run", "sin.onnx", "--input", "x=a.png", "-o", "out.npz", *flags).json
    assert report["tensors"]["x"]["scale"] == pytest.approx(6 / 255)
    np.testing.assert_allclose(outputs()["z"][0, :, 0, 0], [-6, -5, -4], atol=0.02)


@pytest.mark.parametrize(
    "inputs",
    [
        "--input a=x.npy --input b=1:0=two.npy",
        "--input b=1:0=two.npy a=x.npy",
        "--input=a=x.npy b=1:0=two.npy",
        "--input both.npz",
    ],
)
def test_several_inputs_and_awkward_names(inputs):
    nodes = [node("Sub", "a b=1:0", "file"), node("Neg", "a", "/n/out")]
    shapes = {"a": [1, 255], "b=1:0": []}
    save_model(make_model(nodes, shapes, {"file": None, "/n/out": None}), "m.onnx")
    np.save("two.npy", 2.0)
    np.savez("both.npz", **{"a": X, "b=1:0": 2})
    assert cli("run", *inputs.split(), "m.onnx", "-o", "out.npz").status == 0
    np.testing.assert_equal(outputs(), {"file": X - 2, "/n/out": -X})


def test_bfloat16_outputs_are_written_as_float32():
    save_model(unary_model("Neg", dtype=ml_dtypes.bfloat16), "sin.onnx")
    assert cli(*RUN).status == 0
    np.testing.assert_array_equal(outputs()["z"], -X, strict=True)


def test_names_stay_text_in_the_terminal():
    name = "[/red]:smile:\x1b[2J"
    save_model(make_model([node("Sin", "x", [name])], {"x": [1, 255]}, {name: None}), "sin.onnx")
    text = cli(*RUN, "--quantize", "uint8", *CALIBRATE).stdout
    assert text.count(r"[/red]:smile:\x1b[2J") == 3
    assert "\x1b" not in text


QUANTIZED = make_model(
    [node("QuantizeLinear", "x s", "z")], {"x": [1, 255]}, {"z": None}, {"s": np.float32(1)}
)


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({"sin.onnx": b""}, "", "is empty"),
        ({"sin.onnx": unary_model("Sin").SerializeToString()[:30]}, "", "cut off"),
        ({"sin.onnx": unary_model("Hardmax").SerializeToString()}, "", "not an element-wise"),
        ({"x.npy": npy_bytes(np.ones(7))}, "", "needs [1, 255]"),
        ({"x.npy": npy_bytes(np.array([{}]))}, "", "pickled"),
        ({"x.npy": pickle.dumps(X)}, "", "pickled"),
        ({}, "--input y=x.npy", "inputs are: x"),
        ({}, "--input x=x.npy", "twice"),
        ({}, "--input-shape x=1,2", "does not fit"),
        ({}, "--input-shape 1,255", "NAME=1,3,224,224"),
        ({}, "--precision best", "high"),
        ({}, "--target cpuu", "cpu"),
        ({}, "--target ax650", "--calibration"),
        ({}, "--quantize uint8", "--calibration"),
        ({}, "--quantize float16 --calibration x.npy", "uint8, int8"),
        ({}, "--quantize uint8 --calibration nowhere", "does not exist"),
        ({"sin.onnx": QUANTIZED.SerializeToString()}, "--calibration x.npy", "quantized already"),
        ({}, "--mean red", "not a list of numbers"),
        ({}, "-o sin.onnx", "also an input"),
        ({}, "--nonsense", "No such option"),
    ],
)
def test_bad_input_exits_2_and_harms_no_file(folder, files, flags, cause):
    for name, content in {"out.npz": b"earlier", **files}.items():
        (folder / name).write_bytes(content)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    plain, as_json = cli(*RUN, *flags.split()), cli(*RUN, *flags.split(), "--json")
    assert (plain.status, plain.stdout, as_json.status) == (2, "", 2)
    assert cause in plain.stderr
    assert as_json.json == {"ok": False, "error": plain.stderr.removeprefix("error: ").strip()}
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_path_under_the_home_of_no_user_is_a_missing_file():
    outcome = cli("run", "sin.onnx", "--input", "x=~no-such-user/x.npy", "-o", "out.npz")
    assert outcome.status == 2 and "does not exist" in outcome.stderr
