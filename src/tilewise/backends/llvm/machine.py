"""The processors that code is generated for."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from tilewise.ir.lazy import lazy


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    # LLVM's spelling: "+avx2,+fma,-avx512f". Name here every feature that the emitter asks about.
    features: str = ""

    @lazy
    def _enabled(self) -> frozenset[str]:
        return frozenset(flag[1:] for flag in self.features.split(",") if flag.startswith("+"))

    def has(self, feature: str) -> bool:
        return feature in self._enabled

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512bw") else 32

    @property
    def converts_half(self) -> bool:
        return not self.is_x86 or self.has("f16c")


# What exported code may assume. Below x86-64-v3, fma and floor would be calls into libm.
X86_64_V3 = Machine("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+fma,+f16c")
CORTEX_A53 = Machine("aarch64-unknown-linux-gnu", "cortex-a53", "+neon,+fix-cortex-a53-835769")


@cache
def host() -> Machine:
    features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
