"""Seeded random networks of the blocks that vision and speech models are made of.

A compiler can get a node right by itself, and wrong beside another or at one size. So the blocks
come in pairs, at widths that do and do not fill the chips' vectors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tools.random_models import RandomCase, Writer

SETTINGS = (("qnn-htp", "uint8"), ("rk3588", "int8"), ("qnn-htp", "uint16"), ("rv1106", "int8"))
_WIDTHS, _SIDES = (8, 12, 16, 24, 32, 40, 48, 64, 96), (4, 6, 8, 10, 14, 16, 20)
_INPUT_CHANNELS, _SAMPLES, _UNSEEN = 8, 8, 2


class _Network:
    """Each block takes a map, and gives one of the same shape."""

    def __init__(self, random: np.random.Generator) -> None:
        self.write, self.random = Writer(), random
        self.width, self.rows, self.columns = map(self.pick, (_WIDTHS, _SIDES, _SIDES))

    def pick(self, choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def weights(self, *shape: int, terms: int) -> np.ndarray:
        return self.random.normal(0, terms**-0.5, shape)

    def conv(
        self, x: str, before: int, after: int, kernel: tuple[int, ...] = (1, 1), **attributes: Any
    ) -> str:
        read = before // attributes.get("group", 1)
        weights = self.weights(after, read, *kernel, terms=read * int(np.prod(kernel)))
        steps = attributes.get("dilations", [1] * len(kernel))
        pads = [size // 2 * step for size, step in zip(kernel, steps, strict=True)] * 2
        attributes = {"kernel_shape": kernel, "pads": pads, **attributes}
        return self.write("Conv", x, weights, self.random.normal(0, 0.2, after), **attributes)

    def dense(self, x: str, before: int, after: int) -> str:
        product = self.write("MatMul", x, self.weights(before, after, terms=before))
        return self.write("Add", product, self.random.normal(0, 0.2, after))

    def reshape(self, x: str, *shape: int) -> str:
        return self.write("Reshape", x, self.write.integers(*shape))

    def as_map(self, x: str) -> str:
        return self.reshape(x, 1, self.width, self.rows, self.columns)

    def slice(self, x: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self.write("Slice", x, *map(self.write.integers, (start, stop, axis, step)))

    def activate(self, x: str) -> str:
        op = self.pick(("Relu", "LeakyRelu", "HardSwish", "Tanh", "Clip", "Swish", "PRelu"))
        if op == "Swish":
            return self.write("Mul", x, self.write("Sigmoid", x))
        return self.write(op, x, *{"Clip": (0.0, 6.0), "PRelu": ([0.2],)}.get(op, ()))

    def window(self, x: str, width: int) -> str:
        size, kind = self.pick((3, 5)), self.pick(("depthwise", "Conv", "AveragePool", "MaxPool"))
        if kind.endswith("Pool"):
            counted = {"count_include_pad": self.pick((0, 1))} if kind == "AveragePool" else {}
            return self.write(kind, x, kernel_shape=[size] * 2, pads=[size // 2] * 4, **counted)
        kernel, step = self.pick(((size, size), (1, size), (size, 1))), self.pick((1, 1, 2))
        group = width if kind == "depthwise" else 1
        return self.conv(x, width, width, kernel, group=group, dilations=[step] * 2)


def _branches(net: _Network, x: str) -> str:
    """As in ShuffleNet, Res2Net and InceptionNeXt."""
    quarter = net.width // 4
    sizes = [quarter * n for n in net.pick(((2, 2), (1, 3), (3, 1), (1, 1, 2), (1, 1, 1, 1)))]
    ends = np.cumsum([0, *sizes]).tolist()
    if net.pick((True, False)):
        parts = net.write.split(x, sizes, 1)
    else:
        parts = [net.slice(x, 1, *ends[index : index + 2]) for index in range(len(sizes))]
    return net.write("Concat", parts[0], *map(net.window, parts[1:], sizes[1:]), axis=1)


def _ghost(net: _Network, x: str) -> str:
    half = net.activate(net.conv(x, net.width, net.width // 2))
    return net.window(
        net.write("Concat", half, net.window(half, net.width // 2), axis=1), net.width
    )


def _shuffle(net: _Network, x: str) -> str:
    groups = net.pick((2, 4))
    x = net.conv(x, net.width, net.width, group=groups)
    x = net.reshape(x, 1, groups, -1, net.rows, net.columns)
    return net.window(net.as_map(net.write("Transpose", x, perm=[0, 2, 1, 3, 4])), net.width)


def _residual(net: _Network, x: str) -> str:
    wide = net.width * net.pick((1, 2, 3))
    inner = net.activate(net.window(net.activate(net.conv(x, net.width, wide)), wide))
    return net.write("Add", x, net.conv(inner, wide, net.width))


def _excitation(net: _Network, x: str) -> str:
    op, axes = net.pick(("ReduceMean", "ReduceMax")), net.pick(([2, 3], [2], [3], [1]))
    summary, width = net.write(op, x, axes=axes), 1 if axes == [1] else net.width
    gate = net.write(net.pick(("Sigmoid", "HardSigmoid")), net.conv(summary, width, width))
    return net.write("Mul", x, gate)


def _gated(net: _Network, x: str) -> str:
    values, gates = net.write.split(net.conv(x, net.width, 2 * net.width), [net.width] * 2, 1)
    return net.write("Mul", values, net.write("Sigmoid", gates))


def _down_and_up(net: _Network, x: str) -> str:
    width, down = net.width, net.pick(("Conv", "MaxPool", "AveragePool", "SpaceToDepth", "Slice"))
    if down == "Conv":
        small = net.conv(x, width, width, (3, 3), strides=[2, 2], group=net.pick((1, width)))
    elif down == "SpaceToDepth":
        small = net.conv(net.write(down, x, blocksize=2), 4 * width, width)
    elif down == "Slice":
        rows = [net.slice(x, 2, start, net.rows, 2) for start in (0, 1)]
        cells = (net.slice(row, 3, start, net.columns, 2) for row in rows for start in (0, 1))
        small = net.conv(net.write("Concat", *cells, axis=1), 4 * width, width)
    else:
        small = net.write(down, x, kernel_shape=[2, 2], strides=[2, 2])
    up = net.pick(("nearest", "linear", "ConvTranspose", "DCR", "CRD"))
    if up == "ConvTranspose":
        size, group = net.pick((2, 4)), net.pick((1, width))
        weights = net.weights(width, width // group, size, size, terms=width // group)
        large = net.write(up, small, weights, strides=[2, 2], pads=[size // 4] * 4, group=group)
    elif up.isupper():
        large = net.write("DepthToSpace", net.conv(small, width, 4 * width), blocksize=2, mode=up)
    else:
        large = net.write("Resize", small, "", [1, 1, 2, 2], mode=up)
    return net.conv(net.write("Concat", x, large, axis=1), 2 * width, width)


def _padded(net: _Network, x: str) -> str:
    pads = net.write.integers(0, 0, *net.pick(((1, 1, 0, 0, 1, 1), (2, 0, 0, 0, 0, 2))))
    x = net.write("Pad", x, pads, mode=net.pick(("constant", "reflect", "edge")))
    return net.conv(x, net.width, net.width, (3, 3), pads=[0] * 4, group=net.pick((1, net.width)))


def _rolled(net: _Network, x: str) -> str:
    axis = net.pick((1, 2, 3))
    size = (net.width, net.rows, net.columns)[axis - 1]
    cut = net.pick((1, 2, size // 2))
    x = net.write("Concat", net.slice(x, axis, cut, size), net.slice(x, axis, 0, cut), axis=axis)
    return net.window(x, net.width)


def _normalized(net: _Network, x: str) -> str:
    groups = net.pick((1, 4, net.width))
    x = net.reshape(x, 1, groups, -1)
    x = net.as_map(net.write("InstanceNormalization", x, np.ones(groups), np.zeros(groups)))
    return net.activate(net.write("Mul", x, net.random.uniform(0.5, 2, (net.width, 1, 1))))


def _along_time(net: _Network, x: str) -> str:
    group, step = net.pick((1, 4, net.width)), net.pick((1, 2, 4))
    line = net.reshape(x, 1, net.width, -1)
    line = net.conv(line, net.width, net.width, (net.pick((3, 7)),), group=group, dilations=[step])
    return net.as_map(net.activate(line))


def _channels_last(net: _Network, x: str) -> str:
    rows = net.write("Transpose", x, perm=[0, 2, 3, 1])
    scale, shift = net.random.uniform(0.5, 2, net.width), net.random.normal(0, 0.2, net.width)
    rows = net.dense(net.write("LayerNormalization", rows, scale, shift), net.width, 2 * net.width)
    rows = net.dense(net.activate(rows), 2 * net.width, net.width)
    return net.write("Add", x, net.write("Transpose", rows, perm=[0, 3, 1, 2]))


def _attention(net: _Network, x: str) -> str:
    width, heads, count = net.width, net.pick((1, 2, 4)), net.rows * net.columns
    tokens = net.write("Transpose", net.reshape(x, 1, width, count), perm=[0, 2, 1])
    parts = net.write.split(net.dense(tokens, width, 3 * width), [width] * 3, 2)
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    queries, keys, values = (
        net.write("Transpose", net.reshape(part, 1, count, heads, -1), perm=order)
        for part, order in zip(parts, orders, strict=True)
    )
    scores = net.write("Mul", net.write("MatMul", queries, keys), 3 * (width // heads) ** -0.5)
    mixed = net.write("MatMul", net.write("Softmax", scores, axis=-1), values)
    return net.write("Add", x, net.as_map(net.write("Transpose", mixed, perm=[0, 1, 3, 2])))


_BLOCKS: tuple[Callable[[_Network, str], str], ...] = (
    *(_branches, _branches, _ghost, _shuffle, _residual, _excitation, _gated, _down_and_up),
    *(_down_and_up, _padded, _rolled, _normalized, _along_time, _channels_last, _attention),
)


def random_network(seed: int) -> RandomCase:
    net = _Network(np.random.default_rng(seed))
    blocks = [net.pick(_BLOCKS) for _ in range(2)]
    x = net.activate(net.conv("x", _INPUT_CHANNELS, net.width))
    for block in blocks:
        x = block(net, x)
    net.conv(x, net.width, _INPUT_CHANNELS)
    shape = (1, _INPUT_CHANNELS, net.rows, net.columns)
    data = net.random.normal(size=(_SAMPLES + _UNSEEN, *shape)).astype(np.float32)
    samples = [{"x": x} for x in data]
    name = f"{' and '.join(block.__name__[1:] for block in blocks)} at {net.width} channels"
    setting = SETTINGS[seed % len(SETTINGS)]
    return RandomCase(
        name, net.write.model(shape), *setting, samples[:_SAMPLES], samples[_SAMPLES:]
    )
