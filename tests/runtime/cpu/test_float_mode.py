import numpy as np
import pytest

import tilewise as tw
from tests.c_programs import ARM
from tilewise.codegen.cpu.float_mode import default_float_mode
from tilewise.codegen.llvm.builder import Function, Module
from tilewise.codegen.llvm.codegen import object_code
from tilewise.codegen.llvm.machine import export_machine, host
from tilewise.targets.catalog import load_target


@pytest.mark.skipif(not (host().is_x86 or host().is_arm), reason="The mode is not guarded here.")
def test_subnormals_survive_a_thread_that_flushes_them():
    torch = pytest.importorskip("torch")
    x = np.float32([1e-40, -100])
    expected = np.float32([np.log(np.float64(x[0])), np.exp(-100)])
    assert torch.set_flush_denormal(True)
    try:
        results = [tw.log(x, precision="exact")[:1], tw.exp(x, precision="exact")[1:]]
        still_flushing = (x * x[::-1]).tobytes() == np.float32([-0.0, -0.0]).tobytes()
    finally:
        torch.set_flush_denormal(False)
    assert np.concatenate(results).tobytes() == expected.tobytes()
    assert still_flushing


_FLUSHING_PROGRAM = """
#include <stdio.h>
void halve(float *);
int main(void) {
    volatile float outside = 1e-40f;
    float inside = outside;
    __builtin_aarch64_set_fpcr(1 << 24);
    halve(&inside);
    outside /= 2;
    __builtin_aarch64_set_fpcr(0);
    printf("%g %g", inside, outside);
}
"""


@pytest.mark.parametrize("toolchain", [ARM])
def test_arm_code_keeps_subnormals_and_puts_the_mode_back(toolchain, tmp_path):
    """The JIT can't run here, so the guard of its walker is tried around one multiplication."""
    module = Module(export_machine(load_target("aarch64")))
    function = Function(module, "void @halve(ptr %x) nounwind")
    with default_float_mode(function):
        function.store(
            "float", function.value(f"fmul float {function.load('float', '%x')}, 0.5"), "%x"
        )
    function.do("ret void")
    (tmp_path / "halve.o").write_bytes(object_code(module.text(), module.machine))
    (tmp_path / "main.c").write_text(_FLUSHING_PROGRAM)
    inside, outside = toolchain.run(tmp_path, tmp_path / "main.c", tmp_path / "halve.o").split()
    assert (float(inside), float(outside)) == (pytest.approx(5e-41, rel=1e-3, abs=0), 0)
