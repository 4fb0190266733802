"""The passes over a row, as one loop, give the bits that they give in turn."""

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits
from tests.schedule.programs import as_graph, program_of
from tilewise.ir.loops import leaves

ALONG = {"axis": -1, "keepdims": True}


def written_out(x, gain):
    centred = x - x.mean(**ALONG)
    return centred / np.sqrt((centred * centred).mean(**ALONG) + 1e-5) * gain


def with_statistics(x, gain):
    total = x + gain
    scale = 1 / np.sqrt((total * total).mean(**ALONG))
    return total, scale, total * scale


def quantized(x, gain):
    step = abs(x * gain).max(**ALONG) / 127
    return np.rint(x * gain / step).astype(np.int8), step


FUNCTIONS = {
    "written out": written_out,
    "with statistics": with_statistics,
    "quantized": quantized,
    "softmax": lambda x, gain: tw.softmax(x * gain),
    "layer_norm": lambda x, gain: tw.layer_norm(x, weight=gain),
    "a rare path": lambda x, gain: np.sin(x * gain) - x.sum(**ALONG),
    "a truth for each row": lambda x, gain: np.where((x > 3).any(**ALONG), x, gain),
    "positions": lambda x, gain: np.arange(x.shape[-1]) == x.argmax(**ALONG),
}


def is_pipelined(function, *arguments, **options):
    loops = leaves(program_of(function, *arguments, **options).body)
    return any(getattr(loop, "is_pipelined", False) for loop in loops)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_last_tile_of_any_length(name):
    rng, function = np.random.default_rng(0), FUNCTIONS[name]
    x, gain = rng.standard_normal((530, 777), "f4"), rng.standard_normal(777, "f4")
    if name == "a rare path":
        x[::7, ::100] = 1e30
    kernel = as_graph(function)
    assert is_pipelined(function, x, gain)
    assert not is_pipelined(function, x[:53], gain)
    parts = [as_tuple(kernel(x[start : start + 53], gain)) for start in range(0, 530, 53)]
    wanted = list(map(np.concatenate, zip(*parts, strict=True)))
    for rows in (*range(511, 520), 530):
        for found, whole in zip(as_tuple(kernel(x[:rows], gain)), wanted, strict=True):
            assert_same_bits(found, whole[:rows])


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_rows_of_several_axes_with_gaps(dtype):
    x = np.random.default_rng(1).standard_normal((2, 300, 600)).astype(dtype)[..., 3:-4]
    gain, kernel = np.ones(593, dtype), as_graph(written_out)
    assert is_pipelined(written_out, x, gain)
    wanted = np.concatenate([kernel(part, gain) for part in np.split(x, 30, axis=1)], axis=1)
    assert_same_bits(kernel(x, gain), wanted)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.sum(**ALONG)[::-1],
        lambda x: x[1:] - x.sum(**ALONG)[:-1],
        lambda x: x - x.sum(-1),
        lambda x: (x * x)[:, ::-1] - (x * x).sum(**ALONG),
    ],
)
def test_a_row_that_needs_other_rows(function):
    x = np.random.default_rng(2).integers(-9, 9, (512, 512)).astype("f4")
    assert np.array_equal(as_graph(function)(x), function(x))


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_in_place(shift):
    def centred(x):
        return x - x.max(**ALONG)

    memory = np.random.default_rng(3).standard_normal((514, 512), "f4")
    x, out = memory[1:-1], memory[1 + shift :][:512]
    wanted = centred(x)
    assert np.array_equal(as_graph(centred)(x, out=out), wanted)
