"""What the speed benchmark times: each workload's contenders, and how a result is judged."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import helper, numpy_helper

import tilewise as tw
from benchmarks import peers
from benchmarks.peers import Array, Contender, Formula
from tilewise.ops.registry import OPS, PRECISIONS
from tilewise.verify.ulps import bound_of, ulp_errors

SIZE = 2**18
RANGES = {
    "sin": (-10, 10),
    "cos": (-10, 10),
    "exp": (-10, 10),
    "log": (0.01, 100),
    "erf": (-3, 3),
    "erfc": (-3, 5),
    "atan": (-10, 10),
    "asin": (-1, 1),
    "acos": (-1, 1),
    "sinh": (-10, 10),
    "cosh": (-10, 10),
    "tanh": (-5, 5),
    "asinh": (-10, 10),
    "acosh": (1, 100),
    "atanh": (-0.99, 0.99),
}


class Workload(NamedTuple):
    name: str
    # Tilewise's contenders are named after their precision.
    contenders: dict[str, Contender]
    error: Callable[[Sequence[Array]], float]
    # The most error that each of Tilewise's contenders may show.
    bounds: dict[str, float]


def uniform(low: float, high: float, shape: Any = SIZE, dtype: Any = np.float32) -> Array:
    return np.random.default_rng(int(np.prod(shape))).uniform(low, high, shape).astype(dtype)


def _single_op(name: str, dtype: Any) -> Workload:
    """Errors are in ULP."""
    x = uniform(*RANGES[name], dtype=dtype)
    op, is_single = OPS[name], dtype == np.float32
    truth = op.reference(x.astype(np.float64))

    def formula(math: Any, x: Any) -> tuple[Any]:
        return (getattr(math, name)(x),)

    precisions = PRECISIONS if is_single else PRECISIONS[1:2]
    contenders: dict[str, Contender] = {
        precision: peers.tilewise(formula, [x], [x], precision) for precision in precisions
    }
    contenders["PyTorch"] = peers.torch_op(name, x)
    if is_single:
        contenders["torch.compile"] = peers.torch_compiled(formula, [x], [x])
        contenders["NumPy" if op.ufunc else "SciPy"] = peers.numpy_op(name, x)
        contenders["JAX"] = peers.jax_compiled(formula, [x], [x])
        if op.onnx:
            contenders["ONNX Runtime"] = peers.onnx_runtime(
                [helper.make_node(op.onnx, "x", "y")], x
            )
        if op.ufunc:
            contenders["numexpr"] = peers.numexpr_compiled([f"{op.ufunc}(x)"], {"x": x}, [x])
    bounds = {str(precision): bound_of(op, x.dtype, precision) for precision in precisions}
    return Workload(name, contenders, lambda ys: float(ulp_errors(ys[0], truth).max()), bounds)


def single_ops(dtype: Any) -> Iterator[Workload]:
    return (_single_op(name, dtype) for name in RANGES)


def _quantized_chain(names: Sequence[str], scale: float, zero_point: int) -> Workload:
    """Errors are in output codes. Scales and zero points are constants for both contenders."""
    codes = uniform(0, 256, dtype=np.uint8)
    numbers = {"step": np.float32(0.04), "zero": np.uint8(128)}
    numbers |= {"out_step": np.float32(scale), "out_zero": np.uint8(zero_point)}

    def formula(_: Any, q: Any) -> tuple[Any]:
        value = tw.dequantize(q, numbers["step"], numbers["zero"])
        for name in names:
            value = getattr(tw, name)(value)
        return (tw.quantize(value, numbers["out_step"], numbers["out_zero"], "uint8"),)

    nodes = [helper.make_node("DequantizeLinear", ["x", "step", "zero"], ["t0"])]
    truth = (codes - 128.0) * numbers["step"]
    for place, name in enumerate(names):
        nodes.append(helper.make_node(name.capitalize(), [f"t{place}"], [f"t{place + 1}"]))
        truth = OPS[name].reference(truth)
    nodes.append(
        helper.make_node("QuantizeLinear", [f"t{len(names)}", "out_step", "out_zero"], "y")
    )
    truth = np.clip(truth / numbers["out_step"] + zero_point, 0, 255)
    constants = [numpy_helper.from_array(np.array(value), name) for name, value in numbers.items()]
    contenders = {
        "high": peers.tilewise(formula, [codes], [codes], "high"),
        "ONNX Runtime": peers.onnx_runtime(nodes, codes, constants),
    }
    name = " then ".join(names)
    return Workload(name, contenders, lambda ys: float(abs(ys[0] - truth).max()), {"high": 0.5001})


def quantized_chains() -> Iterator[Workload]:
    yield _quantized_chain(["sigmoid"], 1 / 255, 0)
    yield _quantized_chain(["sin"], 2 / 255, 128)
    yield _quantized_chain(["tanh", "exp"], math.e / 255, 0)


def snake(m: Any, x: Any, alpha: Any) -> tuple[Any]:
    return (x + m.sin(alpha * x) ** 2 / alpha,)


def _tanh_gelu(m: Any, x: Any) -> tuple[Any]:
    return (0.5 * x * (1 + m.tanh(0.7978845608 * (x + 0.044715 * x**3))),)


def _rotary(m: Any, a: Any, b: Any, angle: Any) -> tuple[Any, Any]:
    cos, sin = m.cos(angle), m.sin(angle)
    return a * cos - b * sin, a * sin + b * cos


def _box_muller(m: Any, u: Any, v: Any) -> tuple[Any, Any]:
    radius, angle = m.sqrt(-2 * m.log(u)), 2 * math.pi * v
    return radius * m.cos(angle), radius * m.sin(angle)


def _fused(
    name: str, formula: Formula, texts: Sequence[str], inputs: dict[str, Array], **numbers: float
) -> Workload:
    """Errors are absolute, in millionths. numexpr is given its constants in float32."""
    arrays = list(inputs.values())
    truths = formula(peers.NUMPY, *(array.astype(np.float64) for array in arrays))
    like = [truth.astype(np.float32) for truth in truths]
    named = inputs | {key: np.float32(number) for key, number in numbers.items()}
    contenders = {
        "fast": peers.tilewise(formula, arrays, like, "fast"),
        "torch.compile": peers.torch_compiled(formula, arrays, like),
        "JAX": peers.jax_compiled(formula, arrays, like),
        "numexpr": peers.numexpr_compiled(texts, named, like),
    }

    def error(results: Sequence[Array]) -> float:
        return 1e6 * max(abs(y - truth).max() for y, truth in zip(results, truths, strict=True))

    return Workload(name, contenders, error, {"fast": 5})


def fused_kernels() -> Iterator[Workload]:
    x = uniform(-4, 4, (1, 64, 4096))
    channels = {"x": x, "alpha": uniform(0.5, 2, (1, 64, 1))}
    yield _fused("Snake", snake, ["x + sin(alpha * x)**2 / alpha"], channels)
    gelu = ["half * x * (1 + tanh(c * (x + k * x**3)))"]
    yield _fused("tanh GELU", _tanh_gelu, gelu, {"x": x}, half=0.5, c=0.7978845608, k=0.044715)
    heads = uniform(-2, 2, (2, 8, 512, 64))
    angle = np.outer(np.arange(512), 1e4 ** -np.linspace(0, 1, 64)).astype(np.float32)
    turned = ["a * cos(t) - b * sin(t)", "a * sin(t) + b * cos(t)"]
    yield _fused("rotary", _rotary, turned, {"a": heads[0], "b": heads[1], "t": angle})
    u, v = uniform(1e-7, 1, (2, SIZE))
    normal = [f"sqrt(-2 * log(u)) * {wave}(tau * v)" for wave in ("cos", "sin")]
    yield _fused("Box-Muller", _box_muller, normal, {"u": u, "v": v}, tau=2 * math.pi)


GROUPS: dict[str, Callable[[], Iterator[Workload]]] = {
    "float32": partial(single_ops, np.float32),
    "float16": partial(single_ops, np.float16),
    "bfloat16": partial(single_ops, ml_dtypes.bfloat16),
    "uint8": quantized_chains,
    "fused": fused_kernels,
}
