"""A model to legalize, with what the user asks and what calibration saw."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import onnx_ir as ir

from tilewise.npu.build import Build
from tilewise.npu.check.placement import place
from tilewise.npu.datasets.samples import JoinedSamples, Samples, Spool
from tilewise.npu.fitting.task import Task, default_tolerance
from tilewise.npu.graph.builder import Names
from tilewise.npu.legalize.effort import Effort
from tilewise.npu.legalize.options import Options
from tilewise.npu.legalize.report import Rewrite, Widening
from tilewise.npu.quantize.calibration import Calibration
from tilewise.npu.quantize.grids import IntegerGrid
from tilewise.npu.quantize.schemes import has_8_bits
from tilewise.npu.simulation.cost import Estimate, estimate_cost
from tilewise.npu.simulation.ranges import Seen, by_name
from tilewise.npu.simulation.running import Case
from tilewise.npu.simulation.shapes import largest_shapes
from tilewise.npu.vendors.jobs import Outcome, VendorJob
from tilewise.npu.wording import command_line
from tilewise.targets.deployment import Deployment, Verdict
from tilewise.targets.target import Scheme

# Takes a stage's name, how much of it is done, and of how much, if that is known.
Progress = Callable[[str, int, int | None], None]
_Item = TypeVar("_Item")

# 16 bits are advised where the floor is this many default tolerances, if they divide it by this.
_HARMFUL_FLOOR = 2


def track(
    progress: Progress, stage: str, items: Iterable[_Item], total: int | None
) -> Iterator[_Item]:
    for done, item in enumerate(items):
        progress(stage, done, total)
        yield item


@dataclass(frozen=True)
class Staging:
    """What `deploy` adds to a request. `cuts` name the nodes that mark where the user cuts.

    `build` has the vendor build a model stage by stage, and gives the named tensors too.
    """

    cuts: frozenset[str] = frozenset()
    build: Callable[[VendorJob, Sequence[str]], Outcome] | None = None


@dataclass(frozen=True)
class Request:
    """All that the user gave, but for the model."""

    build: Build
    options: Options
    samples: Samples | JoinedSamples
    validation: Samples | JoinedSamples | None
    progress: Progress
    # The command-line words that name the data and the results, and notes on the data.
    flags: Sequence[str]
    notes: Sequence[str]
    staging: Staging | None = field(default=None, kw_only=True)

    def command(self, name: str = "", **changes: Sequence[str] | None) -> str:
        """The command line for the same again, but for some flags. One that is None is left out."""
        words = [*self.build.flags, *self.options.flags(), *self.flags]
        for key, values in changes.items():
            flag = f"--{key.replace('_', '-')}" if len(key) > 1 else f"-{key}"
            while flag in words:
                start = words.index(flag)
                words[start : start + 1 + (flag != "--exact-only")] = []
            words += [word for value in values or () for word in (flag, value)]
        return command_line([name or ("deploy" if self.staging else "legalize"), *words])


@dataclass(frozen=True, eq=False)
class Legalization(Request):
    """Nothing changes `model`. A step that rewrites it works on a copy, and calls `restudy`."""

    model: ir.Model
    deployment: Deployment
    # By name, the nodes to which a build config or a QDQ model gives a type of their own.
    layer_types: Mapping[str, str]
    # The tensors whose scales a QDQ model fixes.
    grids: Mapping[ir.Value, IntegerGrid]
    # Of every float tensor that is not a constant.
    calibration: Calibration[ir.Value]
    sample_count: int
    # The first calibration samples, with the model's outputs.
    first_cases: Spool[Case]
    # The rewrites that are in `model` already, and the job on the model that had none.
    rewrites: tuple[Rewrite, ...] = ()
    source: "Legalization | None" = None

    @property
    def original(self) -> "Legalization":
        return self.source or self

    def widened(self, nodes: Iterable[str | None]) -> "Legalization":
        """The same job, with these nodes and no others in 16 bits."""
        return replace(self, deployment=self.deployment.widened(nodes), source=self.original)

    @property
    def has_several_types(self) -> bool:
        return bool(self.layer_types or self.deployment.wide_nodes)

    @property
    def seeks_the_cheapest(self) -> bool:
        """Whether the user asks for that, by a mix or by lifting the limit on each rewrite."""
        return self.options.auto or self.deployment.wide_dtype is not None

    @cached_property
    def kept(self) -> set[ir.Node]:
        """The nodes that `--keep` names, which no edit may take in."""
        names = self.options.keep | (self.staging or Staging()).cuts
        return {node for node in self.model.graph.all_nodes() if node.name in names}

    @cached_property
    def lacking(self) -> dict[ir.Node, Verdict]:
        """Each other node that the target lacks, in the model's order, with why."""
        return {
            found.node: found.verdict
            for found in place(self.model, self.deployment)
            if found.verdict.is_problem and found.node not in self.kept
        }

    @cached_property
    def names(self) -> Names:
        return Names(self.model)

    @cached_property
    def seen(self) -> Seen:
        return by_name(self.calibration)

    @cached_property
    def cost(self) -> Estimate:
        return estimate_cost(self.model, largest_shapes(self.model, self.seen), self.deployment)

    @cached_property
    def effort(self) -> Effort:
        return Effort.of(self.model, self.cost.totals)

    def track(self, stage: str, items: Iterable[_Item], total: int | None) -> Iterator[_Item]:
        return track(self.progress, stage, items, total)

    def dtype(self, node: ir.Node, inserted: Iterable[str] = ()) -> str:
        """The node's own, or that of the ops that are `inserted` in its place."""
        if node.name in self.deployment.wide_nodes:
            return self.deployment.at(node.name).dtype
        own, config = self.layer_types.get(str(node.name), self.deployment.dtype), self.build.config
        return own if config is None or self.grids else config.rewrite_type(own, inserted)

    def scheme(self, node: ir.Node, inserted: Iterable[str] = ()) -> Scheme:
        schemes = self.deployment.target.schemes
        return schemes.get(self.dtype(node, inserted), self.deployment.scheme)

    def tolerance(self, scheme: Scheme) -> float:
        return self.options.tolerance or default_tolerance(scheme)

    @property
    def wide_scheme(self) -> Scheme | None:
        """The target's scheme for 16-bit integers, if it has one."""
        schemes = self.deployment.target.schemes
        return schemes.get("uint16") or schemes.get("int16")

    def widening(self, task: Task, source: ir.Value, output: ir.Value) -> Widening | None:
        """The advice to give `source` 16 bits, if its 8 bits are what sets the error floor."""
        harmful = task.error_floor > _HARMFUL_FLOOR * default_tolerance(task.scheme)
        if not (harmful and has_8_bits(task.scheme)) or self.wide_scheme is None:
            return None
        floor = replace(task, scheme=self.wide_scheme).error_floor
        if floor > task.error_floor / _HARMFUL_FLOOR:
            return None
        return Widening(str(source.name), str(output.name), floor)
