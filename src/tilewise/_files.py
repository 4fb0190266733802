"""Checks on the files that users name, and output that never harms an existing file."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeAlias

from tilewise._errors import BadValueError

AnyPath: TypeAlias = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def require_file(path: AnyPath, what: str) -> Path:
    """Refuse a missing, empty or Git LFS pointer file. `what` is its role, such as "model"."""
    file = Path(path)
    label = f"{what} {file}"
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


def check_output(path: AnyPath, *inputs: AnyPath | None) -> None:
    """Refuse, before any long work, an output that is a folder or one of the inputs."""
    file = Path(path)
    if file.is_dir():
        raise BadValueError(f"The output {file} is a folder. Name a file in it.")
    for source in inputs:
        if source is not None and file.exists() and Path(source).exists() and file.samefile(source):
            raise BadValueError(f"The output {file} is also an input. Choose another name.")


@contextmanager
def atomic_output(path: AnyPath) -> Iterator[Path]:
    """Yield a scratch path, which becomes `path` only if the block succeeds.

    Missing folders are made. The scratch file has the same name, in a folder of its own.
    """
    check_output(path)
    try:
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)  # A device or a pipe, such as /dev/null, must not be replaced.
            return
        final = Path(path).resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=final.parent, prefix=".tilewise-") as folder:
            scratch = Path(folder, final.name)
            yield scratch
            if final.exists():
                shutil.copymode(final, scratch)
            scratch.replace(final)
    except OSError as error:
        raise BadValueError(
            f"Can't write {path}: {error.strerror or error}. Choose another place."
        ) from error


def write_file(path: AnyPath, content: bytes | str) -> None:
    """Write a whole file atomically; text is written as UTF-8."""
    with atomic_output(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)
