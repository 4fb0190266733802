"""Functions that users bring, in plain NumPy and SciPy, with arguments in the dtypes that they use.

The formulas are the textbook ones. `np` and `special` are looked up at each call, so that another
library's namespaces can stand in for them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

_Random = np.random.Generator


class Job(NamedTuple):
    function: Callable[..., Any]
    # (a generator, about how many elements)
    arguments: Callable[[_Random, int], Sequence[Any]]
    inplace: bool = False


def clip_and_combine(first: Any, second: Any, p: Any, q: Any, offset: Any) -> Any:
    return np.clip(first, 2, 10) * p + second * q + offset


def jacobi(grid: Any) -> Any:
    across = grid[1:-1, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    return 0.2 * (across + grid[2:, 1:-1] + grid[:-2, 1:-1])


def black_scholes(price: Any, strike: Any, years: Any, interest: Any, volatility: Any) -> Any:
    """The values of a European call and put."""
    deviation = volatility * np.sqrt(years)
    upper = (np.log(price / strike) + (interest + volatility * volatility / 2) * years) / deviation
    above = 0.5 + 0.5 * special.erf(upper * math.sqrt(0.5))
    below = 0.5 + 0.5 * special.erf((upper - deviation) * math.sqrt(0.5))
    discounted = strike * np.exp(-interest * years)
    call = price * above - discounted * below
    return call, call - price + discounted


def haversine(east: Any, north: Any, east_to: Any, north_to: Any) -> Any:
    """Kilometres between two points, each given as its longitude and latitude."""
    east, north = np.radians(east), np.radians(north)
    east_to, north_to = np.radians(east_to), np.radians(north_to)
    across = np.cos(north) * np.cos(north_to) * np.sin((east_to - east) / 2) ** 2
    return 2 * 6371.0 * np.arcsin(np.sqrt(np.sin((north_to - north) / 2) ** 2 + across))


def normal_likelihood(x: Any, mean: Any, deviation: Any) -> Any:
    z = (x - mean) / deviation
    return np.sum(-0.5 * z**2 - np.log(deviation) - 0.5 * np.log(2 * np.pi))


def poisson(count: Any, rate: Any) -> Any:
    return count * np.log(rate) - rate - special.gammaln(count + 1)


def linear(a: Any, b: Any) -> Any:
    return 2 * a + 3 * b


def trigonometric(a: Any, b: Any) -> Any:
    return 2 * a + (math.cos(3) + 5) * np.sinh(np.cos(b))


def power(a: Any, b: Any) -> Any:
    return a**2 + (b + 1) ** -2.5


def row_filter(n: Any, x: Any) -> Any:
    return (n % 10 < 4) | ((x**2 > 3) & ~(n * x < 2))


def tanh_gelu(x: Any) -> Any:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * np.power(x, 3.0))
    return 0.5 * x * (1.0 + np.tanh(inner))


def swiglu(gate: Any, x: Any) -> Any:
    return gate / (1 + np.exp(-gate)) * x


def rms_norm(x: Any, gain: Any) -> Any:
    return gain * (x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6))


def layer_norm(x: Any, gain: Any, shift: Any) -> Any:
    centred = x - np.mean(x, axis=-1, keepdims=True)
    variance = np.mean(centred * centred, axis=-1, keepdims=True)
    return centred / np.sqrt(variance + 1e-5) * gain + shift


def rotary(x: Any, cos: Any, sin: Any) -> Any:
    middle = x.shape[-1] // 2
    turned = np.concatenate((-x[..., middle:], x[..., :middle]), axis=-1)
    return x * cos + turned * sin


def softmax(scores: Any) -> Any:
    weights = np.exp(scores - np.max(scores, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


def causal_softmax(scores: Any, mask: Any) -> Any:
    return softmax(scores + mask)


def snake(x: Any, alpha: Any) -> Any:
    return x + np.sin(alpha * x) ** 2 / (alpha + 1e-9)


def adam(weights: Any, gradient: Any, mean: Any, square: Any, step: Any, rate: Any = 1e-3) -> Any:
    mean *= 0.9
    mean += (1 - 0.9) * gradient
    square *= 0.999
    square += (1 - 0.999) * gradient * gradient
    weights -= rate / (1 - 0.9**step) * mean / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return weights, mean, square


def image_gamma(image: Any, gamma: Any) -> Any:
    return np.clip(255 * (image / 255) ** gamma, 0, 255).astype(np.uint8)


def image_normalize(image: Any, mean: Any, deviation: Any) -> Any:
    return (image.astype(np.float32) / 255 - mean) / deviation


def _square(size: int) -> tuple[int, int]:
    return math.isqrt(size), math.isqrt(size)


def _singles(rng: _Random, size: int, *shapes: tuple[int, ...]) -> list[Any]:
    """A leading -1 takes up the rest of the size."""
    whole = ((size // math.prod(it[1:]), *it[1:]) if it[0] < 0 else it for it in shapes)
    return [rng.standard_normal(shape, np.float32) for shape in whole]


def _doubles(rng: _Random, size: int, *ranges: tuple[float, float]) -> list[Any]:
    return [rng.uniform(low, high, size) for low, high in ranges]


def _image(rng: _Random, size: int) -> Any:
    return rng.integers(0, 256, (*_square(size), 3), np.uint8)


_ROWS, _ROW, _SCORES, _UNIT = (-1, 1024), (1024,), (-1, 256, 256), (0, 1)
_CAUSAL = np.triu(np.full(_SCORES[1:], np.finfo(np.float32).min), 1)
_IMAGENET = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

JOBS = {
    job.function.__name__: job
    for job in (
        Job(
            clip_and_combine,
            lambda r, n: [*r.integers(0, 1000, (2, *_square(n))), *np.int64([4, 3, 9])],
        ),
        Job(jacobi, lambda r, n: [r.random(_square(n))]),
        Job(black_scholes, lambda r, n: [*_doubles(r, n, (10, 50), (10, 50), (1, 2)), 0.1, 0.2]),
        Job(haversine, lambda r, n: _doubles(r, n, *[(-180, 180), (-90, 90)] * 2)),
        Job(normal_likelihood, lambda r, n: [r.standard_normal(n), 0.1, 1.3]),
        Job(poisson, lambda r, n: [r.poisson(5, n).astype(float), r.uniform(1, 9, n)]),
        *(
            Job(it, lambda r, n: _doubles(r, n, _UNIT, _UNIT))
            for it in (linear, trigonometric, power)
        ),
        Job(row_filter, lambda r, n: [r.integers(0, 100, n, np.int32), r.uniform(0, 3, n)]),
        Job(tanh_gelu, lambda r, n: _singles(r, n, _ROWS)),
        Job(swiglu, lambda r, n: _singles(r, n, _ROWS, _ROWS)),
        Job(rms_norm, lambda r, n: _singles(r, n, _ROWS, _ROW)),
        Job(layer_norm, lambda r, n: _singles(r, n, _ROWS, _ROW, _ROW)),
        Job(rotary, lambda r, n: _singles(r, n, (-1, 256, 64), (256, 64), (256, 64))),
        Job(softmax, lambda r, n: _singles(r, n, _SCORES)),
        Job(causal_softmax, lambda r, n: [*_singles(r, n, _SCORES), _CAUSAL]),
        Job(
            snake,
            lambda r, n: [*_singles(r, n, (-1, 4096)), r.random((n // 4096, 1), np.float32) + 0.5],
        ),
        Job(
            adam,
            lambda r, n: [*_singles(r, n, (n,), (n,)), *np.zeros((2, n), np.float32), 3],
            inplace=True,
        ),
        Job(image_gamma, lambda r, n: [_image(r, n), 1 / 2.2]),
        Job(image_normalize, lambda r, n: [_image(r, n), *_IMAGENET]),
    )
}
