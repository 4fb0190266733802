"""Random expressions, dtypes and memory layouts, against NumPy."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import tilewise as tw

INTEGERS = [np.dtype(kind + size) for kind in "iu" for size in "1248"]
DTYPES = [np.dtype(name) for name in ("float32", "float64", "bool")] + INTEGERS

# One function serves both sides, since NumPy's ufuncs trace to our ops. All of these are exact.
UNARY = [np.abs, np.negative, np.floor, np.ceil, np.sign, np.square, np.isnan, np.logical_not]
UNARY += [np.invert, np.sqrt]
BINARY = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "lt", "ge", "eq")]
BINARY += [operator.and_, operator.xor, operator.mod, np.minimum, np.maximum, np.fmod]


def seeded(examples):
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=examples, derandomize=True, **options)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr("tilewise.runtime.cpu.threads._chosen_count", 3)


def random_values(rng, shape, dtype):
    if dtype.kind == "f":
        values = np.array(rng.normal(size=shape) * 10.0 ** rng.integers(-2, 4, shape), dtype)
        return np.where(rng.random(shape) < 0.05, rng.choice([0, np.inf, np.nan]), values).astype(
            dtype
        )
    if dtype.kind == "b":
        return np.array(rng.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    anywhere = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.5, anywhere, anywhere % 5).astype(dtype)


def scattered(rng, values):
    """The same values, with random axis order, steps, direction, alignment and byte order."""
    if rng.random() < 0.25:
        return values.copy()
    order = rng.permutation(values.ndim) if rng.random() < 0.4 else np.arange(values.ndim)
    steps = rng.choice([1, 1, 1, -1, 2, -3], values.ndim)
    shape = [values.shape[axis] * abs(steps[axis]) + rng.integers(2) for axis in order]
    dtype = values.dtype.newbyteorder() if rng.random() < 0.25 else values.dtype
    memory = np.zeros(math.prod(shape) * dtype.itemsize + 8, np.uint8)
    whole = np.ndarray(shape, dtype, memory, rng.choice([0, 0, 1, 3, 4]))
    view = whole.transpose(np.argsort(order))[(*(slice(None, None, it) for it in steps), ...)]
    view = view[(*(slice(size) for size in values.shape), ...)]
    view[...] = values
    return view


def broadcastable(rng, shape):
    kept = [1 if rng.random() < 0.4 else size for size in shape]
    return tuple(kept[rng.integers(len(shape) + 1) :]) if rng.random() < 0.6 else shape


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


SMALL_SHAPES = st.lists(st.integers(0, 7), max_size=5).map(tuple)
# Several tiles, with rows both longer and shorter than one, and enough work for threads.
LARGE_SHAPES = st.sampled_from(
    [(70_001,), (3, 20_011), (9_001, 3), (37, 41, 33), (5, 1_025, 7), (2, 3, 2, 4_099), (701, 613)]
)
SHAPES = st.one_of(SMALL_SHAPES, LARGE_SHAPES)
SEEDS = st.integers(0, 2**32)


def random_expression(rng, arguments):
    """Steps that NumPy accepts. None gives float16, which NumPy would round at every step."""
    values, steps = list(arguments), []
    while len(steps) < 6:
        arity = rng.choice([1, 2, 2, 2, 3])
        function = np.where if arity == 3 else rng.choice(UNARY if arity == 1 else BINARY)
        places = [len(values) - 1, *rng.integers(len(values), size=arity - 1)]
        rng.shuffle(places)
        operands = [values[place] for place in places]
        if not any(isinstance(it, np.ndarray | np.generic) for it in operands[-2:]):
            continue
        try:
            result = function(*operands)
        except TypeError:
            continue
        if result.dtype != np.float16:
            values.append(result)
            steps.append((function, places))

    def expression(*values):
        values = list(values)
        for function, places in steps:
            values.append(function(*(values[place] for place in places)))
        return values[-1], values[-3]

    return expression


@seeded(100)
@given(SHAPES, st.lists(st.sampled_from(DTYPES), min_size=1, max_size=3), SEEDS)
def test_random_expressions_give_numpys_dtypes_and_values(shape, dtypes, seed):
    rng = np.random.default_rng(seed)
    arrays = [random_values(rng, broadcastable(rng, shape), dtype) for dtype in dtypes]
    scalar = [3, 1.5, True][rng.integers(3)]
    with np.errstate(all="ignore"):
        expression = random_expression(rng, [scalar, *(np.ones(1, it.dtype) for it in arrays)])
        expected = expression(scalar, *arrays)
    actual = tw.kernel(expression)(scalar, *(scattered(rng, it) for it in arrays))
    for ours, theirs in zip(actual, expected, strict=True):
        # Which of two zeros is the minimum is not NumPy's promise, and 1 / 0 would show it.
        assume(not np.any(np.isinf(theirs) & (np.asarray(ours) == -np.asarray(theirs, float))))
        assert_same(ours, theirs)


@tw.kernel
def blend(x, y, z):
    """The work on y alone is worth hoisting where y is small."""
    return x * (np.sqrt(abs(y)) / (y * y + 1) / 3) - z


@seeded(120)
@given(SHAPES, st.sampled_from(DTYPES[:2]), SEEDS)
def test_any_layout_of_inputs_and_of_out(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    shapes = [shape, broadcastable(rng, shape), broadcastable(rng, shape)]
    arrays = [random_values(rng, it, dtype) for it in shapes]
    with np.errstate(all="ignore"):
        expected = blend.__wrapped__(*arrays)
    views = [scattered(rng, it) for it in arrays]
    assert_same(blend(*views), expected)

    out = scattered(rng, np.zeros(shape, dtype))
    assert blend(*views, out=out) is out
    assert_same(out.astype(dtype), expected)
    out[...] = 0
    assert not (out if out.base is None else out.base).any(), "written outside out"


@seeded(120)
@given(st.sampled_from([(9,), (4, 4), (50_000,), (300, 300), (9_000, 5)]), SEEDS)
def test_out_may_overlap_the_inputs_in_any_way(shape, seed):
    rng = np.random.default_rng(seed)
    size = math.prod(shape)
    memory = rng.normal(size=2 * size + 40).astype(np.float32)

    def window():
        step = rng.choice([1, 1, -1, 2])
        run = memory[rng.choice([0, 0, 1, 8, 33]) :][: size * abs(step)][::step]
        return run.reshape(shape) if rng.random() < 0.7 else run.reshape(shape[::-1]).T

    x, y, z, out = window(), window()[:1], window(), window()
    expected = blend.__wrapped__(x, y, z)
    blend(x, y, z, out=out)
    assert_same(out, expected)


def test_several_results_may_overwrite_each_others_inputs():
    x, row = np.arange(60_000.0).reshape(300, 200), np.arange(200.0)
    expected = x + row, -row
    tw.kernel(lambda x, row: (x + row, -row))(x, row, out=(x, row))
    assert_same(x, expected[0])
    assert_same(row, expected[1])
    y = x + 1
    tw.kernel(lambda x, y: (y, x))(x, y, out=(x, y))
    assert_same(x, y + 1)


@pytest.mark.parametrize("name", ["add", "divide", "less", "pow", "hypot", "floor_divide"])
def test_every_pair_of_types_promotes_as_in_numpy(name):
    samples = [np.ones(0, dtype) for dtype in [*DTYPES, np.float16]] + [True, 2, 2.5]
    for first, second in itertools.product(samples, samples[:-3]):
        for pair in ((first, second), (second, first)):
            assert getattr(tw, name)(*pair).dtype == getattr(np, name)(*pair).dtype, pair


def test_a_result_does_not_depend_on_position_layout_or_threads():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=97) * 10.0 ** rng.integers(-3, 12, 97)).astype(np.float32)
    one_by_one = np.array([tw.sin(value) for value in values])
    picks = rng.integers(97, size=(601, 1_003))
    for _ in range(3):
        assert_same(tw.sin(scattered(rng, values[picks])), one_by_one[picks])
