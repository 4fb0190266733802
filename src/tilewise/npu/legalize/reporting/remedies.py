"""What to do about a ruined output. Each way out is simulated, and named only if it helps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from tilewise.npu.graph.values import all_values
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.choosing import repair
from tilewise.npu.legalize.report import MEND_IT
from tilewise.npu.legalize.reporting.overflow import overflow_warning
from tilewise.npu.legalize.search.mixing import widest_mix
from tilewise.npu.legalize.search.selection import Selection
from tilewise.npu.legalize.search.sensitivity import measure_noise
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.metrics.joins import after_joins
from tilewise.npu.metrics.judge import Assessment, Check, describe_metric
from tilewise.npu.quantize.schemes import activation_grid, has_8_bits
from tilewise.npu.wording import counted, describe_snr
from tilewise.targets.deployment import MIXED, mixed_types
from tilewise.targets.target import Scheme

# A remedy that does not mend an SNR must at least halve the noise's size.
_HELPS_DB = 6.0
_MOST_NAMED, _RUNS_TO_NAME_THEM = 5, 40
# A tensor that does this much less harm than the worst is not worth a mention: 12 dB.
_LESSER_NOISE = 1 / 16


class Remedies:
    """For a selection that misses metrics. The figures are our own, even beside a vendor's."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._job, self._simulator = selection, selection.job, selection.simulator
        self._edits, self._missed = selection.edits, selection.assessment.missed

    @cached_property
    def command(self) -> str:
        """One with which the metrics hold, or else nothing."""
        job, options = self._job, self._job.options
        if job.grids:
            return ""
        job.progress("Finding what would help", 0, None)
        if options.tolerance is not None and not self._simulator.assess().missed:
            return job.command(tolerance=None, max_loss=None)
        if options.exact_only:
            freer = repair(replace(job, options=replace(options, exact_only=False)))
            if not Simulator(freer, self._simulator.validation).assess().missed:
                return job.command(exact_only=None)
        if self._mixed is not None and not self._mixed.missed:
            return job.command(quantize=[MIXED])
        if self._joins and self._split_ends and not self._split.missed:
            return deploy_command(job, split_at=self._split_ends)
        mending = [scheme for scheme, assessment in self._types.items() if not assessment.missed]
        if mending:
            best = min(
                mending, key=lambda scheme: (self._more_lacking(scheme), bool(scheme.caveat))
            )
            return job.command(quantize=[best.activations])
        return ""

    def sentences(self, check: Check) -> Iterator[str]:
        """The search for more bits is slow, so only the first part gets it."""
        is_first, is_joined = check == self._missed[0], bool(check.part and check.part.joins)
        if self._job.grids:
            apart = "with its parts as outputs of their own, or " * is_joined
            if is_first or is_joined:
                yield f"Quantize the model again, {apart}with more bits."
            return
        is_mended = False
        if is_joined and (figure := self._gain(check, self._split)):
            is_mended = check not in self._split.missed
            names = ", ".join(f"'{name}'" for name in self._split_ends)
            way = f"End the model at {names}, with onnx.utils.extract_model, and do the rest"
            yield (
                f"It shares one scale with much larger values. {way if names else 'Join them'} on "
                f"the CPU: that gives {figure}."
            )
        if not is_first:
            return
        wider = [*(() if is_mended else self._tensors(check)), *self._other_types(check)]
        yield from wider
        if self.command:
            yield f"{MEND_IT} {self.command}"
        elif not (wider or is_mended) and has_8_bits(self._job.deployment.scheme):
            yield (
                "No 16-bit type of this target mends it. Look for outliers in the weights, "
                "calibrate on data that is like the real input, or run this part on the CPU."
            )

    def _gain(self, check: Check, other: Assessment) -> str:
        """The check's other value in words, if that is much better."""
        now, value = self._selection.assessment.values[check], other.values[check]
        is_snr = check.request.kind == "snr"
        helps = is_snr and now is not None and value is not None and value > max(now, 0) + _HELPS_DB
        if not helps and check in other.missed:
            return ""
        figure = describe_metric(check.request.kind, value)
        if is_snr:
            return figure
        snr = f"{describe_snr(other.snrs[check.name])}, and " if check.name in other.snrs else ""
        return f"{snr}{figure} for its {check.title}"

    @cached_property
    def _mixer(self) -> Simulator | None:
        """For the same model in mixed precision, if it has 8 bits and the target has 16 too."""
        job, types = self._job, mixed_types(self._job.deployment.target)
        if types is None or not has_8_bits(job.deployment.scheme):
            return None
        deployment = replace(job.deployment, dtype=types[0], wide_dtype=types[1])
        return Simulator(replace(job, deployment=deployment), self._simulator.validation)

    @cached_property
    def _mixed(self) -> Assessment | None:
        """With all that can be widened, unless the search has tried that already."""
        if self._mixer is None or self._job.deployment.wide_dtype is not None:
            return None
        return self._mixer.assess((), widest_mix(self._mixer))

    @cached_property
    def _joins(self) -> list[str]:
        return [join for check in self._missed if check.part for join in check.part.joins]

    @cached_property
    def _split_ends(self) -> list[str]:
        return [str(value.name) for value in after_joins(self._job.model, self._joins)[1]]

    @cached_property
    def _split(self) -> Assessment:
        """With the joins, and all that follows them, in float."""
        rounding = self._simulator.rounding(self._edits)
        rounding.layers.unrounded |= after_joins(rounding.model, self._joins)[0]
        return self._simulator.run(rounding)

    @cached_property
    def _types(self) -> dict[Scheme, Assessment]:
        """Without the rewrites, since another type gets others."""
        job = self._job
        return {
            scheme: Simulator(self._in_type(scheme), self._simulator.validation).assess()
            for dtype, scheme in job.deployment.target.schemes.items()
            if not has_8_bits(scheme) and dtype != job.deployment.dtype
            if not overflow_warning(job.model, job.seen, scheme)
        }

    def _in_type(self, scheme: Scheme) -> Legalization:
        deployment = replace(
            self._job.deployment.widened(()), dtype=scheme.activations, wide_dtype=None
        )
        return replace(self._job, deployment=deployment, layer_types={})

    def _more_lacking(self, scheme: Scheme) -> int:
        return len(self._in_type(scheme).lacking.keys() - self._job.lacking.keys())

    def _other_types(self, check: Check) -> Iterator[str]:
        for scheme, assessment in self._types.items():
            if check.part is not None:  # The figure to expect in `quality` is the worst part's.
                worst = self._simulator.judge.worst(assessment.snrs)[check.part.output]
                assessment |= Assessment({check.name: worst}, {})
            if figure := self._gain(check, assessment):
                more = self._more_lacking(scheme)
                price = f", but the NPU then lacks {counted(more, 'more node')}" * bool(more)
                yield f"--quantize {scheme.advised} gives {figure}{price}."

    def _tensors(self, check: Check) -> Iterator[str]:
        """Where the model misses it with no rewrite too, that is searched."""
        job, simulator = self._job, self._simulator
        if check.part is None or job.deployment.wide_dtype is not None:
            return
        edits = [] if check in simulator.assess().missed else self._edits
        runs = min(job.effort.plus(edit.rewrite for edit in edits).runs, _RUNS_TO_NAME_THEM)
        measured = measure_noise(simulator, simulator.rounding(edits), [check.part], runs)
        noise = {switch.tensor: float(shares[0]) for switch, shares in measured.items()}
        worst = sorted(noise, key=noise.__getitem__, reverse=True)[:_MOST_NAMED]
        tensors = [name for name in worst if noise[name] > _LESSER_NOISE * noise[worst[0]]]
        rounding, are_8_bits = simulator.rounding(edits), has_8_bits(job.deployment.scheme)
        types = mixed_types(job.deployment.target)
        if not are_8_bits:
            rounding.layers.unrounded |= {
                value for value in all_values(rounding.model) if value.name in tensors
            }
        elif types is not None:
            wide = job.deployment.target.schemes[types[1]]
            rounding.grids |= {
                name: activation_grid(wide, *rounding.seen[name].range) for name in tensors
            }
        if tensors and (figure := self._gain(check, simulator.run(rounding))):
            names = ", ".join(f"'{tensor}'" for tensor in tensors)
            yield (
                f"16 bits would help most for {names}: that gives {figure}."
                if are_8_bits
                else f"Rounding {names} does the most harm: without it, {figure}."
            )


def deploy_command(job: Legalization, split_at: Sequence[str] = ()) -> str:
    """`deploy` has defaults of its own, so the type is always named."""
    return job.command(
        "deploy", quantize=[job.deployment.quantize], split_at=split_at, report=None, o=["DIR"]
    )
