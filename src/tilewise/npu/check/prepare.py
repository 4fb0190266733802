"""Bring a model to the form that is checked and rewritten."""

import logging
from typing import cast

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.onnx.model_file import MAX_MODEL_NODES, default_opset, inlined_size

_CALLER, _OWN_NAME = "tilewise.caller", "tilewise.name"

# Shapes that can't be inferred are merely unknown, and need no traceback on the user's terminal.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def prepare(proto: onnx.ModelProto) -> ir.Model:
    """A sorted graph with local functions inlined, shapes inferred and unique node names.

    It shares the weights of `proto`, which it does not change.
    """
    opset = default_opset(proto)
    if proto.functions and inlined_size(proto) > MAX_MODEL_NODES:
        raise BadValueError(
            f"The model's local functions expand to over {MAX_MODEL_NODES:,} nodes, the limit. "
            "Split the model."
        )
    try:
        model = ir.from_proto(proto)
        model.graph.sort()
    except (ir.serde.SerdeError, ValueError) as error:
        raise _broken(str(error.__cause__ or error)) from None
    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports[""] = opset
    name_nodes(model.graph)
    if model.functions:
        _inline(model)
    _refuse_undefined_values(model.graph)
    for node in model.graph.all_nodes():
        _refuse_malformed(node, opset)
    annotate(model)
    return model


def annotate(model: ir.Model) -> None:
    """Give each node its opset, which a subgraph does not know, and each value its shape."""
    for node in model.graph.all_nodes():
        node.version = model.opset_imports.get(node.domain)
    ShapeInferencePass(check_type=False, strict_mode=False)(model)


def name_nodes(graph: ir.Graph) -> None:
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


def _broken(cause: str) -> BadValueError:
    return BadValueError(f"The model's graph is not valid: {cause.rstrip('.')}. Export it again.")


def _inline(model: ir.Model) -> None:
    """A function's node is then named after the call in the graph and itself: block1/Sin."""
    for node in model.graph.all_nodes():
        if node.op_identifier() in model.functions:
            node.metadata_props[_CALLER] = str(node.name)  # the inliner hands this down
    for function in model.functions.values():
        name_nodes(function.graph)
        for node in function.all_nodes():
            node.metadata_props[_OWN_NAME] = str(node.name)
        # ONNX lets the versions differ only where the ops are the same.
        for domain in function.opset_imports.keys() & model.opset_imports.keys():
            function.opset_imports[domain] = model.opset_imports[domain]
    try:
        InlinePass()(model)
    except (ir.passes.PassError, ValueError) as error:
        raise UnsupportedError(
            f"Can't inline the model's local functions: {error.__cause__ or error}. "
            "Export it without functions."
        ) from None
    model.functions.clear()
    for node in model.graph.all_nodes():
        if caller := node.metadata_props.pop(_CALLER, None):
            node.name = f"{caller}/{node.metadata_props.pop(_OWN_NAME).lstrip('/')}"
    name_nodes(model.graph)


def _refuse_malformed(node: ir.Node, opset: int) -> None:
    """Less strict than ONNX's checker, which refuses models that the vendors take."""
    if node.domain != "" or not onnx.defs.has(node.op_type, opset):
        return
    schema = onnx.defs.get_schema(node.op_type, opset)
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise _broken(f"{node.name} ({node.op_type}) can't have {len(node.inputs)} inputs")
    for name, formal in schema.attributes.items():
        wanted = ir.AttributeType(cast(int, formal.type))
        found = node.attributes[name].type if name in node.attributes else None
        if found is None and wanted != ir.AttributeType.GRAPH:
            continue
        if found != wanted and (found, wanted) != (ir.AttributeType.INT, ir.AttributeType.FLOAT):
            raise _broken(f"{node.name} ({node.op_type}) needs {name} as {wanted.name}")


def _refuse_undefined_values(graph: ir.Graph) -> None:
    needs = [(f"{node.name} reads", node.inputs) for node in graph.all_nodes()]
    for reader, values in (*needs, ("it returns", graph.outputs)):
        for value in values:
            if value is None or value.producer() is not None:
                continue
            if not value.is_graph_input() and not value.is_initializer():
                raise _broken(f"{reader} '{value.name}', which nothing computes")
