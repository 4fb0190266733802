"""A long graph's program grows in proportion to it, and computes each value a few times at most."""

import numpy as np
import pytest

from tests.schedule.programs import as_graph, program_of
from tilewise.ir.loops import Compute, leaves


def alternating(x, steps):
    for _ in range(steps):
        x = x / x.sum(0)
        x = x / x.sum(1, keepdims=True)
    return x


def row_by_row(x, steps):
    y = x.copy()
    for row in range(1, steps):
        y[row] = 0.9 * y[row - 1] + 0.1 * x[row]
    return y


def growing(x, steps):
    y = x
    for step in range(steps):
        y = np.concatenate([y, x[:1] + step])
    return y


def smoothing(x, steps):
    for _ in range(steps):
        x = x.copy()
        x[1:-1] = (x[2:] + x[:-2]) / 2
    return x


def recurrent(x, steps):
    states = [x[0]]
    for row in range(1, steps):
        states.append(np.tanh(states[-1] + x[row]))
    return np.stack(states)


FUNCTIONS = [alternating, row_by_row, growing, smoothing, recurrent]
X = np.random.default_rng(0).random((1200, 1000))


def size_of(function, steps):
    program = program_of(lambda x: function(x, steps), X)
    loops = [loop for loop in leaves(program.body) if isinstance(loop, Compute)]
    return sum(len(loop.graph.nodes) for loop in loops)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_four_times_the_steps_make_four_times_the_program(function):
    assert size_of(function, 240) < 5 * size_of(function, 60)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_long_program_is_right(function):
    x = X[:70, :40]
    np.testing.assert_allclose(as_graph(lambda x: function(x, 60))(x), function(x, 60), rtol=1e-12)


def test_a_graph_deeper_than_pythons_stack_is_scheduled():
    x = X[:3, :7]
    np.testing.assert_array_equal(as_graph(lambda x: growing(x, 1100))(x), growing(x, 1100))
