"""What the user can do about a node that won't run."""

import shlex
from dataclasses import replace

import onnx_ir as ir

from tilewise.npu.build import Build
from tilewise.npu.check.constants import Folding
from tilewise.npu.check.patterns import gelu_around
from tilewise.npu.check.placement import Placement, judge_node
from tilewise.npu.legalize.chains import ChainFinder
from tilewise.npu.legalize.exact import exact_rewrite


class Adviser:
    """Words the fixes for one model."""

    def __init__(self, build: Build, model: ir.Model) -> None:
        self._deployment = build.deployment
        self._folding = Folding(model)
        self._chains = ChainFinder(model)
        data = [] if build.config and build.config.datasets else ["--calibration", "DATA"]
        self.command = shlex.join(["tilewise", "legalize", *build.flags, *data, "-o", "OUT.onnx"])

    def __call__(self, placement: Placement) -> str:
        ways = []
        if placement.upgrade is not None:
            ways.append(f"upgrade to {placement.upgrade}")
        if dtypes := self._types_that_run(placement.node):
            ways.append(f"build it in {' or '.join(dtypes)}")
        if self._is_rewritable(placement.node):
            ways.append(f"rewrite it: {self.command}")
        else:
            ways.append("change the model, or run this part on the CPU. Tilewise has no rewrite.")
        text = ", or ".join(ways)
        return text[0].upper() + text[1:]

    def _types_that_run(self, node: ir.Node) -> list[str]:
        others = [
            dtype for dtype in self._deployment.target.schemes if dtype != self._deployment.dtype
        ]
        verdicts = (
            judge_node(node, replace(self._deployment, dtype=dtype), self._folding.is_constant)
            for dtype in others
        )
        return [
            dtype
            for dtype, verdict in zip(others, verdicts, strict=True)
            if verdict.status == "npu"
        ]

    def _is_rewritable(self, node: ir.Node) -> bool:
        if gelu_around(node) is not None or self._chains.around(node, ()):
            return True
        rewrite = exact_rewrite(node, self._deployment)
        if rewrite is not None:
            rewrite.discard()
        return rewrite is not None
