"""Every form that computes, beside its original: at infinities, NaN, zeros and the range's ends.

A result must be the original's. Where that has itself overflowed or cancelled on the way, it may be
the true value instead.
"""

import itertools
import math

import mpmath
import numpy as np
import pytest
from scipy import special

import tilewise as tw
from tilewise.frontends.python.forms import protocols
from tilewise.frontends.python.forms.scipy_special import is_scipys, scipy_form

INF, NAN = math.inf, math.nan
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:numpy.fix is deprecated")


def fused(function):
    return tw.kernel(lambda *operands: function(*operands), strict=True)


def extremes(dtype, arity):
    """Fewer, as the operands get more."""
    limits = np.finfo(dtype)
    top, normal, eps = float(limits.max), float(limits.smallest_normal), float(limits.eps)
    sizes = [0, limits.smallest_subnormal, 1, top, INF]
    if arity < 5:
        sizes += [0.3, 2.5]
    if arity < 4:
        sizes += [normal, eps / 4, 2 * top**0.5, top / 3]
    if arity < 3:
        edge = math.log(top)
        sizes += [3 * limits.smallest_subnormal, normal / 3, normal**0.5 / 8, eps**0.5, 2**-10]
        sizes += [0.5, 1 - eps, 1 + eps, 2 - eps, 2, 3, 100, 155, 1 / eps, 1.2 * top**0.5]
        sizes += [edge - 1, edge + 1, edge + 9, edge / math.log(100) + 0.5, 0.7 * top]
    return np.array([*sizes, *(-np.array(sizes, float)), NAN], dtype)


def operands(dtype, arity):
    grids = np.meshgrid(*[extremes(dtype, arity)] * arity)
    return [grid.ravel() for grid in grids]


def agree(found, expected, ulps=0, terms=0):
    """Zeros must have the same sign. A sum's error is measured in the ULP of its `terms`."""
    if expected.dtype.kind != "f":
        return found == expected
    limits = np.finfo(expected.dtype)
    unit = np.maximum(limits.eps * np.fmax(abs(expected), terms), limits.smallest_subnormal)
    is_close = np.isfinite(found) & np.isfinite(expected) & (abs(found - expected) <= ulps * unit)
    has_sign = np.signbit(found) == np.signbit(expected)
    return ((is_close | (found == expected)) & has_sign) | (np.isnan(found) & np.isnan(expected))


def assert_all(is_right, inputs, found, expected):
    rows = np.unique(np.nonzero(~is_right)[0])
    shown = rows[:: max(1, len(rows) // 12)]
    lines = (
        f"{[x[row].tolist() for x in inputs]}: {found[row]}, not {expected[row]}" for row in shown
    )
    assert not len(rows), "\n".join([f"{len(rows)} differ", *lines])


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_as_original(name, function, inputs, ulps):
    """A float32 result may also be the float64 one, rounded. The first axis is the inputs'."""
    wide = [x.astype(float) if x.dtype.kind == "f" else x for x in inputs]
    runs = fused(function)(*inputs), function(*inputs), function(*wide)
    tolerance = ulps, abs(np.maximum(*inputs)) if "logaddexp" in name else 0
    for results in zip(*map(as_tuple, runs), strict=True):
        found, expected, true = map(np.atleast_1d, results)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        true = true.astype(found.dtype)
        is_right = agree(found, expected, *tolerance) | agree(found, true, *tolerance)
        assert_all(is_right, inputs, found, expected)


UFUNCS = [
    name
    for name in protocols.NUMPY_FORMS
    if isinstance(getattr(np, name, None), np.ufunc)
    and not getattr(np, name).signature
    and any(loop.startswith("d") for loop in getattr(np, name).types)
]


@DTYPES
@pytest.mark.parametrize("name", UFUNCS)
def test_numpys_ufuncs(name, dtype):
    ufunc = getattr(np, name)
    inputs = operands(dtype, ufunc.nin)
    if ufunc is np.ldexp:
        sizes = [0, 1, 24, 53, 127, 149, 150, 277, 1023, 1074, 1075, 2097, 2099, 2**31 - 1]
        exponents = np.int32([*sizes, *(-size for size in sizes)])
        inputs = [grid.ravel() for grid in np.meshgrid(extremes(dtype, 2), exponents)]
    if name in ("fmax", "fmin"):
        # Which of two zeros NumPy takes depends on the processor.
        inputs = [x[(inputs[0] != 0) | (inputs[1] != 0)] for x in inputs]
    ulps = {"logaddexp2": 2, "float_power": 1, "divmod": 1}.get(name, 0)
    assert_as_original(name, ufunc, inputs, ulps)


def boxcox(log, power):
    return mpmath.expm1(power * log) / power if power else log


def log_of_inverse_boxcox(y, power):
    return mpmath.log1p(power * y) / power if power else y


def pseudo_huber(delta, r):
    return delta**2 * mpmath.expm1(mpmath.log1p((r / delta) ** 2) / 2)


TRUE_VALUES = {
    "boxcox": lambda x, power: boxcox(mpmath.log(x), power),
    "boxcox1p": lambda x, power: boxcox(mpmath.log1p(x), power),
    "exprel": lambda x: boxcox(1, x),
    "inv_boxcox": lambda y, power: mpmath.exp(log_of_inverse_boxcox(y, power)),
    "inv_boxcox1p": lambda y, power: mpmath.expm1(log_of_inverse_boxcox(y, power)),
    "kl_div": lambda x, y: x * mpmath.log(x / y) - x + y,
    "pseudo_huber": pseudo_huber,
    "gammaln": lambda x: mpmath.log(abs(mpmath.gamma(x))),
    "cosm1": lambda x: -2 * mpmath.sin(x / 2) ** 2,
    "expit": lambda x: 1 / (1 + mpmath.exp(-x)),
    "xlog1py": lambda x, y: x * mpmath.log1p(y),
    "psi": mpmath.digamma,
    "rel_entr": lambda x, y: x * mpmath.log(x / y),
}
SCIPY_UFUNCS = sorted(
    {
        ufunc.__name__
        for ufunc in vars(special).values()
        if isinstance(ufunc, np.ufunc) and is_scipys(ufunc) and scipy_form(ufunc.__name__)
    }
)


def true_value(name, point):
    with mpmath.workprec(200):
        value = TRUE_VALUES[name](*(mpmath.mpf(float(x)) for x in point))
    return float(value) if isinstance(value, mpmath.mpf) else NAN


def scipy_ulps(name, expected):
    """An exponential magnifies the rounding of its argument, ours or SciPy's."""
    if "boxcox" in name or name in ("erfc", "ndtr", "log_ndtr"):
        return 4 + 2 * np.nan_to_num(abs(np.log(abs(expected))), posinf=0)
    return 4


@DTYPES
@pytest.mark.parametrize("name", SCIPY_UFUNCS)
def test_scipys_ufuncs(name, dtype):
    ufunc = getattr(special, name)
    inputs = operands(dtype, ufunc.nin)
    if name.startswith("inv_boxcox") and dtype == "float32":
        # At the edge of the domain, the rounding of y * power decides, and SciPy's is in float64.
        gap = abs(inputs[0].astype(float) * inputs[1] + 1)
        inputs = [x[(gap == 0) | ~(gap < 2**-24)] for x in inputs]
    found, expected = fused(ufunc)(*inputs), ufunc(*inputs)
    assert found.dtype == expected.dtype
    if name == "erfinv":
        expected = np.copysign(expected, *inputs)  # It is odd, but SciPy drops the sign of zero.
    terms = abs(inputs[0] - inputs[1]) if name == "kl_div" else np.zeros_like(found)
    is_right = agree(found, expected, scipy_ulps(name, expected), terms)
    if "boxcox" in name:
        # Within that error of the largest float, a result may land past it.
        is_right |= np.isinf(found) & agree(
            np.nan_to_num(found), expected, scipy_ulps(name, expected)
        )
    if name in TRUE_VALUES:
        doubtful = ~is_right & ~np.isnan(found)
        points = zip(*(x[doubtful] for x in inputs), strict=True)
        true = np.array([true_value(name, point) for point in points]).astype(dtype)
        is_right[doubtful] = agree(found[doubtful], true, scipy_ulps(name, true), terms[doubtful])
    assert_all(is_right, inputs, found, expected)


def test_boxcox_and_its_inverse_do_not_overflow_early():
    x, power = np.array([100.0]), np.array([155.0])
    assert fused(special.boxcox)(x, power) == pytest.approx(10**310 / 155, rel=1e-12)
    assert fused(special.inv_boxcox)(x * 1e306, power) == pytest.approx(100.283, abs=1e-3)


# The points at which a form changes from one formula to another, and some on either side.
JOINS = {
    "boxcox": [(3, 0), (3, 1e-12), (3, 0.5), (1, 2), (10, 36)],
    "boxcox1p": [(3, 0), (0, 2), (3, -0.5)],
    "cosm1": [(0,), (1,)],
    "exprel": [(0,), (1e-12,), (-2,), (85,)],
    "inv_boxcox": [(3, 0), (0, 2), (3, 0.5), (1e37, 155)],
    "inv_boxcox1p": [(3, 0), (0, 2), (-0.5, 0.5)],
    "kl_div": [(1, 1), (1, 1.5), (1, 5), (1e-30, 1e30)],
    "pseudo_huber": [(2, 0), (2, 2), (2, -1), (2, -7)],
    "rel_entr": [(1, 1), (1, 1.5), (1, 5), (1e-30, 1e30)],
    "xlog1py": [(0, 3), (2, 0), (2, 3)],
}


@DTYPES
@pytest.mark.parametrize("name", JOINS)
def test_gradients_where_formulas_join(name, dtype):
    torch = pytest.importorskip("torch")
    points = np.array(JOINS[name], dtype)
    tensors = [torch.tensor(column, requires_grad=True) for column in points.T]
    fused(getattr(special, name))(*tensors).sum().backward()
    for tensor, orders in zip(tensors, np.eye(len(tensors), dtype=int).tolist(), strict=True):
        with mpmath.workprec(400):
            true = [mpmath.diff(TRUE_VALUES[name], point, orders) for point in points.tolist()]
        rtol = np.finfo(dtype).eps ** 0.7
        np.testing.assert_allclose(tensor.grad, np.array(true, float), rtol, 1e-37)


def rounded(function):
    places = (-400, -308, -39, -38, -23, -1, 0, 1, 23, 38, 39, 308, 400)
    return lambda x: tuple(function(x, decimals) for decimals in places)


def rows(*columns):
    return np.stack(columns, -1)


def one_zero(x):
    """Which of two zeros is NumPy's larger one depends on the processor."""
    return x if x.dtype.kind == "i" else x + 0.0


def norms(function):
    orders = (2, 1, 0, INF, -INF, 3, -1, 0.5)
    return lambda a, b: tuple(function(rows(a, b), axis=1, ord=order) for order in orders)


def reduction(name):
    """With a mask and an initial value too, where it takes them."""
    function = getattr(np, name)

    def reduce(a, b):
        x = rows(a, b)
        mask = rows(a != 1, b != 1)
        results = [function(x, 1)]
        if name.removeprefix("nan") in ("sum", "prod", "max", "min", "amax", "amin"):
            results.append(function(x, 1, where=mask, initial=-1.0))
        elif name.removeprefix("nan") in ("mean", "var", "std", "any", "all"):
            results.append(function(x, 1, where=mask))
        return tuple(map(one_zero if name.endswith(("max", "min")) else np.copy, results))

    return reduce


def ufunc_reduction(ufunc):
    finish = one_zero if ufunc in (np.maximum, np.minimum) else np.copy
    return lambda a, b: finish(ufunc.reduce(rows(a, b), 1))


REDUCTIONS = """
    sum prod mean var std max min amax amin argmax argmin any all
    nansum nanprod nanmean nanvar nanstd nanmax nanmin
"""
REDUCING_UFUNCS = "add multiply maximum minimum logical_or logical_and logaddexp"

# A function of as many arrays as it has parameters. A method is its function's form.
FUNCTIONS = {
    "where": lambda a, b, c: np.where(a, b, c),
    "clip": lambda a, b, c: one_zero(np.clip(a, b, c)),
    "round": rounded(np.round),
    "around": rounded(np.around),
    "fix": lambda x: np.fix(x),
    "isposinf": lambda x: np.isposinf(x),
    "isneginf": lambda x: np.isneginf(x),
    "nan_to_num": lambda x: (np.nan_to_num(x), np.nan_to_num(x, nan=INF, posinf=-INF, neginf=NAN)),
    "isclose": lambda a, b, c: (
        np.isclose(a, b),
        np.isclose(a, b, equal_nan=True),
        np.isclose(a, b, rtol=c),
        np.isclose(a, b, atol=c),
    ),
    "allclose": lambda a, b: np.allclose(a[-3:], b[-3:], equal_nan=True),
    "sinc": lambda x: np.sinc(x),
    "angle": lambda x: (np.angle(x), np.angle(x, deg=True)),
    "select": lambda a, b: np.select([a > 1, b < 0], [a, b], -0.0),
    "piecewise": lambda x: np.piecewise(x, [x < 0, x > 1], [np.negative, INF, np.sqrt]),
    "choose": lambda a, b: np.choose((a > b) * 1, [a, b], mode="clip"),
    "diff": lambda a, b, c: (np.diff(rows(a, b, c)), np.diff(rows(a, b, c), 2, prepend=-0.0)),
    "gradient": lambda a, b, c: tuple(
        np.gradient(rows(a, b, c), step, axis=1) for step in (1.0, -0.25, 0.0, INF, 1e38, 1e308)
    ),
    "trapezoid": lambda a, b, c, d: (
        np.trapezoid(rows(a, b)),
        np.trapezoid(rows(a, b), rows(c, d)),
    ),
    "outer": lambda x: np.outer(x, x),
    "linalg.outer": lambda x: np.linalg.outer(x, x),
    "cross": lambda a, b, c, d: np.cross(rows(a, b, c), rows(c, d, a)),
    "linalg.cross": lambda a, b, c, d: np.linalg.cross(rows(a, b, c), rows(d, c, b)),
    "ptp": lambda a, b: one_zero(np.ptp(rows(a, b), 1)),
    "count_nonzero": lambda a, b: np.count_nonzero(rows(a, b), 1),
    "average": lambda a, b, c: np.average(rows(a, b), 1, rows(abs(c), np.ones_like(c)), True),
    "linalg.vector_norm": norms(np.linalg.vector_norm),
    "linalg.norm": norms(np.linalg.norm),
    **{name: reduction(name) for name in REDUCTIONS.split()},
    **{f"{name}.reduce": ufunc_reduction(getattr(np, name)) for name in REDUCING_UFUNCS.split()},
}


@DTYPES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpys_functions(name, dtype):
    function = FUNCTIONS[name]
    ulps = 2 if name.endswith(("sinc", "norm", "logaddexp.reduce", "angle")) else 0
    assert_as_original(name, function, operands(dtype, function.__code__.co_argcount), ulps)


def any_pairs(dtype):
    return np.array(list(itertools.product(extremes(dtype, 5), repeat=2)))


def rising_pairs(dtype):
    pairs = any_pairs(dtype)
    return pairs[pairs[:, 0] <= pairs[:, 1]]


def line_ends(dtype):
    """Between equal infinities, older releases of NumPy have NaN and newer ones that infinity."""
    pairs = any_pairs(dtype)
    return pairs[(pairs[:, 0] != pairs[:, 1]) | np.isfinite(pairs[:, 0])]


def bin_edges(dtype):
    pairs = [pair for pair in any_pairs(dtype) if pair[0] < pair[1]]
    rising = np.array([[*pair, last] for pair in pairs for last in (pair[1], INF)], dtype)
    return np.concatenate([rising, rising[:, ::-1]])


# A function, and what makes the choices for each of its tables.
TABLE_FUNCTIONS = {
    "polyval": (lambda x, coefficients: np.polyval(coefficients, x), [any_pairs]),
    "linspace": (lambda _, ends: np.linspace(ends[0], ends[1], 13), [line_ends]),
    "isin": (np.isin, [any_pairs]),
    "digitize": (lambda x, bins: (np.digitize(x, bins), np.digitize(x, bins, True)), [bin_edges]),
    "interp": (
        lambda x, xs, ys: (np.interp(x, xs, ys), np.interp(x, xs[:1], ys[:1], -INF, NAN)),
        [rising_pairs, any_pairs],
    ),
}


@DTYPES
@pytest.mark.parametrize("name", TABLE_FUNCTIONS)
def test_functions_of_tables(name, dtype):
    function, makers = TABLE_FUNCTIONS[name]
    kernel, x = fused(function), extremes(dtype, 3)
    choices = list(itertools.product(*(make(dtype) for make in makers)))
    found, expected = (
        np.array([run(x, *tables) for tables in choices]) for run in (kernel, function)
    )
    assert found.dtype == expected.dtype
    # Some builds of NumPy fuse interp's product with its sum.
    assert_all(agree(found, expected, 1), np.swapaxes(choices, 0, 1), found, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_digitize_sorts_an_edge_that_is_nan_last(side):
    x, bins = extremes("float64", 3), np.array([-1, 1, NAN])
    found = fused(lambda x, bins: np.digitize(x, bins, right=side == "left"))(x, bins)
    np.testing.assert_array_equal(found, np.searchsorted(bins, x, side))


def test_linspace_between_equal_infinities_stays_there():
    line = fused(lambda ends: np.linspace(ends[0], ends[1], 3))(np.array([INF, INF]))
    assert line.tolist() == [INF] * 3


def test_interp_finds_its_segment_among_steps_and_infinities():
    xs = [-INF, -2, -1, -1, 0, 1, 2, 3, 4, 4, INF]
    ys = [5, 0.1, 2, -INF, -0.0, INF, INF, NAN, 1, 7, 8]
    x = np.concatenate([np.arange(-3, 6, 0.5), extremes("float64", 2)])
    assert_as_original("interp", lambda x: np.interp(x, xs, ys), [x], 0)


def test_interp_has_gradients_at_its_points_and_beside_a_step():
    torch = pytest.importorskip("torch")
    x = torch.tensor([-1, 0, 0.25, 1, 2, 3, 4], dtype=torch.float64, requires_grad=True)
    ys = torch.tensor([0, 2, 3, 9], dtype=torch.float64, requires_grad=True)
    fused(lambda x, ys: np.interp(x, [0, 1, 3, 3], ys))(x, ys).sum().backward()
    assert x.grad.tolist() == [0, 2, 2, 0.5, 0.5, 0, 0]
    assert ys.grad.tolist() == [2.75, 1.75, 0.5, 2]


def test_no_form_that_computes_is_left_out():
    only_moving = ("conversions", "creation", "masks", "rearranging", "sizes")
    with_tests_of_their_own = ("taking", "scans", "products", "convolutions")
    computing = {
        name.removeprefix(".")
        for name, form in protocols.NUMPY_FORMS.items()
        if not getattr(form, "func", form).__module__.endswith(
            only_moving + with_tests_of_their_own
        )
    }
    without_arithmetic_on_floats = {"bitwise_count", "gcd", "lcm", "meshgrid"}
    assert computing - {*UFUNCS, *FUNCTIONS, *TABLE_FUNCTIONS} == without_arithmetic_on_floats
