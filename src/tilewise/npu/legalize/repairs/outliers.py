"""Move a tensor's outlier channels into the weights on either side of it.

One scale serves all channels of a tensor, so a few large ones leave the rest with few codes. The
node that gives the tensor divides each by a power of two, and the weights that read it multiply
by the same. In float that changes no bit.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.constants import Folding, constant_reader, is_standard
from tilewise.npu.graph.editing import drop_unused_constant
from tilewise.npu.graph.values import operands, sizes_of
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.repair import Repair, WorkingCopy, is_stored
from tilewise.npu.patterns.spellings import match_at
from tilewise.npu.quantize.grids import Floats
from tilewise.npu.quantize.schemes import has_8_bits
from tilewise.npu.simulation.running import open_session
from tilewise.npu.wording import counted
from tilewise.targets.target import Scheme

# How much of a channel's excess goes into the weights. The best of these is taken.
_SHARES = (0.3, 0.5, 0.7, 0.85, 1.0)
# A channel is an outlier at this many times the median, and moving them must cut the noise to this.
_OUTLIER, _WORTHWHILE = 3.0, 0.6
_LARGEST_FACTOR = 2.0**10
_MOST_NODES_BACK = 8
_COMMUTE_WITH_A_FACTOR = ("Relu", "LeakyRelu", "PRelu", "Identity", "Dropout", "Neg")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


@dataclass(frozen=True)
class _Constant:
    """An input of a node, whose channels have this many axes after them."""

    node: ir.Node
    index: int
    axes_after: int


@dataclass(frozen=True)
class _Site:
    """`axis` counts from the end. `divided` are the tensors that change, the last being `value`."""

    value: ir.Value
    axis: int
    readers: Sequence[ir.Node]
    constants: Sequence[_Constant]
    divided: Sequence[ir.Value]


def move_outliers(job: Legalization) -> Iterator[Repair]:
    folding, nodes = Folding(job.model), list(job.model.graph)
    # A toolchain knows a GELU by its constants, and so do our own rewrites.
    gelus = filter(None, (match_at(node, "Gelu") for node in nodes))
    fused = {node for found in gelus for node in found.nodes}
    values = (
        value
        for node in job.model.graph
        for value in node.outputs
        if not folding.is_constant(value)
    )
    sites = [
        site
        for value in values
        if value in job.calibration and (site := _site(value))
        if has_8_bits(job.scheme(site.readers[0]))
        if fused.isdisjoint(constant.node for constant in site.constants)
    ]
    for site, (peaks, powers) in zip(sites, _measure(job, sites), strict=True):
        factors = _best_factors(site, peaks, powers, job.scheme(site.readers[0]))
        if factors is not None:
            changed = [*dict.fromkeys(constant.node for constant in site.constants), *site.readers]
            strategy = (
                f"outliers of '{site.value.name}' are moved into the weights: "
                f"{counted(int((factors > 1).sum()), 'channel')}, by up to {factors.max():g} times"
            )
            yield Repair(changed, strategy, True, partial(_move, site, factors))


def _site(value: ir.Value) -> _Site | None:
    axes = {node: _read_axis(node, value) for node in value.consumers()}
    axis = next(filter(None, axes.values()), None)
    if axis is None or value.dtype != ir.DataType.FLOAT or (way := _divide(value, axis, 0)) is None:
        return None
    return _Site(value, axis, [node for node in axes if axes[node] == axis], *way)


def _read_axis(node: ir.Node, value: ir.Value) -> int | None:
    """The axis of the value whose channels the node's weights can scale."""
    if (
        not is_standard(node, "Conv", "MatMul", "Gemm")
        or value in node.inputs[1:]
        or not is_stored(node.inputs[1])
    ):
        return None
    rank = len(sizes_of(node.inputs[1]))
    if node.op_type == "Conv":
        return 1 - rank
    return -1 if rank == 2 and not node.attributes.get_int("transA") else None


def _divide(
    value: ir.Value, axis: int, level: int
) -> tuple[list[_Constant], list[ir.Value]] | None:
    """The constants to divide for each channel of the value to be, and the tensors that change."""
    node = value.producer()
    if (
        node is None
        or not is_standard(node)
        or level > _MOST_NODES_BACK
        or value is not node.outputs[0]
    ):
        return None
    op, rank, after = node.op_type, len(sizes_of(value)), -axis - 1
    stored = [index for index, operand in enumerate(node.inputs) if is_stored(operand)]
    given = [index for index, operand in enumerate(node.inputs) if operand is not None]

    def own(axes_after: Mapping[int, int]) -> tuple[list[_Constant], list[ir.Value]] | None:
        indices = [index for index in axes_after if index in given]
        constants = [_Constant(node, index, axes_after[index]) for index in indices]
        return (constants, [value]) if set(indices) <= set(stored) else None

    def through(index: int, inner: int = axis) -> tuple[list[_Constant], list[ir.Value]] | None:
        operand = operands(node)[index]
        if index in stored:
            return own({index: after})
        is_alike = (
            op == "Transpose" or sizes_of(operand)[axis:][:1] == sizes_of(value)[axis:][:1] != []
        )
        is_own = len(operand.uses()) == 1 and not operand.is_graph_output()
        way = _divide(operand, inner, level + 1) if is_alike and is_own else None
        return way and (way[0], [*way[1], value])

    if op in ("LayerNormalization", "RMSNormalization"):
        return own({1: 0, 2: 0}) if axis == -1 else None
    if op in ("BatchNormalization", "InstanceNormalization", "Conv"):
        return own({1: (rank - 1) * (op == "Conv"), 2: 0}) if rank and axis == 1 - rank else None
    if op in ("MatMul", "Gemm"):
        fits = axis == -1 and len(sizes_of(node.inputs[1])) > 1
        return own({1: node.attributes.get_int("transB", 0), 2: 0}) if fits else None
    if op in _COMMUTE_WITH_A_FACTOR or (op in _POOLS and axis == 1 - rank):
        return through(0)
    if op == "Transpose" and rank:
        return through(0, (node.attributes.get_ints("perm") or range(rank)[::-1])[axis] - rank)
    if op == "Mul":  # A constant first, since that needs no other node to change.
        return next(
            filter(None, map(through, sorted((0, 1), key=lambda index: index not in stored))), None
        )
    if op in ("Add", "Sub") and (left := through(0)) and (right := through(1)):
        return [*left[0], *right[0]], list(dict.fromkeys([*left[1][:-1], *right[1]]))
    return None


def _measure(job: Legalization, sites: Sequence[_Site]) -> list[tuple[Floats, Floats]]:
    """For each site, each channel's largest magnitude and its mean square."""
    if not sites:
        return []
    copy = WorkingCopy(job.model)
    graph, results = copy.model.graph, []
    for site in sites:
        x, rank = copy.value(site.value), len(job.calibration[site.value].shape)
        build = copy.names.builder(graph, "tilewise/probe", x.dtype)
        others = [axis for axis in range(rank) if axis != rank + site.axis]
        for op, each in (("ReduceMax", build.op("Abs", x)), ("ReduceMean", build.op("Mul", x, x))):
            results.append(build.along(op, each, others, keepdims=0) if others else each)
        graph.insert_after(copy.node(site.value.producer() or graph[0]), build.nodes)
    graph.outputs[:] = results
    peaks: list[Any] = [0.0] * len(sites)
    powers: list[Any] = [0.0] * len(sites)
    count = min(job.sample_count, max(job.effort.samples, 4))
    with open_session(copy.model) as run:
        for sample in job.track("Measuring channels", itertools.islice(job.samples, count), count):
            arrays = run(sample, "a calibration sample")
            peaks = list(map(np.fmax, peaks, arrays[::2]))
            powers = [
                total + array.astype(np.float64) / count
                for total, array in zip(powers, arrays[1::2], strict=True)
            ]
    return list(zip(peaks, powers, strict=True))


def _best_factors(site: _Site, peaks: Floats, powers: Floats, scheme: Scheme) -> Floats | None:
    live = peaks > 0
    if not (live.any() and np.isfinite(powers).all()) or peaks.max() < _OUTLIER * np.median(
        peaks[live]
    ):
        return None
    layers = [_by_channel(node) for node in site.readers]
    reach = np.max([np.abs(weights).max((2, 3)).ravel() for weights in layers], 0)
    summaries = [
        (np.abs(weights).max(3), np.einsum("gcok,gcok->gc", weights, weights), weights.shape[3])
        for weights in layers
    ]

    def noise(factors: Floats) -> float:
        """That of the tensor's rounding and of the weights', in the readers' results."""
        total = 0.0
        for largest, energy, taps in summaries:
            scales = factors.reshape(energy.shape)
            steps = (largest * scales[..., None].astype(largest.dtype)).max(1).astype(np.float64)
            if not scheme.weights_per_channel:
                steps[:] = steps.max()
            power = (powers.reshape(energy.shape) / scales**2).sum(1)
            total += (peaks / factors).max() ** 2 * (energy * scales**2).sum()
            total += taps * ((steps**2).sum(1) * power).sum()
        return total

    candidates = []
    for share in _SHARES:
        ideal = peaks**share / np.maximum(reach, reach.max() / _LARGEST_FACTOR or 1) ** (1 - share)
        excess = np.clip(ideal / np.median(ideal[live]), 1, _LARGEST_FACTOR)
        candidates.append(2.0 ** np.rint(np.log2(excess.astype(np.float64))))
    best: Floats = min(candidates, key=noise)
    return best if noise(best) < _WORTHWHILE * noise(np.ones(len(peaks))) else None


def _by_channel(reader: ir.Node) -> Array:
    """Its weights by group, input channel, output channel and tap."""
    weights: Array = constant_reader(operands(reader)[1])()
    if reader.op_type != "Conv":
        return (weights.T if reader.attributes.get_int("transB") else weights)[None, ..., None]
    groups = reader.attributes.get_int("group", 1)
    return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1).swapaxes(1, 2)


def _move(site: _Site, factors: Floats, copy: WorkingCopy) -> None:
    for constant in site.constants:
        shape = (-1,) + (1,) * constant.axes_after
        _multiply(copy.node(constant.node), constant.index, 1 / factors.reshape(shape), copy)
    readers = list(map(copy.node, site.readers))
    for reader in readers:
        if reader.op_type == "Conv":
            outputs, inputs, *kernel = constant_reader(operands(reader)[1])().shape
            rows = factors.reshape(-1, inputs)
            spread = np.repeat(rows, outputs // len(rows), 0).reshape(
                outputs, inputs, *[1] * len(kernel)
            )
        else:
            spread = factors if reader.attributes.get_int("transB") else factors[:, None]
        _multiply(reader, 1, spread, copy)

    value, name = copy.value(site.value), site.value.name
    others = [
        use for use in value.uses() if use.node not in readers and use.node.op_type != "Shape"
    ]
    for changed in map(copy.value, site.divided):
        changed.name = copy.names.fresh(f"{changed.name}/smoothed")
    if others or value.is_graph_output():
        giver, graph = value.producer(), copy.model.graph
        assert giver is not None
        build = copy.names.builder(graph, str(giver.name), value.dtype)
        restored = build.op("Mul", value, factors.reshape((-1,) + (1,) * (-site.axis - 1)))
        restored.name, restored.shape = name, value.shape
        graph.insert_after(giver, build.nodes)
        for use in others:
            use.node.replace_input_with(use.idx, restored)
        graph.outputs[:] = [restored if output is value else output for output in graph.outputs]


def _multiply(node: ir.Node, index: int, factors: Floats, copy: WorkingCopy) -> None:
    old = node.inputs[index]
    assert old is not None
    read = constant_reader(old)
    value = copy.initializer(
        f"{old.name}/smoothed",
        ir.DataType.FLOAT,
        np.broadcast_shapes(read().shape, factors.shape),
        lambda: read() * factors.astype(np.float32),
    )
    node.replace_input_with(index, value)
    if copy.names.is_new(old.name):
        drop_unused_constant(old)
