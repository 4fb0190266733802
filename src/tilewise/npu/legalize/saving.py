"""Writing the rewritten model, without harming the original's files."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.wrappers_pb2 import UInt64Value

from tilewise._errors import BadValueError
from tilewise._files import atomic_output, reserve_outputs
from tilewise.frontends.onnx.model_file import all_tensors

# Under 2 GiB by enough for the nodes.
_MAX_INLINE_BYTES = 1_900_000_000
# Shape inference reads only the tensors in the model's own file, so the small ones stay there.
_MIN_EXTERNAL_BYTES = 1024
# ONNX asks for offsets that can be mapped into memory.
_PAGE_BYTES = 4096
_LENGTH_DELIMITED = 2


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """As one file, or past the format's 2 GiB with the weights beside it in NAME.data.

    It takes `model` apart, which is of no use afterwards.
    """
    gc.collect()  # The graph that it was made from has cycles, and holds a copy of the weights.
    with atomic_output(path) as scratch:
        if sum(map(_stored_bytes, all_tensors(model))) < _MAX_INLINE_BYTES:
            with scratch.open("wb") as file:
                file.writelines(_pieces(model))
            return
        if path.exists() and not path.is_file():
            raise BadValueError(
                f"The weights need a file of their own beside {path}, which is a pipe or a device. "
                "Name a regular file."
            )
        weights = path.resolve().with_name(f"{scratch.name}.data")
        reserve_outputs(weights)
        with atomic_output(weights) as scratch_weights:
            with scratch_weights.open("wb") as file:
                _move_weights(model, file, weights.name)
            scratch.write_bytes(model.SerializeToString())


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    """Protobuf finds a message's size by encoding it, which fails past 2 GiB."""
    return len(tensor.raw_data) if tensor.HasField("raw_data") else int(tensor.ByteSize())


def _move_weights(model: onnx.ModelProto, file: BinaryIO, location: str) -> None:
    """onnx's own saver would append to an older file, and onnx-ir's leaves Constant nodes in."""
    for tensor in all_tensors(model):
        if len(data := tensor.raw_data) >= _MIN_EXTERNAL_BYTES:
            file.write(bytes(-file.tell() % _PAGE_BYTES))
            entries = {"location": location, "offset": file.tell(), "length": len(data)}
            file.write(data)
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))


def _pieces(model: onnx.ModelProto) -> Iterator[bytes]:
    """The file, one weight at a time. Serializing it whole would take twice its size in memory."""
    graph, tensors = model.graph, list(model.graph.initializer)
    graph.ClearField("initializer")
    model.ClearField("graph")
    sizes = [tensor.ByteSize() for tensor in tensors]
    headers = [_header(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, size) for size in sizes]
    yield model.SerializeToString()
    graph_size = graph.ByteSize() + sum(map(len, headers)) + sum(sizes)
    yield _header(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph_size)
    yield graph.SerializeToString()
    for header, tensor in zip(headers, tensors, strict=True):
        yield header
        yield tensor.SerializeToString()


def _header(field: int, size: int) -> bytes:
    """What protobuf writes before a nested message: its field's tag, and its size as a varint."""
    varint: bytes = UInt64Value(value=size).SerializeToString()[1:]
    return bytes([field << 3 | _LENGTH_DELIMITED]) + varint
