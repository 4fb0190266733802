"""The jobs on each peer. JAX and torch.compile trace the very functions; the others need help."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numba
import numexpr
import numpy as np
import torch

from benchmarks import jobs
from benchmarks.jobs import Job

Run = Callable[[], Any]


def _with(function: Any, **names: Any) -> Any:
    """The function, and the other jobs that it calls, with some globals replaced."""
    space = vars(jobs) | names
    for name, it in vars(jobs).items():
        if isinstance(it, FunctionType):
            space[name] = FunctionType(it.__code__, space, name, it.__defaults__)
    return space[function.__name__]


def on_jax(job: Job, arguments: Sequence[Any]) -> Run:
    """An update in place is given its old arrays to write over."""
    import jax
    import jax.scipy.special

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_enable_x64", True)
    updated = (0, 2, 3) if job.inplace else ()
    function = _with(job.function, np=jax.numpy, special=jax.scipy.special)
    compiled = jax.jit(function, donate_argnums=updated)
    values = [jax.numpy.array(it) if isinstance(it, np.ndarray) else it for it in arguments]

    def run() -> Any:
        results = jax.block_until_ready(compiled(*values))
        for number, place in enumerate(updated):
            values[place] = results[number]
        return results

    return run


def on_inductor(job: Job, arguments: Sequence[Any]) -> Run:
    special = SimpleNamespace(
        erf=lambda x: torch.from_numpy(x).erf().numpy(),
        gammaln=lambda x: torch.from_numpy(x).lgamma().numpy(),
    )
    torch.compiler.reset()
    function = _with(job.function, special=special)
    return partial(torch.compile(function, dynamic=False, fullgraph=True), *arguments)


# On the arguments a, b, c and so on. numexpr has no erf, lgamma, slices or bytes.
_TEXTS = {
    "clip_and_combine": "where(a < 2, 2, where(a > 10, 10, a)) * c + b * d + e",
    "haversine": "12742 * arcsin(sqrt(sin((d - b) * k / 2)**2"
    " + cos(b * k) * cos(d * k) * sin((c - a) * k / 2)**2))",
    "normal_likelihood": "sum(-0.5 * ((a - b) / c)**2 - log(c) - 0.9189385332046727)",
    "linear": "2 * a + 3 * b",
    "trigonometric": f"2 * a + {math.cos(3) + 5} * sinh(cos(b))",
    "power": "a**2 + (b + 1)**-2.5",
    "row_filter": "(a % 10 < 4) | ((b**2 > 3) & ~(a * b < 2))",
    "tanh_gelu": "a / 2 * (1 + tanh(slope * (a + bend * a**3)))",
    "swiglu": "a / (1 + exp(-a)) * b",
    "snake": "a + sin(b * a)**2 / b",
}
_CONSTANTS = {"k": math.pi / 180, "slope": np.float32(0.7978845608), "bend": np.float32(0.044715)}


def on_numexpr(job: Job, arguments: Sequence[Any]) -> Run | None:
    named = dict(zip("abcde", arguments, strict=False)) | _CONSTANTS
    text = _TEXTS.get(job.function.__name__)
    return partial(numexpr.evaluate, text, named) if text else None


# Numba fuses a formula of whole arrays by itself. What it can't take, or fuse, is written as loops.


def _clip_and_combine(first: Any, second: Any, p: Any, q: Any, offset: Any) -> Any:
    return np.minimum(np.maximum(first, 2), 10) * p + second * q + offset


def _normal_likelihood(x: Any, mean: Any, deviation: Any) -> Any:
    total, constant = 0.0, np.log(deviation) + 0.5 * np.log(2 * np.pi)
    for place in numba.prange(x.size):
        total += -0.5 * ((x[place] - mean) / deviation) ** 2 - constant
    return total


def _rms_norm(x: Any, gain: Any) -> Any:
    y = np.empty_like(x)
    for row in numba.prange(len(x)):
        total = np.float32(0)
        for column in range(gain.size):
            total += x[row, column] ** 2
        scale = np.float32(1 / np.sqrt(total / gain.size + 1e-6))
        for column in range(gain.size):
            y[row, column] = x[row, column] * scale * gain[column]
    return y


def _layer_norm(x: Any, gain: Any, shift: Any) -> Any:
    y = np.empty_like(x)
    for row in numba.prange(len(x)):
        total = squares = np.float32(0)
        for column in range(gain.size):
            total += x[row, column]
        mean = np.float32(total / gain.size)
        for column in range(gain.size):
            squares += (x[row, column] - mean) ** 2
        scale = np.float32(1 / np.sqrt(squares / gain.size + 1e-5))
        for column in range(gain.size):
            y[row, column] = (x[row, column] - mean) * scale * gain[column] + shift[column]
    return y


def _rotary(x: Any, cos: Any, sin: Any) -> Any:
    y, middle = np.empty_like(x), x.shape[2] // 2
    for head in numba.prange(x.shape[0]):
        for row in range(x.shape[1]):
            for low in range(middle):
                high = low + middle
                a, b = x[head, row, low], x[head, row, high]
                y[head, row, low] = a * cos[row, low] - b * sin[row, low]
                y[head, row, high] = b * cos[row, high] + a * sin[row, high]
    return y


def _adam(weights: Any, gradient: Any, mean: Any, square: Any, step: Any) -> Any:
    single = np.float32
    rate, correction = single(1e-3 / (1 - 0.9**step)), single(1 - 0.999**step)
    for at in numba.prange(weights.size):
        mean[at] = single(0.9) * mean[at] + single(0.1) * gradient[at]
        square[at] = single(0.999) * square[at] + single(0.001) * gradient[at] ** 2
        weights[at] -= rate * mean[at] / (np.sqrt(square[at] / correction) + single(1e-8))
    return weights, mean, square


def _image_normalize(image: Any, mean: Any, deviation: Any) -> Any:
    pixels = image.reshape(-1, 3)
    y = np.empty(pixels.shape, np.float32)
    for at in numba.prange(len(pixels)):
        for channel in range(3):
            level = np.float32(pixels[at, channel]) / np.float32(255)
            y[at, channel] = (level - mean[channel]) / deviation[channel]
    return y.reshape(image.shape)


def on_numba(job: Job, arguments: Sequence[Any], fastmath: bool = True) -> Run | None:
    """Its exp takes one value at a time, so no softmax in it comes near the other peers'."""
    name = job.function.__name__
    if name.endswith("softmax"):
        return None
    special = type(math)("special")
    special.erf = numba.vectorize(lambda x: math.erf(x))
    special.gammaln = numba.vectorize(lambda x: math.lgamma(x))
    function = globals().get(f"_{name}") or _with(job.function, special=special)
    # Its parallel loops can't broadcast, as snake does.
    is_parallel = torch.get_num_threads() > 1 and name != "snake"
    options = {"fastmath": fastmath, "error_model": "numpy", "parallel": is_parallel}
    return partial(numba.njit(function, **options), *arguments)


PEERS: dict[str, Callable[[Job, Sequence[Any]], Run | None]] = {
    "NumPy": lambda job, arguments: partial(job.function, *arguments),
    "numexpr": on_numexpr,
    "Numba": on_numba,
    "Numba without fastmath": partial(on_numba, fastmath=False),
    "JAX": on_jax,
    "torch.compile": on_inductor,
}
