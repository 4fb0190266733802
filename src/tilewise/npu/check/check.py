"""`tilewise.onnx.check`."""

from collections.abc import Iterable
from dataclasses import replace

import onnx

from tilewise._files import AnyPath
from tilewise.npu.build import resolve_build
from tilewise.npu.check.advice import Adviser
from tilewise.npu.check.prepare import prepare
from tilewise.npu.check.report import WHOLE_MODEL, CheckReport, Problem, check_model
from tilewise.onnx.graph_order import needed_nodes
from tilewise.onnx.model_file import InputShapes, ModelSource
from tilewise.onnx.node_rules import is_elementwise
from tilewise.onnx.steps import is_standard
from tilewise.targets.catalog import TargetLike
from tilewise.targets.deployment import Deployment


def check(
    model: ModelSource | None = None,
    *,
    target: TargetLike | None = None,
    toolchain: str | None = None,
    avoid: Iterable[str] = (),
    quantize: str | None = None,
    input_shape: InputShapes | None = None,
    config: AnyPath | None = None,
) -> CheckReport:
    """Find every node of a model, a path or a ModelProto, that the target's NPU won't run.

    The report has `ok`, `problems` and `unknown`. `config` is a Pulsar2 build config, which gives
    whatever the other arguments leave out. The model is not changed, nor run.
    """
    build = resolve_build(
        model,
        target=target,
        toolchain=toolchain,
        avoid=avoid,
        quantize=quantize,
        input_shape=input_shape,
        config=config,
    )
    proto = build.read_model(weights=False)
    if not build.deployment.target.takes_onnx:
        return _check_own_target(proto, build.deployment)
    prepared = prepare(proto)
    adviser = Adviser(build, prepared)
    report = check_model(prepared, build.deployment, adviser)
    convert = f"Export it again, or convert it: {adviser.command}"
    problems = [replace(p, fix=convert) if p.node == WHOLE_MODEL else p for p in report.problems]
    return replace(report, problems=problems, notes=[*build.notes, *report.notes])


def _check_own_target(model: onnx.ModelProto, deployment: Deployment) -> CheckReport:
    """For the targets that Tilewise compiles for itself, what counts is being element-wise."""
    name = deployment.target.name
    fix = "Cut the element-wise part out with onnx.utils.extract_model."
    problems = []
    for node in needed_nodes(model):
        if deployment.avoids(node.op_type):
            reason = deployment.judge(node.op_type).reason
        elif is_standard(node) and (node.op_type == "Constant" or is_elementwise(node.op_type)):
            continue
        else:
            reason = f"for {name}, Tilewise compiles element-wise ops only"
        label = node.name or f"{node.op_type}:{node.output[0]}"
        problems.append(Problem(label, node.op_type, "unsupported", reason, fix))
    return CheckReport(name, "Tilewise", "", problems, [], [])
