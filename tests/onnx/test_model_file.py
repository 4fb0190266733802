import numpy as np
import onnx
import pytest

from tests.helpers import make_model, node, save_model, unary_model
from tilewise._errors import BadTypeError, BadValueError
from tilewise.onnx import model_file
from tilewise.onnx.model_file import model_inputs, read_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"<html>Not found</html>", "not an ONNX"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(BadValueError, match=f"model.onnx .*{cause}"):
        read_model(path)


def test_a_file_cut_off_at_any_byte_is_refused(tmp_path):
    whole = unary_model("Sin").SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(BadValueError, match="cut off"):
            read_model(tmp_path / "cut.onnx")


def test_a_name_that_is_not_utf8_is_refused(tmp_path):
    damaged = unary_model("Sin").SerializeToString().replace(b"/Sin", b"/S\xffn")
    (tmp_path / "bad.onnx").write_bytes(damaged)
    with pytest.raises(BadValueError, match="damaged"):
        read_model(tmp_path / "bad.onnx")


def test_a_folder_or_another_object_is_refused(tmp_path):
    with pytest.raises(BadValueError, match="is a folder"):
        read_model(tmp_path)
    with pytest.raises(BadTypeError, match="not int"):
        read_model(3)


def test_the_suffix_does_not_choose_the_format(tmp_path):
    (tmp_path / "model.json").write_bytes(unary_model("Sin").SerializeToString())
    assert read_model(tmp_path / "model.json") == unary_model("Sin")


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(model_file, "MAX_MODEL_NODES", 0)
    with pytest.raises(BadValueError, match="over the limit"):
        read_model(unary_model("Sin"))


def test_an_input_shape_fixes_dimensions_of_the_same_name_in_a_copy():
    shape = ["batch", 3]
    original = make_model([node("Add", "a b", "y")], {"a": shape, "b": shape}, {"y": shape})
    before = original.SerializeToString()
    fixed = read_model(original, input_shape={"a": (5, 3)})
    assert [spec.shape for spec in model_inputs(fixed)] == [(5, 3), (5, 3)]
    assert fixed.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 5
    assert original.SerializeToString() == before


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"y": (1, 3)}, "inputs are: x"),
        ({"x": (1, 4)}, "does not fit"),
        ({"x": (3,)}, "does not fit"),
        ({"x": (0, 3)}, "positive"),
        ({"x": "1,3"}, "positive"),
    ],
)
def test_a_wrong_input_shape_is_refused(shapes, cause):
    with pytest.raises(BadValueError, match=cause):
        read_model(unary_model("Sin", [-1, 3]), input_shape=shapes)


def test_weights_listed_as_inputs_are_not_inputs():
    weights = {"w": np.ones(2, np.float32)}
    model = make_model([node("Add", "x w", "y")], {"x": [2], "w": [2]}, {"y": [2]}, weights)
    assert [spec.name for spec in model_inputs(model)] == ["x"]


@pytest.fixture
def external(tmp_path):
    constants = {"w": np.arange(2000, dtype=np.float32), "e": np.float32(2)}
    nodes = [node("Add", "x w", "s"), node("Pow", "s e", "y")]
    model = make_model(nodes, {"x": [2000]}, {"y": [2000]}, constants)
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="w.data", size_threshold=0)
    return path


def test_external_data_is_read_beside_the_model(external):
    weights = onnx.numpy_helper.to_array(read_model(external).graph.initializer[0])
    np.testing.assert_array_equal(weights, np.arange(2000))


def test_without_weights_only_small_external_tensors_are_read(external):
    large, small = read_model(external, weights=False).graph.initializer
    assert not large.raw_data
    assert onnx.numpy_helper.to_array(small) == 2
    (external.parent / "w.data").unlink()
    assert len(read_model(external, weights=False).graph.node) == 2


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "does not exist"), (LFS_POINTER, "LFS"), (b"1234", "whole copy")]
)
def test_bad_external_data_is_named(external, content, cause):
    data = external.parent / "w.data"
    data.unlink()
    if content:
        data.write_bytes(content)
    with pytest.raises(BadValueError, match=f"(?s)w.data.*{cause}"):
        read_model(external)


def test_external_data_outside_the_models_folder_is_refused(external):
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../w.data"
    (external.parent / "inner").mkdir()
    with pytest.raises(BadValueError, match="beside the model"):
        read_model(save_model(model, external.parent / "inner" / "model.onnx"))


def test_a_proto_without_its_external_data_points_to_the_path(external):
    with pytest.raises(BadValueError, match="path instead"):
        read_model(onnx.load(external, load_external_data=False))
