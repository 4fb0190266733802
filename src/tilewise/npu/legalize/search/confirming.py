"""Have the vendor's own compiler build and simulate the original and the legalized model."""

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.search.choosing import Scores
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.simulation.cost import Cost
from tilewise.npu.vendors.compiler import run_vendor
from tilewise.npu.vendors.jobs import Outcome, VendorJob


class Vendor:
    """Builds each choice of edits once."""

    def __init__(self, job: Legalization, simulator: Simulator) -> None:
        self._job, self._simulator = job, simulator
        self._outcomes: dict[frozenset[Edit], Outcome] = {}

    def build(self, *choices: Collection[Edit]) -> list[Outcome]:
        """All in one call, since a compiler takes seconds to start."""
        job, cases = self._job, self._simulator.validation.cases
        assert job.options.vendor is not None
        waiting = {frozenset(it): it for it in choices if frozenset(it) not in self._outcomes}
        if waiting:
            job.progress(f"Running {job.deployment.target.toolchain.name}", 0, None)
            models = map(self._simulator.finished, waiting.values())
            jobs = [
                VendorJob(it, job.deployment, job.samples, (x for x, _ in cases)) for it in models
            ]
            self._outcomes.update(zip(waiting, run_vendor(job.options.vendor, jobs), strict=True))
        return [self._outcomes[frozenset(edits)] for edits in choices]

    def scores(self, edits: Collection[Edit]) -> Scores:
        """For each part of the outputs that its simulator gave, if it rounds as the chip would."""
        (outcome,), validation = self.build(edits), self._simulator.validation
        deployment = self._job.deployment
        # With no chip named, Qualcomm's emulator computes a float model in float32.
        is_float = deployment.dtype == "float16" and not self._job.grids
        if not any(outcome.outputs) or (is_float and not deployment.target.toolchain.platform):
            return {}
        tensors, judged = validation.tensors, validation.judged
        names = [
            name for name, part in validation.parts.items() if judged[part.output] == part.output
        ]

        def shaped(got: Mapping[str, Array], true: list[Any]) -> Iterator[Any]:
            """Rockchip's simulator may add axes of size 1."""
            for tensor, like in zip(tensors, true, strict=False):
                array = got.get(tensor, like)
                yield array.reshape(like.shape) if array.size == like.size else array

        runs = zip(validation.cases, outcome.outputs, strict=True)
        pairs = ((true, list(shaped(got, true))) for (_, true), got in runs if got)
        return validation.scores(pairs, names) if names else {}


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
