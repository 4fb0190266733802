"""Keeping subnormals and rounding to nearest, whatever another library has set for the thread."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewise.codegen.llvm.builder import Function

# x86: every exception masked, and nothing else. The low six bits are flags, and no mode.
_DEFAULT_MXCSR = 0x1F80
_MXCSR_MODE_BITS = 0xFFC0
# Arm: every bit of FPCR asks for something else than IEEE 754's default.
_DEFAULT_FPCR = 0


@contextmanager
def default_float_mode(function: Function) -> Iterator[None]:
    """Setting the mode is slow, so it is only done where the mode differs."""
    machine = function.module.machine
    if machine.is_x86:
        cell = function.reserve("i32")
        function.call_external("void", "llvm.x86.sse.stmxcsr", [("ptr", cell)])
        saved, default = function.load("i32", cell), _DEFAULT_MXCSR
        mode = function.value(f"and i32 {saved}, {_MXCSR_MODE_BITS}")
        differs = function.value(f"icmp ne i32 {mode}, {default}")
    elif machine.is_arm:
        saved, default = function.call_external("i64", "llvm.aarch64.get.fpcr", []), _DEFAULT_FPCR
        differs = function.value(f"icmp ne i64 {saved}, {default}")
    else:
        yield
        return

    def set_mode(mode: str) -> None:
        with function.when(differs, rarely=True):
            if machine.is_x86:
                function.store("i32", mode, cell)
                function.call_external("void", "llvm.x86.sse.ldmxcsr", [("ptr", cell)])
            else:
                function.call_external("void", "llvm.aarch64.set.fpcr", [("i64", mode)])

    set_mode(str(default))
    yield
    set_mode(saved)
