"""Reading a model from a path or a proto, with clear errors and fixed input shapes."""

import graphlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from tilewise._errors import BadTypeError, BadValueError
from tilewise._files import AnyPath, require_file
from tilewise.onnx.tensors import TensorSpec, format_shape

ModelSource: TypeAlias = AnyPath | onnx.ModelProto
InputShapes: TypeAlias = Mapping[str, Sequence[int]]

DEFAULT_DOMAINS = ("", "ai.onnx")
MAX_MODEL_NODES = 1_000_000

_MAX_PROTOBUF_BYTES = 2**31
# Exponents, axes and shapes are needed even when the weights are not.
_SMALL_TENSOR_ELEMENTS = 1024


def read_model(
    source: ModelSource, *, input_shape: InputShapes | None = None, weights: bool = True
) -> onnx.ModelProto:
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
    _load_external_data(model, folder, weights)
    if input_shape:
        _fix_input_shapes(model, input_shape)
    return model


def model_inputs(model: onnx.ModelProto) -> list[TensorSpec]:
    """The inputs that a caller must give. Old exporters list the weights as inputs too."""
    return [TensorSpec.from_value_info(info) for info in _true_inputs(model)]


def default_opset(model: onnx.ModelProto) -> int:
    """The version of the standard operator set."""
    for opset in model.opset_import:
        if opset.domain in DEFAULT_DOMAINS:
            return int(opset.version)
    raise BadValueError("The model names no version of the ONNX operator set. Export it again.")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs in a node's attributes, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and tensor attribute, in subgraphs and local functions too."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        body = pending.pop()
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        for node in body.node:
            pending.extend(subgraphs(node))
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                yield from attribute.tensors


def inlined_size(model: onnx.ModelProto) -> int:
    """The node count once local functions are inlined, which can double at each level of calls."""
    bodies = {(f.domain, f.name, f.overload): list(_callees(f.node)) for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for name in graphlib.TopologicalSorter(bodies).static_order():
            sizes[name] = sum(sizes[callee] for callee in bodies.get(name, ())) or 1
    except graphlib.CycleError as error:
        raise BadValueError(
            f"The model's local function {error.args[1][0][1]} calls itself. Export it again."
        ) from None
    return sum(sizes.get(callee, 1) for callee in _callees(model.graph.node))


def _callees(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[str, str, str]]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for graph in subgraphs(node):
            yield from _callees(graph.node)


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
    if len(model.graph.node) > MAX_MODEL_NODES:
        raise BadValueError(
            f"{label} has {len(model.graph.node):,} nodes, over the limit of "
            f"{MAX_MODEL_NODES:,}. Split it with onnx.utils.extract_model."
        )
    for name in _names(model.graph):
        # Protobuf hands over a name that is not UTF-8 as bytes.
        if not isinstance(name, str):
            raise BadValueError(
                f"{label} is damaged: the name {name!r} is not UTF-8. Export or download it again."
            )


def _names(graph: onnx.GraphProto) -> Iterator[object]:
    for info in (*graph.input, *graph.output):
        yield info.name
        yield from (dim.dim_param for dim in info.type.tensor_type.shape.dim)
    for node in graph.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)


def _load_external_data(model: onnx.ModelProto, folder: Path | None, weights: bool) -> None:
    for tensor in all_tensors(model):
        if not external_data_helper.uses_external_data(tensor):
            continue
        if weights:
            _load_tensor(tensor, folder)
        elif math.prod(tensor.dims) <= _SMALL_TENSOR_ELEMENTS:
            try:
                _load_tensor(tensor, folder)
            except BadValueError:
                continue  # Without weights, an absent value is merely unknown.


def _load_tensor(tensor: onnx.TensorProto, folder: Path | None) -> None:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    if folder is None:
        raise BadValueError(
            f"The values of '{tensor.name}' are in the external file {location}, which a "
            "ModelProto can't locate. Pass the model's path instead."
        )
    try:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        if (folder / location).resolve().is_relative_to(folder.resolve()):
            require_file(folder / location, "model's external data")
        raise BadValueError(
            f"Can't read '{tensor.name}' from the external data {location}: {error}\n"
            "Put a whole copy of that file, not a link, beside the model."
        ) from None


def _true_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in constants]


def _fix_input_shapes(model: onnx.ModelProto, shapes: InputShapes) -> None:
    inputs = {info.name: info for info in _true_inputs(model)}
    named_sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise BadValueError(
                f"The input shape names '{name}', which is not an input. "
                f"The model's inputs are: {', '.join(inputs) or 'none'}."
            )
        spec = TensorSpec.from_value_info(inputs[name])
        _check_override(spec, shape)
        for declared, size in zip(spec.shape or (), shape, strict=False):
            if isinstance(declared, str):
                named_sizes[declared] = size
        fixed = onnx.TensorShapeProto(dim=[{"dim_value": size} for size in shape])
        inputs[name].type.tensor_type.shape.CopyFrom(fixed)
    # Dimensions of one name are equal throughout a model.
    for info in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in named_sizes and dim.dim_param != "?":
                dim.dim_value = named_sizes[dim.dim_param]


def _check_override(spec: TensorSpec, shape: Sequence[int]) -> None:
    if not isinstance(shape, Sequence) or not all(
        isinstance(size, int) and 0 < size < 2**63 for size in shape
    ):
        raise BadValueError(
            f"The shape {shape!r} for input '{spec.name}' must be positive whole numbers."
        )
    if not spec.accepts(shape):
        raise BadValueError(
            f"The shape {format_shape(shape)} does not fit input '{spec.name}', which is "
            f"{format_shape(spec.shape or ())}. Only dynamic dimensions can be chosen."
        )
