"""NumPy's and SciPy's element-wise functions inside kernels, against their own results."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import tilewise as tw

VALUES = [0.0, -0.0, 0.3, -0.75, 1, -1, 2.5, -3.5, 7, 100, np.inf, -np.inf, np.nan]
NOT_ELEMENTWISE = {"matmul", "matvec", "vecmat", "vecdot", "isnat"}
UFUNCS = sorted(
    {it.__name__ for it in vars(np).values() if isinstance(it, np.ufunc)} - NOT_ELEMENTWISE
)
SPECIAL = """
    erf erfc erfinv erfcinv expit logit log_expit gamma gammaln digamma ndtr log_ndtr ndtri xlogy
    xlog1py cbrt expm1 log1p exp2 exp10 exprel cosm1 entr rel_entr kl_div huber pseudo_huber
    boxcox boxcox1p
"""
X = np.linspace(-4, 4, 24).reshape(4, 6)


def every_combination(kinds, values=VALUES):
    columns = [values if kind in "fd" else [0, 1, 2, 3, 5, 12] for kind in kinds]
    grid = np.array(list(itertools.product(*columns)))
    return [grid[:, place].astype(kind) for place, kind in enumerate(kinds)]


@pytest.mark.parametrize("name", UFUNCS)
def test_every_ufunc(name, assert_as_numpy):
    ufunc = getattr(np, name)
    loops = [it.partition("->")[0] for it in ufunc.types]
    chosen = [it for it in loops if it[0] in "fdB" and set(it) <= set("fdBi")]
    assert chosen
    for kinds in dict.fromkeys(chosen):
        assert_as_numpy(lambda *operands: ufunc(*operands), *every_combination(kinds))


@pytest.mark.parametrize("name", SPECIAL.split())
def test_scipys_ufuncs(name, assert_as_numpy):
    ufunc = getattr(special, name)
    if name == "gamma" and np.isinf(ufunc(-1.0)):
        pytest.skip("This SciPy's gamma has other poles, so it is not fused.")
    operands = every_combination("d" * ufunc.nin, [0.0, 0.3, -0.75, 1, 2.5, 7, np.nan])
    assert_as_numpy(lambda *operands: ufunc(*operands), *operands, rtol=1e-13)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (np.clip(x, -1, None), x.clip(max=2), np.clip(x, x[0], 3), x.astype(int).clip(0)),
        lambda x: (np.round(x, 1), x.round(), np.around(x * 100, -1), np.fix(x)),
        lambda x: np.select([x < -1, x > 2], [-x, x * x], default=0.5),
        lambda x: np.piecewise(x, [x < 0, x > 3], [np.exp, 3, lambda t: np.sqrt(t)]),
        lambda x: np.nan_to_num(np.log(x.round()), nan=-1, neginf=-9),
        lambda x: (np.isclose(x, x.round(), atol=0.1), np.allclose(x, x + 1e-12)),
        lambda x: (np.polyval([3, 0, -1.5], x), np.sinc(x.round(1))),
        lambda x: (np.zeros_like(x), np.ones_like(x, dtype=bool), np.full_like(x, 2.5, "i2")),
        lambda x: (np.interp(x, [-1, 0, 2], [5, 6, 1]), np.digitize(x, [-1, 0, 2])),
        lambda x: (np.isin(x.round(), [1, 3]), np.choose((x > 0) * 1, [x, 7], mode="clip")),
        lambda x: (
            (x * 30 + 120).astype(np.uint8),
            x.astype("i4"),
            x.astype(bool),
            x.view(f"i{x.itemsize}"),
        ),
        lambda x: (x.real, x.imag, x.conj(), divmod(x, 1.5)[1], np.isposinf(1 / x.round())),
        lambda x: np.add(x, 1, out=np.zeros_like(x), where=x > 0),
        lambda x: (np.nansum(np.log(x), 1), np.nanmax(np.sqrt(x)), np.ptp(x, 0), x[x > 0].mean()),
        lambda x: (np.linalg.norm(x, axis=1), np.average(x, 1, x[0] ** 2), np.count_nonzero(x > 1)),
        lambda x: (np.diff(x), np.diff(x, 2, axis=0), np.diff(x > 0), np.diff(x, prepend=0)),
        lambda x: (*np.gradient(x), np.gradient(x, 0.5, axis=1), np.trapezoid(x, dx=0.25)),
        lambda x: (np.outer(x[0], x[1]), np.subtract.outer(x, x[0]), np.trapezoid(x, x[0] ** 3)),
        lambda x: (np.asarray(x) + np.float32(x), np.array([x[0], x[1] * 2]), np.int8(x)),
        lambda x: (x * np.arange(x.shape[1]), x[:, :5] + np.arange(0.5, 2, 0.3, dtype=x.dtype)),
        lambda x: (
            x + np.linspace(0, 1, 6),
            np.linspace(x[0], x[1], 3, False),
            x * np.eye(4, 6, 1),
        ),
        lambda x: (np.ones(x.shape) * x, np.full((2, 3), x.max()), np.zeros(len(x), "i2")),
        lambda x: x[:2, :3] * np.array([[1, 0, -2], [3, 5, 8]], dtype=np.float32),
        lambda x: (
            np.tril(x),
            np.triu(x, 1),
            np.tril(x[0], -1),
            x[:, :3] * [1, 2, 3] - (0.5, 1, 2),
        ),
        lambda x: (np.cross(x[:, :3], x[:, 3:]), *np.meshgrid(x[0], x[:, 1])),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_functions_and_methods(function, dtype, assert_as_numpy):
    assert_as_numpy(function, X.astype(dtype))


def test_scipy_is_not_imported_for_those_who_do_not_use_it():
    code = (
        "import sys, numpy as np, tilewise as tw; tw.kernel(np.radians)(np.ones(3)); "
        "assert 'scipy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.tile(x, (3, 2)) @ np.tile(x, (3, 2)), "@ is a matrix product"),
        (lambda x: np.einsum("ii", x[:, :4]), "np.einsum takes no repeated letter"),
        (lambda x: x[x > 0], "mask"),
        (lambda x: np.nonzero(x), "np.nonzero .*depends on the values"),
        (lambda x: x * 1j, "complex"),
        (lambda x: x.astype(complex), "complex"),
        (lambda x: np.sort(x), "np.sort sorts"),
        (lambda x: special.j0(x), "scipy.special.j0"),
        (lambda x: x if x.sum() > 0 else -x, "np.where"),
    ],
)
def test_a_refusal_names_what_was_written(function, words):
    with pytest.raises(tw.TilewiseError, match=words):
        tw.kernel(function, strict=True)(X)


def test_an_error_points_at_the_users_line():
    @tw.kernel(strict=True)
    def function(x):
        y = x + 1
        return np.sort(y)

    with pytest.raises(tw.UnsupportedError, match=r"`np\.sort\(y\)` \(test_functions.py"):
        function(X)
