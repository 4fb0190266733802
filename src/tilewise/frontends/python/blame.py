"""Errors, warnings and explanations point at the user's own line."""

import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import FrameType

from tilewise._errors import TilewiseError

_PLACE = "\n  in "
_NUMERICAL_LIBRARIES = ("numpy", "scipy", "torch")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_ours(frame: FrameType) -> bool:
    return _package(frame) == "tilewise" or frame.f_code.co_filename.startswith("<tilewise")


def _is_users(frame: FrameType) -> bool:
    package = _package(frame)
    return package not in ("tilewise", *_NUMERICAL_LIBRARIES, *sys.stdlib_module_names)


def _place(frame: FrameType, instruction: int, number: int) -> str:
    code = frame.f_code
    first, last, start, stop = next(islice(code.co_positions(), instruction // 2, None))
    line = linecache.getline(code.co_filename, number, frame.f_globals)
    words = line.encode()[start:stop].decode(errors="replace") if first == last else line
    where = f"{Path(code.co_filename).name}, line {number}"
    return f"`{words.strip()}` ({where})" if words.strip() else where


def current_frame(scope_type: type) -> FrameType | None:
    """The frame of the innermost function whose globals have this type."""
    frame = inspect.currentframe()
    while frame and type(frame.f_globals) is not scope_type:
        frame = frame.f_back
    return frame


def current_place(scope_type: type) -> str | None:
    frame = current_frame(scope_type)
    return frame and _place(frame, frame.f_lasti, frame.f_lineno)


def stack_level(level: int = 1) -> int:
    """What the caller must pass as `stacklevel` for Tilewise's own frames not to count."""
    found, frame = -1, inspect.currentframe()
    while frame and level > 0:
        found, level, frame = found + 1, level - (not _is_ours(frame)), frame.f_back
    return found


def warn_user(message: str) -> None:
    """Issue a warning at the line that called Tilewise."""
    warnings.warn(message, stacklevel=stack_level())


def blame(error: BaseException) -> None:
    """Add the user's line to the message of one of Tilewise's errors."""
    own, entry = None, error.__traceback__
    while entry:
        own, entry = entry if _is_users(entry.tb_frame) else own, entry.tb_next
    is_plain = isinstance(error, TilewiseError) and error.args == (str(error),)
    if own and is_plain and _PLACE not in str(error):
        error.args = (f"{error}{_PLACE}{_place(own.tb_frame, own.tb_lasti, own.tb_lineno)}",)


@contextmanager
def blaming_the_function() -> Iterator[None]:
    try:
        yield
    except TilewiseError as error:
        blame(error)
        raise
