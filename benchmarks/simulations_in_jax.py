"""The programs of `simulations.py` as JAX needs them: no updates in place, and its own loops."""

from typing import Any

import jax.numpy as jnp
from jax import lax

_INSIDE = jnp.s_[1:-1, 1:-1]


def _around(u: Any) -> Any:
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


def _differences(u: Any) -> tuple[Any, Any]:
    return u[1:-1, 2:] - u[1:-1, :-2], u[2:, 1:-1] - u[:-2, 1:-1]


def cavity_flow(u: Any, v: Any, p: Any, steps: int, dt: float, h: float, nu: float) -> Any:
    def step(_: Any, state: Any) -> Any:
        u, v, p = state
        (du_dx, du_dy), (dv_dx, dv_dy) = _differences(u), _differences(v)
        source = (du_dx + dv_dy) * h / (2 * dt) - (du_dx**2 + 2 * du_dy * dv_dx + dv_dy**2) / 4

        def relax(_: Any, p: Any) -> Any:
            p = p.at[_INSIDE].set((_around(p) - source) / 4)
            p = p.at[:, -1].set(p[:, -2])
            p = p.at[0].set(p[1])
            return p.at[:, 0].set(p[:, 1]).at[-1].set(0)

        p = lax.fori_loop(0, 30, relax, p)
        uc, vc, (dp_dx, dp_dy) = u[_INSIDE], v[_INSIDE], _differences(p)
        du = nu * (_around(u) - 4 * uc) / h**2 - (uc * du_dx + vc * du_dy + dp_dx) / (2 * h)
        dv = nu * (_around(v) - 4 * vc) / h**2 - (uc * dv_dx + vc * dv_dy + dp_dy) / (2 * h)
        return u.at[_INSIDE].set(uc + dt * du).at[-1].set(1), v.at[_INSIDE].set(vc + dt * dv), p

    return lax.fori_loop(0, steps, step, (u, v, p))


def heat_3d(u: Any, steps: int) -> Any:
    def step(_: Any, u: Any) -> Any:
        around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
        around += u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
        middle = u[1:-1, 1:-1, 1:-1]
        return u.at[1:-1, 1:-1, 1:-1].set(middle + 0.1 * (around - 6 * middle))

    return lax.fori_loop(0, steps, step, u)


def waves(start: Any, speed: Any, steps: int) -> Any:
    def step(number: Any, state: Any) -> Any:
        old, now = state
        middle = now[_INSIDE]
        new = 2 * middle - old[_INSIDE] + speed[_INSIDE] ** 2 * (_around(now) - 4 * middle)
        return now, old.at[_INSIDE].set(new).at[20, 20].add(jnp.sin(0.1 * number))

    return lax.fori_loop(0, steps, step, (start, start))[1]


def dam_break(depth: Any, end: float, dx: float) -> Any:
    def step(state: Any) -> Any:
        h, q, t = state
        speed = jnp.abs(q / h) + jnp.sqrt(9.81 * h)
        dt = 0.9 * dx / speed.max()
        momentum = q * q / h + 0.5 * 9.81 * h * h
        local = jnp.maximum(speed[:-1], speed[1:])
        flux_h = 0.5 * (q[:-1] + q[1:] - local * jnp.diff(h))
        flux_q = 0.5 * (momentum[:-1] + momentum[1:] - local * jnp.diff(q))
        h = h.at[1:-1].set(h[1:-1] - dt / dx * jnp.diff(flux_h))
        return h, q.at[1:-1].set(q[1:-1] - dt / dx * jnp.diff(flux_q)), t + dt

    return lax.while_loop(lambda state: state[2] < end, step, (depth, 0 * depth, 0.0))[:2]


def poisson(source: Any, tolerance: float) -> Any:
    def step(state: Any) -> Any:
        u = state[0].at[_INSIDE].set((_around(state[0]) + source[_INSIDE]) / 4.1)
        return u, jnp.abs(u - state[0]).max()

    return lax.while_loop(lambda state: state[1] > tolerance, step, (0 * source, 1.0))[0]


def tridiagonal(lower: Any, diagonal: Any, upper: Any, right: Any) -> Any:
    def down(above: Any, row: Any) -> Any:
        pivot = row[1] - row[0] * above[0]
        return ((row[2] / pivot, (row[3] - row[0] * above[1]) / pivot),) * 2

    def up(below: Any, row: Any) -> Any:
        return (row[1] - row[0] * below,) * 2

    zeros = jnp.zeros_like(right[0])
    rows = lax.scan(down, (zeros, zeros), (lower, diagonal, upper, right))[1]
    return lax.scan(up, zeros, rows, reverse=True)[1]


def mixture(x: Any, means: Any, tolerance: float) -> Any:
    def step(state: Any) -> Any:
        weights, means, variances, previous, _, count = state
        scales = weights / jnp.sqrt(2 * jnp.pi * variances)
        joint = scales[:, None] * jnp.exp(-0.5 * (x - means[:, None]) ** 2 / variances[:, None])
        total = joint.sum(axis=0)
        shares = joint / total
        counts = shares.sum(axis=1)
        means = (shares * x).sum(axis=1) / counts
        variances = (shares * (x - means[:, None]) ** 2).sum(axis=1) / counts
        likelihood = jnp.log(total).mean()
        return counts / len(x), means, variances, likelihood, likelihood - previous, count + 1

    ones = jnp.ones_like(means)
    start = ones / len(means), means, ones, -jnp.inf, jnp.inf, 0
    return lax.while_loop(lambda now: (now[4] >= tolerance) & (now[5] < 500), step, start)[:3]


def heston_paths(noise: Any, other_noise: Any, dt: float) -> Any:
    def step(state: Any, draws: Any) -> Any:
        price, variance = state
        deviation = jnp.sqrt(variance * dt)
        price = price * jnp.exp((0.03 - 0.5 * variance) * dt + deviation * draws[0])
        shock = -0.7 * draws[0] + 0.71 * draws[1]
        variance = variance + 1.5 * (0.04 - variance) * dt + 0.3 * deviation * shock
        return (price, jnp.maximum(variance, 0)), price

    first, variance = jnp.full(noise.shape[1], 100.0), jnp.full(noise.shape[1], 0.04)
    return jnp.vstack([first, lax.scan(step, (first, variance), (noise, other_noise))[1]])


def particle_filter(observations: Any, noise: Any, offsets: Any) -> Any:
    count = noise.shape[1]

    def step(particles: Any, given: Any) -> Any:
        particles = 0.9 * particles + jnp.cos(particles) + given[1]
        weights = jnp.exp(-0.5 * (given[0] - particles) ** 2)
        weights = weights / weights.sum()
        chosen = jnp.searchsorted(jnp.cumsum(weights), (jnp.arange(count) + given[2]) / count)
        return particles[jnp.minimum(chosen, count - 1)], (weights * particles).sum()

    return lax.scan(step, jnp.zeros(count), (observations, noise, offsets))[1]


def hidden_markov(transitions: Any, emissions: Any) -> Any:
    def step(state: Any, emission: Any) -> Any:
        belief = (state[0] @ transitions) * emission
        total = belief.sum(axis=1)
        return (belief / total[:, None], state[1] + jnp.log(total)), None

    _, sequences, states = emissions.shape
    start = jnp.ones((sequences, states)) / states, jnp.zeros(sequences)
    return lax.scan(step, start, emissions)[0][1]


def biquad(x: Any, b: Any, a: Any) -> Any:
    def step(n: Any, y: Any) -> Any:
        forward = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2]
        return y.at[n].set(forward - a[1] * y[n - 1] - a[2] * y[n - 2])

    return lax.fori_loop(2, len(x), step, jnp.zeros_like(x))


def denoise(image: Any, weight: float, steps: int) -> Any:
    def step(_: Any, state: Any) -> Any:
        px, py, u = state
        gx = jnp.pad(jnp.diff(u, axis=0), ((0, 1), (0, 0)))
        gy = jnp.pad(jnp.diff(u, axis=1), ((0, 0), (0, 1)))
        norm = 1 + 0.25 / weight * jnp.sqrt(gx**2 + gy**2)
        px, py = (px - 0.25 * gx) / norm, (py - 0.25 * gy) / norm
        above, left = jnp.pad(px[:-1], ((1, 0), (0, 0))), jnp.pad(py[:, :-1], ((0, 0), (1, 0)))
        return px, py, image - px - py + above + left

    return lax.fori_loop(0, steps, step, (0 * image, 0 * image, image))[2]


def compressor(signal: Any, taps: Any, levels: Any, gains: Any) -> Any:
    smooth = jnp.convolve(signal, taps, "valid")
    energy = jnp.cumsum(smooth**2)
    level = 10 * jnp.log10((energy[256:] - energy[:-256]) / 256 + 1e-9)
    return smooth[256:] * 10 ** (jnp.interp(level, levels, gains) / 20)


def logistic_regression(features: Any, labels: Any, steps: int) -> Any:
    def step(_: Any, state: Any) -> Any:
        weights, velocity = state
        errors = 1 / (1 + jnp.exp(-(features @ weights))) - labels
        velocity = 0.9 * velocity - 0.5 * (errors @ features / len(labels) + 1e-3 * weights)
        return weights + velocity, velocity

    return lax.fori_loop(0, steps, step, (jnp.zeros(features.shape[1]),) * 2)[0]


def conjugate_gradients(diagonal: Any, b: Any, tolerance: float) -> Any:
    def step(state: Any) -> Any:
        x, residual, direction, norm, count = state
        neighbours = jnp.pad(direction[:-1], (1, 0)) + jnp.pad(direction[1:], (0, 1))
        product = diagonal * direction - neighbours
        length = norm / (direction @ product)
        x, residual = x + length * direction, residual - length * product
        new_norm = residual @ residual
        return x, residual, residual + new_norm / norm * direction, new_norm, count + 1

    def goes_on(state: Any) -> Any:
        return (jnp.sqrt(state[3]) >= tolerance) & (state[4] < len(b))

    return lax.while_loop(goes_on, step, (0 * b, b, b, b @ b, 0))[0]


def kepler(mean_anomaly: Any, eccentricity: Any) -> Any:
    def step(state: Any) -> Any:
        anomaly = state[0]
        error = anomaly - eccentricity * jnp.sin(anomaly) - mean_anomaly
        return anomaly - error / (1 - eccentricity * jnp.cos(anomaly)), jnp.abs(error).max()

    start = mean_anomaly + 0.85 * eccentricity, 1.0
    return lax.while_loop(lambda state: state[1] >= 1e-10, step, start)[0]
