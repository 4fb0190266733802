"""Find the repairs that a model allows, and keep those with which it gains once quantized.

One fault can hide another, so all are tried together. They are then left out in ever smaller
groups, as far as the model does as well without them. Where 8 bits leave only noise, that shows no
gain. So for a mix, those left out are tried again with 16 bits.
"""

import itertools
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from tilewise.frontends.onnx.loader import model_inputs
from tilewise.npu.datasets.samples import Samples
from tilewise.npu.graph.values import with_outputs
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.preparing import restudy
from tilewise.npu.legalize.repairs.clips import clip_inputs, lift_clips
from tilewise.npu.legalize.repairs.dense import write_gemms
from tilewise.npu.legalize.repairs.guards import remove_guards
from tilewise.npu.legalize.repairs.masks import soften_masks
from tilewise.npu.legalize.repairs.norms import keep_norms_whole
from tilewise.npu.legalize.repairs.outliers import move_outliers
from tilewise.npu.legalize.repairs.reciprocals import spell_out_reciprocals
from tilewise.npu.legalize.repairs.repair import Repair, make_repairs
from tilewise.npu.legalize.repairs.terms import read_softmaxes
from tilewise.npu.legalize.report import Rewrite
from tilewise.npu.legalize.search.choosing import CHANCE_DB
from tilewise.npu.legalize.search.mixing import widest_mix
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.legalize.search.validation import Validation, prepare_validation
from tilewise.npu.metrics.judge import Assessment
from tilewise.npu.simulation.running import RunError, open_model

# In float, a repaired model must keep this much of the original on the samples.
_SAME_DB = 50.0
# SNRs outside these count as these, so that neither noise nor an exact output decides.
_LEAST_DB, _MOST_DB = -10.0, 80.0
_LEAST_GAIN_DB = 0.5
_FEWEST_SAMPLES = 4


def repair(job: Legalization) -> Legalization:
    """The job on the repaired model. One that came quantized is left alone."""
    if job.grids:
        return job
    job.progress("Looking for repairs", 0, None)
    softmaxes = read_softmaxes(job)

    def allowed(repairs: Iterable[Repair]) -> list[Repair]:
        free = (each for each in repairs if job.kept.isdisjoint(each.nodes))
        return [each for each in free if each.exact or not job.options.exact_only]

    # A config gives types to tensors by name, and moving outliers renames them.
    outliers = () if job.layer_types else move_outliers(job)
    found = soften_masks(job, softmaxes), spell_out_reciprocals(job), clip_inputs(job), outliers
    respelled = keep_norms_whole(job), write_gemms(job), lift_clips(job)
    offered = list(map(allowed, (*found, remove_guards(job, softmaxes), *respelled)))
    offered = list(map(_Trials(job, offered, ()).harmless, offered))
    narrow = _Trials(job, offered, [each for kind in offered for each in kind if each.is_sure])
    chosen = narrow.choose()
    # In float16 a tensor's range costs no precision, so these repairs have nothing to add.
    if job.deployment.wide_dtype not in (None, "float16") and narrow.misses_a_metric(chosen):
        chosen = _Trials(job, offered, chosen, is_wide=True).choose()
    return restudy(job, *make_repairs(job, chosen)) if chosen else job


class _Trials:
    """Each calibrates and simulates a copy of the model, on as many samples as can be afforded.

    `offered` are the repairs by kind, and the `sure` ones among them are in every copy.
    """

    def __init__(
        self,
        job: Legalization,
        offered: Sequence[Sequence[Repair]],
        sure: Collection[Repair],
        *,
        is_wide: bool = False,
    ) -> None:
        count = min(job.sample_count, max(job.effort.samples, _FEWEST_SAMPLES))

        def progress(stage: str, done: int, total: int | None) -> None:
            job.progress(f"Trying repairs, round {len(self._assessments) + 1}", done, total)

        samples = Samples(itertools.islice(job.samples, count), model_inputs(job.model))
        self._job = replace(
            job, samples=samples, sample_count=count, validation=None, progress=progress
        )
        self._offered, self._sure, self._is_wide = offered, set(sure), is_wide
        self._left = 2 * job.effort.trials(2 * count)
        self._assessments: dict[frozenset[Repair], Assessment] = {}

    @cached_property
    def _validation(self) -> Validation:
        return prepare_validation(self._job)

    def choose(self) -> list[Repair]:
        """With the sure ones, and in the order in which they were offered."""
        doubtful = ([each for each in kind if each not in self._sure] for kind in self._offered)
        kinds = list(filter(None, doubtful))
        if not (chosen := [each for kind in kinds for each in kind]):
            return self._with_the_sure(())
        best, groups = self._score(chosen), deque(kinds[::-1])
        while groups and (self._left > 0 or groups[0] in kinds):
            group = groups.popleft()
            rest = [each for each in chosen if each not in group]
            if self._score(rest) > best - CHANCE_DB:
                chosen, best = rest, max(best, self._score(rest))
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        gains = self._score(chosen) > self._score([]) + _LEAST_GAIN_DB
        return self._with_the_sure(chosen if gains else ())

    def misses_a_metric(self, chosen: Collection[Repair]) -> bool:
        """It is false if no trial was needed."""
        assessment = self._assessments.get(frozenset(chosen) - self._sure)
        return assessment is not None and bool(assessment.missed)

    def _with_the_sure(self, repairs: Collection[Repair]) -> list[Repair]:
        wanted = self._sure.union(repairs)
        return [each for kind in self._offered for each in kind if each in wanted]

    def harmless(self, repairs: list[Repair]) -> list[Repair]:
        """Those with which the model gives, in float, what it gave."""
        if all(each.exact for each in repairs):
            return repairs
        judge = self._validation.judge
        model = with_outputs(self._model(repairs)[0], judge.truth.tensors)
        with open_model(model, "a calibration sample") as run:
            try:
                snrs = judge.assess(map(run, judge.samples)).snrs.values()
            except RunError:
                snrs = judge.unknown().snrs.values()
        if all(snr is not None and snr >= _SAME_DB for snr in snrs):
            return repairs
        self._left -= 1
        if len(repairs) == 1 or self._left <= 0:
            return []
        half = len(repairs) // 2
        return [*self.harmless(repairs[:half]), *self.harmless(repairs[half:])]

    def _model(self, repairs: Sequence[Repair]) -> tuple[ir.Model, list[Rewrite]]:
        return make_repairs(self._job, self._with_the_sure(repairs))

    def _score(self, repairs: Sequence[Repair]) -> float:
        """The parts' SNRs in sum."""
        key = frozenset(repairs)
        if key not in self._assessments:
            self._left -= 1
            simulator = Simulator(restudy(self._job, *self._model(repairs)), self._validation)
            mix = widest_mix(simulator) if self._is_wide else None
            self._assessments[key] = simulator.assess(mix=mix)
        snrs = (_LEAST_DB if snr is None else snr for snr in self._assessments[key].snrs.values())
        return sum(min(max(snr, _LEAST_DB), _MOST_DB) for snr in snrs)
