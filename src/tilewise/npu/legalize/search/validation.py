"""The samples that a model is judged on, and the outputs that are true for them."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.npu.datasets.samples import Sample, Spool
from tilewise.npu.graph.constants import Folding
from tilewise.npu.graph.values import (
    all_values,
    holds_floats,
    numeric_outputs,
    operands,
    with_outputs,
)
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.qdq import without_rounding
from tilewise.npu.legalize.search.choosing import Scores
from tilewise.npu.metrics.joins import Joins
from tilewise.npu.metrics.parts import Part, Peaks, find_parts
from tilewise.npu.simulation.ranges import Seen, by_name, measure_ranges
from tilewise.npu.simulation.running import Case, snr_of
from tilewise.npu.wording import counted

# An SNR over this many values is good to 0.1 dB, if they are independent.
_ENOUGH_VALUES = 4096
# Samples differ more than their values do, so a few are taken even of a large output.
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 64
_MOST_RECALIBRATED = 16


@dataclass(frozen=True)
class Validation:
    """`judged` names, for each output, the tensor that stands for it. `cases` hold the true values
    of those `tensors`, and after them the labels of the `joined` ones. `parts` has what gets an
    SNR, by the name that messages give it. `seen` has the ranges of the rewrites' inputs.

    `extremes` are the calibration samples that set the ends of the rewrites' ranges, which are
    enough to calibrate the tensors inside a rewrite.
    """

    judged: dict[str, str]
    joined: list[str]
    parts: dict[str, Part]
    cases: Spool[Case]
    seen: Seen
    extremes: Spool[Sample]
    notes: list[str]

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(self.judged.values()))

    def scores(
        self, results: Iterable[tuple[Sequence[Any], Sequence[Any]]], names: Collection[str]
    ) -> Scores:
        """For these parts, over pairs of a case's arrays and other values of the `tensors`."""
        tensors = self.tensors
        places = {tensor: place for place, tensor in enumerate(tensors)}

        def pick(part: Part, true: Sequence[Any], other: Sequence[Any]) -> tuple[Any, Any]:
            tensor = self.judged[part.output]
            wanted, got = true[places[tensor]], other[places[tensor]]
            if not part.labels or wanted.shape != got.shape:
                return wanted, got
            is_own = np.isin(true[len(tensors) + self.joined.index(tensor)], part.labels)
            return wanted[is_own], got[is_own]

        pairs = ([pick(self.parts[name], *result) for name in names] for result in results)
        snrs = snr_of(([a for a, _ in pair], [b for _, b in pair]) for pair in pairs)
        return dict(zip(names, snrs, strict=True))

    def worst(self, scores: Scores) -> dict[str, float | None]:
        """By output, the SNR of its worst part. One that can't be compared is the worst."""
        worst: dict[str, float | None] = dict.fromkeys(self.judged, math.inf)
        for name, part in self.parts.items():
            snr, least = scores[name], worst[part.output]
            worst[part.output] = None if snr is None or least is None else min(snr, least)
        return worst


def prepare_validation(job: Legalization, edits: Collection[Edit]) -> Validation:
    """A fit knows of the data only its ranges' ends, so it did not see a sample that set none.

    Those are held out at no cost: the fits, and the scales, still cover all calibration data.
    """
    inputs = dict.fromkeys(value for edit in edits for value in edit.inputs)
    nodes = (node for edit in edits for node in (*edit.nodes, *edit.added))
    fitted = {
        *inputs,
        *(value for node in nodes for value in node.outputs),
    } & job.calibration.keys()
    ends = Counter(index for value in fitted for index in job.calibration[value].set_by)
    by_ends = sorted(range(job.sample_count), key=lambda index: (ends[index], -index))
    affordable = job.effort.samples
    extremes = Spool(_picked(job.samples, by_ends[::-1][: min(affordable, _MOST_RECALIBRATED)]))

    judged = _judged_tensors(job.model)
    samples: Iterable[Sample] | None = job.validation
    unseen: list[int] = []
    if samples is None:
        size = min((job.seen[it].size for it in judged.values() if it in job.seen), default=0)
        wanted = max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, _ENOUGH_VALUES // max(size, 1)))
        spare = [index for index in by_ends if not ends[index]]
        unseen = spare[: min(wanted, affordable)]
        samples = Spool(_picked(job.samples, unseen or by_ends[: min(wanted, affordable)]))

    model = with_outputs(without_rounding(job.model) if job.grids else job.model, judged.values())
    model = model.clone()
    joins, tensors = Joins(model), list(model.graph.outputs)
    joined = [value for value in tensors if joins.count_routes(value) > 1]
    if joined:
        model.graph.outputs.extend(joins.add_labels(joined))
    cases: Spool[Case] = Spool()

    def record(sample: Sample, outputs: list[Any]) -> None:
        labels = [np.maximum(array, -1).astype(np.int16) for array in outputs[len(tensors) :]]
        cases.append((sample, [*outputs[: len(tensors)], *labels]))

    names = {value.name for value in inputs if value in job.calibration}
    seen = measure_ranges(
        model,
        [value for value in all_values(model) if value.name in names],
        lambda: job.track("Running the original", samples, None),
        record,
        "validation sample",
    )
    parts = _named(_all_parts(job, joins, judged, tensors, joined, cases))
    notes = list(_notes(job, judged, len(cases), bool(unseen)))
    joined_names = [str(value.name) for value in joined]
    return Validation(judged, joined_names, parts, cases, by_name(seen), extremes, notes)


def _all_parts(
    job: Legalization,
    joins: Joins,
    judged: dict[str, str],
    tensors: list[ir.Value],
    joined: list[ir.Value],
    cases: Spool[Case],
) -> Iterator[Part]:
    peaks = {value.name: Peaks(joins, value) for value in joined}
    for _, arrays in cases if joined else ():
        for value, labels in zip(joined, arrays[len(tensors) :], strict=True):
            peaks[value.name].observe(arrays[tensors.index(value)], labels)
    for output, tensor in judged.items():
        if tensor in peaks:
            yield from find_parts(
                output, peaks[tensor], job.seen, job.sample_count, rescaled=bool(job.grids)
            )
        else:
            yield Part(output)


def _named(parts: Iterable[Part]) -> dict[str, Part]:
    """One source may give two parts, if it is scaled in two ways."""
    named: dict[str, Part] = {}
    for part in parts:
        name = str(part)
        named[f"{name} number {len(named) + 1}" if name in named else name] = part
    return named


def _picked(samples: Iterable[Sample], indices: Collection[int]) -> Iterator[Sample]:
    first = zip(range(max(indices) + 1), samples, strict=False)
    return (sample for index, sample in first if index in indices)


def _judged_tensors(model: ir.Model) -> dict[str, str]:
    """An SNR means nothing for a class's number or a code, so the floats before them count."""
    folding, judged = Folding(model), {}
    for output in numeric_outputs(model):
        value = output
        while not holds_floats(value) and (node := value.producer()) is not None:
            varying = [it for it in operands(node) if not folding.is_constant(it)]
            if len(varying) != 1 or node.op_type in ("If", "Loop", "Scan"):
                break
            (value,) = varying
        judged[str(output.name)] = str((value if holds_floats(value) else output).name)
    return judged


def _notes(job: Legalization, judged: dict[str, str], count: int, unseen: bool) -> Iterator[str]:
    if job.validation is not None:
        yield f"Quality was judged on {counted(count, 'validation sample')}."
        yield from job.validation.notes
    elif unseen:
        yield f"Quality was judged on {counted(count, 'calibration sample')} that no fit saw."
    else:
        yield (
            "There are too few calibration samples to hold any out, so quality was judged on "
            f"{count} that the fits saw. Give more, or add --validation DATA."
        )
    for output, tensor in judged.items():
        if output != tensor:
            yield f"'{output}' holds no floats, so its quality is that of '{tensor}', its source."
