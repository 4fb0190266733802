"""Run a rewrite's wide tensors a slice at a time, so that its memory is that of its input.

A 1x1 Conv may make hundreds of channels of each one. All that happens to them until they are
narrow again is the same at each position, so it can go into a Scan over the positions.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS
from tilewise.frontends.onnx.operators import is_elementwise
from tilewise.npu.graph.builder import Names, NodeBuilder
from tilewise.npu.graph.constants import Folding, is_standard
from tilewise.npu.graph.values import operands, outside_values
from tilewise.npu.simulation.shapes import Shapes

# 16 MB in float32 is worth slicing, and slices of 2 MB stay near the cache.
_WIDE_ELEMENTS, _SLICE_ELEMENTS = 1 << 22, 1 << 19
# Less widening than this is the model's own business.
_WIDENING = 4
_FIRST_OPSET_WITH_DYNAMIC_PADS = 11


def in_slices(model: ir.Model, shapes: Shapes) -> ir.Model:
    """The model, or a copy that gives the same values under the same names."""
    if model.opset_imports[""] < _FIRST_OPSET_WITH_DYNAMIC_PADS or not any(_regions(model, shapes)):
        return model
    copy = model.clone()
    folding, names = Folding(copy), Names(copy)
    for nodes in list(_regions(copy, shapes)):
        if all(_is_pointwise(node, shapes, folding) for node in nodes):
            _scan(nodes, shapes, folding, names)
    return copy


def _regions(model: ir.Model, shapes: Shapes) -> Iterator[list[ir.Node]]:
    """Nodes, in order, that wide tensors connect."""
    narrow_size: dict[ir.Value, float] = {}
    regions: dict[ir.Node | None, list[ir.Node]] = {}
    for node in model.graph:
        wide = [value for value in operands(node) if value in narrow_size]
        if wide:
            size = min(narrow_size[value] for value in wide)
        elif is_standard(node, "Conv"):
            size = math.prod(shapes.get(operands(node)[0].name, (math.inf,)))
        else:
            continue
        for value in node.outputs:
            if math.prod(shapes.get(value.name, ())) >= max(_WIDE_ELEMENTS, _WIDENING * size):
                narrow_size[value] = size
        if wide or node.outputs[0] in narrow_size:
            joined = {id(it): it for it in (regions[value.producer()] for value in wide)}
            region = [*(member for it in joined.values() for member in it), node]
            regions.update(dict.fromkeys(region, region))
    order = {node: index for index, node in enumerate(regions)}
    for region in {id(it): it for it in regions.values()}.values():
        yield sorted(region, key=order.__getitem__)


def _is_pointwise(node: ir.Node, shapes: Shapes, folding: Folding) -> bool:
    if any(value.name not in shapes for value in (*operands(node), *node.outputs)):
        return False
    result = shapes[node.outputs[0].name]
    if is_standard(node, "Conv"):
        x, weights = (shapes[value.name] for value in operands(node)[:2])
        return set(weights[2:]) == {1} and x[2:] == result[2:]
    if not (node.op_type in QUANTIZATION_OPS or is_elementwise(node.op_type)):
        return False
    return all(
        math.prod(shape[2 - len(result) :]) == 1 == math.prod(shape[: 1 - len(result)])
        if folding.is_constant(value) or not shape
        else len(shape) == len(result) and (shape[0], shape[2:]) == (result[0], result[2:])
        for value in operands(node)
        for shape in [shapes[value.name]]
    )


def _scan(nodes: list[ir.Node], shapes: Shapes, folding: Folding, names: Names) -> None:
    """Move the nodes into a Scan, unless one needs what another's reader makes."""
    graph, inside = nodes[0].graph, set(nodes)
    assert graph is not None
    reads = [it for it in outside_values(nodes) if shapes[it.name] and not folding.is_constant(it)]
    results = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not inside.issuperset(value.consumers())
    ]
    if any(inside.intersection(value.consumers()) for value in results):
        return
    between = itertools.takewhile(
        lambda it: it is not nodes[-1], itertools.dropwhile(lambda it: it is not nodes[0], graph)
    )
    later: dict[ir.Node, None] = {}
    for node in between:
        if node not in inside and any(it in inside or it in later for it in node.predecessors()):
            later[node] = None
    if not reads or any(it.producer() in later for it in outside_values(nodes)):
        return
    widest = max(math.prod(shapes[node.outputs[0].name]) for node in nodes)
    count, spatial_axes = math.ceil(widest / _SLICE_ELEMENTS), len(shapes[reads[0].name]) - 2

    build = names.builder(graph, "tilewise/slices")
    stacks = [_stack(build, x, count, shapes[x.name][1], spatial_axes) for x in reads]
    slices = {x: ir.val(names.fresh(f"{x.name}/slice"), x.dtype) for x in reads}
    build.op("Scan", *stacks, num_scan_inputs=len(stacks))
    scan = build.nodes[-1]
    scan.resize_outputs(len(results))
    wholes = []
    for scanned, result in zip(scan.outputs, results, strict=True):
        scanned.name = names.fresh("tilewise/slices")
        wholes.append(_unstack(build, scanned, reads[0], shapes[result.name][1]))
    graph.remove(list(later))
    graph.insert_after(nodes[-1], [*build.nodes, *later])
    for whole, result in zip(wholes, results, strict=True):
        whole.type, whole.name = result.type, result.name
        result.name = names.fresh("tilewise/slice")
        result.replace_all_uses_with(whole, replace_graph_outputs=True)

    graph.remove(nodes)
    for node in nodes:
        node.outputs[0].shape = None
        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, value and slices.get(value, value))
    body = ir.Graph(list(slices.values()), results, nodes=nodes, name=f"{scan.name}/body")
    scan.attributes.add(ir.AttrGraph("body", body))


def _stack(build: NodeBuilder, x: ir.Value, count: int, channels: int, axes: int) -> ir.Value:
    """As `count` maps of one row. The last position is repeated to fill them, so ranges hold."""
    rows = build.op("Transpose", build.reshape(x, [0, 0, -1]), perm=[1, 0, 2])
    rows = build.reshape(rows, [channels, -1])
    lacking = build.op("Mod", build.op("Neg", build.op("Shape", rows)), _ints(build, count))
    pads = build.op("Mul", lacking, _ints(build, 0, 1))
    rows = build.op("Pad", rows, build.op("Concat", _ints(build, 0, 0), pads, axis=0), mode="edge")
    maps = build.op("Transpose", build.reshape(rows, [channels, count, -1]), perm=[1, 0, 2])
    return build.reshape(maps, [count, 1, channels, *[1] * (axes - 1), -1])


def _unstack(build: NodeBuilder, maps: ir.Value, like: ir.Value, channels: int) -> ir.Value:
    def part(x: ir.Value, start: int, end: ir.Value, axis: int = 0) -> ir.Value:
        return build.op("Slice", x, _ints(build, start), end, _ints(build, axis))

    shape = build.op("Shape", like)
    batch, rest = part(shape, 0, _ints(build, 1)), part(shape, 2, _ints(build, 2**62))
    positions = build.op("Mul", batch, build.op("ReduceProd", rest))
    rows = build.op("Transpose", build.reshape(maps, [0, channels, -1]), perm=[1, 0, 2])
    rows = part(build.reshape(rows, [channels, -1]), 0, positions, axis=1)
    by_channel = build.op("Concat", _ints(build, channels), batch, _ints(build, -1), axis=0)
    whole = build.op("Transpose", build.op("Reshape", rows, by_channel), perm=[1, 0, 2])
    return build.op("Reshape", whole, build.op("Concat", _ints(build, 0, 0), rest, axis=0))


def _ints(build: NodeBuilder, *numbers: int) -> ir.Value:
    return build.constant(numbers, np.int64)
