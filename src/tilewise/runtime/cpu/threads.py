"""The thread pool."""

import math
import os
import sys
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from numbers import Integral
from queue import SimpleQueue
from typing import Any, NamedTuple

from tilewise._errors import BadTypeError, BadValueError
from tilewise.codegen.cpu.walker import Walk, compiled_shares
from tilewise.schedule.grid import deal

# Work is counted in primitives times elements; a million take some 15 microseconds.
_WORK_PER_THREAD = 6_000_000
_WORK_PER_PIECE = 200_000_000
LEAST_SHARED_WORK = 2 * _WORK_PER_THREAD
_WORK_PER_BORROWED_THREAD = 500_000


class Team(NamedTuple):
    """Another library's threads. They are awake already, and so worth smaller jobs than ours."""

    size: Callable[[], int]
    # (count, a C function, its context): calls function(first, stop, context) on parts of a range.
    run: Callable[[int, int, int], object]


# While it is set, calls use these threads and none of ours.
borrowed_team: ContextVar[Team | None] = ContextVar("borrowed_team", default=None)

_VARIABLE = "TILEWISE_NUM_THREADS"
_chosen_count: int | None = None
_is_confined = ContextVar("is_confined", default=False)


def set_num_threads(count: int) -> None:
    """Set how many threads a large call may use, the caller's own included."""
    global _chosen_count
    if not isinstance(count, Integral):
        raise BadTypeError(f"The thread count must be an integer, not {count!r}.")
    if count < 1:
        raise BadValueError(f"The thread count must be at least 1, not {count}.")
    _chosen_count = int(count)


def get_num_threads() -> int:
    """The count last set, else TILEWISE_NUM_THREADS, else the CPUs that the process may use.

    With neither set, it is 1 in a worker of Dask or of PyTorch's DataLoader.
    """
    if _is_confined.get():
        return 1
    if _chosen_count is not None:
        return _chosen_count
    if setting := os.environ.get(_VARIABLE, "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise BadValueError(f"{_VARIABLE} is {setting!r}. Set it to a whole number from 1 up.")
        return int(setting)
    if _is_in_worker():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep the calls that this thread makes to this thread."""
    token = _is_confined.set(True)
    try:
        yield
    finally:
        _is_confined.reset(token)


def _is_in_worker() -> bool:
    """Whether this is one of several workers that share the cores among them already."""
    if (loading := sys.modules.get("torch.utils.data")) and loading.get_worker_info():
        return True
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker() is not None
    return False


class _Pool:
    """Daemon threads. Unlike ThreadPoolExecutor's, they still serve once the main thread ends."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
        self._size = 0

    def submit(self, job: Callable[[], None], copies: int) -> list[Future[None]]:
        # At the system's limit, or during shutdown, no thread starts. Fewer then do the work.
        with suppress(RuntimeError):
            while self._size < copies:
                threading.Thread(target=self._serve, name="tilewise", daemon=True).start()
                self._size += 1
        futures: list[Future[None]] = [Future() for _ in range(min(copies, self._size))]
        for future in futures:
            self._jobs.put((future, job))
        return futures

    def _serve(self) -> None:
        while True:
            future, job = self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


_pool = _Pool()


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def run_tiles(
    walk: Walk, table: int, operands: Callable[[], tuple[Any, ...]], tile_count: int, work: int
) -> None:
    """Deal the tiles to as many threads as the work is worth. Each asks for its own operands."""

    def run(tiles: range) -> None:
        arrays = operands()
        walk.run(table, id(arrays), tiles.start, tiles.stop)

    if team := borrowed_team.get():
        shares = deal(tile_count, max(1, min(team.size(), work // _WORK_PER_BORROWED_THREAD)))
        if len(shares) > 1:
            job, kept = array("q", (walk.address, table)), [operands() for _ in shares]
            for arrays, tiles in zip(kept, shares, strict=True):
                job.extend((id(arrays), tiles.start, tiles.stop))
            team.run(len(shares), compiled_shares().address, job.buffer_info()[0])
            return
    if team or work < LEAST_SHARED_WORK:
        run(range(tile_count))
        return
    threads = min(get_num_threads(), work // _WORK_PER_THREAD)
    rounds = math.ceil(work / (_WORK_PER_PIECE * threads))
    run_pieces(run, deal(tile_count, rounds * threads), threads)


def run_pieces(work: Callable[[range], None], pieces: Sequence[range], threads: int) -> None:
    """Do every piece once. The caller works too, and sees Ctrl-C between its pieces."""
    waiting = deque((work, piece) for piece in pieces)

    def drain() -> None:
        try:
            while True:
                try:
                    do, piece = waiting.popleft()
                except IndexError:
                    return
                do(piece)
        finally:
            waiting.clear()  # After an error, the other threads stop too.

    helpers = _pool.submit(drain, min(threads, len(pieces)) - 1)
    try:
        drain()
    finally:
        # No thread may still be writing when the call ends, even with an error.
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
