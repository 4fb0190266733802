"""Cut what a target lacks into pieces, and propose rewrites for each."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from tilewise.npu.legalize.approximations import approximate_chain
from tilewise.npu.legalize.chains import Chain, ChainFinder
from tilewise.npu.legalize.decompose import decompose
from tilewise.npu.legalize.decomposition_errors import find_flaw, measure_decomposition
from tilewise.npu.legalize.proposals import Edit, Piece, Proposal, RefusalError
from tilewise.npu.legalize.state import Legalization


def find_pieces(job: Legalization) -> Iterator[Piece]:
    """From the end, so that a chain is met whole. Every node of `job.lacking` is in one piece."""
    finder, lacking = ChainFinder(job.model), set(job.lacking)
    taken: set[ir.Node] = set()
    for node in job.track("Rewriting nodes", reversed(job.lacking), len(lacking)):
        if node in taken:
            continue
        chains = [
            chain
            for chain in finder.around(node, lacking)
            if taken.isdisjoint(chain.nodes) and job.kept.isdisjoint(chain.nodes)
        ]
        try:
            edit = _rewrite(node, [] if job.options.exact_only else chains, job)
        except RefusalError as refusal:
            yield Piece([node], [], refusal=refusal)
        else:
            taken.update(edit.nodes)
            yield Piece([it for it in edit.nodes if it in lacking], [Proposal([edit])])


def _rewrite(node: ir.Node, chains: list[Chain], job: Legalization) -> Edit:
    """Decompose the node if that holds once quantized, else approximate it."""
    # A chain that must be approximated anyway may as well take this node in.
    if len(chains) > 1 and any(_needs_approximating(it, job) for it in chains[0].nodes):
        with suppress(RefusalError):
            return approximate_chain(chains.pop(0), job)

    proposal = decompose(node, job.deployment)
    if proposal is None:
        if not chains:
            raise RefusalError
        return approximate_chain(chains[-1], job)
    rewrite = measure_decomposition(proposal, job)
    flaw = find_flaw(rewrite, proposal, job.scheme(node), can_approximate=bool(chains))
    if flaw is None:
        proposal.make_names_unique(job.names)
        return Edit(proposal.nodes, proposal.added, rewrite)
    proposal.discard()
    if not chains:
        raise RefusalError(flaw, "Clip its inputs in the model, or run this on the CPU.")
    try:
        edit = approximate_chain(chains[-1], job)
    except RefusalError as refusal:
        raise RefusalError(f"{refusal.reason}; {flaw}", refusal.fix) from None
    notes = [f"Approximated, because {flaw}.", *edit.rewrite.notes]
    edit.rewrite = replace(edit.rewrite, notes=notes)
    return edit


def _needs_approximating(node: ir.Node, job: Legalization) -> bool:
    if node not in job.lacking:
        return False
    decomposition = decompose(node, job.deployment)
    if decomposition is not None:
        decomposition.discard()
    return decomposition is None
