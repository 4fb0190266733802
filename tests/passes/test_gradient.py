"""Gradients against central differences of the ops' references."""

import numpy as np
import pytest

import tilewise as tw
from tilewise.frontends.python.trace import trace
from tilewise.ir.dtypes import FLOAT16, FLOAT32, FLOAT64
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import OPS
from tilewise.ops.traced import apply
from tilewise.passes.expand import expand
from tilewise.passes.gradient import gradient
from tilewise.passes.reference import evaluate_reference

STEP = 1e-6
# Probabilities, and ranges with few poles.
RANGES = {"logit": (0.01, 0.99), "ndtri": (0.01, 0.99), "lgamma": (-0.99, 3), "digamma": (-0.99, 3)}


def graph_of(function, *dtypes):
    return trace(function, [Operand(dtype) for dtype in dtypes])[0]


def gives_floats(op):
    try:
        return op.rule([Operand(FLOAT64)] * op.arity).result == FLOAT64
    except TypeError:
        return False


@pytest.mark.parametrize("name", [op.name for op in OPS.values() if gives_floats(op)])
def test_every_record_has_the_gradient_of_its_reference(name):
    arity = OPS[name].arity
    graph = graph_of(lambda *values: apply(name, *values), *[FLOAT64] * arity)
    arrays = list(np.random.default_rng(0).uniform(*RANGES.get(name, (-3, 3)), (arity, 400)))
    seed = np.linspace(0.5, 2, 400)
    gradients = evaluate_reference(gradient(graph, range(arity)), [*arrays, seed])
    for place, actual in enumerate(gradients):
        above, below = (
            evaluate_reference(graph, [*arrays[:place], arrays[place] + it, *arrays[place + 1 :]])[
                0
            ]
            for it in (STEP, -STEP)
        )
        expected = seed * (above - below) / (2 * STEP)
        # Next to a pole, a difference says little of the gradient.
        defined = np.abs(expected) < 1e6
        assert defined.sum() > 100
        actual = np.broadcast_to(actual, expected.shape)
        np.testing.assert_allclose(actual[defined], expected[defined], rtol=1e-5, atol=1e-7)


def test_shares_of_all_uses_and_outputs_add_up():
    graph = graph_of(lambda x, y: (x * x * y, x + 1), FLOAT64, FLOAT64)
    x, y, first, second = np.random.default_rng(1).normal(size=(4, 9))
    by_x, by_y = evaluate_reference(gradient(graph, [0, 1]), [x, y, first, second])
    np.testing.assert_allclose(by_x, first * 2 * x * y + second)
    np.testing.assert_allclose(by_y, first * x * x)


def test_gradients_have_their_inputs_dtypes():
    graph = graph_of(lambda x, y: tw.cast(x * y, "float32"), FLOAT16, FLOAT64)
    backward = gradient(graph, [0, 1])
    assert [node.dtype for node in backward.inputs] == [FLOAT16, FLOAT64, FLOAT32]
    assert [node.dtype for node in backward.outputs] == [FLOAT16, FLOAT64]


def test_nothing_flows_through_an_integer():
    graph = graph_of(lambda x: tw.cast(x, "int32") * x, FLOAT64)
    [actual] = evaluate_reference(gradient(graph, [0]), [np.array([2.5, -7.5]), np.ones(2)])
    assert actual.tolist() == [2, -7]


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32])
def test_the_gradient_of_a_square_takes_no_general_power(dtype):
    def size(function):
        return len(expand(gradient(graph_of(function, dtype), [0]), "high").nodes)

    assert size(lambda x: x**2) == size(lambda x: tw.pow(x, 2)) < size(lambda x: x**2.25) / 2


def test_tanh_gelu_keeps_its_gradient_where_its_cubic_overflows():
    graph = graph_of(lambda x: tw.gelu(x, approximate="tanh"), FLOAT64)
    [found] = evaluate_reference(gradient(graph, [0]), [np.array([-1e200, 1e200]), np.ones(2)])
    assert found.tolist() == [0, 1]
