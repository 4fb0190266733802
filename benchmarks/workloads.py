"""What is timed beside the peers: each workload's contenders, and how a result is judged."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numexpr
import numpy as np
from onnx import defs, helper, numpy_helper

import tilewise as tw
import tilewise.onnx
from benchmarks import peers
from benchmarks.inputs import (
    NUMPY,
    RANGES,
    SPECIAL_RANGES,
    Array,
    aligned,
    arguments_of,
    largest_ulp_error,
    true_values,
    uniform,
)
from benchmarks.peers import Contender, Formula, Returned
from benchmarks.timing import Options

# The precisions that are timed in each dtype, with their bounds in ULP. The float64 reference is
# itself rounded, which "exact" is allowed for.
_BOUNDS = {
    "float32": {"fast": 3.5, "high": 1, "exact": 0.500001},
    "float64": {"fast": 3.5, "high": 1},
    "float16": {"fast": 1, "high": 0.501},
    "bfloat16": {"fast": 1, "high": 0.501},
}


class Workload(NamedTuple):
    name: str
    outputs: Sequence[Array]
    # Tilewise's contenders are named after their precision.
    contenders: dict[str, Contender | Returned]
    error: Callable[[Sequence[Array]], float]
    # The most error that each of Tilewise's contenders may show.
    bounds: dict[str, float]


def _onnx_nodes(op: str, inputs: Sequence[str]) -> list[Any]:
    if op == "silu":  # ONNX Runtime fuses this pair.
        return [helper.make_node("Sigmoid", inputs, "s"), helper.make_node("Mul", "as", "y")]
    has_it = defs.has(op.capitalize(), 20)
    return [helper.make_node(op.capitalize(), inputs, "y")] if has_it else []


def _other_peers(op: str, arguments: list[Array], y: Array, quick: bool) -> dict[str, Any]:
    """The peers that have fast code for float32 and float64 only."""
    found: dict[str, Any] = peers.mkl_ops(op, arguments[0], y)
    named = dict(zip("ab", arguments, strict=False))
    function = getattr(NUMPY, op)
    if isinstance(function, np.ufunc):
        found["NumPy" if hasattr(np, op) else "SciPy"] = partial(function, *arguments, out=y)
    if y.dtype == np.float32 and (nodes := _onnx_nodes(op, list(named))):
        found["ONNX Runtime"] = peers.onnx_runtime(peers.onnx_model(nodes, named), named, y)
    if quick:
        return found

    def formula(m: Any, *values: Any) -> tuple[Any]:
        return (getattr(m, op)(*values),)

    found["torch.compile"] = peers.torch_compiled(formula, arguments, [y])
    found["JAX"] = peers.jax_compiled(formula, arguments, [y])
    if function.__name__ in numexpr.expressions.functions:
        text = f"{function.__name__}({', '.join(named)})"
        found["numexpr"] = peers.numexpr_compiled([text], named, [y])
    return found


def _single_op(op: str, dtype: np.dtype[Any], options: Options) -> Workload:
    """Errors are in ULP."""
    # float64 arrays are half as long, to fill the same cache.
    arguments = arguments_of(op, options.size(15 if dtype == np.float64 else 16), dtype)
    y, truth = aligned(arguments[0]), true_values(op, arguments)
    bounds = {
        precision: bound
        for precision, bound in _BOUNDS[dtype.name].items()
        if precision in (options.precisions or [precision])
        and not (precision == "exact" and (len(arguments) > 1 or op in SPECIAL_RANGES))
    }
    contenders: dict[str, Any] = {
        precision: partial(getattr(tw, op), *arguments, out=y, precision=precision)
        for precision in bounds
    }
    contenders["PyTorch"] = peers.torch_op(op, arguments, y)
    if op in SPECIAL_RANGES:
        contenders["SciPy"] = partial(getattr(NUMPY, op), *arguments, out=y)
    elif dtype.itemsize > 2:
        contenders |= _other_peers(op, arguments, y, options.quick)
    return Workload(op, [y], contenders, lambda ys: largest_ulp_error(ys[0], truth), bounds)


def single_ops(dtype: Any, options: Options, ops: dict[str, Any] = RANGES) -> Iterator[Workload]:
    return (_single_op(op, np.dtype(dtype), options) for op in options.chosen(ops))


# The scale and zero point of each chain's output.
CHAINS = {"sigmoid": (1 / 255, 0), "sin": (2 / 255, 128), "tanh-exp": (math.e / 255, 0)}


def _quantized_chain(name: str, size: int) -> Workload:
    """Both contenders are given the same ONNX model. Errors are in output codes."""
    codes, ops, (scale, zero_point) = uniform(0, 256, size, np.uint8), name.split("-"), CHAINS[name]
    numbers = {"step": np.float32(0.04), "zero": np.uint8(128)}
    numbers |= {"out_step": np.float32(scale), "out_zero": np.uint8(zero_point)}
    nodes = [helper.make_node("DequantizeLinear", ["x", "step", "zero"], ["t0"])]
    truth = (codes - 128.0) * numbers["step"]
    for place, op in enumerate(ops):
        nodes.append(helper.make_node(op.capitalize(), [f"t{place}"], [f"t{place + 1}"]))
        truth = getattr(NUMPY, op)(truth)
    nodes.append(helper.make_node("QuantizeLinear", [f"t{len(ops)}", "out_step", "out_zero"], "y"))
    truth = np.clip(truth / numbers["out_step"] + zero_point, 0, 255)
    constants = [numpy_helper.from_array(np.array(value), key) for key, value in numbers.items()]
    inputs, y = {"x": codes}, aligned(codes)
    model = peers.onnx_model(nodes, inputs, constants)
    contenders = {
        "high": Returned(partial(tilewise.onnx.load(model).run, inputs), lambda it: [it["y"]]),
        "ONNX Runtime": peers.onnx_runtime(model, inputs, y),
    }
    return Workload(name, [y], contenders, lambda ys: abs(ys[0] - truth).max(), {"high": 0.5001})


def quantized_chains(options: Options) -> Iterator[Workload]:
    return (_quantized_chain(name, options.size(16)) for name in options.chosen(CHAINS))


def _snake(m: Any, x: Any, alpha: Any) -> tuple[Any]:
    return (x + m.sin(alpha * x) ** 2 / alpha,)


def _tanh_gelu(m: Any, x: Any) -> tuple[Any]:
    return (0.5 * x * (1 + m.tanh(0.7978845608 * (x + 0.044715 * x**3))),)


def _rotary(m: Any, a: Any, b: Any, angle: Any) -> tuple[Any, Any]:
    cos, sin = m.cos(angle), m.sin(angle)
    return a * cos - b * sin, a * sin + b * cos


def _box_muller(m: Any, u: Any, v: Any) -> tuple[Any, Any]:
    radius, angle = m.sqrt(-2 * m.log(u)), 2 * math.pi * v
    return radius * m.cos(angle), radius * m.sin(angle)


class _Fused(NamedTuple):
    formula: Formula
    # The same for numexpr, which is given the constants in float32.
    texts: Sequence[str]
    inputs: dict[str, Array]
    constants: dict[str, float]


def _fused_cases(size: int) -> dict[str, _Fused]:
    x = uniform(-4, 4, (1, 64, size // 64))
    alpha = uniform(0.5, 2, (1, 64, 1))
    a, b = (uniform(-2, 2, (8, size // 512, 64), seed=seed) for seed in (0, 1))
    angle = aligned(np.outer(np.arange(size // 512), 1e4 ** -np.linspace(0, 1, 64)), np.float32)
    u, v = (uniform(1e-7, 1, size, seed=seed) for seed in (0, 1))
    gelu = ["half * x * (1 + tanh(c * (x + k * x**3)))"]
    turned = ["a * cos(t) - b * sin(t)", "a * sin(t) + b * cos(t)"]
    normal = [f"sqrt(-2 * log(u)) * {wave}(tau * v)" for wave in ("cos", "sin")]
    return {
        "snake": _Fused(_snake, ["x + sin(a * x)**2 / a"], {"x": x, "a": alpha}, {}),
        "tanh-gelu": _Fused(
            _tanh_gelu, gelu, {"x": x}, {"half": 0.5, "c": 0.7978845608, "k": 0.044715}
        ),
        "rotary": _Fused(_rotary, turned, {"a": a, "b": b, "t": angle}, {}),
        "box-muller": _Fused(_box_muller, normal, {"u": u, "v": v}, {"tau": 2 * math.pi}),
    }


def _fused(name: str, case: _Fused, options: Options) -> Workload:
    """Errors are absolute, in millionths."""
    arrays = list(case.inputs.values())
    truths = case.formula(NUMPY, *(array.astype(np.float64) for array in arrays))
    outputs = tuple(aligned(truth, np.float32) for truth in truths)
    named = case.inputs | {key: np.float32(number) for key, number in case.constants.items()}
    bounds = dict.fromkeys(options.precisions or ("fast", "high"), 5.0)
    contenders: dict[str, Any] = {
        it: partial(tw.kernel(partial(case.formula, tw), precision=it), *arrays, out=outputs)
        for it in bounds
    }
    contenders["torch.compile"] = peers.torch_compiled(case.formula, arrays, outputs)
    contenders["JAX"] = peers.jax_compiled(case.formula, arrays, outputs)
    contenders["numexpr"] = peers.numexpr_compiled(case.texts, named, outputs)

    def error(results: Sequence[Array]) -> float:
        return 1e6 * np.max([abs(y - it).max() for y, it in zip(results, truths, strict=True)])

    return Workload(name, outputs, contenders, error, bounds)


def fused_kernels(options: Options) -> Iterator[Workload]:
    cases = _fused_cases(options.size(18))
    return (_fused(name, cases[name], options) for name in options.chosen(cases))


_INTEREST, _VOLATILITY, _EARTH_RADIUS = 0.1, 0.2, 6371.0


def _black_scholes(m: Any, price: Any, strike: Any, years: Any) -> tuple[Any, Any]:
    """The values of a European call and put."""
    deviation = _VOLATILITY * m.sqrt(years)
    upper = (m.log(price / strike) + (_INTEREST + _VOLATILITY**2 / 2) * years) / deviation
    above, below = (0.5 + 0.5 * m.erf(it * math.sqrt(0.5)) for it in (upper, upper - deviation))
    discounted = strike * m.exp(-_INTEREST * years)
    call = price * above - discounted * below
    return call, call - price + discounted


def _haversine(m: Any, *degrees: Any) -> tuple[Any]:
    """Kilometres between two points, each given as its longitude and latitude."""
    east, north, east_to, north_to = (it * (math.pi / 180) for it in degrees)
    across = m.cos(north) * m.cos(north_to) * m.sin((east_to - east) / 2) ** 2
    return (2 * _EARTH_RADIUS * m.asin(m.sqrt(m.sin((north_to - north) / 2) ** 2 + across)),)


def _numexpr_black_scholes(arrays: Sequence[Array], outputs: Sequence[Array]) -> Contender:
    """numexpr has no erf, so SciPy's runs between its steps."""
    price, strike, years = arrays
    above, below, discounted = (aligned(price) for _ in range(3))
    named = {"p": price, "s": strike, "t": years, "a": above, "b": below, "d": discounted}
    named |= {"r": _INTEREST, "v": _VOLATILITY, "c": outputs[0]}
    upper = "(log(p / s) + (r + v * v / 2) * t) / (v * sqrt(2 * t))"
    before = [upper, "a - v * sqrt(t / 2)", "s * exp(-r * t)"]
    after = ["p * (0.5 + 0.5 * a) - d * (0.5 + 0.5 * b)", "c - p + d"]
    steps = [
        peers.numexpr_compiled(before, named, [above, below, discounted]),
        *(partial(NUMPY.erf, it, out=it) for it in (above, below)),
        peers.numexpr_compiled(after, named, outputs),
    ]
    return lambda: [step() for step in steps]


def _numexpr_haversine(arrays: Sequence[Array], outputs: Sequence[Array]) -> Contender:
    named = dict(zip("abcd", arrays, strict=True)) | {"k": math.pi / 180, "h": math.pi / 360}
    square = "sin((d - b) * h)**2 + cos(b * k) * cos(d * k) * sin((c - a) * h)**2"
    return peers.numexpr_compiled([f"{2 * _EARTH_RADIUS} * arcsin(sqrt({square}))"], named, outputs)


# The formula, the same for numexpr, and the range of each argument.
_FORMULAS = {
    "black-scholes": (_black_scholes, _numexpr_black_scholes, [(10, 50), (10, 50), (1, 2)]),
    "haversine": (_haversine, _numexpr_haversine, [(-180, 180), (-90, 90)] * 2),
}


def _float64_formula(name: str, options: Options) -> Workload:
    """Errors are distances from NumPy's results, in 1e-15 of the largest of those."""
    formula, by_numexpr, ranges = _FORMULAS[name]
    size = options.size(15)
    arrays = [uniform(*limits, size, np.float64, seed) for seed, limits in enumerate(ranges)]
    truths = formula(NUMPY, *arrays)
    outputs = tuple(map(aligned, truths))
    # Between opposite points of the globe, asin magnifies a rounding some hundred times.
    bounds = dict.fromkeys(options.precisions or ("fast", "high"), 1000.0)
    contenders: dict[str, Any] = {
        it: partial(tw.kernel(partial(formula, tw), precision=it), *arrays, out=outputs)
        for it in bounds
    }
    contenders["NumPy"] = Returned(partial(formula, NUMPY, *arrays), lambda results: results)
    contenders["torch.compile"] = peers.torch_compiled(formula, arrays, outputs)
    contenders["JAX"] = peers.jax_compiled(formula, arrays, outputs)
    contenders["numexpr"] = by_numexpr(arrays, outputs)

    def error(results: Sequence[Array]) -> float:
        return 1e15 * abs(np.subtract(results, truths)).max() / np.max(truths)

    return Workload(name, outputs, contenders, error, bounds)


def float64_formulas(options: Options) -> Iterator[Workload]:
    return (_float64_formula(name, options) for name in options.chosen(_FORMULAS))


GROUPS: dict[str, Callable[[Options], Iterator[Workload]]] = {
    "float32": partial(single_ops, np.float32),
    "float64": partial(single_ops, np.float64),
    "float16": partial(single_ops, np.float16),
    "bfloat16": partial(single_ops, ml_dtypes.bfloat16),
    "uint8": quantized_chains,
    "fused": fused_kernels,
    "special32": partial(single_ops, np.float32, ops=SPECIAL_RANGES),
    "special64": partial(single_ops, np.float64, ops=SPECIAL_RANGES),
    "formulas64": float64_formulas,
}
