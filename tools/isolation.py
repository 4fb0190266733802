"""Calls that may raise, crash or hang, made in another process so that the caller goes on."""

import multiprocessing
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

import tilewise as tw


class Failed(Exception):
    pass


def _serve(connection: Connection) -> None:
    # The process is killed in the end, so nothing may wait in a buffer.
    sys.stdout.reconfigure(line_buffering=True)
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((True, function(*arguments)))
        except tw.TilewiseError as error:
            connection.send((False, str(error)))
        except Exception:
            connection.send((False, traceback.format_exc().rstrip()))


class Worker:
    """A process that is replaced after any failure, since one fault ruins a CUDA context."""

    def __init__(self, most_seconds: float) -> None:
        self._most_seconds = most_seconds
        self._running: tuple[Any, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        process, connection = self._running or self._start()
        try:
            connection.send((function, arguments))
            answered = connection.poll(self._most_seconds)
            timed_out = False, f"No answer in {self._most_seconds:g} s."
            worked, result = connection.recv() if answered else timed_out
        except (EOFError, ConnectionError):
            process.join()
            worked, result = False, f"The process ended with the status {process.exitcode}."
        if not worked:
            self._stop()
            raise Failed(result)
        return result

    def _start(self) -> tuple[Any, Connection]:
        # A forked child can't use its parent's CUDA context.
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._running = process, ours
        return self._running

    def _stop(self) -> None:
        if self._running:
            process, connection = self._running
            process.kill()
            process.join()
            connection.close()
            self._running = None
