"""How many threads a call gets, and whose."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from numbers import Integral
from typing import NamedTuple

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.codegen.cpu.header import Team
from tilewise.codegen.cpu.interpreter import WORK_BETWEEN_POLLS
from tilewise.ir.dtypes import Array
from tilewise.runtime.cpu.pool import MOST_THREADS, pool

# Work is counted in primitives times elements. A million take 5 to 15 microseconds.
_WORK_PER_THREAD = 1_000_000
_WORK_PER_BORROWED_THREAD = 500_000
# Asking the system takes as long as a second thread saves a small call.
_SECONDS_BETWEEN_QUESTIONS = 0.01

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
    return _count(_ask_system)


def _count(system: Callable[[], tuple[int, bool]]) -> int:
    if _is_confined.get():
        return 1
    if _chosen_count is not None:
        return _chosen_count
    count, is_set = system()
    return count if is_set or not _is_in_worker() else 1


def _ask_system() -> tuple[int, bool]:
    """The count, and whether the variable has set it."""
    if setting := os.environ.get(_VARIABLE, "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise BadValueError(f"{_VARIABLE} is {setting!r}. Set it to a whole number from 1 up.")
        return int(setting), True
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cpus or 1, False


@lru_cache(maxsize=1)
def _answer_in(period: float) -> tuple[int, bool]:
    return _ask_system()


def _recent_answer() -> tuple[int, bool]:
    return _answer_in(time.monotonic() // _SECONDS_BETWEEN_QUESTIONS)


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


class Threads(NamedTuple):
    """Whose threads an entry runs on."""

    work_per_thread: int
    # From a call's work to its `Team`, as an array.
    team: Callable[[int], Array]


def _own_team(work: int) -> Array:
    if (count := _count(_recent_answer)) > 2:
        count = min(count, max(2, work // (3 * _WORK_PER_THREAD)), MOST_THREADS)
    # Only the main thread handles signals.
    polls = work > WORK_BETWEEN_POLLS and threading.current_thread() is threading.main_thread()
    return _team(count, _WORK_PER_THREAD, None, polls)


@lru_cache(maxsize=256)
def _team(count: int, work_per_thread: int, parallel_for: int | None, polls: bool) -> Array:
    if count == 1:
        return np.array(Team(1, work_per_thread, 0, 0, polls), np.int64)
    own = pool()
    if parallel_for is None:
        own.grow(count - 1)
    team = Team(count, work_per_thread, parallel_for or own.parallel_for, own.run_team, polls)
    return np.array(team, np.int64)


if hasattr(os, "register_at_fork"):
    # The child has no workers, and starts them with its first team.
    os.register_at_fork(after_in_child=_team.cache_clear)

OWN_THREADS = Threads(_WORK_PER_THREAD, _own_team)


def borrowed_threads(count: Callable[[], int], parallel_for: int) -> Threads:
    """Another library's. They are awake already, and so worth smaller jobs than ours."""
    work = _WORK_PER_BORROWED_THREAD
    return Threads(work, lambda _: _team(count(), work, parallel_for, False))
