"""`manifest.json`, which says what a deployed folder holds. Later releases read every format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NotRequired, TypedDict

import numpy as np
import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise._files import read_text
from tilewise.frontends.onnx.tensors import TensorSpec
from tilewise.npu.graph.values import sizes_of

NAME, FORMAT = "manifest.json", 1


class StageEntry(TypedDict):
    """Paths are relative to the folder, with forward slashes."""

    device: str
    file: str
    inputs: list[str]
    outputs: list[str]
    calibration: NotRequired[str]
    script: NotRequired[str]
    config: NotRequired[str]
    built: NotRequired[str]
    object: NotRequired[str]
    header: NotRequired[str]
    reasons: NotRequired[list[str]]


@dataclass(frozen=True)
class Manifest:
    """What running a folder, or replacing it, has to know."""

    folder: Path
    inputs: list[TensorSpec]
    outputs: list[str]
    stages: list[StageEntry]
    # The SHA-256 of each file that deploy wrote, or None for one that a build script writes.
    files: Mapping[str, str | None]
    ok: bool

    def path(self, name: str) -> Path:
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or "\\" in name or ":" in name:
            raise BadValueError(
                f"{self.folder / NAME} names {name}, which is outside its folder. Deploy again."
            )
        return self.folder / relative


def tensor_entry(value: ir.Value) -> dict[str, Any]:
    """What is not known, such as a size that depends on the data, is null."""
    dtype = value.type.dtype.numpy().name if isinstance(value.type, ir.TensorType) else None
    shape = None if value.shape is None else sizes_of(value)
    return {"name": value.name, "dtype": dtype, "shape": shape}


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.exists():
        raise BadValueError(
            f"The folder {folder} has no {NAME}. Name a folder that tilewise deploy wrote."
        )
    text = read_text(path, "manifest")
    try:
        record = json.loads(text)
        if type(record["format"]) is int and record["format"] > FORMAT:
            raise UnsupportedError(
                f"{path} has format {record['format']}, and this Tilewise reads up to {FORMAT}. "
                "Upgrade Tilewise."
            )
        if record["format"] != FORMAT:
            raise ValueError("format")
        inputs = [
            TensorSpec(each["name"], np.dtype(each["dtype"]), tuple(each["shape"]))
            for each in record["inputs"]
        ]
        outputs = [each["name"] for each in record["outputs"]]
        known = {spec.name for spec in inputs}
        for stage in record["stages"]:
            if not (isinstance(stage["file"], str) and known.issuperset(stage["inputs"])):
                raise ValueError("stages")
            known.update(stage["outputs"])
        if not known.issuperset(outputs):
            raise ValueError("outputs")
        files = dict(record["files"])
        return Manifest(folder, inputs, outputs, record["stages"], files, bool(record["ok"]))
    except UnsupportedError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise BadValueError(
            f"{path} is damaged, or was not written by tilewise deploy (at {error}). Deploy again."
        ) from None
