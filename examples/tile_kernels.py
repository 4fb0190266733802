"""The kernels that people write for tiled chips, in plain NumPy, and a plan for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewise as tw


def quantize_rows(y: Any) -> Any:
    """The int8 codes of each row, and the scale that takes them back."""
    scale = np.maximum(np.abs(y).max(-1, keepdims=True), 1e-12) / 127
    return np.rint(y / scale).astype(np.int8), scale


def add_rms_norm_quantize(x: Any, residual: Any, weight: Any) -> Any:
    total = x.astype(np.float32) + residual.astype(np.float32)
    y = total / np.sqrt((total * total).mean(-1, keepdims=True) + 1e-6) * weight
    codes, scale = quantize_rows(y)
    return codes, scale, total.astype(x.dtype)


def swiglu_quantize(x: Any) -> Any:
    gate, up = np.split(x.astype(np.float32), 2, axis=-1)
    return quantize_rows(gate / (1 + np.exp(-gate)) * up)


def rotary_embedding(x: Any, cos: Any, sin: Any) -> Any:
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def gated_layer_norm(x: Any, gate: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    y = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return (y * weight + bias) * (gate / (1 + np.exp(-gate)))


def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def cross_entropy(logits: Any, labels: Any) -> Any:
    """Each row's loss. A comparison picks the label's logit, since a tile plan has no gather."""
    shifted = logits - logits.max(-1, keepdims=True)
    is_label = np.arange(logits.shape[-1], dtype=np.int32) == labels[:, None]
    return np.log(np.exp(shifted).sum(-1)) - np.where(is_label, shifted, 0).sum(-1)


def _normal(dtype: str, *shapes: tuple[int, ...]) -> tuple[Any, ...]:
    random = np.random.default_rng(0)
    return tuple(random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)


def add_rms_norm_arguments(rows: int = 100, length: int = 4096) -> tuple[Any, ...]:
    return _normal("float16", (rows, length), (rows, length), (length,))


def swiglu_arguments(rows: int = 100, length: int = 4096) -> tuple[Any, ...]:
    return _normal("float16", (rows, 2 * length))


def rotary_arguments(rows: int = 100, length: int = 128, heads: int = 8) -> tuple[Any, ...]:
    half = length // 2
    angles = np.arange(rows)[:, None, None] * 10_000.0 ** (-np.arange(half) / half)
    tables = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    return *_normal("float32", (rows, heads, length)), *tables


def gated_layer_norm_arguments(rows: int = 100, length: int = 2048) -> tuple[Any, ...]:
    return _normal("float32", (rows, length), (rows, length), (length,), (length,))


def softmax_arguments(rows: int = 100, length: int = 128) -> tuple[Any, ...]:
    return _normal("float32", (rows, length))


def cross_entropy_arguments(rows: int = 100, length: int = 128) -> tuple[Any, ...]:
    labels = np.random.default_rng(1).integers(length, size=rows, dtype=np.int32)
    return *softmax_arguments(rows, length), labels


_VOCABULARY = {"rows": 4, "length": 150_000}
# Each case's function, and the maker of its arguments, which takes `rows` and `length`.
CASES: dict[str, tuple[Callable[..., Any], Callable[..., tuple[Any, ...]]]] = {
    "add_rms_norm_quantize": (add_rms_norm_quantize, add_rms_norm_arguments),
    "swiglu_quantize": (swiglu_quantize, swiglu_arguments),
    "rotary_embedding": (rotary_embedding, rotary_arguments),
    "gated_layer_norm": (gated_layer_norm, gated_layer_norm_arguments),
    "softmax": (softmax, softmax_arguments),
    "softmax_long": (softmax, partial(softmax_arguments, **_VOCABULARY)),
    "cross_entropy": (cross_entropy, cross_entropy_arguments),
    "cross_entropy_long": (cross_entropy, partial(cross_entropy_arguments, **_VOCABULARY)),
}


def main() -> None:
    for name, (function, make_arguments) in CASES.items():
        print(f"{name}: {tw.kernel(function).plan(*make_arguments(), target='ascend-a2')!r}")


if __name__ == "__main__":
    main()
