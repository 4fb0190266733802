"""The result of deploying a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewise.npu.deploy.manifest import StageEntry
from tilewise.npu.deploy.partition import LEAST_SHARE, NPU
from tilewise.npu.legalize.report import LegalizeReport


@dataclass(frozen=True, kw_only=True)
class DeployReport(LegalizeReport):
    """As for `legalize`, of the whole chain: `model` is all the stages in one.

    `npu_share` is the share of the multiply-accumulates that is in NPU stages.
    """

    directory: Path
    stages: list[StageEntry] = field(default_factory=list)
    npu_share: float = 0.0

    @property
    def ok(self) -> bool:
        has_npu_stage = any(stage["device"] == NPU for stage in self.stages)
        return super().ok and has_npu_stage and self.npu_share >= LEAST_SHARE

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"directory": str(self.directory)}
