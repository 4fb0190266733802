"""NumPy's index tricks inside kernels."""

import pickle

import numpy as np
import pytest

import tilewise as tw

X = np.linspace(-4, 4, 24).reshape(4, 6)


def vignette(image):
    rows, columns = np.mgrid[: image.shape[0], : image.shape[1]]
    return image * np.exp(-(rows**2 + columns**2) / 9)


@pytest.mark.parametrize(
    "function",
    [
        vignette,
        lambda x: (x * np.mgrid[-1:1:4j, 0:3:0.5], x + np.mgrid[2:14:2], x + np.mgrid[0:1:6j]),
        lambda x: tuple(x * it for it in np.ogrid[: len(x), 0.5:6.5]),
        lambda x: (x + np.indices(x.shape), x * np.indices(x.shape, np.int8, sparse=True)[1]),
        lambda x: (np.r_[0, x[0], 1], np.r_[x[0, 0], [1, 2], 3:5], np.r_[x, x[::2]], np.r_[x]),
        lambda x: (np.r_[x[0], 0.5], np.r_[x[0], np.float64(1)], np.r_[-1:1:3j, x[1]]),
        lambda x: (
            np.c_[x[0], x[1] * 2],
            np.c_[x, x[:, 0], np.ones(len(x))],
            np.c_[x[None], x[None]],
        ),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_index_tricks_give_what_numpy_does(function, dtype, assert_as_numpy):
    assert_as_numpy(function, X.astype(dtype))


def test_a_grid_follows_the_shape_of_each_call_and_pickles():
    kernel = tw.kernel(vignette, strict=True)
    kernel(X)
    for image in (X, X.T):
        np.testing.assert_allclose(kernel(image), vignette(image), 1e-14)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))(X), kernel(X))


def test_a_directive_is_refused_by_name():
    with pytest.raises(tw.UnsupportedError, match=r"np\.r_ takes no directive, such as '1'"):
        tw.kernel(lambda x: np.r_["1", x, x], strict=True)(X)
