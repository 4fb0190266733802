"""The whole model's SNR, and what `legalize` does about it."""

import numpy as np
import pytest

from tests.frontends.onnx.graphs import parse
from tests.helpers import make_model, node
from tests.ort_judge import ops, quantized, run
from tilewise.npu.simulation import slicing
from tilewise.onnx import legalize
from tools import judge_cases as cases

SHAPE = (1, 4, 32, 32)
MAP = "float[1,4,32,32]"


def uniform(low, high, count=4, seed=0):
    data = np.random.default_rng(seed).uniform(low, high, (count, *SHAPE)).astype(np.float32)
    return [{"x": x} for x in data]


def model_of(body, outputs=f"{MAP} y", constants=""):
    return parse(body, inputs=f"{MAP} x", outputs=outputs, constants=constants)


def snr(original, other, samples):
    return cases.snr(*(np.array([run(it, **s) for s in samples]) for it in (original, other)))


def loss(report, output="y"):
    return report.quality[output]["original_db"] - report.quality[output]["legalized_db"]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_quality_is_what_onnxruntime_s_own_quantizer_gives(dtype):
    model = cases.conv_network("log")
    calibration, unseen = cases.noise_samples(4, seed=1), cases.noise_samples(2, seed=2)
    options = {"quantize": dtype, "avoid": ["Log"], "validation": unseen}
    report = legalize(model, target="qnn-htp", calibration=calibration, **options)
    assert report.rewrites
    for key, each in (("original_db", model), ("legalized_db", report.model)):
        measured = snr(model, quantized(each, calibration, dtype), unseen)
        assert report.quality["y"][key] == pytest.approx(measured, abs=0.5)


def test_float16_rounds_each_tensor():
    (sample,) = samples = uniform(-3, 3, 1)
    model = model_of("t = Tanh(x) y = Sub(t, x)")
    report = legalize(model, target="rk3588", quantize="float16", calibration=samples)
    half = sample["x"].astype(np.float16)
    on_chip = np.tanh(half.astype(np.float32)).astype(np.float16) - half
    expected = cases.snr(np.tanh(sample["x"]) - sample["x"], on_chip.astype(np.float32))
    assert report.quality["y"]["legalized_db"] == pytest.approx(expected, abs=0.05)


def test_a_rewrite_that_loses_too_much_is_improved():
    model, options = model_of("y = Sin(x)"), {"target": "rk3588", "calibration": uniform(-3, 3)}
    coarse = legalize(model, tolerance="auto", max_loss=np.inf, **options)
    fine = legalize(model, tolerance="auto", max_loss=loss(coarse) / 2, **options)
    assert coarse.ok and fine.ok and "Sin" not in ops(fine.model)
    assert loss(fine) <= loss(coarse) / 2
    assert fine.cost["after"]["bytes"] > coarse.cost["after"]["bytes"]


def test_only_the_rewrite_to_blame_is_refined():
    body = "a = Sin(x) m = Neg(x) b = Sin(m) small = Mul(b, tiny) y = Add(a, small)"
    model = model_of(body, constants="float tiny = {0.01}")
    options = {"target": "rk3588", "calibration": uniform(-3, 3), "tolerance": "auto"}
    cheapest = legalize(model, max_loss=np.inf, **options)
    chosen = legalize(model, max_loss=loss(cheapest) / 2, **options)
    (old_loud, old_quiet), (loud, quiet) = cheapest.rewrites, chosen.rewrites
    assert quiet.strategy == old_quiet.strategy and loud.strategy != old_loud.strategy


def test_a_rewrite_that_cannot_be_improved_is_withdrawn_and_the_others_stay():
    """Near zero float16 is finer than any fit, and a gain makes much of that."""
    body = "s = Sin(x) big = Mul(s, gain) y = Tanh(big) e = Exp(x)"
    model = model_of(body, f"{MAP} y, {MAP} s, {MAP} e", "float gain = {3000}")
    report = legalize(model, target="rk3588", quantize="float16", calibration=uniform(-1, 2, 2))
    assert not report.ok and [rewrite.ops for rewrite in report.rewrites] == [["Exp"]]
    (problem,) = report.problems
    assert "Sin" in ops(report.model) and "--max-loss" in problem.reason
    assert loss(report) <= 3


def test_a_rewrite_may_lose_3_db_while_the_metrics_hold():
    model = model_of(
        "y = LayerNormalization<axis=-1>(x, gain)",
        constants=f"float[32] gain = {{{', '.join(['1'] * 32)}}}",
    )
    options = {"target": "rv1106", "calibration": uniform(-3, 3)}
    report = legalize(model, **options)
    assert report.ok and 1 < loss(report) <= 3
    least = report.quality["y"]["original_db"] - 1
    for stricter in ({"max_loss": 1}, {"metric": f"snr:{least}"}):
        withdrawn = legalize(model, **options, **stricter)
        assert not withdrawn.rewrites and "--quantize mixed" in withdrawn.next_command


def test_a_rewrite_that_the_build_needs_stays_and_the_report_is_not_ok():
    options = {"calibration": uniform(-6, 6), "max_loss": 0.5, "exact_only": True}
    report = legalize(model_of("y = Cos(x)"), target="ax620e", **options)
    assert "Cos" not in ops(report.model) and not report.problems
    assert loss(report) > 0.5 and not report.ok and not report.to_json()["ok"]
    assert "--max-loss" in report.warnings[0]


def test_a_rewrite_that_saves_no_trip_to_the_cpu_may_cost_no_accuracy():
    nodes = [node("Sin", "x", "s"), node("Erf", "s", "y")]
    model = make_model(nodes, {"x": list(SHAPE)}, {"y": list(SHAPE)})
    options = {"keep": ["/Erf"], "tolerance": "auto", "max_loss": 30}
    report = legalize(model, target="rk3588", calibration=uniform(-3, 3), **options)
    assert ops(report.model) == ["Sin", "Erf"]
    assert "beside it" in report.problems[0].reason and "--keep" in report.problems[1].reason


def test_samples_that_set_no_range_are_held_out_and_the_fit_still_covers_all():
    model, samples = model_of("y = Exp(x)"), [*uniform(-1, 1, 3), *uniform(-2, 2, 1)]
    report = legalize(model, target="rk3588", calibration=samples, max_loss=np.inf)
    assert report.rewrites[0].input_range[1] == samples[-1]["x"].max()
    assert "judged on 3 calibration samples that no fit saw" in " ".join(report.notes)
    named = legalize(
        model, target="rk3588", calibration=samples, max_loss=np.inf, validation=samples[:3]
    )
    assert report.quality == named.quality
    alone = legalize(model, target="rk3588", calibration=samples[:1], max_loss=np.inf)
    assert "too few" in " ".join(alone.notes)


def test_an_output_of_integers_is_judged_by_the_floats_before_it():
    model = model_of("t = Tanh(x) y = ArgMax<axis = 1>(t)", "int64[1,1,32,32] y")
    options = {"target": "qnn-htp", "calibration": uniform(-2, 2)}
    floats = legalize(model_of("y = Tanh(x)"), **options)
    assert legalize(model, **options).quality == floats.quality


def test_wide_tensors_give_the_same_figures_in_slices(monkeypatch):
    nodes = [
        node("Conv", "x up", "w"),
        node("Tanh", "w", "t"),
        node("Conv", "t down", "c", name="d"),
    ]
    random, shape = np.random.default_rng(0), ["N", 3, 7, 5]
    weights = {"up": (24, 3, 1, 1), "down": (3, 24, 1, 1)}
    weights = {name: random.normal(size=it).astype(np.float32) for name, it in weights.items()}
    model = make_model([*nodes, node("Floor", "c", "y")], {"x": shape}, {"y": shape}, weights)
    samples = [{"x": random.normal(size=(batch, 3, 7, 5))} for batch in (2, 1, 3)]
    options = {
        "target": "ax620e",
        "calibration": samples,
        "validation": samples,
        "max_loss": np.inf,
    }
    whole = legalize(model, **options)

    sliced, scan = [], slicing._scan
    monkeypatch.setattr(slicing, "_WIDE_ELEMENTS", 1000)
    monkeypatch.setattr(slicing, "_SLICE_ELEMENTS", 700)
    monkeypatch.setattr(
        slicing, "_scan", lambda *it: sliced.append(scan(*it) or it[0][0].graph.name)
    )
    report = legalize(model, **options)
    assert sliced and all(name.endswith("/body") for name in sliced)
    assert report.quality["y"] == pytest.approx(whole.quality["y"], abs=0.05)
    assert report.model == whole.model


def test_qualcomm_reads_the_second_of_two_activations_in_8_bits():
    """Its emulator does so, and onnxruntime's CPU, which gives over 70 dB, does not."""
    model = model_of("t = Neg(x) y = MatMul(x, t)")
    report = legalize(model, target="qnn-htp", quantize="uint16", calibration=uniform(-2, 2))
    assert 40 < report.quality["y"]["legalized_db"] < 50
