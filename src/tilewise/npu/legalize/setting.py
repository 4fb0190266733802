"""What every rewrite of one model is made for, and from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tilewise.npu.fitting.task import Task, default_tolerance
from tilewise.npu.legalize.building import Names
from tilewise.npu.legalize.ranges import Observed
from tilewise.npu.legalize.report import Widening
from tilewise.quantization.schemes import has_8_bits
from tilewise.targets.deployment import Deployment
from tilewise.targets.target import Scheme

# The floor is what hurts once it is this many times the default tolerance, and 16 bits halve it.
_HARMFUL_FLOOR = 2


@dataclass(frozen=True)
class Refusal:
    """Why a node stays, and what the user can do."""

    reason: str
    fix: str = ""


@dataclass(frozen=True)
class Setting:
    """`layer_types` holds the nodes to which a build config gives a type of their own."""

    model: ir.Model
    deployment: Deployment
    chosen_tolerance: float | None
    layer_types: Mapping[str, str]
    observed: Mapping[ir.Value, Observed]
    names: Names

    def scheme(self, node: ir.Node) -> Scheme:
        own = self.layer_types.get(str(node.name), "")
        return self.deployment.target.schemes.get(own, self.deployment.scheme)

    def tolerance(self, scheme: Scheme) -> float:
        return self.chosen_tolerance or default_tolerance(scheme)

    @property
    def wide_scheme(self) -> Scheme | None:
        """The target's scheme for 16-bit integers, if it has one."""
        schemes = self.deployment.target.schemes
        return schemes.get("uint16") or schemes.get("int16")

    def widening(self, task: Task, source: ir.Value, output: ir.Value) -> Widening | None:
        """The advice to give `source` 16 bits, if its 8 are what hurts."""
        harmful = task.error_floor > _HARMFUL_FLOOR * default_tolerance(task.scheme)
        if not (harmful and has_8_bits(task.scheme)) or self.wide_scheme is None:
            return None
        floor = replace(task, scheme=self.wide_scheme).error_floor
        if floor > task.error_floor / _HARMFUL_FLOOR:
            return None
        return Widening(str(source.name), str(output.name), floor)


def element_bytes(scheme: Scheme) -> int:
    return np.dtype(scheme.activations).itemsize
