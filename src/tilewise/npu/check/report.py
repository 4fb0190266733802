"""The result of checking a model."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from tilewise.frontends.onnx.loader import true_inputs
from tilewise.npu.check.placement import DATA_DEPENDENT, Placement, op_name, place, running_nodes
from tilewise.npu.check.splitting import where_to_split
from tilewise.npu.graph.constants import Folding
from tilewise.targets.deployment import Deployment

# A problem with the model as a whole has this in place of a node's name.
WHOLE_MODEL = "(model)"


@dataclass(frozen=True)
class Problem:
    """A node that won't run on the NPU. Scripts may index it like its JSON object."""

    node: str
    op: str
    status: str
    reason: str
    fix: str = ""
    source: str = ""

    def __getitem__(self, key: str) -> str:
        return str(vars(self)[key])


@dataclass(frozen=True)
class CheckReport:
    """`unknown` holds the nodes on which the target file has no fact. They are no problem."""

    target: str
    toolchain: str
    quantize: str
    problems: list[Problem]
    unknown: list[Problem]
    notes: list[str]
    vendor: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        record = {key: value for key, value in asdict(self).items() if value is not None}
        return {"ok": self.ok, **record}


def check_model(
    model: ir.Model,
    deployment: Deployment,
    advise: Callable[[Placement | None], str] = lambda placement: "",
) -> CheckReport:
    """Check an annotated model. `advise` words the fix for a node, or given None for the opset."""
    problems = _opset_problems(model, deployment, advise(None))
    unknown: list[Problem] = []
    split = ""
    for placement in place(model, deployment, unfused=()):
        node, verdict = placement.node, placement.verdict
        if verdict.reason.startswith(DATA_DEPENDENT):
            folding = Folding(model)
            fix = split = split or where_to_split(model, running_nodes(model, folding), folding)
        else:
            fix = advise(placement) if verdict.is_problem else ""
        found = Problem(
            str(node.name), op_name(node), verdict.status, verdict.reason, fix, verdict.source
        )
        (problems if verdict.is_problem else unknown).append(found)
    problems.sort(key=urgency)
    notes = [*_version_notes(deployment), *_shape_notes(model)]
    target = deployment.target.name
    return CheckReport(target, deployment.toolchain, deployment.quantize, problems, unknown, notes)


def urgency(problem: Problem) -> int:
    """Lowest for what stops the whole build and has no rewrite, highest for what only slows it."""
    if problem.reason.startswith(DATA_DEPENDENT):
        return 0
    return 1 if problem.node == WHOLE_MODEL else 3 if problem.status == "cpu" else 2


def _opset_problems(model: ir.Model, deployment: Deployment, fix: str) -> list[Problem]:
    opset, toolchain = model.opset_imports[""], deployment.target.toolchain
    if toolchain.min_opset is not None and opset < toolchain.min_opset:
        needed = f"{toolchain.min_opset} or later"
    elif toolchain.max_opset is not None and opset > toolchain.max_opset:
        needed = f"{toolchain.max_opset} at most"
    else:
        return []
    reason = f"the model has opset {opset}, and {deployment.toolchain} reads opset {needed}"
    return [Problem(WHOLE_MODEL, "opset", "unsupported", reason, fix)]


def _version_notes(deployment: Deployment) -> list[str]:
    known = deployment.target.toolchain.versions
    if not known or deployment.version in known:
        return []
    return [
        f"The target file has facts on {', '.join(map(str, known))}. "
        f"{deployment.toolchain} is judged by those, and may differ."
    ]


def _shape_notes(model: ir.Model) -> list[str]:
    inputs = true_inputs(model)
    dynamic = [str(it.name) for it in inputs if it.shape is None or it.shape.is_dynamic()]
    if not dynamic:
        return []
    return [
        f"These inputs have dynamic shapes: {', '.join(dynamic)}. NPU compilers need fixed ones, "
        "so arithmetic on shapes was taken to fold away. Fix them with --input-shape."
    ]
