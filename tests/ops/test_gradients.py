"""Every op's derivatives, to the third order, far out in its tails and at its special points."""

import itertools
import math
from functools import cache

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import tilewise as tw
from tilewise.ops.registry import OPS

torch = pytest.importorskip("torch")

ORDERS = (1, 2, 3)
DTYPES = ("float32", "float64")
INF = math.inf

# Ops whose precise form the record leaves out, since they are correctly rounded.
EXACT = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
    "negative": lambda x: -x,
    "duplicate": lambda x: x,
    "square": lambda x: x * x,
    "sqrt": mp.sqrt,
    "reciprocal": lambda x: 1 / x,
    "abs": abs,
    "relu": lambda x: max(x, 0 * x),
    "minimum": min,
    "maximum": max,
    "copysign": lambda a, b: abs(a) * mp.sign(b),
    "remainder": lambda a, b: a - b * mp.floor(a / b),
    "fmod": lambda a, b: a - b * int(a / b),
}
# The same function but for a constant or linear term, which would drown a tail's gradient.
TAILS = {
    "erf": lambda x: -mp.erfc(x) if x > 0 else mp.erfc(-x),
    "erfc": lambda x: mp.erfc(x) if x > 0 else -mp.erfc(-x),
}
SIZES = [1e-30, 1e-12, 1e-4, 0.3, 0.75, 1 - 2**-20, 1 + 2**-20, 2.5, 5.5, 9.1, 20.5, 40.5, 80.5]
SIZES += [1e6, 1e12, 1e30]
WIDER_SIZES = [1e-150, 300.5, 700.5, 1e70, 1e150]
# Past these, the op's gradients are 0, 1 or infinite, which the test of limits covers.
LARGEST = dict.fromkeys(["exp", "exp2", "expm1", "sinh", "cosh", "tanh", "sigmoid", "silu"], 1e3)
LARGEST |= {"softplus": 1e3, "erf": 30, "erfc": 30, "gelu": 30, "gelu_tanh": 21}
LARGEST |= {"gamma": 30, "ndtr": 38, "log_ndtr": INF}
FAR_APART = [(0.7, 1.9), (-3.5, 1e-6), (1e-9, 2e-9), (3e9, -1e9), (1e-4, -3e5), (2e30, 3e30)]
POINTS = {
    "pow": [(1.5, 2.5), (1e-8, 3), (1e8, -1), (2, 0), (1e-9, 1), (1.0001, 1e5), (1.001, -2e4)],
    "logaddexp": [(0.5, 1.5), (-60, 3), (40, -30), (1e6, 1e6 + 1), (-1e6, -1e6 - 60)],
    "xlogy": [(0.7, 1.9), (-3.5, 1e-6), (1e-9, 2e-9), (3e9, 1e9)],
    "remainder": [(7.5, 2), (-1e6, 0.7), (1e-20, 3)],
    "fmod": [(7.5, 2), (-1e6, 0.7), (1e-20, 3)],
    "fma": [(0.7, -1e15, 3), (1e-20, 1e20, -1e30)],
}
NAMES = sorted({*EXACT, *(name for name, op in OPS.items() if op.precise and op.derivative)})


def function_of(name):
    if name == "gelu_tanh":
        return lambda x: tw.gelu(x, approximate="tanh")
    if name == "gamma":
        return tw.kernel(lambda x: scipy.special.gamma(x))
    return getattr(tw, name)


def derivatives(function, points, dtype, orders=ORDERS):
    """By autograd, keyed by the operands differentiated for, in every order that they can come."""
    columns = np.array(points, dtype).reshape(len(points), -1).T
    inputs = [torch.tensor(column, requires_grad=True) for column in columns]
    found = {(): function(*inputs)}
    for order in orders:
        for path in [it for it in found if len(it) == order - 1]:
            # The added term keeps a constant derivative differentiable.
            total = found[path].sum() + sum(it[:0].sum() for it in inputs)
            shares = torch.autograd.grad(total, inputs, create_graph=True)
            found |= {(*path, place): share for place, share in enumerate(shares)}
    return {path: values.tolist() for path, values in found.items() if path}


@cache
def true_derivative(name, point, path):
    """None outside the domain. A central difference, with the digits to resolve a tail."""
    if name in ("lgamma", "digamma"):
        is_pole = point[0] <= 0 and point[0].is_integer()
        return None if is_pole else mp.psi(len(path) - (name == "lgamma"), point[0])
    function = TAILS.get(name) or EXACT.get(name) or (lambda *it: OPS[name].precise(mp, *it))
    if name in TAILS and abs(point[0]) < 1:
        function = getattr(mp, name)
    # Enough for any gradient that is not zero in float64.
    decay = 1100 * (name in LARGEST and abs(point[0]) > 9)
    spread = max(abs(math.log2(abs(it))) for it in point if it) if any(point) else 0
    with mp.workprec(int(450 + decay + 4 * spread)):
        # Not past the nearest singularity, which may be at 0 or at the next whole number.
        steps = [mp.ldexp(min(abs(it), 1) or 1, -70) for it in point]
        total = 0
        for signs in itertools.product((-1, 1), repeat=len(path)):
            moved = list(map(mp.mpf, point))
            for place, sign in zip(path, signs, strict=True):
                moved[place] += sign * steps[place]
            try:
                value = function(*moved)
            except (ValueError, ZeroDivisionError):
                return None
            if not (isinstance(value, mp.mpf) and mp.isfinite(value)):
                return None
            total += math.prod(signs) * value
        if abs(total) < 1000 * mp.eps * abs(value):
            return 0
        return total / mp.fprod(2 * steps[place] for place in path)


def points_of(name, dtype):
    if OPS[name].arity > 1:
        points = POINTS.get(name, FAR_APART)
    else:
        sizes = SIZES + WIDER_SIZES * (dtype == "float64")
        points = [(sign * it,) for it in sizes if it < LARGEST.get(name, INF) for sign in (1, -1)]
        if name in ("lgamma", "digamma"):
            points = [(it,) for (it,) in points if it > -1e6]  # The others are poles.
    # Short enough for float32, so that both dtypes share the true values.
    return [tuple(float(mp.fadd(it, 0, prec=24)) for it in point) for point in points]


def allowance(name, point, true, format_):
    """64 roundings, more where a rounded argument is magnified, and a floor beside a zero."""
    size = abs(point[0])
    magnified = size**2 if name in ("erf", "erfc", "gelu", "gelu_tanh", "ndtr") else 0
    magnified += size**2 * (name == "log_ndtr" and point[0] > 0)
    if name == "ndtri":
        magnified = -2 * math.log(size)  # About the square of its result.
    # Terms of size 1 cancel to give these their zeros.
    floor = name in ("sigmoid", "silu", "softplus", "gelu", "gelu_tanh") and size < 3
    floor |= name in ("ndtr", "log_ndtr") and (-10 if name == "log_ndtr" else -3) < point[0] < 3
    return (64 + 4 * magnified) * float(format_.eps) * (abs(true) + floor) + float(format_.tiny)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_gradients_to_the_third_order_keep_their_digits_in_the_tails(name, dtype):
    points, format_ = points_of(name, dtype), np.finfo(dtype)
    checked, wrong = 0, []
    for path, values in derivatives(function_of(name), points, dtype).items():
        for point, value in zip(points, values, strict=True):
            true = true_derivative(name, point, tuple(sorted(path)))
            if true is not None and abs(true) < float(format_.max):
                checked += 1
                if not abs(value - true) <= allowance(name, point, true, format_):
                    wrong.append((point, path, value, float(true)))
    assert checked >= 15
    assert not wrong


FLAT, RISING = [0, 0, 0], [1, 0, 0]
# The gradients toward -inf and +inf. None: outside the domain, or with no limit.
LIMITS = dict.fromkeys(["tanh", "sigmoid", "erf", "erfc", "atan", "asinh", "cbrt"], (FLAT, FLAT))
LIMITS |= dict.fromkeys(["silu", "softplus", "gelu", "gelu_tanh", "relu"], (FLAT, RISING))
LIMITS |= dict.fromkeys(["exp", "exp2", "expm1"], (FLAT, None))
LIMITS |= dict.fromkeys(["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "acosh"], (None, FLAT))
LIMITS |= {"ndtr": (FLAT, FLAT), "log_ndtr": (None, FLAT), "digamma": (None, FLAT)}
LIMITS |= {"reciprocal": (FLAT, FLAT), "abs": ([-1, 0, 0], RISING)}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", sorted(LIMITS))
def test_gradients_reach_their_limits_at_the_largest_floats_and_at_infinity(name, dtype):
    largest = float(np.finfo(dtype).max)
    found = derivatives(function_of(name), [-INF, INF, -largest, largest], dtype)
    for gradients, limits in zip(zip(*found.values(), strict=True), LIMITS[name] * 2, strict=True):
        # The square root's gradient, the slowest to fall, is 3e-20 at the largest float32.
        assert limits is None or gradients == pytest.approx(limits, abs=1e-19)


SMOOTH_AT_ZERO = """sin cos tan asin acos atan sinh cosh tanh asinh atanh exp exp2 expm1 log1p erf
erfc sigmoid silu softplus gelu gelu_tanh square erfinv ndtr log_ndtr""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", SMOOTH_AT_ZERO)
def test_no_branch_of_a_formula_shows_at_zero(name):
    for path, values in derivatives(function_of(name), [0.0, -0.0, 1e-45], "float32").items():
        true = float(true_derivative(name, (0,), path))
        assert values == pytest.approx([true] * 3, rel=1e-6, abs=1e-30)


@pytest.mark.parametrize(
    ("name", "point", "gradient"),
    [
        *[(name, 0, INF) for name in ("sqrt", "cbrt", "log", "log2", "log10")],
        *[(name, 1, INF) for name in ("asin", "acosh", "atanh")],
        *[("asin", -1, INF), ("atanh", -1, INF), ("log1p", -1, INF)],
        *[(name, 1, INF) for name in ("erfinv", "ndtri", "logit")],
        *[("erfinv", -1, INF), ("ndtri", 0, INF), ("logit", 0, INF), ("digamma", 0, INF)],
        *[("acos", 1, -INF), ("acos", -1, -INF), ("rsqrt", 0, -INF), ("reciprocal", 0, -INF)],
    ],
)
def test_a_vertical_tangent_has_an_infinite_gradient(name, point, gradient):
    assert derivatives(function_of(name), [point], "float32", [1]) == {(0,): [gradient]}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("power", range(4))
def test_whole_powers_have_a_polynomials_gradients_at_zero(power, dtype):
    expected = [[math.factorial(power) * (order == power)] * 2 for order in ORDERS]
    for function in (
        tw.kernel(lambda x: x**power),
        lambda x: tw.pow(x, power),
        lambda x: tw.pow(x, torch.full_like(x, power)),
    ):
        assert list(derivatives(function, [0.0, -0.0], dtype).values()) == expected


def test_the_zeroth_power_is_flat_everywhere():
    found = derivatives(lambda x: tw.pow(x, 0), [1e-45, -1e-20, 3, INF, math.nan], "float32")
    assert list(found.values()) == [[0] * 5] * 3


def test_a_power_that_stays_zero_has_no_gradient_by_its_exponent():
    found = derivatives(tw.pow, [(0, 4.5), (INF, -2)], "float32")
    assert list(found.values()) == [[0, 0]] * len(found)


@pytest.mark.parametrize("dtype", DTYPES)
def test_masked_terms_of_logaddexp_get_no_gradient(dtype):
    def nested(x):
        return tw.logaddexp(tw.logaddexp(x, x), 0)

    for function in (nested, tw.kernel(nested)):
        assert list(derivatives(function, [-INF, INF], dtype).values()) == [[0, 1], [0, 0], [0, 0]]


def test_hypot_and_atan2_at_the_origin_and_at_the_ends_of_the_range():
    points = [(0, 0), (-INF, 2), (3 * 2.0**-149, 4 * 2.0**-149), (2.4e38, -3.2e38)]
    by_a, by_b = derivatives(tw.hypot, points, "float32", [1]).values()
    assert by_a == pytest.approx([0, -1, 0.6, 0.6]) and by_b == pytest.approx([0, 0, 0.8, -0.8])
    points = [(0, 0), (-INF, 2), (0, 1e-45), (2.4e38, -3.2e38)]
    by_y, by_x = derivatives(tw.atan2, points, "float32", [1]).values()
    assert by_y == pytest.approx([0, 0, INF, -2e-39], rel=1e-5, abs=0)
    assert by_x == pytest.approx([0, 0, 0, -1.5e-39], rel=1e-5, abs=0)
