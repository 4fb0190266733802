"""Cut what a target lacks into sites, and propose rewrites for each."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from tilewise.frontends.onnx.nodes import node_label
from tilewise.npu.legalize.compound.sites import compound_sites
from tilewise.npu.legalize.exact.decompose import decompose
from tilewise.npu.legalize.exact.errors import find_flaw, has_jump, measure_decomposition
from tilewise.npu.legalize.fitted.approximations import approximate_chain
from tilewise.npu.legalize.fitted.chains import Chain, ChainFinder, magnification
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit, Proposal, RefusalError, RewriteSite

# A fit takes in the nodes after it if they make its error this many times larger.
_MAGNIFIED = 1.5
# Where they can't be taken in, this many times is worth a warning.
_RUINOUS = 8
# An exact rewrite of so few nodes costs no more than an activation with its scales does.
_CHEAP_ENOUGH = 2


def find_sites(job: Legalization) -> Iterator[RewriteSite]:
    """Every node of `job.lacking` is in one site."""
    on_host = job.deployment.on_host
    taken = {*job.kept, *(node for node in job.model.graph.all_nodes() if node.name in on_host)}
    yield from compound_sites(job, taken)
    yield from _ElementwiseSites(job, taken).sites()


class _ElementwiseSites:
    def __init__(self, job: Legalization, taken: set[ir.Node]) -> None:
        self._job, self._taken = job, taken
        self._finder = ChainFinder(job.model)

    def sites(self) -> Iterator[RewriteSite]:
        """From the end, so that a chain is met whole."""
        job = self._job
        for node in job.track("Rewriting nodes", reversed(job.lacking), len(job.lacking)):
            if node in self._taken:
                continue
            chains = list(filter(self._is_free, self._finder.around(node, job.lacking)))
            try:
                edits = self._rewrites(node, [] if job.options.exact_only else chains)
            except RefusalError as refusal:
                self._taken.add(node)
                yield RewriteSite([node], [], refusal=refusal)
            else:
                first = next(edits)
                self._taken.update(first.nodes)
                lacking = [it for it in first.nodes if it in job.lacking]
                offered = [first, *self._rival_fits(first, chains[-1:])]
                finer = (Proposal([it]) for it in edits)
                yield RewriteSite(lacking, [Proposal([it]) for it in offered], finer)

    def _rival_fits(self, edit: Edit, chains: list[Chain]) -> Iterator[Edit]:
        """With no limit on its error, a fit may well be cheaper than an exact rewrite."""
        options = self._job.options
        if not options.auto or options.exact_only or not edit.rewrite.exact:
            return
        for chain in chains if len(edit.added) > _CHEAP_ENOUGH else ():
            if chain.nodes == edit.nodes and not has_jump(edit.added):
                with suppress(RefusalError):
                    yield next(self._approximations(chain))

    def _is_free(self, chain: Chain) -> bool:
        return self._taken.isdisjoint(chain.nodes)

    def _rewrites(self, node: ir.Node, chains: list[Chain]) -> Iterator[Edit]:
        """Decompose the node if that holds once quantized, else approximate it."""
        job = self._job
        # A chain that must be approximated anyway may as well take this node in.
        if len(chains) > 1 and any(map(self._needs_approximating, chains[0].nodes)):
            with suppress(RefusalError):
                return self._approximations(chains.pop(0))

        proposal = decompose(node, job.deployment.at(node.name))
        if proposal is None:
            if not chains:
                raise RefusalError
            return self._approximations(chains[-1])
        rewrite = measure_decomposition(proposal, job)
        # With no limit on each rewrite, the whole model judges what rounding does to this one.
        has_limit = bool(chains) and not job.options.auto
        flaw = find_flaw(rewrite, proposal, job, judges_rounding=has_limit)
        if flaw is None:
            proposal.make_names_unique(job.names)
            exact = Edit(proposal.nodes, proposal.added, rewrite)
            return self._or_approximations(exact, chains[-1:])
        proposal.discard()
        if not chains:
            raise RefusalError(flaw, "Clip its inputs in the model, or run this on the CPU.")
        try:
            edits = self._approximations(chains[-1])
        except RefusalError as refusal:
            raise RefusalError(f"{refusal.reason}; {flaw}", refusal.fix) from None
        return map(partial(_with_note, f"Approximated, because {flaw}."), edits)

    def _or_approximations(self, exact: Edit, chains: list[Chain]) -> Iterator[Edit]:
        """Rounding can leave an exact rewrite less accurate than a fit."""
        yield exact
        for chain in chains:
            with suppress(RefusalError):
                for edit in approximate_chain(chain, self._job):
                    covers = set(exact.nodes) <= set(edit.nodes)
                    if covers and (edit.rewrite.error or 0) < (exact.rewrite.error or 0):
                        yield edit

    def _approximations(self, chain: Chain) -> Iterator[Edit]:
        """Of the chain, with whatever follows it and would magnify its error."""
        job = self._job
        error = job.tolerance(job.scheme(chain.nodes[-1]))
        whole, most = chain, 1.0
        for longer in filter(self._is_free, self._finder.onward(chain)):
            times = magnification(chain, longer, job.calibration, error)
            if times > _MAGNIFIED * most:
                whole, most = longer, times
        if whole is not chain:
            with suppress(RefusalError):
                return approximate_chain(whole, job)
        edits = approximate_chain(chain, job)
        if most < _RUINOUS:
            return edits
        warning = (
            f"The error of the fit for {node_label(chain.nodes[-1])} is {most:.0f} times as large "
            f"after {node_label(whole.nodes[-1])}, and no fit was found for the two together. "
            "Give them more bits, or run them on the CPU."
        )
        return map(partial(_with_warning, warning), edits)

    def _needs_approximating(self, node: ir.Node) -> bool:
        if node not in self._job.lacking:
            return False
        decomposition = decompose(node, self._job.deployment.at(node.name))
        if decomposition is not None:
            decomposition.discard()
        return decomposition is None


def _with_note(note: str, edit: Edit) -> Edit:
    edit.rewrite = replace(edit.rewrite, notes=[note, *edit.rewrite.notes])
    return edit


def _with_warning(warning: str, edit: Edit) -> Edit:
    edit.warnings.append(warning)
    return edit
