"""The search, on plain NumPy functions that no op record knows."""

import numpy as np
import pytest

from tilewise.npu.fitting.curve import Curve
from tilewise.npu.fitting.network import ACTIVATIONS, INPUT, run_float
from tilewise.npu.fitting.ramps import clip_ramps
from tilewise.npu.fitting.search import Miss, approximate
from tilewise.npu.fitting.task import Task, default_tolerance
from tilewise.targets.catalog import load_target
from tilewise.targets.target import Scheme

FUSED = Scheme("uint8", fuses_conv_clip=True)
UNKNOWN = Scheme("uint8")
WIDE = Scheme("uint16", fuses_conv_clip=True)


def make_task(function, low, high, scheme=FUSED, tolerance=None):
    y = function(np.linspace(low, high, 4001))
    tolerance = tolerance or default_tolerance(scheme)
    return Task(function, (low, high), (y.min(), y.max()), scheme, tolerance)


def search(task, without=()):
    return approximate(task, lambda op: op not in without)


def in_float(found, x):
    return run_float(found.output, np.asarray(x, np.float64), "float32")


@pytest.mark.parametrize(
    ("function", "low", "high", "scheme"),
    [
        (np.cbrt, 0, 5, FUSED),
        (lambda x: np.exp(-x * x) * np.cos(3 * x), -3, 2, FUSED),
        (lambda x: np.abs(np.sin(x)) ** 3, -40, 9, WIDE),
        (np.log, 1e-5, 3, Scheme("int8", weights_symmetric=False, fuses_conv_clip=True)),
        (np.arctan, -9, 9, Scheme("float16", weights="float16")),
        (np.exp, -3, 2, Scheme("int16", symmetric=True, power_of_two=True, weights="int16")),
        (np.sqrt, 0, 9, Scheme("uint8", weights_per_channel=False, fuses_conv_clip=False)),
    ],
)
def test_follows_any_function_between_the_codes(function, low, high, scheme):
    task = make_task(function, low, high, scheme)
    x = np.random.default_rng(0).uniform(low, high, 5000)
    assert np.abs(in_float(search(task), x) - function(x)).max() <= task.tolerance * task.span


def test_a_looser_tolerance_buys_a_cheaper_rewrite():
    fine, loose = (search(make_task(np.log, 0.1, 9, WIDE, each)).output for each in (0.002, 0.05))
    assert fine.values_written(WIDE) > 2 * loose.values_written(WIDE)


def test_no_fit_builds_on_a_curve_that_the_chip_computes_roughly():
    def ops_for(dtype):
        scheme = load_target("qnn-htp").schemes[dtype]
        task = make_task(lambda x: 3 * np.logaddexp(2 * x, 0), -2, 2, scheme)
        return {layer.op for layer in search(task).output.network()}

    assert "Softplus" in ops_for("uint8") - ops_for("uint16")


def test_a_period_is_found_from_the_values_alone():
    found = search(make_task(lambda x: np.tanh(2 * np.cos(0.7 * x + 1)), -30, 50))
    assert found.strategy.startswith("triangle wave")
    assert max(layer.width for layer in found.output.network()) < 25


@pytest.mark.parametrize("without", [(), ("Conv",), ("Mul", "Sigmoid")])
def test_ramps_and_polynomials_saturate_and_keep_to_the_allowed_ops(without):
    task = make_task(np.sinh, -1, 2, WIDE)
    found = search(task, (*without, *ACTIVATIONS))
    assert not {layer.op for layer in found.output.network()} & set(without)
    far = in_float(found, [-1e6, -3, 4, 1e6])
    np.testing.assert_allclose(far, np.sinh([-1, -1, 2, 2]), atol=task.tolerance * task.span)


def test_a_miss_names_the_ops_that_were_missing():
    miss = search(make_task(np.sinh, -1, 2), without=("Clip", "Mul"))
    assert isinstance(miss, Miss)
    assert miss.missing_ops == {"Clip", "Mul"}


def test_unknown_fusion_costs_more_than_known_fusion():
    known, unknown = (search(make_task(np.log, 0.01, 10, each)) for each in (FUSED, UNKNOWN))
    assert known.unfused_error is None
    assert not unknown.needs_fusion
    assert len(unknown.output.network()) > len(known.output.network())


def test_a_table_of_the_codes_does_not_pass_for_an_unresolved_function():
    assert isinstance(search(make_task(np.sin, 0, 1500, UNKNOWN)), Miss)


def test_a_constant_function_is_a_constant():
    np.testing.assert_allclose(in_float(search(make_task(np.sign, 1, 5)), [1, 3, 5]), 1)


def test_the_floor_is_the_change_over_half_an_input_step():
    task = make_task(np.sin, 0, 254)
    half_step = 254 / 255 / 2
    assert task.error_floor * task.span == pytest.approx(2 * np.sin(half_step / 2), abs=1 / 255)


def test_an_edge_code_outside_the_domain_takes_the_value_at_the_edge():
    task = make_task(np.arcsin, -1, 0.8)
    assert task.codes[0] < -1
    np.testing.assert_allclose(task.native(np.array([-1.0])), -np.pi / 2, atol=0.01)


def test_an_edge_code_inside_the_domain_takes_its_own_value():
    assert make_task(np.sqrt, 0.5, 400).native(np.array([0.5])) == 0


def test_asymmetric_weights_never_put_their_zero_point_on_a_tie():
    task = make_task(np.cos, -3, 3, Scheme("int8", weights_symmetric=False))
    peak = Curve(np.array([-0.1, 1.0, 2.0]), np.array([0.0, 1.0, 0.0]))
    _, of_both_signs = clip_ramps(INPUT, [(peak, 0.01)], task)
    weights = of_both_signs.output.constants[0]
    zero_point = -255 * weights.min() / np.ptp(weights)
    assert abs(zero_point % 1 - 0.5) > 0.4
    assert weights.sum() == pytest.approx(0)
