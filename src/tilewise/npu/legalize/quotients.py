"""The error of a quotient that is computed as a product with an approximated reciprocal."""

import numpy as np

from tilewise.npu.fitting.task import Task, quantized_span
from tilewise.npu.fitting.trial import Approximation, on_chip
from tilewise.quantization.schemes import activation_grid

_NUMERATORS = 129


def quotient_errors(
    reciprocal: Approximation,
    task: Task,
    numerator_range: tuple[float, float],
    quotient_range: tuple[float, float],
) -> tuple[float, float, float]:
    """The error against a native Div, that Div's own error, and the span that both divide by.

    Every pair of operands counts whose quotient lies in the calibrated range.
    """
    x = task.curve.thinned(2048).x
    numerators = np.linspace(*numerator_range, _NUMERATORS)[:, None]
    rounded = activation_grid(task.scheme, *numerator_range).snap(numerators)
    grid = activation_grid(task.scheme, *quotient_range)
    true = numerators * task.saturated(x)
    native = grid.snap(rounded * task.saturated(task.input_grid.snap(x).astype(np.float64)))
    rewritten = grid.snap(rounded * on_chip(reciprocal, task, x))
    possible = (true >= quotient_range[0]) & (true <= quotient_range[1])
    if not possible.any():
        possible = ~possible
    span = quantized_span(task.scheme, *quotient_range)
    error = np.abs(rewritten - native)[possible].max()
    floor = np.abs(native - true)[possible].max()
    return float(error / span), float(floor / span), span
