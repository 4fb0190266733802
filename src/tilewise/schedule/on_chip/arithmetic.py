"""The numbers of the tile simulator: how a value is held in a buffer, and how an op is computed."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewise.ir.dtypes import FLOAT32, Array, DType
from tilewise.ir.node import Node
from tilewise.npu.quantize.calibration import Calibration
from tilewise.npu.quantize.grids import code_range
from tilewise.npu.quantize.simulation import Quantizer
from tilewise.schedule.on_chip.program import COUNT, FILL, Evaluate, TileProgram
from tilewise.targets.target import Scheme


class Arithmetic:
    """Buffers hold values as they are, and ops are Tilewise's own kernels."""

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate

    def encode(self, node: Node, values: Array) -> Array:
        return values

    def decode(self, node: Node, held: Array) -> Array:
        return held

    def apply(self, node: Node, values: Sequence[Array]) -> Array:
        return values[0] if node.op == FILL else self._evaluate(node, values)

    def compute(self, node: Node, operands: Sequence[Array], workspace: Array) -> Array:
        values = [self.decode(arg, held) for arg, held in zip(node.args, operands, strict=True)]
        return self.encode(node, self.apply(node, values))


class CodeArithmetic(Arithmetic):
    """Floats are held as codes, on grids that span the values of this very run."""

    def __init__(
        self,
        evaluate: Evaluate,
        program: TileProgram,
        codes: DType,
        known: Mapping[Node, Array],
    ) -> None:
        """`known` has the whole of every input and count, and every scalar."""
        super().__init__(evaluate)
        self._program = program
        self._grids = Quantizer(Scheme(codes.name), self._calibrate(known)).grids
        self._tables: dict[Node, Array] = {}
        self._lowest, highest = code_range(codes.name)
        every_code = np.arange(self._lowest, highest + 1).astype(codes)
        for node, rule in program.work.items():
            if rule.is_table:
                operands = [
                    every_code if arg in program.footprints else known[arg] for arg in node.args
                ]
                self._tables[node] = super().compute(node, operands, every_code)

    def _calibrate(self, known: Mapping[Node, Array]) -> Calibration[Node]:
        program, calibration = self._program, Calibration[Node]()
        values = {**known, **{node: known[node].astype(node.dtype) for node in program.loads}}
        last_reader = {arg: node for node in program.work for arg in node.args}
        for node in (*program.loads, *program.work):
            if node in program.work and node.op != COUNT:
                values[node] = self.apply(node, [values[arg] for arg in node.args])
            if node.dtype == FLOAT32:
                calibration.observe(node, values[node])
            for arg in program.tiles_read(node):
                if last_reader.get(arg) is node:
                    del values[arg]
        return calibration

    def encode(self, node: Node, values: Array) -> Array:
        return self._grids[node].quantize(values) if node in self._grids else values

    def decode(self, node: Node, held: Array) -> Array:
        return self._grids[node].dequantize(held) if node in self._grids else held

    def compute(self, node: Node, operands: Sequence[Array], workspace: Array) -> Array:
        if node not in self._tables:
            return super().compute(node, operands, workspace)
        table = workspace.view(self._tables[node].dtype)
        table[:] = self._tables[node]
        [tile] = self._program.tiles_read(node)
        looked_up: Array = table[operands[node.args.index(tile)].astype(np.intp) - self._lowest]
        return looked_up
