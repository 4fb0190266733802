"""Seeded random chains of curves, and norms, each with a target and data of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tools.judge_cases import MAP_SHAPE, Array, build_model

SETTINGS = (
    *(("rk3588", "int8"), ("rk3588", "float16"), ("rk3588", "int16")),
    *(("rv1106", "int8"), ("qnn-htp", "uint8")),
)
# These take any input. Every chain has one of the first kind, which some target lacks.
_LACKING = ("Sin", "Cos", "Atan", "Asinh", "Erf", "Sinh", "Cosh", "Exp", "Softsign")
_NATIVE = ("Elu", "Tanh", "Sigmoid", "Softplus", "Abs", "Relu")
_GROWING = ("Sinh", "Cosh", "Exp")
_SAMPLES, _UNSEEN = 8, 2


@dataclass(frozen=True)
class RandomCase:
    name: str
    model: onnx.ModelProto
    target: str
    dtype: str
    calibration: list[dict[str, Array]]
    unseen: list[dict[str, Array]]


class Writer:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Any] = {}

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is not a name is a constant."""
        output = f"t{len(self.nodes)}"
        names = [it if isinstance(it, str) else f"{output}_{i}" for i, it in enumerate(inputs)]
        self.constants |= {
            name: it for name, it in zip(names, inputs, strict=True) if name is not it
        }
        self.nodes.append(helper.make_node(op, names, [output], f"{op}_{output}", **attributes))
        return output

    def integers(self, *numbers: int) -> str:
        return self("Constant", value=numpy_helper.from_array(np.int64(numbers)))

    def split(self, x: str, sizes: Sequence[int], axis: int) -> list[str]:
        first = self("Split", x, self.integers(*sizes), axis=axis)
        self.nodes[-1].output.extend(f"{first}_part{index}" for index in range(1, len(sizes)))
        return list(self.nodes[-1].output)

    def model(self, shape: Sequence[int] = MAP_SHAPE) -> onnx.ModelProto:
        self.nodes[-1].output[0] = "y"
        return build_model(self.nodes, self.constants, shape)


def random_case(seed: int) -> RandomCase:
    """Two in three are chains."""
    random, write = np.random.default_rng(seed), Writer()
    shape = (_SAMPLES + _UNSEEN, *MAP_SHAPE)
    name, data = (_chain if seed % 3 else _norm)(write, random, shape)
    samples = [{"x": x} for x in data.astype(np.float32)]
    target, dtype = SETTINGS[seed % len(SETTINGS)]
    return RandomCase(name, write.model(), target, dtype, samples[:_SAMPLES], samples[_SAMPLES:])


def _chain(write: Writer, random: np.random.Generator, shape: tuple[int, ...]) -> tuple[str, Array]:
    ops = [str(op) for op in random.choice(_LACKING + _NATIVE, random.integers(0, 3))]
    ops.insert(random.integers(len(ops) + 1), str(random.choice(_LACKING)))
    # A second op that grows would leave float32.
    first = next((index for index, op in enumerate(ops) if op in _GROWING), len(ops))
    ops = [op for index, op in enumerate(ops) if index <= first or op not in _GROWING]
    x = "x"
    for op in ops:
        if random.random() < 0.3:
            x = write("Add", write("Mul", x, random.uniform(0.3, 1.5)), random.uniform(-1, 1))
        x = write(op, x)
    if gated := random.random() < 0.2:
        write("Mul", x, "x")
    low, high = -random.uniform(0.5, 12), random.uniform(0.5, 6)
    name = f"{' '.join(ops)}{' times x' * gated} over {low:.1f}..{high:.1f}"
    return name, random.uniform(low, high, shape)


def _norm(write: Writer, random: np.random.Generator, shape: tuple[int, ...]) -> tuple[str, Array]:
    kind = str(random.choice(["layer", "rms", "LayerNormalization", "InstanceNormalization"]))
    if kind.endswith("Normalization"):
        size = shape[-1] if kind == "LayerNormalization" else MAP_SHAPE[1]
        write(kind, "x", random.uniform(0.5, 2, size), random.normal(0, 0.3, size))
    else:
        x = write("Sub", "x", write("ReduceMean", "x", axes=[-1])) if kind == "layer" else "x"
        square = write("Pow", x, 2.0) if random.random() < 0.5 else write("Mul", x, x)
        spread = write("Sqrt", write("Add", write("ReduceMean", square, axes=[-1]), 1e-5))
        if (spelling := random.integers(3)) == 0:
            write("Div", x, spread)
        else:
            write(
                "Mul",
                x,
                write("Div", 1.0, spread) if spelling == 1 else write("Reciprocal", spread),
            )
    level, ratio = 10 ** random.uniform(-1.5, 2.5), random.choice([1, 3, 20])
    rows = level * ratio ** random.uniform(-1, 1, (*shape[:-1], 1))
    name = f"{kind} norm, rows from {level / ratio:.2g} to {level * ratio:.2g}"
    return name.replace("Normalization norm", "Normalization"), rows * random.normal(size=shape)
