"""The part that the workers share.

These scripts run in the user's own environment for a vendor's compiler, which has no Tilewise and
may have a Python as old as 3.8. `jobs.py` writes their folders, and reads what they leave there.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from numpy.typing import NDArray

    Arrays = Sequence[NDArray[Any]]
    Record = dict[str, Any]


def read_samples(kind: str) -> Iterator[Arrays]:
    """Each sample's arrays, in the order of the model's inputs."""
    for path in sorted(Path().glob(f"{kind}*.npz")):
        with np.load(path) as arrays:
            yield list(arrays.values())


def simulate(run: Callable[[Arrays], Arrays]) -> None:
    for index, arrays in enumerate(read_samples("input")):
        np.savez(f"output{index:06}.npz", *run(arrays))


def read_log() -> str:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
    return Path("log").read_text(errors="replace")


def serve(version: str, build: Callable[[Record, Record], None]) -> None:
    """Build the job in each folder named on the command line.

    `build` fills in the result as it goes, so that a simulator's failure leaves the build's facts.
    """
    for folder in sys.argv[1:]:
        os.chdir(folder)  # The compilers leave files wherever they are.
        # They print from C++, so redirect the descriptors themselves.
        with Path("log").open("wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        result = {"version": version, "builds": False}
        try:
            build(json.loads(Path("request.json").read_text()), result)
        except Exception as error:
            text = str(error).strip() or type(error).__name__
            # rknn-toolkit2 puts a whole traceback in its message.
            result["message"] = re.split(r"\n(?=\w+(?:Error|Exception): )", text)[-1]
        read_log()
        Path("result.part").write_text(json.dumps(result))
        Path("result.part").replace("result.json")
