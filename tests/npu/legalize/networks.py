"""Small networks in ONNX's text syntax, with weights from NumPy."""

import re

import numpy as np
import onnx

from tests.frontends.onnx.graphs import parse
from tests.ort_judge import run
from tools.judge_cases import snr


def network(body, inputs, outputs="float[] y", constants="", opset=17, **arrays):
    model = parse(body, inputs=inputs, outputs=outputs, constants=constants, opset=opset)
    for name, array in arrays.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    kept = [tensor for tensor in model.graph.initializer if re.search(rf"\b{tensor.name}\b", body)]
    model.graph.ClearField("initializer")
    model.graph.initializer.extend(kept)
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def samples_of(*shape, count=3, seed=1):
    return [{"x": x} for x in normal(count, *shape, seed=seed)]


def snr_on(samples, original, other):
    with np.errstate(divide="ignore"):
        return snr(
            *(np.array([run(model, **each) for each in samples]) for model in (original, other))
        )
