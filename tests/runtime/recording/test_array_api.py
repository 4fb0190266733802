"""Code for the array API standard, and SciPy's own functions, inside kernels."""

import functools
import os
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy
from scipy import integrate, special, stats

import tilewise as tw
from benchmarks.scipy_functions import FUNCTIONS

X, Y = np.random.default_rng(0).uniform(0.1, 1.1, (2, 24, 40))
needs_recent_scipy = pytest.mark.skipif(
    np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="Less of it follows the standard."
)


def standardized(x):
    xp = x.__array_namespace__()
    x = xp.asarray(x, dtype=xp.result_type(x, xp.float32), device=x.device)
    weights = xp.arange(x.shape[-1], dtype=x.dtype, device=x.device)
    spread = xp.std(x, axis=-1, correction=1, keepdims=True) + xp.finfo(x.dtype).eps
    if not xp.isdtype(x.dtype, ("real floating", "complex floating")):
        raise TypeError
    return xp.concat([(x - xp.mean(x, axis=-1, keepdims=True)) / spread, x * weights], axis=0)


def activated(x):
    xp = x.__array_namespace__(api_version="2023.12")
    return xp.atan2(xp.exp(x), xp.sum(x * x, axis=-1, keepdims=True))


@pytest.mark.parametrize(
    "function",
    [
        standardized,
        activated,
        pytest.param(lambda x: special.log_softmax(x, axis=0), marks=needs_recent_scipy),
        lambda x: integrate.trapezoid(x),
    ],
)
def test_code_for_the_standard_is_one_graph(function):
    kernel = tw.kernel(function, strict=True)
    found = kernel(X)
    np.testing.assert_allclose(found, function(X), 1e-12, strict=True)
    assert np.array_equal(pickle.loads(pickle.dumps(kernel))(X), found)


def test_the_namespace_is_numpys_and_has_its_errors(assert_as_function):
    assert_as_function(lambda x: (x + 1, x.__array_namespace__() is np, x.device), X)
    assert_as_function(lambda x: x.__array_namespace__(api_version="1999.01"), X)
    assert_as_function(lambda x: np.asarray(x + 1, device="tpu"), X)


def test_tensors_have_the_namespace_with_autograd_and_under_compile():
    torch = pytest.importorskip("torch")
    kernel, x = tw.kernel(activated), torch.tensor(X, requires_grad=True)
    wanted = torch.atan2(x.exp(), (x * x).sum(-1, keepdim=True))
    compiled = torch.compile(lambda x: kernel(x), backend="aot_eager", fullgraph=True)
    for found in (kernel(x), compiled(x)):
        torch.testing.assert_close(found, wanted)
        gradients = [torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (found, wanted)]
        torch.testing.assert_close(*gradients)


def _parts(result):
    if isinstance(result, tuple):
        extra = getattr(result, "__dict__", {})
        return [
            type(result),
            list(extra),
            *(part for item in (*result, *extra.values()) for part in _parts(item)),
        ]
    return [result]


def _outcome(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as shown, np.errstate(all="ignore"):
        try:
            result = function(*arguments)
        except (ValueError, IndexError) as error:
            result = str(error)
    messages = {(one.category, str(one.message)) for one in shown}
    return _parts(result), {one for one in messages if "can be fused" not in one[1]}


def _assert_as_scipy(kernel, function, *arguments):
    (found, ours), (wanted, theirs) = _outcome(kernel, *arguments), _outcome(function, *arguments)
    assert ours == theirs
    for mine, scipys in zip(found, wanted, strict=True):
        assert type(mine) is type(scipys)
        if isinstance(mine, np.ndarray | np.generic):
            np.testing.assert_allclose(mine, scipys, 1e-9, 1e-12, strict=True)
        else:
            np.testing.assert_equal(mine, scipys)


def _with_row(value):
    x = X.copy()
    x[2] = value
    return x


@pytest.mark.parametrize("name", FUNCTIONS)
def test_scipys_results_and_warnings_stay(name):
    kernel = tw.kernel(FUNCTIONS[name])
    for x in (X, _with_row(np.nan), _with_row(1.5), _with_row(-X[2]), X, X[:, :0]):
        _assert_as_scipy(kernel, FUNCTIONS[name], x, Y[:, : x.shape[1]], -1)


@needs_recent_scipy
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_scipys_functions_are_fused_and_replayed_at_new_sizes(name, rank, recordings):
    kernel, generator = tw.kernel(FUNCTIONS[name]), np.random.default_rng(0)
    for size in range(150, 162, 2):
        x, y = generator.uniform(0.1, 1.1, (2, *[size + 20] * (rank - 1), size))
        _assert_as_scipy(kernel, FUNCTIONS[name], x, y, -1)
    assert len(recordings) == 2 and all(run.recorder.script.is_open for run in recordings)
    assert "Fused into" in kernel.explain(x, y, -1)


@needs_recent_scipy
def test_scipys_checks_take_no_loop_of_their_own():
    text = tw.kernel(lambda x: stats.describe(x, axis=-1)).explain(X)
    assert "is replayed" in text and text.count("Fused into") == 1 and "In NumPy" not in text


@pytest.mark.parametrize("policy", ["raise", "omit"])
def test_scipys_policy_for_nan_holds_after_a_replay(policy):
    def function(x):
        return stats.skew(x, axis=0, nan_policy=policy)

    kernel = tw.kernel(function)
    for x in (X, X, _with_row(np.nan), X):
        _assert_as_scipy(kernel, function, x)


def test_only_scipys_own_wrapper_stands_for_a_ufunc(assert_as_function):
    wrapper = functools.wraps(special.erf)(lambda x: (special.erf(x),))
    wrapper.__module__ = "scipy._lib"
    assert_as_function(lambda x: wrapper(x), X)


@pytest.mark.skipif("SCIPY_ARRAY_API" in os.environ, reason="This is that run.")
def test_the_same_holds_under_scipys_setting():
    chosen = "scipys and (skew or zscore or logsumexp or pearsonr or entropy or checks)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    subprocess.run(command, env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)
