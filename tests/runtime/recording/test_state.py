"""What a function reads from outside is read at each call, and its side effects happen."""

import functools
import logging
import sys
import threading
import warnings
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime.recording.calls.caller import Caller

X = np.array([1.0, 2, 3])
LARGE = np.linspace(0, 1, 2**18)
SCALE, TOTAL = 1, 0.0


def scaled(x):
    return x * SCALE


class Layer:
    betas = (2, 3)

    def __init__(self):
        self.gain, self.moment = 1.0, np.zeros(3)

    @property
    def doubled(self):
        return 2 * self.gain

    def forward(self, x):
        return x * self.doubled + self.betas[0]


class Shifted(Layer):
    def forward(self, x):
        return super().forward(x) + 1


def changing_settings():
    """Each a function, and what changes something that it reads."""
    rate, layer, child = 1, Layer(), Shifted()
    cfg, table, weights = SimpleNamespace(rate=1), {"low": [1]}, np.ones(3)

    class Own(Layer):
        pass

    def with_default(x, factors=[1]):  # noqa: B006
        return x * factors[0]

    def with_keyword(x, *, by=1):
        return x * by

    def set_rate(value):
        nonlocal rate
        rate = value

    yield scaled, lambda value: globals().update(SCALE=value)
    yield lambda x: scaled(x) + 1, lambda value: globals().update(SCALE=value)
    yield lambda x: x * rate, set_rate
    yield lambda x: x + 1 if rate > 2 else x - 1, set_rate
    yield lambda x: x * cfg.rate, functools.partial(setattr, cfg, "rate")
    yield lambda x: x * table["low"][0], functools.partial(table["low"].__setitem__, 0)
    yield layer.forward, functools.partial(setattr, layer, "gain")
    yield child.forward, functools.partial(setattr, child, "gain")
    yield Own().forward, lambda value: setattr(Own, "betas", (value, 0))
    yield with_default, functools.partial(with_default.__defaults__[0].__setitem__, 0)
    yield with_keyword, functools.partial(with_keyword.__kwdefaults__.__setitem__, "by")
    yield lambda x: x * weights + weights[0] - weights.mean(), weights.fill
    yield lambda x: np.interp(x, [0, 2, 4], weights), weights.fill


@pytest.mark.parametrize(("function", "change"), list(changing_settings()))
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_changed_setting_is_seen_at_the_next_call(function, change, library):
    convert = pytest.importorskip(library).asarray
    kernel = tw.kernel(function, strict=True)
    for value in (1, 1, 1, 1, 2, 2.5, 3, -0.5, 1):
        change(value)
        for x in (X, X.astype(np.float32)):
            np.testing.assert_array_equal(kernel(convert(x)), function(x), strict=True)


def test_a_changing_number_is_replayed_with_no_new_record(monkeypatch):
    kernel = tw.kernel(lambda x, k: np.sin(x) * SCALE / (k + 1))
    # A global is taken for a constant until it first changes.
    for value in (0.25, 0.5):
        monkeypatch.setitem(globals(), "SCALE", value)
        kernel(X, value)
    monkeypatch.delattr(Caller, "run")
    for value in (1.5, 2.5, 3.5, 4.5):
        monkeypatch.setitem(globals(), "SCALE", value)
        np.testing.assert_array_equal(kernel(X, value), tw.sin(X) * value / (value + 1))


@pytest.mark.parametrize("holder", [type("Config", (), {}), ModuleType("config"), lambda: None])
def test_an_attribute_that_was_missing_is_seen(monkeypatch, holder):
    kernel = tw.kernel(lambda x: x * getattr(holder, "scale", 1.0))
    assert [kernel(X)[0] for _ in range(5)] == [1] * 5
    monkeypatch.setattr(holder, "scale", 5.0, raising=False)
    assert kernel(X)[0] == 5


def test_a_module_that_is_imported_anew_is_seen(monkeypatch):
    def function(x):
        from made_up_settings import scale

        return x * scale

    kernel = tw.kernel(function)
    for scale in (1.0, 9.0):
        monkeypatch.setitem(sys.modules, "made_up_settings", ModuleType("made_up_settings"))
        sys.modules["made_up_settings"].scale = scale
        assert [kernel(X)[0] for _ in range(4)] == [scale] * 4


def test_a_function_that_is_replaced_is_seen(monkeypatch):
    kernel = tw.kernel(lambda x: abs(scaled(x)))
    monkeypatch.setitem(globals(), "SCALE", -1)
    assert [kernel(X)[1] for _ in range(4)] == [2] * 4
    monkeypatch.setattr(scaled, "__code__", (lambda x: x - 9).__code__)
    assert kernel(X)[1] == 7
    monkeypatch.setitem(globals(), "abs", np.negative)
    assert kernel(X)[1] == 7
    monkeypatch.setitem(globals(), "scaled", np.square)
    assert kernel(X)[1] == -4


@pytest.mark.parametrize("x", [X, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("strict", [False, True])
def test_side_effects_happen_at_each_call_and_leave_real_values(x, strict, monkeypatch):
    monkeypatch.setitem(globals(), "TOTAL", 0.0)
    log, calls, layer, rng = [], 0, Layer(), np.random.default_rng(0)

    @tw.kernel(strict=strict)
    def step(x):
        global TOTAL
        nonlocal calls
        y = np.sin(x) * 2 + rng.normal()
        calls += 1
        TOTAL += y.sum()
        log.append({"y": y})
        layer.last = y + 1
        return y

    results = [step(x) for _ in range(4)]
    draws = np.random.default_rng(0).normal(size=4)
    for result, entry, draw in zip(results, log, draws, strict=True):
        assert entry["y"] is result and type(result) is np.ndarray
        np.testing.assert_allclose(result, np.sin(x) * 2 + draw, atol=1e-14)
    assert (calls, type(TOTAL), type(layer.last)) == (4, np.float64, np.ndarray)
    assert pytest.approx(np.sum(results)) == TOTAL


def test_a_pending_value_is_computed_before_other_code_changes_its_input():
    weights = LARGE.copy()

    @functools.singledispatch
    def clear(_):
        weights[:] = 0

    def function(x):
        y = np.sin(weights) + x
        clear(None)
        return y + weights

    np.testing.assert_allclose(tw.kernel(function)(LARGE), np.sin(LARGE) + LARGE)


def test_a_function_that_is_returned_holds_real_values():
    def make(x):
        y = np.sin(x)
        return lambda: y

    assert type(tw.kernel(make, strict=True)(X)()) is np.ndarray


def test_warnings_and_log_records_name_the_users_lines(caplog):
    @tw.kernel(strict=True)
    def noisy(x):
        warnings.warn("inner", stacklevel=1)
        warnings.warn("outer", stacklevel=2)
        logging.getLogger("user").warning("at %s", x[0])
        return x + 1

    with warnings.catch_warnings(record=True, action="always") as caught:
        noisy(X), noisy(X)
    first = noisy.__wrapped__.__code__.co_firstlineno
    assert [(it.filename, it.lineno - first) for it in caught] == [(__file__, 2), (__file__, 8)] * 2
    assert [(it.funcName, it.message) for it in caplog.records] == [("noisy", "at 1.0")] * 2


@pytest.mark.parametrize("is_masked", [False, True])
def test_threads_may_update_different_parts_of_one_array(is_masked):
    @tw.kernel(strict=True)
    def count(a, part):
        a[part] += 1

    a, size = np.zeros(2**19), 2**18
    parts = [
        np.arange(2 * size) % 2 == n if is_masked else slice(n * size, (n + 1) * size)
        for n in (0, 1)
    ]
    threads = [
        threading.Thread(target=lambda part=part: [count(a, part) for _ in range(50)])
        for part in parts
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (a == 50).all()


def test_an_update_of_an_attribute_is_replayed(monkeypatch):
    class Optimizer(Layer):
        @tw.kernel
        def step(self, x):
            self.moment *= 0.5
            self.moment += x

    first, second = Optimizer(), Optimizer()
    moment = first.moment
    first.step(X)
    monkeypatch.delattr(Caller, "run")
    first.step(X), second.step(X)
    assert first.moment is moment
    np.testing.assert_array_equal([moment, second.moment], [1.5 * X, X])
