"""Kernels with reductions, slices and joins, each a NumPy function of two arrays of one shape."""

import numpy as np

from tests.schedule.on_chip.cases import as_tuple


def halves(x):
    return np.split(x, 2, axis=-1)


def rotated(x):
    first, second = halves(x)
    return np.concatenate([-second, first], -1)


def interleaved(x, y):
    even, odd = x[..., ::2], x[..., 1::2]
    return np.stack([even * y[..., ::2] - odd, odd + even], -1).reshape(x.shape)


def normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def normed_often(x, y):
    for _ in range(7):
        x = normed(np.sin(x) + y)
    return x


def updated(x, y):
    z = x * 2
    z[1:3, ..., 2:5] = y[:2, ..., :3]
    return z


# PyPTO can express these too.
PLAIN = {
    "sum of rows": lambda x, y: (x * y).sum(-1),
    "sum of columns": lambda x, y: x.sum(0),
    "sum of all": lambda x, y: (x * x).sum(),
    "rows and columns": lambda x, y: (normed(x), (normed(x) * y).sum(0)),
    "rows, then columns": lambda x, y: normed(x) - normed(x).mean(0),
    "sum of a broadcast": lambda x, y: np.broadcast_to(x[..., :1], x.shape).sum(-1),
    "product": lambda x, y: (1 + x / 100).prod(-1),
    "extremes": lambda x, y: (x.max(-1), y.min(0), x.max()),
    "moments": lambda x, y: (x.var(-1), y.std(0, ddof=1), x.mean((0, -1))),
    "places": lambda x, y: (x.argmax(-1), y.argmin(0), x.argmax()),
    "counts": lambda x, y: ((x > 0).sum(-1), (x > 2).any(0), (x > -2).all(-1)),
    "softmax of columns": lambda x, y: np.exp(x) / np.exp(x).sum(0),
    "norm, then halves": lambda x, y: normed(x) * y + rotated(normed(x)),
    "norm, then pairs": lambda x, y: (interleaved(normed(x), y), x - x.max(-1, keepdims=True)),
    "products": lambda x, y: (x @ y[(0,) * (y.ndim - 1)], (x * y).sum(-1)),
    "triangle": lambda x, y: np.tril(x, 1),
    "steps": lambda x, y: np.where(np.arange(9, 9 - 2 * x.shape[-1], -2) < 0, x, y),
    "norms in a chain": normed_often,
    "halves": lambda x, y: halves(x)[0] * halves(y)[1],
    "differences": lambda x, y: x[1:, ..., 1:] - y[:-1, ..., :-1],
    "one row": lambda x, y: x[2] + y,
    "rotate half": lambda x, y: x * y + rotated(x),
    "interleaved": interleaved,
    "uneven join": lambda x, y: np.concatenate([x[..., :3], y * 2, x], -1),
    "sum of a join": lambda x, y: np.concatenate([x, y * 2], -1).sum(-1),
    "padded": lambda x, y: np.pad(x, 1),
    "update": updated,
    "groups": lambda x, y: normed(x.reshape(x.shape[0], 2, -1)).reshape(x.shape) + y,
    "indices": lambda x, y: np.where(np.arange(x.shape[-1], dtype=np.int32) < 5, x, y),
}
TURNED = {
    "transposed": lambda x, y: x.T * 2,
    "reversed": lambda x, y: x[..., ::-1] + y,
    "sum of a transpose": lambda x, y: (x.T * y.T).sum(-1),
    "reversed norm": lambda x, y: normed(x)[::-1] + x.sum(-1, keepdims=True),
}


def in_float64(function, arguments):
    wide = [own.astype(float) if own.dtype.kind == "f" else own for own in arguments]
    return as_tuple(function(*wide))


def assert_close(results, expected):
    """Within a few roundings of the result's dtype. A code may fall on the other side of a tie."""
    for actual, wanted in zip(as_tuple(results), expected, strict=True):
        assert actual.shape == np.shape(wanted)
        if actual.dtype == np.int8:
            assert np.abs(actual.astype(int) - wanted).max() <= 1
            assert (actual != wanted).mean() < 1e-3
        elif actual.dtype.kind in "ib":
            np.testing.assert_array_equal(actual, wanted)
        else:
            error = 1e-3 if actual.itemsize == 2 else 4e-6
            np.testing.assert_allclose(actual, wanted, error, error * np.abs(wanted).max())
