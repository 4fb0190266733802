"""The one way in for a model: from a path or a proto to a sorted, flat and valid onnx-ir graph."""

import graphlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import cast

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.frontends.onnx.model_file import InputShapes, ModelSource, read_model
from tilewise.frontends.onnx.nodes import node_label, schema_of
from tilewise.frontends.onnx.tensors import TensorSpec
from tilewise.ir.shapes import UNKNOWN_SIZE, format_shape

MAX_MODEL_NODES = 1_000_000
MAX_KERNEL_NODES = 20_000

_CALLER, _OWN_NAME = "tilewise.caller", "tilewise.name"

# What onnx-ir warns of is either refused here, or is a shape that merely stays unknown.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def load_model(
    source: ModelSource,
    *,
    input_shape: InputShapes | None = None,
    resize: bool = False,
    weights: bool = True,
    for_kernel: bool = False,
) -> ir.Model:
    """A model that the caller may change, with local functions inlined and unique node names.

    Its shapes are the declared ones, until `annotate`. With `for_kernel`, it has only the nodes
    that its outputs need, and only its inputs have a type. With `resize`, `input_shape` may change
    fixed dimensions too.
    """
    proto = read_model(source, weights=weights)
    _limit_size(len(proto.graph.node), for_kernel)  # before the slow part
    if for_kernel:
        proto.graph.ClearField("value_info")
        for output in proto.graph.output:
            output.ClearField("type")
    model = _from_proto(proto)
    resized = resize and _forget_fixed_sizes(model, input_shape or {})
    if input_shape:
        _fix_input_shapes(model, input_shape)
    _limit_size(_inlined_size(model), for_kernel)
    try:
        model.graph.sort()
    except ValueError:
        _needed_nodes(model.graph)  # names a node of the cycle
        raise _invalid("a node depends on its own result") from None
    if model.functions:
        _inline(model)
    _identify_nodes(model)
    if for_kernel:
        needed = _needed_nodes(model.graph)
        model.graph.remove(list(model.graph))
        model.graph.extend(needed)
    for node in model.graph.all_nodes():
        _require_defined(node.inputs, node_label(node))
        _require_well_formed(node)
    _require_defined(model.graph.outputs, "its output")
    return annotate(model) if resized and not for_kernel else model


def annotate(model: ir.Model) -> ir.Model:
    """Give each value the type and shape that can be inferred, and each new node a name."""
    default_opset(model)  # refuses a model that has none
    _identify_nodes(model)
    return ShapeInferencePass(check_type=False, strict_mode=False)(model).model


def default_opset(model: ir.Model) -> int:
    """The version of the standard operator set."""
    if model.opset_imports.get("", 0) < 1:
        raise BadValueError("The model names no version of the ONNX operator set. Export it again.")
    return model.opset_imports[""]


def require_known_opset(model: ir.Model) -> None:
    if (opset := default_opset(model)) > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"The model's opset {opset} is newer than onnx {onnx.__version__} knows. "
            "Upgrade onnx, or export with an older opset."
        )


def model_inputs(model: ir.Model) -> list[TensorSpec]:
    return [TensorSpec.from_value(value) for value in true_inputs(model)]


def true_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must give. Old exporters list the weights as inputs too."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def _invalid(cause: str) -> BadValueError:
    return BadValueError(f"The model's graph is not valid: {cause.rstrip('.')}. Export it again.")


def _first_cause(error: BaseException) -> BaseException:
    """The innermost cause of an error, which onnx-ir wraps again at each level that it passes."""
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _from_proto(proto: onnx.ModelProto) -> ir.Model:
    try:
        model = ir.from_proto(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        cause = _first_cause(error)
        if isinstance(cause, NotImplementedError):
            raise UnsupportedError(
                "The model holds a sparse tensor or a map. Export it with dense tensors only."
            ) from None
        raise _invalid(str(cause)) from None
    for name, count in Counter(value.name for value in proto.graph.input).most_common(1):
        if count > 1:
            raise _invalid(f"it has {count} inputs named '{name}'")
    # Where an input is an output too, onnx-ir has kept what the output declares.
    for declared, value in zip(proto.graph.input, model.graph.inputs, strict=True):
        ir.serde.deserialize_value_info_proto(declared, value)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    return model


def _forget_fixed_sizes(model: ir.Model, shapes: InputShapes) -> bool:
    """Whether `shapes` changes a fixed size. Of the other shapes, only the ranks then stay."""
    changed = [
        value
        for value in true_inputs(model)
        if isinstance(shape := shapes.get(str(value.name)), Sequence)
        and not TensorSpec.from_value(value).accepts(shape)
    ]
    if changed:
        computed = (value for node in model.graph.all_nodes() for value in node.outputs)
        for value in (*changed, *computed):
            if value.shape is not None:
                value.shape = ir.Shape([None] * value.shape.rank())
    return bool(changed)


def _fix_input_shapes(model: ir.Model, shapes: InputShapes) -> None:
    inputs = {str(value.name): value for value in true_inputs(model)}
    named_sizes: dict[object, int] = {}
    for name, shape in shapes.items():
        if name not in inputs:
            raise BadValueError(
                f"The input shape names '{name}', which is not an input. "
                f"The model's inputs are: {', '.join(inputs) or 'none'}."
            )
        spec = TensorSpec.from_value(inputs[name])
        _check_override(spec, shape)
        named_sizes.update(zip(spec.shape or (), shape, strict=False))
        inputs[name].shape = ir.Shape(shape)
    named_sizes.pop(UNKNOWN_SIZE, None)
    # Dimensions of one name are equal throughout a model.
    for value in ir.convenience.create_value_mapping(model.graph, include_subgraphs=False).values():
        if value.shape is not None:
            value.shape = value.shape.copy()
            for axis, size in enumerate(value.shape):
                if isinstance(size, ir.SymbolicDim):
                    value.shape[axis] = named_sizes.get(size.value, size)


def _check_override(spec: TensorSpec, shape: Sequence[int]) -> None:
    if not isinstance(shape, Sequence) or not all(
        isinstance(size, int) and 0 < size < 2**63 for size in shape
    ):
        raise BadValueError(
            f"The shape {shape!r} for input '{spec.name}' must be positive whole numbers."
        )
    if spec.shape is not None and len(shape) != len(spec.shape):
        raise BadValueError(
            f"The shape {format_shape(shape)} does not fit input '{spec.name}', which has "
            f"{len(spec.shape)} dimensions. Give a size for each."
        )
    if not spec.accepts(shape):
        raise BadValueError(
            f"The shape {format_shape(shape)} does not fit input '{spec.name}', which is "
            f"{format_shape(spec.shape or ())}. Only dynamic dimensions can be chosen."
        )


def _limit_size(nodes: int, for_kernel: bool) -> None:
    limit = MAX_KERNEL_NODES if for_kernel else MAX_MODEL_NODES
    if nodes > limit:
        raise BadValueError(
            f"The model has {nodes:,} nodes, over the limit of {limit:,}"
            f"{' for one kernel' if for_kernel else ''}. Split it with onnx.utils.extract_model."
        )


def _inlined_size(model: ir.Model) -> int:
    """The node count once local functions are inlined, which can double at each level of calls."""
    bodies = {
        name: [node.op_identifier() for node in function.all_nodes()]
        for name, function in model.functions.items()
    }
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for name in graphlib.TopologicalSorter(bodies).static_order():
            sizes[name] = sum(sizes[callee] for callee in bodies.get(name, ())) or 1
    except graphlib.CycleError as error:
        raise _invalid(f"the local function {error.args[1][0][1]} calls itself") from None
    return sum(sizes.get(node.op_identifier(), 1) for node in model.graph.all_nodes())


def _needed_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that the outputs need, level by level from the inputs.

    Exported kernels take their constants in this order.
    """
    sources: dict[ir.Node, list[ir.Node]] = {}
    pending = _producers(graph.outputs)
    while pending:
        if (node := pending.pop()) not in sources:
            sources[node] = _producers(node.inputs)
            pending += sources[node]
    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        _name_nodes(graph)
        raise _invalid(f"{node_label(error.args[1][0])} depends on its own result") from None


def _producers(values: Iterable[ir.Value | None]) -> list[ir.Node]:
    return [node for value in values if value and (node := value.producer()) is not None]


def _inline(model: ir.Model) -> None:
    """Inline the local functions, and name each of their nodes after its call: block1/Sin."""
    _name_nodes(model.graph)
    for node in model.graph.all_nodes():
        if node.op_identifier() in model.functions:
            node.metadata_props[_CALLER] = str(node.name)  # the inliner hands this down
    for function in model.functions.values():
        _name_nodes(function.graph)
        for node in function.all_nodes():
            node.metadata_props[_OWN_NAME] = str(node.name)
        # ONNX lets the versions differ only where the ops are the same.
        for domain in function.opset_imports.keys() & model.opset_imports.keys():
            function.opset_imports[domain] = model.opset_imports[domain]
    try:
        InlinePass()(model)
    except (ir.passes.PreconditionError, RuntimeError, ValueError) as error:
        raise BadValueError(
            f"The model's local functions can't be inlined ({_first_cause(error)}). "
            "Export it without them."
        ) from None
    model.functions.clear()
    for node in model.graph.all_nodes():
        if caller := node.metadata_props.pop(_CALLER, None):
            node.name = f"{caller}/{node.metadata_props.pop(_OWN_NAME).lstrip('/')}"


def _identify_nodes(model: ir.Model) -> None:
    """Give each node a name of its own, and its opset, which a subgraph does not know."""
    _name_nodes(model.graph)
    for node in model.graph.all_nodes():
        node.version = model.opset_imports.get(node.domain)


def _name_nodes(graph: ir.Graph) -> None:
    """Name a nameless node after its op and output, and number repeated names."""
    nodes = list(graph.all_nodes())
    taken = {node.name for node in nodes}
    seen: dict[str, int] = {}
    for node in nodes:
        stem = node.name or f"{node.op_type}:{node.outputs[0].name if node.outputs else ''}"
        if node.name and stem not in seen:
            seen[stem] = 1
            continue
        name = stem
        while name in taken:
            seen[stem] = seen.get(stem, 1) + 1
            name = f"{stem}_{seen[stem]}"
        taken.add(name)
        node.name = name


def _require_defined(values: Iterable[ir.Value | None], reader: str) -> None:
    for value in filter(None, values):
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise _invalid(
                f"{reader} needs '{value.name}', which no node, input or dense initializer provides"
            )


def _require_well_formed(node: ir.Node) -> None:
    """Refuse a node that its schema rules out.

    This is less strict than ONNX's checker, which refuses models that the vendors take.
    """
    if (schema := schema_of(node)) is None or schema.domain:
        return
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise _invalid(f"{node_label(node)} has {len(node.inputs)} inputs")
    for name, formal in schema.attributes.items():
        wanted = ir.AttributeType(cast(int, formal.type))
        found = node.attributes[name].type if name in node.attributes else None
        if found is None and wanted != ir.AttributeType.GRAPH:
            continue
        if found != wanted and (found, wanted) != (ir.AttributeType.INT, ir.AttributeType.FLOAT):
            raise _invalid(f"{node_label(node)} needs the attribute '{name}' as {wanted.name}")
