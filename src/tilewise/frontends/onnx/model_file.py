"""Reading a model's file and its external data, with an error that names what is wrong."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from tilewise._errors import BadTypeError, BadValueError
from tilewise._files import AnyPath, protect, require_file

ModelSource: TypeAlias = AnyPath | onnx.ModelProto
InputShapes: TypeAlias = Mapping[str, Sequence[int]]

_MAX_PROTOBUF_BYTES = 2**31
# Exponents, axes and shapes are needed even when the weights are not.
_SMALL_TENSOR_ELEMENTS = 1024


def read_model(source: ModelSource, *, weights: bool = True) -> onnx.ModelProto:
    """Return a model that the caller owns and may change.

    With `weights=False`, large external tensors stay on disk, and their files need not exist.
    """
    if isinstance(source, onnx.ModelProto):
        _check_whole(source, "The model")
        model = onnx.ModelProto()
        model.CopyFrom(source)
        folder = None
    elif isinstance(source, str | os.PathLike):
        model = _parse(require_file(source, "model"))
        folder = Path(source).parent
    else:
        raise BadTypeError(f"A model is a path or an onnx.ModelProto, not {type(source).__name__}.")
    for tensor in filter(external_data_helper.uses_external_data, all_tensors(model)):
        if folder is not None:
            protect(folder / _location(tensor))
        if weights:
            _load_tensor(tensor, folder)
        elif math.prod(tensor.dims) <= _SMALL_TENSOR_ELEMENTS:
            with suppress(BadValueError):  # Without weights, an absent value is merely unknown.
                _load_tensor(tensor, folder)
    return model


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and tensor attribute, in subgraphs and local functions too."""
    for body in _bodies(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _bodies(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        yield (body := pending.pop())
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _parse(path: Path) -> onnx.ModelProto:
    if path.stat().st_size >= _MAX_PROTOBUF_BYTES:
        raise BadValueError(
            f"The model {path} is over 2 GiB, the limit of an ONNX file. "
            "Save it with its weights as external data."
        )
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise BadValueError(
            f"The model {path} is cut off or is not an ONNX file. Export or download it again."
        ) from None
    _check_whole(model, f"The model {path}")
    return model


def _check_whole(model: onnx.ModelProto, label: str) -> None:
    # A file that is cut between two fields still parses; the opsets come after the graph.
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise BadValueError(
            f"{label} has no {missing}: it is cut off or is not an ONNX model. "
            "Export or download it again."
        )
    for name in _names(model):
        # Protobuf hands over a name that is not UTF-8 as bytes.
        if not isinstance(name, str):
            raise BadValueError(
                f"{label} is damaged: the name {name!r} is not UTF-8. Export or download it again."
            )


def _names(model: onnx.ModelProto) -> Iterator[object]:
    for info in (*model.graph.input, *model.graph.output):
        yield info.name
        yield from (dim.dim_param for dim in info.type.tensor_type.shape.dim)
    for node in (node for body in _bodies(model) for node in body.node):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)


def _location(tensor: onnx.TensorProto) -> str:
    return os.fsdecode(
        {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    )


def _load_tensor(tensor: onnx.TensorProto, folder: Path | None) -> None:
    location = _location(tensor)
    if folder is None:
        raise BadValueError(
            f"The values of '{tensor.name}' are in the external file {location}, which a "
            "ModelProto can't locate. Pass the model's path instead."
        )
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (onnx.checker.ValidationError, OSError, RuntimeError, TypeError, ValueError) as error:
        if not Path(location).is_absolute() and ".." not in Path(location).parts:
            require_file(folder / location, "model's external data")
        raise BadValueError(
            f"Can't read '{tensor.name}' from the external data {location}: {error}\n"
            "Put a whole copy of that file, not a link, beside the model."
        ) from None
