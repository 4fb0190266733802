"""Checks on the files that users name, and output that never harms an existing file."""

import errno
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeAlias

from tilewise._errors import BadValueError

AnyPath: TypeAlias = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# Each system has only some of them.
_TERMINATIONS = [it for it in signal.Signals if it.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]


@dataclass
class _Ledger:
    """The paths that one command reads and is going to write, by the identity of their files."""

    inputs: dict[Hashable, AnyPath] = field(default_factory=dict)
    outputs: dict[Hashable, AnyPath] = field(default_factory=dict)


_LEDGER: ContextVar[_Ledger] = ContextVar("ledger")


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """In this block, no file that passes `require_file` or `protect` can be an output too."""
    token = _LEDGER.set(_LEDGER.get(_Ledger()))
    try:
        yield
    finally:
        _LEDGER.reset(token)


@contextmanager
def ignoring_inputs() -> Iterator[None]:
    """In this block, files are read only to be looked at, and do not count as inputs."""
    token = _LEDGER.set(_Ledger())
    try:
        yield
    finally:
        _LEDGER.reset(token)


def protect(*paths: AnyPath) -> None:
    """Record inputs. Those that don't exist are for their readers to report."""
    ledger = _LEDGER.get(_Ledger())
    for path in filter(os.path.exists, paths):
        ledger.inputs[identity := _identity(path)] = path
        if identity in ledger.outputs:
            raise _also_an_input(ledger.outputs[identity], path)


def _identity(path: AnyPath) -> Hashable:
    """The same for every spelling of a path, and for every link to its file."""
    real = os.path.realpath(path)  # This also sees through absent/../name.
    with suppress(OSError):
        if (status := Path(real).stat()).st_ino:  # Some network drives number no files.
            return status.st_dev, status.st_ino
    return os.path.normcase(real)


def _also_an_input(output: AnyPath, source: AnyPath) -> BadValueError:
    alias = "" if Path(output) == Path(source) else f" ({source})"
    return BadValueError(f"The output {output} is also an input{alias}. Choose another name.")


def require_file(path: AnyPath, what: str) -> Path:
    """Refuse a missing, empty or Git LFS pointer file. `what` is its role, such as "model"."""
    file = Path(path)
    label = f"{what} {file}"
    if "\0" in label:
        raise BadValueError(f"The path of the {what}, {str(file)!r}, holds a NUL. Check the path.")
    try:
        mode = file.stat().st_mode
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe or a device"
            raise BadValueError(f"The {label} is {kind}. Name a regular file.")
        with file.open("rb") as stream:
            require_content(stream, label)
    except (FileNotFoundError, NotADirectoryError):
        raise BadValueError(f"The {label} does not exist. Check the path.") from None
    except OSError as error:
        raise BadValueError(f"Can't read the {label}: {error.strerror}.") from error
    protect(file)
    return file


def require_content(stream: IO[bytes], label: str) -> None:
    """Refuse an empty stream or a Git LFS pointer, and rewind any other."""
    start = stream.read(len(_LFS_POINTER))
    if not start:
        raise BadValueError(f"The {label} is empty. Create or download it again.")
    if start == _LFS_POINTER:
        raise BadValueError(
            f"The {label} is a Git LFS pointer, not the file itself. Fetch it: git lfs pull"
        )
    stream.seek(0)


def read_text(path: AnyPath, what: str) -> str:
    """A user's UTF-8 text file."""
    file = require_file(path, what)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadValueError(f"The {what} {file} is not UTF-8 text. Save it as UTF-8.") from None


def reserve_outputs(*paths: AnyPath | None) -> None:
    """Refuse, before any long work, an output that can't be one, or that is named twice."""
    outputs = _LEDGER.get(_Ledger()).outputs
    for path in filter(None, paths):
        with _writing(path):
            if _destination(path) is None:
                continue
        if (identity := _identity(path)) in outputs:
            raise BadValueError(
                f"Two outputs, {outputs[identity]} and {path}, both name one file. "
                "Choose two names."
            )
        outputs[identity] = path


@contextmanager
def _writing(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadValueError(
            f"Can't write {path}: {error.strerror or error}. Choose another place."
        ) from error


def _destination(path: AnyPath) -> Path | None:
    """The file to replace, or None for a device or a pipe, such as /dev/null, which must stay."""
    if "\0" in os.fspath(path):
        raise OSError(errno.EINVAL, "the path holds a NUL")
    final = Path(os.path.realpath(path))
    for spelling in (Path(path), final):
        with suppress(FileNotFoundError):
            mode = spelling.stat().st_mode
            if stat.S_ISDIR(mode):
                raise BadValueError(f"The output {path} is a folder. Name a file in it.")
            if not stat.S_ISREG(mode):
                return None
    if (source := _LEDGER.get(_Ledger()).inputs.get(_identity(path))) is not None:
        raise _also_an_input(path, source)
    return final


class _Terminated(BaseException):
    """Its argument is the signal."""


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Let `with` blocks clean up before a signal such as SIGTERM ends the process."""

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # `timeout` sends it twice.
        raise _Terminated(number)

    may_handle = threading.current_thread() is threading.main_thread()
    ours = [it for it in _TERMINATIONS if may_handle and signal.getsignal(it) is signal.SIG_DFL]
    try:
        for number in ours:
            signal.signal(number, unwind)
        yield
    except _Terminated as termination:
        if (received := termination.args[0]) in ours:
            signal.signal(received, signal.SIG_DFL)
            signal.raise_signal(received)
        raise
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def atomic_output(path: AnyPath) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` only if the block succeeds.

    Missing folders are made. The scratch file is in a folder of its own.
    """
    with _writing(path), unwinding_on_termination():
        if (final := _destination(path)) is None:
            # Formats such as zip seek, which /dev/null only pretends to do.
            with tempfile.TemporaryDirectory(prefix="tilewise-") as folder:
                yield (scratch := Path(folder, "output"))
                with scratch.open("rb") as source, Path(path).open("wb") as device:
                    shutil.copyfileobj(source, device)
            return
        # In a folder that exists, so that a failure leaves no new one behind.
        nearest = next(filter(Path.exists, final.parents), final.parent)
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".tilewise-") as folder:
            scratch = Path(folder, final.name)
            yield scratch
            final.parent.mkdir(parents=True, exist_ok=True)
            if final.exists():
                shutil.copymode(final, scratch)
            scratch.replace(final)


def is_inside(path: AnyPath, folder: AnyPath) -> bool:
    """Whether the path is the folder or in it, or passes through it, however they are spelt."""
    ways = (
        Path(os.path.realpath(path)),
        Path(os.path.realpath(Path(path).parent), Path(path).name),
    )
    return _identity(folder) in {_identity(step) for way in ways for step in (way, *way.parents)}


@contextmanager
def atomic_folder(path: AnyPath, require_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """Yield an empty scratch folder, which becomes `path` only if the block succeeds.

    A folder that is there already must hold no input, and pass `require_replaceable`. That is asked
    before the block and again after it.
    """
    if "\0" in os.fspath(path) or not os.fspath(path):
        raise BadValueError(f"The output {os.fspath(path)!r} is no path. Name a folder.")
    final = Path(os.path.realpath(path))

    def check() -> None:
        if not final.exists():
            return
        if not final.is_dir():
            raise BadValueError(f"The output {path} is a file. Name a folder.")
        for source in _LEDGER.get(_Ledger()).inputs.values():
            if is_inside(source, final):
                raise BadValueError(
                    f"The output {path} would replace {source}, which is an input. "
                    "Name another folder."
                )
        require_replaceable(Path(path))
        if is_inside(Path.cwd(), final):
            raise BadValueError(
                f"The output {path} holds the working folder, which can't be replaced. "
                "Name a new folder."
            )

    with ExitStack() as stack:
        stack.enter_context(unwinding_on_termination())
        with _writing(path):
            check()
            nearest = next(filter(Path.exists, final.parents))
            parent = stack.enter_context(
                tempfile.TemporaryDirectory(dir=nearest, prefix=".tilewise-")
            )
            scratch, old = Path(parent, "new"), Path(parent, "old")
            scratch.mkdir()
        yield scratch
        with _writing(path):
            check()
            final.parent.mkdir(parents=True, exist_ok=True)
            try:
                if final.exists():
                    shutil.copymode(final, scratch)
                    final.rename(old)
                scratch.rename(final)
            finally:
                if old.exists() and not final.exists():
                    old.rename(final)


def write_files(contents: Mapping[Path, bytes | str]) -> None:
    """Write whole files, and replace none until all are written. Text is written as UTF-8."""
    with ExitStack() as stack:
        for path, content in contents.items():
            # A file's name that is not UTF-8 reaches a report as lone surrogates.
            data = content.encode(errors="replace") if isinstance(content, str) else content
            stack.enter_context(atomic_output(path)).write_bytes(data)


def write_file(path: AnyPath, content: bytes | str) -> None:
    write_files({Path(path): content})
