"""What libraries do around their math: objects, sums of shapes, checks and silenced warnings."""

import dataclasses
import inspect
import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest

import tilewise as tw

X = np.array([1.0, 2, 3])
LARGE = np.linspace(1, 2, 2**16).reshape(64, -1)


def loops_of(kernel, *arguments):
    text = kernel.explain(*arguments)
    assert "is replayed" in text
    return text.count("Fused into")


class Scaled:
    unit = 2

    def __init__(self, values, scale=1.0):
        self.values, self.scale = values, scale

    @property
    def total(self):
        return self.values * self.scale * self.unit

    @classmethod
    def of(cls, values):
        return cls(values)

    def __call__(self, other):
        return self.total + other

    def __getitem__(self, index):
        return type(self)(self.values[index])


class Shifted(Scaled):
    def __init__(self, values):
        super().__init__(values + 1, scale=3.0)


class Slotted:
    __slots__ = ("first", "second")

    def __init__(self, first):
        self.first = first


@dataclasses.dataclass
class Record:
    values: Any
    names: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.values = self.values * 2


@dataclasses.dataclass(frozen=True)
class Frozen:
    values: Any


class Pair(NamedTuple):
    first: Any
    second: Any


class Linked:
    def __init__(self, values):
        self.values, self.own = values, self


def assigned(x):
    made = Slotted(np.sin(x))
    made.first += 1
    return made.first * getattr(made, "second", 5) * isinstance(made, Slotted)


def unpacked(x):
    first, second = pair = Pair(np.sin(x), np.cos(x))
    return first * second + pair.second * pair[0] * len(pair)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Shifted(np.sin(x))(x),
        lambda x: Scaled(np.sin(x))[1:].of(x[1:]).total,
        lambda x: Record(np.sin(x)).values + 1,
        assigned,
        unpacked,
    ],
)
def test_objects_of_the_functions_making_do_not_cut_its_loop(function, assert_as_function):
    assert loops_of(assert_as_function(function, LARGE), LARGE) == 1


def test_an_object_that_is_returned_is_new_and_real_at_each_call(recordings):
    kernel = tw.kernel(lambda x: (made := Shifted(np.sin(x)), made, Pair(x, made.values)))
    (first, _, _), (second, again, pair) = kernel(X), kernel(2 * X)
    assert len(recordings) == 1 and type(second) is Shifted and first is not second
    assert second is again and pair.second is second.values and vars(second)["scale"] == 3.0
    np.testing.assert_allclose([first.values, second.values], np.sin([X, 2 * X]) + 1)


def test_a_change_to_a_class_is_seen(monkeypatch):
    kernel = tw.kernel(lambda x: Shifted(x).total)
    assert kernel(X).tolist() == [12, 18, 24]
    monkeypatch.setattr(Scaled, "unit", 1)
    assert kernel(X).tolist() == [6, 9, 12]
    monkeypatch.setattr(
        Scaled, "__init__", lambda self, x, scale: vars(self).update(values=x, scale=1)
    )
    assert kernel(X).tolist() == [2, 3, 4]


def stored(x, store):
    made = Scaled(x * 2)
    store.append(made)
    made.scale = 4.0
    return [one.total for one in store], store.pop().scale


def with_list(x):
    made = Record(x)
    names = made.names
    text = repr(made)
    names.append(x + 1)
    return text, made.names


def with_dictionary(x):
    made = Scaled(x * 2)
    attributes = made.__dict__
    hash(made)
    attributes["scale"] = 7
    return made.total


@pytest.mark.parametrize(
    "function",
    [
        lambda x: stored(x, []),
        with_list,
        with_dictionary,
        lambda x: vars(Scaled(x + 1)),
        lambda x: dataclasses.asdict(Record(x)),
        lambda x: dataclasses.astuple(Frozen(x + 1)),
        lambda x: np.stack(Pair(x, x + 1)._replace(first=-x)),
        lambda x: Linked(x + 1).own.own.values,
        lambda x: Slotted(x).second,
        lambda x: setattr(Slotted(x), "third", 1),
        lambda x: Scaled(),
        lambda x: np.apply_along_axis(Scaled(x + 1).__call__, 0, x),
    ],
)
def test_objects_behave_as_in_the_function(function, assert_as_function):
    assert_as_function(function, X)


def test_an_object_may_go_to_other_code_or_hold_itself(assert_as_function):
    assert_as_function(stored, X, [])
    kernel = tw.kernel(lambda x: Linked(x + 1))
    for x in (X, -X):
        made = kernel(x)
        assert made.own is made and made.values.tolist() == (x + 1).tolist()


def normalized(x, axis):
    """As libraries check and use their axes."""
    axes = np.atleast_1d(axis)
    axes[axes < 0] += x.ndim
    if len(np.unique(axes)) != len(axes):
        raise ValueError("an axis is repeated")
    shapes = np.ones((1, x.ndim), dtype=int)
    for row in shapes:
        row[:] = x.shape
    count = int(np.prod(shapes[0, axes]))
    return np.broadcast_to(np.exp(x), tuple(shapes[0])).sum(tuple(map(int, axes))) / count


def test_sums_of_shapes_are_replayed_at_new_sizes(recordings):
    kernel = tw.kernel(normalized)
    for rows in range(20, 30):
        x = LARGE[:rows, :rows].copy()
        np.testing.assert_allclose(kernel(x, -1), normalized(x, -1))
    assert len(recordings) == 2 and loops_of(kernel, LARGE, -1) == 1
    np.testing.assert_allclose(kernel(x, 0), normalized(x, 0))
    with pytest.raises(ValueError, match="repeated"):
        kernel(x, (1, -1))


def read_then_written(x, n):
    table = np.array([n, 2, 3])
    part, before = table[1:], x * table
    part += 1
    return before, x * table, table, part


def written_with_data(x, n):
    table = np.asarray([1.0, n])
    first = table[:1]
    table[0] = x[0]
    return first + 1, table if table[0] > 1 else -table


def sorted_in_place(x, n):
    table = np.array([n, 2, 1])
    table.sort()
    return x * table


@pytest.mark.parametrize("function", [read_then_written, written_with_data, sorted_in_place])
def test_a_tiny_array_may_meet_data_and_change(function):
    kernel = tw.kernel(function)
    for x, n in [(X, 0), (X, 0), (2 * X, 0), (X, 5), (3 * X, 7), (X, -1)]:
        found = kernel(x, n)
        np.testing.assert_equal(found, function(x, n))
        found[-1:][0].fill(99)


def test_int_is_pythons_own_wherever_it_is_not_called(assert_as_function):
    def function(x, n):
        scale = {int: abs}.get(type(n), float)(n)
        return (
            x * {int: abs, float: round}[type(n)](n) * scale + int.from_bytes(*[b"1"]) + int("7", 8)
        )

    assert loops_of(assert_as_function(function, X, -2), X, -2) == 1


def checked(x):
    if np.isnan(x.max()):
        warnings.warn("NaN", stacklevel=1)
    if (x < 0).any():
        raise ValueError("negative")
    deviation = x - x.mean(-1, keepdims=True)
    if not (deviation != 0).any():
        return x[:, 0]
    return (deviation**2).mean(-1)


def test_tests_of_data_share_the_loops_of_the_result(recordings):
    kernel, odd = tw.kernel(checked), LARGE.copy()
    odd[3, 3] = np.nan
    for _ in range(3):
        count = len(recordings)
        np.testing.assert_allclose(kernel(LARGE), checked(LARGE))
        assert len(recordings) == max(count, 1)
        with pytest.warns(UserWarning, match="NaN"):
            assert np.isnan(kernel(odd)[3])
        with pytest.raises(ValueError, match="negative"):
            kernel(-LARGE)
    assert kernel(np.ones_like(LARGE)).tolist() == [1] * 64
    assert loops_of(kernel, LARGE) == 1


def test_nothing_is_written_or_drawn_before_a_test_has_passed():
    def update(x, generator):
        if (x > 1.5).all():
            x += generator.normal()
        if (x < 1.5).all():
            x[0] = 0

    kernel = tw.kernel(update)
    for shift in (1, 1, 0, -1, -1, 0, 1):
        ours, theirs = [(LARGE + shift, np.random.default_rng(0)) for _ in range(2)]
        kernel(*ours)
        update(*theirs)
        assert np.array_equal(ours[0], theirs[0]) and ours[1].random() == theirs[1].random()


def test_numpy_takes_no_step_that_a_test_would_have_ruled_out():
    kernel = tw.kernel(lambda x: np.cumprod(x.astype(complex)) if x.max() < 10 else x)
    kernel(LARGE[0, :50])
    with warnings.catch_warnings(record=True, action="always") as shown:
        assert kernel(LARGE[0, :50] * 1e300).dtype == float
    assert not shown


def silenced(x):
    with np.errstate(all="ignore"), np.errstate(under="warn"):
        logarithm = np.log(x.astype(complex))
    nothing = np.sort(x * np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        middle, largest = np.nanmedian(nothing), np.nanmax(nothing)
    return logarithm, middle, largest


def test_a_replay_silences_what_the_function_silences(recordings):
    kernel = tw.kernel(silenced)
    with warnings.catch_warnings(record=True, action="always") as shown:
        filters = list(warnings.filters)
        for _ in range(3):
            np.testing.assert_equal(kernel(X - 1), silenced(X - 1))
        assert warnings.filters == filters
    assert len(recordings) == 1 and not shown


def test_a_filter_that_no_block_undoes_is_set_at_each_call():
    kernel = tw.kernel(lambda x: warnings.simplefilter("ignore", BytesWarning) or x + 1)
    for _ in range(3):
        with warnings.catch_warnings(action="always"):
            kernel(X)
            assert warnings.filters[0][2] is BytesWarning


def test_signatures_are_replayed_until_they_change(recordings):
    def inner(first, second=2.0):
        """Only its signature counts."""

    def function(x):
        parameters = inspect.signature(inner).parameters
        return x * parameters["second"].default + len(inspect.getfullargspec(inner).args)

    kernel = tw.kernel(function)
    assert kernel(X).tolist() == kernel(X).tolist() == [4, 6, 8] and len(recordings) == 1
    inner.__defaults__ = (3.0,)
    assert kernel(X).tolist() == [5, 8, 11]


def test_a_class_of_warnings_keeps_the_state_that_the_function_gives_it():
    class OddWarning(Warning):
        pass

    def function(x):
        OddWarning.count = getattr(OddWarning, "count", 0) + 1
        return x * OddWarning.count

    kernel = tw.kernel(function)
    assert [kernel(X)[0] for _ in range(3)] == [1, 2, 3]


def masked_by_a_flag(x):
    y = np.asarray(x.sum())
    if y.flags.writeable:
        y[y > 0] = np.sqrt(y[y > 0])
    return y


@pytest.mark.parametrize("x", [LARGE, -LARGE])
def test_a_mask_with_no_axes_is_fused(x, assert_as_function):
    assert loops_of(assert_as_function(masked_by_a_flag, x), x) == 1


def applied_where(x, n):
    """As `array_api_extra.apply_where`, with a condition on numbers alone."""
    condition = np.asarray(n) > 0
    part, result = x.sum()[condition], np.full_like(condition, np.nan, float)
    result[condition] = np.cbrt(part)
    return result, part.shape


@pytest.mark.parametrize("n", [0, 1])
def test_a_mask_that_follows_from_numbers_is_replayed(n, assert_as_function):
    assert loops_of(assert_as_function(applied_where, LARGE, n), LARGE, n) == 1


def test_a_constant_array_as_exponent_is_compiled_in(assert_as_function, recordings):
    for dtype in (np.float64, np.float32):
        assert_as_function(lambda x: x ** np.asarray(2, np.float64) + 1, LARGE.astype(dtype))
    [line] = recordings[0].recorder.script.late
    _, _, *inputs = line.operands
    assert len(inputs) == 1


def read_only(x):
    y = x + 1
    flags = y.flags
    seen = [flags.writeable, np.broadcast_to(y, (2, 3)).flags.writeable, flags["C"]]
    flags.writeable = False
    return [*seen, flags.writeable, y.flags.writeable, x[x[0] > 0].shape, x[x[0] < 0].shape]


def test_flags_are_numpys(assert_as_function):
    assert_as_function(read_only, X)


def test_a_step_in_numpy_takes_new_numbers_without_a_recording(recordings):
    special = pytest.importorskip("scipy.special")
    kernel = tw.kernel(lambda x, freedom: special.stdtr(freedom, np.sin(x)))
    for freedom in (1.0, 2.0, 3.0):
        np.testing.assert_allclose(kernel(X, freedom), special.stdtr(freedom, np.sin(X)))
    assert len(recordings) == 1


def test_a_step_that_waits_past_the_end_of_its_block_stays_silent():
    def function(x, calls):
        calls.append(None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            return np.nanmax(x)

    with warnings.catch_warnings(record=True, action="always") as shown:
        assert np.isnan(tw.kernel(function)(X * np.nan, []))
    assert not shown
