"""Rewrites under onnxruntime's quantizer, against an ideal table. `make judges` asks vendors."""

import numpy as np
import pytest

from tests.helpers import unary_model
from tests.ort_judge import ops, quantized, run
from tilewise.onnx import check, legalize
from tools import judge_cases as cases

SHAPE = (1, 2, 32, 32)
TWO_STEPS = 2.001
SIN_INPUT = np.arange(255, dtype=np.float32)[None]


def steps(op, report, x, dtype, *, fused=True):
    model = quantized(report.model, [{"x": x}], dtype, fused=fused)
    function = cases.TRANSCENDENTALS[op][0]
    return cases.steps_from_ideal(function, x, run(model, x=cases.on_grid(x)))


@pytest.mark.parametrize("op", cases.TRANSCENDENTALS)
def test_each_transcendental_is_within_two_steps_for_rockchip(op):
    # Across its poles, Tan needs Rockchip's asymmetric weights, which this judge does not have.
    x = cases.sweep(*cases.TRANSCENDENTALS[op][1][0 if op in ("Cos", "Tan") else -1], SHAPE)
    options = {"target": "rk3588", "calibration": [{"x": x}], "max_loss": np.inf}
    report = legalize(cases.one_op(op, SHAPE), **options)
    assert not report.problems and check(report.model, target="rk3588").ok
    assert report.rewrites[0].error <= 2 / 255
    assert steps(op, report, x, "int8") <= TWO_STEPS


@pytest.mark.parametrize(("op", "limits"), [("Log", (0.01, 10)), ("Atan", (-8, 8))])
def test_for_axera_a_rewrite_holds_fused_or_not(op, limits):
    x = cases.sweep(*limits, SHAPE)
    report = legalize(cases.one_op(op, SHAPE), target="ax620e", calibration=[{"x": x}])
    assert steps(op, report, x, "uint8") <= TWO_STEPS
    assert steps(op, report, x, "uint8", fused=False) <= TWO_STEPS


def test_the_report_says_so_where_only_fusion_saves_a_rewrite():
    x = cases.sweep(-10, 10, SHAPE)
    report = legalize(cases.one_op("Tan", SHAPE), target="ax620e", calibration=[{"x": x}])
    (rewrite,) = report.rewrites
    assert "holds only if Pulsar2 fuses Conv with Clip" in " ".join(rewrite.notes)
    measured = steps("Tan", report, x, "uint8", fused=False)
    assert measured == pytest.approx(255 * rewrite.unfused_error, rel=0.1)


def legalize_sin_case(**options):
    model = unary_model("Sin", opset=11)
    return legalize(
        model, target="ax620e", toolchain="3.3", calibration=[{"x": SIN_INPUT}], **options
    )


def test_the_sin_case_at_8_bits():
    report = legalize_sin_case()
    (rewrite,) = report.rewrites
    assert rewrite.error_floor * rewrite.output_span == pytest.approx(0.49, abs=0.01)
    assert steps("Sin", report, SIN_INPUT, "uint8") <= TWO_STEPS
    assert steps("Sin", report, SIN_INPUT, "uint8", fused=False) <= TWO_STEPS
    between = SIN_INPUT[:, ::-1] * np.float32(0.9871)
    for model in (report.model, quantized(report.model, [{"x": SIN_INPUT}], "uint16")):
        assert np.abs(run(model, x=between) - np.sin(between)).max() <= 0.01


def test_the_sin_case_at_16_bits_is_near_the_true_sine():
    report = legalize_sin_case(quantize="uint16")
    for fused in (True, False):
        model = quantized(report.model, [{"x": SIN_INPUT}], "uint16", fused=fused)
        for x in (SIN_INPUT, SIN_INPUT * np.float32(0.9871)):
            assert np.abs(run(model, x=x) - np.sin(x)).max() <= 0.01
    assert report.rewrites[0].needs_16_bits is None


@pytest.mark.parametrize("kind", ["snake", "fourier", "log"])
def test_a_network_loses_at_most_3_db(kind):
    model, calibration = cases.conv_network(kind), cases.noise_samples(4, seed=1)
    (unseen,) = cases.noise_samples(1, seed=2)
    report = legalize(model, target="rv1106", calibration=calibration)
    assert report.ok and not {"Sin", "Cos", "Log"} & set(ops(report.model))
    before, after = (
        cases.snr(run(model, **unseen), run(quantized(each, calibration, "int8"), **unseen))
        for each in (model, report.model)
    )
    assert before - after <= 3


def test_the_reported_snr_is_the_measured_one():
    model, samples = cases.conv_network("log"), cases.noise_samples(3, seed=1)
    report = legalize(model, target="rk3588", calibration=samples)
    true, got = (np.array([run(each, **s) for s in samples]) for each in (model, report.model))
    assert report.snr_db == {"y": pytest.approx(cases.snr(true, got), abs=0.05)}


def test_no_sum_of_sigmoids_is_fitted_where_the_chip_computes_that_curve_roughly():
    x = cases.sweep(-0.5, 6, cases.MAP_SHAPE)
    options = {"target": "qnn-htp", "quantize": "float16", "calibration": [{"x": x}]}
    report = legalize(cases.one_op("Erf", cases.MAP_SHAPE), **options)
    assert report.ok and "Sigmoid" not in ops(report.model)
