"""Building small ONNX models and calling the command line, for tests."""

import contextlib
import io
import json
import tarfile
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilewise.cli import main


def node(op, inputs, outputs, **attributes):
    """`node("Add", "x c", "y")`, named "/Add" unless `name=` is given."""
    attributes.setdefault("name", f"/{op}")
    inputs, outputs = (v.split() if isinstance(v, str) else v for v in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, **attributes)


def make_model(nodes, inputs, outputs, constants=None, *, opset=17, dtype="float32", functions=()):
    """`inputs` and `outputs` map a name to a shape, or to (dtype, shape)."""

    def value_info(name, spec):
        typed = isinstance(spec, tuple) and len(spec) == 2 and not isinstance(spec[1], int | str)
        own_dtype, shape = spec if typed else (dtype, spec)
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(own_dtype))
        return helper.make_tensor_value_info(name, element_type, shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [value_info(*item) for item in inputs.items()],
        [value_info(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    opsets += [helper.make_opsetid(domain, 1) for domain in {f.domain for f in functions}]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def unary_model(op, shape=(1, 255), *, opset=17, dtype="float32", **attributes):
    """One node from `x` to `z`."""
    nodes = [node(op, "x", "z", **attributes)]
    return make_model(nodes, {"x": list(shape)}, {"z": list(shape)}, opset=opset, dtype=dtype)


def save_model(model, path):
    onnx.save(model, path)
    return path


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_tar(path, files, mode="w"):
    """`files` maps a member's name to its bytes."""
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def sin_case(folder):
    """The paths of a one-node Sin model over 0..254 and of its calibration tar."""
    model = save_model(unary_model("Sin", opset=11), folder / "sin.onnx")
    files = {f"{index}.npy": npy_bytes(np.arange(255)) for index in range(10)}
    return model, write_tar(folder / "input_data.tar", files)


@dataclass
class CliResult:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def cli(*arguments):
    """Run `tilewise ARGUMENTS` in this process."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        status = main([str(argument) for argument in arguments])
    return CliResult(status, stdout.getvalue(), stderr.getvalue())
