"""Which folders `deploy` may replace: its own, with nothing of the user's in them."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from tilewise._errors import BadValueError, TilewiseError
from tilewise._files import ignoring_inputs
from tilewise.npu.deploy.manifest import NAME, read_manifest

# File managers leave these in any folder that they show.
_LITTER = (".DS_Store", "Thumbs.db")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> Iterator[str]:
    """Relative paths, in order. A link is a file, even if it leads to a folder."""

    def refuse(error: OSError) -> None:
        raise error

    for root, folders, files in os.walk(folder, onerror=refuse):
        folders.sort()
        links = (name for name in folders if Path(root, name).is_symlink())
        for name in sorted([*files, *links]):
            yield Path(root, name).relative_to(folder).as_posix()


def require_own(folder: Path) -> None:
    """Refuse a folder unless it is empty, or all that it holds can be written again."""
    if not any(entry.name not in _LITTER for entry in folder.iterdir()):
        return
    try:
        with ignoring_inputs():
            written = read_manifest(folder).files
    except TilewiseError:
        raise BadValueError(
            f"The folder {folder} is not empty, and tilewise deploy did not write it. "
            "Name a new folder."
        ) from None
    for name in files_in(folder):
        path = folder / name
        if name == NAME or path.name in _LITTER:
            continue
        if name not in written or path.is_symlink() or not path.is_file():
            fault = "which tilewise deploy did not write"
        elif written[name] not in (None, digest(path)):
            fault = "which has changed since tilewise deploy wrote it"
        else:
            continue
        raise BadValueError(
            f"The folder {folder} holds {name}, {fault}. Move that file away, or name a new folder."
        )
