"""Find the compounds that need rewriting, and propose the recipes that the target runs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import onnx_ir as ir

from tilewise.npu.graph.builder import Names
from tilewise.npu.graph.values import all_values
from tilewise.npu.legalize.compound.angles import find_angles
from tilewise.npu.legalize.compound.draft import Compound, Draft, Recipe
from tilewise.npu.legalize.compound.norms import NormRecipes
from tilewise.npu.legalize.compound.softmax import SoftmaxRecipes
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Proposal, RefusalError, RewriteSite
from tilewise.npu.patterns.norms import find_norms
from tilewise.npu.patterns.softmax import find_softmaxes
from tilewise.npu.quantize.calibration import Observed
from tilewise.npu.simulation.ranges import measure_ranges

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def compound_sites(job: Legalization, taken: set[ir.Node]) -> Iterator[RewriteSite]:
    """Adds their nodes to `taken`, even if refused: to rewrite a part of one would only harm."""
    nodes = list(job.model.graph.all_nodes())
    norms = map(NormRecipes, find_norms(nodes, job.calibration))
    softmaxes = (SoftmaxRecipes(**vars(softmax)) for softmax in find_softmaxes(nodes))
    found: list[Compound] = [*norms, *softmaxes, *find_angles(nodes)]
    wanted = []
    for compound in found:
        is_plain = all(it.dtype in _FLOATS for it in compound.inputs)
        if is_plain and taken.isdisjoint(compound.nodes) and _is_wanted(compound, job):
            taken.update(compound.nodes)
            wanted.append(compound)
    probes = _Probes(job, wanted)
    for compound in job.track("Rewriting norms", wanted, len(wanted)):
        site = _site(compound, job, probes)
        if site.nodes or site.proposals:
            yield site


def _is_wanted(compound: Compound, job: Legalization) -> bool:
    if any(node in job.lacking for node in compound.nodes):
        return True
    return isinstance(compound, NormRecipes) and compound.shrinking(job) != 1


def _site(compound: Compound, job: Legalization, probes: "_Probes") -> RewriteSite:
    def proposals(recipes: Iterable[Recipe]) -> Iterator[Proposal]:
        written = set()
        for edit in filter(None, (Draft(compound, job).edit(it) for it in recipes)):
            if (ops := tuple(node.op_type for node in edit.added)) not in written:
                written.add(ops)
                yield Proposal([edit])

    def fitted() -> Iterator[Proposal]:
        if not job.options.exact_only:
            yield from proposals(compound.fitted_recipes(job, partial(probes.seen, compound)))

    def finer() -> Iterator[Proposal]:
        with suppress(RefusalError):
            yield from fitted()

    lacking = [node for node in compound.nodes if node in job.lacking]
    if exact := list(proposals(compound.exact_recipes(job))):
        return RewriteSite(lacking, exact, finer())
    try:
        return RewriteSite(lacking, list(fitted()))
    except RefusalError as refusal:
        return RewriteSite(lacking, [], refusal=refusal)


class _Probes:
    """Measures the inner tensors of all compounds in one run, and only once a fit needs them."""

    def __init__(self, job: Legalization, compounds: Sequence[Compound]) -> None:
        self._job, self._compounds = job, compounds

    def seen(self, compound: Compound) -> list[Observed]:
        found = [it for it in self._measured[id(compound)] if it is not None]
        if len(found) < len(self._measured[id(compound)]) or not found[0].high > 0:
            raise RefusalError(
                "no calibration sample gives it a finite, varying input to go by",
                "Calibrate on data that is like the real input.",
            )
        return found

    @cached_property
    def _measured(self) -> dict[int, list[Observed | None]]:
        job, copy = self._job, self._job.model.clone()
        values = dict(zip(all_values(job.model), all_values(copy), strict=True))
        names, probes = Names(copy), {}
        for compound in self._compounds:
            last = values[compound.nodes[-1].outputs[0]].producer()
            assert last is not None and last.graph is not None
            build = names.builder(last.graph, "tilewise/probe")
            probes[id(compound)] = compound.probes(build, *map(values.__getitem__, compound.inputs))
            last.graph.insert_before(last, build.nodes)
        seen = measure_ranges(
            copy,
            [value for each in probes.values() for value in each],
            lambda: job.track("Measuring norms", job.samples, job.samples.count),
        )
        return {key: [seen.get(value) for value in each] for key, each in probes.items()}
