"""Arguments that are not arrays: flags, strings, counts, tuples and objects."""

import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import tilewise as tw

X = np.linspace(0.5, 3, 12, dtype=np.float32).reshape(3, 4)


def varied(x, mode="plain", *, steps=1, scale=None, axes=(0,), negate=False):
    for _ in range(steps):
        x = np.sqrt(x) if mode == "root" else x + 1
    if scale is not None:
        x = x / math.sqrt(scale)
    return (-x if negate is True else x).sum(axis=axes)


CALLS = [
    {},
    {"mode": "root", "steps": 3},
    {"scale": 4.0, "negate": True},
    {"scale": 9, "axes": (0, 1)},
    {"axes": -1, "steps": 0},
    {"axes": None, "negate": False},
]


def test_each_value_gets_its_own_result_in_any_order():
    kernel = tw.kernel(varied)
    for options in CALLS * 3:
        np.testing.assert_allclose(kernel(X, **options), varied(X, **options), 1e-6, strict=True)


def test_a_pickle_keeps_the_calls_that_it_has_had():
    kernel = tw.kernel(lambda x, count, mode: x * 2 if mode == "double" else sum([x] * count))
    wanted = [kernel(X, 3, "sum"), kernel(X, 3, "double")]
    restored = pickle.loads(pickle.dumps(kernel))
    np.testing.assert_array_equal([restored(X, 3, "sum"), restored(X, 3, "double")], wanted)
    with pytest.raises(TypeError, match="call it so once"):
        restored(X, 4, "sum")


def test_more_values_than_there_are_replays_for_stay_right():
    kernel = tw.kernel(lambda x, rate: x * 2 if rate == 7 else x[: int(rate) % 3] + rate)
    for rate in [*range(80), 0]:
        np.testing.assert_array_equal(kernel(X, rate), kernel.__wrapped__(X, rate))


class Layer:
    def __init__(self, gain, kind):
        self.gain, self.kind, self.bias = gain, kind, np.float32([1, 2, 3, 4])

    @tw.kernel
    def forward(self, x):
        y = x * self.gain + self.bias
        return np.tanh(y) if self.kind == "tanh" else y


def test_a_method_follows_its_object():
    first, second = Layer(2.0, "tanh"), Layer(3.0, "none")
    np.testing.assert_allclose(first.forward(X), np.tanh(X * 2 + first.bias), 1e-6)
    np.testing.assert_array_equal(second.forward(X), X * 3 + second.bias)
    second.gain, second.bias = 5.0, -second.bias
    np.testing.assert_array_equal(second.forward(X), X * 5 + second.bias)


def test_constants_work_beside_tensors_and_dask_arrays():
    torch, da = pytest.importorskip("torch"), pytest.importorskip("dask.array")
    kernel, options = tw.kernel(varied), {"mode": "root", "scale": 4.0}
    np.testing.assert_array_equal(kernel(da.from_array(X, (3, 2)), **options), kernel(X, **options))
    x = torch.tensor(X, requires_grad=True)
    kernel(x, **options).sum().backward()
    np.testing.assert_allclose(x.grad, 0.25 / np.sqrt(X), 1e-6)


def test_a_type_checker_sees_the_parameters_and_the_precisions(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "import tilewise as tw\n"
        "@tw.kernel\n"
        "def f(x: float, count: int) -> float: return x\n"
        "f(1.0, 2)\n"
        "f(1.0, 'two')\n"
        "tw.kernel(precision='best')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-error-summary"]
    report = subprocess.run([*command, "use.py"], cwd=tmp_path, capture_output=True, text=True)
    lines = {it.split(":")[1] for it in report.stdout.splitlines() if "error" in it}
    assert lines == {"5", "6"}, report.stdout
