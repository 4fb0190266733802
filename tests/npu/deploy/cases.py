"""Small models to deploy, and a check of a folder that uses nothing of Tilewise's."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from tests.frontends.onnx.graphs import parse
from tilewise.onnx import check, deploy

ROWS = "float[1, 8, 16] x"


def model_of(body, *, inputs=ROWS, outputs="float[1, 8, 16] y", constants="", opset=17):
    """It has the weights w1, w2 and w3, 16 by 16, and a table of 50 such rows, if it reads them."""
    model = parse(body, inputs=inputs, outputs=outputs, constants=constants, opset=opset)
    random = np.random.default_rng(0)
    for name, rows in {"w1": 16, "w2": 16, "w3": 16, "table": 50}.items():
        if name in body:
            weights = random.normal(0, 0.25, (rows, 16)).astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def samples_for(model, count=6, seed=0):
    """Integers are tokens, or zeros and ones for a mask. A dynamic size is 8."""
    random = np.random.default_rng(seed)

    def array(value):
        tensor = value.type.tensor_type
        shape = [size.dim_value or 8 for size in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind == "f":
            return random.normal(size=shape).astype(dtype)
        return np.asarray(random.integers(0, 2 if value.name == "mask" else 50, shape), dtype)

    return [{value.name: array(value) for value in model.graph.input} for _ in range(count)]


def run_onnx(source, tensors):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(source, options)
    results = session.run(None, {each.name: tensors[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def run_stages(folder, sample):
    """As a program on a board would, by the manifest alone."""
    tensors = dict(sample)
    for stage in json.loads((folder / "manifest.json").read_text())["stages"]:
        results = run_onnx(
            folder / stage["file"], {name: tensors[name] for name in stage["inputs"]}
        )
        assert list(results) == stage["outputs"]
        tensors |= results
    return tensors


def ops_of(folder, stage):
    return [node.op_type for node in onnx.load(folder / stage["file"]).graph.node]


def deployed(model, folder, target="rk3588", atol=1e-4, samples=None, **options):
    """The report on a folder whose stages are valid, and together give what the model gives."""
    samples = samples or samples_for(model)
    report = deploy(model, target=target, calibration=samples, directory=folder, **options)
    for stage in report.stages:
        onnx.checker.check_model(folder / stage["file"])
        if stage["device"] == "npu" and report.ok and not report.wide_tensors:
            assert check(folder / stage["file"], target=target, quantize=options.get("quantize")).ok
    got = run_stages(folder, samples[0])
    for name, wanted in run_onnx(model.SerializeToString(), samples[0]).items():
        assert (got[name].shape, got[name].dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got[name], wanted, atol=atol, rtol=0)
    return report


def devices(report):
    return " ".join(stage["device"] for stage in report.stages)


def text_model():
    return model_of(
        """words = Gather(table, ids)
        column = Unsqueeze(mask, last) hidden = Sub(one, column) gate = Cast<to = 1>(hidden)
        h = MatMul(words, w1) kept = Mul(h, gate) y = MatMul(kept, w2)""",
        inputs="int64[1, 8] ids, int64[1, 8] mask",
        constants="int64[1] last = {2}, int64 one = {1}",
    )


def model_with_math_at_its_end():
    """No NPU has this Mod, and Tilewise can compile it."""
    return model_of(
        "h = MatMul(x, w1) s = Sin(h) a = Add(s, three) y = Mod<fmod = 1>(h, a)",
        constants="float three = {9}",
    )
