"""Run a network in float, and as a chip would after min-max calibration."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewise.npu.fitting.layers import INPUT, Layer
from tilewise.quantization.schemes import Floats, Grid, activation_grid, round_convolution
from tilewise.targets.target import Scheme


def _convolve(x: Floats, weights: Floats, bias: Floats) -> Floats:
    # With one input it is an outer product, which BLAS is slow at.
    return (x * weights.T if x.shape[1] == 1 else x @ weights.T) + bias


_OPS: dict[str, Callable[..., Floats]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Clip": np.clip,
    "Conv": _convolve,
    "Mul": np.multiply,
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    "Sub": np.subtract,
}
# Points simulated at once, so that a wide network over 65,536 codes stays small in memory.
_BATCH = 4096

Ranges = Mapping[Layer, tuple[float, float]]


def run_float(
    output: Layer, x: Floats, storage: str, calibrating: np.ndarray | None = None
) -> tuple[Floats, Ranges]:
    """The results in the model's own float type, and each layer's range where `calibrating`."""
    counted = np.ones(len(x), bool) if calibrating is None else calibrating
    ranges: dict[Layer, tuple[float, float]] = {}
    results = []
    for start in range(0, len(x), _BATCH):
        values = {INPUT: _stored(x[start : start + _BATCH, None], storage)}
        rows = counted[start : start + _BATCH]
        for layer in output.network():
            constants = [_stored(constant, storage) for constant in layer.constants]
            values[layer] = _stored(_compute(layer, values, constants), storage)
            seen = values[layer] if rows.all() else values[layer][rows]
            low, high = ranges.get(layer, (np.inf, -np.inf))
            ranges[layer] = float(seen.min(initial=low)), float(seen.max(initial=high))
        results.append(values[output][:, 0])
    return np.concatenate(results), ranges


def run_quantized(
    output: Layer, x: Floats, input_grid: Grid, ranges: Ranges, scheme: Scheme, storage: str
) -> tuple[Floats, Floats]:
    """The results before and after their own last rounding, with every other tensor rounded."""
    layers = output.network()
    grids = {layer: activation_grid(scheme, *ranges[layer]) for layer in layers}
    grids[INPUT] = input_grid
    unrounded = {output}
    if scheme.fuses_conv_clip:
        unrounded |= {layer.inputs[0] for layer in layers if layer.is_clipped_convolution()}

    constants: dict[Layer, Sequence[Floats]] = {}
    for layer in layers:
        stored = [_stored(constant, storage).astype(np.float64) for constant in layer.constants]
        if layer.op == "Conv":
            weights, bias = stored
            constants[layer] = round_convolution(weights, bias, scheme, grids[layer.inputs[0]])
        else:
            # A scalar is the end of its own range, so an integer grid holds it exactly.
            constants[layer] = [activation_grid(scheme, float(c), float(c)).snap(c) for c in stored]

    results = []
    for start in range(0, len(x), _BATCH):
        values: dict[Layer, Floats] = {INPUT: input_grid.snap(x[start : start + _BATCH, None])}
        for layer in layers:
            value = _compute(layer, values, constants[layer])
            values[layer] = value if layer in unrounded else grids[layer].snap(value)
        results.append(values[output][:, 0])
    result = np.concatenate(results)
    return result, grids[output].snap(result)


def _compute(layer: Layer, values: Mapping[Layer, Floats], constants: Sequence[Floats]) -> Floats:
    with np.errstate(all="ignore"):
        return _OPS[layer.op](*(values[source] for source in layer.inputs), *constants)


def _stored(values: Floats, storage: str) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(storage, copy=False).astype(np.float32, copy=False)
