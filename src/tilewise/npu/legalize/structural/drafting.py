"""Try the recipes for a node, until one gives nodes that the target runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import infer_outputs
from tilewise.frontends.onnx.operators import is_elementwise
from tilewise.npu.check.arguments import DERIVED, at_rank
from tilewise.npu.check.placement import judge_node
from tilewise.npu.check.weights import is_quantized
from tilewise.npu.graph.builder import Names, NodeBuilder
from tilewise.npu.graph.constants import Folding, constant_value, is_standard
from tilewise.npu.graph.editing import detach
from tilewise.npu.graph.values import has_fixed_shape, holds_floats, operands, sizes_of
from tilewise.npu.legalize.exact.decompose import decompose
from tilewise.npu.legalize.structural import (
    blocks,
    fourier,
    indexing,
    recurrent,
    reductions,
    windows,
)
from tilewise.npu.legalize.structural.ranks import on_fewer_axes
from tilewise.npu.legalize.structural.recipes import RANK, VIEWS, Results, known, require
from tilewise.ops.definitions import NotApplicableError
from tilewise.targets.deployment import Deployment


class Recipe(NamedTuple):
    strategy: str
    write: Callable[[ir.Node, NodeBuilder], Results]


EXPLICIT_PADS = Recipe("with its pads written out", windows.explicit_pads)
TIME_MAJOR = Recipe("without its layout", recurrent.time_major)
_FEWER_AXES = Recipe(f"on {RANK} axes", on_fewer_axes)
_NO_IDLE_INPUTS = Recipe("without inputs that change nothing", recurrent.without_idle_inputs)
_UNROLLED = Recipe("unrolled", recurrent.unrolled)
_ONE_GROUP = Recipe("in one group", windows.in_one_group)
_NORMS = [
    Recipe("from a sum", reductions.norm_by_a_sum),
    Recipe("from a mean", reductions.norm_by_a_mean),
]
# By op, in the order of preference.
_RECIPES = {
    **{op: [TIME_MAJOR, _NO_IDLE_INPUTS, _UNROLLED] for op in ("GRU", "LSTM", "RNN")},
    "Gather": [
        Recipe("by a vector of indices", indexing.gather_by_a_vector),
        Recipe("as Slices", indexing.gather_by_slices),
        Recipe("as a MatMul", indexing.gather_by_a_product),
    ],
    "GatherND": [Recipe("along one axis", indexing.gather_nd_as_gather)],
    "GatherElements": [Recipe("along one axis", indexing.gather_elements_as_gather)],
    "Pad": [
        Recipe("without its axes", indexing.pad_on_every_axis),
        Recipe("after Slices", indexing.pad_after_slices),
        Recipe("on a map of one row", indexing.pad_as_a_map),
        Recipe("by copies of its borders", indexing.pad_by_copies),
        Recipe("with its value written out", indexing.pad_with_its_value),
    ],
    "Slice": [
        Recipe("as a Conv with strides", indexing.slice_by_a_conv),
        Recipe("as a Gather", indexing.slice_by_gathers),
    ],
    "Split": [Recipe("as Slices", indexing.split_by_slices)],
    "DepthToSpace": [Recipe("in the mode DCR", blocks.depth_to_space_by_blocks)],
    "SpaceToDepth": [Recipe("as a Conv", blocks.space_to_depth_as_conv)],
    "STFT": [Recipe("as a Conv", fourier.stft_as_conv)],
    "DFT": [Recipe("as a Conv", fourier.dft_as_conv)],
    "Conv": [EXPLICIT_PADS, _ONE_GROUP],
    "MaxPool": [EXPLICIT_PADS, Recipe("after copies of its edges", windows.max_pool_after_copies)],
    "LpPool": [EXPLICIT_PADS],
    "ConvTranspose": [
        Recipe("with a plain kernel and pads", windows.plain_conv_transpose),
        _ONE_GROUP,
    ],
    "Reshape": [Recipe("as Unsqueeze", windows.unsqueezed)],
    "AveragePool": [EXPLICIT_PADS, Recipe("with its padding", windows.pool_with_its_padding)],
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _NORMS),
    **{
        op: [Recipe("as a pool", reductions.extreme_by_a_pool)] for op in ("ReduceMax", "ReduceMin")
    },
}
# Sizes, axes and pads have a number or two for each axis.
_LONGEST_SETTING = 32


@dataclass(frozen=True)
class Draft:
    """Nodes that are in no graph yet. They count as readers until they are detached."""

    strategy: str
    nodes: list[ir.Node]
    results: Results


class Drafter:
    """With `exact_only`, no draft leaves a node that would have to be approximated.

    With `is_staged`, the CPU can reshape the model's inputs and outputs.
    """

    def __init__(
        self,
        model: ir.Model,
        deployment: Deployment,
        *,
        exact_only: bool = False,
        is_staged: bool = False,
    ) -> None:
        self.names, self._deployment, self._exact_only = Names(model), deployment, exact_only
        self.is_quantized, self._folding = is_quantized(model), Folding(model)
        self._stuck = self._tied_to(
            [] if is_staged else [*model.graph.inputs, *model.graph.outputs]
        )

    def _tied_to(self, ends: list[ir.Value]) -> set[ir.Node]:
        """The nodes that can't do without a tensor of too many axes, since the model has one."""
        tied: set[ir.Node] = set()
        while ends:
            value = ends.pop()
            if not (value.is_initializer() or self._can_reshape(len(sizes_of(value)))):
                near = {*value.consumers(), *filter(None, [value.producer()])} - tied
                tied |= near
                ends += [end for node in near for end in (*operands(node), *node.outputs)]
        return tied

    def _can_reshape(self, rank: int) -> bool:
        return rank <= RANK or not self._deployment.judge("Reshape", at_rank(rank)).is_problem

    def recipes(self, node: ir.Node) -> list[Recipe]:
        if not is_standard(node) or not node.inputs:
            return []
        own = _RECIPES.get(node.op_type, [])
        if node.op_type.startswith("Gather") and not self._folding.is_constant(operands(node)[-1]):
            own = []
        if node.op_type == "Reshape" and _rank(node) > RANK:  # An Unsqueeze has as many axes.
            own = []
        if self.is_quantized:  # New tensors would have no scales.
            return [recipe for recipe in own if recipe is EXPLICIT_PADS]
        return [*own, _FEWER_AXES] if _rank(node) > RANK and node not in self._stuck else own

    def has_too_many_axes(self, node: ir.Node) -> bool:
        """Whether the target can't even reshape one of its tensors."""
        return not self._can_reshape(_rank(node))

    def draft(self, node: ir.Node, tried: Sequence[Recipe] = ()) -> Draft | None:
        """By the first recipe whose nodes all run, or can be rewritten in turn."""
        for recipe in self.recipes(node):
            draft = None if recipe in tried else self.by_recipe(node, recipe)
            if draft and (mended := self.mended(draft, node, [*tried, recipe])):
                return mended
        return None

    def covers(self, node: ir.Node) -> bool:
        """Whether there will be a draft for the node, once its weights are read and folded."""
        if not self.recipes(node):
            return False
        inputs = [value and self._readable(value) for value in node.inputs]
        results = [ir.Value(name=old.name, type=old.type, shape=old.shape) for old in node.outputs]
        twin = ir.Node(
            "", node.op_type, inputs, node.attributes.values(), outputs=results, name=node.name
        )
        twin.version = node.version
        with _held(results):
            draft = self.draft(node if inputs == list(node.inputs) else twin)
        detach([twin, *(draft.nodes if draft else ())])
        return draft is not None

    def _readable(self, value: ir.Value) -> ir.Value:
        """Zeros stand in for weights that are on disk, or too large to compute here."""
        is_weight = (
            holds_floats(value) and has_fixed_shape(value) and self._folding.is_constant(value)
        )
        if not is_weight or constant_value(value) is not None:
            return value
        zeros = ir.tensor(np.zeros(known(value.shape).numpy(), known(value.dtype).numpy()))
        return ir.val(value.name, zeros.dtype, value.shape, const_value=zeros)

    def by_recipe(self, node: ir.Node, recipe: Recipe) -> Draft | None:
        dtype = node.inputs[0].dtype if node.inputs[0] else None
        strategy = f"{node.op_type} {recipe.strategy}"
        return self.written(node, dtype, strategy, partial(recipe.write, node))

    def written(
        self,
        node: ir.Node,
        dtype: ir.DataType | None,
        strategy: str,
        write: Callable[[NodeBuilder], Results],
    ) -> Draft | None:
        """What `write` gives, whether the target runs it or not."""
        build = self.names.builder(None, str(node.name), dtype)
        try:
            require(dtype)
            with build.attempt():
                results = write(build)
        except NotApplicableError:
            return None
        nodes = _needed(build.nodes, results)
        for new in nodes:
            _infer(new)
        return Draft(strategy, nodes, results)

    def mended(self, draft: Draft, old: ir.Node, tried: Sequence[Recipe] = ()) -> Draft | None:
        """With its own nodes rewritten where they need that. If one can't be, it is detached."""
        nodes: list[ir.Node] = []
        with _held(draft.results) as results:
            for node in draft.nodes:
                if self._will_do(node, old):
                    nodes.append(node)
                elif (inner := self.draft(node, tried)) is not None:
                    for before, after in zip(node.outputs, inner.results, strict=True):
                        if after is not None:
                            before.replace_all_uses_with(after)
                    detach([node])
                    nodes += inner.nodes
                elif self._is_lesser_evil(node, old):
                    nodes.append(node)
                else:
                    detach([*nodes, *draft.nodes])
                    return None
            mended = list(results.inputs)
        return Draft(draft.strategy, _needed(nodes, mended), mended)

    def _will_do(self, node: ir.Node, old: ir.Node) -> bool:
        """Whether a new node runs, or is left to a later step."""
        if node.op_type in VIEWS and _rank(node) > RANK:
            return (
                True  # It cancels against a neighbour's, unless the tensor is an input or output.
            )
        if self.has_too_many_axes(node):
            return False
        if not judge_node(node, self._deployment).is_problem:
            return True
        if node.op_type == "Cast" and holds_floats(node.outputs[0]):
            return old.op_type != "Cast" or _rank(old) <= RANK
        is_same = node.op_type == old.op_type and not self.has_too_many_axes(old)
        if is_same or not (is_elementwise(node.op_type) and holds_floats(node.outputs[0])):
            return False
        if (decomposition := decompose(node, self._deployment)) is not None:
            decomposition.discard()
        is_a_curve = sum(constant_value(value) is None for value in operands(node)) == 1
        return decomposition is not None or (is_a_curve and not self._exact_only)

    def _is_lesser_evil(self, node: ir.Node, old: ir.Node) -> bool:
        """A node on the CPU is better than one that stops the build."""
        new, before = (judge_node(each, self._deployment).status for each in (node, old))
        return new == "cpu" and before in ("unsupported", "broken")


def _rank(node: ir.Node) -> int:
    return int(max(DERIVED["rank"](node).values or (0,)))


@contextmanager
def _held(results: Results) -> Iterator[ir.Node]:
    """A reader of the results, so that they count as used, and follow each replacement."""
    reader = ir.Node("", "Results", results)
    try:
        yield reader
    finally:
        detach([reader])


def _needed(nodes: Sequence[ir.Node], results: Results) -> list[ir.Node]:
    """The other nodes are detached."""
    read, needed = set(results), []
    for node in reversed(nodes):
        if read.isdisjoint(node.outputs):
            detach([node])
        else:
            read.update(node.inputs)
            needed.append(node)
    return needed[::-1]


def _infer(node: ir.Node) -> None:
    small = (
        value
        for value in operands(node)[1:]
        if value.shape is not None and len(value.shape) < 2 and not holds_floats(value)
    )
    settings = {
        value: array
        for value in small
        if (array := constant_value(value)) is not None and array.size <= _LONGEST_SETTING
    }
    found = infer_outputs(node, {value: value.shape for value in operands(node)}, settings)
    for value, (dtype, shape) in found.items():
        value.dtype, value.shape = dtype, shape
