"""What a fork waits for. The child has one thread, and would find the others' locks held."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

# llvmlite has a lock of its own, so all our calls into it, disposal included, hold this one.
llvm_in_use = threading.RLock()

# Importers don't wait for each other: with Python's lock on each module, that could deadlock.
_importers: list[int] = []
_importers_changed = threading.Condition()


@contextmanager
def importing() -> Iterator[None]:
    """Around each import that a kernel's call may be the first to need."""
    with _importers_changed:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with _importers_changed:
            _importers.remove(threading.get_ident())
            _importers_changed.notify_all()


def imported(name: str) -> ModuleType:
    with importing():
        return import_module(name)


def _hold() -> None:
    # Imports come first, since one may need LLVM to finish.
    _importers_changed.acquire()
    _importers_changed.wait_for(lambda: set(_importers) <= {threading.get_ident()})
    llvm_in_use.acquire()


def _release() -> None:
    llvm_in_use.release()
    _importers_changed.release()


if hasattr(os, "register_at_fork"):
    # The latest hook runs first. That of `logging` takes a lock which an import may wait for.
    import_module("logging")
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)
