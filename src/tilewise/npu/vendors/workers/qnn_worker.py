"""Quantize with ONNX Runtime, then build and run on Qualcomm's x86 emulator of the HTP."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime
import onnxruntime_qnn
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import (
    get_qnn_qdq_config,
    qnn_preprocess_model,
)
from worker_loop import read_samples, record_build, serve, simulate

if TYPE_CHECKING:
    from worker_loop import Record

QUANT_TYPES = {
    "uint8": QuantType.QUInt8,
    "int8": QuantType.QInt8,
    "uint16": QuantType.QUInt16,
    "int16": QuantType.QInt16,
}
QUANTIZATION_OPS = ("QuantizeLinear", "DequantizeLinear")
FUSIONS = ["Level1_RuleBasedTransformer", "GeluFusionL1", "LayerNormFusionL1", "MatMulAddFusion"]
# These would merge a wide tensor with its narrow twin.
MERGERS = ["ConstantSharing", "CommonSubexpressionElimination"]
FIRST_OPSET_PER_CHANNEL = 13
DRAM_BYTES = re.compile(rb'"dram_(?:read|write)": (\d+)')


class Calibration:
    """What the quantizer asks of a data reader."""

    def __init__(self, names: list[str]) -> None:
        self._samples = read_samples("calibration")
        self._names = names

    def get_next(self) -> dict[str, Any] | None:
        arrays = next(self._samples, None)
        return None if arrays is None else by_name(self._names, arrays)


def by_name(names: list[str], arrays: Any) -> dict[str, Any]:
    return {name: arrays[index] for index, name in enumerate(names)}


def folded(model: str, is_mixed: bool) -> str:
    """The quantizer would take a computed constant, even a Resize's scales, for an activation."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = "folded.onnx"
    disabled = FUSIONS + MERGERS * is_mixed
    onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], disabled_optimizers=disabled
    )
    return "folded.onnx"


def overrides_of(mix: Record) -> Record:
    """From their JSON, which has names for types and lists for sets."""

    def entry(given: Record) -> Record:
        own = {"quant_type": QuantType[given["quant_type"]]}
        if "recv_nodes" in given:
            own["recv_nodes"] = set(given["recv_nodes"])
        if "convert" in given:
            own["convert"] = entry(given["convert"])
        return own

    return {name: [entry(given)] for name, (given,) in mix.get("init_overrides", {}).items()}


def prepared_model(request: Record) -> str:
    """The HTP takes a float model as it is, and computes it in float16."""
    model = "model.onnx"
    if request["preprocess"] and qnn_preprocess_model(model, "fused.onnx", fuse_layernorm=True):
        model = "fused.onnx"
    if not request["quantize"]:
        return model
    if request["has_constants"]:
        model = folded(model, bool(request["mix"]))
    # With no real weights, a norm's scale is best stored like the activations.
    unsigned = not request["has_weights"] and request["dtype"].startswith("u")
    config = get_qnn_qdq_config(
        model,
        Calibration(request["inputs"]),
        activation_type=QUANT_TYPES[request["dtype"]],
        weight_type=QUANT_TYPES["uint8" if unsigned else request["weights"]],
        per_channel=request["has_weights"] and request["per_channel"],
        init_overrides=overrides_of(request["mix"]),
        add_qtype_converts=False,
    )
    if request["opset"] < FIRST_OPSET_PER_CHANNEL:
        # ONNX Runtime's own Q and DQ have an axis at any opset, so no node has to be converted.
        config.extra_options["UseQDQContribOps"] = True
    quantize(model, "quantized.onnx", config)
    return "quantized.onnx"


def open_session(model: str, soc_model: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # With these two, the compiler writes out each partition's memory traffic.
    options.add_session_config_entry("ep.context_enable", "1")
    tracing = {"profiling_level": "optrace", "profiling_file_path": "profile.csv"}
    name = onnxruntime_qnn.get_ep_name()
    # The emulator is offered as a CPU. A real HTP would be an NPU.
    emulators = [
        device
        for device in onnxruntime.get_ep_devices()
        if device.ep_name == name and device.device.type == onnxruntime.OrtHardwareDeviceType.CPU
    ]
    if not emulators:
        raise RuntimeError("ONNX Runtime offers no emulator of the HTP here. Use x86-64 Linux.")
    settings = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",
        "soc_model": soc_model or "0",  # 0 is the emulator's own default.
    }
    options.add_provider_for_devices(emulators, {**settings, **tracing})
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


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


@functools.lru_cache(None)
def load_provider() -> None:
    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library(
        onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path()
    )


def build(request: Record, result: Record) -> None:
    result["version"] = onnxruntime_qnn.__version__
    load_provider()
    session = open_session(prepared_model(request), request["platform"])
    result.update(read_layers(session))
    record_build(result)
    simulate(request, lambda arrays: session.run(None, by_name(request["inputs"], arrays)))


if __name__ == "__main__":
    serve(build)
