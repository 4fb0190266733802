"""Layouts that are staged by shuffles and transposes arrive whole, and in order."""

import ctypes
import mmap
import os

import numpy as np
import pytest

import tilewise as tw

DTYPES = ["uint8", "int16", "float32", "float64"]


def numbered(shape, dtype):
    return np.random.default_rng(0).integers(0, 127, shape).astype(dtype)


def assert_arrives(view, shape=None):
    out = np.zeros(shape or view.shape, view.dtype)
    tw.duplicate(view, out=out)
    np.testing.assert_array_equal(out, np.broadcast_to(view, out.shape))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 8, 9, 33, 3001])
def test_close_rows(dtype, rows):
    wide = numbered((rows, 4), dtype)
    flat = wide.ravel()
    for view in (wide[:, :3], wide[:, 2::-1], wide[::-1, ::2], flat[::2], flat[::3], flat[::-1]):
        assert_arrives(view)
    assert_arrives(numbered((rows, 1), dtype), (rows, 3))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (8, 8),
        (70, 11),
        (67, 512),
        (100, 1031),
        (131, 1500),
        (70, 5, 30),
        (3, 600),
        (67, 9000),
        (19, 4099),
    ],
)
def test_fortran_order_into_c_order(dtype, shape):
    assert_arrives(np.asfortranarray(numbered(shape, dtype)))


@pytest.mark.skipif(os.name == "nt", reason="needs mprotect")
@pytest.mark.parametrize("dtype", DTYPES)
def test_nothing_is_read_past_either_end_of_an_array(dtype):
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for guard in (0, 2 * page):
        address = ctypes.c_void_p(memory.ctypes.data + guard)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    flat = memory[page : 2 * page].view(dtype)
    flat[:] = numbered(flat.shape, dtype)
    wide = flat.reshape(-1, 4)
    for view in (flat[1:], flat[1::2], flat[::-1], flat[-1::-3], wide[:, 1:], wide[::-1, 2::-1]):
        assert_arrives(view)
    assert_arrives(flat.reshape(-1, 16).T)
    assert_arrives(flat[:, None], (flat.size, 3))
