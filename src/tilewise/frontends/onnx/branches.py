"""Replace each If whose condition the inputs' shapes decide by the branch that it takes.

A dead branch need not be valid for those shapes, and runtimes refuse a model that still has one.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeAlias

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tilewise.frontends.onnx.nodes import infer_outputs, subgraphs
from tilewise.frontends.onnx.tensors import Array

# Gives a value's array, if it is stored, or follows from stored values and fixed shapes.
Evaluate: TypeAlias = Callable[[ir.Value | None], Array | None]

# Sizes, axes and pads have a number or two for each axis.
_LONGEST_SETTING = 64


def fold_branches(model: ir.Model, evaluate: Evaluate) -> None:
    """Replace each If that is decided by its live branch, in place.

    The model's nodes must be sorted. What only dead branches read goes too.
    """
    nodes = list(model.graph.all_nodes())
    if not any(map(_is_if, nodes)):
        return
    copy = model.clone()
    originals = dict(zip(copy.graph.all_nodes(), nodes, strict=True))
    propagation = _Propagation(evaluate)
    decisions = list(propagation.decide(copy.graph, in_loop=False))
    if not decisions:
        return
    # An exporter may have declared the shapes that follow from a branch which is now dead.
    for twin, node in originals.items():
        for result, value in zip(twin.outputs, node.outputs, strict=True):
            if _contradict(value.shape, shape := propagation.resolve(result).shape):
                value.shape = shape
    names = Counter(value.name for graph in model.graphs() for value in _own_values(graph))
    for node, branch in decisions:
        _inline(originals[node], branch, names)
    RemoveUnusedNodesPass()(model)


class _Propagation:
    """Carries shapes and small constants forward through a copy of a model, which it spoils.

    Each decision is made from all before it, so one pass reaches the fixed point.
    """

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._replaced: dict[ir.Value, ir.Value] = {}

    def resolve(self, value: ir.Value) -> ir.Value:
        """The constant, or the live branch's result, that stands for the value, or else itself."""
        return self._replaced.get(value, value)

    def decide(self, graph: ir.Graph, *, in_loop: bool) -> Iterator[tuple[ir.Node, str]]:
        """Yield each If that is decided, inner ones first, and the name of its live branch."""
        for node in graph:
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, value and self.resolve(value))
            if in_loop:  # What a body declares may hold for its first round only.
                for value in node.outputs:
                    value.shape = None
            condition = self._setting(node.inputs[0]) if _is_if(node) else None
            if condition is not None and condition.size == 1:
                name = "then_branch" if condition.item() else "else_branch"
                branch = node.attributes[name].as_graph()
                if len(branch.outputs) == len(node.outputs):
                    yield from self.decide(branch, in_loop=in_loop)
                    for output, result in zip(node.outputs, branch.outputs, strict=True):
                        self._replaced[output] = self.resolve(result)
                    yield node, name
            elif bodies := list(subgraphs(node)):
                for body in bodies:
                    for value in body.inputs:
                        value.shape = None
                    yield from self.decide(body, in_loop=in_loop or not _is_if(node))
            else:
                self._infer(node)
                self._fold(node)

    def _setting(self, value: ir.Value | None) -> Array | None:
        tensor = None if value is None else value.const_value
        is_small = tensor is not None and tensor.size <= _LONGEST_SETTING
        return self._evaluate(value) if is_small else None

    def _infer(self, node: ir.Node) -> None:
        """Infer a node's output types. What the model declares may be stale, and gives way."""
        operands = list(filter(None, node.inputs))
        settings = {value: self._setting(value) for value in operands}
        known = {value: array for value, array in settings.items() if array is not None}
        shapes = {value: value.shape for value in operands}
        for value, (dtype, shape) in infer_outputs(node, shapes, known).items():
            value.dtype = dtype
            if shape is not None and value.shape is not None and len(value.shape) == len(shape):
                pairs = zip(shape, value.shape, strict=True)
                shape = ir.Shape(
                    [old if new == ir.SymbolicDim(None) else new for new, old in pairs]
                )
            value.shape = value.shape if shape is None else shape

    def _fold(self, node: ir.Node) -> None:
        is_known = all(value is None or value.const_value is not None for value in node.inputs)
        for value in node.outputs:
            array = None
            if is_known or node.op_type in ("Shape", "Size", "CastLike"):
                array = self._evaluate(value)
            if array is None and node.op_type in ("Shape", "Gather", "Slice") and node.inputs:
                array = self._fixed_sizes(node)
            if array is not None and array.size <= _LONGEST_SETTING and array.dtype.kind in "biuf":
                tensor = ir.tensor(array)
                constant = ir.val(value.name, tensor.dtype, array.shape, const_value=tensor)
                self._replaced[value] = constant

    def _fixed_sizes(self, node: ir.Node) -> Array | None:
        """What the node picks from a shape that is partly dynamic, if those sizes are fixed."""
        first, *settings = node.inputs
        reader = node if node.op_type == "Shape" or first is None else first.producer()
        if reader is None or reader.op_type != "Shape" or (tensor := reader.inputs[0]) is None:
            return None
        if tensor.shape is None or any(value and value.const_value is None for value in settings):
            return None
        shape = tensor.shape
        # No fixed size of a real model is 0, so that marks the dynamic ones.
        tensor.shape = ir.Shape([size if isinstance(size, int) else 0 for size in shape])
        picked = self._evaluate(node.outputs[0])
        tensor.shape = shape
        return picked if picked is not None and picked.all() else None


def _is_if(node: ir.Node) -> bool:
    return node.op_type == "If" and node.domain == ""


def _contradict(first: ir.Shape | None, second: ir.Shape | None) -> bool:
    if first is None or second is None:
        return False
    pairs = zip(first, second, strict=False)
    clash = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return clash or len(first) != len(second)


def _own_values(graph: ir.Graph) -> list[ir.Value]:
    computed = (value for node in graph for value in node.outputs)
    return [*graph.inputs, *graph.initializers.values(), *computed]


def _inline(node: ir.Node, branch_name: str, names: Counter[str | None]) -> None:
    """Put the branch in the place of the If. `names` counts the model's values by name."""
    graph, branch = node.graph, node.attributes[branch_name].as_graph()
    assert graph is not None
    # A name that was the branch's own may be in use outside it.
    for value in _own_values(branch):
        if (name := value.name) and names[name] > 1:
            names[name] -= 1
            value.name = next(
                new for n in itertools.count(2) if (new := f"{name}_{n}") not in names
            )
            names[value.name] = 1
    nodes, results = list(branch), list(branch.outputs)
    weights = list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    renamable = {value for member in nodes for value in member.outputs}
    for output, result in zip(node.outputs, results, strict=True):
        if result not in renamable:
            name = f"{node.name}/{output.name}"
            nodes.append(ir.node("Identity", [result], name=name, version=node.version))
        source = result if result in renamable else nodes[-1].outputs[0]
        renamable.discard(source)
        source.name, source.type, source.shape = output.name, output.type, output.shape
        output.replace_all_uses_with(source, replace_graph_outputs=True)
    for weight in weights:
        graph.register_initializer(weight)
    graph.insert_before(node, nodes)
    for dead in (member for body in subgraphs(node) for member in body.all_nodes()):
        for index in range(len(dead.inputs)):
            dead.replace_input_with(index, None)
    graph.remove(node, safe=True)
