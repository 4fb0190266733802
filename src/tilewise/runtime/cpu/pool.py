"""The pool's native threads, which are started as calls come to need them."""

import ctypes
import os
import threading
from functools import cache

from tilewise._forking import llvm_in_use
from tilewise.codegen.cpu.entry import compiled_entry
from tilewise.codegen.cpu.interpreter import add_team
from tilewise.codegen.cpu.pool import POOL, WORKER, add_pool
from tilewise.codegen.llvm.builder import COMPILE_QUICKLY, Module
from tilewise.codegen.llvm.codegen import NativeFunction
from tilewise.codegen.llvm.machine import host

MOST_THREADS = 1024
_RECORD_BYTES = 8 * len(WORKER)


def _python(name: str, result: type, *parameters: type) -> "ctypes._FuncPointer":
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_allocate = _python("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_allocate_lock = _python("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
start_thread = _python("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


def _held_lock() -> int:
    lock: int = _allocate_lock()
    _acquire(lock, 0)
    return lock


class Pool:
    def __init__(self) -> None:
        # Workers outlive Python's own end, so neither this memory nor the code is ever freed.
        memory = _allocate(MOST_THREADS + 1, _RECORD_BYTES)
        self._address = memory + -memory % _RECORD_BYTES
        module = Module(host(), COMPILE_QUICKLY)
        add_team(module, compiled_entry().tile_address)
        add_pool(module, self._address)
        self._code = NativeFunction(module.text(), "serve", others=["run_team", "parallel_for"])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._code))
        self.run_team, self.parallel_for = self._code.addresses.values()
        self.forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget_workers)

    def _word(self, record: int, place: int) -> ctypes.c_uint64:
        return ctypes.c_uint64.from_address(self._address + record * _RECORD_BYTES + 8 * place)

    def forget_workers(self) -> None:
        self.size, self._growing = 0, threading.Lock()
        self._word(0, POOL.index("size")).value = 0
        self._word(0, POOL.index("nap")).value = _held_lock()

    def grow(self, size: int) -> None:
        """At the system's limit no thread starts, and fewer do the work."""
        with self._growing:
            while self.size < size:
                record = self.size + 1
                self._word(record, WORKER.index("state")).value = 0
                self._word(record, WORKER.index("lock")).value = _held_lock()
                if start_thread(self._code.address, self._address + record * _RECORD_BYTES) == -1:
                    return
                self.size = self._word(0, POOL.index("size")).value = record


@cache
def _first_pool() -> Pool:
    return Pool()


def pool() -> Pool:
    # Or two threads' first calls would each make one.
    with llvm_in_use:
        return _first_pool()
