"""Build with rknn-toolkit2, and read each layer's place from its log."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
from rknn.api import RKNN
from worker_loop import Arrays, Record, flush_log, read_samples, serve, simulate

QUANTIZED_DTYPES = {"int8": "w8a8", "int16": "w16a16i_dfp", "float16": "w8a8"}
LAYER_ROW = re.compile(r"\] \d+ +(\S+) +\S+ +(NPU|CPU|GPU) .* (\S+) *$", re.MULTILINE)
NO_LOWERING = re.compile(r"No lowering found for[^\n]*")


def write_dataset(folder: Path) -> Path:
    lines = []
    for index, arrays in enumerate(read_samples(folder, "calibration")):
        paths = [folder / f"sample{index}_{position}.npy" for position in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            np.save(path, array)
        lines.append(" ".join(map(str, paths)))
    dataset = folder / "dataset.txt"
    dataset.write_text("\n".join(lines))
    return dataset


def read_placement(log: str) -> Record:
    ends = ("InputOperator", "OutputOperator")
    rows = LAYER_ROW.findall(log)
    layers = [row for row in rows if row[0] not in ends]
    # The build reports success even for an op that it has no code for.
    if missing := NO_LOWERING.search(log):
        return {"status": "unsupported", "message": missing[0], "layers": layers}
    if not rows:
        return {"status": "unsupported", "message": "the log has no table of layers"}
    on_cpu = [op for op, place, _ in layers if place != "NPU"]
    return {"status": "cpu" if on_cpu else "npu", "message": " ".join(on_cpu), "layers": layers}


def build(folder: Path, request: Record) -> Record:
    toolkit = RKNN(verbose=True)

    def run(arrays: Arrays) -> Arrays:
        outputs: Arrays = toolkit.inference(list(arrays), data_format=["nchw"] * len(arrays))
        return outputs

    try:
        dtype = request["dtype"]
        toolkit.config(target_platform=request["target"], quantized_dtype=QUANTIZED_DTYPES[dtype])
        if toolkit.load_onnx(str(folder / "model.onnx")) != 0:
            return {"status": "unsupported", "message": "load_onnx failed"}
        if toolkit.build(dtype != "float16", dataset=str(write_dataset(folder))) != 0:
            return {"status": "unsupported", "message": "build failed"}
        flush_log()
        result = read_placement((folder / "log").read_text(errors="replace"))
        if any(folder.glob("input*.npz")):
            toolkit.init_runtime()  # with no target, this is the simulator
            simulate(folder, run)
        return result
    finally:
        toolkit.release()


if __name__ == "__main__":
    serve(build)
