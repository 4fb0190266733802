"""A GPU kernel's LLVM IR, run on the CPU with thread and block numbers supplied by a loop.

Two habits of the hardware are kept: an access must be as aligned as it claims, and float32
arithmetic gives one positive NaN, whatever its operands were.
"""

import ctypes
import re

from tilewise.backends.llvm.codegen import NativeFunction

_RUNTIME = """
@tid = internal global i32 0
@ctaid = internal global i32 0
@nctaid = internal global i32 0
@stops_at_barrier = internal global i1 false
@misaligned = internal global i64 0

define internal void @check_alignment(ptr %address, i64 %mask) noinline {
  %number = ptrtoint ptr %address to i64
  %low = and i64 %number, %mask
  %before = load i64, ptr @misaligned
  %after = or i64 %before, %low
  store i64 %after, ptr @misaligned
  ret void
}

define internal <1 x float> @one_nan(<1 x float> %x) noinline {
  %is_nan = fcmp uno <1 x float> %x, %x
  %y = select <1 x i1> %is_nan, <1 x float> splat (float 0x7FFFFFFFE0000000), <1 x float> %x
  ret <1 x float> %y
}

define i64 @run_block(ptr %parameters, i32 %block, i32 %blocks, i32 %threads, i1 %stop) {
entry:
  store i32 %block, ptr @ctaid
  store i32 %blocks, ptr @nctaid
  store i1 %stop, ptr @stops_at_barrier
  store i64 0, ptr @misaligned
  br label %each
each:
  %thread = phi i32 [0, %entry], [%next, %each]
  store i32 %thread, ptr @tid
  call void @ENTRY(ptr %parameters)
  %next = add i32 %thread, 1
  %more = icmp ult i32 %next, %threads
  br i1 %more, label %each, label %done
done:
  %fault = load i64, ptr @misaligned
  ret i64 %fault
}
"""
_BARRIER = "call void @llvm.nvvm.barrier0()"
_FLOAT32_ARITHMETIC = (
    r"f(?:add|sub|mul|div|neg) <1 x float>.*|call <1 x float> @llvm\..*|fpext <1 x half>.*"
)


def _check_access(match):
    instruction, address, align = match.groups()
    check = f"call void @check_alignment(ptr {address}, i64 {int(align) - 1})"
    return f"{check}\n{instruction}ptr {address}, align 1"


class EmulatedKernel:
    def __init__(self, ir, entry):
        self.parameter_bytes = 8 * int(re.search(r"byval\(\[(\d+) x i64\]\)", ir)[1])
        self._has_barrier = _BARRIER in ir
        ir = re.sub(r"ptx_kernel |byval\(.*?\) |declare .*@llvm\.nvvm.*", "", ir)
        ir = re.sub(
            r"call i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)", r"load i32, ptr @\1", ir
        )
        ir = re.sub(r"(?m)^(.*, )ptr (%\w+), align (\d+)$", _check_access, ir)
        ir = re.sub(
            rf"(?m)^(%\w+) = ({_FLOAT32_ARITHMETIC})$",
            r"\1.raw = \2\n\1 = call <1 x float> @one_nan(<1 x float> \1.raw)",
            ir,
        )
        ir = ir.replace(
            _BARRIER,
            "%stop = load i1, ptr @stops_at_barrier\nbr i1 %stop, label %wait, label %go_on\n"
            "wait:\nret void\ngo_on:",
        )
        self._code = NativeFunction(ir + _RUNTIME.replace("ENTRY", entry), "run_block")
        types = (ctypes.c_char_p, *[ctypes.c_int32] * 3, ctypes.c_bool)
        self._run_block = ctypes.CFUNCTYPE(ctypes.c_int64, *types)(self._code.address)

    def launch(self, parameters, blocks, threads, *, last_only=False):
        """Blocks run last to first, since a GPU promises no order."""
        assert len(parameters) == self.parameter_bytes
        for block in [blocks - 1] if last_only else reversed(range(blocks)):
            # All threads run up to the barrier, and then each runs again from the start.
            for stop in (True, False) if self._has_barrier else (False,):
                misaligned = self._run_block(parameters, block, blocks, threads, stop)
                assert not misaligned, "a load or store is less aligned than it claims"
