"""Functions as people write them, with one line added."""

import dataclasses
import math

import numpy as np
import pytest
from scipy import special

from benchmarks.jobs import JOBS

RNG = np.random.default_rng(0)
GRID = RNG.random((20, 30))


@pytest.mark.parametrize("name", JOBS)
def test_the_benchmarks_jobs(name, assert_as_numpy):
    function, arguments, inplace = JOBS[name]
    # Between opposite points of the globe, arcsin magnifies a rounding some hundred times.
    rtol = 1e-13 if name == "haversine" else None
    arguments = arguments(np.random.default_rng(0), 2**16)
    assert_as_numpy(function, *arguments, inplace=inplace, rtol=rtol)


def game_of_life(board):
    neighbours = sum(
        np.roll(np.roll(board, i, 0), j, 1) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j
    )
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(board.dtype)


def mandelbrot(real, imaginary, steps):
    x = y = np.zeros_like(real + imaginary)
    count = np.zeros(x.shape, dtype=int)
    for _ in range(steps):
        inside = x * x + y * y < 4
        x, y = np.where(inside, x * x - y * y + real, x), np.where(inside, 2 * x * y + imaginary, y)
        count += inside
    return count


def box_overlaps(a, b):
    corner = np.maximum(a[:, None, :2], b[None, :, :2])
    sides = np.clip(np.minimum(a[:, None, 2:], b[None, :, 2:]) - corner, a_min=0, a_max=None)
    shared = sides[..., 0] * sides[..., 1]
    areas = [np.prod(it[:, 2:] - it[:, :2], axis=1) for it in (a, b)]
    return shared / (areas[0][:, np.newaxis] + areas[1] - shared)


def srgb_to_luminance(image):
    rgb = np.asarray(image, dtype=np.float64) / 255
    linear = np.empty_like(rgb)
    dark = rgb <= 0.04045
    linear[dark] = rgb[dark] / 12.92
    linear[~dark] = ((rgb[~dark] + 0.055) / 1.055) ** 2.4
    return (linear * np.array([0.2126, 0.7152, 0.0722])).sum(axis=-1)


def gravity(position, mass, softening=0.1):
    offset = position[None, :, :] - position[:, None, :]
    cubed = (np.linalg.norm(offset, axis=-1) ** 2 + softening**2) ** -1.5
    return np.sum(offset * (mass * cubed)[..., None], axis=1)


def dew_point(celsius, humidity, unit="K"):
    a, b = (17.62, 243.12)
    gamma = np.log(humidity) + a * celsius / (b + celsius)
    result = b * gamma / (a - gamma)
    if unit == "K":
        result += 273.15
    return result


def decibels(power, top=80.0, reference=None):
    level = 10.0 * np.log10(np.maximum(1e-10, power))
    level -= 10.0 * math.log10(reference) if reference is not None else level.max()
    return level if top is None else np.maximum(level, level.max() - top)


def hillshade(height, azimuth, altitude):
    dx, dy = np.gradient(height)
    slope = np.pi / 2 - np.arctan(np.hypot(dx, dy))
    sun, turn = math.radians(altitude), np.deg2rad(azimuth) - np.arctan2(-dx, dy)
    return 255 * (np.sin(sun) * np.sin(slope) + np.cos(sun) * np.cos(slope) * np.cos(turn) + 1) / 2


def beta_binomial(k, n, a, b):
    ways = special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)

    def log_beta(p, q):
        return special.gammaln(p) + special.gammaln(q) - special.gammaln(p + q)

    return ways + log_beta(k + a, n - k + b) - log_beta(a, b)


def quaternion_product(p, q):
    w1, x1, y1, z1 = p.T
    w2, x2, y2, z2 = np.moveaxis(q, -1, 0)
    real = w1 * w2 - x1 * x2 - y1 * y2 - z1 * z2
    return np.stack([real, w1 * x2 + x1 * w2 + y1 * z2 - z1 * y2], axis=-1)


def discounted_cash(flows, rate):
    years = np.arange(flows.shape[-1])
    return (flows / (1 + rate) ** years).sum(-1)


def mix_bits(key):
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (key ^ (key >> 27)) % 1000


@dataclasses.dataclass
class Fluid:
    viscosity: float
    periodic: bool


def diffuse(u, fluid):
    padded = np.pad(u, 1, mode="wrap" if fluid.periodic else "edge")
    around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return u + fluid.viscosity * (around - 4 * u)


def pool(image, size):
    height, width = image.shape
    return image.reshape(height // size, size, width // size, size).max(axis=(1, 3))


def rotation(angle, points):
    turned = np.empty((len(points), 3))
    turned[:, 0] = np.cos(angle) * points[:, 0] - np.sin(angle) * points[:, 1]
    turned[:, 1] = np.sin(angle) * points[:, 0] + np.cos(angle) * points[:, 1]
    turned[:, 2] = 1
    return turned


def boxes(count):
    return np.sort(RNG.random((count, 2, 2)), 1).reshape(-1, 4)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (game_of_life, [(GRID < 0.4).astype(np.uint8)]),
        (mandelbrot, [np.linspace(-2, 1, 30), np.linspace(-1, 1, 20)[:, None], 12]),
        (box_overlaps, [boxes(7), boxes(9)]),
        (srgb_to_luminance, [RNG.integers(0, 60, (9, 8, 3), np.uint8)]),
        (gravity, [RNG.random((25, 3)), RNG.random(25)]),
        (dew_point, [GRID.astype("f4") * 30, GRID[0].astype("f4"), "K"]),
        (decibels, [GRID**9, 40.0, 2.0]),
        (decibels, [GRID.astype("f4"), None]),
        (hillshade, [GRID, 315, 45]),
        (beta_binomial, [np.arange(11), 10, 2.0, 3.5]),
        (quaternion_product, [GRID[:, :4], GRID[:, 4:8]]),
        (discounted_cash, [GRID, 0.03]),
        (mix_bits, [np.arange(50, dtype=np.uint64)]),
        (diffuse, [GRID, Fluid(0.1, True)]),
        (rotation, [0.3, GRID]),
        (pool, [GRID, 5]),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_other_fields(function, arguments, assert_as_numpy):
    assert_as_numpy(function, *arguments)
