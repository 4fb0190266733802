"""Give each node a stage: the fewest stages, and then the least data across them.

Stages alternate between the devices, and a node's stage is no earlier than those of its operands.
For a given sequence of devices that is a minimum cut, in a network with a vertex for each claim
"this node is in stage k or later" (Ishikawa's construction for ordered labels).
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from tilewise._errors import BadValueError
from tilewise.frontends.onnx.nodes import QUANTIZATION_OPS
from tilewise.npu.deploy.dataflow import Dataflow
from tilewise.npu.deploy.work import Work
from tilewise.npu.graph.values import holds_floats

NPU, CPU = "npu", "cpu"
LEAST_SHARE = 0.9

# Beside an element that crosses, one that a node computes counts only enough to break ties.
_TIE = 1 / 64
# Vendors' runtimes are made for tensors of floats, so any other crosses only where it must.
_AWKWARD = 64
# SciPy's flows are 32-bit integers.
_NEVER = 1 << 29

_Devices = tuple[str, ...]
_NodeCost = Callable[[ir.Node, int], float]


@dataclass(frozen=True)
class Partition:
    """`stages` has each node's place in `devices`, both by name. A stage may be empty."""

    devices: _Devices
    stages: Mapping[str | None, int]

    def device(self, node: ir.Node) -> str:
        return self.devices[self.stages[node.name]]


class Partitioner:
    """`cuts` names the nodes that must be in a later stage than their operand."""

    def __init__(self, flow: Dataflow, work: Work, cuts: Collection[str]) -> None:
        self._flow, self._work, self._cuts = flow, work, cuts

    def best(self, on_cpu: Collection[ir.Node], rather_on_cpu: Collection[ir.Node]) -> Partition:
        """With enough of the multiply-accumulates on the NPU, or else nearly all that can be."""
        nodes, work = self._flow.nodes, self._work
        weights = work.macs
        if not any(weights.values()):
            weights = {node: work.touched(node) * (node not in on_cpu) for node in nodes}
        weights = {node: weights[node] * (node.name not in self._cuts) for node in nodes}
        total = sum(weights.values())

        @functools.cache
        def most_on_npu(devices: _Devices) -> Partition | None:
            def cost(node: ir.Node, stage: int) -> float:
                if devices[stage] == CPU:
                    return 0 if node in on_cpu else weights[node] + 1e-6 * max(total, 1)
                return math.inf if node in on_cpu else 0

            return self._solve(devices, cost, counts_data=False)

        def share(found: Partition) -> int:
            return sum(weights[node] for node in nodes if found.device(node) == NPU)

        def solved(count: int) -> list[Partition]:
            orders = (itertools.cycle(pair) for pair in ((NPU, CPU), (CPU, NPU)))
            found = (most_on_npu(tuple(itertools.islice(order, count))) for order in orders)
            return list(filter(None, found))

        enough = self._enough_stages(on_cpu)
        if not solved(enough):
            raise BadValueError(
                "--split-at names a sequence, or a tensor that a quantized model is about to "
                "round. Name a tensor, after its DequantizeLinear."
            )
        possible = max(map(share, solved(enough)))
        wanted = LEAST_SHARE * (total if possible >= LEAST_SHARE * total else possible)

        def candidates(count: int) -> list[Partition]:
            return [found for found in solved(count) if share(found) >= wanted]

        least = bisect.bisect_left(range(enough), True, 1, key=lambda n: bool(candidates(n)))
        # Between the two NPU stages of a cut lies a CPU stage that is empty.
        counts = range(least, least + 2 * len(self._cuts) + 1)
        first = min(
            (found for count in counts for found in candidates(count)),
            key=lambda found: (len(self._used(found)), -share(found)),
        )
        used = self._used(first)

        def refined(node: ir.Node, stage: int) -> float:
            device = first.devices[stage]
            if node.name in self._cuts:
                return 0
            is_bound = node in on_cpu or (weights[node] and first.device(node) == NPU)
            if stage not in used or (is_bound and device != first.device(node)):
                return math.inf
            return _TIE * work.touched(node) * ((device == CPU) != (node in rather_on_cpu))

        return self._solve(first.devices, refined, counts_data=True) or first

    def following(self, earlier: Partition, on_cpu: Collection[str | None]) -> Partition:
        """For the model once it is rewritten. Its old nodes keep their devices if they can."""
        used = set(earlier.stages.values())

        def cost(node: ir.Node, stage: int) -> float:
            old, size = earlier.stages.get(node.name), self._work.touched(node)
            if node.name in self._cuts:
                return 0
            if stage not in used or (node.name in on_cpu and earlier.devices[stage] == NPU):
                return math.inf
            if old is not None:
                return _AWKWARD * size * (stage != old)
            return _AWKWARD * size * (earlier.devices[stage] == CPU)

        found = self._solve(earlier.devices, cost, counts_data=True)
        return found or self.best([node for node in self._flow.nodes if node.name in on_cpu], ())

    def _enough_stages(self, on_cpu: Collection[ir.Node]) -> int:
        """With these, no node has to leave the NPU for want of one."""
        changes: dict[ir.Node, int] = {}
        for node in self._flow.nodes:
            steps = (
                changes[giver] + ((giver in on_cpu) != (node in on_cpu))
                for giver in self._flow.before(node)
            )
            changes[node] = max(steps, default=0) + 2 * (node.name in self._cuts)
        return max(changes.values(), default=0) + 3

    def _used(self, partition: Partition) -> set[int]:
        return {stage for name, stage in partition.stages.items() if name not in self._cuts}

    def _solve(self, devices: _Devices, cost: _NodeCost, *, counts_data: bool) -> Partition | None:
        """The cheapest partition, or None if the stages are too few."""
        flow, count, network = self._flow, len(devices), _Network()

        def claim(node: ir.Node | None, stage: int) -> Hashable:
            """That the node is in this stage or later. An input is there from the start."""
            if stage <= 0:
                return _TRUE
            return _FALSE if node is None or stage >= count else (node, stage)

        for node, stage in itertools.product(flow.nodes, range(count)):
            network.charge(claim(node, stage), claim(node, stage + 1), cost(node, stage))
            network.charge(claim(node, stage + 1), claim(node, stage), math.inf)
            gap = node.name in self._cuts
            for giver in flow.before(node):
                network.charge(claim(giver, stage), claim(node, stage + gap), math.inf)
        for (value, readers), stage in itertools.product(flow.readers.items(), range(1, count)):
            source, size = value.producer(), self._crossing(value)
            if not (counts_data or size == math.inf):
                continue
            # The model's own inputs and outputs cross only if a CPU stage lies in their way.
            if source is None and (stage > 1 or devices[0] == NPU):
                continue
            later = [claim(reader, stage) for reader in readers]
            later += [_TRUE] * (
                value.is_graph_output() and devices[stage:] == (CPU,) and size < math.inf
            )
            for each in later:
                network.charge(each, (value, stage), math.inf)
            network.charge((value, stage), claim(source, stage), size)
        if (true := network.true_claims()) is None:
            return None
        stages = {
            node.name: sum(claim(node, stage) in true for stage in range(1, count))
            for node in flow.nodes
        }
        return Partition(devices, stages)

    def _crossing(self, value: ir.Value) -> float:
        """A quantized model's rounding stays with the node whose result it rounds."""
        source, readers = value.producer(), self._flow.readers[value]
        is_rounded = bool(readers) and all(node.op_type in QUANTIZATION_OPS for node in readers)
        if source is not None and (is_rounded or not isinstance(value.type, ir.TensorType | None)):
            return math.inf
        is_usual = holds_floats(value) and value.shape is not None and len(value.shape) > 0
        return self._work.elements(value) * (1 if is_usual else _AWKWARD)


_TRUE, _FALSE = "true", "false"


class _Network:
    def __init__(self) -> None:
        self._vertices: dict[Hashable, int] = {None: 0, _TRUE: 1, _FALSE: 2}
        # The first edge caps the flow, which would overflow where no cut is allowed.
        self._edges = [(0, 1, math.inf)]

    def charge(self, first: Hashable, second: Hashable, cost: float) -> None:
        """Make it cost this much if the first claim is true and the second false."""
        if cost and first != second:
            ends = (self._vertices.setdefault(end, len(self._vertices)) for end in (first, second))
            self._edges.append((next(ends), next(ends), cost))

    def true_claims(self) -> set[Hashable] | None:
        """Those of the cheapest choice, or None if every choice costs infinitely much."""
        starts, ends, costs = map(np.array, zip(*self._edges, strict=True))
        scale = _NEVER / 2 / max(costs[np.isfinite(costs)].sum(), 1e-30)
        whole = np.minimum(np.ceil(costs * scale), _NEVER).astype(np.int64)
        # Some releases of SciPy's graph functions take only 32-bit indices.
        places = starts.astype(np.int32), ends.astype(np.int32)
        capacities = csr_array((whole, places), shape=(len(self._vertices),) * 2)
        capacities.data = np.minimum(capacities.data, _NEVER).astype(np.int32)
        result = maximum_flow(capacities, 0, 2)
        if result.flow_value >= _NEVER:
            return None
        reached = set(breadth_first_order(capacities > result.flow, 0)[0].tolist())
        return {claim for claim, vertex in self._vertices.items() if vertex in reached}
