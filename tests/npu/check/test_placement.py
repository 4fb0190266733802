import numpy as np
import onnx
import pytest

from tests.frontends.onnx.graphs import GELU_CONSTANTS, GELU_GATE, MAP, USUAL_GELU, function, parse
from tests.helpers import make_model, node, unary_model
from tilewise._errors import BadValueError
from tilewise.onnx import check


def problem_ops(model, target="ax620e", **options):
    return [problem.op for problem in check(model, target=target, **options).problems]


def test_unknown_ops_are_listed_apart():
    report = check(unary_model("Hardmax"), target="rk3588")
    assert report.ok
    assert [(entry.op, entry.status) for entry in report.unknown] == [("Hardmax", "unknown")]
    assert problem_ops(unary_model("Hardmax")) == ["Hardmax"]


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("t = Tan(c) y = Mul(x, t)", []),
        ("s = Shape(x) f = Cast<to=1>(s) t = Tan(f) m = ReduceProd(t) y = Mul(x, m)", []),
        ("t = Tan(c) k = CastLike(t, x) y = Mul(x, k)", []),
        ("unused = Tan(x) y = Relu(x)", []),
        ("d = Dropout(x) y = Cast<to=1>(d)", []),
        ("r = RandomNormalLike(c) t = Tan(r) y = Mul(x, t)", ["RandomNormalLike", "Tan"]),
        ("n = NonZero(x) s = Size(n) f = Cast<to=1>(s) y = Mul(x, f)", ["NonZero", "Size"]),
        ("t = local.Opaque(c) y = Mul(x, t)", ["local.Opaque"]),
    ],
)
def test_only_what_runs_is_judged(body, ops):
    model = parse(body, inputs="float[N,4] x", outputs="float[N,4] y", constants="float c = {2}")
    assert problem_ops(model) == ops


def test_dynamic_shapes_are_noted_until_fixed():
    model = unary_model("Relu", ("N", 4))
    assert "--input-shape" in check(model, target="ax650").notes[0]
    assert check(model, target="ax650", input_shape={"x": (1, 4)}).notes == []


BRANCHES = f"""y = If(condition) <
    then_branch = yes () => ({MAP} a) {{ folded = Acos(c) t = Tan(x) a = Mul(t, folded) }},
    else_branch = no () => ({MAP} b) {{ b = Atan(outer) }}>"""


@pytest.mark.parametrize(
    ("condition", "ops"),
    [
        ("m = ReduceMax<keepdims=0>(x) condition = Less(m, c)", ["Cosh", "If", "Tan", "Atan"]),
        ("condition = Equal(c, c)", ["Tan"]),
        ("condition = Less(c, c)", ["Cosh", "Atan"]),
    ],
)
def test_subgraphs(condition, ops):
    model = parse(f"outer = Cosh(x) {condition} {BRANCHES}", constants="float c = {0.5}")
    assert problem_ops(model) == ops


def test_a_loop_body_is_judged():
    body = f"body = b (int64 i, bool go, {MAP} v) => (bool on, {MAP} w)"
    loop = f"y = Loop(n, , x) <{body} {{ on = Identity(go) w = Tan(v) }}>"
    assert problem_ops(parse(loop, constants="int64 n = {3}")) == ["Loop", "Tan"]


def test_local_functions_are_judged_at_each_call():
    functions = function("Outer", "b = local.Inner(a)") + function("Inner", "[tan] b = Tan(a)")
    calls = "[first] p = local.Outer(x) [folds] q = local.Inner(c) r = Add(p, q) "
    model = parse(
        calls + "[last] y = local.Inner(r)", constants="float c = {1}", functions=functions
    )
    report = check(model, target="ax650")
    assert [problem.node for problem in report.problems] == ["first/tan", "last/tan"]


def test_functions_that_expand_past_the_limit_are_refused():
    doubling = [
        function(f"F{i}", f"t = local.F{i + 1}(a) b = local.F{i + 1}(t)") for i in range(40)
    ]
    with pytest.raises(BadValueError, match="the limit"):
        problem_ops(parse("y = local.F0(x)", functions="".join(doubling)))


def test_gelu_counts_as_fused_only_where_it_is():
    usual = parse(USUAL_GELU, constants=GELU_CONSTANTS)
    assert problem_ops(usual, "rk3588") == []
    assert problem_ops(usual, "qnn-htp") == ["Erf"]
    assert problem_ops(usual, "rk3588", avoid=["Erf"]) == ["Erf"]
    shared = parse(USUAL_GELU, constants=GELU_CONSTANTS, outputs=f"{MAP} y, {MAP} e")
    other_scale = parse(USUAL_GELU, constants=GELU_CONSTANTS.replace("1.4142135", "1.41"))
    few_digits = parse(USUAL_GELU, constants=GELU_CONSTANTS.replace("1.4142135", "1.41421"))
    half = "p = Mul(x, half) "
    early = parse(f"{half}{GELU_GATE} y = Mul(p, gate)", constants=GELU_CONSTANTS)
    late = parse(f"{GELU_GATE}{half} y = Mul(p, gate)", constants=GELU_CONSTANTS)
    assert problem_ops(early, "rk3588") == []
    for model in (shared, other_scale, few_digits, late):
        assert problem_ops(model, "rk3588") == ["Erf"]


def test_layer_normalization_is_fused_on_rockchip():
    body = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) s = Pow(d, two)
        v = ReduceMean<axes=[-1]>(s) p = Add(v, tiny) r = Sqrt(p) y = Div(%s, r)"""
    constants = "float two = {2}, float tiny = {0.00001}"
    assert problem_ops(parse(body % "d", constants=constants), "rk3588") == []
    assert problem_ops(parse(body % "x", constants=constants), "rk3588") == ["Sqrt", "Div"]


def test_snake_is_named_on_axera():
    body = "a = Mul(c, x) s = Sin(a) p = Mul(s, s) q = Div(p, c) y = Add(x, q)"
    model = parse(body, constants="float c = {2}")
    (problem,) = check(model, target="ax650").problems
    assert (problem.op, problem.status) == ("Sin", "broken")
    assert "Snake" in problem.reason
    assert "tilewise legalize" in problem.fix
    untried = check(model, target="ax637")
    assert untried.ok
    assert "Snake" in untried.unknown[0].reason


@pytest.mark.parametrize(
    ("body", "runs"),
    [
        ("y = Pow(x, c)", True),
        ("y = Pow(x, x)", False),
        ("y = Pow(x, row)", False),
        ("y = LayerNormalization(x, row)", True),
        ("y = LayerNormalization<axis=3>(x, row)", True),
        ("y = LayerNormalization<axis=1>(x, row)", False),
        ("y = AveragePool<kernel_shape=[1,1]>(x)", True),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", False),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", True),
        ('y = Resize<mode="linear">(x, , ones)', True),
        ('y = Resize<mode="cubic">(x, , ones)', False),
        ("i = Cast<to=6>(x) y = Cast<to=1>(i)", True),
        ("i = Cast<to=7>(x) y = Cast<to=1>(i)", False),
    ],
)
def test_attribute_limits(body, runs):
    constants = "float c = {2}, float[3] row = {1,2,3}, float[4] ones = {1,1,1,1}"
    assert check(parse(body, constants=constants), target="ax650").ok == runs


def test_a_computed_exponent_is_worked_out():
    model = parse("e = Cast<to=1>(n) y = Pow(x, e)", constants="int64 n = {2}")
    assert problem_ops(model, "rk3588") == []
    model.graph.initializer[0].int64_data[0] = 5
    assert problem_ops(model, "rk3588") == ["Pow"]


def test_nameless_repeated_and_unsorted_nodes():
    nodes = [node("Tan", "b", "y"), node("Tan", "a", "b"), node("Tan", "x", "a", name="")]
    report = check(make_model(nodes, {"x": [2]}, {"y": [2]}), target="ax650")
    assert [problem.node for problem in report.problems] == ["Tan:a", "/Tan", "/Tan_2"]


def test_external_weights_need_not_be_read(tmp_path):
    constants = {"w": np.ones((64, 64), "float32"), "e": np.float32(5)}
    nodes = [node("MatMul", "x w", "p"), node("Pow", "p e", "y")]
    model = make_model(nodes, {"x": [1, 64]}, {"y": [1, 64]}, constants)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert problem_ops(tmp_path / "m.onnx", "rk3588") == ["Pow"]


def test_a_misspelt_op_to_avoid():
    with pytest.raises(BadValueError, match="Did you mean Sigmoid"):
        problem_ops(unary_model("Sin"), avoid=["Sigmod"])
