"""Which way a call takes, and how a user learns of it."""

import logging
import pickle
import re
import time
import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import tilewise as tw
from tilewise.codegen.llvm import codegen
from tilewise.runtime.recording.calls.caller import Caller
from tilewise.runtime.recording.recorder import Recorder

X = np.array([1.0, 2, 3])
LARGE = np.linspace(1, 2, 2**18)


def checked_product(x):
    if np.any(x < 0):
        raise ValueError("negative")
    y = np.sin(x) * 2 + 1
    return y @ np.broadcast_to(x[:, None], (len(x), 2))


def noisy(x):
    return np.sin(x) * np.exp(x) + np.random.normal()


def timed(x):
    return np.sin(x) * np.exp(x) + time.monotonic()


def test_a_test_of_data_and_a_product_are_replayed(monkeypatch):
    kernel = tw.kernel(checked_product)
    kernel(LARGE)
    with monkeypatch.context() as patch:
        patch.delattr(Caller, "run")
        assert kernel(LARGE * 2) == pytest.approx(checked_product(LARGE * 2))
    with pytest.raises(ValueError, match="negative"):
        kernel(-LARGE)


def test_explain_says_what_is_fused_what_is_not_and_why_the_function_runs():
    text = tw.kernel(checked_product).explain(LARGE)
    assert "is replayed" in text and "for (262144,) and (): lt, np.any, np.sin, mul, add" in text
    # Newer Pythons give the test's own columns, and older ones the whole statement's.
    assert re.search(r"Tested along with the next loops: bool, in `(if )?np\.any\(x < 0\)", text)
    assert "In NumPy: @, in `y @ np.broadcast_to(x[:, None], (len(x), 2))` (test_" in text
    assert "Drawn anew at each call" in tw.kernel(noisy).explain(LARGE)
    text = tw.kernel(timed).explain(LARGE)
    assert "runs its function again at each call" in text and "`time.monotonic()`" in text
    assert "runs as it is" in tw.kernel(timed).explain(X)


def test_code_for_the_array_api_is_replayed_past_its_memoized_tests_of_types():
    kernel = tw.kernel(scipy.optimize.rosen)
    assert kernel(LARGE) == pytest.approx(scipy.optimize.rosen(LARGE))
    assert "is replayed" in kernel.explain(LARGE)


@pytest.mark.parametrize("x", [1.0, X, LARGE], ids=["number", "small", "large"])
@pytest.mark.parametrize("function", [np.allclose, lambda x, _: np.count_nonzero(x)])
def test_a_python_number_from_numpy_does_not_stop_the_fusing(function, x):
    kernel = tw.kernel(lambda x, y: np.sin(y) * 2 if function(x, 1.0) else np.cos(y) * 2)
    fused = [line for line in kernel.explain(x, LARGE).splitlines() if "Fused into" in line]
    assert fused[-1].endswith(("np.sin, mul", "np.cos, mul"))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_arithmetic_on_numbers_stays_in_the_machine_code_of_a_small_call(monkeypatch, dtype):
    def mix(x, rate):
        return x * (1 - rate / 3) + -rate

    kernel, x = tw.kernel(mix), X.astype(dtype)
    for _ in range(5):
        kernel(x, 0.5)
    monkeypatch.setattr(kernel._caller, "latest", None)
    for rate in (0.75, -3.0, 1.5):
        np.testing.assert_array_equal(kernel(x, rate), mix(x, rate), strict=True)


def test_arithmetic_that_may_fail_is_left_to_python():
    kernel = tw.kernel(lambda x, rate: x * (1 / (rate - 1)))
    assert [kernel(X, 2.0)[0] for _ in range(5)] == [1] * 5
    with pytest.raises(ZeroDivisionError):
        kernel(X, 1.0)


def test_a_kernel_keeps_its_options_inside_another():
    strict = tw.kernel(lambda x: np.sort(x), strict=True)
    with pytest.raises(tw.TilewiseError, match="sort"):
        tw.kernel(lambda x: strict(x) * 2)(X)
    by_position, series = tw.kernel(lambda x: x * 2, labels=False), pd.Series([1.0, 2])
    outer = tw.kernel(lambda a, b: by_position(a) - b, precision="high")
    assert outer(series, series[::-1]).tolist() == [0, 3]


def test_a_named_precision_is_not_left_to_a_function_that_cannot_be_recorded():
    with pytest.raises(tw.TilewiseError, match="uses locals"):
        tw.kernel(lambda x: np.sin(x) + locals()["x"], precision="exact")(X)


def test_numpys_polynomials_are_fused():
    def function(x):
        return np.polynomial.polynomial.polyval(x, [1.0, 2, 3]) + np.poly1d([1.0, 2])(x)

    assert tw.kernel(function, strict=True)(X).tolist() == function(X).tolist()


def test_a_copy_keeps_the_functions_own_out():
    def add(x, out=None):
        if out is None:
            return x * 2
        out += x
        return out

    copy = pickle.loads(pickle.dumps(tw.kernel(add)))
    assert copy(X, out=X * 10).tolist() == [11, 22, 33]


def test_a_copy_refuses_what_would_mean_something_else():
    torch = pytest.importorskip("torch")
    copy = pickle.loads(pickle.dumps(tw.kernel(lambda x: x * x.std())))
    assert copy(X) == pytest.approx(X * X.std())
    for other, words in ((torch.ones(3), "std"), (X[None].view(np.matrix), "matrix")):
        with pytest.raises(tw.TilewiseError, match=words):
            copy(other)


def test_a_modules_buffer_is_updated():
    torch = pytest.importorskip("torch")

    class Centre(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        @tw.kernel
        def forward(self, x):
            self.total += x.mean()
            return x - self.total

    centre = Centre()
    assert [centre(torch.ones(2))[0].item() for _ in range(3)] == [0, -1, -2]


def test_a_slice_of_a_dask_array_is_an_array_of_its_own():
    def function(x):
        y = x * 1
        part = y[1:]
        part[:] = 0
        y[:1] += 5
        return y

    assert tw.kernel(function)(da.from_array(X)).compute().tolist() == [6, 2, 3]


def test_a_result_beside_an_update_has_numpys_own_dtype_object():
    def step(x):
        doubled = x * 2
        x += 1
        return doubled

    assert tw.kernel(step)(LARGE.copy()).dtype is LARGE.dtype


def test_explain_changes_no_argument():
    def step(p, state, rng):
        p += rng.normal()
        state["steps"] += 1

    p, state, rng = X.copy(), {"steps": 0}, np.random.default_rng(0)
    tw.kernel(step).explain(p, state, rng=rng)
    assert (p == X).all() and state == {"steps": 0}
    assert rng.normal() == np.random.default_rng(0).normal()


def test_a_kernel_of_which_nothing_fuses_warns_once_and_others_only_log(caplog):
    kernel = tw.kernel(lambda x: np.sort(x))
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        caplog.at_level(logging.INFO),
    ):
        kernel(X), kernel(X), kernel(LARGE)
        caplog.clear()
        tw.kernel(checked_product)(LARGE)
    [warning], [record] = caught, caplog.records
    assert "np.sort runs in NumPy" in str(warning.message) and warning.filename == __file__
    assert record.name == "tilewise" and "In NumPy: @" in record.message


def test_a_strict_kernels_error_shows_the_line_and_no_try_hides_it():
    @tw.kernel(strict=True)
    def function(x):
        try:
            return np.sort(x)
        except:  # noqa: E722
            return x

    with pytest.raises(tw.UnsupportedError, match=r"`np\.sort\(x\)` \(test_ways.py"):
        function(X)


def test_a_named_precision_holds_around_what_runs_in_numpy():
    x, log = np.linspace(-50, 50, 99, dtype=np.float32), []

    @tw.kernel(precision="fast")
    def function(x):
        log.append(np.sort(np.sin(x)))
        return np.sin(x[x > 0])

    for _ in range(3):
        np.testing.assert_array_equal(function(x), tw.sin(x[x > 0], precision="fast"))
        np.testing.assert_array_equal(log[-1], np.sort(tw.sin(x, precision="fast")))
    with pytest.raises(tw.UnsupportedError, match="precision"):
        tw.kernel(lambda x: np.sin(x), precision="fast")(x.view(np.matrix))


@pytest.mark.parametrize("size", [3, 2**10, 2**14, 2**18])
def test_the_same_call_gives_the_same_bits(size):
    log, x = [], np.linspace(0, 9, size, dtype=np.float32)
    kernel = tw.kernel(lambda x: log.append(1) or np.sin(x) * np.exp(x) + np.tanh(x))
    assert len({kernel(x).tobytes() for _ in range(5)}) == 1


def many_steps(x):
    for _ in range(10**6):
        x = x + 1
    return x


@pytest.mark.filterwarnings("ignore:Nothing of")
@pytest.mark.parametrize(
    ("function", "x"),
    [(many_steps, X), (lambda x: sum(x), np.ones(10**6)), (scipy.optimize.rosen, np.ones(10**6))],
)
def test_a_million_steps_are_given_up_on_early(function, x, monkeypatch):
    uses, close = [], Recorder.close
    monkeypatch.setattr(Recorder, "close", lambda self: uses.append(self.uses) or close(self))
    np.testing.assert_array_equal(tw.kernel(function)(x), function(x))
    assert uses and sum(uses) < 10_000


def test_many_steps_after_a_side_effect_still_end(monkeypatch):
    log = []

    def function(x):
        log.append(x)
        for _ in range(20_000):
            x = x + 1
        return x

    with warnings.catch_warnings(action="ignore"):
        assert tw.kernel(function)(X).tolist() == (X + 20_000).tolist() and len(log) == 1


def test_a_long_loop_compiles_few_kernels_and_holds_few_arrays(monkeypatch):
    def walk(x, rng):
        for _ in range(200):
            x = 0.5 * x + np.abs(rng.standard_normal(x.shape)) - 1
        return x

    compiled, compile_ = [], codegen.object_code
    monkeypatch.setattr(
        codegen, "object_code", lambda *given: compiled.append(1) or compile_(*given)
    )
    x, kernel = LARGE[: 2**16], tw.kernel(walk, strict=True)
    tracemalloc.start()
    found = kernel(x, np.random.default_rng(0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(found, walk(x, np.random.default_rng(0)))
    assert len(compiled) < 10 and peak < 60 * x.nbytes


def test_a_pickle_holds_captured_values_as_they_are_then():
    weights, gain = np.arange(1000.0), 2
    kernel = tw.kernel(lambda x: x * weights * gain + weights.max())
    kernel(weights)
    gain = 3
    wanted, saved = kernel(np.ones(1000)), pickle.dumps(kernel)
    weights[:], gain = 0, 4
    for restored in (pickle.loads(saved), pickle.loads(pickle.dumps(pickle.loads(saved)))):
        np.testing.assert_array_equal(restored(np.ones(1000, np.float32)), wanted)


def test_a_pickle_keeps_a_constant_result_in_its_own_shape():
    restored = pickle.loads(pickle.dumps(tw.kernel(lambda x: (x + 1, 0.5, np.arange(2)))))
    assert [result.tolist() for result in restored(X)] == [[2, 3, 4], 0.5, [0, 1]]


def counted(x, log=[]):  # noqa: B006
    log.append(x)
    return x + 1


@pytest.mark.filterwarnings("ignore:Nothing of")
@pytest.mark.parametrize(
    "function", [noisy, counted, checked_product, lambda x: {"y": x + 1}, lambda x: np.sort(x)]
)
def test_what_is_not_wholly_a_graph_is_refused_by_name(function):
    kernel = tw.kernel(function)
    kernel(X)
    with pytest.raises(tw.TilewiseError, match=f"{function.__name__}> can't be pickled"):
        pickle.dumps(kernel)
    with pytest.raises(tw.TilewiseError):
        kernel.source(X)
    assert all(type(entry) is np.ndarray for entry in counted.__defaults__[0])
