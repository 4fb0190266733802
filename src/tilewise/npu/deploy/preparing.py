"""Give a model the fixed shapes that an NPU needs, and mark where the user wants it cut."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from tilewise._errors import BadValueError
from tilewise.frontends.onnx.loader import true_inputs
from tilewise.ir.shapes import format_shape
from tilewise.npu.datasets.samples import Sample
from tilewise.npu.graph.builder import Names
from tilewise.npu.graph.constants import Folding, is_standard
from tilewise.npu.graph.simplifying import fold_constants
from tilewise.npu.graph.values import has_fixed_shape, operands, with_outputs
from tilewise.npu.simulation.running import open_model
from tilewise.targets.section import did_you_mean

# Another is needed only after a tensor of varying length has been padded to a fixed one.
_MOST_MEASUREMENTS = 4

_Shapes = dict[str | None, set[tuple[int, ...]]]


def fix_input_shapes(model: ir.Model, *data: Iterable[Sample]) -> list[str]:
    """A dynamic input takes the shape that all the samples have. Returns a note for each."""
    dynamic = [value for value in true_inputs(model) if not has_fixed_shape(value)]
    shapes: _Shapes = defaultdict(set)
    for sample in itertools.chain(*data) if dynamic else ():
        for name, array in sample.items():
            shapes[name].add(array.shape)
    for value in dynamic:
        first, *others = sorted(shapes[value.name])
        if others:
            raise BadValueError(
                f"An NPU takes one shape, and the samples of '{value.name}' have several, from "
                f"{format_shape(first)} to {format_shape(others[-1])}. Pad or cut them to one."
            )
        value.shape = ir.Shape(first)
    return [
        f"'{value.name}' is dynamic, and an NPU takes one shape, so it is fixed to that of the "
        f"samples: {format_shape(*shapes[value.name])}."
        for value in dynamic
    ]


def simplify(model: ir.Model, samples: Iterable[Sample], split_at: Collection[str]) -> set[str]:
    """Fold the constants and find the shapes. Returns the names of the nodes that mark the cuts.

    A cut is an Identity that the tensor's readers read instead. No rewrite reaches across it.
    """
    graph, count = model.graph, len(model.graph.outputs)
    cuts = [value for value in _named(model, split_at) if not value.is_graph_output()]
    graph.outputs.extend(cuts)  # An output keeps its name.
    fold_constants(model)
    for _ in range(_MOST_MEASUREMENTS):
        if not _adopt_measured_shapes(model, samples):
            break
        fold_constants(model)
    del graph.outputs[count:]
    names, folding, marks = Names(model), Folding(model), set()
    for value in _named(model, split_at):
        source, readers = value.producer(), list(value.uses())
        if folding.is_constant(value):
            raise BadValueError(
                f"--split-at names '{value.name}', which is a constant. Name a tensor that the "
                "model computes from its inputs."
            )
        if source is None or not readers:  # The model begins or ends there anyway.
            continue
        build = names.builder(graph, str(value.name))
        copy = build.op("Identity", value)
        copy.type, copy.shape = value.type, value.shape
        graph.insert_after(source, build.nodes)
        for node, index in readers:
            node.replace_input_with(index, copy)
        marks.add(str(build.nodes[0].name))
    return marks


def _named(model: ir.Model, names: Iterable[str]) -> Iterator[ir.Value]:
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for name in dict.fromkeys(names):
        if name not in values:
            node = next((node for node in model.graph if node.name == name), None)
            hint = f" It is a node, which gives '{node.outputs[0].name}'." if node else ""
            raise BadValueError(
                f"--split-at names '{name}', which is not a tensor of the model's main graph."
                f"{hint or did_you_mean(name, list(values))}"
            )
        yield values[name]


def _adopt_measured_shapes(model: ir.Model, samples: Iterable[Sample]) -> bool:
    """Take the types and shapes that ONNX can't infer from the data. Returns whether any is new.

    A shape is taken only if all samples give it, and the graph shows that no other could.
    """
    unknown = [
        value
        for node in model.graph
        for value in node.outputs
        if _is_a_tensor(value) and value.name and not (value.dtype and has_fixed_shape(value))
    ]
    folding = Folding(model)
    if all(value.dtype and not _may_be_fixed(value, folding) for value in unknown):
        return False
    shapes: _Shapes = defaultdict(set)
    dtypes = {}
    with open_model(with_outputs(model, (str(value.name) for value in unknown)), "a sample") as run:
        for results in map(run, samples):
            for name, array in results.items():
                if isinstance(array, np.ndarray):
                    shapes[name].add(array.shape)
                    dtypes[name] = ir.DataType.from_numpy(array.dtype)
    is_new = False
    for value in (value for value in unknown if value.name in dtypes):
        is_new |= value.dtype is None
        value.dtype, (shape, *others) = dtypes[str(value.name)], shapes[value.name]
        has_varied = any(len(shapes[source.name]) > 1 for source in _sources(value))
        if not others and _may_be_fixed(value, folding, has_varied=has_varied):
            value.shape, is_new = ir.Shape(shape), True
    return is_new


def _may_be_fixed(value: ir.Value, folding: Folding, *, has_varied: bool = True) -> bool:
    """`has_varied` says whether the shape of one of its node's operands did, among the samples."""
    node = value.producer()
    assert node is not None
    if has_varied and _fills_up(value):
        return True
    if is_standard(node, "If") or not all(map(has_fixed_shape, _sources(value))):
        return False
    is_carried = is_standard(node, "Loop") and value in node.outputs[: len(node.inputs) - 2]
    return is_carried or not folding.has_varying_shape(value)


def _is_a_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType | None)


def _fills_up(value: ir.Value) -> bool:
    """Whether it may be a tensor of varying length, padded to a fixed one."""
    node = value.producer()
    if node is not None and is_standard(node, "Slice"):
        node = operands(node)[0].producer()
    return node is not None and is_standard(node, "Pad", "Concat")


def _sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    return [] if node is None else operands(node)
