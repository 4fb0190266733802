"""STFT and DFT as a Conv, whose weights are the transform's matrix."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.legalize.structural.recipes import (
    Results,
    known,
    ranked_sizes,
    require,
    reshaped,
    setting,
    transposed,
)

# The matrix grows with the square of the length.
_LONGEST = 4096
_FIRST_OPSET_WITH_AXIS_INPUT = 20


def stft_as_conv(node: ir.Node, build: NodeBuilder) -> Results:
    """The signal is cut into blocks that lie along the channels.

    So the Conv has a kernel of a few blocks and a small stride, where NPUs limit both.
    """
    signal = known(node.inputs[0])
    batch, length, *last = ranked_sizes(signal)
    parts = known(last[0]) if last else 1
    step, window = int(known(setting(node, 1)).item()), setting(node, 2)
    if window is None:
        window = np.ones(int(known(setting(node, 3)).item()))
    frame = len(window)
    require(step > 0 and 0 < frame <= _LONGEST and frame <= (length or frame))
    spectra = np.fft.fft(_basis(frame, parts) * window.astype(np.float64))
    bins = frame // 2 + 1 if node.attributes.get_int("onesided", 1) else frame
    matrix = _interleaved(spectra[:, :bins])

    frames = length and (length - frame) // step + 1
    step = frame if frames == 1 else step
    block = math.gcd(frame, step) if frames else 1
    used = frames and (frames - 1) * step + frame
    if used and used != length:
        signal = build.slice(signal, 1, 0, used)
    blocks = build.reshape(signal, [batch or 0, used // block if used else -1, block * parts])
    result = _convolved(
        build, blocks, [batch, used and used // block, block * parts], matrix, step // block
    )
    return [build.reshape(result, [batch or 0, frames or -1, bins, 2])]


def dft_as_conv(node: ir.Node, build: NodeBuilder) -> Results:
    x = known(node.inputs[0])
    *sizes, parts = ranked_sizes(x)
    given = setting(node, 2, "axis")
    usual = 1 if build.opset < _FIRST_OPSET_WITH_AXIS_INPUT else -2
    axis = (usual if given is None else int(given.item())) % (len(sizes) + 1)
    require(axis < len(sizes))
    matrix, result_parts = _dft_matrix(node, known(sizes[axis]), known(parts))

    others = [other for other in range(len(sizes)) if other != axis]
    kept = [sizes[other] for other in others]
    is_last = all(size == 1 for size in sizes[axis + 1 :])
    order = [] if is_last else [*others, axis, len(sizes)]
    count = None if None in kept else math.prod(map(known, kept))
    rows = reshaped(build, transposed(build, x, order), [1, count, len(matrix)])
    result = _convolved(build, rows, [1, count, len(matrix)], matrix, 1)
    kept.insert(axis if is_last else len(kept), matrix.shape[1] // result_parts)
    result = reshaped(build, result, [*kept, result_parts])
    return [transposed(build, result, np.argsort(order).tolist())]


def _dft_matrix(node: ir.Node, size: int, parts: int) -> tuple[Array, int]:
    """From the input's numbers to the result's, and whether those come in pairs: 2, or else 1."""
    inverse, onesided = (node.attributes.get_int(name, 0) for name in ("inverse", "onesided"))
    given = setting(node, 1)
    length = (
        int(given.item()) if given is not None else 2 * size - 2 if inverse & onesided else size
    )
    require(length > 0 and max(length, size) <= _LONGEST)
    basis = _basis(size, parts)
    if inverse and onesided:
        require(parts == 2 and size == length // 2 + 1)  # Runtimes disagree on any other.
        return np.fft.irfft(basis, length), 1
    spectra = (np.fft.ifft if inverse else np.fft.fft)(basis, length)
    return _interleaved(spectra[:, : length // 2 + 1] if onesided else spectra), 2


def _basis(size: int, parts: int) -> Array:
    """The signal that each of the input's numbers stands for: a real one, or an imaginary one."""
    return np.kron(np.eye(size), np.array([[1], [1j]])[:parts])


def _interleaved(spectra: Array) -> Array:
    return np.stack([spectra.real, spectra.imag], -1).reshape(len(spectra), -1)


def _convolved(
    build: NodeBuilder, blocks: ir.Value, sizes: Sequence[int | None], matrix: Array, stride: int
) -> ir.Value:
    """From blocks of (batch, count, width) to the elements of (batch, frames, columns)."""
    batch, count, width = sizes[0], sizes[1], known(sizes[2])
    kernel = len(matrix) // width
    weights = np.ascontiguousarray(matrix.reshape(kernel, width, -1).transpose(2, 1, 0))
    if count == 1:
        channels = reshaped(build, blocks, [batch, width, 1])
    else:
        channels = transposed(build, blocks, [0, 2, 1])
    result = build.op("Conv", channels, weights, strides=[stride])
    return result if count == kernel else transposed(build, result, [0, 2, 1])
