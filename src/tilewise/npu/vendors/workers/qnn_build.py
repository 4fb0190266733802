"""Build model.onnx for Qualcomm's HTP, as settings.json says, with onnxruntime-qnn and no chip.

    python build.py

The model, the settings and dataset.txt lie beside this script, and model_ctx.onnx is written there.
It holds the compiled context, for ONNX Runtime's QNN provider to load on the board.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime
import onnxruntime_qnn
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import (
    get_qnn_qdq_config,
    qnn_preprocess_model,
)

if TYPE_CHECKING:
    from collections.abc import Iterator

    Record = dict[str, Any]

BUILT = "model_ctx.onnx"
QUANT_TYPES = {
    "uint8": QuantType.QUInt8,
    "int8": QuantType.QInt8,
    "uint16": QuantType.QUInt16,
    "int16": QuantType.QInt16,
}
FUSIONS = ["Level1_RuleBasedTransformer", "GeluFusionL1", "LayerNormFusionL1", "MatMulAddFusion"]
# These would merge a wide tensor with its narrow twin.
MERGERS = ["ConstantSharing", "CommonSubexpressionElimination"]
FIRST_OPSET_PER_CHANNEL = 13


class Calibration:
    """What the quantizer asks of a data reader."""

    def __init__(self, names: list[str], samples: Iterator[Any]) -> None:
        self._samples = samples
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


def prepared_model(settings: Record, samples: Iterator[Any]) -> str:
    """The HTP takes a float model as it is, and computes it in float16."""
    model = "model.onnx"
    if settings["preprocess"] and qnn_preprocess_model(model, "fused.onnx", fuse_layernorm=True):
        model = "fused.onnx"
    if not settings["quantize"]:
        return model
    if settings["has_constants"]:
        model = folded(model, bool(settings["mix"]))
    # With no real weights, a norm's scale is best stored like the activations.
    unsigned = not settings["has_weights"] and settings["dtype"].startswith("u")
    config = get_qnn_qdq_config(
        model,
        Calibration(settings["inputs"], samples),
        activation_type=QUANT_TYPES[settings["dtype"]],
        weight_type=QUANT_TYPES["uint8" if unsigned else settings["weights"]],
        per_channel=settings["has_weights"] and settings["per_channel"],
        init_overrides=overrides_of(settings["mix"]),
        add_qtype_converts=False,
    )
    if settings["opset"] < FIRST_OPSET_PER_CHANNEL:
        # ONNX Runtime's own Q and DQ have an axis at any opset, so no node has to be converted.
        config.extra_options["UseQDQContribOps"] = True
    quantize(model, "quantized.onnx", config)
    return "quantized.onnx"


def open_session(model: str, soc_model: str, tracing: Record) -> Any:
    """Compile the model for the emulator, and write its context."""
    load_provider()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("ep.context_enable", "1")
    options.add_session_config_entry("ep.context_embed_mode", "1")
    options.add_session_config_entry("ep.context_file_path", str(Path(BUILT).absolute()))
    name = onnxruntime_qnn.get_ep_name()
    # The emulator is offered as a CPU. A real HTP would be an NPU.
    emulators = [
        device
        for device in onnxruntime.get_ep_devices()
        if device.ep_name == name and device.device.type == onnxruntime.OrtHardwareDeviceType.CPU
    ]
    if not emulators:
        raise RuntimeError("ONNX Runtime offers no emulator of the HTP here. Use x86-64 Linux.")
    provider = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "offload_graph_io_quantization": "0",
        "soc_model": soc_model or "0",  # 0 is the emulator's own default.
    }
    options.add_provider_for_devices(emulators, {**provider, **tracing})
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


@functools.lru_cache(None)
def load_provider() -> None:
    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library(
        onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path()
    )


def main() -> None:
    folder = Path(__file__).resolve().parent
    settings = json.loads((folder / "settings.json").read_text())
    lines = (folder / "dataset.txt").read_text().splitlines()
    samples = ([np.load(folder / name) for name in line.split()] for line in lines)
    with tempfile.TemporaryDirectory() as scratch:  # The tools leave files wherever they run.
        os.chdir(shutil.copytree(folder, Path(scratch, "stage"), ignore=lambda *_: [BUILT]))
        session = open_session(prepared_model(settings, samples), settings["platform"], {})
        for part in session.get_provider_graph_assignment_info():
            place = "NPU" if part.ep_name == onnxruntime_qnn.get_ep_name() else "CPU"
            for node in part.get_nodes():
                print(place, node.op_type, ascii(node.name))
        shutil.copyfile(BUILT, folder / BUILT)
        os.chdir(folder)
    print("Wrote", BUILT)


if __name__ == "__main__":
    main()
