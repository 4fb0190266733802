import numpy as np
import onnx
import pytest

import tilewise as tw
from tests.frontends.onnx.graphs import parse
from tests.helpers import cli, save_model
from tests.ort_judge import ops, run
from tilewise.onnx import check, legalize

X = np.linspace(-2, 2, 8, dtype=np.float32).reshape(2, 4)


def by_rate():
    return parse(
        """is_wide = Equal(rate, wide)
        curved = If(is_wide) <
            then_branch = wide_band () => (float[2, 4] a) { a = Tanh(x) },
            else_branch = narrow_band () => (float[2, 4] b) { b = Asin(x) }>
        louder = Exp(gain)
        y = Mul(curved, louder)
        told = Cast<to = 1>(rate)""",
        inputs="float[2, 4] x, int64 rate, float[1, 4] gain",
        outputs="float[2, 4] y, float told",
        constants="int64 wide = {16000}",
    )


@pytest.mark.parametrize("gain", ["0.5", "0.5,1,0,-1", "gain.npy"])
def test_fixed_inputs_go_with_all_that_follows_from_them(gain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gains = np.float32([[0.5] * 4 if gain == "0.5" else [0.5, 1, 0, -1]])
    np.save("gain.npy", gains)
    np.savez("sample.npz", x=X, rate=16000, gain=gains)
    build = save_model(by_rate(), "m.onnx"), "--target", "rk3588"
    fixes = "--fix", "rate=16000", f"gain={gain}"
    assert cli("check", *build).status == 1
    assert cli("check", *build, *fixes).status == 0
    assert (
        cli("legalize", *build, *fixes, "--calibration", "sample.npz", "-o", "o.onnx").status == 0
    )
    fixed = onnx.load("o.onnx")
    onnx.checker.check_model(fixed, full_check=True)
    assert [value.name for value in fixed.graph.input] == ["x"]
    assert [value.name for value in fixed.graph.output] == ["y", "told"]
    assert sorted(ops(fixed)) == ["Identity", "Mul", "Tanh"]
    np.testing.assert_allclose(run(fixed, x=X), np.tanh(X) * np.exp(gains), rtol=1e-5)


def test_the_advised_command_fixes_them_too():
    (problem,) = check(by_rate(), target="rk3588", fix={"rate": 8000, "gain": 0}).problems
    assert problem.op == "Asin"
    assert "--fix rate=8000 --fix gain=0" in problem.fix


@pytest.mark.parametrize(
    ("fix", "message"),
    [
        ({"rat": 1}, "not an input. The model's inputs are: x, rate, gain"),
        ({"rate": 0.5}, "can't hold"),
        ({"gain": [1, 2, 3]}, "needs"),
        (["rate"], "INPUT=VALUE"),
        (["rate=1", "rate=2"], "twice"),
        (["rate=fast"], "neither numbers nor a file"),
        ({"x": 0, "rate": 1, "gain": 0}, "every input"),
        (3, "input name: value"),
    ],
)
def test_bad_values_are_named(fix, message):
    with pytest.raises(tw.TilewiseError, match=message):
        legalize(by_rate(), target="rk3588", calibration=[{"x": X}], fix=fix)
