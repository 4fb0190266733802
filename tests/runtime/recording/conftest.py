import copy
import warnings

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime.recording.calls.caller import Caller


def _assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        _assert_same(list(found.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            _assert_same(*pair)
    elif isinstance(wanted, np.ndarray | np.generic) and wanted.dtype.kind in "fc":
        np.testing.assert_allclose(found, wanted, 64 * np.finfo(wanted.dtype).eps, strict=True)
    else:
        np.testing.assert_equal(found, wanted)


def _outcome(function, arguments, named):
    try:
        return function(*arguments, **named)
    except Exception as error:
        return type(error), str(error)


def _assert_as_function(function, *arguments, options=None, **named):
    """Results, errors and arguments, at a first call and at later ones."""
    kernel = tw.kernel(function, **options or {})
    ours, theirs = copy.deepcopy((arguments, named)), copy.deepcopy((arguments, named))
    with warnings.catch_warnings(action="ignore"):
        for _ in range(4):
            _assert_same(_outcome(kernel, *ours), _outcome(function, *theirs))
            _assert_same(ours, theirs)
    return kernel


@pytest.fixture
def assert_as_function():
    return _assert_as_function


@pytest.fixture
def assert_same():
    return _assert_same


@pytest.fixture
def recordings(monkeypatch):
    """The run of each call that has been recorded."""
    runs, run = [], Caller.run

    def noted(*arguments):
        runs.append(run(*arguments))
        return runs[-1]

    monkeypatch.setattr(Caller, "run", noted)
    return runs
