import pickle

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper

import tilewise as tw
import tilewise.onnx
from tests.helpers import make_model, node, save_model, unary_model
from tilewise.frontends.onnx.loader import MAX_KERNEL_NODES
from tilewise.frontends.onnx.reader import read_program

f32 = np.float32
X = np.linspace(-4, 4, 24, dtype=f32).reshape(2, 3, 4)


def run(model, **feeds):
    return tilewise.onnx.load(model).run(feeds)


def assert_like_onnxruntime(model, rtol=2e-6, **feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    actual = run(model, **feeds)
    assert list(actual) == [info.name for info in model.graph.output]
    for ours, theirs in zip(actual.values(), expected, strict=True):
        assert isinstance(ours, np.ndarray)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=1e-7 if rtol else 0, strict=True)


def from_x(nodes, constants=None, outputs="y", **options):
    return make_model(nodes, {"x": X.shape}, dict.fromkeys(outputs.split()), constants, **options)


@pytest.mark.parametrize("opset", [7, 11, 13, 21])
def test_snake_has_the_bits_of_the_same_kernel_in_every_opset(opset, tmp_path):
    alpha = f32([[0.5], [1], [2]])
    nodes = [
        node("Mul", "alpha x", "a"),
        node("Sin", "a", "s"),
        node("Pow", "s two", "p"),
        node("Div", "p alpha", "d"),
        node("Add", "x d", "y"),
    ]
    model = from_x(nodes, {"alpha": alpha, "two": f32(2)}, opset=opset)
    assert_like_onnxruntime(model, x=X)
    snake = tw.kernel(lambda x, alpha: x + tw.sin(alpha * x) ** 2 / alpha)
    result = run(save_model(model, tmp_path / "m.onnx"), x=X)["y"]
    np.testing.assert_array_equal(result, snake(X, alpha))


@pytest.mark.parametrize("precision", ["fast", "high", "exact"])
def test_the_precision_reaches_every_op(precision):
    x = np.linspace(-50, 50, 4000, dtype=f32)
    result = tilewise.onnx.load(unary_model("Exp", ["n"]), precision=precision).run({"x": x})
    np.testing.assert_array_equal(result["z"], tw.exp(x, precision=precision))


@pytest.mark.parametrize("bounds", [{"min": -1.0, "max": 2.0}, {"max": 2.0}, {}])
def test_clip_has_its_bounds_in_attributes_before_opset_11(bounds):
    assert_like_onnxruntime(unary_model("Clip", X.shape, opset=7, **bounds), x=X)
    half = unary_model("Clip", X.shape, opset=7, dtype="float16", **bounds)
    expected = np.clip(X, bounds.get("min", -9), bounds.get("max", 9)).astype(np.float16)
    np.testing.assert_array_equal(run(half, x=X)["z"], expected, strict=True)


def test_outputs_may_be_inputs_constants_or_of_unrelated_shapes():
    nodes = [
        node("Neg", "x", "y"),
        node("Abs", "other", "apart"),
        node("Constant", [], "c", value_float=2.0),
        node("Sqrt", "c", "root"),
        node("Add", "other deep", "deeper"),
        node("CastLike", "c x", "like"),
    ]
    outputs = dict.fromkeys(["y", "apart", "x", "c", "root", "deeper", "like", "deep"])
    inputs = {"x": X.shape, "other": [5], "unused": [7]}
    model = make_model(nodes, inputs, outputs, {"deep": f32([[[1]]])})
    assert_like_onnxruntime(model, x=X, other=-np.ones(5, f32), unused=np.ones(7, f32))


def test_a_result_is_never_the_callers_array_or_the_models_constant():
    model = tilewise.onnx.load(from_x([node("Identity", "x", "y")], {"c": X}, outputs="y c"))
    for result in model.run({"x": X}).values():
        assert not np.shares_memory(result, X)
        result[...] = 0
    np.testing.assert_array_equal(model.run({"x": X})["c"], X)


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (2, 1, 3)])
def test_a_model_without_shapes_runs_on_any(shape):
    model = make_model([node("Exp", "x", "y")], {"x": None}, {"y": None})
    assert_like_onnxruntime(model, x=np.ones(shape, f32))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_quantization_matches_onnxruntime_exactly(dtype, axis):
    size = () if axis is None else X.shape[axis]
    random = np.random.default_rng(0)
    constants = {
        "scale": random.uniform(0.01, 0.1, size).astype(f32),
        "zero": random.integers(0, 99, size).astype(dtype),
    }
    nodes = [
        node("Identity", "scale", "shared"),
        node("QuantizeLinear", "x scale zero", "q", axis=axis),
        node("DequantizeLinear", "q shared zero", "y", axis=axis),
    ]
    model = make_model(nodes, {"x": X.shape}, {"q": (dtype, None), "y": None}, constants, opset=21)
    assert_like_onnxruntime(model, rtol=0, x=X)


def test_a_quantized_model_with_quantized_constants_runs():
    constants = {"s": f32(0.05), "z": np.uint8(128), "w": np.int32([9, -70000, 3, 1])}
    nodes = [
        node("DequantizeLinear", "x s z", "a"),
        node("DequantizeLinear", "w s", "b", name="weights"),
        node("DequantizeLinear", "z s", "c", name="scalar"),
        node("Sum", "a b c", "d"),
        node("QuantizeLinear", "d s", "y"),
    ]
    model = make_model(nodes, {"x": [64, 4]}, {"y": None}, constants, dtype="uint8", opset=10)
    assert_like_onnxruntime(model, rtol=0, x=np.arange(256, dtype=np.uint8).reshape(64, 4))


def test_integer_division_truncates_and_never_traps():
    model = make_model([node("Div", "a b", "y")], {"a": [5], "b": [5]}, {"y": [5]}, dtype="int32")
    lowest = -(2**31)
    result = run(model, a=np.int32([-11, 11, 5, lowest, lowest]), b=np.int32([3, -3, 0, -1, 3]))
    assert result["y"].tolist() == [-3, -3, 0, lowest, -715827882]


@pytest.mark.parametrize("exponent", [np.int64(3), np.float64(2), f32([3, 2, 1, 0]), np.int32([2])])
def test_pow_keeps_the_bases_type(exponent):
    assert_like_onnxruntime(from_x([node("Pow", "x e", "y")], {"e": exponent}), x=X)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_models_round_once_unless_they_cast(dtype):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        node("Add", "x big", "sum"),
        node("Sub", "sum big", "y"),
        node("Cast", "sum", "rounded", to=to),
        node("Sub", "rounded big", "z"),
    ]
    model = make_model(nodes, {"x": [1]}, {"y": [1], "z": [1]}, {"big": dtype(4096)}, dtype=dtype)
    results = run(model, x=np.ones(1, dtype))
    assert [(a.dtype, a.item()) for a in results.values()] == [(dtype, 1), (dtype, 0)]


def test_elu_keeps_its_accuracy_near_zero():
    result = run(unary_model("Elu", [2]), x=f32([-1e-20, -1e-5]))["z"]
    np.testing.assert_allclose(result, np.expm1([-1e-20, -1e-5]), rtol=2e-7)


def function(name, nodes):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, opsets)


def test_local_functions_unsorted_nodes_and_unused_nodes_are_handled():
    double = function("Double", [node("Add", "a a", "b")])
    nodes = [node("Neg", "d", "y"), node("Double", "x", "d", domain="local")]
    model = from_x([*nodes, node("Softmax", "x", "unused")], functions=[double])
    before = model.SerializeToString()
    np.testing.assert_array_equal(run(model, x=X)["y"], -2 * X)
    assert model.SerializeToString() == before


def chain(length):
    nodes = [node("Add", f"t{n} one", f"t{n + 1}") for n in range(length)]
    return make_model(nodes, {"t0": [3]}, {f"t{length}": [3]}, {"one": f32(1)})


def test_a_chain_of_5000_nodes_runs():
    assert run(chain(5000), t0=f32([0, 1, 2]))["t5000"].tolist() == [5000, 5001, 5002]


def test_a_graph_past_the_limit_is_refused_even_when_functions_hide_its_size():
    with pytest.raises(ValueError, match="over the limit"):
        tilewise.onnx.load(chain(MAX_KERNEL_NODES + 1))
    functions = [function("F0", [node("Neg", "a", "b")])]
    for level in range(40):
        calls = [node(f"F{level}", *ends, domain="local") for ends in ("at", "tb")]
        functions.append(function(f"F{level + 1}", calls))
    with pytest.raises(ValueError, match="over the limit"):
        tilewise.onnx.load(from_x([node("F40", "x", "y", domain="local")], functions=functions))


@pytest.mark.parametrize(
    ("nodes", "kind", "cause"),
    [
        ([node("MatMul", "x x", "y")], tw.UnsupportedError, r"/MatMul \(MatMul\) is not an elem"),
        ([node("Sin", "x", "y", domain="mine")], tw.UnsupportedError, "domain 'mine'"),
        ([node("Cast", "x", "y", to=onnx.TensorProto.INT4)], tw.UnsupportedError, "int4"),
        ([node("Add", "x integers", "y")], TypeError, "mixes float32 with 'integers'"),
        ([node("Sin", "integers", "y")], TypeError, "/Sin.*int64"),
        ([node("Add", "x five", "y")], ValueError, r"/Add.*\[2, 3, 4\] and \[5\]"),
        ([node("QuantizeLinear", "x five", "y")], ValueError, "axis 1"),
        ([node("Add", "x", "y")], ValueError, "has 1 inputs"),
        ([node("Add", ["x", ""], "y")], ValueError, "lacks its input"),
        ([node("Sin", "nothing", "y")], ValueError, "needs 'nothing'"),
        ([node("Sin", "x", "other")], ValueError, "output needs 'y'"),
        ([node("Sin", "t", "y"), node("Cos", "y", "t")], ValueError, "its own result"),
        ([node("Sin", "x", "y"), node("Cos", "x", "y")], ValueError, "'y' is redeclared"),
        ([node("Cast", "x", "y")], ValueError, "attribute 'to'"),
        ([node("Clip", "x", "y", min=0.0)], ValueError, "attribute 'min'"),
        ([node("Mish", "x", "y")], ValueError, "not exist in opset 17"),
    ],
)
def test_a_bad_graph_is_refused_on_loading(nodes, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        tilewise.onnx.load(from_x(nodes, {"integers": np.arange(4), "five": np.ones(5, f32)}))
    assert isinstance(caught.value, tw.TilewiseError)


def test_opsets_whose_meaning_is_unknown_or_different_are_refused():
    with pytest.raises(tw.UnsupportedError, match="newer"):
        tilewise.onnx.load(unary_model("Sin", opset=999))
    with pytest.raises(tw.UnsupportedError, match="opset 7 or later"):
        tilewise.onnx.load(from_x([node("Add", "x x", "y", broadcast=1, axis=0)], opset=6))


def test_an_unknown_precision_is_refused_on_loading():
    with pytest.raises(ValueError, match="high"):
        tilewise.onnx.load(unary_model("Sin"), precision="best")


@pytest.mark.parametrize(
    ("feeds", "kind", "cause"),
    [
        ({"input": X}, ValueError, "'input', which is not an input.*are: x"),
        ({}, ValueError, "no array for input 'x'"),
        ({"x": X[0]}, ValueError, r"needs \[2, 3, 4\]"),
        ({"x": X.astype(complex)}, TypeError, "complex128"),
        (X, TypeError, "input name: array"),
    ],
)
def test_bad_inputs_are_refused(feeds, kind, cause):
    with pytest.raises(kind, match=cause):
        tilewise.onnx.load(unary_model("Sin", X.shape)).run(feeds)


def test_a_dask_array_comes_back_as_one():
    import dask.array

    lazy = run(unary_model("Neg", X.shape), x=dask.array.from_array(X, chunks=2))["z"]
    assert isinstance(lazy, dask.array.Array)
    np.testing.assert_array_equal(lazy.compute(), -X)


def test_array_constants_are_passed_level_by_level_whatever_the_order_in_the_file(tmp_path):
    """Users' launch code depends on the order in which an exported kernel takes them."""
    nodes = [
        node("Add", "x first", "a"),
        node("Mul", "a third", "y"),
        node("Sub", "x second", "z"),
    ]
    model = from_x(nodes, dict.fromkeys(["first", "second", "third"], X[0]), outputs="y z")
    assert list(read_program(model).constants) == ["second", "first", "third"]


def test_placeholders_need_a_fixed_shape():
    model = unary_model("Sin", ["batch", 8])
    with pytest.raises(ValueError, match="--input-shape x=N,8"):
        read_program(model).placeholders()
    (placeholder,) = read_program(model, input_shape={"x": (2**40, 8)}).placeholders()
    assert placeholder.shape == (2**40, 8)


def test_a_masked_input_keeps_its_mask():
    model = from_x([node("Neg", "x", "y")])
    masked = np.ma.masked_less(X.astype(np.float64), 0)
    y = run(model, x=masked)["y"]
    assert y.dtype == f32 and y.tolist() == (-masked).tolist()
    with pytest.raises(TypeError, match="masks would be lost"):
        run(model, x=list(masked))


def test_a_loaded_model_can_be_sent_to_another_process():
    model = tilewise.onnx.load(from_x([node("Mul", "x c", "y")], {"c": X[0]}))
    for _ in ("before its first run", "after it"):
        copy = pickle.loads(pickle.dumps(model))
        np.testing.assert_array_equal(copy.run({"x": X})["y"], X * X[0])
        model.run({"x": X})


def test_a_constant_of_one_element_adds_axes_to_an_input_of_unknown_rank():
    constants = {"c": np.ones((1, 1, 1), f32)}
    model = make_model([node("Add", "x c", "y")], {"x": None}, {"y": None}, constants)
    assert_like_onnxruntime(model, x=X[0])


@pytest.mark.parametrize(
    ("data", "scale", "precision"),
    [
        ("float16", "float16", None),
        ("bfloat16", "bfloat16", None),
        ("float32", "float16", None),
        ("float16", "float16", "float32"),
        ("float32", "float32", "float16"),
        ("float32", "float32", "bfloat16"),
        ("int32", "float32", "float64"),
    ],
)
def test_quantization_divides_in_the_type_that_the_spec_names(data, scale, precision):
    spread = 2**30 if data == "int32" else 9
    x = np.random.default_rng(0).uniform(-spread, spread, 50_000).astype(data)
    step = np.array(0.0371 * spread / 9 / 100, scale)
    named = {"precision": helper.np_dtype_to_tensor_dtype(np.dtype(precision))} if precision else {}
    model = make_model(
        [node("QuantizeLinear", "x step zero", "y", **named)],
        {"x": (data, [x.size])},
        {"y": ("int16", [x.size])},
        {"step": step, "zero": np.int16(3)},
        opset=23,
    )
    quotient = x.astype(precision or scale) / step.astype(precision or scale)
    expected = np.clip(np.rint(quotient.astype(np.float64)) + 3, -(2**15), 2**15 - 1)
    np.testing.assert_array_equal(tilewise.onnx.load(model).run({"x": x})["y"], expected)


def test_an_initializer_that_is_an_input_is_its_default():
    nodes = [node("Identity", "w", "v"), node("Mul", "x v", "p"), node("Add", "p b", "y")]
    constants = {"w": np.float32([1, 2, 3]), "b": np.float32(5)}
    proto = make_model(nodes, {"x": [3], "w": [3], "b": []}, {"y": [3]}, constants)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    loaded = tilewise.onnx.load(proto)
    x, w, b = np.float32([1, 10, 100]), np.float32([7, 8, 9]), np.array(-1, np.float32)
    for model in (loaded, pickle.loads(pickle.dumps(loaded))):
        for extra in ({"w": w}, {}, {"b": b}, {"w": w, "b": b}):
            feeds = {"x": x, **extra}
            np.testing.assert_array_equal(model.run(feeds)["y"], session.run(None, feeds)[0])


def test_repeated_runs_match_inputs_by_name_and_still_convert_them():
    model = tilewise.onnx.load(
        onnx.parser.parse_model("""
            <ir_version: 8, opset_import: ["": 17]>
            less (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }
        """)
    )
    a, b = f32([5, 7]), f32([1, 2])
    for feeds in 3 * [{"a": a, "b": b}, {"b": b, "a": a}, {"a": a.astype(float), "b": b}]:
        np.testing.assert_array_equal(model.run(feeds)["y"], f32([4, 5]), strict=True)
    # One array under both names must not teach it that their order doesn't matter.
    model = pickle.loads(pickle.dumps(model))
    assert model.run({"b": a, "a": a})["y"].tolist() == [0, 0]
    assert model.run({"b": b, "a": a})["y"].tolist() == [4, 5]
