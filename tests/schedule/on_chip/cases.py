"""Random kernels with their arguments, and other things that the tiling tests share."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import tilewise as tw

FLOATS = [np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]

# Native ops and arithmetic, for which the tile simulator owes the CPU's bits.
_RECIPES = [
    lambda a, b, c: a + b,
    lambda a, b, c: a - b,
    lambda a, b, c: a * b,
    lambda a, b, c: a / b,
    lambda a, b, c: 1.5 - a,
    lambda a, b, c: a * 0.1,
    lambda a, b, c: a**2,
    lambda a, b, c: tw.fma(a, b, c),
    lambda a, b, c: tw.maximum(a, b),
    lambda a, b, c: tw.where(a < b, c, a),
    lambda a, b, c: tw.where(tw.isfinite(a), b, 0.25),
    lambda a, b, c: tw.exp(a),
    lambda a, b, c: tw.sin(a),
    lambda a, b, c: tw.asin(a),
    lambda a, b, c: tw.sqrt(abs(a)),
    lambda a, b, c: tw.floor(a),
    lambda a, b, c: tw.hub(a),
    lambda a, b, c: tw.duplicate(a),
    lambda a, b, c: tw.cast(a, "float16"),
    lambda a, b, c: tw.cast(tw.cast(a, "int8"), "float32"),
]


def dummy(shape, dtype="float32"):
    """An array that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def random_array(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def unary_kernel(name):
    return tw.kernel(lambda x: getattr(tw, name)(x))


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@st.composite
def kernels(draw, most_ops):
    picks = st.tuples(st.sampled_from(_RECIPES), *[st.integers(0, 99)] * 3)
    steps = draw(st.lists(picks, min_size=1, max_size=most_ops))
    extra_outputs = draw(st.lists(st.integers(0, 99), max_size=2))

    def function(*arguments):
        values = list(arguments)
        for recipe, *places in steps:
            values.append(recipe(*(values[-1 - place % len(values)] for place in places)))
        everything = sum(arguments[1:], arguments[0] * values[-1])
        return everything, *(values[place % len(values)] for place in extra_outputs)

    return tw.kernel(function)


@st.composite
def jobs(draw, most_ops=10):
    """(kernel, arguments, options of plan). The first argument has the whole shape."""
    shape = (*draw(st.lists(st.integers(1, 4), max_size=4)), draw(st.integers(1, 40)))
    arguments = []
    for place in range(draw(st.integers(1, 3))):
        own = shape[draw(st.integers(0, len(shape))) :] if place else shape
        own = [size if place == 0 or draw(st.booleans()) else 1 for size in own]
        arguments.append(random_array(own, draw(st.sampled_from(FLOATS)), seed=place))
    tiles = st.tuples(*(st.integers(-(-size // 3), size + 2) for size in shape))
    options = {
        "target": draw(st.sampled_from(["ascend-a2", "one-core", "one-core"])),
        "tile": draw(st.none() | tiles),
        "memory": draw(st.none() | st.integers(2_000, 20_000)),
        "memory_level": draw(st.sampled_from([None, 0, 1, 2])),
    }
    return draw(kernels(most_ops)), arguments, options
