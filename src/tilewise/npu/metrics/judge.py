"""Judge any outputs against the original's, by the metrics that are implied or asked for."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypedDict

import numpy as np

from tilewise._errors import BadTypeError
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.datasets.samples import Sample
from tilewise.npu.metrics.measures import Cosine, Measure, Snr, Threshold, Top1, rows_of
from tilewise.npu.metrics.parts import Part
from tilewise.npu.metrics.requests import DEFAULT_LEAST, MetricRequest
from tilewise.npu.metrics.truth import TrueCase, Truth
from tilewise.npu.simulation.running import Outputs
from tilewise.npu.wording import describe_snr

# By the name of an output's part, an SNR in dB, or None where it can't be compared.
Scores: TypeAlias = Mapping[str, float | None]

# An F1 score says little until this many entries lie on each side of 0.5, and clear of it.
_ENOUGH_ENTRIES = 10
_HALF_A_STEP = 0.5 / 255
_TITLES = {"snr": "SNR", "top1": "top1 share", "threshold": "F1 score", "cosine": "least cosine"}


class Metric(TypedDict):
    """`part` is None for a whole output, `output` for a function, and `value` if unknown."""

    output: str | None
    part: str | None
    kind: str
    value: float | None
    least: float
    ok: bool


@dataclass(frozen=True)
class Check:
    """One metric of the part `name`. Its `part` has the tensor that is measured.

    A user's function has no part, since it sees all outputs.
    """

    request: MetricRequest
    name: str = "the model"
    part: Part | None = None
    tie: float = 0.0

    @property
    def title(self) -> str:
        """What a sentence calls the metric."""
        return _TITLES.get(self.request.kind, self.request.kind)

    def measure(self) -> Measure:
        assert self.part is not None
        if self.request.kind == "top1":
            return Top1(self.part.implied.axis, self.part.implied.sign, self.tie)
        kinds: dict[str, Callable[[], Measure]] = {
            "snr": Snr,
            "threshold": Threshold,
            "cosine": Cosine,
        }
        return kinds[self.request.kind]()

    def metric(self, value: float | None) -> Metric:
        part, request = self.part, self.request
        return Metric(
            output=part.output if part else None,
            part=part.name if part else None,
            kind=request.kind,
            value=value,
            least=request.least,
            ok=value is not None and value >= request.least,
        )


@dataclass(frozen=True)
class Assessment:
    """Each part's SNR, and each check's value."""

    snrs: Scores
    values: Mapping[Check, float | None]

    def __or__(self, other: "Assessment") -> "Assessment":
        """The other's figures win, where it has any."""
        return Assessment({**self.snrs, **other.snrs}, {**self.values, **other.values})

    @property
    def metrics(self) -> list[Metric]:
        return [check.metric(value) for check, value in self.values.items()]

    @property
    def missed(self) -> list[Check]:
        return [check for check, value in self.values.items() if not check.metric(value)["ok"]]


class Judge:
    """`states` are the outputs that are fed back. A metric for all outputs leaves those out."""

    def __init__(
        self, truth: Truth, requests: Sequence[MetricRequest] = (), states: Collection[str] = ()
    ) -> None:
        self.truth, self.notes = truth, list[str]()
        self.checks = [Check(request) for request in requests if request.function]
        general = [request for request in requests if request.output is None]
        has_results = bool(set(truth.outputs).difference(states))
        for output in truth.outputs:
            asked = [request for request in requests if request.output == output]
            if not asked and not (output in states and has_results):
                asked = general
            self.checks += self._checks(output, asked)
        self.checks = list(dict.fromkeys(self.checks))

    @property
    def samples(self) -> Iterator[Sample]:
        return (case.sample for case in self.truth.cases)

    def assess(self, results: Iterable[Outputs | None]) -> Assessment:
        """`results` are a model's outputs by name, for each of the `samples`, or None to skip one.

        What needs a tensor that they lack is left out of the assessment.
        """
        snrs: dict[str, Snr] = defaultdict(Snr)
        measures: dict[Check, Measure] = {}
        functions = [check for check in self.checks if check.request.function]
        kept: list[tuple[Outputs, Outputs]] = []
        for case, got in zip(self.truth.cases, results, strict=True):
            if got is None:
                continue
            for name, part in self.truth.parts.items():
                if part.tensor in got:
                    snrs[name].add(case.outputs[part.tensor], got[part.tensor], case.own(part))
            for check in self.checks:
                if check.part and _add(
                    measure := measures.get(check) or check.measure(), check.part, case, got
                ):
                    measures[check] = measure
            kept += [(case.outputs, got)] * bool(functions)
        values = {check: measure.value for check, measure in measures.items()}
        values |= {check: self._call(check.request, kept) for check in functions if kept}
        ordered = {check: values[check] for check in self.checks if check in values}
        return Assessment({name: snr.value for name, snr in snrs.items()}, ordered)

    def unknown(self) -> Assessment:
        """For a model that does not run."""
        return Assessment(dict.fromkeys(self.truth.parts), dict.fromkeys(self.checks))

    def worst(self, scores: Scores) -> dict[str, float | None]:
        """By output, the SNR of its worst part. One that can't be compared is the worst."""
        worst: dict[str, float | None] = dict.fromkeys(self.truth.outputs, math.inf)
        for name, part in self.truth.parts.items():
            snr, least = scores[name], worst[part.output]
            worst[part.output] = None if snr is None or least is None else min(snr, least)
        return worst

    def _checks(self, output: str, asked: Sequence[MetricRequest]) -> Iterator[Check]:
        """A metric that some parts imply is for those only. Boxes have no threshold to keep."""
        parts = {name: part for name, part in self.truth.parts.items() if part.output == output}
        kinds = {part.implied.kind for part in parts.values()} - {"snr"}
        for name, part in parts.items():
            own = [
                each for each in asked if each.kind == part.implied.kind or each.kind not in kinds
            ]
            if not own:
                kind = part.implied.kind
                kind = "snr" if kind == "threshold" and not self._has_decisions(part) else kind
                own = [MetricRequest(kind, DEFAULT_LEAST[kind])]
            yield from (self._check(each, name, part) for each in own if not each.function)

    def _check(self, request: MetricRequest, name: str, part: Part) -> Check:
        """A metric that could not fail gives way to the SNR."""
        kind, ranked = request.kind, part.implied.ranked
        if kind == "top1" and ranked and ranked != part.tensor:
            part = replace(part, tensor=ranked, labels=())
        elif kind == "top1" and ranked:
            name, part = f"'{part.output}'", Part(part.output, ranked, part.implied)
        arrays = ((case.outputs[part.tensor], case.own(part)) for case in self.truth.cases)
        lack = ""
        if kind == "threshold" and not any((values > 0.5).any() for values in self._values(part)):
            lack = "no entry above 0.5"
        elif kind == "top1" and all(values.size < 2 for values in self._values(part)):
            lack = "no row of several entries"
        if lack:
            self.notes.append(f"{name} has {lack}, so it is judged by its SNR, and not by {kind}.")
            return Check(MetricRequest("snr", DEFAULT_LEAST["snr"]), name, part)
        tie = Top1(part.implied.axis, part.implied.sign).usual_tie(arrays) if kind == "top1" else 0
        return Check(request, name, part, tie)

    def _values(self, part: Part) -> Iterator[Array]:
        for case in self.truth.cases:
            true, own = np.asarray(case.outputs[part.tensor]), case.own(part)
            yield true if own is None else true[own]

    def _has_decisions(self, part: Part) -> bool:
        above = below = on_it = 0
        for values in self._values(part):
            above += int((values > 0.5 + _HALF_A_STEP).sum())
            below += int((values < 0.5 - _HALF_A_STEP).sum())
            on_it += int((np.abs(values - 0.5) <= _HALF_A_STEP).sum())
        return min(above, below) >= _ENOUGH_ENTRIES and on_it * _ENOUGH_ENTRIES < above

    def _call(
        self, request: MetricRequest, results: Sequence[tuple[Outputs, Outputs]]
    ) -> float | None:
        assert request.function is not None
        true, got = (
            {name: _stacked([outputs[name] for outputs in side]) for name in self.truth.outputs}
            for side in zip(*results, strict=True)
        )
        value = request.function(true, got)
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
            raise BadTypeError(
                f"The metric {request.kind} returned {value!r:.60}. It must return one number, "
                "which is higher for a better model."
            )
        number = float(np.asarray(value).item())
        return None if math.isnan(number) else number


def _add(measure: Measure, part: Part, case: TrueCase, got: Outputs) -> bool:
    """Whether `got` has what the measure needs. Of an ArgMax, a vendor gives only the picks."""
    true, picks = case.outputs[part.tensor], got.get(part.output)
    if part.tensor in got:
        measure.add(true, got[part.tensor], case.own(part))
        return True
    if not (isinstance(measure, Top1) and part.implied.ranked and picks is not None):
        return False
    # Only where the output is the plain index, which the true one shows.
    best = rows_of(part.implied.sign * true, part.implied.axis).argmax(1)
    if not np.array_equal(np.ravel(case.outputs[part.output]), best):
        return False
    measure.add_picks(true, np.asarray(picks))
    return True


def _stacked(arrays: list[Array]) -> Array | list[Array]:
    return np.stack(arrays) if len({np.shape(array) for array in arrays}) == 1 else arrays


def describe_metric(kind: str, value: float | None) -> str:
    return describe_snr(value) if kind == "snr" or value is None else f"{value:.4g}"
