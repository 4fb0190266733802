"""Norms, softmax and atan2, against NumPy and under onnxruntime's quantizer."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from scipy.special import log_softmax, softmax

from tests.npu.legalize.networks import network, normal, snr_on
from tests.ort_judge import ops, quantized, run
from tilewise.onnx import check, legalize
from tools.judge_cases import snr

ROWS, MAP = (1, 24, 64), (1, 8, 6, 6)
RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "two": 2.0,
    "one": 1.0,
    "root": -0.5,
    "eps": 1e-5,
    "tiny": 1e-12,
    "guard": 1e-4,
    "unbiased": 64 / 63,
    "zero": 0.0,
    "pi": np.pi,
    "g": RANDOM.uniform(0.5, 2, 64),
    "b": RANDOM.normal(size=64),
    "g8": RANDOM.uniform(0.5, 2, 8),
    "b8": RANDOM.normal(size=8),
    "g2": [0.5, 2.0],
}
MEAN = "ReduceMean<axes=[-1]>"
CENTRE = f"m = {MEAN}(x) d = Sub(x, m)"
SPREAD = f"v = {MEAN}(q) e = Add(v, eps) s = Sqrt(e)"
RMS = f"q = Pow(x, two) {SPREAD} r = Reciprocal(s) y = Mul(x, r)"
LAYER = f"{CENTRE} q = Pow(d, two) {SPREAD} y = Div(d, s)"


def model_of(body, shape=ROWS, opset=17, inputs="x"):
    kind = f"float[{','.join(map(str, shape))}]"
    declared = ", ".join(f"{kind} {name}" for name in inputs.split())
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g ({declared}) => ({kind} y) {{ {body} }}")
    read = {name for node in model.graph.node for name in node.input}
    for name in sorted(read & CONSTANTS.keys()):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(CONSTANTS[name]), name))
    return model


def noise(shape=ROWS, level=1.0, seed=1):
    return (level * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


def legalized(model, target, samples, **options):
    """Whatever it loses, so that the test can see for itself."""
    report = legalize(model, target=target, calibration=samples, max_loss=100, **options)
    onnx.checker.check_model(report.model, full_check=True)
    assert not report.problems
    return report


SPELLINGS = {
    "TorchScript's layer norm": (LAYER, ROWS, 17),
    "dynamo's RMS norm": (RMS, ROWS, 17),
    "TorchScript's RMS norm": (f"q = Mul(x, x) {SPREAD} r = Div(one, s) y = Mul(r, x)", ROWS, 11),
    "a power": (
        f"q = Mul(x, x) v = {MEAN}(q) e = Add(eps, v) r = Pow(e, root) y = Mul(x, r)",
        ROWS,
        9,
    ),
    "torch.var": (
        f"{CENTRE} n = {MEAN}(x) c = Sub(x, n) q = Mul(c, c) v = {MEAN}(q) u = Mul(v, unbiased) "
        "e = Add(u, eps) s = Sqrt(e) y = Div(d, s)",
        ROWS,
        17,
    ),
    "F.normalize": (
        "n = ReduceL2<axes=[1]>(x) c = Clip(n, tiny) h = Shape(x) e = Expand(c, h) y = Div(x, e)",
        MAP,
        17,
    ),
    "all axes": ("q = Mul(x, x) v = ReduceMean(q) s = Sqrt(v) y = Div(x, s)", (2, 4, 6), 17),
    "LayerNormalization": ("y = LayerNormalization(x, g, b)", ROWS, 17),
    "a matrix": ("y = LayerNormalization(x, g)", (24, 64), 17),
    "InstanceNormalization": ("y = InstanceNormalization(x, g8, b8)", MAP, 17),
    "GroupNormalization": ("y = GroupNormalization<num_groups=2>(x, g8, b8)", MAP, 21),
    "LpNormalization": ("y = LpNormalization(x)", ROWS, 17),
}


@pytest.mark.parametrize(("body", "shape", "opset"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_norm_in_any_spelling_is_one_site_on_a_chip_with_no_sqrt(body, shape, opset):
    model = model_of(body, shape, opset)
    report = legalized(model, "rv1106", [{"x": noise(shape) + 0.3}])
    (rewrite,) = report.rewrites
    assert len(rewrite.nodes) == len(model.graph.node)
    for level in (1, 0.2):
        x = level * (noise(shape, seed=2) + 0.3)
        assert snr(run(model, x=x), run(report.model, x=x)) > 44


SCALED_FIRST = f"{CENTRE} q = Mul(d, d) {SPREAD} t = Mul(g, d) y = Div(t, s)"
MOMENTS = f"""{CENTRE} q = Mul(x, x) r = {MEAN}(q) n = Mul(m, m) u = Sub(r, n) v = Max(zero, u)
    e = Add(v, eps) s = Sqrt(e) i = Reciprocal(s) t = Mul(i, g) y = Mul(d, t)"""
BY_ABS = "a = Abs(x) v = ReduceSumSquare<axes=[-1]>(a) s = Sqrt(v) y = Div(x, s)"
GUARDED = f"{CENTRE} q = Mul(d, d) v = {MEAN}(q) s = Sqrt(v) e = Add(s, guard) y = Div(d, e)"


@pytest.mark.parametrize("body", [SCALED_FIRST, MOMENTS, BY_ABS, GUARDED])
def test_a_norm_as_people_write_it_by_hand_is_one_site(body):
    model, x = model_of(body), noise() + 0.3
    report = legalized(model, "rk3588", [{"x": x}])
    (rewrite,) = report.rewrites
    assert len(rewrite.nodes) == len(model.graph.node) and rewrite.exact == (body != GUARDED)
    assert snr(run(model, x=x / 2), run(report.model, x=x / 2)) > (100 if rewrite.exact else 70)


def test_a_function_that_only_looks_like_a_norm_is_not_taken_for_one():
    model = model_of(f"q = Mul(x, x) v = {MEAN}(q) s = Sqrt(v) e = Add(s, one) y = Div(x, e)")
    report, x = legalized(model, "rv1106", [{"x": noise()}]), noise()
    assert "norm" not in report.rewrites[0].strategy
    assert snr(run(model, x=x), run(report.model, x=x)) > 35


def on_chip_db(model, legal, samples, x):
    return snr(run(model, x=x), run(quantized(legal, samples, "int8"), x=x))


@pytest.mark.parametrize("shape", [ROWS, ("N", "L", 64)])
def test_a_quantized_norm_holds_for_input_quieter_than_the_calibration(shape):
    model, samples = model_of(RMS, shape), [{"x": noise()}]
    report = legalized(model, "rv1106", samples)
    for level in (1, 0.4, 0.1):
        x = noise(level=level, seed=2)
        step = np.ptp(samples[0]["x"]) / 255
        ideal = snr(run(model, x=x), run(model, x=np.rint(x / step) * step))
        assert on_chip_db(model, report.model, samples, x) > min(ideal, 38) - 4


@pytest.mark.parametrize("kind", ["levels", "outliers"])
def test_a_quantized_norm_is_about_as_good_as_its_input(kind):
    def rows(seed):
        x = noise(seed=seed)
        if kind == "levels":
            return x * np.geomspace(0.05, 20, ROWS[1], dtype=np.float32)[:, None]
        x[0, ::6, 0] = 40
        return x

    model, samples, x = model_of(LAYER), [{"x": rows(1)}], rows(2)
    step = np.ptp(samples[0]["x"]) / 255
    ideal = snr(run(model, x=x), run(model, x=np.rint(x / step) * step))
    report = legalized(model, "rv1106", samples)
    assert on_chip_db(model, report.model, samples, x) > ideal - 5


def test_epsilon_still_limits_the_gain_of_a_quiet_row():
    model = model_of(RMS)
    report = legalized(model, "rv1106", [{"x": noise(level=0.05)}])
    for level in (0.05, 0.01, 0.003, 0):
        x = noise(level=level, seed=2)
        np.testing.assert_allclose(run(report.model, x=x), run(model, x=x), rtol=0.02)


@pytest.mark.parametrize("quantize", ["int8", "float16"])
def test_a_norm_is_respelled_where_the_toolchain_then_fuses_it(quantize):
    model, x = model_of(RMS), noise()
    report = legalized(model, "rk3588", [{"x": x}], quantize=quantize, exact_only=True)
    assert ops(report.model) == ["Mul", "ReduceMean", "Add", "Sqrt", "Div"]
    np.testing.assert_allclose(run(report.model, x=x / 999), run(model, x=x / 999), atol=1e-5)


@pytest.mark.parametrize("body", [LAYER, RMS, "y = LayerNormalization(x, g, b)"])
def test_a_norm_whose_squares_would_overflow_float16_is_rescaled(body):
    model, x = model_of(body), noise(level=400)
    legal = legalized(model, "rk3588", [{"x": x}], quantize="float16").model
    np.testing.assert_allclose(run(legal, x=x), run(model, x=x), atol=1e-4)
    first = legal.graph.node[0]
    (scale,) = (it for it in legal.graph.initializer if it.name == first.input[1])
    assert first.op_type == "Mul"
    assert (1.25 * np.abs(x).max() * numpy_helper.to_array(scale)) ** 2 < 65504


def test_a_norm_with_nothing_to_go_by_stays_whole():
    report = legalize(model_of(LAYER), target="rv1106", calibration=[{"x": noise(level=0)}])
    assert not report.rewrites and "varying input" in report.problems[0].reason


@pytest.mark.parametrize(
    ("target", "op", "axis", "opset"),
    [
        ("rk3588", "Softmax", -1, 17),
        ("rk3588", "Softmax", 1, 17),
        ("rv1106", "Softmax", 1, 11),
        ("rk3588", "LogSoftmax", -1, 17),
        ("qnn-htp", "Softmax", 1, 17),
    ],
)
def test_softmax_is_written_out_where_it_is_lacking(target, op, axis, opset):
    model, x = model_of(f"y = {op}<axis={axis}>(x)", opset=opset), noise(level=2)
    report = legalized(model, target, [{"x": x}], avoid=["Softmax"])
    true = (softmax if op == "Softmax" else log_softmax)(x, axis if opset > 11 else (1, 2))
    assert op not in ops(report.model)
    assert snr(true, run(report.model, x=x)) > 38
    native, rewritten = (on_chip_db(model, it, [{"x": x}], x) for it in (model, report.model))
    assert rewritten > min(native, 30) - 6


def test_a_written_out_softmax_becomes_the_op():
    body = """m = ReduceMax<axes=[1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum<axes=[1]>(e)
        r = Reciprocal(s) y = Mul(e, r)"""
    model, x = model_of(body.replace("[1]", "[2]"), opset=11), noise()
    report = legalized(model, "rk3588", [{"x": x}])
    assert ops(report.model) == ["Softmax"]
    np.testing.assert_allclose(run(report.model, x=x), softmax(x, 2), atol=1e-6)


@pytest.mark.parametrize(("target", "quantize"), [("rk3588", "int8"), ("rk3588", "float16")])
def test_atan2_never_forms_its_quotient(target, quantize):
    body = """q = Div(w, x) a = Atan(q) up = Greater(w, zero) p = Add(a, pi) m = Sub(a, pi)
        far = Where(up, p, m) left = Less(x, zero) y = Where(left, far, a)"""
    model, sample = model_of(body, MAP, inputs="x w"), {"x": noise(MAP), "w": noise(MAP, seed=2)}
    report = legalized(model, target, [sample], quantize=quantize)
    assert len(report.rewrites) == 1 and check(report.model, target=target, quantize=quantize).ok
    assert snr(np.arctan2(sample["w"], sample["x"]), run(report.model, **sample)) > 35


@pytest.mark.parametrize("epsilon", ["1e-12", "0.01"])
def test_on_qualcomm_a_norm_with_outliers_keeps_its_squares_inside_one_op(epsilon):
    body = f"q = Mul(x, x) {SPREAD} n = Div(x, s) y = MatMul(n, w)"
    model = network(body, "float[N,16,64] x", eps=float(epsilon), w=normal(64, 8))
    outliers = np.where(np.arange(64) < 2, 25, 1) * np.geomspace(0.3, 2, 16)[:, None]
    samples = [{"x": np.float32(x * outliers)} for x in normal(3, 1, 16, 64)]
    options = {"target": "qnn-htp", "calibration": samples, "max_loss": np.inf, "metric": "snr:-99"}
    report = legalize(model, avoid=["Sqrt", "Pow"], **options)
    squared = legalize(model, avoid=["LpNormalization"], **options)
    assert report.ok and "LpNormalization" in report.rewrites[0].strategy
    assert report.quality["y"]["legalized_db"] > squared.quality["y"]["legalized_db"] + 3
    assert snr_on([{"x": normal(2, 16, 64) / 10}], model, report.model) > 100
