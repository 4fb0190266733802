"""Run the original in float, and keep all that its outputs will be judged against."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.datasets.samples import Sample, Spool
from tilewise.npu.graph.values import holds_floats, numeric_outputs
from tilewise.npu.metrics.implied import implied_by
from tilewise.npu.metrics.joins import Joins
from tilewise.npu.metrics.parts import Part, Peaks, find_parts
from tilewise.npu.metrics.sources import floats_behind
from tilewise.npu.simulation.ranges import Seen
from tilewise.npu.simulation.running import Outputs, open_model
from tilewise.npu.simulation.shapes import largest_shapes


@dataclass(frozen=True)
class TrueCase:
    """`labels` says, for each tensor that is joined of several, where each element comes from."""

    sample: Sample
    outputs: Outputs
    labels: Mapping[str, Array]

    def own(self, part: Part) -> Array | None:
        return np.isin(self.labels[part.tensor], part.labels) if part.labels else None


@dataclass(frozen=True)
class Truth:
    """`tensors` are all that is judged: the `outputs`, and the floats that any are picked from.

    `parts` are by the names that messages give them.
    """

    outputs: list[str]
    tensors: list[str]
    parts: dict[str, Part]
    cases: Spool[TrueCase]


def find_truth(
    model: ir.Model,
    samples: Iterable[Sample],
    seen: Seen,
    calibrated_on: int,
    *,
    rescaled: bool = False,
) -> Truth:
    """`seen` are the model's ranges on `calibrated_on` samples, or with `rescaled`, its scales'."""
    model = model.clone()
    joins, shapes = Joins(model), largest_shapes(model, seen)
    outputs = numeric_outputs(model)
    floats = [
        (output, tensor) for output in outputs for tensor in floats_behind(output, joins.folding)
    ]
    judged = [tensor for _, tensor in floats]
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    routes = ((value, label) for value in outputs for label in range(joins.count_routes(value)))
    implied = {route: implied_by(joins, joins.route(*route), shapes) for route in routes}
    ranked = [values[each.ranked] for each in implied.values() if each.ranked]
    tensors = list(dict.fromkeys([*outputs, *judged, *ranked]))
    peaks = {value: Peaks(joins, value) for value in judged if joins.count_routes(value) > 1}
    labels = dict(zip(peaks, joins.add_labels(peaks), strict=True)) if peaks else {}
    model.graph.outputs[:] = [*tensors, *labels.values()]

    cases, names = Spool[TrueCase](), [str(value.name) for value in tensors]
    with open_model(model, "a validation sample") as run:
        for sample in samples:
            results, marks = run(sample), {}
            for value, label in labels.items():
                name = str(value.name)
                marks[name] = np.maximum(results[str(label.name)], -1).astype(np.int16)
                peaks[value].observe(results[name], marks[name])
            cases.append(TrueCase(sample, {name: results[name] for name in names}, marks))

    parts: dict[str, Part] = {}
    for output, tensor in floats:
        name = str(output.name)
        found = [Part(name, str(tensor.name), implied_by(joins, [tensor], shapes))]
        if tensor in peaks:
            found = find_parts(name, peaks[tensor], seen, shapes, calibrated_on, rescaled=rescaled)
        has_siblings = sum(other is output for other, _ in floats) > 1
        if not (has_siblings or holds_floats(output)) and implied[output, 0].ranked:
            found = [replace(part, implied=implied[output, 0]) for part in found]
        if has_siblings:
            found = [replace(part, has_siblings=True) for part in found]
        for part in found:  # One source may give two parts, if it is scaled in two ways.
            parts[f"{part} number {len(parts) + 1}" if str(part) in parts else str(part)] = part
    return Truth([str(value.name) for value in outputs], names, parts, cases)
