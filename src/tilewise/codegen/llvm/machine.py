"""Which processor code is generated for."""

import os
import subprocess
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

import llvmlite.binding as llvm

from tilewise._errors import BadValueError, UnsupportedError
from tilewise._forking import llvm_in_use
from tilewise.codegen.llvm.features import implied_features
from tilewise.targets.processor import Machine as Machine
from tilewise.targets.processor import instruction_sets

if TYPE_CHECKING:
    from tilewise.targets.target import Target

# LLVM only prints a warning for a name that it doesn't know, and ends the process over a processor
# that can't do the work. So a user's processor is tried in another process first.
_TRIAL = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(*sys.argv[2:])
machine.emit_object(llvm.parse_assembly("define double @f(double %x) { ret double %x }"))
"""


_VARIABLE = "TILEWISE_CPU"
# The features that our code can use. A virtual machine often hides others, which do no harm.
_VECTOR_FEATURES = ("sse", "ssse", "avx", "fma", "f16c", "xop", "bmi", "sve")


@cache
def host() -> Machine:
    """The processor that kernels are compiled for: this one, unless TILEWISE_CPU names another."""
    with llvm_in_use:
        return _host()


def _host() -> Machine:
    triple, present = llvm.get_process_triple(), llvm.get_host_cpu_features()
    cpu = os.environ.get(_VARIABLE, "").strip().lower()
    if not cpu:
        return Machine(triple, llvm.get_host_cpu_name(), present.flatten())
    if _llvm_complaint(Machine(triple, cpu)):
        raise BadValueError(
            f"{_VARIABLE} is {cpu!r}, which LLVM doesn't know as a processor for {triple}. "
            f"Use a name such as {_baseline(Machine(triple, cpu))['cpu']}, or unset it."
        )
    implied = implied_features(triple, cpu, sorted(present))
    if lacking := [it for it in implied if not present[it] and it.startswith(_VECTOR_FEATURES)]:
        raise BadValueError(
            f"{_VARIABLE} is {cpu!r}, but this processor can't run its code: it lacks "
            f"{', '.join(lacking)}. Name an older one, or unset it."
        )
    flags = (f"{'+' if present[it] and it in implied else '-'}{it}" for it in sorted(present))
    return Machine(triple, cpu, ",".join(flags))


def source_machine(target: "Target") -> Machine:
    """The processor that a CPU's file states, or else the one that kernels are compiled for."""
    if target.processor and (complaint := _llvm_complaint(target.processor)):
        raise BadValueError(
            f"{target.argument}: LLVM refuses [processor]: {complaint}. "
            "Spell the triple, cpu and features as llc does."
        )
    return target.processor or host()


def export_machine(target: "Target") -> Machine:
    """The processor that a CPU's file states, or else a baseline of this one's architecture."""
    if target.processor:
        return source_machine(target)
    baseline = _baseline(host())
    if baseline is None:
        raise UnsupportedError(f"Objects for {host().triple} are not supported. Use aarch64.")
    return Machine(host().triple, **baseline)


def _baseline(machine: Machine) -> Any:
    return instruction_sets()["baseline"].get(machine.architecture)


@cache
def _llvm_complaint(machine: Machine) -> str:
    known = {"cpu": machine.cpu, "features": machine.features} == _baseline(machine)
    if known and machine.triple.endswith("-unknown-linux-gnu"):
        return ""
    command = [sys.executable, "-P", "-c", _TRIAL, machine.triple, machine.cpu, machine.features]
    trial = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = trial.stderr.splitlines()
    unknown = [line.partition(" (ignoring")[0] for line in lines if "(ignoring" in line]
    return unknown[0] if unknown else " ".join(lines[-1:]) if trial.returncode else ""
