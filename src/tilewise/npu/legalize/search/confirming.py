"""Have the vendor's own compiler build and simulate the original and the legalized model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.search.choosing import Choice, Chooser, edits_of
from tilewise.npu.legalize.search.selection import Selection, bar_of, withdrawals
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.metrics.judge import Assessment
from tilewise.npu.simulation.cost import Cost
from tilewise.npu.simulation.running import Outputs
from tilewise.npu.vendors.compiler import run_vendor
from tilewise.npu.vendors.jobs import Outcome, VendorJob
from tilewise.targets.deployment import Deployment

# Each takes a start of the compiler and a build, which is 10 s or more.
VENDOR_TRIALS = 4
# How far our SNRs may be from a vendor's, which counts where one is compared with the other.
_DISAGREEMENT_DB = 2.0


class Vendor:
    """Builds each of a simulator's models once, and the original too."""

    def __init__(self, simulator: Simulator, original: Outcome | None) -> None:
        self._simulator, self._original = simulator, original
        if simulator.job.staging:  # Only the stages are of use, so the original is not built.
            self._original = Outcome(simulator.job.deployment.target.toolchain.name, "skipped")
        self._outcomes: dict[frozenset[Edit], Outcome] = {}

    def outcomes(self, edits: Collection[Edit]) -> tuple[Outcome, Outcome]:
        """The original's, and that of the model with these edits."""
        simulator, job, key = self._simulator, self._simulator.job, frozenset(edits)
        is_original = not (edits or job.rewrites or job.deployment.wide_nodes or job.staging)
        if is_original and self._original is not None:
            return self._original, self._original
        if key not in self._outcomes:
            builds = [(simulator.finished(edits), simulator.deployment(edits))]
            if self._original is None and not is_original:
                source = Simulator(job.original, simulator.validation)
                builds.insert(0, (source.finished(()), job.original.deployment))
            outcomes = self._run(builds)
            self._original, self._outcomes[key] = self._original or outcomes[0], outcomes[-1]
        assert self._original is not None
        return self._original, self._outcomes[key]

    def _run(self, builds: Sequence[tuple[ir.Model, Deployment]]) -> list[Outcome]:
        """All in one call, since a compiler takes seconds to start."""
        job, judge = self._simulator.job, self._simulator.judge
        assert job.options.vendor is not None
        job.progress(f"Running {job.deployment.target.toolchain.name}", 0, None)
        jobs = [
            VendorJob(model, deployment, job.samples, judge.samples, states=job.options.states)
            for model, deployment in builds
        ]
        if job.staging and job.staging.build:
            return [job.staging.build(each, judge.truth.tensors) for each in jobs]
        return run_vendor(job.options.vendor, jobs)

    def assess(self, outcome: Outcome) -> Assessment | None:
        """Of the outputs that its simulator gave, if it rounds as the chip would."""
        job, judge = self._simulator.job, self._simulator.judge
        # With no chip named, Qualcomm's emulator computes a float model in float32.
        is_float = job.deployment.dtype == "float16" and not job.grids
        if not any(outcome.outputs) or (is_float and not job.deployment.target.toolchain.platform):
            return None
        runs = zip(judge.truth.cases, outcome.outputs, strict=True)
        assessment = judge.assess(got and _shaped(got, case.outputs) for case, got in runs)
        return assessment if assessment.snrs or assessment.values else None


def _shaped(got: Mapping[str, Array], true: Outputs) -> Outputs:
    """Rockchip's simulator may add axes of size 1."""
    return {
        name: array.reshape(true[name].shape) if array.size == true[name].size else array
        for name, array in got.items()
        if name in true
    }


def confirm(selection: Selection, earlier: Selection | None = None) -> Selection:
    """The vendor's figures replace ours. If they miss the bar, the search goes on by them.

    `earlier` is another selection that it has built, with the original.
    """
    job, ours, judge = selection.job, selection.assessment, selection.simulator.judge
    is_alike = (
        earlier and earlier.simulator.validation.chosen == selection.simulator.validation.chosen
    )
    vendor = Vendor(selection.simulator, earlier.outcomes[0] if earlier and is_alike else None)
    outcomes = vendor.outcomes(selection.edits)
    name, (original, legalized) = outcomes[1].name, map(vendor.assess, outcomes)
    selection = replace(selection, outcomes=outcomes)
    if legalized is None:
        return selection
    judged = f"in the simulator of {name}"
    outputs = [judge.truth.parts[part].output for part in legalized.snrs]
    outputs += [check.part.output for check in legalized.values if check.part]
    notes = [f"The figures of {', '.join(dict.fromkeys(outputs))} are from {name}'s simulator."]
    selection = replace(selection, assessment=ours | legalized, judged=judged, notes=notes)
    if original is None and not job.staging:
        doubt = (
            f"{name} can't simulate the original, so that SNR is Tilewise's estimate, and the "
            f"loss may pass --max-loss by {_DISAGREEMENT_DB:g} dB."
        )
        bar = replace(selection.bar, doubt=_DISAGREEMENT_DB)
        return replace(selection, bar=bar, notes=[*notes, doubt])

    doubt_db, original = (0.0, original) if original else (_DISAGREEMENT_DB, Assessment({}, {}))
    bar = bar_of(
        job, selection.bar.baseline | original, {**selection.bar.original, **original.snrs}
    )
    bar = replace(bar, doubt=doubt_db)
    lost = set(selection.assessment.missed).intersection(bar.aim.checks)
    if not (selection.edits and (bar.missed(selection.assessment) or lost)):
        return replace(selection, bar=bar)

    def assess(choice: Choice) -> Assessment:
        """A model that it can't simulate is no improvement."""
        theirs = vendor.assess(vendor.outcomes(edits_of(choice))[1])
        return (
            judge.unknown()
            if theirs is None
            else selection.simulator.assess(edits_of(choice)) | theirs
        )

    chooser = Chooser(selection.ladders, assess, bar, VENDOR_TRIALS + 1)
    choice = chooser.choose(selection.needed, start=selection.choice)
    return replace(
        selection,
        bar=bar,
        choice=choice,
        assessment=assess(choice),
        withdrawn={**selection.withdrawn, **withdrawals(chooser, bar, f" {judged}")},
        outcomes=vendor.outcomes(edits_of(choice)),
    )


def with_vendor_s_figures(cost: Cost, outcome: Outcome) -> Cost:
    if not outcome.builds:
        return cost
    figures = cost.copy()
    figures["cpu_nodes"] = len(outcome.cpu_layers)
    places = [layer.place == "NPU" for layer in outcome.layers]
    if any(places):
        figures["handovers"] = sum(a != b for a, b in pairwise(places))
    if outcome.bytes is not None:
        figures["bytes"] = outcome.bytes
    if outcome.cycles is not None:
        figures["cycles"] = outcome.cycles
    return figures
