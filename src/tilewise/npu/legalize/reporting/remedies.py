"""What to do about a ruined output. Each way out is simulated, and named only if it helps."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

from tilewise.npu.check.placement import place
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.reporting.overflow import overflow_warning
from tilewise.npu.legalize.search.choosing import RUINED_DB, Scores
from tilewise.npu.legalize.search.sensitivity import find_culprits
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.metrics.joins import after_joins
from tilewise.npu.quantize.schemes import activation_grid, has_8_bits
from tilewise.npu.wording import counted, describe_snr

# A remedy must at least halve the noise's size.
_HELPS_DB = 6.0


class Remedies:
    """For the model with `edits`, in which the parts named `ruined` are, the worst first."""

    def __init__(
        self, job: Legalization, simulator: Simulator, edits: Collection[Edit], ruined: list[str]
    ) -> None:
        self._job, self._simulator, self._edits, self._ruined = job, simulator, edits, ruined
        self._parts = simulator.validation.parts

    def sentences(self, name: str) -> Iterator[str]:
        """The search for more bits is slow, so only the worst part gets it."""
        is_worst, is_joined = name == self._ruined[0], bool(self._parts[name].joins)
        if self._job.grids:
            apart = "with its parts as outputs of their own, or " * is_joined
            if is_worst or is_joined:
                yield f"Quantize the model again, {apart}with more bits."
            return
        self._job.progress("Finding what would help", 0, None)
        is_mended = False
        if is_joined and self._helps(name, snr := self._split[name], self._edits):
            assert snr is not None
            is_mended = snr >= RUINED_DB
            _, ends = after_joins(self._job.model, self._joins)
            names = ", ".join(f"'{value.name}'" for value in ends)
            way = f"End the model at {names}, with onnx.utils.extract_model, and do the rest"
            yield (
                f"It shares one scale with much larger values. {way if ends else 'Join them'} on "
                f"the CPU: that gives {describe_snr(snr)}."
            )
        if is_worst:
            wider = [*(() if is_mended else self._tensors(name)), *self._types(name)]
            yield from wider
            own = self._simulator.scores(self._edits)[name]
            is_seen = own is not None and own < RUINED_DB  # and not only by a vendor's simulator
            if is_seen and not (wider or is_mended) and has_8_bits(self._job.deployment.scheme):
                yield (
                    "No 16-bit type of this target mends it. Look for outliers in the weights, or "
                    "run this part on the CPU."
                )

    def _helps(self, name: str, snr: float | None, edits: Collection[Edit]) -> bool:
        """Both are our own simulation's figures, even where the report has a vendor's."""
        now = self._simulator.scores(edits)[name]
        if snr is None or now is None or now >= RUINED_DB:
            return snr is not None and now is None
        return snr > max(now, 0) + _HELPS_DB or snr >= max(RUINED_DB, now + _HELPS_DB / 2)

    @cached_property
    def _joins(self) -> list[str]:
        return [join for name in self._ruined for join in self._parts[name].joins]

    @cached_property
    def _split(self) -> Scores:
        """With the joins, and all that follows them, in float."""
        rounding = self._simulator.rounding(self._edits)
        rounding.layers.unrounded |= after_joins(rounding.model, self._joins)[0]
        return self._simulator.run(rounding)

    def _tensors(self, name: str) -> Iterator[str]:
        """Where the original is ruined too, it is searched, since more bits get other rewrites."""
        job, original = self._job, self._simulator.scores([])[name]
        edits = [] if original is not None and original < RUINED_DB else self._edits
        effort = job.effort.plus(edit.rewrite for edit in edits)
        tensors = find_culprits(self._simulator, edits, name, effort)
        if not tensors:
            return
        rounding, are_8_bits = self._simulator.rounding(edits), has_8_bits(job.deployment.scheme)
        wide = job.wide_scheme or job.deployment.target.schemes.get("float16")
        if not are_8_bits:
            values = (value for node in rounding.layers.nodes for value in node.outputs)
            inputs = rounding.model.graph.inputs
            rounding.layers.unrounded |= {v for v in (*inputs, *values) if v.name in tensors}
        elif wide is not None:
            for tensor in tensors:
                rounding.grids[tensor] = activation_grid(wide, *rounding.seen[tensor].range)
        if self._helps(name, snr := self._simulator.run(rounding)[name], edits):
            names = ", ".join(f"'{tensor}'" for tensor in tensors)
            caveat = f" That is {wide.advised}." if wide and wide.caveat else ""
            yield (
                f"16 bits would help most for {names}: that gives {describe_snr(snr)}.{caveat}"
                if are_8_bits
                else f"Rounding {names} does the most harm: without it, {describe_snr(snr)}."
            )

    def _types(self, name: str) -> Iterator[str]:
        """The original is simulated, since another type gets other rewrites."""
        job, validation = self._job, self._simulator.validation
        for dtype, scheme in job.deployment.target.schemes.items():
            if has_8_bits(scheme) or dtype == job.deployment.dtype:
                continue
            other = replace(job, deployment=replace(job.deployment, dtype=dtype), layer_types={})
            if overflow_warning(job.model, job.seen, scheme):
                continue
            snr = validation.worst(Simulator(other, validation).scores([]))[
                self._parts[name].output
            ]
            if self._helps(name, snr, self._edits):
                found = place(job.model, other.deployment)
                lacking = {each.node for each in found if each.verdict.is_problem}
                more = len(lacking - job.lacking.keys() - job.kept)
                price = f", but the NPU then lacks {counted(more, 'more node')}" * bool(more)
                yield f"--quantize {scheme.advised} gives {describe_snr(snr)}{price}."
