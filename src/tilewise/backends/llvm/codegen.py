"""LLVM IR text to assembly, to an object file, or to code that this process can call."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewise.backends.llvm.machine import Machine, host

# llvmlite's own lock must not be held by another thread when the process forks. So all our calls
# into it, disposal included, hold this one, and a fork waits for it.
_llvm_in_use = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_llvm_in_use.acquire,
        after_in_parent=_llvm_in_use.release,
        after_in_child=_llvm_in_use.release,
    )

_library_names = (f"tilewise{number}" for number in itertools.count())


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@contextmanager
def _parsed(text: str, machine: Machine) -> Iterator[tuple[Any, Any]]:
    with _llvm_in_use:
        _initialize()
        # The emitter writes the code that it wants, so no IR optimization pass runs.
        target = llvm.Target.from_triple(machine.triple).create_target_machine(
            cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
        )
        module = llvm.parse_assembly(text)
        module.triple = machine.triple
        with target.target_data as layout:
            module.data_layout = str(layout)
        # On x86, LLVM's scheduler would undo the interleaving of independent vectors to save
        # registers. The option belongs to the whole process, so it is put back.
        llvm.set_option("", f"-enable-misched={int(not machine.is_x86)}")
        try:
            yield target, module
        finally:
            llvm.set_option("", "-enable-misched=1")


def assembly(text: str, machine: Machine) -> str:
    with _parsed(text, machine) as (target, module), target, module:
        return str(target.emit_assembly(module))


def object_code(text: str, machine: Machine) -> bytes:
    with _parsed(text, machine) as (target, module), target, module:
        return bytes(target.emit_object(module))


@cache
def _linker() -> Any:
    # JITLink maps an object in one piece. MCJIT may put constants out of the code's 2 GB reach.
    return llvm.create_lljit_compiler(use_jit_link=True)


class NativeFunction:
    """A function compiled into this process. Its `address` is valid while this object lives."""

    def __init__(self, text: str, name: str, machine: Machine | None = None) -> None:
        with _llvm_in_use:
            code = object_code(text, machine or host())
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            library = builder.export_symbol(name).link(_linker(), next(_library_names))
        self.address: int = library[name]
        weakref.finalize(self, _dispose, library).atexit = False


def _dispose(library: Any) -> None:
    with _llvm_in_use:
        library.close()
