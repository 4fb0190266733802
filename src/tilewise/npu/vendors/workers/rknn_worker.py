"""Build with rknn-toolkit2, and read each layer's place and cost from its log."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rknn.api import RKNN
from rknn_mix import HYBRID_FILES, write_mix
from worker_loop import read_log, read_samples, record_build, serve, simulate

if TYPE_CHECKING:
    from worker_loop import Record

# float16 is built with quantization off.
QUANTIZED_DTYPES = {"int8": "w8a8", "int16": "w16a16i_dfp", "float16": "w8a8"}
# ID, op, type, place, shapes, cycles as DDR/NPU/total, kilobytes read, and Op:name.
LAYER_ROW = re.compile(
    r"\] \d+ +(\S+) +\S+ +(NPU|CPU|GPU) .*? \d+/(\d+)/\d+ +(?:\S+ +)*?(\d+) +\S+?:(.*?) *$", re.M
)
ENDS = ("InputOperator", "OutputOperator")
NO_LOWERING = re.compile(r"No lowering found for[^\n]*")
ERROR = re.compile(r"^(?:\x1b\[[\d;]*m)?E(?:\x1b\[[\d;]*m)* (.*)", re.M)
VERSION = re.compile(r"rknn-toolkit2 version: (\S+)")


def write_dataset() -> str:
    lines = []
    for index, arrays in enumerate(read_samples("calibration")):
        names = [f"sample{index}_{position}.npy" for position in range(len(arrays))]
        for position, array in enumerate(arrays):
            np.save(names[position], array)
        lines.append(" ".join(names))
    Path("dataset.txt").write_text("\n".join(lines))
    return "dataset.txt"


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


def require(status: int, step: str) -> None:
    if status != 0:
        raise RuntimeError(" ".join([f"{step} failed.", *ERROR.findall(read_log())[:1]]))


def build(request: Record, result: Record) -> None:
    toolkit = RKNN(verbose=True)
    result["version"] = "".join(VERSION.findall(read_log())[:1])
    try:
        dtype = QUANTIZED_DTYPES.get(request["dtype"], request["dtype"])
        toolkit.config(target_platform=request["platform"], quantized_dtype=dtype)
        require(toolkit.load_onnx("model.onnx"), "load_onnx")
        if request["mix"]:
            require(toolkit.hybrid_quantization_step1(dataset=write_dataset()), "hybrid step 1")
            result["settings"] = write_mix(request["mix"]["custom_quantize_layers"])
            toolkit.release()
            toolkit = RKNN(verbose=True)  # The second step needs one that holds no model.
            require(toolkit.hybrid_quantization_step2(*HYBRID_FILES), "hybrid step 2")
        else:
            require(toolkit.build(request["quantize"], dataset=write_dataset()), "build")
        result.update(read_layers(read_log()))
        record_build(result)
        if request["simulate"]:
            require(toolkit.init_runtime(), "init_runtime")  # With no target: the simulator.
            simulate(
                request,
                lambda arrays: toolkit.inference(arrays, data_format=["nchw"] * len(arrays)),
            )
    finally:
        toolkit.release()


if __name__ == "__main__":
    serve(build)
