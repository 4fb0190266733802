"""The result of legalizing a model."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypedDict

import onnx

from tilewise.npu.check.report import Problem
from tilewise.npu.metrics.judge import Metric
from tilewise.npu.quantize.grids import Floats
from tilewise.npu.simulation.cost import Cost

# A warning ends with these words and the next command, where that mends what it warns of.
MEND_IT = "To mend it, run:"


@dataclass(frozen=True)
class Plot:
    """The function and the rewrite in float at `x`, and what the chip returns for them there."""

    x: Floats
    function: Floats
    rewrite: Floats
    native_on_chip: Floats
    rewrite_on_chip: Floats
    x_label: str = field(default="input", kw_only=True)


@dataclass(frozen=True)
class Widening:
    """A tensor whose 8 bits set the error floor, and the floor that 16 bits would give."""

    tensor: str
    output: str
    error_floor: float


@dataclass(frozen=True)
class Rewrite:
    """Nodes that were replaced. Scripts may index it like its JSON object.

    `exact` marks a decomposition into other ops, as against an approximation. A `repair` is of
    nodes that quantize badly, and stands in for no op, so it has no errors of its own.
    The errors are fractions of `output_span`, and None only where calibration never reached the
    nodes, or a native op overflows. `error` is against that op on the chip; `error_floor` is the
    op's own error.
    Costs are for the largest shape seen: `memory_bytes` adds up the tensors that are written.
    """

    nodes: list[str]
    ops: list[str]
    strategy: str
    exact: bool
    quantize: str
    tolerance: float
    added_nodes: int
    error: float | None = None
    error_floor: float | None = None
    float_error: float = 0.0
    unfused_error: float | None = None
    input_range: tuple[float, float] | None = None
    output_span: float = 1.0
    macs: int = 0
    memory_bytes: int = 0
    native_memory_bytes: int = 0
    needs_16_bits: Widening | None = None
    notes: list[str] = field(default_factory=list)
    plot: Plot | None = field(default=None, repr=False)
    repair: bool = False

    def __getitem__(self, key: str) -> Any:
        return self.to_json()[key]

    def to_json(self) -> dict[str, Any]:
        record = {each.name: getattr(self, each.name) for each in fields(self)}
        del record["plot"]
        return record | {"needs_16_bits": self.needs_16_bits and asdict(self.needs_16_bits)}


class Quality(TypedDict):
    """An output's SNR once quantized, against the original in float. None: can't be compared."""

    original_db: float | None
    legalized_db: float | None


@dataclass(frozen=True)
class LayerProfile:
    """A layer of the new model: where it runs, and the SNR of its result, where that was measured.

    `place` is its type on the NPU, or "CPU".
    """

    node: str
    op: str
    place: str
    cycles: float
    original_db: float | None = None
    legalized_db: float | None = None


@dataclass(frozen=True)
class LegalizeReport:
    """`model` has every rewrite that was chosen, and `problems` is what is left.

    `snr_db` compares each output with the original's in float, on `snr_samples` calibration
    samples. It is infinite for an unchanged output, and None for one that can't be compared.
    """

    model: onnx.ModelProto = field(repr=False)
    target: str
    toolchain: str
    quantize: str
    rewrites: list[Rewrite]
    problems: list[Problem]
    unknown: list[Problem]
    snr_db: dict[str, float | None]
    snr_samples: int
    layer_configs: list[dict[str, Any]]
    notes: list[str]
    quality: dict[str, Quality] = field(default_factory=dict)
    cost: dict[str, Cost] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    vendor: dict[str, Any] | None = None
    metrics: list[Metric] = field(default_factory=list)
    wide_tensors: dict[str, str] = field(default_factory=dict)
    vendor_settings: dict[str, Any] = field(default_factory=dict)
    next_command: str = ""
    _profile: list[LayerProfile] = field(default_factory=list, repr=False)
    _loses_too_much: bool = field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        return not (self.problems or self._loses_too_much) and all(
            each["ok"] for each in self.metrics
        )

    def to_json(self) -> dict[str, Any]:
        record = {each.name: getattr(self, each.name) for each in fields(self)}
        del record["model"], record["_loses_too_much"], record["_profile"]
        if self.vendor is None:
            del record["vendor"]
        return {
            "ok": self.ok,
            **record,
            "rewrites": [rewrite.to_json() for rewrite in self.rewrites],
            "problems": [asdict(problem) for problem in self.problems],
            "unknown": [asdict(problem) for problem in self.unknown],
        }


def describe_error(error: float, dtype: str) -> str:
    """In steps at 8 bits, else as a share of the output's range."""
    return f"{255 * error:.1f} steps" if dtype.endswith("int8") else f"{error:.2%} of the range"
