"""Arrays for a model's inputs from .npy, .npz, raw .bin and image files."""

import lzma
import math
import struct
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, Any

import numpy as np

from tilewise._errors import BadValueError, TilewiseError, UnsupportedError
from tilewise._files import require_content
from tilewise.frontends.onnx.tensors import Array, TensorSpec, match_names
from tilewise.ir.shapes import format_shape
from tilewise.npu.datasets.images import IMAGE_SUFFIXES, ImageOptions, read_image

SAMPLE_SUFFIXES = (".npy", ".npz", ".bin", ".raw", *IMAGE_SUFFIXES)
PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth")
MAX_UNPACKED_BYTES = 16 * 2**30
MAX_PACKED_FILE_BYTES = 2 * 2**30

_PICKLE_ADVICE = (
    "Pickles can run code, so they are never read. Save plain arrays: np.save for one input, "
    "or an .npz with np.savez(file, NAME=array, ...) for several."
)
_DAMAGE = (
    EOFError,
    OSError,
    RuntimeError,  # zipfile's error for a password or an unknown compression
    SyntaxError,
    TypeError,  # Pillow's, for a TIFF without a size
    ValueError,
    lzma.LZMAError,
    struct.error,
    tarfile.TarError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Report what the file-format libraries raise on a damaged file as our own error."""
    try:
        yield
    except TilewiseError:
        raise
    except _DAMAGE as error:
        cause = str(error).partition("\n")[0].rstrip(".:")
        raise BadValueError(
            f"Can't read {label}, which is cut off or damaged ({cause}). Save or copy it again."
        ) from error


def check_unpacked_size(label: str, member_bytes: int, total_bytes: int) -> None:
    """Refuse an archive by its listed sizes, before anything is unpacked."""
    if member_bytes > MAX_PACKED_FILE_BYTES or total_bytes > MAX_UNPACKED_BYTES:
        raise BadValueError(
            f"{label} unpacks past the limit of {MAX_PACKED_FILE_BYTES >> 30} GiB a file or "
            f"{MAX_UNPACKED_BYTES >> 30} GiB in all. Pack less, or use plain .npy files."
        )


def read_arrays(
    stream: IO[bytes], size: int, label: str, inputs: Sequence[TensorSpec], images: ImageOptions
) -> dict[str, Array]:
    """One array for each of `inputs`, from a file of `size` bytes whose name ends `label`."""
    suffix = PurePath(label).suffix.lower()
    if suffix in PICKLE_SUFFIXES:
        raise BadValueError(f"{label} is pickled. {_PICKLE_ADVICE}")
    if suffix not in SAMPLE_SUFFIXES:
        raise UnsupportedError(
            f"{label} is in a format that Tilewise does not read. "
            f"Use one of: {', '.join(SAMPLE_SUFFIXES)}."
        )
    with reading(label):
        require_content(stream, f"file {label}")
        if suffix == ".npz":
            return _read_npz(stream, label, inputs)
        if len(inputs) != 1:
            if suffix == ".npy":
                _read_npy_header(stream, label)  # A pickled dict deserves its own message.
            raise BadValueError(
                f"{label} holds one array, but the model has {len(inputs)} inputs. Use an .npz "
                f"file with an array for each of: {', '.join(spec.name for spec in inputs)}."
            )
        spec = inputs[0]
        if suffix == ".npy":
            return {spec.name: _read_npy(stream, size, label, spec)}
        if suffix in IMAGE_SUFFIXES:
            return {spec.name: read_image(stream, label, spec, images)}
        return {spec.name: _read_raw(stream, size, label, spec)}


def _read_npy_header(stream: IO[bytes], label: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype."""
    start = stream.read(len(np.lib.format.MAGIC_PREFIX))
    stream.seek(0)
    if start.startswith(b"\x80"):
        raise BadValueError(f"{label} is pickled. {_PICKLE_ADVICE}")
    if not np.lib.format.MAGIC_PREFIX.startswith(start):
        raise BadValueError(
            f"{label} is not an .npy file. Save it with np.save, or name raw values .bin."
        )
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise BadValueError(f"{label} holds pickled Python objects. {_PICKLE_ADVICE}")
    return shape, fortran, dtype


def _read_npy(stream: IO[bytes], size: int, label: str, spec: TensorSpec) -> Array:
    # The header is checked first, so that a wrong or false one costs no memory.
    shape, fortran, dtype = _read_npy_header(stream, label)
    if any(length < 0 for length in shape):
        raise ValueError(f"negative shape {shape}")
    spec.fit_shape(shape, label)
    needed = stream.tell() + math.prod(shape) * dtype.itemsize
    if size < needed:
        raise BadValueError(
            f"{label} is cut off: it has {size:,} of {needed:,} bytes. Save or copy it again."
        )
    # NumPy's own read_array fails on a member of a tar, which has no file descriptor.
    array = np.frombuffer(stream.read(), dtype, math.prod(shape))
    array = array.reshape(shape, order="F" if fortran else "C")
    if array.dtype == np.dtype("V2") and spec.dtype.name == "bfloat16":
        array = array.view(spec.dtype)  # np.save has no name for bfloat16.
    return spec.fit(array, label)


def npz_names(stream: IO[bytes]) -> list[str]:
    """The names of its arrays, but for the one that np.savez makes up for a lone array."""
    with zipfile.ZipFile(stream) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    return [] if names == ["arr_0"] else names


def _read_npz(stream: IO[bytes], label: str, inputs: Sequence[TensorSpec]) -> dict[str, Array]:
    with zipfile.ZipFile(stream) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        sizes = [info.file_size for info in members.values()]
        check_unpacked_size(label, max(sizes, default=0), sum(sizes))
        if len(inputs) == 1 and list(members) == ["arr_0"]:  # np.savez(file, array)
            members = {inputs[0].name: members["arr_0"]}
        if any(spec.name not in members for spec in inputs):
            match_names(members, inputs, label)
        arrays = {}
        for spec in inputs:
            info = members[spec.name]
            with archive.open(info) as member:
                arrays[spec.name] = _read_npy(member, info.file_size, f"{label}[{spec.name}]", spec)
        return arrays


def _read_raw(stream: IO[bytes], size: int, label: str, spec: TensorSpec) -> Array:
    shape = _raw_shape(size, spec)
    needed = math.prod(shape) * spec.dtype.itemsize
    if size != needed:
        raise BadValueError(
            f"{label} has {size:,} bytes, but input '{spec.name}' is {spec.dtype} "
            f"{format_shape(shape)}, which takes {needed:,}. "
            f"Write it with array.astype('{spec.dtype}').tofile(...), or use .npy."
        )
    return np.frombuffer(stream.read(), spec.dtype).reshape(shape)


def _raw_shape(size: int, spec: TensorSpec) -> tuple[int, ...]:
    """The declared shape; the file's size settles a single dynamic dimension."""
    declared = spec.shape or ()
    fixed = [length for length in declared if isinstance(length, int)]
    if len(declared) - len(fixed) != 1 or 0 in fixed:
        return spec.static_shape()
    free = max(1, size // (math.prod(fixed) * spec.dtype.itemsize))
    return tuple(length if isinstance(length, int) else free for length in declared)
