"""Quantize with ONNX Runtime, then build and run on Qualcomm's x86 emulator of the HTP."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import onnxruntime_qnn
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config
from worker_loop import Record, read_samples, serve, simulate

WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
QUANT_TYPES = {
    "uint8": QuantType.QUInt8,
    "int8": QuantType.QInt8,
    "uint16": QuantType.QUInt16,
    "int16": QuantType.QInt16,
}


class Calibration:
    """What the quantizer asks of a data reader."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        self._samples = iter(read_samples(folder, "calibration"))
        self._names = names

    def get_next(self) -> dict[str, Any] | None:
        arrays = next(self._samples, None)
        return None if arrays is None else dict(zip(self._names, arrays, strict=True))


def quantized_model(folder: Path, request: Record) -> Path:
    source, result = folder / "model.onnx", folder / "quantized.onnx"
    if request["dtype"] == "float16":
        return (
            source  # the HTP takes a float model as it is; its emulator does not round to float16
        )
    # Per-channel int8 is for real weights. The HTP refuses a LayerNormalization with such a scale.
    has_weights = any(node.op_type in WEIGHTED_OPS for node in onnx.load(source).graph.node)
    signed = request["dtype"].startswith("int")
    config = get_qnn_qdq_config(
        source,
        Calibration(folder, request["inputs"]),
        activation_type=QUANT_TYPES[request["dtype"]],
        weight_type=QuantType.QInt8 if has_weights or signed else QuantType.QUInt8,
        per_channel=has_weights,
    )
    quantize(source, result, config)
    return result


def open_session(model: Path, *, fallback: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if fallback else "1")
    name = onnxruntime_qnn.get_ep_name()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    if not devices:
        raise SystemExit("ONNX Runtime does not offer the QNN provider.")
    backend = {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
    options.add_provider_for_devices(devices, {**backend, "offload_graph_io_quantization": "0"})
    return onnxruntime.InferenceSession(str(model), options, enable_fallback=False)


def build(folder: Path, request: Record) -> Record:
    model = quantized_model(folder, request)
    result = {"status": "npu"}
    try:
        session = open_session(model, fallback=False)
    except Exception as error:
        result = {"status": "unsupported", "message": str(error)[-400:]}
        if not any(folder.glob("input*.npz")):
            return result
        # What the user would get today: the refused nodes on the CPU.
        session = open_session(model, fallback=True)
    names = request["inputs"]
    simulate(folder, lambda arrays: session.run(None, dict(zip(names, arrays, strict=True))))
    return result


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library(
        onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path()
    )
    serve(build)
