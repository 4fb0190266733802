"""A loop's body is recorded once and repeated, and the function cannot tell."""

import copy
import itertools
import math
import signal
import sys
import threading
import time
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

import tilewise as tw
from benchmarks.simulations import PROGRAMS, boundaries
from tests.loop_programs import differences
from tilewise.runtime.cpu import call
from tilewise.runtime.recording.pending.ledger import Ledger

X = np.random.default_rng(0).random((400, 50)) + 1


@pytest.fixture
def repeated(monkeypatch):
    """How many rounds each loop has run with no recording."""
    counts, note = [], Ledger.note_repeated

    def noted(ledger, rounds, *details):
        counts.append(rounds)
        note(ledger, rounds, *details)

    monkeypatch.setattr(Ledger, "note_repeated", noted)
    return counts


def smoothing(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[0] = u[1]
    return u


def swapping(u, steps):
    new = u.copy()
    for _ in range(steps):
        new[1:-1] = 0.5 * (u[2:] + u[:-2])
        u, new = new, u
    return u, new


def leapfrog(u, steps):
    old, t = u * 0.5, 0.0
    for _ in range(steps):
        u, old = 2 * u - old + 0.1 * (np.roll(u, 1, 0) - u) + math.sin(t), u
        t += 0.01
    return u, t


def sweeping(x, steps):
    for row in range(steps - 1, 0, -1):
        x[row - 1] -= x[row] * x[row, 0] / 9
    return x


def elementwise(x, steps):
    for _ in range(steps):
        x = 3.1 * x / (1 + x * x)
    return x


def until_still(x, steps):
    change, count = np.inf, 0
    while change > 0.97**steps:
        new = 0.97 * x + 0.01 * x[::-1]
        change, x = np.abs(new - x).max(), new
        count += 1
    return x, count


def leaving(x, steps):
    for step in range(10**12):  # noqa: B007
        x *= 0.99
        if x.sum() < 0.99**steps * x.size:
            break
    return step


def by_time(x, steps):
    t = 0.0
    while t < steps / 8:
        x = x - 0.1 * x.mean(0) + t
        t += 0.125
    return x


def sampling(x, steps):
    samples = np.zeros((50, 50))
    for step in range(steps):
        x = 0.5 * (x + x[::-1]) + 1
        if step % 10 == 0:
            samples[step // 10] = x[0]
    return samples


def nested(x, steps):
    for _ in range(steps):
        total = x[0] * 0
        for row in range(12):
            total = 0.5 * total + x[row]
        x[:12] = 0.25 * (x[:12] + total)
    return x


class State(NamedTuple):
    position: np.ndarray
    speed: np.ndarray


def in_containers(x, steps):
    def force(position):
        return -position * settings["stiffness"]

    state, settings = State(x, x * 0), {"stiffness": 0.1}
    for _ in range(steps):
        speed = state.speed + sum([force(state.position) * share for share in (0.25, 0.75)])
        state = State(state.position + 0.1 * speed[::-1], speed)
    return tuple(state)


def with_numpy(x, steps):
    for _ in range(steps):
        x = np.sort(x * 0.9 + x[:, ::-1] * 0.1)
    return x


def over_rows(x, steps):
    total = x[0] * 0
    for place, row in enumerate(x[:steps]):
        total = 0.5 * total + row * place
    for row, other in zip(x[:steps], x[::-1]):  # noqa: B905
        row += other * total[0] / 1e4
    for place in reversed(range(steps)):
        x[place, 1:] -= x[place, :-1] / 8
    return total


def with_history(x, steps):
    history, change = [], 1.0
    while change > 0.97**steps:
        new = 0.97 * x + 0.01 * x[::-1]
        change, x = float(np.abs(new - x).max()), new
        history.append((change, x))
    return history


def two_tests(x, steps):
    for step in range(steps):
        x[1:] += 0.25 * (x[:-1] - x[1:])
        if x.min() < 0:
            break
        x[0] -= 1 / 256
        if x[0, 0] < 0.5:
            return step


def substituting(x, steps):
    y = x[:, 0].copy()
    for row in range(1, steps):
        y[row] -= x[:row, 1] @ y[:row] / 1000
        x[row:, 2] *= 0.999
    return y


NATIVE_LOOPS = [
    *(smoothing, swapping, leapfrog, sweeping, elementwise, until_still, by_time),
    *(in_containers, over_rows, substituting),
]
LOOPS = [*NATIVE_LOOPS, sampling, nested, with_numpy, with_history, two_tests, leaving]


@pytest.mark.parametrize("loop", NATIVE_LOOPS)
def test_no_python_runs_and_nothing_is_allocated_between_the_rounds(loop, assert_same):
    kernel, calls = tw.kernel(loop), Counter()
    for steps in (390, 150, 150, 390, 390):
        x, calls[steps] = X.copy(), 0
        sys.setprofile(lambda *_, steps=steps: calls.update([steps]))
        try:
            found = kernel(x, steps)
        finally:
            sys.setprofile(None)
        assert_same(found, loop(X.copy(), steps))
    # Each round of a script would make several such events.
    assert calls[390] - calls[150] < 100


def test_assignments_outside_a_loop_are_one_native_call(assert_as_function):
    kernel, grid = assert_as_function(boundaries, X), X.copy()
    events = []
    sys.setprofile(lambda frame, event, callee: events.append(getattr(callee, "__name__", None)))
    kernel(grid)
    sys.setprofile(None)
    assert "native_entry" in events
    grid.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernel(grid)
    for other in (X[::-1], X.T, X.astype("f4"), X[:2, :2]):
        ours, theirs = other.copy("K"), other.copy("K")
        kernel(ours), boundaries(theirs)
        np.testing.assert_array_equal(ours, theirs)


def test_equal_views_come_back_as_two_objects():
    kernel = tw.kernel(lambda x: (x[1:], x[1:], x * 2))
    for _ in range(3):
        first, second, _ = kernel(X)
        assert first is not second and np.shares_memory(first, second)


def test_ctrl_c_ends_a_loop_between_two_rounds():
    def counting(x, y):
        for _ in range(10**12):
            x[1:] += 1
            y[1:] = x[1:]

    x, y = np.zeros((2, 1000))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher = threading.Thread(target=_interrupt_at, args=(y, 100_000))
    try:
        watcher.start()
        with pytest.raises(KeyboardInterrupt):
            tw.kernel(counting)(x, y)
    finally:
        watcher.join()
        signal.signal(signal.SIGINT, handler)
    assert x[1] >= 100_000 and set(x[1:]) == set(y[1:]) == {x[1]}


def _interrupt_at(array, value):
    deadline = time.monotonic() + 30
    while array[1] < value and time.monotonic() < deadline:
        time.sleep(0.001)
    signal.raise_signal(signal.SIGINT)


def test_large_rounds_on_two_threads(assert_as_function):
    before = tw.get_num_threads()
    tw.set_num_threads(2)
    try:
        assert_as_function(swapping, np.tile(X, (3, 20)), 21)
    finally:
        tw.set_num_threads(before)


@pytest.mark.parametrize("loop", LOOPS)
def test_the_body_is_repeated_at_any_count(loop, repeated, recordings, assert_as_function):
    for steps in (300, 301, 11, 0):
        assert_as_function(loop, X, steps)
    assert max(repeated) > (15 if loop is elementwise else 150)
    assert not any(run.abandoned for run in recordings)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_new_count_schedules_nothing(loop, monkeypatch, assert_same):
    kernel, x = tw.kernel(loop), X.copy()
    for steps in (300, 301):
        x[...] = X
        kernel(x, steps)
    monkeypatch.setattr(call, "schedule", None)
    for steps in (390, 333, 200):
        x[...] = X
        assert_same(kernel(x, steps), loop(X.copy(), steps))


@pytest.mark.parametrize("loop", [smoothing, sweeping, elementwise, leapfrog, until_still, nested])
def test_a_new_count_is_replayed(loop, recordings):
    kernel = tw.kernel(loop)
    for steps in (300, 390, 333, 200, 201, 250):
        kernel(X.copy(), steps)
    # An index that follows from the count becomes a symbol once it has been seen to vary.
    assert len(recordings) == (2 if loop is sweeping else 1)


def test_an_index_out_of_range_is_raised_in_its_round(repeated, assert_as_function):
    def too_far(x):
        for row in range(1, 500):
            x[row - 1] += 1
            x[row] *= x[row - 1, 0]

    assert_as_function(too_far, X / 4)
    assert max(repeated) > 390


def test_a_loop_that_prints_now_and_then_is_repeated_in_between(repeated, capsys):
    def reporting(x):
        for step in range(500):
            x = 0.5 * (x + x[::-1]) + 1
            if step % 100 == 0:
                print(step, round(float(x[0, 0]), 6))
        return x

    wanted, printed = reporting(X), capsys.readouterr().out
    np.testing.assert_allclose(tw.kernel(reporting)(X), wanted)
    assert capsys.readouterr().out == printed
    assert sum(repeated) > 470


def test_arguments_that_take_turns_may_become_aliases(assert_as_function):
    def turns(a, b, c):
        for _ in range(21):
            b[1:] = 0.5 * (a[:-1] + c[1:])
            a, b = b, a
        return a

    kernel = tw.kernel(turns)
    for choice in itertools.product(range(3), repeat=3):
        ours, theirs = X[:3].copy(), X[:3].copy()
        found, wanted = kernel(*(ours[n] for n in choice)), turns(*(theirs[n] for n in choice))
        np.testing.assert_array_equal([found, *ours], [wanted, *theirs])


def hidden_iterator(x):
    rates = iter([n / 64 for n in range(40)])
    for _ in range(40):
        x = x[::-1] * next(rates) + 1
    return x


def outer_iterator(x):
    for rate in [0.5] * 20 + [2.0] * 3:
        x = x * rate
        if x.max() < 0:
            break
    return x


def array_and_then_list(x):
    for rates in (x[0], [0.5] * 20 + [2.0] * 3):
        count = 0
        for rate in rates:
            x, count = x * rate, count + 1
            if x.max() < 0:
                return None
            if count == 30:
                break
    return x


def comprehension(x):
    return [(x := x[::-1] * 0.5) for _ in range(20)]


def growing_list(x):
    history = []
    for _ in range(30):
        x = x[::-1] * 0.5
        history.append(x.sum())
    return history


def reading_its_list(x):
    history = [x]
    for _ in range(30):
        history.append(history[-1][::-1] * 0.5 + len(history))
    return history


def counted_elsewhere(x):
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return x[::-1] + calls

    for _ in range(40):
        x = step(x)
    return x, calls


def waiting_operand(x):
    for _ in range(40):
        x = x * 0.5 + (1 if x.max() > 1.5 else 2)
    return x


def temporary_in_handler(x):
    try:
        for step in range(40):
            last = x * 2
            x = x[::-1] + 1 // (30 - step)
    except ZeroDivisionError:
        return last


HIDDEN_STATE = [
    *(hidden_iterator, outer_iterator, comprehension, growing_list, counted_elsewhere),
    *(array_and_then_list, reading_its_list, waiting_operand, temporary_in_handler),
]


@pytest.mark.parametrize("loop", HIDDEN_STATE)
def test_state_outside_the_plain_variables_is_not_lost(loop, assert_as_function):
    assert_as_function(loop, X)


@pytest.mark.parametrize("name", ["waves", "tridiagonal", "biquad", "conjugate_gradients"])
def test_programs_of_the_benchmark(name, repeated):
    function, make = PROGRAMS[name]
    arguments = make(np.random.default_rng(0))
    found = tw.kernel(function)(*copy.deepcopy(arguments))
    np.testing.assert_allclose(found, function(*arguments), 1e-7, 1e-9)
    assert max(repeated) > 100


@pytest.mark.parametrize("seed", range(24))
def test_random_loops(seed):
    assert differences(seed, calls=4) is None
