"""Build with rknn-toolkit2, and read each layer's place and cost from its log."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rknn.api import RKNN
from rknn_build import BUILT, StepError, build, require
from worker_loop import read_log, read_samples, record_build, serve, simulate

if TYPE_CHECKING:
    from worker_loop import Record

# ID, op, type, place, shapes, cycles as DDR/NPU/total, kilobytes read, and Op:name.
LAYER_ROW = re.compile(
    r"\] \d+ +(\S+) +\S+ +(NPU|CPU|GPU) .*? \d+/(\d+)/\d+ +(?:\S+ +)*?(\d+) +\S+?:(.*?) *$", re.M
)
ENDS = ("InputOperator", "OutputOperator")
NO_LOWERING = re.compile(r"No lowering found for[^\n]*")
ERROR = re.compile(r"^(?:\x1b\[[\d;]*m)?E(?:\x1b\[[\d;]*m)* (.*)", re.M)
VERSION = re.compile(r"rknn-toolkit2 version: (\S+)")


def write_dataset() -> None:
    lines = []
    for index, arrays in enumerate(read_samples("calibration")):
        names = [f"sample{index}_{position}.npy" for position in range(len(arrays))]
        for position, array in enumerate(arrays):
            np.save(names[position], array)
        lines.append(" ".join(names))
    Path("dataset.txt").write_text("\n".join(lines))


def read_layers(log: str) -> Record:
    rows = LAYER_ROW.findall(log)
    layers = [(op, place, name) for op, place, _, _, name in rows if op not in ENDS]
    # The build reports success even for an op that it has no code for.
    missing = NO_LOWERING.search(log)
    if missing or not rows:
        message = missing[0] if missing else "its log has no table of layers"
        return {"message": message, "layers": layers}
    cycles, kilobytes = (sum(int(row[column]) for row in rows) for column in (2, 3))
    return {"builds": True, "layers": layers, "cycles": cycles, "bytes": 1024 * kilobytes}


def run_job(request: Record, result: Record) -> None:
    toolkit = RKNN(verbose=True)
    result["version"] = "".join(VERSION.findall(read_log())[:1])
    try:
        write_dataset()
        toolkit, result["settings"] = build(toolkit, request)
        if request["exports"]:
            require(toolkit.export_rknn(BUILT), "export_rknn")
            result["file"] = BUILT
        result.update(read_layers(read_log()))
        record_build(result)
        if request["simulate"]:
            require(toolkit.init_runtime(), "init_runtime")  # With no target: the simulator.
            simulate(
                request,
                lambda arrays: toolkit.inference(arrays, data_format=["nchw"] * len(arrays)),
            )
    except StepError as error:
        raise RuntimeError(" ".join([str(error), *ERROR.findall(read_log())[:1]])) from None
    finally:
        toolkit.release()


if __name__ == "__main__":
    serve(run_job)
