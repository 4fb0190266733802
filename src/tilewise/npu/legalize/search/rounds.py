"""Choose the mix and the rewrites in turn, since each depends on the other."""

from collections.abc import Sequence
from dataclasses import replace

from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.search.confirming import confirm
from tilewise.npu.legalize.search.mixing import Mixing, find_mix
from tilewise.npu.legalize.search.selection import Selection, select
from tilewise.npu.legalize.search.simulator import Mix, Simulator
from tilewise.npu.legalize.search.validation import prepare_validation

_MOST_ROUNDS = 3


def search(job: Legalization) -> Selection:
    """A rewrite is made for its type, so the mix comes first, as if the chip had every op."""
    if job.deployment.wide_dtype is None or job.grids:
        selection = select(job)
        return selection if job.options.vendor is None else confirm(selection)
    simulator = Simulator(job, prepare_validation(job))
    missed = simulator.assess().missed
    mixing = find_mix(simulator, (), missed) if missed else Mixing(job.deployment.wide_nodes)
    selection = _select(job, mixing.mix)
    for _ in range(_MOST_ROUNDS - 1):
        wider = _wider(selection)
        if wider is None:
            break
        other = _select(job, wider.mix)
        if _faults(other) > _faults(selection):
            break
        selection, mixing = other, replace(wider, further=wider.further or mixing.further)
    return selection if job.options.vendor is None else _confirmed(selection, mixing.further)


def _select(job: Legalization, mix: Mix) -> Selection:
    own = {node.name for node in job.model.graph.all_nodes()}
    return select(job.widened(mix & own))


def _wider(selection: Selection) -> Mixing | None:
    """If 16 bits may save a rewrite or a metric. A rewrite has one type for all of its nodes."""
    mix, edits = selection.job.deployment.wide_nodes, selection.edits
    groups = [{node.name for node in edit.nodes} for edit in edits]
    wider = mix.union(*(group for group in groups if not group.isdisjoint(mix)))
    wider |= {node.name for node in selection.withdrawn}
    if selection.bar.missed(selection.assessment):
        wider = wider.union(*groups)
    mixing = Mixing(wider)
    if wider == mix and edits and selection.assessment.missed:
        mixing = find_mix(selection.simulator, edits, selection.assessment.missed)
    return None if mixing.mix <= mix else mixing


def _confirmed(selection: Selection, further: Sequence[Mix]) -> Selection:
    """Where the vendor's simulator misses a metric that ours meets, the mix grows."""
    best, job = confirm(selection), selection.job
    missed = best.assessment.missed
    if not missed or not set(selection.assessment.missed).isdisjoint(missed):
        return best
    if not further:
        mixing = find_mix(selection.simulator, selection.edits, missed)
        further = mixing.further
    for mix in further:
        other = confirm(_select(job, mix | job.deployment.wide_nodes), best)
        if other.outcomes[1].outputs and _faults(other) < _faults(best):
            best = other
        if not best.assessment.missed:
            break
    return best


def _faults(selection: Selection) -> tuple[int, int, int]:
    rewritten = {node for edit in selection.edits for node in edit.nodes}
    left = selection.job.lacking.keys() - rewritten
    return (
        len(selection.assessment.missed),
        len(left),
        len(selection.bar.missed(selection.assessment)),
    )
