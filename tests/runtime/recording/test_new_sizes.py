"""One script serves the sizes that it has not seen, and only those for which it is right."""

import math
import pickle
import re

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime.recording.calls.new_sizes import CALLS_FOR_OWN_SCRIPT

DATA = np.random.default_rng(0).random((80, 170))
TABLE = np.cos(DATA * 9)


def norm(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + 1e-6)


def rotary_in_halves(x):
    half = x.shape[-1] // 2
    first, second, cos = x[..., :half], x[..., half:], TABLE[: len(x), :half]
    return np.concatenate([first * cos - second, second * cos + first], -1)


def rotary_in_pairs(x):
    rows, width = x.shape
    even, odd, cos = x[..., ::2], x[..., 1::2], TABLE[:rows, : width // 2]
    return np.stack([even * cos - odd, odd * cos + even], -1).reshape(x.shape)


def filled_in_steps(x):
    out = np.empty_like(x)
    out[..., 0::2] = np.sin(x[..., 1::2])
    out[..., 1::2] = x[..., 0::2] + 1
    return out


def halves_of_a_temporary(x):
    y = np.exp(x)
    half = y.shape[-1] // 2
    return y[..., :half] * y[..., -half:]


def heads(x):
    y = (x + 1).reshape(len(x), 2, -1)
    return (y / y.max(-1, keepdims=True)).reshape(x.shape) / math.sqrt(x.size)


def positions(x):
    return x * np.arange(x.shape[1]) + np.ones(x.shape) + np.linspace(0, 1, len(x))[:, None]


def stencil(x):
    return x[1:] - 2 * x[:-1]


def updates(x):
    x[1:-1] += x[2:] * 2
    x[0] = 1
    x[:, -1] = x[:, -2]
    x[: len(x) // 2] *= 2
    return x


def steps_in_numpy(x):
    y = np.tanh(x * 2) @ TABLE.T[: x.shape[1], :5]
    return np.sort(y * 2 + 1, 0) * 3 + np.abs(np.fft.rfft(x * 2 + 1)).max()


def masked(x):
    y = x * 2
    y[y > 1] = 0
    return y + x[x > 0.3].sum()


def shifted(x):
    return np.pad(x, 1, "edge")[2:, 1:-1] + np.roll(x, len(x) // 2, 0) + x[len(x) // 2, -1]


def gated(x):
    assert x.shape[-1] % 2 == 0
    value, gate = np.split(x * 2, 2, -1)
    return (value * np.tanh(gate)).T


ON_TENSORS = [norm, filled_in_steps, halves_of_a_temporary, heads, stencil, updates, gated]
FUNCTIONS = [
    *ON_TENSORS,
    *(rotary_in_halves, rotary_in_pairs, positions, steps_in_numpy, masked, shifted),
]
ARGUMENTS = {
    "rows": lambda data, n: data[:n, :16].copy(),
    "last axis": lambda data, n: data[:9, : 2 * n].copy(),
    "gaps": lambda data, n: data.copy()[:n, : 2 * n + 2],
    "columns first": lambda data, n: data[:n, : 2 * n + 2].copy("F"),
}


@pytest.mark.parametrize("make", ARGUMENTS.values(), ids=ARGUMENTS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_few_recordings_serve_every_size(function, make, recordings):
    kernel = tw.kernel(function)
    for size in range(20, 50):
        found, wanted = kernel(make(DATA, size)), function(make(DATA, size))
        np.testing.assert_allclose(found, wanted, 1e-12, 1e-14, strict=True)
        assert found.strides == wanted.strides
    assert len(recordings) <= 4


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_new_size_has_the_bits_of_a_first_call(function, dtype):
    kernel, data = tw.kernel(function), DATA.astype(dtype)
    for size in (70, 60, 50, 4, 11, 80):
        found = kernel(ARGUMENTS["gaps"](data, size))
        wanted = tw.kernel(function)(ARGUMENTS["gaps"](data, size))
        assert (found.tobytes(), found.strides) == (wanted.tobytes(), wanted.strides)


@pytest.mark.parametrize("make", ARGUMENTS.values(), ids=ARGUMENTS)
@pytest.mark.parametrize("function", ON_TENSORS)
def test_tensors_of_new_sizes(function, make, recordings):
    torch = pytest.importorskip("torch")
    kernel = tw.kernel(function)
    for size in range(20, 36):
        found = kernel(torch.from_numpy(make(DATA, size)))
        np.testing.assert_allclose(found.numpy(), function(make(DATA, size)), 1e-12, strict=True)
    assert len(recordings) <= 4


def test_gradients_and_batches_at_new_sizes():
    torch = pytest.importorskip("torch")

    def function(x):
        half = x.shape[-1] // 2
        return ((x * x)[..., :half] * x[..., -half:]).reshape(half, len(x))

    kernel = tw.kernel(function)
    for size in range(4, 9):
        x = torch.rand(size, 2 * size, dtype=torch.float64, requires_grad=True)
        ours, theirs = (torch.autograd.grad(run(x).sin().sum(), x) for run in (kernel, function))
        torch.testing.assert_close(ours, theirs)
        batch = torch.rand(3, size, 2 * size, dtype=torch.float64)
        torch.testing.assert_close(torch.vmap(kernel)(batch), torch.vmap(function)(batch))


def test_an_index_that_is_an_argument_may_vary(recordings):
    def step(cache, x, position):
        cache[position : position + len(x)] = x * TABLE[position, :4]
        return (cache[: position + 1] * 2)[-position:].sum(0)

    kernel, ours, theirs = tw.kernel(step), np.zeros((60, 4)), np.zeros((60, 4))
    for position in range(5, 50):
        x = DATA[position : position + 1, :4]
        np.testing.assert_allclose(kernel(ours, x, position), step(theirs, x, position))
    assert (ours == theirs).all() and len(recordings) <= 3


@pytest.mark.parametrize(
    ("draw", "most"),
    [
        (lambda rng, x: rng.random(x.shape), 3),
        (lambda rng, x: rng.normal(0, 2, size=len(x)), 3),
        (lambda rng, x: rng.integers(len(x)), 20),
        (lambda rng, x: rng.integers(0, len(x), len(x)), 20),
    ],
)
def test_random_numbers_are_drawn_at_each_size(draw, most, recordings):
    def noisy(x, rng):
        return x * 2 + draw(rng, x)

    kernel, ours, theirs = tw.kernel(noisy), np.random.default_rng(0), np.random.default_rng(0)
    for size in range(10, 30):
        x = DATA[0, :size]
        np.testing.assert_array_equal(kernel(x, ours), noisy(x, theirs), strict=True)
    assert len(recordings) <= most


def branching(x):
    return x * 2 + 1 if len(x) > 10 else x * 3 - 1


def looping(x):
    for _ in range(len(x) // 4):
        x = x * 2 + 1
    return x


def overlapping(x):
    head, tail = x[:6], x[-6:]
    head += 1
    return tail * 2 + 1


def reshaped_part(x):
    y = np.stack([x, x + 1])[:, :8].reshape(-1)
    y[1] = 0
    return y


def unused_step(x):
    _ = x[:9] + x[-7:]
    return x * 2 + 1


def shrinking_target(x):
    y = x[:-5] * 2
    y += x[:1] + x[5:9]
    return y


@pytest.mark.parametrize(
    "function",
    [
        *(branching, looping, overlapping, reshaped_part, unused_step, shrinking_target),
        *(lambda x: (x * 2)[7] + x[-9], lambda x: (x + 1).reshape(4, -1) * 2),
        *(lambda x: (x[5:] * 2).max(), lambda x: (x * 2 + 1) @ TABLE[: min(len(x), 12)]),
        lambda x: x.sum() + np.zeros(len(x) - 6),
    ],
)
@pytest.mark.parametrize("first", [(16, 20), (7, 6), (9, 6), (12, 8)])
def test_what_a_size_decides_is_decided_at_each_size(function, first):
    kernel = tw.kernel(function)
    for size in (*first, *range(21)):
        ours, theirs = np.arange(float(size)), np.arange(float(size))
        try:
            wanted = function(theirs)
        except (ValueError, IndexError) as error:
            with pytest.raises(type(error), match=re.escape(str(error))):
                kernel(ours)
        else:
            np.testing.assert_allclose(kernel(ours), wanted, 1e-12, 1e-12, strict=True)
        assert (ours == theirs).all()


@pytest.mark.parametrize("order", "CF")
def test_an_empty_part_has_a_say_in_the_order_in_memory(order):
    def function(x):
        return np.vstack(np.array_split(x * 2, 3)[::-1])

    kernel = tw.kernel(function)
    for width in (5, 6, 7):
        x = np.ones((2, width), order=order)
        assert kernel(x).strides == function(x).strides


def test_a_frequent_size_gets_a_script_of_its_own(recordings):
    kernel = tw.kernel(stencil)
    for size in (10, 11, *[12] * 3 * CALLS_FOR_OWN_SCRIPT):
        kernel(DATA[0, :size])
    assert [run.recorder.sizes.are_general for run in recordings] == [False, True, False]


def test_a_plain_call_at_one_size_leaves_the_others_to_be_fused(recordings):
    log = []
    kernel = tw.kernel(lambda x: log.append(1) or np.sin(x) * np.exp(x) + x)
    for size in (10, 11, 11, 11, 2**18):
        kernel(np.ones(size))
    assert recordings[-1].recorder.ledger.is_large


def test_a_pickle_knows_the_sizes_that_were_only_replayed(recordings):
    kernel = tw.kernel(branching)
    for size in (20, 21, 22):
        kernel(np.ones(size))
    assert len(recordings) == 2
    assert pickle.loads(pickle.dumps(kernel))(np.ones(22)).tolist() == [3] * 22
