"""The native code of the thread pool. Workers never touch Python, and so never need the GIL.

Locks come from Python's C API, which has them on every system.
"""

from tilewise.codegen.cpu.native import Record, Writer, pointer
from tilewise.codegen.llvm.builder import Module

# `nap` is a lock that is always held, so that waiting for it is a short sleep.
POOL = ("size", "nap", *(f"padding{n}" for n in range(14)))
# The workers follow the pool, each on cache lines of its own. One that sleeps waits for its lock.
WORKER = ("state", "lock", *(f"padding{n}" for n in range(14)))
# Any other state is the address of a ticket, which the worker has not taken yet.
_IDLE, _ASLEEP, _RUNNING = range(3)
# On the caller's stack.
_TICKET = ("function", "context", "number", "worker", "is_done", *(f"padding{n}" for n in range(3)))
# Each takes some 20 to 50 nanoseconds. Waking a worker takes about as long as all of them.
_SPINS = 2**12
_NAP_MICROSECONDS = 50


def add_pool(module: Module, address: int) -> None:
    _add_serve(module)
    _add_parallel_for(module, address)


def _pause(writer: Writer) -> None:
    machine = writer.function.module.machine
    if machine.is_x86:
        writer.function.call_external("void", "llvm.x86.sse2.pause", [])
    elif machine.is_arm:
        # `yield` takes no time on most cores.
        writer.function.call_external("void", "llvm.aarch64.isb", [("i32", "15")])


def _add_serve(module: Module) -> None:
    writer = Writer(module, "void @serve(ptr %worker)")
    worker = writer.record(WORKER, "%worker")
    state = worker.at("state")
    with writer.forever() as (again, _):
        with writer.loop(0, _SPINS):
            seen = writer.atomic_load(state)
            with (
                writer.when(f"ugt i64 {seen}, {_RUNNING}"),
                writer.function.when(writer.exchange(state, seen, _RUNNING)),
            ):
                ticket = writer.record(_TICKET, writer.value(f"inttoptr i64 {seen} to ptr"))
                part = f"i64 {ticket.number}, i64 {writer.value(f'add i64 {ticket.number}, 1')}"
                writer.call(
                    "void", ticket.pointer("function"), part, f"ptr {ticket.pointer('context')}"
                )
                writer.atomic_store(_IDLE, state)
                writer.atomic_store(1, ticket.at("is_done"))
                writer.jump(again)
            _pause(writer)
        with writer.function.when(writer.exchange(state, _IDLE, _ASLEEP)):
            writer.python("i32", "PyThread_acquire_lock", f"ptr {worker.pointer('lock')}", "i32 1")
    writer.do("unreachable")


def _add_parallel_for(module: Module, address: int) -> None:
    """The caller does part 0. Another part is skipped unless a worker has begun it by then."""
    parameters = "i64 %first, i64 %count, i64 %grain, ptr %function, ptr %context"
    writer = Writer(module, f"void @parallel_for({parameters})")
    value, pool = writer.value, writer.record(POOL, pointer(address))
    tickets = writer.record(_TICKET, value(f"alloca [{len(_TICKET)} x i64], i64 %count, align 64"))
    issued = writer.function.reserve("i64")
    writer.store("i64", "1", issued)
    with writer.loop(0, writer.atomic_load(pool.at("size"))) as place:
        number = writer.load("i64", issued)
        with writer.when(f"slt i64 {number}, %count"):
            worker = writer.record(WORKER, pool.nth("1").address).nth(place)
            ticket, seen = tickets.nth(number), writer.atomic_load(worker.at("state"))
            ticket.set("ptr", function="%function", context="%context", worker=worker.address)
            ticket.set(number=number, is_done=0)
            with (
                writer.when(f"ule i64 {seen}, {_ASLEEP}"),
                writer.function.when(
                    writer.exchange(worker.at("state"), seen, _as_state(writer, ticket))
                ),
            ):
                writer.store("i64", value(f"add i64 {number}, 1"), issued)
                with writer.when(f"eq i64 {seen}, {_ASLEEP}"):
                    writer.python("void", "PyThread_release_lock", f"ptr {worker.pointer('lock')}")
    writer.call("void", "%function", "i64 0, i64 1, ptr %context")
    with writer.loop(1, writer.load("i64", issued)) as number:
        _wait_for(writer, tickets.nth(number), pool)
    writer.do("ret void")


def _as_state(writer: Writer, ticket: Record) -> str:
    return writer.value(f"ptrtoint ptr {ticket.address} to i64")


def _wait_for(writer: Writer, ticket: Record, pool: Record) -> None:
    """Unless it can still be taken back."""
    state, own = (
        writer.record(WORKER, ticket.pointer("worker")).at("state"),
        _as_state(writer, ticket),
    )
    with writer.forever() as (_, leave):
        with (
            writer.when(f"eq i64 {writer.atomic_load(state)}, {own}"),
            writer.function.when(writer.exchange(state, own, _IDLE)),
        ):
            writer.jump(leave)
        with writer.loop(0, _SPINS):
            with writer.when(f"ne i64 {writer.atomic_load(ticket.at('is_done'))}, 0"):
                writer.jump(leave)
            _pause(writer)
        # The worker may be waiting for this very core.
        nap = f"ptr {pool.pointer('nap')}, i64 {_NAP_MICROSECONDS}, i32 0"
        writer.python("i32", "PyThread_acquire_lock_timed", nap)
