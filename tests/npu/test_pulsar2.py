import io
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import tilewise.onnx
from tests.frontends.onnx.graphs import parse
from tests.helpers import npy_bytes, save_model, write_tar
from tilewise._errors import BadValueError, UnsupportedError
from tilewise.frontends.onnx.loader import annotate, load_model
from tilewise.frontends.onnx.tensors import TensorSpec
from tilewise.npu.pulsar2 import read_config

AS_TYPED = """{
  // it's the model
  "input": "model#1.onnx",   # Python's kind of comment, with a "quote
  "targetHardware": "AX620E", /* # */
  "input_shapes": "in:0:1x3x2x2; mask: 1X4;",
  "quant": {
    "input_configs": [{
      "tensor_name": "DEFAULT", "calibration_dataset": "./images.tar", "calibration_size": 2.0,
      "calibration_mean": [10, 20.0, 30], "calibration_std": [2, 4, 5],
    },],
    "layer_configs": [
      {"start_tensor_names": ["DEFAULT"], "end_tensor_names": ["DEFAULT"], "data_type": "U16"},
      {"op_type": "Conv", "weight_data_type": "FP32"},
    ],
  },
  "input_processors": [{"tensor_name": "DEFAULT", "tensor_format": "BGR", "src_dtype": "U8"}],
  "compiler": {"check": 0}
}"""


def config(folder, **quant):
    (folder / "config.json").write_text(json.dumps({"quant": quant}))
    return read_config(folder / "config.json")


def spec(name, *shape):
    return TensorSpec(name, np.dtype("float32"), shape)


def test_a_config_as_users_write_it(tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (5, 7), (130, 60, 30)).save(picture, "PNG")
    write_tar(tmp_path / "images.tar", {f"{i}.png": picture.getvalue() for i in range(3)})
    (tmp_path / "model#1.onnx").touch()
    (tmp_path / "config.json").write_text(AS_TYPED, encoding="utf-8-sig", newline="\r\n")

    read = read_config(tmp_path / "config.json")

    assert (read.model, read.target, read.quantize) == (
        tmp_path / "model#1.onnx",
        "AX620E",
        "uint16",
    )
    assert read.input_shapes == {"in:0": (1, 3, 2, 2), "mask": (1, 4)}
    samples = list(read.samples([spec("x", 1, 3, 2, 2)]))
    assert len(samples) == 2
    assert samples[0]["x"][0, :, 0, 0].tolist() == [(30 - 10) / 2, (60 - 20) / 4, (130 - 30) / 5]


def test_each_input_has_its_own_data(tmp_path):
    entries = []
    for name, start in (("b", 100), ("DEFAULT", 0)):
        files = {f"{i:02}.npy": npy_bytes(np.float32([start + i])) for i in range(40)}
        dataset = str(write_tar(tmp_path / f"{name}.tar", files))
        entries.append({"tensor_name": name, "calibration_dataset": dataset})
    inputs = [spec("a", 1), spec("b", 1)]
    samples = list(config(tmp_path, input_configs=entries).samples(inputs))
    assert [(s["a"][0], s["b"][0]) for s in samples] == [(i, 100 + i) for i in range(32)]
    everything = [{**entry, "calibration_size": -1} for entry in entries]
    assert config(tmp_path, input_configs=everything).samples(inputs).count == 40
    with pytest.raises(BadValueError, match="no data for input 'a'"):
        config(tmp_path, input_configs=entries[:1]).samples(inputs)
    with pytest.raises(BadValueError, match="'b', which is not an input"):
        config(tmp_path, input_configs=entries).samples(inputs[:1])


def test_pickled_data_is_refused(tmp_path):
    entry = {"calibration_dataset": "d.tar", "calibration_format": "NumpyObject"}
    with pytest.raises(UnsupportedError, match=r"\.npz"):
        config(tmp_path, input_configs=[entry]).samples([spec("x", 1)])


def test_layer_types(tmp_path):
    model = parse("[A] a = Sin(x) [B] b = Sin(a) [C] c = Cos(b) [D] d = Tan(a) [E] y = Add(c, d)")
    layers = [
        {"layer_name": "C", "data_type": "FP32"},
        {"start_tensor_names": ["a"], "end_tensor_names": ["c"], "data_type": "S16"},
        {"op_types": ["Sin", "Add"], "data_type": "U16"},
    ]
    read = config(tmp_path, layer_configs=layers)
    assert read.quantize is None
    assert read.layer_types(annotate(load_model(model))) == {
        "A": "uint16",
        "B": "uint16",
        "C": "float32",
        "E": "uint16",
    }


def test_a_stretch_wins_over_the_whole_model_and_ops_type_what_is_inserted(tmp_path):
    layers = [
        {"start_tensor_names": "x", "end_tensor_names": "a", "data_type": "S16"},
        {"start_tensor_names": "DEFAULT", "end_tensor_names": "DEFAULT", "data_type": 3},
        {"op_type": "Conv", "data_type": "U8"},
    ]
    read = config(tmp_path, layer_configs=layers)
    model = load_model(parse("[A] a = Sin(x) [B] y = Cos(a)"))
    assert read.layer_types(model) == {"A": "int16", "B": "uint16"}
    assert read.rewrite_type("int16", ["Clip", "Conv"]) == "uint8"
    assert read.rewrite_type("int16", ["Mul"]) == "int16"


@pytest.mark.parametrize(
    "text", ["a:1x3,0:2x4", "a:1x3, 0:2x4,", "a:1,3;0:2,4", "a:1,3,0:2,4", "a: 1x3 0: 2X4"]
)
def test_input_shapes_as_users_write_them(tmp_path, text):
    (tmp_path / "config.json").write_text(json.dumps({"input_shapes": text}))
    assert read_config(tmp_path / "config.json").input_shapes == {"a": (1, 3), "0": (2, 4)}


def test_input_shapes_may_change_a_fixed_size(tmp_path):
    model = onnx.shape_inference.infer_shapes(parse("a = Relu(x) y = Atan(a)"))
    x = np.linspace(-1, 2, 100, dtype=np.float32).reshape(1, 4, 5, 5)
    settings = {"input": str(save_model(model, tmp_path / "m.onnx")), "input_shapes": "x:1x4x5x5"}
    (path := tmp_path / "config.json").write_text(json.dumps(settings))
    report = tilewise.onnx.legalize(config=path, avoid=["Atan"], calibration=[{"x": x}])
    onnx.checker.check_model(report.model, full_check=True)
    session = onnxruntime.InferenceSession(report.model.SerializeToString())
    assert session.get_outputs()[0].shape == [1, 4, 5, 5]
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.arctan(x.clip(0)), atol=0.02)


def test_keys_that_are_not_applied_are_named(tmp_path):
    def notes(**settings):
        (path := tmp_path / "config.json").write_text(
            json.dumps({"target_hardware": 0, **settings})
        )
        return " ".join(tilewise.onnx.check(parse("[A] y = Relu(x)"), config=path).notes)

    usual = {"layer_name": "A", "data_type": "U16", "weight_data_type": "S8"}
    assert not notes(
        op_processors=[], quant={"enable_smooth_quant": False, "layer_configs": [usual]}
    )
    layer = {**usual, "layer_name": "Lost", "weight_data_type": "FP32", "output_data_type": "FP32"}
    quant = {"highest_mix_precision": True, "enable_smooth_quant": True}
    patches = {"op_processors": [{"op_name": "A"}], "const_processors": [{"name": "w"}]}
    text = notes(**patches, quant={**quant, "layer_configs": [layer]}, input_shape="x:1")
    for word in (*patches, *quant, "weight_data_type", "output_data_type", "Lost", "input_shapes?"):
        assert word in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"input": "a" "quant": {}}', "not valid JSON: line 2"),
        ("[]", "one JSON object"),
        ('{"quant": []}', "quant must be a table"),
        ('{"input_shapes": "1x3"}', "input_shapes has"),
        (
            '{"quant": {"input_configs": [{}]}}',
            r"input_configs\[0\].calibration_dataset is missing",
        ),
        ('{"quant": {"layer_configs": [{"data_type": "U4"}]}}', "one of U8"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param(" " * 300_000, "the limit", id="large"),
    ],
)
def test_a_broken_config(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(BadValueError, match=message):
        read_config(tmp_path / "config.json")


def test_a_mean_and_std_are_not_for_arrays(tmp_path):
    dataset = str(write_tar(tmp_path / "d.tar", {"0.npy": npy_bytes(np.float32([7]))}))
    entry = {"calibration_dataset": dataset, "calibration_format": 1, "calibration_size": "-1"}
    entry |= {"calibration_mean": ["1.5"], "calibration_std": [0]}
    samples = config(tmp_path, input_configs=[entry]).samples([spec("x", 1)])
    assert [it["x"].tolist() for it in samples] == [[7]]
    assert "not applied to x" in samples.notes[0]
