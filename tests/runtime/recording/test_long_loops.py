"""The number of graphs that a Python loop makes does not grow with its steps."""

import numpy as np
import pytest

import tilewise as tw
from benchmarks import between_loops
from tilewise.runtime.recording.pending import segments

X = np.random.default_rng(0).random((900, 40)) + 1


@pytest.fixture
def graphs(monkeypatch):
    """Those that segments have been fused into."""
    found, kernel_of = set(), segments.kernel_of

    def noted(traced_function):
        found.add(traced_function.graph)
        return kernel_of(traced_function)

    monkeypatch.setattr(segments, "kernel_of", noted)
    return found


def rows_in_place(x, steps):
    for row in range(1, steps):
        x[row] += 0.5 * x[row - 1]
    return x


def masked(x, steps):
    y = x * 1
    for _ in range(steps):
        y[y > 1.5] *= 0.9
        y = y * 1.01
    return y


LOOPS = [
    (between_loops.alternating_norms, X[:30]),
    (between_loops.row_by_row, X),
    (between_loops.growing, X[0]),
    (between_loops.smoothing, X[0]),
    (rows_in_place, X),
    (masked, X[:9]),
]


@pytest.mark.parametrize("kind", ["array", "tensor"])
@pytest.mark.parametrize(("loop", "x"), LOOPS, ids=[loop.__name__ for loop, _ in LOOPS])
def test_a_long_loop_is_fused_into_few_graphs(loop, x, kind, graphs):
    given = x.copy() if kind == "array" else pytest.importorskip("torch").tensor(x)
    found = tw.kernel(loop, strict=True)(given, 900)
    np.testing.assert_allclose(np.asarray(found), loop(x.copy(), 900), 1e-9)
    assert 0 < len(graphs) <= 40


def test_a_loop_that_shifts_by_its_counter_is_soon_left_to_numpy(graphs):
    def shifting(x):
        y = x * 0
        for step in range(900):
            y = y + np.roll(x * 2, step, 1)
        return y

    np.testing.assert_array_equal(tw.kernel(shifting)(X), shifting(X))
    assert 0 < len(graphs) <= 3


def test_the_gradient_of_a_loop_over_rows():
    torch = pytest.importorskip("torch")

    def filtered(x):
        y = x * 1
        for row in range(1, len(x)):
            y[row] = 0.9 * y[row - 1] + x[row] * x[row]
        return y

    x = torch.tensor(X[:80], requires_grad=True)
    ours, theirs = (
        torch.autograd.grad(run(x).sin().sum(), x) for run in (tw.kernel(filtered), filtered)
    )
    torch.testing.assert_close(ours, theirs)
