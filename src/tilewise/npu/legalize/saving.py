"""Writing the rewritten model, without harming the original's files."""

import gc
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.wrappers_pb2 import UInt64Value

from tilewise._files import AnyPath, atomic_output, check_output
from tilewise.onnx.model_file import ModelSource, all_tensors, read_model

# Under 2 GiB by enough for the nodes.
_MAX_INLINE_BYTES = 1_900_000_000
_LENGTH_DELIMITED = 2


def check_outputs(outputs: list[Path], source: ModelSource, *others: AnyPath | None) -> None:
    """Refuse to write over the model, its external data, another input, or one output twice."""
    inputs = list(others)
    if not isinstance(source, onnx.ModelProto):
        inputs.append(source)
        if any(path.exists() for path in outputs):
            inputs += [Path(source).parent / name for name in _data_files(source)]
    for path in outputs:
        check_output(path, *inputs)


def save_model(model: onnx.ModelProto, path: Path, source: ModelSource) -> None:
    """As one file, or past the format's 2 GiB with the weights beside it in NAME.data.

    It takes `model` apart, which is of no use afterwards.
    """
    gc.collect()  # The graph that it was made from has cycles, and holds a copy of the weights.
    weight_bytes = sum(tensor.ByteSize() for tensor in all_tensors(model))
    with atomic_output(path) as scratch:
        if weight_bytes < _MAX_INLINE_BYTES:
            with scratch.open("wb") as file:
                file.writelines(_pieces(model))
            return
        weights = path.resolve().with_name(f"{scratch.name}.data")
        check_outputs([weights], source)
        ir.save(ir.from_proto(model), scratch, format="protobuf", external_data=weights.name)
        scratch.with_name(weights.name).replace(weights)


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


def _data_files(source: AnyPath) -> set[str]:
    read_model(source, weights=False)  # for its clear errors
    model = onnx.load(source, format="protobuf", load_external_data=False)
    entries = (entry for tensor in all_tensors(model) for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}
