import numpy as np
import onnx
import onnxruntime
import pytest

from tests.frontends.onnx.graphs import GELU_CONSTANTS, HALF_FIRST_GELU, MAP, USUAL_GELU, parse
from tilewise.onnx import check, legalize
from tilewise.ops.registry import OPS

SHAPE = (1, 4, 3, 3)
X = np.arange(-18, 18).reshape(SHAPE) / 4  # zero, ties and whole numbers among them
W = np.random.default_rng(0).uniform(0.5, 3, SHAPE) * (-1) ** np.arange(36).reshape(SHAPE)


def run(model, dtype="float32", **feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {"x": X, "w": W, **feeds}
    return session.run(None, {i.name: feeds[i.name].astype(dtype) for i in session.get_inputs()})[0]


def legalized(model, target, **feeds):
    feeds = {"x": X, "w": W, **feeds}
    sample = {
        it.name: feeds[it.name].astype(
            onnx.helper.tensor_dtype_to_np_dtype(it.type.tensor_type.elem_type)
        )
        for it in model.graph.input
    }
    return legalize(model, target=target, calibration=[sample], tolerance=0.2)


def rewritten(model, target, **feeds):
    """The new model, which is valid and has no problem left, and the strategies used."""
    report = legalized(model, target, **feeds)
    result = report.model
    onnx.checker.check_model(result, full_check=True)
    assert check(result, target=target).ok
    assert [value.name for value in result.graph.output] == [v.name for v in model.graph.output]
    return result, [rewrite.strategy for rewrite in report.rewrites]


@pytest.fixture
def only(tmp_path):
    """A target that runs the named ops and no other."""

    def make(ops):
        path = tmp_path / "chip.toml"
        path.write_text(
            f"format = 1\nunlisted = 'unsupported'\n[[ops]]\nnames = {ops.split()}\nstatus = 'npu'"
        )
        return path

    return make


def two_inputs(body, c=0.0, dtype="float", opset=22):
    kind = f"{dtype}[1,4,3,3]"
    inputs, constants = f"{kind} x, {kind} w", f"{dtype} c = {{{c}}}"
    return parse(body, inputs=inputs, outputs=f"{kind} y", constants=constants, opset=opset)


# The body, the value of c, and all that the target runs.
CASES = [
    ("y = Neg(x)", 0, "Mul"),
    ("y = Neg(x)", 0, "Sub"),
    ("y = Sub(x, w)", 0, "Add Mul"),
    ("y = Add(x, c)", 3, "Sub"),
    ("y = Sum(x, w, c)", 3, "Add"),
    ("y = Mean(x, w, c)", 3, "Add Mul"),
    ("y = Div(x, c)", 3, "Mul"),
    ("y = Div(x, w)", 0, "Mul Reciprocal"),
    ("y = Reciprocal(w)", 0, "Div"),
    ("y = Reciprocal(w)", 0, "Pow"),
    ("y = Sqrt(x)", 0, "Pow"),
    *(
        ("y = Pow(w, c)", c, "Mul Div Sqrt Identity")
        for c in (1, 2, 3, 7, -1, -2, 0.5, 1.75, -0.25)
    ),
    ("y = Pow(c, x)", 10, "Exp Mul"),
    ("y = Max(x, c)", 0, "Relu"),
    ("y = Max(c, x)", 1.5, "Clip"),
    ("y = Min(x, c)", 1.5, "Clip"),
    ("y = Min(x, w)", 0, "Max Neg"),
    ("y = Max(x, w, c)", 1, "Min Mul"),
    ("y = Max(x, w)", 0, "Relu Add Sub"),
    ("y = Min(c, x)", 1e30, "Relu Sub"),
    ("y = Abs(x)", 0, "Max Mul"),
    ("y = Abs(x)", 0, "Relu Add Sub"),
    ("y = Relu(x)", 0, "Clip"),
    ("y = Relu(x)", 0, "Max"),
    ("y = Relu(x)", 0, "Abs Add Mul"),
    ("y = Clip(x, , c)", 2, "Min"),
    ("m = Less(x, c) y = Where(m, x, w)", 1, "Greater Where"),
    ("m = GreaterOrEqual(x, c) y = Where(m, x, w)", 1, "LessOrEqual Where"),
    ("a = Less(x, c) b = Less(w, c) m = Or(a, b) y = Where(m, x, w)", 0, "Less Not And Where"),
    ("y = Sign(x)", 0, "Greater Cast Sub"),
    ("y = Floor(x)", 0, "Ceil Neg"),
    ("y = Ceil(x)", 0, "Floor Mul"),
    ("y = Round(x)", 0, "Ceil Mul Add Sub"),
    ("y = Mod<fmod=1>(x, c)", 1.5, "Div Ceil Relu Mul Sub"),
    ("y = Mod<fmod=1>(x, w)", 0, "Div Floor Relu Mul Sub"),
    ("y = Cos(x)", 0, "Sin Add"),
    ("y = Sin(x)", 0, "Cos Add"),
    ("y = Tan(x)", 0, "Sin Add Div"),
    ("y = Sinh(x)", 0, "Exp Mul Sub"),
    ("y = Cosh(x)", 0, "Exp Mul Add"),
    ("y = Tanh(x)", 0, "Sigmoid Mul Sub"),
    ("y = Sigmoid(x)", 0, "Tanh Mul Add"),
    ("y = Mish(x)", 0, "Tanh Softplus Mul"),
    ("y = Softplus(x)", 0, "Relu Log Exp Abs Add Mul"),
    ("y = Softsign(x)", 0, "Abs Add Div"),
    ("y = HardSwish(x)", 0, "Mul Add Clip"),
    ("y = HardSigmoid(x)", 0, "Mul Add Max Min"),
    ("y = LeakyRelu<alpha=0.3>(x)", 0, "Relu Mul Sub"),
    ("y = PRelu(x, c)", 0.3, "Relu Mul Sub"),
    ("y = ThresholdedRelu(x)", 0, "Greater Cast Mul"),
    ("y = Elu<alpha=0.7>(x)", 0, "Relu Clip Exp Mul Add Sub"),
    ("y = Selu(x)", 0, "Elu Mul"),
    ("y = Celu<alpha=2.0>(x)", 0, "Elu Mul"),
    ("y = Gelu(x)", 0, "Erf Div Mul Add"),
    ('y = Gelu<approximate="tanh">(x)', 0, "Tanh Mul Add"),
]


@pytest.mark.parametrize(("body", "c", "ops"), CASES)
def test_a_rewrite_computes_the_same(only, body, c, ops):
    model = two_inputs(body, c)
    result, strategies = rewritten(model, only(ops))
    assert len(strategies) == 1
    assert {node.op_type for node in result.graph.node} <= set(ops.split())
    np.testing.assert_allclose(run(result), run(model), rtol=3e-5, atol=1e-6)


def test_swish(only):
    result, _ = rewritten(two_inputs("y = Swish<alpha=2.0>(x)", opset=24), only("Mul Sigmoid"))
    np.testing.assert_allclose(run(result), X / (1 + np.exp(-2 * X)), atol=1e-6)


def test_every_identity_of_a_record_has_a_case():
    tested = " ".join(body for body, _, _ in CASES)
    ops = {op.onnx for op in OPS.values() if op.onnx and op.identities}
    untested = {op for op in ops if f"= {op}(" not in tested}
    assert untested == {"Greater", "LessOrEqual"}  # mirror images


@pytest.mark.parametrize(
    "body", ["y = Mod(x, w)", "y = Mod<fmod=1>(x, w)", "y = Abs(x)", "y = Pow(x, c)"]
)
def test_integers(only, body):
    model = two_inputs(body, 3, "int32")
    feeds = {"x": X * 4, "w": np.ceil(np.abs(W)) * np.sign(W)}
    result, _ = rewritten(model, only("Add Sub Mul Div Max"), **feeds)
    np.testing.assert_array_equal(run(result, "int32", **feeds), run(model, "int32", **feeds))


def test_float16_stays_float16(only):
    model = parse("y = Cos(x)", inputs="float16[N,4,3,3] x", outputs="float16[N,4,3,3] y")
    result, _ = rewritten(model, only("Sin Add"))
    np.testing.assert_allclose(run(result, "float16"), np.cos(X), atol=4e-3)


@pytest.mark.parametrize(
    ("body", "c", "dtype", "ops"),
    [
        ("y = Cos(x)", 0, "float", "Add Mul"),
        ("y = Floor(x)", 0, "float", "Neg"),
        ("y = Pow(x, c)", 1.7, "float", "Mul Sqrt"),
        ("y = Div(x, c)", 0, "float", "Mul"),
        ("y = Div(x, c)", 3, "int32", "Mul"),
        ("y = Min(x, w)", 0, "uint8", "Max Mul Sub"),
    ],
)
def test_what_has_no_rewrite_is_left_as_it_was(only, body, c, dtype, ops):
    model = two_inputs(body, c, dtype)
    report = legalized(model, only(ops))
    assert not report.ok and not report.rewrites
    assert [node.input for node in report.model.graph.node] == [model.graph.node[0].input]


def test_a_constant_that_widens_the_result_is_not_dropped(only):
    constants = "float[2,1] c = {1, 1}"
    model = parse(
        "y = Max(x, c)", inputs="float[1,3] x", outputs="float[2,3] y", constants=constants
    )
    assert not legalized(model, only("Clip"), x=np.ones((1, 3))).rewrites


@pytest.mark.parametrize(
    ("target", "body", "opset", "ops", "new_opset"),
    [
        ("qnn-htp", USUAL_GELU, 11, "Gelu", 20),
        ("qnn-htp", HALF_FIRST_GELU, 18, "Gelu", 20),
        ("rk3588", HALF_FIRST_GELU, 13, "Div Erf Add Mul Mul", 13),
        ("rk3588", "y = Gelu(x)", 20, "Div Erf Add Mul Mul", 19),
        ("rk3588", "y = Mish(x)", 22, "Softplus Tanh Mul", 19),
        ("rk3588", "y = Max(x, half)", 9, "Clip", 9),
        ("ax620e", "y = Cos(x)", 9, "Add Sin", 11),
        ("qnn-htp", "y = Relu(x)", 11, "Relu", 11),
    ],
)
def test_real_targets_and_their_opsets(target, body, opset, ops, new_opset):
    model = parse(body, constants=GELU_CONSTANTS, opset=opset)
    result, _ = rewritten(model, target)
    assert [node.op_type for node in result.graph.node] == ops.split()
    assert {entry.domain: entry.version for entry in result.opset_import}[""] == new_opset
    np.testing.assert_allclose(run(result), run(model), atol=1e-6)


def test_a_rewrite_inside_a_branch(only):
    body = f"""m = ReduceMax<keepdims=0>(x) go = Greater(m, c) y = If(go) <
        then_branch = yes () => ({MAP} a) {{ a = Pow(x, c) }},
        else_branch = no () => ({MAP} b) {{ b = Neg(x) }}>"""
    result, strategies = rewritten(two_inputs(body, 2), only("ReduceMax Greater If Mul"))
    assert len(strategies) == 2
    np.testing.assert_array_equal(run(result), X**2)
    np.testing.assert_array_equal(run(result, x=X - 9), 9 - X)


def test_a_clip_of_an_old_opset_has_only_the_bounds_that_it_gives(only):
    model = two_inputs("y = Clip<min=1.0>(x)", opset=9)
    result, _ = rewritten(model, only("Max"))
    np.testing.assert_array_equal(run(result), np.maximum(X, 1))
