"""The facts that a target file holds."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tilewise._errors import BadValueError
from tilewise.targets.limits import Limit
from tilewise.targets.processor import Machine
from tilewise.targets.tile_rules import TileRules

QUANTIZED_TYPES = ("uint8", "int8", "uint16", "int16", "float16")
QUANTIZERS = ("none", "onnxruntime-qnn", "rknn-toolkit2")
PROBLEM_STATUSES = ("unsupported", "cpu", "broken")
STATUSES = ("npu", *PROBLEM_STATUSES, "unknown")
# Groups of nodes that a toolchain may treat as one op. One that holds another comes before it.
PATTERNS = (
    *("Gelu", "LayerNormalization", "RMSNormalization", "LpNormalization", "Snake", "Softmax"),
    *("Mish", "Softplus", "Swish", "Clip"),
)
# The types, other than floats, that a fact may be about.
OPERAND_TYPES = ("bool", *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")))


@dataclass(frozen=True, order=True)
class Version:
    """A toolchain's version. 3.10 is after 3.4, and 3.4.0, v3.4 and 3.4-patch1 equal it."""

    numbers: tuple[int, ...]
    text: str = field(compare=False)

    @classmethod
    def parse(cls, text: str) -> Version:
        found = re.fullmatch(r"[vV]?(\d{1,9}(?:\.\d{1,9})*)(?:[-+_a-zA-Z][\w.+-]*)?", text.strip())
        if found is None:
            raise BadValueError(f"{text!r} is not a toolchain version. Write it like 3.3 or 2.5.0.")
        numbers = [int(part) for part in found[1].split(".")]
        while numbers and numbers[-1] == 0:
            numbers.pop()
        return cls(tuple(numbers), text.strip().lstrip("vV"))

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Fact:
    """An op's status, for the versions, types and arguments that the fact covers."""

    op: str
    status: str
    source: str = ""
    note: str = ""
    dtypes: tuple[str, ...] = ()
    since: Version | None = None
    before: Version | None = None
    limits: tuple[Limit, ...] = ()
    operands: tuple[str, ...] = ()  # If any, it covers only nodes that compute on these types.
    when: tuple[Limit, ...] = ()  # It covers only nodes that are known to be like this.

    def covers(self, version: Version | None, dtype: str) -> bool:
        if self.dtypes and dtype not in self.dtypes:
            return False
        if version is None:
            return self.before is None
        started = self.since is None or self.since <= version
        return started and (self.before is None or version < self.before)


@dataclass(frozen=True)
class Scheme:
    """How a toolchain quantizes to one type. Activations are per tensor, by min-max with zero."""

    activations: str
    symmetric: bool = False
    power_of_two: bool = False
    weights: str = "int8"
    weights_symmetric: bool = True
    weights_per_channel: bool = True
    # Whether a Clip is folded into the Conv before it ahead of quantization. None: not known.
    fuses_conv_clip: bool | None = None
    source: str = ""
    # Whether constant scales and shifts join their neighbours ahead of quantization, and those
    # that are left keep 16 bits or more.
    folds_scales: bool = False
    # Whether the range of a curve's input is cut off where the curve has gone flat.
    trims_flat_ends: bool = False
    # Activations, in lower case, that the chip computes too roughly for a fit to build on.
    rough_curves: tuple[str, ...] = ()
    # The quantizer whose rules for single ops are simulated too, out of QUANTIZERS.
    quantizer: str = "none"
    # What a user who is advised to build in this type should know.
    caveat: str = ""

    @property
    def advised(self) -> str:
        """How advice names the type."""
        return f"{self.activations} ({self.caveat})" if self.caveat else self.activations


@dataclass(frozen=True)
class Toolchain:
    """The vendor's compiler."""

    name: str = "the toolchain"
    versions: tuple[Version, ...] = ()  # oldest first
    min_opset: int | None = None
    max_opset: int | None = None
    judged: str = ""
    dynamic_shapes: str = "unknown"  # the status of a node whose shape depends on the data
    platform: str = ""  # what it calls the chip, where it builds for several
    config: str = "none"  # the format of its build configs, where Tilewise knows it
    # Layers that it may leave to the CPU, though the board then refuses to load the model.
    fatal_on_cpu: tuple[str, ...] = ()
    # Ops that keep 8 bits in a mix where they cut a block of channels or multiply two activations.
    narrow_in_a_mix: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rates:
    """What work costs, in the NPU's cycles, and the habits of the toolchain that change that."""

    macs_per_cycle: int = 1024  # at 8 bits
    bytes_per_cycle: int = 24
    cpu_cycles_per_element: int = 7
    handover_cycles: int = 50_000
    # A Conv works on whole multiples of this many channels.
    channel_multiple: int = 1
    # A map is stored in blocks of this many channels. If over 1, a Reshape has to move data.
    channel_block: int = 1
    # Whether a grouped Conv may become a Split, a Conv for each group and a Concat.
    splits_groups: bool = False
    # Whether the Add of a bias after a MatMul is a layer of its own, which a Gemm saves.
    prefers_gemm: bool = False
    # Whether a Softmax and the MatMuls around it may become one layer, which has one type.
    fuses_attention: bool = False
    # The ops and patterns that cost nothing after a Conv or a MatMul.
    fused_activations: tuple[str, ...] = ("Relu", "Clip")
    source: str = ""


@dataclass(frozen=True)
class Memory:
    """On-chip memory, where it is known."""

    bytes: int | None = None
    workspace_bytes: int | None = None
    source: str = ""


@dataclass(frozen=True)
class Target:
    """One chip."""

    name: str
    argument: str  # what --target takes to get it: the name, or a user's path
    kind: str  # npu, cpu or gpu
    takes_onnx: bool  # whether a vendor's compiler builds its models, rather than Tilewise
    description: str
    parts: tuple[str, ...]
    toolchain: Toolchain
    default_type: str
    schemes: Mapping[str, Scheme]
    memory: Memory
    unlisted: str
    # Keyed by the name in lower case. Of the facts that apply to a node, the last one holds.
    ops: Mapping[str, tuple[Fact, ...]]
    patterns: Mapping[str, tuple[Fact, ...]]
    sources: Mapping[str, str]
    tiles: TileRules | None
    processor: Machine | None  # None for a CPU: the one that this process runs on
    rates: Rates = Rates()
    files: tuple[Path, ...] = field(default=(), compare=False)  # its own, and those it is like
