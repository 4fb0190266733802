"""Writing the rewritten model, without harming the original's files."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from tilewise._files import AnyPath, atomic_output, check_output
from tilewise.onnx.model_file import ModelSource, all_tensors, read_model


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
    """As one file, or past the format's 2 GiB with the weights beside it in NAME.data."""
    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError):
        content = b""
    with atomic_output(path) as scratch:
        if 0 < len(content) <= onnx.checker.MAXIMUM_PROTOBUF:
            scratch.write_bytes(content)
            return
        del content
        weights = path.resolve().with_name(f"{scratch.name}.data")
        check_outputs([weights], source)
        ir.save(ir.from_proto(model), scratch, format="protobuf", external_data=weights.name)
        scratch.with_name(weights.name).replace(weights)


def _data_files(source: AnyPath) -> set[str]:
    read_model(source, weights=False)  # for its clear errors
    model = onnx.load(source, format="protobuf", load_external_data=False)
    entries = (entry for tensor in all_tensors(model) for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}
