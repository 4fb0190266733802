"""Choose the samples that a model is judged on."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tilewise.npu.datasets.samples import Sample, Spool
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.qdq import without_rounding
from tilewise.npu.metrics.judge import Judge
from tilewise.npu.metrics.truth import find_truth
from tilewise.npu.wording import counted, listed

# An SNR over this many values is good to 0.1 dB, if they are independent.
_ENOUGH_VALUES = 4096
# Samples differ more than their values do, so a few are taken even of a large output.
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 64
_MOST_RECALIBRATED = 16
# A share of answers needs more samples than an SNR does, and so does the drift of a state.
_MOST_ANSWERS, _PATIENCE = 256, 3
_VALUES_FOR_ANSWERS = 1 << 20


@dataclass(frozen=True)
class Validation:
    """`extremes` are the calibration samples that set the ends of the rewrites' ranges, which are
    enough to calibrate the tensors inside a rewrite.
    """

    judge: Judge
    extremes: Spool[Sample]
    notes: list[str]
    # Where the judge's samples were picked among the calibration samples, their places.
    chosen: frozenset[int] = frozenset()


def prepare_validation(job: Legalization, edits: Collection[Edit] = ()) -> Validation:
    """A fit knows of the data only its ranges' ends, so it did not see a sample that set none.

    Those are held out at no cost: the fits, and the scales, still cover all calibration data.
    """
    nodes = (node for edit in edits for node in (*edit.nodes, *edit.added))
    fitted = {
        *(value for edit in edits for value in edit.inputs),
        *(value for node in nodes for value in node.outputs),
    } & job.calibration.keys()
    ends = Counter(index for value in fitted for index in job.calibration[value].set_by)
    by_ends = sorted(range(job.sample_count), key=lambda index: (ends[index], -index))
    affordable = job.effort.samples
    extremes = Spool(picked(job.samples, by_ends[::-1][: min(affordable, _MOST_RECALIBRATED)]))

    if job.validation is not None:
        judge = _judge(job, job.validation)
        basis = f"Quality was judged on {counted(len(judge.truth.cases), 'validation sample')}."
        return Validation(judge, extremes, [basis, *job.validation.notes, *_notes(judge)])
    if job.options.states:
        count = min(job.sample_count, _PATIENCE * affordable)
        judge = _judge(job, itertools.islice(job.samples, count))
        basis = f"Quality was judged on a stream of {counted(count, 'calibration sample')}."
        return Validation(judge, extremes, [basis, *_notes(judge)])

    outputs = job.model.graph.outputs
    size = min(
        (job.seen[value.name].size if value.name in job.seen else 1 for value in outputs), default=1
    )
    wanted = min(
        max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, _ENOUGH_VALUES // max(size, 1))), affordable
    )
    chosen = ([index for index in by_ends if not ends[index]] or by_ends)[:wanted]
    judge = _judge(job, picked(job.samples, chosen))
    more = by_ends[: min(_MOST_ANSWERS, _PATIENCE * affordable)]
    if len(more) > len(chosen) and _counts_answers(judge):
        chosen, judge = more, _judge(job, picked(job.samples, more))
    samples, seen = counted(len(chosen), "calibration sample"), sum(bool(ends[i]) for i in chosen)
    basis = f"Quality was judged on {samples} that no fit saw."
    if seen:
        basis = (
            f"There are too few calibration samples to hold enough out, so quality was judged on "
            f"{len(chosen)}, of which the fits saw {seen}. Give more, or add --validation DATA."
        )
    return Validation(judge, extremes, [basis, *_notes(judge)], frozenset(chosen))


def picked(samples: Iterable[Sample], indices: Collection[int]) -> Iterator[Sample]:
    first = zip(range(max(indices) + 1), samples, strict=False)
    return (sample for index, sample in first if index in indices)


def _judge(job: Legalization, samples: Iterable[Sample]) -> Judge:
    original = job.original
    truth = find_truth(
        without_rounding(original.model) if job.grids else original.model,
        job.track("Running the original", samples, None),
        original.seen,
        original.sample_count,
        rescaled=bool(job.grids),
    )
    return Judge(truth, job.options.metrics, job.options.states)


def _counts_answers(judge: Judge) -> bool:
    """Whether a metric counts right answers, or might, and the samples so far hold few values."""
    cases = judge.truth.cases
    return any(
        check.part is None
        or (
            {check.request.kind, check.part.implied.kind} != {"snr"}
            and np.size(cases[0].outputs[check.part.tensor]) * len(cases) < _VALUES_FOR_ANSWERS
        )
        for check in judge.checks
    )


def _notes(judge: Judge) -> Iterator[str]:
    yield from judge.notes
    sources: dict[str, dict[str, None]] = {}
    for part in judge.truth.parts.values():
        if part.tensor != part.output:
            sources.setdefault(part.output, {})[f"'{part.tensor}'"] = None
    for output, names in sources.items():
        yield (
            f"'{output}' holds integers or selected rows, so its quality is that of its "
            f"source{'s' * (len(names) > 1)}: {listed(list(names))}."
        )
