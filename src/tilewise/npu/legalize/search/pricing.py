"""Rank each site's proposals by what they would cost in their place in the model."""

from collections.abc import Sequence

import onnx_ir as ir

from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Proposal, RewriteSite, apply_edits
from tilewise.npu.simulation.cost import estimate_cost
from tilewise.npu.simulation.shapes import largest_shapes


def rank_proposals(
    job: Legalization, sites: Sequence[RewriteSite]
) -> dict[RewriteSite, list[Proposal]]:
    """First those that leave the fewest nodes to the CPU, and of these the cheapest."""
    waiting = [list(site.proposals) for site in sites if len(site.proposals) > 1]
    prices: dict[Proposal, float] = {}
    while batch := _next_batch(waiting):
        job.progress("Pricing rewrites", len(prices), len(prices) + sum(map(len, waiting)))
        prices |= _prices(job, batch)

    def rank(site: RewriteSite, proposal: Proposal) -> tuple[int, float]:
        left = sum(node in job.lacking and node not in proposal.nodes for node in site.nodes)
        return left, prices.get(proposal, 0.0)

    return {
        site: sorted(site.proposals, key=lambda proposal: rank(site, proposal))
        for site in sites
        if site.proposals
    }


def _next_batch(waiting: list[list[Proposal]]) -> list[Proposal]:
    """Takes one of each site, so that a model of any size is copied only a few times."""
    batch: list[Proposal] = []
    taken: set[ir.Node] = set()
    for proposals in waiting:
        if proposals and taken.isdisjoint(proposals[-1].nodes):
            batch.append(proposals.pop())
            taken |= batch[-1].nodes
    return batch


def _prices(job: Legalization, batch: list[Proposal]) -> dict[Proposal, float]:
    """The cycles that each adds to the model's."""
    model = apply_edits(job.model, [edit for proposal in batch for edit in proposal.edits])
    after = estimate_cost(model, largest_shapes(model, job.seen), job.deployment).cycles
    return {
        proposal: sum(after.get(node.name, 0) for edit in proposal.edits for node in edit.added)
        - sum(job.cost.cycles.get(node.name, 0) for node in proposal.nodes)
        for proposal in batch
    }
