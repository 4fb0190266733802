"""Finding the sample files in a folder, an archive or a list. Archives are read in place."""

import os
import re
import shlex
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

from tilewise._errors import BadValueError
from tilewise._files import AnyPath, read_text, require_file
from tilewise.frontends.onnx.tensors import Array, TensorSpec
from tilewise.npu.datasets.array_files import (
    PICKLE_SUFFIXES,
    SAMPLE_SUFFIXES,
    check_unpacked_size,
    npz_names,
    read_arrays,
    reading,
)
from tilewise.npu.datasets.images import IMAGE_SUFFIXES, ImageOptions

MAX_ARCHIVE_FILES = 200_000

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_WHAT = "calibration data"
# What file managers and archivers add: never a sample, and not worth a note.
_STAGE = re.compile(r"stage\d+_npu$")
_LITTER = re.compile(r"(^|/)(__MACOSX/|\._|(\.DS_Store|Thumbs\.db|desktop\.ini)$)", re.IGNORECASE)


@dataclass(frozen=True)
class SampleFile:
    """A file on disk or in an archive."""

    label: str
    size: int
    open: Callable[[], IO[bytes]]
    # Its place in a compressed tar, where reading backwards starts from the top again.
    offset: int = 0

    def read(self, inputs: Sequence[TensorSpec], images: ImageOptions) -> dict[str, Array]:
        with reading(self.label), self.open() as stream:
            return read_arrays(stream, self.size, self.label, inputs, images)

    @property
    def is_image(self) -> bool:
        return self.label.lower().endswith(IMAGE_SUFFIXES)

    def array_names(self) -> list[str]:
        """Only an .npz file names its arrays."""
        if not self.label.lower().endswith(".npz"):
            return []
        with reading(self.label), self.open() as stream:
            return npz_names(stream)


class Found(NamedTuple):
    """Each sample's files, in the order of their names or of the list, and the other files."""

    samples: list[list[SampleFile]]
    skipped: Sequence[str] = ()


def disk_file(path: AnyPath, what: str) -> SampleFile:
    file = require_file(path, what)
    return SampleFile(str(file), file.stat().st_size, lambda: file.open("rb"))


@contextmanager
def sample_files(path: Path, input_count: int) -> Iterator[Found]:
    """There is at least one sample."""
    name = path.name.lower()
    with ExitStack() as stack:
        if path.is_dir():
            samples = _folder_samples(path)
        elif name.endswith(".txt"):
            samples = Found(_listed_samples(path, input_count))
        elif name.endswith(".zip"):
            with reading(str(require_file(path, _WHAT))):
                samples = _zip_samples(stack.enter_context(zipfile.ZipFile(path)), path)
        elif name.endswith(_TAR_SUFFIXES):
            with reading(str(require_file(path, _WHAT))):
                samples = _tar_samples(stack.enter_context(tarfile.open(path)), path)
        else:
            samples = Found([[disk_file(path, _WHAT)]])
        yield samples


def _folder_samples(folder: Path) -> Found:
    """Links to folders are followed, but no folder is read twice, nor one that `deploy` wrote."""
    names: list[str] = []

    def report(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise BadValueError(f"Can't read the {_WHAT} {folder}: {error.strerror}.")
        names.append(f"{os.path.relpath(error.filename, folder)} ({error.strerror})")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=report, followlinks=True):
        here = Path(parent).relative_to(folder)
        is_deployed = here.parts and "manifest.json" in files and any(map(_STAGE.match, folders))
        if (real := os.path.realpath(parent)) in seen or is_deployed:
            folders.clear()
            continue
        seen.add(real)
        folders.sort(key=lambda name: (name.startswith("."), name))
        names += [(here / name).as_posix() for name in files]
    return _choose(names, folder, lambda name: disk_file(folder / name, "sample"))


def _zip_samples(archive: zipfile.ZipFile, path: Path) -> Found:
    files, names = {}, []
    total = 0
    for count, info in enumerate(archive.infolist(), start=1):
        total += info.file_size
        _check_limits(path, count, info.file_size, total)
        if not info.is_dir():
            label = f"{path}:{info.filename}"
            files[info.filename] = SampleFile(label, info.file_size, partial(archive.open, info))
            names.append(info.filename)
    return _choose(names, path, files.__getitem__)


def _tar_samples(archive: tarfile.TarFile, path: Path) -> Found:
    files: dict[str, SampleFile] = {}
    names = []
    total = 0
    for count, member in enumerate(archive, start=1):
        total += member.size
        _check_limits(path, count, member.size, total)
        label = f"{path}:{member.name}"
        if member.isfile():
            opener = cast(Callable[[], IO[bytes]], partial(archive.extractfile, member))
            files[member.name] = SampleFile(label, member.size, opener, member.offset)
        elif member.islnk() and member.linkname in files:
            files[member.name] = files[member.linkname]
        elif member.isdir():
            continue
        elif _is_sample(member.name):
            raise BadValueError(f"{label} is a link. Pack the files themselves: tar -h")
        names.append(member.name)
    # tarfile takes a file that is cut inside a header for one that ends there.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end-of-archive mark")
    return _choose(names, path, files.__getitem__)


def _check_limits(path: Path, count: int, size: int, total: int) -> None:
    check_unpacked_size(str(path), size, total)
    if count > MAX_ARCHIVE_FILES:
        raise BadValueError(f"{path} is over the limit of {MAX_ARCHIVE_FILES:,} files. Pack fewer.")


def _is_sample(name: str, suffixes: tuple[str, ...] = SAMPLE_SUFFIXES) -> bool:
    """Hidden files, and what archivers add, are no samples."""
    parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part != ".."]
    hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
    return not hidden and name.lower().endswith(suffixes)


def _choose(listed: Iterable[str], container: Path, find: Callable[[str], SampleFile]) -> Found:
    """The samples among the names, with 2.npy before 10.npy."""
    names = Counter(sorted(listed, key=lambda it: re.sub(r"\d+", lambda n: n[0].zfill(20), it)))
    chosen = [name for name in names if _is_sample(name)]
    # Pickles are kept only so that the error can name them.
    chosen = chosen or [name for name in names if _is_sample(name, PICKLE_SUFFIXES)]
    if not chosen:
        raise BadValueError(
            f"The {_WHAT} {container} is empty: it holds no samples"
            f"{f', only files such as {next(iter(names))}' if names else ''}. "
            f"Add files of one of these kinds: {', '.join(SAMPLE_SUFFIXES)}."
        )
    taken = set(chosen)
    skipped = [it for it in names if it not in taken and not _LITTER.search(it.replace("\\", "/"))]
    skipped += [f"an earlier {name}" for name in chosen if names[name] > 1]
    return Found([[find(name)] for name in chosen], skipped)


def _listed_samples(path: Path, input_count: int) -> list[list[SampleFile]]:
    """Rockchip's dataset.txt: a sample a line, with a path for each input."""
    samples = []
    for number, text in enumerate(read_text(path, _WHAT).splitlines(), start=1):
        line = text.strip().replace("\\", "/")
        if not line or line.startswith("#"):
            continue
        try:
            names = _split_line(line, path.parent)
            if len(names) not in (1, input_count):
                raise ValueError(
                    f"{len(names)} paths for {input_count} model input(s). "
                    "Put one sample on each line, and quote paths with spaces."
                )
            samples.append([disk_file(path.parent / name, "sample") for name in names])
        except ValueError as error:
            raise BadValueError(f"{path}, line {number}: {error}") from None
    if not samples:
        raise BadValueError(f"The {_WHAT} {path} is empty. List one sample's path on each line.")
    return samples


def _split_line(line: str, folder: Path) -> list[str]:
    if os.path.exists(folder / line):  # noqa: PTH110 - pathlib raises on an overlong line
        return [line]
    return shlex.split(line, comments=True)
