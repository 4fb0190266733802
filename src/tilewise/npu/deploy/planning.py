"""Choose the stages and the rewrites together, since what no rewrite mends goes to the CPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from tilewise.npu.check.report import Problem, check_model
from tilewise.npu.deploy.building import build_chain
from tilewise.npu.deploy.dataflow import Dataflow, with_bodies
from tilewise.npu.deploy.hosting import (
    Reasons,
    by_nature,
    by_target,
    decoding,
    saved_by_16_bits,
    unlike_joins,
)
from tilewise.npu.deploy.partition import CPU, NPU, Partition, Partitioner
from tilewise.npu.deploy.stages import Stage, cut, without_cuts
from tilewise.npu.deploy.work import Work
from tilewise.npu.legalize.job import Legalization, Staging
from tilewise.npu.legalize.opset import fit_opset
from tilewise.npu.legalize.repairs.choosing import repair
from tilewise.npu.legalize.report import LegalizeReport
from tilewise.npu.legalize.reporting.summary import summarize
from tilewise.npu.legalize.search.rounds import search
from tilewise.npu.legalize.search.selection import Selection
from tilewise.npu.legalize.structural.restructuring import restructure
from tilewise.npu.simulation.shapes import largest_shapes
from tilewise.npu.vendors.jobs import Outcome, VendorJob

# Each is a whole search, and a build if there is a vendor.
_MOST_ATTEMPTS = 4
_COARSE = "its result would be too coarse on the NPU"


@dataclass(frozen=True)
class Plan:
    """`reasons` says, by name, why nodes had to leave the NPU."""

    selection: Selection
    report: LegalizeReport
    stages: list[Stage]
    npu_share: float
    reasons: dict[str | None, str]

    @property
    def faults(self) -> tuple[bool, int]:
        return bool(self.report.problems), sum(not metric["ok"] for metric in self.report.metrics)


def plan(job: Legalization) -> Plan:
    job = restructure(_hosting(job, by_nature(Dataflow(job.model))))
    job = repair(_hosting(job, by_nature(Dataflow(job.model))))
    planner = _Planner(job)
    best = latest = planner.attempt()
    for _ in range(_MOST_ATTEMPTS - 1):
        if not planner.learn_from(latest):
            break
        latest = planner.attempt()
        best = min(best, latest, key=lambda tried: tried.faults)
    return best


def origin_of(name: str | None, known: Iterable[str | None]) -> str | None:
    """The node for which a rewrite made this one, whose name then begins the new name."""
    stems = [stem for stem in known if stem and f"{name}/".startswith(f"{stem}/")]
    return max(stems, key=len, default=None)


def _hosting(job: Legalization, nodes: Iterable[ir.Node]) -> Legalization:
    """The job with these nodes on the CPU. A cut counts too, since it rounds its tensor anew."""
    assert job.staging is not None
    inner = (member.name for node in nodes for member in with_bodies(node))
    names = frozenset([*inner, *job.staging.cuts])
    source = job.source and replace(
        job.source,
        deployment=replace(job.source.deployment, on_host=job.source.deployment.on_host | names),
    )
    return replace(
        job,
        build=replace(job.build, deployment=replace(job.build.deployment, on_host=names)),
        deployment=replace(job.deployment, on_host=names),
        source=source,
    )


def _problems(
    whole: LegalizeReport, selection: Selection, stages: Sequence[Stage]
) -> list[Problem]:
    """Unless the vendor has built them, the NPU stages are checked as they will be written."""
    problems = {problem.node: problem for problem in whole.problems if problem.op != "opset"}
    deployment = replace(selection.deployment, on_host=frozenset())
    is_built = bool(selection.outcomes) and selection.outcomes[1].builds
    for stage in () if is_built else stages:
        for problem in check_model(stage.model, deployment).problems if stage.device == NPU else ():
            problems.setdefault(problem.node, problem)
    return list(problems.values())


class _Planner:
    def __init__(self, job: Legalization) -> None:
        assert job.staging is not None
        self._cuts, self._flow = job.staging.cuts, Dataflow(job.model)
        flow = self._flow
        self._work = Work(flow, largest_shapes(job.model, job.seen))
        self._reasons: Reasons = by_nature(flow)
        self._job = _hosting(job, self._reasons)
        lacking = by_target(self._job, flow)
        if wide := saved_by_16_bits(self._job, lacking):
            self._job = self._job.widened(node.name for node in wide)
        self._reasons |= {node: why for node, why in lacking.items() if node not in wide}
        # A state that passed through the CPU too would be handed over twice.
        states = [value for value in job.model.graph.outputs if value.name in job.options.states]
        self._decoding = decoding(flow, self._work)
        self._decoding -= flow.upstream(filter(None, (value.producer() for value in states)))
        joins = unlike_joins(job, self._decoding & flow.upstream(self._reasons))
        self._reasons = dict.fromkeys(joins, _COARSE) | self._reasons
        self._on_npu: set[ir.Node] = set()

    def attempt(self) -> Plan:
        job, flow, work, cuts = self._job, self._flow, self._work, self._cuts
        job.progress("Choosing the stages", 0, None)
        reasons = {node: why for node, why in self._reasons.items() if node.name not in cuts}
        partition = Partitioner(flow, work, cuts).best(reasons, self._decoding)
        on_cpu = [node for node in flow.nodes if partition.device(node) == CPU]
        self._on_npu = {node for node in flow.nodes if node.name not in cuts}.difference(on_cpu)
        vendor = job.options.vendor if self._on_npu else None

        def build(whole: VendorJob, judged: Sequence[str]) -> Outcome:
            assert vendor is not None and isinstance(whole.model, ir.Model)
            return build_chain(vendor, self._stages(whole.model, partition), whole, judged)

        options = replace(job.options, vendor=vendor)
        selection = search(
            replace(_hosting(job, on_cpu), options=options, staging=Staging(cuts, build))
        )
        report = summarize(selection, [None] * len(job.model.graph.outputs))
        stages = self._stages(selection.simulator.finished(selection.edits), partition)
        report = replace(report, problems=_problems(report, selection, stages))
        moved = {node.name for stage in stages if stage.device == CPU for node in stage.model.graph}
        total = sum(work.macs.values())
        on_npu = sum(work.macs[node] for node in self._on_npu if node.name not in moved)
        share = on_npu / total if total else float(any(stage.device == NPU for stage in stages))
        named = {node.name: why for node, why in reasons.items()}
        return Plan(selection, report, stages, share, named)

    def _stages(self, rewritten: ir.Model, partition: Partition) -> list[Stage]:
        flow, stages = Dataflow(rewritten), partition.stages
        work = Work(flow, largest_shapes(rewritten, self._job.seen))
        on_cpu = {name for name in stages if partition.devices[stages[name]] == CPU} - self._cuts
        final = Partitioner(flow, work, self._cuts).following(partition, on_cpu)
        parts = cut(without_cuts(rewritten, self._cuts), final)
        for stage in parts:  # A node that is now in another stage may have stood in the way.
            if stage.device == NPU:
                fit_opset(stage.model, replace(self._job.deployment, on_host=frozenset()))
        return parts

    def learn_from(self, tried: Plan) -> bool:
        """Send to the CPU what failed on the NPU. Returns whether there was any such node."""
        nodes = {node.name: node for node in self._on_npu}
        failed = {
            nodes[name]: problem.reason
            for problem in tried.report.problems
            if (name := origin_of(problem.node, nodes)) is not None
        }
        if not tried.report.problems and any(tried.faults):
            failed = dict.fromkeys(self._decoding & self._on_npu, _COARSE)
        self._reasons |= failed
        return bool(failed)
