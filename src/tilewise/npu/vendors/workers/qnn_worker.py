"""Quantize with ONNX Runtime, then build and run on Qualcomm's x86 emulator of the HTP."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime_qnn
from qnn_build import BUILT, by_name, open_session, prepared_model
from worker_loop import read_samples, record_build, serve, simulate

if TYPE_CHECKING:
    from worker_loop import Record

QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")
DRAM_BYTES = re.compile(rb'"dram_(?:read|write)": (\d+)')
# With these, the compiler writes out each partition's memory traffic.
TRACING = {"profiling_level": "optrace", "profiling_file_path": "profile.csv"}


def read_layers(session: Any) -> Record:
    layers, partitions = [], 0
    for part in session.get_provider_graph_assignment_info():
        place = "NPU" if part.ep_name == onnxruntime_qnn.get_ep_name() else "CPU"
        partitions += place == "NPU"
        layers += [(node.op_type, place, node.name) for node in part.get_nodes()]
    # Conversions follow a refused node to the CPU. They count only where they are there alone.
    ops = [layer for layer in layers if layer[0] not in QUANTIZATION_OPS]
    layers = ops if any(place == "CPU" for _, place, _ in ops) else layers
    traces = [path.read_bytes() for path in Path().glob("*_schematic.bin")]
    traffic = sum(int(count) for trace in traces for count in DRAM_BYTES.findall(trace))
    return {"builds": True, "layers": layers, "partitions": partitions, "bytes": traffic}


def run_job(request: Record, result: Record) -> None:
    result["version"] = onnxruntime_qnn.__version__
    model = prepared_model(request, read_samples("calibration"))
    # A context that goes to the board is built as its script builds it, with no tracing.
    session = open_session(model, request["platform"], {} if request["exports"] else TRACING)
    if request["exports"] and Path(BUILT).exists():
        result["file"] = BUILT
    result.update(read_layers(session))
    record_build(result)
    simulate(request, lambda arrays: session.run(None, by_name(request["inputs"], arrays)))


if __name__ == "__main__":
    serve(run_job)
