"""Results are the same bits at every vector width, and on a baseline x86-64 as on the host."""

import numpy as np
import pytest

from tests.loop_code import loop_text, run_loop
from tests.numbers import assert_same_bits, quick_inputs
from tilewise.codegen.cpu.width import Width
from tilewise.codegen.llvm.codegen import assembly
from tilewise.codegen.llvm.machine import Machine, host
from tilewise.ir.dtypes import FLOAT32
from tilewise.ops.registry import OPS
from tilewise.verify.cases import Case, select_cases

BASELINE = Machine(host().triple, "x86-64")
WIDTHS = [Width(1, 1), Width(2, 3), Width(4, 2), Width(8, 1), Width(16, 1), Width(32, 1)]
on_x86 = pytest.mark.skipif(not host().is_x86, reason="The host can't run x86-64 code.")


def module_text(case, precision, machine, width):
    return loop_text(case.expansion(precision), machine, width)


def assert_same_as_host(case, precision, machine, width):
    inputs = quick_inputs(case, batch=256)
    out = np.empty(len(inputs[0]), case.result_dtype)
    run_loop(module_text(case, precision, machine, width), machine, (*inputs, out))
    assert_same_bits(out, case.run(precision, inputs), inputs)


def distinct_precisions(case):
    return sorted(set(map(case.stand_in, case.precisions)))


@on_x86
@pytest.mark.parametrize("name", sorted(OPS))
def test_baseline_x86_at_another_width_gives_the_same_bits(name):
    case = select_cases([name])[0]
    for precision in distinct_precisions(case):
        assert_same_as_host(case, precision, BASELINE, Width(2, 1))


@on_x86
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["exp", "multiply", "fma"])
def test_baseline_x86_gives_the_same_bits_in_16_bit_types(name, dtype):
    (case,) = select_cases([name], dtype)
    for precision in distinct_precisions(case):
        assert_same_as_host(case, precision, BASELINE, None)


@on_x86
def test_baseline_code_has_no_newer_instructions():
    code = assembly(module_text(Case("exp", FLOAT32), "high", BASELINE, None), BASELINE)
    assert "xmm" in code and "ymm" not in code and "vfmadd" not in code


@pytest.mark.parametrize("width", WIDTHS, ids=str)
@pytest.mark.parametrize(
    ("name", "dtype", "precision"),
    [("sin", "float32", "high"), ("log", "float16", "fast"), ("exp", "bfloat16", "exact")],
)
def test_every_width_gives_the_same_bits(name, dtype, precision, width):
    (case,) = select_cases([name], dtype)
    assert_same_as_host(case, precision, host(), width)
