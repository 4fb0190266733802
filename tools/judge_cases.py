"""The models that rewrites are judged on, and what an ideal chip would return for them.

The ideal is written here in plain NumPy, so that it shares nothing with the code that it judges.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
Range = tuple[float, float]
# Whether a case passed, and what was measured.
Row = tuple[bool, str]

MAP_SHAPE = (1, 8, 16, 16)
# An output above this passes whatever it has lost. It takes more than 8 bits.
AMPLE_DB = 50

_PERIODIC: list[Range] = [(-math.pi, math.pi), (-1, 5), (-15, 15), (-40, 100), (0, 254)]
# Symmetric, lopsided and many-period ranges, as far as each op's domain allows.
TRANSCENDENTALS: dict[str, tuple[Callable[[Array], Array], list[Range]]] = {
    "Sin": (np.sin, _PERIODIC),
    "Cos": (np.cos, _PERIODIC),
    "Tan": (np.tan, [(-1.4, 1.4), (-0.3, 1.5), (-10, 10)]),
    "Asin": (np.arcsin, [(-1, 1), (-0.3, 0.98)]),
    "Acos": (np.arccos, [(-1, 1), (-0.3, 0.98)]),
    "Atan": (np.arctan, [(-8, 8), (-2, 50), (-1000, 1000)]),
    "Sinh": (np.sinh, [(-4, 4), (-1, 6)]),
    "Cosh": (np.cosh, [(-4, 4), (-1, 6)]),
    "Asinh": (np.arcsinh, [(-10, 10), (-2, 100)]),
    "Acosh": (np.arccosh, [(1, 10), (1.5, 100)]),
    "Atanh": (np.arctanh, [(-0.99, 0.99), (-0.2, 0.9)]),
    "Erf": (np.vectorize(math.erf), [(-3, 3), (-0.5, 6)]),
    "Exp": (np.exp, [(-4, 4), (-10, 0), (-1, 8)]),
    "Log": (np.log, [(0.01, 10), (0.5, 2), (1e-4, 100)]),
    "Sqrt": (np.sqrt, [(0, 10), (0.5, 400)]),
    "Reciprocal": (np.reciprocal, [(0.1, 10), (-8, -0.5)]),
}


def build_model(
    nodes: Sequence[onnx.NodeProto], constants: Mapping[str, Any], shape: Sequence[int] = MAP_SHAPE
) -> onnx.ModelProto:
    """A model from `x` to `y`, both of this shape."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "xy")
    tensors = [numpy_helper.from_array(np.asarray(v, np.float32), k) for k, v in constants.items()]
    graph = helper.make_graph(nodes, "judged", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def one_op(op: str, shape: Sequence[int] = MAP_SHAPE) -> onnx.ModelProto:
    return build_model([helper.make_node(op, ["x"], ["y"], op)], {}, shape)


def sweep(low: float, high: float, shape: Sequence[int] = MAP_SHAPE) -> Array:
    """Values from `low` to `high`, shuffled so that every channel sees them all."""
    values = np.linspace(low, high, math.prod(shape), dtype=np.float32)
    return np.random.default_rng(0).permutation(values).reshape(shape)


def _grid(values: Array) -> tuple[float, float]:
    """The 8-bit scale of a tensor, and its zero point before that is rounded."""
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
    scale = (high - low) / 255
    return scale, -low / scale


def on_grid(x: Array, dtype: str = "int8") -> Array:
    """The type's values nearest to `x`, calibrated on `x`.

    Vendors round an input in ways of their own, which would hide what the rewrite does. A range
    like -1 to 1 ends on a tie, so its ends go inward.
    """
    scale, _ = _grid(x)
    if dtype.endswith("int8"):
        steps = np.clip(x / scale, x.min() / scale + 0.01, x.max() / scale - 0.01)
        return np.asarray(np.rint(steps) * scale, np.float32)
    if dtype == "float16":
        values = x.astype(np.float16).astype(np.float32)
    else:
        # Rockchip's int16 has a power of two for its scale.
        exponent = math.ceil(math.log2(np.abs(x).max() / 32767))
        step = 2.0**exponent if dtype == "int16" else scale * 255 / 65535
        values = np.asarray(np.rint(x / step) * step, np.float32)
    inside = values[(x.min() <= values) & (values <= x.max())]
    return np.clip(values, inside.min(), inside.max())


def steps_from_ideal(function: Callable[[Array], Array], x: Array, y: Array) -> float:
    """How far `y`, the result for `on_grid(x)`, is from an 8-bit table calibrated on `x`."""
    seen = on_grid(x).astype(np.float64)
    with np.errstate(all="ignore"):
        table = function(seen)
    # An edge code can lie outside the op's domain.
    table = np.where(np.isfinite(table), table, function(np.clip(seen, x.min(), x.max())))
    scale, zero = _grid(function(x.astype(np.float64)))
    ideal = np.clip(np.rint(table / scale), -round(zero), 255 - round(zero))
    return float(np.abs(y / scale - ideal).max())


def conv_network(kind: str, seed: int = 0) -> onnx.ModelProto:
    """Two 3 by 3 Convs with "snake", "fourier" or "log" between them."""
    random = np.random.default_rng(seed)
    channels = MAP_SHAPE[1]

    def node(op: str, inputs: str, output: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(op, inputs.split(), [output], f"{op}_{output}", **attributes)

    def weights(inputs: int) -> Array:
        return random.normal(0, (9 * inputs) ** -0.5, (channels, inputs, 3, 3))

    constants: dict[str, Any]
    if kind == "snake":
        alpha = random.uniform(0.5, 2.5, (1, channels, 1, 1))
        constants = {"alpha": alpha, "gain": 1 / alpha, "two": 2}
        middle = [
            node("Mul", "h alpha", "angle"),
            node("Sin", "angle", "sine"),
            node("Pow", "sine two", "square"),
            node("Mul", "square gain", "ripple"),
            node("Add", "h ripple", "features"),
        ]
    elif kind == "fourier":
        constants = {"frequency": math.pi}
        middle = [
            node("Mul", "h frequency", "angle"),
            node("Sin", "angle", "sine"),
            node("Cos", "angle", "cosine"),
            node("Concat", "sine cosine", "features", axis=1),
        ]
    else:
        constants = {"offset": 0.1}
        middle = [
            node("Abs", "h", "size"),
            node("Add", "size offset", "positive"),
            node("Log", "positive", "features"),
        ]
    constants["w1"] = weights(channels)
    constants["w2"] = weights(2 * channels if kind == "fourier" else channels)
    constants["b1"], constants["b2"] = random.normal(0, 0.1, (2, channels))
    first = node("Conv", "x w1 b1", "h", kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    last = node("Conv", "features w2 b2", "y", kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    return build_model([first, *middle, last], constants)


def noise_samples(count: int, seed: int) -> list[dict[str, Array]]:
    random = np.random.default_rng(seed)
    return [{"x": random.normal(size=MAP_SHAPE).astype(np.float32)} for _ in range(count)]


def snr(true: Array, got: Array) -> float:
    return float(10 * np.log10(np.sum(true**2) / np.sum((got - true) ** 2)))
