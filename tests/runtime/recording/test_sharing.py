"""Objects that a function shares with other code, before and after a side effect."""

import collections
import dataclasses
import enum
import gc
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import tilewise as tw
from tilewise.frontends.python.membrane.crossing import Crossing
from tilewise.runtime.recording.calls.caller import Caller, miss

pytestmark = pytest.mark.filterwarnings("ignore:Nothing of")

X = np.array([1.0, 2, 3, 4])
LARGE = np.linspace(1, 2, 2**14)
Pair = collections.namedtuple("Pair", "first second")
PAIR, EXTRA, TABLE, MEMBERS = Pair(1, 2), [1], {"a": 1}, {1}


class Settings(dict):
    __getattr__ = dict.__getitem__


class Mode(enum.StrEnum):
    SINE = "sin"


SETTINGS = Settings(gain=2)


def kept_by_a_named_tuple(x, state):
    notes = []
    pair = Pair(x * 2, notes)
    notes.append("done")
    return pair


def kept_by_a_union(x, state):
    log = []
    joined = TABLE | {"log": log}
    log.append(1)
    return x * 2, joined


def picked_at_random(x, state):
    bins = [[]]
    random.choice(bins).append(1)
    return x * 2, bins


def filled_after_it_is_stored(x, state):
    cache = state["cache"] = {}
    cache["y"] = np.sin(x)
    x += 1
    rows = state["rows"] = []
    rows.append(x * 2)
    return state["cache"]["y"] + np.sum(state["rows"], 0)


def extended_from_outside(x, state):
    items = same_items = []
    members = same_members = {2}
    items += EXTRA
    members |= MEMBERS
    longer = items + EXTRA
    return x * 2, same_items, same_members, longer


def changed_while_it_is_read(x, state):
    total = 0
    for value in state.values():
        state["b"] += 1
        total += value
    return x * total


def grown_while_it_is_read(x, state):
    for _ in state:
        state[len(state)] = 1


def given_as_out(x, state):
    doubled = x * 2
    np.random.default_rng(0).random(None, np.float64, x)
    return doubled


def reshaped_in_place(x, state):
    doubled = x * 2
    view = doubled[:]
    doubled.resize((2, 2), refcheck=False)
    return view + 1


def cast_after_it_is_shared(x, state):
    early = x.dtype
    state["rows"] = [x]
    y = x + 1
    y[...] = x
    return y.astype(np.float32), y.astype(early), y.view(np.int64), y.sum(dtype=x.dtype)


def depth(count):
    return count and 1 + depth(count - 1)


FUNCTIONS = [
    *(kept_by_a_named_tuple, kept_by_a_union, picked_at_random, filled_after_it_is_stored),
    *(extended_from_outside, changed_while_it_is_read, grown_while_it_is_read),
    *(given_as_out, reshaped_in_place, cast_after_it_is_shared),
    lambda x, _: x * SETTINGS.gain,
    lambda x, _: np.allclose(x, x),
    lambda x, _: (x * 2, b"".join([x])),
    lambda x, _: (x * 2, "-".join([Mode.SINE, *np.array(["a"])])),
    lambda x, _: (x * 2, "%s and %s" % PAIR),  # noqa: UP031
    lambda x, _: x * depth(300),
    lambda x, _: (x * 2, EXTRA * np.int64(2), np.squeeze(x[0])),
]


@pytest.mark.parametrize("has_effect", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_is_as_the_function(assert_as_function, function, has_effect):
    def called(x, state):
        if has_effect:  # From here on, the plain function is no way out.
            state["a"] += 1
        return function(x, state)

    assert_as_function(called, X, {"a": 1, "b": 1})


def test_two_updates_under_masks_in_a_row(assert_as_function):
    def function(x):
        for _ in range(2):
            x[x < 3] *= 2

    assert_as_function(function, X, options={"precision": "high"})


def test_a_replay_sees_that_two_items_have_become_one_array():
    def double_all(arrays):
        for array in arrays:
            array *= 2
        return arrays[0] + 1

    kernel = tw.kernel(double_all)
    for _ in range(3):
        kernel([np.ones(4), np.ones(4)])
    assert kernel([np.ones(4)] * 2).tolist() == [5] * 4


def test_is_tells_a_default_from_an_equal_object():
    default = SimpleNamespace(rate=1)
    kernel = tw.kernel(lambda x, given=default: x * (9 if given is default else given.rate))
    others = [SimpleNamespace(rate=2) for _ in range(3)]
    assert [kernel(X, given)[0] for given in (*others, default)] == [2, 2, 2, 9]
    assert tw.kernel(lambda x, fill: x * (0 if fill is np.nan else fill))(X, np.nan)[0] == 0
    assert tw.kernel(lambda x: (x.sum() > 0) is np.True_)(X) is True


CALLS = 0


class Base:
    def apply(self, x):
        return x * CALLS


class Counting(Base):
    def apply(self, x):
        global CALLS
        CALLS += 1
        return super().apply(x)


class Reading(Base):
    def apply(self, x):
        return super().apply(x) + CALLS


def test_a_method_with_super_has_the_globals_of_its_module(monkeypatch):
    def both(x, counting, reading):
        global CALLS
        CALLS += 10
        return reading.apply(x), counting.apply(x)

    monkeypatch.setitem(globals(), "CALLS", 0)
    assert [y[0] for y in tw.kernel(both)(X, Counting(), Reading())] == [20, 11]
    assert CALLS == 11


def test_what_comes_before_the_plain_function_takes_over_happens_once():
    def function(series, x, rng, log):
        try:
            x += 1
            return rng.normal() + series.std()
        finally:
            log.append(1)

    x, log, series = np.zeros(2), [], pd.Series([1.0, 2])
    found = tw.kernel(function)(series, x, np.random.default_rng(0), log)
    assert found == np.random.default_rng(0).normal() + series.std()
    assert (x.tolist(), log) == ([1, 1], [1])
    rng = np.random.default_rng(0)
    assert tw.kernel(lambda s: rng.normal() + s.std())(series) == found


@pytest.mark.parametrize("precision", [None, "high"])
@pytest.mark.parametrize("array", [pd.Series(X), np.ma.array(X, mask=X > 2)])
def test_asarray_and_where_give_plain_arrays(array, precision):
    def function(array):
        return np.asarray(array) * 2, np.where(np.asarray(array) > 1, array, 0)

    results = tw.kernel(function, precision=precision)(array)
    assert list(map(type, results)) == [np.ndarray] * 2
    assert [result.tolist() for result in results] == [[2, 4, 6, 8], [0, 2, 3, 4]]


def test_a_tensor_sees_an_update_of_the_array_behind_it():
    torch = pytest.importorskip("torch")

    def function(x):
        tensor = torch.from_numpy(x)
        x += 1
        return tensor * 2

    assert tw.kernel(function)(np.zeros(2)).tolist() == [2, 2]


class CheckError(Exception):
    def __init__(self, value, seen):
        seen.append(type(value))


def test_an_exception_of_the_users_is_made_once_from_real_values():
    seen = []

    def checked(x):
        if (x < 0).any():
            raise CheckError(x * 2, seen)
        return np.sin(x) * 2

    kernel = tw.kernel(checked)
    with pytest.raises(CheckError):
        kernel(-X)
    assert seen == [np.ndarray]
    assert kernel._caller.latest is miss  # One error does not send later calls to NumPy.


@dataclasses.dataclass(slots=True)
class Slotted:
    weights: object


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Slotted, lambda holder: holder.weights),
        (lambda x: collections.Counter(weights=x), lambda holder: holder["weights"]),
        (lambda x: Settings(weights=x), lambda holder: holder.weights),
        (lambda x: collections.UserDict(weights=x), lambda holder: holder["weights"]),
        (lambda x: collections.deque([x]), lambda holder: holder[0]),
    ],
)
def test_without_inplace_no_holder_lets_an_update_through(make, read):
    def function(holder):
        weights = read(holder)
        weights += 1
        return weights

    x = np.ones(2)
    assert tw.kernel(function, inplace=False)(make(x)).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


def test_a_shared_list_is_not_gone_through_at_each_side_effect(monkeypatch):
    state, log, count, escape = SimpleNamespace(), [], [0], Crossing.escape

    def function(x):
        rows = state.rows = []
        for row in range(6000):
            rows.append(row)
            log.append(row)
        rows.append(x)

    def counted(*arguments, **named):
        count[0] += 1
        return escape(*arguments, **named)

    monkeypatch.setattr(Crossing, "escape", counted)
    tw.kernel(function)(X)
    assert count[0] < 10**6 and state.rows[-1] is X


@pytest.mark.parametrize("value", [lambda step: step + 1, lambda step: f"step {step}"])
def test_a_value_that_is_new_at_each_call_soon_stops_being_recorded(monkeypatch, value):
    def function(x, new):
        return x[len(new) if type(new) is str else new :] * 2

    kernel = tw.kernel(function)
    for step in range(10):
        kernel(LARGE, value(step))
    monkeypatch.delattr(Caller, "run")
    for step in range(10, 60):
        np.testing.assert_array_equal(kernel(LARGE, value(step)), function(LARGE, value(step)))


def test_a_function_that_pandas_must_run_is_not_recorded_at_each_call(monkeypatch):
    kernel, series = tw.kernel(lambda s: np.exp(s) / s.std()), pd.Series(X)
    kernel(series)
    monkeypatch.delattr(Caller, "run")
    assert kernel(series).equals(np.exp(series) / series.std())


def test_two_reads_of_a_method_beside_a_test_of_identity_are_replayed(monkeypatch):
    def function(x, given=None):
        first, second = TABLE.get, TABLE.get
        return x * first("a") + second("a") if given is None else x

    kernel = tw.kernel(function)
    kernel(X)
    monkeypatch.delattr(Caller, "run")
    assert kernel(X).tolist() == [2, 3, 4, 5]


def test_the_arrays_of_closures_that_were_passed_do_not_pile_up():
    kernel, references = tw.kernel(lambda function, x: function(x)), []

    def call(weights):
        kernel(lambda x: np.sin(x) * weights, X)
        references.append(weakref.ref(weights))

    for _ in range(20):
        call(np.ones(4))
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 2


def test_a_replay_for_any_size_keeps_the_errors_of_unused_steps():
    kernel = tw.kernel(lambda x, y: (x + y, x * 2)[1])
    kernel(np.ones(8), np.ones(8))
    with pytest.raises(ValueError, match="broadcast"):
        kernel(np.ones(9), np.ones(8))


def test_a_time_keeps_its_unit():
    kernel = tw.kernel(lambda x, time: (x * 2, time.dtype))
    times = [np.timedelta64(5, unit) for unit in "ssh"]
    assert [kernel(X, time)[1] for time in times] == [time.dtype for time in times]


def test_an_object_that_only_converts_to_an_array_is_taken_as_one():
    assert tw.kernel(lambda a: a * a)(memoryview(X)).tolist() == [1, 4, 9, 16]
