import pytest

from tests.helpers import unary_model
from tests.onnx.graphs import parse
from tilewise.onnx import check


def test_the_sin_case():
    model = unary_model("Sin", opset=11)
    before = model.SerializeToString()
    report = check(model, target="ax620e", toolchain="3.3")
    (problem,) = report.problems
    assert not report.ok
    assert (problem.node, problem.op, problem["status"]) == ("/Sin", "Sin", "broken")
    assert problem.fix.startswith("Upgrade to 3.4, or rewrite it: tilewise legalize")
    assert check(model, target="ax650", toolchain="3.3").ok
    assert check(model, target="ax620e").ok
    assert model.SerializeToString() == before


def test_the_fix_fits_the_node():
    def fix(op, target):
        return check(unary_model(op), target=target).problems[0].fix

    assert "no rewrite" in fix("Hardmax", "ax650")
    assert fix("Sqrt", "rk3588").startswith("Build it in float16, or rewrite it")


@pytest.mark.parametrize(("opset", "target"), [(10, "ax650"), (20, "rk3588")])
def test_an_opset_out_of_range(opset, target):
    (problem,) = check(unary_model("Relu", opset=opset), target=target).problems
    assert f"opset {opset}" in problem.reason
    assert "tilewise legalize" in problem.fix


def test_our_own_targets_take_what_is_element_wise():
    (problem,) = check(parse("t = Tan(x) y = Softmax(t) unused = Det(x)"), target="cpu").problems
    assert (problem.node, problem.op) == ("Softmax:y", "Softmax")
