"""A MatMul and the Add of its bias as one Gemm, for a toolchain that would make two layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value, is_standard
from tilewise.npu.graph.values import is_closed, operands, sizes_of
from tilewise.npu.legalize.compound.draft import Draft, Recipe, Statistics
from tilewise.npu.legalize.job import Legalization


@dataclass(frozen=True)
class Dense:
    nodes: tuple[ir.Node, ir.Node]
    bias: ir.Value

    @property
    def inputs(self) -> Sequence[ir.Value]:
        return operands(self.nodes[0])[:1]

    def probes(self, build: NodeBuilder, *inputs: ir.Value) -> list[ir.Value]:
        return []

    def exact_recipes(self, job: Legalization) -> Iterator[Recipe]:
        yield self._write

    def fitted_recipes(self, job: Legalization, statistics: Statistics) -> Iterator[Recipe]:
        return iter(())

    def _write(self, draft: Draft) -> str:
        x, weights = operands(self.nodes[0])
        rows, (depth, width) = sizes_of(x)[:-1], sizes_of(weights)
        assert depth and width
        flat = x if len(rows) == 1 else draft.build.reshape(x, [-1, depth])
        y = draft.build.op("Gemm", flat, weights, self.bias)
        if len(rows) != 1:
            draft.build.reshape(y, [*(size or -1 for size in rows), width])
        return "MatMul and Add as Gemm"


def find_dense_layers(nodes: Sequence[ir.Node]) -> Iterator[Dense]:
    for add in (node for node in nodes if is_standard(node, "Add")):
        for product, bias in (operands(add), operands(add)[::-1]):
            node = product.producer()
            if node is None or not is_standard(node, "MatMul") or not is_closed([node, add]):
                continue
            x, weights = operands(node)
            offsets = constant_value(bias)
            is_stored = weights.const_value is not None and not weights.is_graph_input()
            if offsets is None or not (is_stored and x.shape and weights.shape):
                continue
            is_matrix = len(weights.shape) == 2 and offsets.shape == (weights.shape[1],)
            if is_matrix and sizes_of(x)[:-1].count(None) <= 1:
                yield Dense((node, add), bias)
