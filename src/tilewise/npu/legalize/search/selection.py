"""From sites to the edits that go into the model, and what those do to its outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from tilewise.npu.check.placement import running_nodes
from tilewise.npu.graph.constants import Folding
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit, Proposal, RefusalError, RewriteSite
from tilewise.npu.legalize.search.choosing import Bar, Choice, Chooser, Scores, edits_of
from tilewise.npu.legalize.search.confirming import Vendor
from tilewise.npu.legalize.search.pricing import rank_proposals
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.legalize.search.validation import prepare_validation
from tilewise.npu.quantize.schemes import has_8_bits
from tilewise.npu.vendors.jobs import Outcome
from tilewise.npu.wording import describe_snr

# Each takes a start of the compiler and a build, which is 10 s or more.
_VENDOR_TRIALS = 4
# How far our SNRs may be from a vendor's, which counts where one is compared with the other.
_DISAGREEMENT_DB = 2.0


@dataclass
class Selection:
    """`judge` says who simulated `scores`. `outcomes` are the vendor's, before and after."""

    simulator: Simulator
    choice: Choice
    bar: Bar
    scores: Scores
    refusals: dict[ir.Node, RefusalError]
    judge: str = "in simulation"
    outcomes: Sequence[Outcome] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def edits(self) -> list[Edit]:
        return edits_of(self.choice)


def select(job: Legalization, sites: Sequence[RewriteSite]) -> Selection:
    ladders = rank_proposals(job, sites)
    offered = [edit for ladder in ladders.values() for it in ladder for edit in it.edits]
    validation = prepare_validation(job, offered)
    simulator = Simulator(job, validation)
    bar = _bar(job, simulator.scores([]))
    trials = job.effort.trials(len(validation.cases) + len(validation.extremes))
    chooser = Chooser(ladders, lambda choice: simulator.scores(edits_of(choice)), bar, trials)
    stop_the_build = {node for node, verdict in job.lacking.items() if verdict.status != "cpu"}
    needed = {
        site
        for site, (best, *_) in ladders.items()
        if not (best.refusals or stop_the_build.isdisjoint(site.nodes))
    }
    choice = chooser.choose(needed)
    futile = set(_futile(job, choice)) - needed
    if futile:
        choice = chooser.drop_if_harmful(choice, futile)

    refusals = {node: site.refusal for site in sites for node in site.nodes}
    refusals |= _withdrawals(chooser, bar, "")
    selection = Selection(simulator, choice, bar, chooser.scores(choice), refusals)
    if job.options.vendor is not None:
        _confirm(job, selection, ladders, needed)
    for proposal in selection.choice.values():
        selection.refusals |= proposal.refusals
    return selection


def _bar(job: Legalization, original: Scores) -> Bar:
    """A build config may give every layer a type other than the model's."""
    layers = running_nodes(job.model, Folding(job.model))
    schemes = [job.scheme(node) for node in layers] or [job.deployment.scheme]
    return Bar.of(original, job.options.max_loss, has_8_bits=any(map(has_8_bits, schemes)))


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


def _confirm(
    job: Legalization,
    selection: Selection,
    ladders: dict[RewriteSite, list[Proposal]],
    needed: set[RewriteSite],
) -> None:
    """The vendor's SNRs replace ours. If they miss the bar, the search goes on by them."""
    vendor, ours = Vendor(job, selection.simulator), selection.scores
    validation = selection.simulator.validation
    name = vendor.build([], selection.edits)[1].name
    original, legalized = vendor.scores([]), vendor.scores(selection.edits)
    if legalized:
        selection.judge = f"in the simulator of {name}"
        selection.scores = {**ours, **legalized}
        outputs = dict.fromkeys(validation.parts[part].output for part in legalized)
        selection.notes.append(f"The SNRs of {', '.join(outputs)} are from {name}'s simulator.")
    if legalized and original:
        bar = selection.bar = _bar(job, {**selection.bar.original, **original})

        def judge(choice: Choice) -> Scores:
            """A model that it can't simulate is no improvement."""
            theirs = vendor.scores(edits_of(choice))
            return {**ours, **dict.fromkeys(original), **theirs}

        if bar.missed(selection.scores):
            chooser = Chooser(ladders, judge, bar, _VENDOR_TRIALS + 1)
            selection.choice = chooser.choose(needed, start=selection.choice)
            selection.scores = chooser.scores(selection.choice)
            selection.refusals |= _withdrawals(chooser, bar, f" {selection.judge}")
    elif legalized:
        selection.bar = replace(selection.bar, doubt=_DISAGREEMENT_DB)
        selection.notes.append(
            f"{name} can't simulate the original, so that SNR is Tilewise's estimate, and the "
            f"loss may pass --max-loss by {_DISAGREEMENT_DB:g} dB."
        )
    selection.outcomes = vendor.build([], selection.edits)


def _withdrawals(chooser: Chooser, bar: Bar, judge: str) -> dict[ir.Node, RefusalError]:
    refusals: dict[ir.Node, RefusalError] = {}
    for site, scores in chooser.blamed.items():
        name = bar.worst(scores)
        change = f"{name} from {describe_snr(bar.original[name])} to {describe_snr(scores[name])}"
        if not bar.missed(scores):
            reason = f"a rewrite would take {change}, while a node beside it still needs the CPU"
            fix = "Run this part on the CPU, or mend the node beside it."
        else:
            subject = "its best rewrite takes"
            if site in chooser.suspected:
                subject = "it is one of several whose rewrites together take"
            reason = f"{subject} {change}{judge}, past the {bar.max_loss:g} dB of --max-loss"
            fix = "Raise --max-loss, try more bits with --quantize, or run this on the CPU."
        refusals |= dict.fromkeys(site.nodes, RefusalError(reason, fix))
    return refusals
