"""The part that the workers share.

These scripts run in the user's own environment for a vendor's compiler, which has no Tilewise and
may have a Python as old as 3.8. `jobs.py` writes their folders, and reads what they leave there.
"""

from __future__ import annotations

import ctypes
import json
import multiprocessing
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
    Build = Callable[[Record, Record], None]


def read_samples(kind: str) -> Iterator[Arrays]:
    """Each sample's arrays, in the order of the model's inputs."""
    for path in sorted(Path().glob(f"{kind}*.npz")):
        with np.load(path) as arrays:
            yield list(arrays.values())


def record_build(result: Record) -> None:
    """Keep the build's facts, since the simulator that runs next may crash or hang."""
    write_record(Path("build.json"), result)


def simulate(request: Record, run: Callable[[Arrays], Arrays]) -> None:
    """After the first sample, a state is what the last run gave."""
    states: Record = {}
    for index, arrays in enumerate(read_samples("input")):
        fed = [
            states[name].reshape(array.shape).astype(array.dtype) if name in states else array
            for name, array in zip(request["inputs"], arrays)  # noqa: B905 - Python 3.8 has no strict
        ]
        results = run(fed)
        np.savez(f"output{index:06}.npz", *results)
        for output, name in request["states"].items():
            states[name] = results[request["outputs"].index(output)]


def read_log() -> str:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
    return Path("log").read_text(errors="replace")


def serve(build: Build) -> None:
    """Build the job in each folder named on the command line.

    A compiler that crashes takes its process along, so they are built in a child: another can be
    forked at once, where importing the compiler again would take seconds. A crash counts only
    against a child's first job, since an earlier one may have damaged the heap.
    """
    waiting = [Path(name) for name in sys.argv[1:]]
    while waiting:
        child = multiprocessing.Process(target=build_all, args=(build, waiting))
        child.start()
        child.join()
        if not (waiting[0] / "result.json").exists():
            write_record(waiting[0] / "result.json", {"exit": child.exitcode})
        waiting = [folder for folder in waiting if not (folder / "result.json").exists()]


def build_all(build: Build, folders: list[Path]) -> None:
    """`build` fills in the result as it goes, so a simulator's failure leaves the build's facts."""
    for folder in folders:
        os.chdir(folder)  # The compilers leave files wherever they are.
        # They print from C++, so redirect the descriptors themselves.
        with Path("log").open("wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        result = {"version": "", "builds": False}
        try:
            build(json.loads(Path("request.json").read_text()), result)
        except Exception as error:
            # rknn-toolkit2 puts a whole traceback in its message.
            text = re.sub(r"(?s).*Traceback[^\n]*\n(?: [^\n]*\n)*", "", str(error))
            result["message"] = text.strip() or type(error).__name__
        read_log()
        write_record(folder / "result.json", result)


def write_record(path: Path, record: Record) -> None:
    path.with_suffix(".part").write_text(json.dumps(record))
    path.with_suffix(".part").replace(path)
