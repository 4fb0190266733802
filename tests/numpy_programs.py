"""Random NumPy programs that index, reshape, join and assign, and compute in between."""

import numpy as np

SCANS, GATHERS = ("cumsum", "accumulate"), ("take", "])]", "],)]")


def _index(rng, shape, new_axes=True):
    parts = []
    for size in shape:
        ends = [None, None, *range(-size - 1, size + 2)]
        start, stop = (ends[rng.integers(len(ends))] for _ in range(2))
        step = [None, None, None, -1, 2, 3, -2][rng.integers(7)]
        part = slice(start, stop, step)
        if not range(size)[part] and rng.random() < 0.9:
            part = slice(None, None, step)
        parts.append(int(rng.integers(-size, size)) if size and rng.random() < 0.15 else part)
    if rng.random() < 0.3:
        place = rng.integers(len(parts) + 1)
        parts[place : place + rng.integers(2)] = [...]
    if new_axes and rng.random() < 0.2:
        parts.insert(rng.integers(len(parts) + 1), None)
    return tuple(parts)


def _factors(rng, size):
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(int(rng.choice([n for n in range(1, 40) if size % n == 0])))
        size //= shape[-1]
    return (*shape, -1)


def _assigned(x, index, value):
    y = x.copy()
    y[index] = value
    return y


def _masked(x, mask):
    y = x.copy()
    y[mask] = x[mask] * 2
    return y


_DTYPES = ["?", "u1", "i2", "i4", "i8", "f4", "f8"]
# None of these rounds a small whole number.
_FUNCTIONS = """
    x.astype(DTYPE); np.clip(x, 0, y); x.clip(max=2); np.round(x, -1); np.fmax(x, y); x // 2; x % 3
    np.select([x > 1, y < 0], [x, y], 1); np.polyval([1, 0, 2], x); np.isclose(x, y); x * 2.0 - y
    np.full_like(x, 2, DTYPE) + y; np.nan_to_num(x); np.signbit(x); np.divmod(x, 3)[0]; x.argmax(0)
    np.heaviside(x, y); masked(x, x > 0); np.diff(x); x + np.arange(x.shape[-1])
    np.sign(x) * len(x); np.asarray(x, DTYPE); np.zeros(x.shape, DTYPE) + x; (x > y).any(-1)
    np.ldexp(x, 2); abs(x).min(0); np.vecdot(x[None], y); x + np.vdot(y, y)
    x[None] @ x[(0,) * (x.ndim - 1)]
    np.convolve(x.ravel(), y.ravel()[:3], "same"); np.where(x > 2, np.exp2(x.clip(0, 3) * 1.0), y)
"""


def _function(rng, x):
    text = rng.choice(_FUNCTIONS.strip().replace("\n", ";").split(";"))
    return text.strip().replace("DTYPE", repr(str(rng.choice(_DTYPES))))


def _step(rng, x):
    """Source text, in which `x` is the latest value and `y` any."""
    axis, other = (int(it) for it in rng.integers(-x.ndim, x.ndim, 2)) if x.ndim else (0, 0)
    index, order = _index(rng, x.shape), tuple(map(int, rng.permutation(x.ndim)))
    before = (slice(None),) * (axis % max(x.ndim, 1))
    mode = rng.choice(["constant", "edge", "wrap", "reflect", "symmetric"])
    choices = [
        *[f"x[{index}]"] * 3,
        f"x.transpose({order})",
        f"np.moveaxis(x, {axis}, {other})",
        f"np.flip(x, {axis}).T",
        *[f"x.reshape({_factors(rng, x.size)})"] * 2,
        f"np.concatenate([x[{(*before, slice(1, None))}], -x, x[{(*before, slice(1))}]], {axis})",
        f"np.concatenate([x, y], {axis})",
        f"np.stack([x, x * x], {axis})",
        f"np.roll(x, {rng.integers(-3, 4)}, {axis}) - x",
        f"x[{(*before, slice(1, None))}] - 2 * x[{(*before, slice(-1))}]",
        *[f"assigned(x, {index}, x[{index}] * 2 + 1)"] * 2,
        f"assigned(x, {index}, y.sum())",
        f"np.pad(x, (1, {rng.integers(2)}), '{mode}')",
        f"np.repeat(x, 2, {axis})",
        f"np.array_split(x, 2, {axis})[{rng.integers(2)}]",
        f"x[{(*before, f'HALF{axis}')}] * x.shape[{other}]".replace(
            f"'HALF{axis}'", f"slice(x.shape[{axis}] // 2, None)"
        ),
        f"x.sum({axis}, keepdims={rng.random() < 0.5})",
        f"x - x.max({axis}, keepdims=True)",
        f"np.cumsum(x, {axis}) - x",
        f"np.maximum.accumulate(x, {axis})",
        f"x[{(*before, [int(n) for n in rng.integers(-2, 2, 3)])}]",
        f"np.take(x, (y > 0).sum(-1) - 1, {axis}, mode='{rng.choice(['wrap', 'clip'])}')",
        f"np.take_along_axis(x * 2, (x > 0).argmax({axis}, keepdims=True) - 1, {axis})",
        "np.searchsorted(abs(y).cumsum(), x)",
        "x + y",
        f"np.tensordot(x, y.reshape(-1, y.shape[-1])[:2], ({axis}, 1))",
        f"np.einsum('...i,...j->j...', x, x[..., :{rng.integers(1, 4)}])",
        f"np.correlate(x.ravel(), y.ravel()[:4], '{rng.choice(['full', 'same', 'valid'])}')",
        "np.where(x > y, x, 1)",
    ]
    return choices[rng.integers(len(choices))]


def random_program(seed, shape=(4, 6, 10), steps=5, most=20_000, mixed=False, without=()):
    """A function, and its arguments: small whole numbers, so that no result is rounded.

    `mixed` brings in every dtype and NumPy's element-wise functions. No step has any of `without`.
    """
    rng = np.random.default_rng(seed)
    arrays = [
        rng.integers(-3, 4, it).astype(rng.choice(_DTYPES) if mixed else "f8")
        for it in (shape, shape[1:])
    ]
    values, lines = arrays[::-1], ["def program(v1, v0):"]
    names = {"np": np, "assigned": _assigned, "masked": _masked}
    while len(lines) <= steps:
        step = _function if mixed and len(lines) % 3 else _step
        text, other = step(rng, values[-1]), rng.integers(len(values))
        if any(word in text for word in without):
            continue
        try:
            value = np.asarray(eval(text, names | {"x": values[-1], "y": values[other]}))
        except (ValueError, IndexError, TypeError, OverflowError):
            continue
        if (
            value.size <= most
            and value.ndim <= 5
            and value.dtype != np.float16
            and abs(value.astype(float)).sum() < (2**22 if mixed else 1e15 / max(value.size, 1))
        ):
            lines.append(f"x, y = v{len(values) - 1}, v{other}; v{len(values)} = {text}")
            values.append(value)
    source = "\n    ".join([*lines, f"return v{len(values) - 1}, v{rng.integers(2, len(values))}"])
    exec(source, names)
    names["program"].source = source
    return names["program"], arrays
