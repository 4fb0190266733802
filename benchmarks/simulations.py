"""Whole programs in plain NumPy, as a scientist writes them, and idioms that such programs have."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Random = np.random.Generator


class Program(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[Random], tuple[Any, ...]]


# Fluid dynamics.


def cavity_flow(u: Any, v: Any, p: Any, steps: int, dt: float, h: float, nu: float) -> Any:
    """Flow under a moving lid, by projection: each step relaxes the pressure 30 times."""
    for _ in range(steps):
        du_dx, du_dy = u[1:-1, 2:] - u[1:-1, :-2], u[2:, 1:-1] - u[:-2, 1:-1]
        dv_dx, dv_dy = v[1:-1, 2:] - v[1:-1, :-2], v[2:, 1:-1] - v[:-2, 1:-1]
        source = (du_dx + dv_dy) * h / (2 * dt) - (du_dx**2 + 2 * du_dy * dv_dx + dv_dy**2) / 4
        for _ in range(30):
            p[1:-1, 1:-1] = (p[1:-1, 2:] + p[1:-1, :-2] + p[2:, 1:-1] + p[:-2, 1:-1] - source) / 4
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[:, 0] = p[:, 1]
            p[-1, :] = 0
        uc, vc = u[1:-1, 1:-1].copy(), v[1:-1, 1:-1].copy()
        u_diffusion = u[1:-1, 2:] + u[1:-1, :-2] + u[2:, 1:-1] + u[:-2, 1:-1] - 4 * uc
        v_diffusion = v[1:-1, 2:] + v[1:-1, :-2] + v[2:, 1:-1] + v[:-2, 1:-1] - 4 * vc
        u_transport = uc * du_dx + vc * du_dy + p[1:-1, 2:] - p[1:-1, :-2]
        v_transport = uc * dv_dx + vc * dv_dy + p[2:, 1:-1] - p[:-2, 1:-1]
        u[1:-1, 1:-1] = uc + dt * (nu * u_diffusion / h**2 - u_transport / (2 * h))
        v[1:-1, 1:-1] = vc + dt * (nu * v_diffusion / h**2 - v_transport / (2 * h))
        u[-1, :] = 1
    return u, v, p


def heat_3d(u: Any, steps: int) -> Any:
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] += 0.1 * (
            u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
            - 6 * u[1:-1, 1:-1, 1:-1]
        )  # fmt: skip
    return u


def waves(start: Any, speed: Any, steps: int) -> Any:
    """Leapfrog on three arrays that take turns, with a source that depends on the time."""
    old, now, new = start.copy(), start.copy(), np.zeros_like(start)
    for step in range(steps):
        middle = now[1:-1, 1:-1]
        curvature = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * middle
        new[1:-1, 1:-1] = 2 * middle - old[1:-1, 1:-1] + speed[1:-1, 1:-1] ** 2 * curvature
        new[20, 20] += np.sin(0.1 * step)
        old, now, new = now, new, old
    return now


def dam_break(depth: Any, end: float, dx: float) -> Any:
    """Shallow water by Rusanov's flux, with the longest stable time step."""
    h, q, t = depth.copy(), np.zeros_like(depth), 0.0
    while t < end:
        speed = np.abs(q / h) + np.sqrt(9.81 * h)
        dt = 0.9 * dx / speed.max()
        momentum = q * q / h + 0.5 * 9.81 * h * h
        local = np.maximum(speed[:-1], speed[1:])
        flux_h = 0.5 * (q[:-1] + q[1:] - local * (h[1:] - h[:-1]))
        flux_q = 0.5 * (momentum[:-1] + momentum[1:] - local * (q[1:] - q[:-1]))
        h[1:-1] -= dt / dx * (flux_h[1:] - flux_h[:-1])
        q[1:-1] -= dt / dx * (flux_q[1:] - flux_q[:-1])
        t += dt
    return h, q


def poisson(source: Any, tolerance: float) -> Any:
    """Jacobi's iteration for a screened Poisson equation, until it stands still."""
    u, change = np.zeros_like(source), 1.0
    while change > tolerance:
        old = u.copy()
        around = old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]
        u[1:-1, 1:-1] = (around + source[1:-1, 1:-1]) / 4.1
        change = np.abs(u - old).max()
    return u


def tridiagonal(lower: Any, diagonal: Any, upper: Any, right: Any) -> Any:
    """Thomas's algorithm down all the columns at once, as in an implicit step."""
    rows = len(right)
    c, x = np.empty_like(right), np.empty_like(right)
    c[0], x[0] = upper[0] / diagonal[0], right[0] / diagonal[0]
    for i in range(1, rows):
        pivot = diagonal[i] - lower[i] * c[i - 1]
        c[i] = upper[i] / pivot
        x[i] = (right[i] - lower[i] * x[i - 1]) / pivot
    for i in range(rows - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


# Statistics.


def mixture(x: Any, means: Any, tolerance: float) -> Any:
    """Expectation and maximization for a mixture of Gaussians."""
    weights, variances, previous = np.ones_like(means) / len(means), np.ones_like(means), -np.inf
    for _ in range(500):
        scales = weights / np.sqrt(2 * np.pi * variances)
        joint = scales[:, None] * np.exp(-0.5 * (x - means[:, None]) ** 2 / variances[:, None])
        total = joint.sum(axis=0)
        shares = joint / total
        counts = shares.sum(axis=1)
        weights, means = counts / len(x), (shares * x).sum(axis=1) / counts
        variances = (shares * (x - means[:, None]) ** 2).sum(axis=1) / counts
        likelihood = np.log(total).mean()
        if likelihood - previous < tolerance:
            break
        previous = likelihood
    return weights, means, variances


def heston_paths(noise: Any, other_noise: Any, dt: float) -> Any:
    """Monte Carlo prices under a stochastic volatility."""
    steps, paths = noise.shape
    prices, variance = np.empty((steps + 1, paths)), np.full(paths, 0.04)
    prices[0] = 100
    for t in range(steps):
        deviation = np.sqrt(variance * dt)
        prices[t + 1] = prices[t] * np.exp((0.03 - 0.5 * variance) * dt + deviation * noise[t])
        shock = -0.7 * noise[t] + 0.71 * other_noise[t]
        variance = np.maximum(variance + 1.5 * (0.04 - variance) * dt + 0.3 * deviation * shock, 0)
    return prices


def particle_filter(observations: Any, noise: Any, offsets: Any) -> Any:
    """With systematic resampling: a scan, a search and a gather in each step."""
    steps, count = noise.shape
    particles, estimates, ranks = np.zeros(count), np.empty(steps), np.arange(count)
    for t in range(steps):
        particles = 0.9 * particles + np.cos(particles) + noise[t]
        weights = np.exp(-0.5 * (observations[t] - particles) ** 2)
        weights = weights / weights.sum()
        estimates[t] = (weights * particles).sum()
        chosen = np.searchsorted(np.cumsum(weights), (ranks + offsets[t]) / count)
        particles = particles[np.minimum(chosen, count - 1)]
    return estimates


def hidden_markov(transitions: Any, emissions: Any) -> Any:
    """The forward algorithm, for the likelihoods of many sequences."""
    steps, sequences, states = emissions.shape
    belief, likelihood = np.ones((sequences, states)) / states, np.zeros(sequences)
    for t in range(steps):
        belief = (belief @ transitions) * emissions[t]
        total = belief.sum(axis=1)
        belief = belief / total[:, None]
        likelihood += np.log(total)
    return likelihood


# Signal processing.


def biquad(x: Any, b: Any, a: Any) -> Any:
    """A recursive filter along the first axis, on all channels."""
    y = np.zeros_like(x)
    for n in range(2, len(x)):
        y[n] = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2] - a[1] * y[n - 1] - a[2] * y[n - 2]
    return y


def denoise(image: Any, weight: float, steps: int) -> Any:
    """Total variation, by Chambolle's projection."""
    px, py, u = np.zeros_like(image), np.zeros_like(image), image.copy()
    for _ in range(steps):
        gx, gy = np.zeros_like(image), np.zeros_like(image)
        gx[:-1], gy[:, :-1] = u[1:] - u[:-1], u[:, 1:] - u[:, :-1]
        norm = 1 + 0.25 / weight * np.sqrt(gx**2 + gy**2)
        px, py = (px - 0.25 * gx) / norm, (py - 0.25 * gy) / norm
        u = image - px - py
        u[1:] += px[:-1]
        u[:, 1:] += py[:, :-1]
    return u


def compressor(signal: Any, taps: Any, levels: Any, gains: Any) -> Any:
    """A short filter, a moving level by running sums, and a gain from a table."""
    smooth = np.convolve(signal, taps)[len(taps) - 1 : len(signal)]
    energy = np.cumsum(smooth**2)
    level = 10 * np.log10((energy[256:] - energy[:-256]) / 256 + 1e-9)
    return smooth[256:] * 10 ** (np.interp(level, levels, gains) / 20)


# Optimization.


def logistic_regression(features: Any, labels: Any, steps: int) -> Any:
    """Gradient descent with momentum."""
    weights, velocity = np.zeros(features.shape[1]), np.zeros(features.shape[1])
    for _ in range(steps):
        errors = 1 / (1 + np.exp(-(features @ weights))) - labels
        gradient = errors @ features / len(labels) + 1e-3 * weights
        velocity = 0.9 * velocity - 0.5 * gradient
        weights = weights + velocity
    return weights


def conjugate_gradients(diagonal: Any, b: Any, tolerance: float) -> Any:
    """For a tridiagonal matrix that is never stored."""
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    norm = residual @ residual
    for _ in range(len(b)):
        product = diagonal * direction
        product[1:] -= direction[:-1]
        product[:-1] -= direction[1:]
        length = norm / (direction @ product)
        x += length * direction
        residual -= length * product
        new_norm = residual @ residual
        if np.sqrt(new_norm) < tolerance:
            break
        direction = residual + new_norm / norm * direction
        norm = new_norm
    return x


def kepler(mean_anomaly: Any, eccentricity: Any) -> Any:
    """Newton's method on many equations, until all have converged."""
    anomaly = mean_anomaly + 0.85 * eccentricity
    while True:
        error = anomaly - eccentricity * np.sin(anomaly) - mean_anomaly
        anomaly = anomaly - error / (1 - eccentricity * np.cos(anomaly))
        if np.abs(error).max() < 1e-10:
            return anomaly


def _clusters(random: Random) -> Any:
    return random.normal(random.choice([-2.0, 0.5, 3.0], 20_000), 0.8)


def _system(random: Random) -> tuple[Any, ...]:
    lower, upper, right = random.random((3, 500, 500))
    return lower, lower + upper + 1, upper, right


def _classes(random: Random) -> tuple[Any, ...]:
    features = random.normal(size=(10_000, 8))
    return features, 1.0 * (features @ random.normal(size=8) > random.normal(size=10_000)), 100


def _table(random: Random) -> tuple[Any, ...]:
    levels = np.linspace(-60, 10, 32)
    signal = random.normal(size=500_000) * np.sin(np.linspace(0, 40, 500_000))
    return signal, np.hanning(9) / 4, levels, np.minimum(-0.5 * (levels + 30), 0)


PROGRAMS = {
    program.function.__name__: program
    for program in (
        Program(cavity_flow, lambda _: (*np.zeros((3, 101, 101)), 20, 1e-4, 0.02, 0.1)),
        Program(heat_3d, lambda random: (random.random((48, 48, 48)), 50)),
        Program(waves, lambda random: (np.zeros((200, 200)), random.random((200, 200)) / 2, 200)),
        Program(dam_break, lambda _: (np.repeat([2.0, 1.0], 2000), 0.5, 0.01)),
        Program(poisson, lambda random: (random.random((128, 128)), 1e-5)),
        Program(tridiagonal, _system),
        Program(mixture, lambda random: (_clusters(random), np.array([-1.0, 0.0, 1.0]), 1e-7)),
        Program(heston_paths, lambda random: (*random.normal(size=(2, 250, 2000)), 1 / 250)),
        Program(
            particle_filter,
            lambda random: (
                random.normal(size=100),
                random.normal(size=(100, 5000)),
                random.random(100),
            ),
        ),
        Program(
            hidden_markov,
            lambda random: (random.dirichlet(np.ones(4), 4), random.random((300, 1000, 4))),
        ),
        Program(
            biquad,
            lambda random: (
                random.normal(size=(4000, 128)),
                np.array([0.2, 0.4, 0.2]),
                np.array([1, -0.4, 0.2]),
            ),
        ),
        Program(denoise, lambda random: (random.random((200, 200)), 0.1, 50)),
        Program(compressor, _table),
        Program(logistic_regression, _classes),
        Program(
            conjugate_gradients,
            lambda random: (2.001 + random.random(20_000) / 100, random.random(20_000), 1e-6),
        ),
        Program(kepler, lambda random: (random.random(50_000) * 3, random.random(50_000) * 0.95)),
    )
}


# Idioms.


def masked_math(x: Any) -> Any:
    y = x.copy()
    rare = x > 0.999
    y[rare] = np.exp(np.sin(x[rare])) ** 1.5
    return y


def sorted_interp(x: Any, knots: Any, values: Any) -> Any:
    return np.interp(x, knots, values)


def lorenz(state: Any) -> Any:
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def red_black(u: Any) -> None:
    u[1:-1:2, 1:-1:2] = (
        u[:-2:2, 1:-1:2] + u[2::2, 1:-1:2] + u[1:-1:2, :-2:2] + u[1:-1:2, 2::2]
    ) / 4
    u[2:-1:2, 2:-1:2] = (
        u[1:-2:2, 2:-1:2] + u[3::2, 2:-1:2] + u[2:-1:2, 1:-2:2] + u[2:-1:2, 3::2]
    ) / 4
    u[1:-1:2, 2:-1:2] = (
        u[:-2:2, 2:-1:2] + u[2::2, 2:-1:2] + u[1:-1:2, 1:-2:2] + u[1:-1:2, 3::2]
    ) / 4
    u[2:-1:2, 1:-1:2] = (
        u[1:-2:2, 1:-1:2] + u[3::2, 1:-1:2] + u[2:-1:2, :-2:2] + u[2:-1:2, 2::2]
    ) / 4


def boundaries(u: Any) -> None:
    u[0] = u[1]
    u[-1] = 0
    u[:, 0] = u[:, 1]
    u[:, -1] = 1


IDIOMS = {
    program.function.__name__: program
    for program in (
        Program(masked_math, lambda random: (random.random(1_000_000),)),
        Program(
            sorted_interp,
            lambda random: (
                np.linspace(0, 1, 10**6),
                np.sort(random.random(100)),
                random.random(100),
            ),
        ),
        Program(lorenz, lambda random: (random.random(3),)),
        Program(red_black, lambda random: (random.random((512, 512)),)),
        Program(boundaries, lambda random: (random.random((1000, 1000)),)),
    )
}
