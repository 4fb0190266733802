"""Printing. Users' text stays text: it is never markup, and never controls the terminal."""

import dataclasses
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

# Wide enough that a file or a pipe gets each row of a table on one line.
_PIPE_WIDTH = 10_000
_SECONDS_BETWEEN_LINES = 15


def printable(text: object) -> str:
    """One line, with control and other invisible characters written as escapes."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def say(text: object = "", style: str = "") -> None:
    """Print a result on standard output. Lines are not wrapped, so commands can be copied."""
    _print_lines(Console(), text, style)


def note(text: object, style: str = "") -> None:
    """Print a message on standard error."""
    _print_lines(Console(stderr=True), text, style)


def _print_lines(console: Console, text: object, style: str) -> None:
    lines = "\n".join(printable(line) for line in str(text).split("\n"))
    console.print(Text(lines, style=style), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table on standard output. Long cells fold; nothing is cut off."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(table)


def print_json(value: object) -> None:
    """Print strict JSON, from dataclasses and NumPy values too. NaN and infinity become null."""
    print(json.dumps(_jsonable(value), indent=2, allow_nan=False))


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return _jsonable(value.tolist())
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: _jsonable(getattr(value, field.name)) for field in fields}
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield `update(stage, done, total)`, which draws on standard error if that is a terminal.

    A log gets a line now and then instead, so a short command writes none.
    """
    console = Console(stderr=True, markup=False, emoji=False)
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, logged = bar.add_task("", total=None), time.monotonic()

    def update(stage: str, done: int, total: int | None) -> None:
        nonlocal logged
        # Rich takes a total of None to mean the last one.
        bar.tasks[0].total = total
        bar.update(task, description=escape(printable(stage)), completed=done)
        if not console.is_terminal and time.monotonic() - logged > _SECONDS_BETWEEN_LINES:
            logged = time.monotonic()
            note(stage + f": {done} of {total}" * bool(total))

    with bar:
        yield update


def exit_unless(ok: bool) -> None:
    """End with status 1 when the answer is no."""
    if not ok:
        raise typer.Exit(1)
