"""Calibrate a whole model with onnxruntime, in its subgraphs too.

The model is given extra nodes that reduce each tensor to a short summary, so neither the tensors
nor the samples are ever held together. Summaries combine by their element-wise minimum.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.datasets.samples import Sample
from tilewise.npu.graph.builder import Names, NodeBuilder
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.values import all_values
from tilewise.npu.quantize.calibration import Calibration, Observed
from tilewise.npu.simulation.running import open_session

_MAX_RANK = 8
# The minimum, minus the maximum, 1 if all is finite, and minus each size; 1 stands for no axis.
_SUMMARY_LENGTH = 3 + _MAX_RANK
FIRST_OPSET_WITH_WHERE = 9

# A calibration by name, which holds for every copy of a model.
Seen: TypeAlias = dict[str | None, Observed]
_Summarize = Callable[[NodeBuilder, ir.Value], ir.Value]


def measure_ranges(
    model: ir.Model,
    values: Iterable[ir.Value],
    samples: Callable[[], Iterable[Sample]],
    on_result: Callable[[Sample, list[Array]], None] = lambda *_: None,
    label: str = "calibration sample",
) -> Calibration[ir.Value]:
    """What was seen of each value that held a finite number on some sample.

    `on_result` is given each sample, with the model's own outputs for it.
    """
    seen = _measure(model, values, samples(), on_result, label, _summarize)
    # To leave out what is not finite takes several times as long, and is seldom needed.
    if doubtful := [value for value, it in seen.items() if not it.all_finite]:
        seen |= _measure(model, doubtful, samples(), lambda *_: None, label, _summarize_finite)
    return Calibration((v, it) for v, it in seen.items() if np.isfinite([it.low, it.high]).all())


def by_name(calibration: Mapping[ir.Value, Observed]) -> Seen:
    """Two branches of an If may each have a tensor of one name, and then share a range."""
    seen: Seen = {}
    for value, observed in calibration.items():
        name = value.name
        seen[name] = seen[name] | observed if name in seen else observed
    return seen


def _measure(
    model: ir.Model,
    values: Iterable[ir.Value],
    samples: Iterable[Sample],
    on_result: Callable[[Sample, list[Array]], None],
    label: str,
    summarize: _Summarize,
) -> dict[ir.Value, Observed]:
    copy = model.clone()
    twins = dict(zip(all_values(model), all_values(copy), strict=True))
    instruments = _Instruments(copy, summarize)
    summaries = {value: instruments.summary(twins[value]) for value in dict.fromkeys(values)}
    measured = {value: summary for value, summary in summaries.items() if summary is not None}
    own_outputs = len(copy.graph.outputs)
    copy.graph.outputs.extend(measured.values())

    least = np.full((len(measured), _SUMMARY_LENGTH), np.inf)
    set_by = np.zeros((len(measured), 2), int)
    with open_session(copy) as run:
        for index, sample in enumerate(samples):
            results = run(sample, f"{label} {index}")
            latest = np.reshape(results[own_outputs:], least.shape)
            set_by[latest[:, :2] < least[:, :2]] = index
            least = np.fmin(least, latest)
            on_result(sample, results[:own_outputs])
    rows = zip(measured, least.tolist(), map(tuple, set_by.tolist()), strict=True)
    return {
        value: Observed(low, -minus_high, finite >= 1, tuple(int(-s) for s in sizes if s <= 0), by)
        for value, (low, minus_high, finite, *sizes), by in rows
    }


class _Instruments:
    """Adds the measuring nodes to a model."""

    def __init__(self, model: ir.Model, summarize: _Summarize) -> None:
        self._model, self._summarize = model, summarize
        self._names = Names(model)
        self._owners = {
            attribute.as_graph(): node
            for node in model.graph.all_nodes()
            for attribute in node.attributes.values()
            if attribute.type == ir.AttributeType.GRAPH and is_standard(node, "If", "Loop", "Scan")
        }

    def summary(self, value: ir.Value) -> ir.Value | None:
        """The value's summary in the main graph, unless no way leads out of its subgraph."""
        graph, producer = value.graph, value.producer()
        assert isinstance(graph, ir.Graph)
        build = self._builder(graph)
        summary = self._summarize(build, value)
        if producer is not None:
            graph.insert_after(producer, build.nodes)
        else:
            graph.extend(build.nodes)
        while graph is not self._model.graph:
            owner = self._owners.get(graph)
            if owner is None:
                return None
            summary = self._pass_out(_typed(summary), graph, owner)
            assert owner.graph is not None
            graph = owner.graph
        return _typed(summary)

    def _pass_out(self, summary: ir.Value, body: ir.Graph, owner: ir.Node) -> ir.Value:
        """Make the summary one more output of the If, Loop or Scan."""
        assert owner.graph is not None
        owner.resize_outputs(len(body.outputs) + (owner.op_type != "Loop"))
        body.outputs.append(summary)
        result = owner.outputs[-1]
        result.name = self._names.fresh("tilewise/summary")
        if owner.op_type == "If":
            branches = [owner.attributes[key].as_graph() for key in ("then_branch", "else_branch")]
            other = next(branch for branch in branches if branch is not body)
            build = self._builder(other)
            other.outputs.append(_typed(build.op("Identity", _nothing_seen(build))))
            other.extend(build.nodes)
            return result
        for key in ("scan_output_axes", "scan_output_directions"):
            if key in owner.attributes:
                owner.attributes[key] = ir.AttrInt64s(key, [*owner.attributes[key].as_ints(), 0])
        build = self._builder(owner.graph)
        # A loop may run no times, and then has no rows.
        rows = build.reshape(result, [-1])
        rows = build.op("Concat", rows, _nothing_seen(build), axis=0)
        least = build.along(
            "ReduceMin", build.reshape(rows, [-1, _SUMMARY_LENGTH]), [0], keepdims=0
        )
        owner.graph.insert_after(owner, build.nodes)
        return least

    def _builder(self, graph: ir.Graph) -> NodeBuilder:
        return self._names.builder(graph, "tilewise/measure")


def _summarize(build: NodeBuilder, value: ir.Value) -> ir.Value:
    """Right if the tensor's sum is finite, which it says in place of whether all of it is."""
    x = _flat(build, value)
    low, high, total = (build.op(op, x) for op in ("ReduceMin", "ReduceMax", "ReduceSum"))
    finite = _is_finite(build, total)
    return _packed(build, value, low, build.op("Neg", high), _as_float(build, finite))


def _summarize_finite(build: NodeBuilder, value: ir.Value) -> ir.Value:
    x = _flat(build, value)
    finite, infinity = _is_finite(build, x), build.constant(np.inf, np.float32)
    parts = []
    for signed in (x, build.op("Neg", x)):
        can_mask = build.opset >= FIRST_OPSET_WITH_WHERE
        masked = build.op("Where", finite, signed, infinity) if can_mask else signed
        parts.append(build.op("ReduceMin", masked))
    return _packed(build, value, *parts, build.op("ReduceMin", _as_float(build, finite)))


def _packed(build: NodeBuilder, value: ir.Value, *parts: ir.Value) -> ir.Value:
    sizes = build.op("Neg", _as_float(build, build.op("Shape", value)))
    no_axes = build.constant(np.ones(_MAX_RANK), np.float32)
    padded = build.op("Concat", *parts, sizes, no_axes, axis=0)
    return build.op("Gather", padded, build.constant(np.arange(_SUMMARY_LENGTH), np.int64))


def _flat(build: NodeBuilder, x: ir.Value) -> ir.Value:
    return build.reshape(x if x.dtype == ir.DataType.FLOAT else _as_float(build, x), [-1])


def _as_float(build: NodeBuilder, x: ir.Value) -> ir.Value:
    return build.op("Cast", x, to=ir.DataType.FLOAT)


def _is_finite(build: NodeBuilder, x: ir.Value) -> ir.Value:
    return build.op("Less", build.op("Abs", x), build.constant(np.inf, np.float32))


def _nothing_seen(build: NodeBuilder) -> ir.Value:
    return build.constant(np.full(_SUMMARY_LENGTH, np.inf), np.float32)


def _typed(summary: ir.Value) -> ir.Value:
    summary.dtype, summary.shape = ir.DataType.FLOAT, ir.Shape([_SUMMARY_LENGTH])
    return summary
