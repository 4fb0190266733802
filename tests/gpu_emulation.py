"""A GPU kernel's LLVM IR, run on the CPU with thread and block numbers supplied by a loop.

Where threads meet, each is a greenlet. A warp runs alone as far as the next barrier, so a barrier
that is missing shows, and all its threads must reach each shuffle.

Two habits of the hardware are kept: an access must be as aligned as it claims, and float32
arithmetic gives one positive NaN, whatever its operands were.
"""

import ctypes
import re

from greenlet import getcurrent, greenlet

from tilewise.codegen.llvm.codegen import NativeFunction

_RUNTIME = """
@tid = internal global i32 0
@ctaid = internal global i32 0
@nctaid = internal global i32 0
@meet = internal global ptr null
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

define internal i32 @shuffle(i32 %mask, i32 %value, i32 %distance, i32 %segment) noinline {
  %meet = load ptr, ptr @meet
  %result = call i32 %meet(i32 %value, i32 %distance)
  ret i32 %result
}

define i64 @run_threads(ptr %words, i32 %block, i32 %blocks, i32 %first, i32 %stop, ptr %meet) {
entry:
  store i32 %block, ptr @ctaid
  store i32 %blocks, ptr @nctaid
  store ptr %meet, ptr @meet
  br label %each
each:
  %thread = phi i32 [%first, %entry], [%next, %each]
  store i32 %thread, ptr @tid
  call void @ENTRY(ptr %words)
  %next = add i32 %thread, 1
  %more = icmp ult i32 %next, %stop
  br i1 %more, label %each, label %done
done:
  %fault = load i64, ptr @misaligned
  store i64 0, ptr @misaligned
  ret i64 %fault
}
"""
_BARRIER = "call void @llvm.nvvm.barrier0()"
_WARP = 32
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
        # A barrier is a meeting at the distance 0.
        ir = ir.replace(_BARRIER, "call i32 @shuffle(i32 -1, i32 0, i32 0, i32 31)")
        ir = re.sub(
            r"@llvm\.nvvm\.shfl\.sync\.bfly\.i32(\(i32 -1, .*, i32 31\))", r"@shuffle\1", ir
        )
        self._code = NativeFunction(ir + _RUNTIME.replace("ENTRY", entry), "run_threads")
        types = (ctypes.c_char_p, *[ctypes.c_int32] * 4, type(_meet))
        self._run_threads = ctypes.CFUNCTYPE(ctypes.c_int64, *types)(self._code.address)

    def launch(self, parameters, blocks, threads, *, last_only=False):
        """Blocks run last to first, since a GPU promises no order."""
        assert len(parameters) == self.parameter_bytes
        for block in [blocks - 1] if last_only else reversed(range(blocks)):

            def run(first, count=1, block=block):
                misaligned = self._run_threads(
                    parameters, block, blocks, first, first + count, _meet
                )
                assert not misaligned, "a load or store is less aligned than it claims"

            if self._has_barrier:
                _run_together(run, threads, backwards=block % 2)
            else:
                run(0, threads)


@ctypes.CFUNCTYPE(*[ctypes.c_int32] * 3)
def _meet(value, distance):
    return getcurrent().parent.switch((value, distance))


def _run_together(run, count, backwards):
    threads = [greenlet(run) for _ in range(count)]
    # What each thread is resumed with: at first its number.
    replies = list(range(count))
    starts = range(0, count, _WARP)
    while not threads[0].dead:
        for first in reversed(starts) if backwards else starts:
            warp = range(first, first + _WARP)
            while True:
                met = [threads[it].switch(replies[it]) or (0, None) for it in warp]
                [distance] = {distance for _, distance in met}
                if not distance:
                    break
                replies[first : first + _WARP] = (met[lane ^ distance][0] for lane in range(_WARP))
        assert len({it.dead for it in threads}) == 1, "only some threads reach a barrier"
