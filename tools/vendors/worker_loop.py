"""The part that the workers share. It runs in the vendors' environments, without Tilewise."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Sequence[NDArray[Any]]
Record = dict[str, Any]


def read_samples(folder: Path, kind: str) -> list[Arrays]:
    """Each sample's arrays, in the order of the model's inputs."""
    return [list(np.load(path).values()) for path in sorted(folder.glob(f"{kind}*.npz"))]


def simulate(folder: Path, run: Callable[[Arrays], Arrays]) -> None:
    for index, arrays in enumerate(read_samples(folder, "input")):
        np.savez(folder / f"output{index:05}.npz", *run(arrays))


def flush_log() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL(None).fflush(None)


def serve(build: Callable[[Path, Record], Record]) -> None:
    """Build the job in each folder named on the command line."""
    for folder in map(Path, sys.argv[1:]):
        # The compilers print from C++, so redirect the descriptors themselves.
        with (folder / "log").open("wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            result = build(folder, json.loads((folder / "request.json").read_text()))
        except Exception as error:
            result = {"status": "unsupported", "message": str(error).strip()[-400:]}
        flush_log()
        (folder / "result.json").write_text(json.dumps(result))
