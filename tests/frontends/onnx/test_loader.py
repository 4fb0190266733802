import numpy as np
import onnx
import pytest

from tests.frontends.onnx.graphs import function, parse
from tests.helpers import make_model, node, save_model, unary_model
from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.onnx import loader
from tilewise.onnx import check, legalize, load

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
X = np.float32([[1, 2, 3]])


def check_for_npu(model, **options):
    return check(model, target="rk3588", **options)


either_use = pytest.mark.parametrize("use", [load, check_for_npu])


@either_use
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"<html>Not found</html>", "not an ONNX"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(use, tmp_path, content, cause):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(BadValueError, match=f"model.onnx .*{cause}"):
        use(path)


def test_a_file_cut_off_at_any_byte_is_refused(tmp_path):
    whole = unary_model("Sin").SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(BadValueError, match="cut off"):
            load(tmp_path / "cut.onnx")


@pytest.mark.parametrize("name", [b"Sin", b"Cos"])
def test_a_name_that_is_not_utf8_is_refused(tmp_path, name):
    model = parse("t = Sin(x) y = local.F(t)", functions=function("F", "b = Cos(a)"))
    damaged = model.SerializeToString().replace(name, b"S\xffn")
    (tmp_path / "bad.onnx").write_bytes(damaged)
    with pytest.raises(BadValueError, match="damaged"):
        load(tmp_path / "bad.onnx")


def test_a_folder_or_another_object_is_refused(tmp_path):
    with pytest.raises(BadValueError, match="is a folder"):
        load(tmp_path)
    with pytest.raises(BadTypeError, match="not int"):
        load(3)


def test_the_suffix_does_not_choose_the_format(tmp_path):
    (tmp_path / "model.json").write_bytes(unary_model("Sin").SerializeToString())
    assert repr(load(tmp_path / "model.json")) == "<tilewise.onnx model: x -> z>"


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(loader, "MAX_MODEL_NODES", 0)
    with pytest.raises(BadValueError, match="over the limit"):
        check_for_npu(unary_model("Sin"))


@either_use
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Tan(lost)", r"y \(Tan\) needs 'lost'"),
        ("z = Tan(x)", "output needs 'y'"),
        ("a = Tan(y) y = Tan(a)", r"\(Tan\) depends on its own result"),
        ("y = Sin(x) y = Cos(x)", "'y' is redeclared"),
        ("y = Pow(x)", "has 1 inputs"),
        ("y = If(x)", "attribute '.*_branch' as GRAPH"),
        ("y = AveragePool<pads=3>(x)", "attribute 'pads' as INTS"),
    ],
)
def test_a_broken_graph_is_refused(use, body, cause):
    with pytest.raises(BadValueError, match=f"not valid: .*{cause}"):
        use(parse(body))


@either_use
@pytest.mark.parametrize(
    ("body", "cause"), [("b = local.F(a)", "F calls itself"), ("b = Sin(lost)", "inlined.*lost")]
)
def test_a_broken_local_function_is_refused(use, body, cause):
    with pytest.raises(BadValueError, match=cause):
        use(parse("y = local.F(x)", functions=function("F", body)))


def test_names_inside_a_function_do_not_clash_with_those_outside():
    square = function("F", "c = Neg(a) y = Mul(c, c) b = Identity(y)")
    body = "t = local.F(x) u = local.F(t) y = Add(u, c)"
    model = parse(body, inputs="float[1,3] x", constants="float c = {5}", functions=square)
    np.testing.assert_array_equal(load(model).run({"x": X})["y"], X**4 + 5)


@either_use
def test_a_sparse_constant_is_named_as_unsupported(use):
    values, indices = map(onnx.numpy_helper.from_array, (X[0, :1], np.int64([0])))
    sparse = onnx.helper.make_sparse_tensor(values, indices, [3])
    model = make_model([node("Constant", [], "y", sparse_value=sparse)], {}, {"y": [3]})
    with pytest.raises(UnsupportedError, match="sparse"):
        use(model)


def test_a_kernel_ignores_the_broken_rest_of_a_graph_that_was_cut_by_hand():
    model = parse("y = Neg(x) z = MatMul(y, gone)", inputs="float[1,3] x")
    np.testing.assert_array_equal(load(model).run({"x": X})["y"], -X)


def test_an_input_keeps_its_shape_when_it_is_an_output_too():
    model = load(make_model([], {"x": [1, 3]}, {"x": None}))
    with pytest.raises(BadValueError, match=r"needs \[1, 3\]"):
        model.run({"x": X.T})


def test_a_constant_without_its_data_is_not_read_as_zeros():
    model = make_model([node("Add", "x w", "y")], {"x": [1, 3]}, {"y": [1, 3]}, {"w": X})
    model.graph.initializer[0].ClearField("raw_data")
    with pytest.raises(BadValueError, match="'w' is damaged"):
        load(model)


def test_an_input_shape_fixes_dimensions_of_the_same_name_in_a_copy():
    shape = ["batch", 3]
    original = make_model([node("Add", "a b", "y")], {"a": shape, "b": shape}, {"y": shape})
    before = original.SerializeToString()
    samples = [{"a": X, "b": X}]
    graph = legalize(
        original, target="rk3588", calibration=samples, input_shape={"a": (1, 3)}
    ).model.graph
    for info in (*graph.input, *graph.output):
        assert [dim.dim_value for dim in info.type.tensor_type.shape.dim] == [1, 3]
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
        load(unary_model("Sin", [-1, 3]), input_shape=shapes)


def test_weights_listed_as_inputs_are_not_inputs():
    weights = {"w": np.ones(2, np.float32)}
    model = make_model([node("Add", "x w", "y")], {"x": [2], "w": [2]}, {"y": [2]}, weights)
    assert load(model).run({"x": X[0, :2]})["y"].tolist() == [2, 3]


@pytest.fixture
def external(tmp_path):
    constants = {"w": np.arange(2000, dtype=np.float32), "e": np.float32(2)}
    nodes = [node("Add", "x w", "s"), node("Pow", "s e", "y")]
    model = make_model(nodes, {"x": [2000]}, {"y": [2000]}, constants)
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="w.data", size_threshold=0)
    return path


def test_external_data_is_read_beside_the_model(external):
    result = load(external).run({"x": np.zeros(2000, np.float32)})["y"]
    np.testing.assert_array_equal(result, np.arange(2000) ** 2)


def test_check_needs_no_external_data(external):
    (external.parent / "w.data").unlink()
    assert check_for_npu(external).ok


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "does not exist"), (LFS_POINTER, "LFS"), (b"1234", "whole copy")]
)
def test_bad_external_data_is_named(external, content, cause):
    data = external.parent / "w.data"
    data.unlink()
    if content:
        data.write_bytes(content)
    with pytest.raises(BadValueError, match=f"(?s)w.data.*{cause}"):
        load(external)


def test_external_data_outside_the_models_folder_is_refused(external):
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../w.data"
    (external.parent / "inner").mkdir()
    with pytest.raises(BadValueError, match="beside the model"):
        load(save_model(model, external.parent / "inner" / "model.onnx"))


def test_a_proto_without_its_external_data_points_to_the_path(external):
    with pytest.raises(BadValueError, match="path instead"):
        load(onnx.load(external, load_external_data=False))
