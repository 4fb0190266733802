"""A processor as LLVM names it, and its tuning. Every kernel's first call reads this."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tilewise.ir.lazy import lazy


class Tuning(NamedTuple):
    """instruction_sets.toml holds the values, and the reasons for them."""

    vector_bytes: int
    vector_registers: int
    min_copies: int
    max_copies: int
    max_copied_nodes: int
    register_pressure: float
    least_masked_bytes: int


@cache
def instruction_sets() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("instruction_sets.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    # LLVM's spelling: "+avx2,+fma,-avx512f". Name here every feature that the emitter asks about.
    features: str = ""
    # The keys of Tuning in which it differs from its instruction set.
    own_tuning: tuple[tuple[str, Any], ...] = ()

    @lazy
    def _enabled(self) -> frozenset[str]:
        return frozenset(flag[1:] for flag in self.features.split(",") if flag.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @lazy
    def architecture(self) -> str:
        name = self.triple.partition("-")[0]
        return "aarch64" if name.startswith("arm64") else name

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    @property
    def converts_half(self) -> bool:
        return not self.is_x86 or self.has("f16c")

    @lazy
    def tuning(self) -> Tuning:
        values: dict[str, Any] = {}
        for entry in instruction_sets()["tuning"].values():
            applies = entry.get("architecture") in (None, self.architecture)
            if applies and ("feature" not in entry or self.has(entry["feature"])):
                values |= entry
        values.update(self.own_tuning)
        return Tuning(*(values[key] for key in Tuning._fields))
