"""Repairs keep the results in float, and onnxruntime's own quantizer shows their gain."""

import numpy as np
import pytest

from tests.npu.legalize.networks import network, normal, samples_of, snr_on
from tests.ort_judge import ops, quantized, run
from tilewise.onnx import legalize

N = 8
LOWEST = np.finfo(np.float32).min
CAUSAL = np.tri(N, dtype=bool)
ARRAYS = {
    **{"zero": 0.0, "one": 1.0, "half": 0.5, "big": 1e4, "deep": -1e4, "lowest": LOWEST},
    **{"inf": -np.inf, "zeros": np.zeros((1, N)), "bias": normal(2, N, N), "causal": CAUSAL},
    **{"table": np.where(CAUSAL, 0, -np.inf), "blank": np.where(np.tri(N, k=-1), 0, -1e9)},
    **{"row": [-1, 1, 1, N], "square": [1, 1, N, N]},
}
OPEN = "r = Reshape(m, row) c = Cast<to=9>(r) "
SHUT = "r = Reshape(m, row) d = Sub(one, r) "
SOFTMAX = " y = Softmax<axis=-1>(t)"
GUARDED = " p = Softmax<axis=-1>(t) n = IsNaN(p) y = Where(n, zero, p)"
# `m` is 1 for each key that is not padding.
MASKS = {
    "constant": "t = Add(x, table)" + GUARDED,
    "constant with a blank row": "t = Add(blank, x)" + SOFTMAX,
    "BERT": SHUT + "a = Mul(d, deep) t = Add(x, a)" + SOFTMAX,
    "BERT, lowest": SHUT + "a = Mul(lowest, d) t = Add(x, a)" + SOFTMAX,
    "subtracted": SHUT + "a = Mul(d, big) t = Sub(x, a)" + SOFTMAX,
    "sdpa by TorchScript": OPEN + "a = Where(c, zero, inf) t = Add(x, a)" + GUARDED,
    "sdpa by Dynamo": OPEN + "a = Where(c, zero, lowest) t = Add(x, a)" + GUARDED,
    "masked_fill": SHUT + "c = Cast<to=9>(d) t = Where(c, lowest, x)" + SOFTMAX,
    "masked_fill, scaled after": OPEN + "w = Where(c, x, inf) t = Mul(w, half)" + GUARDED,
    "GPT-2": SHUT + "w = Where(causal, x, lowest) a = Mul(d, lowest) t = Add(w, a)" + SOFTMAX,
    "OPT": OPEN + "a = Where(c, zero, lowest) u = Add(x, a) t = Max(u, lowest)" + SOFTMAX,
    "T5": SHUT + "a = Mul(d, lowest) b = Add(bias, a) t = Add(x, b)" + SOFTMAX,
    "MultiheadAttention": "c = Cast<to=9>(m) a = Where(c, zeros, inf) r = Reshape(a, row) "
    "e = Expand(r, square) b = Add(e, table) t = Add(x, b)" + GUARDED,
    "written out": SHUT + "a = Mul(d, deep) t = Add(x, a) e = Exp(t) k = ReduceSum(e, last) "
    "y = Div(e, k)",
}


def attention(body):
    return network(body, f"float[B,2,{N},{N}] x, float[B,{N}] m", last=[-1], **ARRAYS)


def padded(*masks):
    return [
        {"x": normal(1, 2, N, N, seed=seed), "m": np.float32([list(map(int, mask))])}
        for seed, mask in enumerate(masks)
    ]


CALIBRATION = padded("11111111", "11111000", "11100000")


@pytest.mark.parametrize("spelling", MASKS)
def test_a_mask_is_softened_and_every_row_keeps_its_result(spelling):
    model = attention(MASKS[spelling])
    report = legalize(model, target="qnn-htp", calibration=CALIBRATION)
    assert all(rewrite.repair for rewrite in report.rewrites) and "IsNaN" not in ops(report.model)
    assert snr_on(CALIBRATION, model, quantized(report.model, CALIBRATION)) > 20
    assert report.quality["y"]["legalized_db"] > 20 and report.metrics[0]["value"] > 0.9
    # Calibration saw no sentence that is empty, or is padded on the left.
    for sample in padded("11110000", "00000000", "00011111"):
        true = run(model, **sample)
        known = np.isfinite(true)
        np.testing.assert_allclose(run(report.model, **sample)[known], true[known], atol=1e-3)


def test_a_mask_that_is_an_input_is_clipped():
    model = network("t = Add(x, m)" + SOFTMAX, f"float[1,2,{N},{N}] x, float[1,{N}] m")
    samples = [
        {**each, "m": (1 - each["m"]) * np.float32(-1e9)} for each in padded("11111000", "00000000")
    ]
    report = legalize(model, target="rk3588", calibration=samples)
    assert report.quality["y"]["original_db"] < 10 < 20 < report.quality["y"]["legalized_db"]
    assert not report.problems and snr_on(samples, model, report.model) > 80


def test_a_mask_in_a_branch_is_softened():
    branch = "then_branch = a () => (float[] z) { t = Add(x, table) z = Softmax<axis=-1>(t) }"
    body = f"s = ReduceSum<keepdims=0>(m) c = Greater(s, zero) y = If(c) <{branch}, "
    model = attention(body + "else_branch = b () => (float[] w) { w = Identity(x) }>")
    report = legalize(model, target="qnn-htp", calibration=CALIBRATION)
    assert [rewrite.repair for rewrite in report.rewrites] == [True]
    assert snr_on(CALIBRATION, model, report.model) > 80


def test_exact_only_takes_the_guard_and_leaves_the_mask():
    model = attention(MASKS["sdpa by TorchScript"])
    report = legalize(
        model, target="rk3588", quantize="float16", calibration=CALIBRATION, exact_only=True
    )
    assert [(rewrite.ops, rewrite.exact) for rewrite in report.rewrites] == [
        (["IsNaN", "Where"], True)
    ]
    assert snr_on(padded("11000000", "00000000"), model, report.model) == np.inf
    report = legalize(model, target="qnn-htp", calibration=CALIBRATION, exact_only=True)
    assert not report.ok and all(rewrite.exact for rewrite in report.rewrites)
    assert report.next_command and "--exact-only" not in report.next_command


def test_a_guard_that_cannot_fire_leaves_no_node():
    report = legalize(
        attention("t = Identity(x)" + GUARDED), target="ax650", calibration=CALIBRATION
    )
    assert ops(report.model) == ["Identity", "Softmax"] and report.model.graph.output[0].name == "y"


def test_what_only_looks_like_a_mask_is_left():
    """Every row lies deep, and its entries still differ."""
    model = network(
        "t = Add(x, k)" + SOFTMAX,
        f"float[1,2,{N},{N}] x",
        k=normal(N, N) - 1000 * np.arange(N)[:, None],
    )
    report = legalize(model, target="qnn-htp", calibration=samples_of(1, 2, N, N))
    assert not report.rewrites and not report.ok


GAIN = np.where(np.arange(32) < 3, 60.0, 1.0)
NORM = "n = LayerNormalization<axis=-1>(x, gain, shift) "
OUTLIERS = {
    "norm": (NORM + "y = MatMul(n, w)", (1, 16, 32)),
    "with a residual": (NORM + "y = MatMul(n, w) z = Add(n, x)", (1, 16, 32)),
    "Gemm": ("g = Mul(x, gain) h = Add(g, shift) y = Gemm<transB=1>(h, wt)", (16, 32)),
    "grouped Conv": ("h = Conv(x, up) r = Relu(h) y = Conv<group=2>(r, down)", (1, 32, 4, 4)),
}


@pytest.mark.parametrize("case", OUTLIERS)
def test_outliers_move_into_the_weights_and_no_bit_changes(case):
    (body, shape), w = OUTLIERS[case], normal(32, 32) / GAIN[:, None]
    down = (normal(2, 16, 16) / GAIN.reshape(2, 1, 16)).reshape(32, 16, 1, 1)
    arrays = {"gain": GAIN, "shift": normal(32), "w": w, "wt": w.T, "down": down}
    outputs = "float[] y, float[] z" if "z =" in body else "float[] y"
    up = (normal(32, 32) * GAIN[:, None])[..., None, None]
    model = network(body, f"float{list(shape)} x", outputs, up=up, **arrays)
    samples = samples_of(*shape)
    report = legalize(model, target="rk3588", calibration=samples, exact_only=True)
    assert [(rewrite.repair, rewrite.exact) for rewrite in report.rewrites] == [(True, True)]
    assert (
        set(report.snr_db.values()) == {np.inf} and snr_on(samples, model, report.model) == np.inf
    )
    before, after = (
        snr_on(samples, model, quantized(each, samples)) for each in (model, report.model)
    )
    assert after > before + 10


def test_outliers_stay_out_of_a_gelu_and_of_kept_nodes():
    gelu = "s = Div(x, root) e = Erf(s) g = Add(e, one) p = Mul(x, g) h = Mul(p, half)"
    arrays = {
        "root": 2**0.5,
        "w": normal(32, 32) / GAIN[:, None],
        "gain": GAIN,
        "shift": normal(32),
    }
    samples = [{"x": np.abs(each["x"]) * np.float32(GAIN)} for each in samples_of(1, 16, 32)]
    model = network(gelu + " y = MatMul(h, w)", "float[1,16,32] x", **ARRAYS, **arrays)
    assert not legalize(model, target="rk3588", calibration=samples).rewrites
    model = network(OUTLIERS["norm"][0], "float[1,16,32] x", **arrays)
    assert not legalize(
        model, target="rk3588", calibration=samples_of(1, 16, 32), keep=["MatMul:y"]
    ).rewrites


@pytest.mark.parametrize(
    "curve", ["y = Tanh(h)", "s = Sigmoid(h) y = Mul(h, s)", "y = HardSigmoid(h)"]
)
def test_an_input_is_clipped_where_the_curve_is_flat(curve):
    w, b = normal(8, 8, 1, 1) / 3, np.where(np.arange(8) < 2, -200.0, 0.0)
    model = network("h = Conv(x, w, b) " + curve, "float[1,8,8,8] x", w=w, b=b)
    samples = samples_of(1, 8, 8, 8)
    report = legalize(model, target="qnn-htp", calibration=samples)
    assert ops(report.model)[:2] == ["Conv", "Clip"] and snr_on(samples, model, report.model) > 90
    before, after = (
        snr_on(samples, model, quantized(each, samples)) for each in (model, report.model)
    )
    assert after > before + 8


def test_a_repair_that_gains_nothing_is_not_kept():
    """The input is rounded before any Clip could act."""
    model = network("h = Neg(x) y = Tanh(h)", "float[1,256] x")
    samples = [{"x": 30 * each["x"]} for each in samples_of(1, 256)]
    assert not legalize(model, target="qnn-htp", calibration=samples).rewrites


def test_qualcomm_s_reciprocal_of_small_values_becomes_a_div():
    """The emulator gives 0.75 / x for these, which is 12 dB."""
    model, samples = (
        network("y = Reciprocal(x)", "float[1,64] x"),
        [{"x": np.linspace(0.3, 0.75, 64)}],
    )
    report = legalize(model, target="qnn-htp", calibration=samples)
    assert report.ok and ops(report.model) == ["Div"]
    assert report.quality["y"]["original_db"] == pytest.approx(12, abs=0.2)
