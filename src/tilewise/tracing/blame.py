"""An error that comes out of a kernel's function gets the user's own words and line."""

import dis
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import TracebackType

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.ops.forms.refusals import GATHER
from tilewise.ops.needs import NeedError

_PLACE = "\n  in "
_NUMERICAL_LIBRARIES = ("numpy", "scipy", "torch")
_WITHOUT_PROTOCOL = ("logsumexp", "softmax", "log_softmax")
_INTO_CAPTURED = (
    "A kernel can't write to an array from outside it. Pass it in, with inplace=True, or make it "
    "inside, with np.zeros or np.zeros_like."
)


def _package(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(entry: TracebackType) -> bool:
    package = _package(entry)
    return package not in ("tilewise", *_NUMERICAL_LIBRARIES, *sys.stdlib_module_names)


def _place(entry: TracebackType) -> str:
    code = entry.tb_frame.f_code
    first, last, start, stop = next(islice(code.co_positions(), entry.tb_lasti // 2, None))
    line = linecache.getline(code.co_filename, entry.tb_lineno, entry.tb_frame.f_globals)
    words = line.encode()[start:stop].decode(errors="replace") if first == last else line
    where = f"{Path(code.co_filename).name}, line {entry.tb_lineno}"
    return f"{_PLACE}`{words.strip()}` ({where})" if words.strip() else f"{_PLACE}{where}"


def _called(entry: TracebackType) -> str:
    """For `__call__` and its like, the user wrote the name of the class."""
    code = entry.tb_frame.f_code
    return code.co_qualname.partition(".")[0] if code.co_name.startswith("__") else code.co_name


def _better_message(error: Exception, own: TracebackType) -> str | None:
    """For a value that was taken for a real array, where that shows what the user meant."""
    below = own.tb_next
    if below and _package(below) == "scipy":
        name = below.tb_frame.f_code.co_name
        if name in _WITHOUT_PROTOCOL:
            return (
                f"scipy.special.{name} can't be traced, since it follows none of NumPy's override "
                f"protocols. Write tw.{name}, and name the axis."
            )
    if not isinstance(error, NeedError):
        return None
    if below and _package(below) in _NUMERICAL_LIBRARIES and "NumPy array" in str(error):
        return (
            f"{_package(below)}'s {_called(below)} makes a real array of its argument, so it "
            "can't be traced. Write its formula out, or call it outside."
        )
    if below and below.tb_frame.f_code.co_name == "<lambda>" and "NumPy array" in str(error):
        instruction = dis.opname[own.tb_frame.f_code.co_code[own.tb_lasti]]
        if instruction == "STORE_SUBSCR":
            return _INTO_CAPTURED
        if instruction in ("BINARY_SUBSCR", "BINARY_OP"):
            return f"Indexing by an array {GATHER}"
    return None


@contextmanager
def blaming_the_function() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        own, entry = None, error.__traceback__
        while entry:
            own, entry = entry if _is_users(entry) else own, entry.tb_next
        if own is None or _PLACE in str(error):
            raise
        message = _better_message(error, own)
        if isinstance(error, TilewiseError) and error.args == (str(error),):
            error.args = ((message or str(error)) + _place(own),)
        elif message:
            raise UnsupportedError(message + _place(own)) from error
        raise
