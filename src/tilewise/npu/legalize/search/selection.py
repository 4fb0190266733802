"""From sites to the edits that go into the model, and what those do to its outputs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from tilewise.npu.check.placement import running_nodes
from tilewise.npu.graph.constants import Folding
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit, Proposal, RefusalError, RewriteSite
from tilewise.npu.legalize.proposing import find_sites
from tilewise.npu.legalize.search.choosing import Bar, Choice, Chooser, edits_of
from tilewise.npu.legalize.search.pricing import rank_proposals
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.legalize.search.validation import prepare_validation
from tilewise.npu.metrics.judge import Assessment, Scores
from tilewise.npu.quantize.schemes import has_8_bits
from tilewise.npu.vendors.jobs import Outcome
from tilewise.npu.wording import describe_snr
from tilewise.targets.deployment import Deployment

Ladders: TypeAlias = Mapping[RewriteSite, Sequence[Proposal]]


@dataclass(frozen=True)
class Selection:
    """`judged` says who simulated `assessment`. `outcomes` are the vendor's, before and after.

    `needed` are the sites without which the model can't be built, and `withdrawn` the nodes whose
    rewrites lost too much.
    """

    simulator: Simulator
    ladders: Ladders
    needed: Collection[RewriteSite]
    choice: Choice
    bar: Bar
    assessment: Assessment
    unwritten: Mapping[ir.Node, RefusalError]
    withdrawn: Mapping[ir.Node, RefusalError]
    judged: str = "in simulation"
    outcomes: Sequence[Outcome] = ()
    notes: Sequence[str] = ()

    @property
    def job(self) -> Legalization:
        return self.simulator.job

    @property
    def edits(self) -> list[Edit]:
        return edits_of(self.choice)

    @property
    def deployment(self) -> Deployment:
        return self.simulator.deployment(self.edits)

    @property
    def lost(self) -> list[str]:
        """The outputs that lose too much. In a chain of stages, only a named limit counts."""
        is_bounded = self.bar.named or not self.job.staging
        return self.bar.missed(self.assessment) if is_bounded else []

    @property
    def refusals(self) -> dict[ir.Node, RefusalError]:
        """Why each node stays, if it does."""
        partial = (item for proposal in self.choice.values() for item in proposal.refusals.items())
        return {**self.unwritten, **self.withdrawn, **dict(partial)}


def select(job: Legalization) -> Selection:
    sites = list(find_sites(job))
    ladders = rank_proposals(job, sites)
    offered = [edit for ladder in ladders.values() for each in ladder for edit in each.edits]
    validation = prepare_validation(job, offered)
    simulator = Simulator(job, validation)
    is_changed = job.rewrites or job.deployment.wide_nodes
    original = Simulator(job.original, validation) if is_changed else simulator
    bar = bar_of(job, simulator.assess(), original.assess().snrs)
    trials = job.effort.trials(len(validation.judge.truth.cases) + len(validation.extremes))
    chooser = Chooser(ladders, lambda choice: simulator.assess(edits_of(choice)), bar, trials)
    stop_the_build = {node for node, verdict in job.lacking.items() if verdict.status != "cpu"}
    needed = {
        site
        for site, (best, *_) in ladders.items()
        if not (best.refusals or stop_the_build.isdisjoint(site.nodes))
    }
    choice = chooser.choose(needed)
    assessment = chooser.assess(choice)
    if bar.named or set(assessment.missed).intersection(bar.aim.checks):
        doubtful = set(_futile(job, choice)) - needed
    else:  # Only a rewrite that takes a node off the CPU may lose more than the search aims at.
        is_short = any((assessment.snrs[name] or 0) < least for name, least in bar.aim.snrs.items())
        doubtful = {site for site in choice if is_short and not site.nodes}
    if doubtful:
        choice = chooser.drop_if_harmful(choice, doubtful)
    unwritten = {node: site.refusal for site in sites for node in site.nodes}
    withdrawn = withdrawals(chooser, bar, "")
    return Selection(
        simulator, ladders, needed, choice, bar, chooser.assess(choice), unwritten, withdrawn
    )


def bar_of(job: Legalization, baseline: Assessment, original: Scores) -> Bar:
    """A build config or a mix may give every layer a type other than the model's."""
    layers = running_nodes(job.model, Folding(job.model))
    schemes = [job.scheme(node) for node in layers] or [job.deployment.scheme]
    return Bar.of(
        baseline, original, job.options.max_loss, has_8_bits=any(map(has_8_bits, schemes))
    )


def _futile(job: Legalization, choice: Choice) -> Iterator[RewriteSite]:
    """Those that save no trip to the CPU, since a node right beside them still makes it."""
    gone = {node for proposal in choice.values() for node in proposal.nodes}
    left = {*job.lacking, *job.kept} - gone
    for site, proposal in choice.items():
        around = (
            it for node in proposal.nodes for it in (*node.predecessors(), *node.successors())
        )
        if not left.isdisjoint([*site.nodes, *around]):
            yield site


def withdrawals(chooser: Chooser, bar: Bar, judged: str) -> dict[ir.Node, RefusalError]:
    refusals: dict[ir.Node, RefusalError] = {}
    for site, assessment in chooser.blamed.items():
        name = bar.worst(assessment)
        before, after = describe_snr(bar.before[name]), describe_snr(assessment.snrs[name])
        change = f"{name} from {before} to {after}"
        if not bar.missed(assessment):
            reason = f"a rewrite would take {change}, while a node beside it still needs the CPU"
            fix = "Run this part on the CPU, or mend the node beside it."
        else:
            subject = "its best rewrite takes"
            if site in chooser.suspected:
                subject = "it is one of several whose rewrites together take"
            reason = (
                f"{subject} {change}{judged}, past the {bar.allowed(assessment):g} dB of --max-loss"
            )
            fix = "Raise --max-loss, try more bits with --quantize, or run this on the CPU."
        refusals |= dict.fromkeys(site.nodes, RefusalError(reason, fix))
    return refusals
