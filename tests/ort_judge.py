"""onnxruntime as the judge of rewrites: run a model in float, or quantized by its own quantizer."""

import logging
import tempfile
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize, quantize_static
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

_TYPES = {
    "uint8": QuantType.QUInt8,
    "int8": QuantType.QInt8,
    "uint16": QuantType.QUInt16,
    "int16": QuantType.QInt16,
}


class _Reader(CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def run(model, **inputs):
    """The first output, with no node fused or otherwise changed."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def quantized(model, samples, dtype="uint8", *, fused=True):
    """Every tensor quantized by min-max, with per-channel int8 weights.

    The quantizer folds a Clip into the node before it, unless it is told not to.
    """
    with _files(model) as (source, result):
        quantize_static(
            source,
            result,
            _Reader(samples),
            op_types_to_quantize=sorted({node.op_type for node in model.graph.node}),
            per_channel=True,
            activation_type=_TYPES[dtype],
            extra_options={"UseQDQContribOps": True} if fused else _unfused(model, samples),
        )
        return onnx.load(result)


def quantized_for_qnn(model, samples, dtype="uint8", weights="int8", **settings):
    """By onnxruntime's own configuration for Qualcomm's HTP."""
    with _files(model) as (source, result):
        config = get_qnn_qdq_config(
            source,
            _Reader(samples),
            activation_type=_TYPES[dtype],
            weight_type=_TYPES[weights],
            per_channel=weights == "int8",
            **settings,
        )
        quantize(source, result, config)
        return onnx.load(result)


@contextmanager
def _files(model):
    """The paths of the model and of its quantized copy, with the quantizer's logging off."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "float.onnx"))
        logging.disable(logging.WARNING)
        try:
            yield Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        finally:
            logging.disable(logging.NOTSET)


def _unfused(model, samples):
    """Options that keep each Clip, and pin its input to its own range and not the Clip's."""
    overrides = {}
    for name in {node.input[0] for node in model.graph.node if node.op_type == "Clip"}:
        probe = onnx.ModelProto()
        probe.CopyFrom(model)
        probe.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info(name))
        values = [run(probe, **sample) for sample in samples]
        low, high = min(v.min() for v in values), max(v.max() for v in values)
        overrides[name] = [{"rmin": low, "rmax": high}]
    return {
        "UseQDQContribOps": True,
        "QDQKeepRemovableActivations": True,
        "TensorQuantOverrides": overrides,
    }


def ops(model):
    return [node.op_type for node in model.graph.node]
