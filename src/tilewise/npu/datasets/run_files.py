"""The input and output files of a run."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewise._errors import BadValueError
from tilewise._files import atomic_output
from tilewise.frontends.onnx.tensors import Array, TensorSpec, match_names
from tilewise.npu.datasets.sample_files import disk_file
from tilewise.npu.datasets.sample_reader import SampleReader


def input_paths(
    assignments: Sequence[str], inputs: Sequence[TensorSpec], optional: Sequence[TensorSpec]
) -> dict[str, Path]:
    """Each input's file, from NAME=FILE items. A lone file needs no name."""
    names = [spec.name for spec in inputs]
    others = [spec.name for spec in optional]
    usage = " ".join(f"--input {name}=FILE.npy" for name in names)
    if names and not assignments:
        raise BadValueError(f"The model needs its inputs. Add: {usage}")
    paths: dict[str, Path] = {}
    for assignment in assignments:
        # Names and paths may both hold "=".
        matches = [name for name in (*names, *others) if assignment.startswith(f"{name}=")]
        if not matches and ("=" not in assignment or Path(assignment).is_file()):
            # Only an .npz file can serve several inputs.
            if len(assignments) == 1 and (len(names) == 1 or assignment.lower().endswith(".npz")):
                held = disk_file(assignment, "input file").array_names() if others else []
                names += [name for name in others if name in held]
                return dict.fromkeys(names, Path(assignment))
            raise BadValueError(f"--input {assignment} names no input. Write: {usage}")
        name = max(matches, key=len, default=assignment.partition("=")[0])
        if name in paths:
            raise BadValueError(f"--input names '{name}' twice. Give it once.")
        # Shells leave the tilde in NAME=~/x.npy alone. Path.expanduser fails on an unknown user.
        paths[name] = Path(os.path.expanduser(assignment[len(name) + 1 :]))  # noqa: PTH111
    match_names((name for name in paths if name not in others), inputs, "--input")
    return paths


def read_inputs(
    paths: Mapping[str, Path], inputs: Sequence[TensorSpec], reader: SampleReader
) -> dict[str, Array]:
    """An array for each input that has a file."""
    feeds: dict[str, Array] = {}
    for spec in inputs:
        if spec.name in paths:
            feeds |= reader.read(disk_file(paths[spec.name], "input file"), [spec])
    return feeds


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Write an .npz file. It has no bfloat16, so those values are widened, exactly, to float32."""
    # np.savez takes names as keywords, so it would fail on an output named "file".
    with atomic_output(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, array in outputs.items():
            stored = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)
