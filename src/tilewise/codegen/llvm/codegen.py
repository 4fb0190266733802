"""LLVM IR text to assembly, to an object file, or to code that this process can call."""

import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import llvmlite.binding as llvm

from tilewise._forking import llvm_in_use
from tilewise.codegen.llvm.builder import COMPILE_QUICKLY, NO_LIFTING
from tilewise.codegen.llvm.machine import Machine, host

_library_numbers = itertools.count()
# A linker never forgets a library, even a closed one, so it is replaced from time to time.
_LIBRARIES_PER_LINKER = 128


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@contextmanager
def _parsed(text: str, machine: Machine) -> Iterator[tuple[Any, Any]]:
    # A context keeps every constant that it has seen, so each module gets one of its own.
    with llvm_in_use, llvm.create_context() as context:
        _initialize()
        # The emitter writes the code that it wants, so no IR optimization pass runs.
        target = llvm.Target.from_triple(machine.triple).create_target_machine(
            cpu=machine.cpu,
            features=machine.features,
            opt=0 if text.startswith(COMPILE_QUICKLY) else 2,
            reloc="pic",
            codemodel="small",
        )
        module = llvm.parse_assembly(text, context)
        module.triple = machine.triple
        with target.target_data as layout:
            module.data_layout = str(layout)
        # On x86, LLVM's scheduler would undo the interleaving of independent vectors to save
        # registers. Options belong to the whole process, so they are put back.
        llvm.set_option("", f"-enable-misched={int(not machine.is_x86)}")
        llvm.set_option("", f"-disable-machine-licm={int(text.startswith(NO_LIFTING))}")
        try:
            yield target, module
        finally:
            llvm.set_option("", "-enable-misched=1")
            llvm.set_option("", "-disable-machine-licm=0")


def assembly(text: str, machine: Machine) -> str:
    with _parsed(text, machine) as (target, module), target, module:
        return str(target.emit_assembly(module))


def object_code(text: str, machine: Machine) -> bytes:
    with _parsed(text, machine) as (target, module), target, module:
        return bytes(target.emit_object(module))


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """It lives until the last of its libraries is closed."""
    return llvm.create_lljit_compiler(use_jit_link=True)


def _link(text: str, names: Sequence[str], machine: Machine) -> tuple[Any, list[int]]:
    """JITLink maps an object in one piece, so that its constants are within the code's reach."""
    number = next(_library_numbers)
    builder = llvm.JITLibraryBuilder().add_object_img(object_code(text, machine))
    builder = builder.add_current_process()
    for name in names:
        builder = builder.export_symbol(name)
    library = builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"tilewise{number}")
    return library, [library[name] for name in names]


def _link_on_windows(text: str, names: Sequence[str], machine: Machine) -> tuple[Any, list[int]]:
    """llvmlite has no JITLink there. MCJIT takes only ELF, and `use_lmm` keeps it in one piece."""
    # It sets no room aside for the address of memcpy, unless there is a page of data.
    text += "\n@room_for_addresses = global i64 1"
    code = object_code(text, replace(machine, triple=f"{machine.triple}-elf"))
    target = llvm.Target.from_triple(machine.triple).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target, use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine, list(map(engine.get_function_address, names))


class NativeFunction:
    """A function compiled into this process. Its `address` is valid while this object lives."""

    def __init__(
        self, text: str, name: str, machine: Machine | None = None, others: Sequence[str] = ()
    ) -> None:
        link = _link_on_windows if os.name == "nt" else _link
        with llvm_in_use:
            library, (self.address, *found) = link(text, [name, *others], machine or host())
        # Those of other functions in the same text.
        self.addresses = dict(zip(others, found, strict=True))
        weakref.finalize(self, _dispose, library).atexit = False


def _dispose(library: Any) -> None:
    with llvm_in_use:
        library.close()
