"""`tilewise.onnx.check`: the nodes that won't run, each with what the user can do about it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from tilewise._errors import BadValueError
from tilewise._files import AnyPath
from tilewise.frontends.onnx.loader import annotate
from tilewise.frontends.onnx.model_file import InputShapes, ModelSource
from tilewise.frontends.onnx.reader import fits_a_kernel
from tilewise.npu.build import Build, resolve_build
from tilewise.npu.check.placement import Placement, op_name, place
from tilewise.npu.check.report import CheckReport, Problem, check_model
from tilewise.npu.check.weights import is_quantized
from tilewise.npu.fixes import FixLike
from tilewise.npu.legalize.rewritable import Rewritable
from tilewise.npu.vendors.compiler import check_vendor, run_vendor
from tilewise.npu.vendors.jobs import VendorJob
from tilewise.npu.vendors.verdict import overruled, stand_in_sample
from tilewise.npu.wording import command_line
from tilewise.targets.catalog import TargetLike
from tilewise.targets.deployment import Deployment
from tilewise.targets.target import Scheme


def check(
    model: ModelSource | None = None,
    *,
    target: TargetLike | None = None,
    toolchain: str | None = None,
    avoid: Iterable[str] = (),
    quantize: str | None = None,
    input_shape: InputShapes | None = None,
    config: AnyPath | None = None,
    fix: FixLike = (),
    vendor: AnyPath | None = None,
) -> CheckReport:
    """Find every node of a model, a path or a ModelProto, that the target's NPU won't run.

    The report has `ok`, `problems` and `unknown`. `config` is a Pulsar2 build config, which gives
    whatever the other arguments leave out. `vendor` is a Python that has the target's own compiler,
    which then has the last word. The model is not changed.
    """
    build = resolve_build(
        model,
        target=target,
        toolchain=toolchain,
        avoid=avoid,
        quantize=quantize,
        input_shape=input_shape,
        config=config,
        fix=fix,
    )
    if vendor is not None:
        check_vendor(vendor, build.deployment.target)
    loaded = build.load_model(weights=vendor is not None)
    if not build.deployment.target.takes_onnx:
        return _check_own_target(loaded, build.deployment)
    annotate(loaded)
    advise = _Adviser(build, loaded)
    report = check_model(loaded, build.deployment, advise)
    if vendor is not None:
        (outcome,) = run_vendor(
            vendor, [VendorJob(loaded, build.deployment, [stand_in_sample(loaded)])]
        )
        if outcome.status == "missing":
            raise BadValueError(outcome.message)
        report = overruled(report, loaded, build.deployment, outcome, advise)
    return replace(report, notes=[*build.notes, *report.notes])


def _check_own_target(model: ir.Model, deployment: Deployment) -> CheckReport:
    """For the targets that Tilewise compiles for itself, what counts is to fit in a kernel."""
    name = deployment.target.name
    fix = "Cut the rest out with onnx.utils.extract_model."
    problems = []
    for node in model.graph:
        if deployment.avoids(node.op_type):
            reason = deployment.judge(node.op_type).reason
        elif fits_a_kernel(node):
            continue
        else:
            reason = f"for {name}, Tilewise compiles element-wise ops and reductions only"
        problems.append(Problem(str(node.name), node.op_type, "unsupported", reason, fix))
    return CheckReport(name, "Tilewise", "", problems, [], [])


class _Adviser:
    """Words the fix for a node of one model or, given None, for the model's opset."""

    def __init__(self, build: Build, model: ir.Model) -> None:
        self._build, self._model = build, model
        self._rewritable = Rewritable(model)

    def __call__(self, placement: Placement | None) -> str:
        if placement is None:
            return f"Export it again, or convert it: {self._command()}"
        node, deployment, ways = placement.node, self._build.deployment, []
        if placement.upgrade is not None:
            ways.append(f"upgrade to {placement.upgrade}")
        if schemes := [scheme for scheme, cured in self._cured.items() if node in cured]:
            ways.append(f"build it in {' or '.join(scheme.advised for scheme in schemes)}")
        # Where only the vendor's compiler finds fault, `legalize` has to be told of the op.
        flags = [] if node in self._problems else ["--avoid", op_name(node)]
        deployment = replace(deployment, avoid=deployment.avoid.union(flags[1:]))
        if self._rewritable.covers(node, deployment):
            ways.append(f"rewrite it: {self._command(*flags)}")
        else:
            ways.append("change the model, or run this part on the CPU. Tilewise has no rewrite.")
        text = ", or ".join(ways)
        return text[0].upper() + text[1:]

    def _command(self, *flags: str) -> str:
        build = self._build
        data = [] if build.config and build.config.datasets else ["--calibration", "DATA"]
        return command_line(["legalize", *build.flags, *flags, *data, "-o", "OUT.onnx"])

    @cached_property
    def _problems(self) -> set[ir.Node]:
        """As the target file has them."""
        found = place(self._model, self._build.deployment, unfused=())
        return {each.node for each in found if each.verdict.is_problem}

    @cached_property
    def _cured(self) -> dict[Scheme, set[ir.Node]]:
        """The problems that each other type is known to end, if it brings no new one.

        A QDQ model keeps its types, so there none does.
        """
        deployment, cured = self._build.deployment, {}
        for dtype, scheme in () if is_quantized(self._model) else deployment.target.schemes.items():
            left = place(self._model, replace(deployment, dtype=dtype), unfused=())
            if all(each.node in self._problems for each in left if each.verdict.is_problem):
                cured[scheme] = self._problems - {each.node for each in left}
        return cured
