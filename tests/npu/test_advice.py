import math

import numpy as np
import pytest

from tests.helpers import unary_model
from tests.npu.legalize.networks import network
from tilewise.onnx import check, legalize
from tools.op_probes import OP_PROBES, Probe
from tools.variant_probes import RANKS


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


def fixes(body, **options):
    report = check(Probe("", body).build()[0], **options)
    return {problem.op: problem.fix for problem in report.problems}


TILE = "y = Tile (t, `[1, 2, 1, 1]`)"
SPLIT = "a, b = Split <axis = 1, num_outputs = 2> (x) t = Mul (a, b)"


def test_a_type_is_advised_only_if_it_brings_no_new_problem():
    """The RV1106 runs Split in int8 alone, and Tile in int16 alone."""
    assert fixes(f"t = Relu (x) {TILE}", target="rv1106")["Tile"].startswith("Build it in int16, ")
    for dtype, op in (("int8", "Tile"), ("int16", "Split")):
        assert "uild it" not in fixes(f"{SPLIT} {TILE}", target="rv1106", quantize=dtype)[op]


def test_no_type_is_advised_for_a_model_that_came_quantized():
    rounded = "codes = QuantizeLinear (x, `0.01`, zero) t = DequantizeLinear (codes, `0.01`, zero)"
    assert "uild it" not in fixes(f"{rounded} {TILE}", target="rv1106")["Tile"]


def test_advice_to_use_int16_says_where_rockchip_documents_it(tmp_path):
    chip = tmp_path / "chip.toml"
    entry = '[[ops]]\nnames = "Relu"\nstatus = "cpu"\ndtypes = ["int8"]'
    for like, is_documented in (("rk3588", False), ("rk3566", False), ("rv1103", True)):
        chip.write_text(f'format = 1\nlike = "{like}"\n{entry}')
        fix = fixes("y = Relu (x)", target=chip)["Relu"]
        assert fix.startswith("Build it in int16")
        assert ("RV1103 and RV1106 only" not in fix) == is_documented


def assert_check_foretells_legalize(probe, **options):
    model, sample = probe.build()
    problems = [each for each in check(model, **options).problems if each.node != "(model)"]
    if problems:
        limitless = {"tolerance": "auto", "max_loss": math.inf}
        report = legalize(model, calibration=[sample], **limitless, **options)
        left = {each.node for each in report.problems if each.node != "(model)"}
        assert left == {each.node for each in problems if "no rewrite" in each.fix}, probe


SETTINGS = ["qnn-htp uint8", "qnn-htp-v68 int16", "rk3588 int8", "rv1106 int8", "ax620e uint8"]


@pytest.mark.parametrize("setting", SETTINGS)
def test_check_and_legalize_agree_on_what_can_be_rewritten(setting):
    """The targets share the probes out, and each takes all the norms and softmaxes."""
    target, dtype = setting.split()
    # onnxruntime can't pool over four axes.
    probes = [*OP_PROBES, *(probe for probe in RANKS[::5] if not probe.op.endswith("Pool"))]
    share = probes[SETTINGS.index(setting) :: len(SETTINGS)]
    compounds = [probe for probe in OP_PROBES if probe.op.endswith(("Normalization", "Softmax"))]
    for probe in (*share, *compounds):
        assert_check_foretells_legalize(probe, target=target, quantize=dtype)


def test_a_target_with_nothing_to_build_a_fit_from_has_no_rewrite():
    sine = Probe("Sin", "y = Sin (x)")
    assert_check_foretells_legalize(sine, target="rk3588", avoid=["Conv", "Mul"])


def test_a_layer_norm_beside_weights_gets_the_legalize_command():
    body = "t = MatMul (seq, matrix) y = LayerNormalization (t, vector, offsets)"
    assert "tilewise legalize" in fixes(body, target="qnn-htp")["LayerNormalization"]


@pytest.mark.parametrize(("opset", "target"), [(10, "ax650"), (20, "rk3588")])
def test_an_opset_out_of_range(opset, target):
    (problem,) = check(unary_model("Relu", opset=opset), target=target).problems
    assert f"opset {opset}" in problem.reason
    assert "tilewise legalize" in problem.fix


@pytest.mark.parametrize("target", ["cpu", "ascend-a2"])
def test_our_own_targets_take_element_wise_ops_and_reductions(target):
    model = network(
        "t = Tan(x) s = Softmax(t) y = MatMul(s, w) unused = Det(x)",
        "float[8,64] x",
        w=np.ones((64, 2)),
    )
    assert [problem.op for problem in check(model, target=target).problems] == ["MatMul"]
