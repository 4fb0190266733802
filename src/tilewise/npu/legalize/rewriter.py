"""Choose, for each node that the target lacks, between an exact rewrite and an approximation."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from tilewise.npu.legalize.approximations import (
    approximate_chain,
    describe_error,
    measured_values,
)
from tilewise.npu.legalize.chains import Chain, ChainFinder
from tilewise.npu.legalize.exact import exact_rewrite
from tilewise.npu.legalize.functions import holds_floats
from tilewise.npu.legalize.identities import holds_in_float, measure_exact, survives_quantization
from tilewise.npu.legalize.report import Rewrite
from tilewise.npu.legalize.setting import Refusal, Setting
from tilewise.targets.deployment import Deployment


class Rewriter:
    """Surveys the model when it is made, and changes it in `run`."""

    def __init__(self, model: ir.Model, deployment: Deployment, lacking: Sequence[ir.Node]) -> None:
        self._lacking = lacking
        finder, all_lacking = ChainFinder(model), set(lacking)
        self._chains = {node: finder.around(node, all_lacking) for node in lacking}
        self._exact_values: list[ir.Value] = []
        self._without_identity = set(lacking)
        for node in lacking:
            if (proposal := exact_rewrite(node, deployment)) is not None:
                self._without_identity.remove(node)
                self._exact_values += [*proposal.inputs, proposal.output]
                proposal.discard()

    def values_to_measure(self) -> list[ir.Value]:
        chains = (chain for options in self._chains.values() for chain in options)
        values = [value for chain in chains for value in measured_values(chain)]
        return list(filter(holds_floats, [*values, *self._exact_values]))

    def run(
        self, setting: Setting, on_progress: Callable[[int], None]
    ) -> tuple[list[Rewrite], dict[str, Refusal]]:
        """The rewrites in the model's order, and by node name, why others were not made."""
        rewrites, refusals = [], {}
        # From the end, so that a chain is met whole, and its source is still the measured value.
        for done, node in enumerate(reversed(self._lacking)):
            on_progress(done)
            outcome = self._rewrite(node, setting) if node.graph is not None else None
            if isinstance(outcome, Rewrite):
                rewrites.append(outcome)
            elif outcome is not None:
                refusals[str(node.name)] = outcome
        return rewrites[::-1], refusals

    def _rewrite(self, node: ir.Node, setting: Setting) -> Rewrite | Refusal | None:
        chains = [chain for chain in self._chains[node] if _is_intact(chain)]
        # A chain that must be approximated anyway may as well take this node in.
        if len(chains) > 1 and not self._without_identity.isdisjoint(chains[0].nodes):
            outcome = approximate_chain(chains.pop(0), setting)
            if isinstance(outcome, Rewrite):
                return outcome

        proposal = exact_rewrite(node, setting.deployment)
        if proposal is None:
            return approximate_chain(chains[-1], setting) if chains else None
        exact = measure_exact(proposal, setting)
        scheme = setting.scheme(node)
        holds = holds_in_float(exact, proposal, scheme)
        if holds and (not chains or survives_quantization(exact, proposal, scheme)):
            proposal.make_names_unique(setting.names)
            proposal.apply()
            return exact
        proposal.discard()
        error = describe_error((exact.error or 0.0) if holds else exact.float_error, exact.quantize)
        when = "once quantized" if holds else "even in float, on values of this size"
        passed_over = f"the exact rewrite ({proposal.strategy}) is off by {error} {when}"
        if not chains:
            return Refusal(passed_over, "Clip its inputs in the model, or run this on the CPU.")
        outcome = approximate_chain(chains[-1], setting)
        if isinstance(outcome, Refusal):
            return replace(outcome, reason=f"{outcome.reason}; {passed_over}")
        return replace(outcome, notes=[f"Approximated, because {passed_over}.", *outcome.notes])


def _is_intact(chain: Chain) -> bool:
    return all(node.graph is not None for node in chain.nodes)
