"""Which nodes are replaced, and by what."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.helpers import make_model, node, unary_model
from tests.ort_judge import ops, quantized, run
from tilewise.onnx import legalize
from tools import judge_cases as cases

SHAPE = [1, 2, 16, 16]
X = cases.sweep(-3, 3, SHAPE)


def model_of(nodes, outputs="y", inputs="x", functions=(), **constants):
    arrays = {k: np.float32(v) if isinstance(v, float) else v for k, v in constants.items()}
    ends = (dict.fromkeys(names.split(), SHAPE) for names in (inputs, outputs))
    return make_model(nodes, *ends, arrays, functions=functions)


def legalized(model, target="rk3588", samples=({"x": X},), **options):
    """With the first rewrite of each place, whatever the whole model makes of it."""
    report = legalize(model, target=target, calibration=samples, max_loss=np.inf, **options)
    onnx.checker.check_model(report.model, full_check=True)
    for sample in samples:
        true = run(model, **sample)
        atol = 0.02 * max(np.ptp(true), np.abs(true).max())
        np.testing.assert_allclose(run(report.model, **sample), true, atol=atol)
    return report


def replaced(report):
    return [rewrite.ops for rewrite in report.rewrites]


def test_a_chain_is_one_function_and_its_supported_ends_stay():
    nodes = [
        node("Tanh", "x", "a"),
        node("Exp", "a", "b"),
        node("Add", "b one", "c"),
        node("Log", "c", "d"),
        node("Relu", "d", "y"),
    ]
    report = legalized(model_of(nodes, one=1.0))
    assert replaced(report) == [["Exp", "Add", "Log"]]
    assert (ops(report.model)[0], ops(report.model)[-1]) == ("Tanh", "Relu")
    assert "one" not in [tensor.name for tensor in report.model.graph.initializer]


def test_a_tensor_that_is_read_elsewhere_splits_a_chain():
    report = legalized(model_of([node("Erf", "x", "e"), node("Atan", "e", "y")], outputs="y e"))
    assert replaced(report) == [["Erf"], ["Atan"]]


def test_a_constant_per_channel_splits_a_chain():
    nodes = [node("Erf", "x", "a"), node("Mul", "a gain", "b"), node("Exp", "b", "y")]
    gain = np.float32([1, 2]).reshape(1, 2, 1, 1)
    assert replaced(legalized(model_of(nodes, gain=gain))) == [["Erf"], ["Exp"]]


def test_branches_of_one_tensor_are_one_function():
    nodes = [node("Sin", "x", "s"), node("Div", "s x", "y")]
    assert replaced(legalized(model_of(nodes))) == [["Sin", "Div"]]


def test_a_comparison_is_taken_with_the_node_that_uses_it():
    nodes = [node("Greater", "x half", "above"), node("Where", "above x half", "y")]
    assert replaced(legalized(model_of(nodes, half=0.5))) == [["Greater", "Where"]]


@pytest.mark.parametrize(("low", "rewritten"), [(1, True), (-1, False)])
def test_a_quotient_is_a_product_unless_its_divisor_reaches_zero(low, rewritten):
    model = model_of([node("Div", "x d", "y")], inputs="x d")
    sample = {"x": X, "d": cases.sweep(low, 2, SHAPE)[..., ::-1].copy()}
    report = legalized(model, samples=[sample])
    assert report.ok == rewritten
    assert rewritten or "reaches zero" in report.problems[0].reason


def test_a_model_with_nothing_lacking_is_left_alone():
    model = model_of([node("Sin", "x", "y")])
    report = legalized(model, "ax650")
    assert report.ok and not report.rewrites
    assert list(report.model.graph.node) == list(model.graph.node)


def test_avoid_rewrites_an_op_that_the_target_has_without_using_it():
    report = legalized(model_of([node("Erf", "x", "y")]), "ax650", avoid=["Erf", "Sigmoid"])
    assert not {"Erf", "Sigmoid"} & set(ops(report.model))


def test_an_exact_rewrite_comes_first_and_reports_its_quantized_error():
    report = legalized(cases.one_op("Cos", SHAPE), "ax620e", [{"x": 2 * X}])
    (rewrite,) = report.rewrites
    assert rewrite.exact
    np.testing.assert_allclose(run(report.model, x=9 * X), np.cos(9 * X), atol=1e-5)
    on_chip = run(quantized(report.model, [{"x": 2 * X}]), x=cases.on_grid(2 * X))
    measured = cases.steps_from_ideal(np.cos, 2 * X, on_chip)
    assert measured > 0.5
    assert 255 * rewrite.error == pytest.approx(measured, abs=0.1)


@pytest.mark.parametrize(("op", "limits"), [("Cos", (0, 254)), ("Tan", (-1.5, 1.5))])
def test_an_exact_rewrite_that_rounding_ruins_gives_way(op, limits):
    samples = [{"x": cases.sweep(*limits, SHAPE)}]
    (rewrite,) = legalized(cases.one_op(op, SHAPE), "ax620e", samples).rewrites
    assert not rewrite.exact
    assert "the exact rewrite" in rewrite.notes[0]


def test_an_exact_rewrite_of_two_tensors_is_measured_too():
    model = model_of([node("Min", "x z", "y")], inputs="x z")
    (rewrite,) = legalized(model, samples=[{"x": X, "z": X[..., ::-1].copy()}]).rewrites
    assert rewrite.exact and rewrite.error <= 2 / 255 and rewrite.error_floor > 0


def test_what_misses_the_tolerance_stays_and_the_rest_is_rewritten():
    nodes = [node("Mul", "x big", "a"), node("Sin", "a", "y"), node("Exp", "x", "e")]
    report = legalized(model_of(nodes, outputs="y e", big=7000.0))
    assert not report.ok
    assert replaced(report) == [["Exp"]]
    (problem,) = report.problems
    assert (problem.node, problem.status) == ("/Sin", "cpu")
    assert "-21000 to 21000" in problem.reason


@pytest.mark.parametrize(
    ("dtype", "value", "cause"), [("float32", 1, "is 1 in all"), ("float64", [1, 2], "float32")]
)
def test_a_node_with_nothing_to_go_by_stays(dtype, value, cause):
    model = unary_model("Sin", [2], dtype=dtype)
    report = legalize(model, target="rk3588", calibration=[{"x": np.ones(2) * value}])
    assert cause in report.problems[0].reason


def test_a_log_of_zero_saturates():
    x = np.maximum(X, 0)
    report = legalize(cases.one_op("Log", SHAPE), target="rk3588", calibration=[{"x": x}])
    y = run(report.model, x=x)
    np.testing.assert_allclose(y, np.log(np.maximum(x, x[x > 0].min())), atol=0.06)
    assert "infinity" in report.rewrites[0].notes[-1]


def subgraph(nodes, inputs, outputs):
    def info(name):
        kinds = {"i": (TensorProto.INT64, []), "go": (TensorProto.BOOL, [])}
        return helper.make_tensor_value_info(name, *kinds.get(name.strip("_"), (1, SHAPE)))

    return helper.make_graph(nodes, "body", [*map(info, inputs)], [*map(info, outputs)])


@pytest.mark.parametrize(("choices", "left"), [((True, False), []), ((True,), ["/Atan"])])
def test_the_branches_of_an_if_are_rewritten_where_calibration_takes_them(choices, left):
    then = subgraph([node("Relu", "x", "r"), node("Exp", "r", "t")], [], ["t"])
    other = subgraph([node("Abs", "x", "r"), node("Atan", "r", "t")], [], ["t"])
    branch = node("If", "choice", "y", then_branch=then, else_branch=other)
    model = make_model([branch], {"x": SHAPE, "choice": ("bool", [])}, {"y": SHAPE})
    report = legalized(model, samples=[{"x": X, "choice": np.array(each)} for each in choices])
    assert [problem.node for problem in report.problems if problem.op != "If"] == left
    assert {each.nodes[0]: each.input_range for each in report.rewrites}["/Exp"] == (0, 3)


def test_a_loop_s_range_covers_every_turn():
    nodes = [node("Identity", "go", "go_"), node("Atan", "s", "a"), node("Add", "s a", "s_")]
    body = subgraph(nodes, ["i", "go", "s"], ["go_", "s_"])
    model = model_of([node("Loop", ["turns", "", "x"], "y", body=body)], turns=np.int64(2))
    (rewrite,) = legalized(model).rewrites
    assert rewrite.input_range[1] == pytest.approx(3 + np.arctan(3))


def test_each_call_of_a_local_function_gets_its_own_range():
    opsets = [helper.make_opsetid("", 17)]
    function = helper.make_function("local", "F", ["p"], ["q"], [node("Atan", "p", "q")], opsets)
    nodes = [
        node("F", "x", "a", domain="local", name="first"),
        node("F", "a", "y", domain="local", name="second"),
    ]
    report = legalized(model_of(nodes, outputs="y a", functions=[function]))
    highs = [rewrite.input_range[1] for rewrite in report.rewrites]
    assert highs == pytest.approx([3, np.arctan(3)])


def test_an_identity_that_a_huge_input_ruins_in_float_is_not_used():
    model = model_of([node("Max", "x low", "y")], low=np.float32([0.25, 0.5]).reshape(2, 1, 1))
    masked = np.where(X > 0, X, np.float32(-1e9))
    report = legalized(model, samples=[{"x": masked}])
    assert not report.rewrites
    assert "even in float" in report.problems[0].reason
    assert legalized(model).rewrites[0].float_error < 1e-6


def test_an_infinite_bound_adds_nothing_to_the_floor():
    (rewrite,) = legalized(model_of([node("Max", "x low", "y")], low=-np.inf)).rewrites
    assert rewrite.error_floor < 1 / 255


def test_an_exact_rewrite_takes_no_name_that_the_model_uses():
    nodes = [
        node("Cos", "x", "n/Add_2_out", name="n"),
        node("Add", "n/Add_2_out half", "y", name="n/Add_2"),
    ]
    assert legalized(model_of(nodes, half=0.5), "ax620e").ok


@pytest.mark.parametrize(("point", "rewritten"), [(0.0, True), (1.0, False)])
def test_an_equal_is_approximated_only_at_zero(point, rewritten):
    nodes = [node("Equal", "x point", "hit"), node("Where", "hit other x", "y")]
    model = model_of(nodes, point=point, other=-3.0)
    assert legalized(model, samples=[{"x": np.round(X)}]).ok == rewritten


def test_a_cast_to_integers_after_an_approximation_is_pointed_out():
    nodes = [node("Floor", "x", "f"), node("Relu", "f", "r"), node("Cast", "r", "y", to=7)]
    model = make_model(nodes, {"x": SHAPE}, {"y": ("int64", SHAPE)})
    (rewrite,) = legalize(model, target="rk3588", calibration=[{"x": X}]).rewrites
    assert any("/Cast" in text and "by 1" in text for text in rewrite.notes)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16"])
def test_a_mask_at_the_limit_of_float32_is_clipped_exactly_and_never_approximated(dtype):
    lowest = np.finfo(np.float32).min
    options = {"calibration": [{"x": np.where(X < 0, X, lowest)}], "quantize": dtype}
    model = model_of([node("Max", "x low", "m"), node("Exp", "m", "y")], "y m", low=float(lowest))
    report = legalize(model, target="rk3588", **options)
    (rewrite,), (*others, problem) = report.rewrites, report.problems
    # Rockchip's int16 is fixed point, which can't hold the mask at all.
    assert [other.op for other in others] == ["range"] * (dtype == "int16")
    assert rewrite.exact and (rewrite.error is None or rewrite.error < 2 / 255)
    assert problem.op == "Exp" and "mask" in problem.fix
