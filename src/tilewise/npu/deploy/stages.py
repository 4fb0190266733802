"""Cut a model into the models of its stages."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from tilewise.npu.deploy.dataflow import Dataflow, values_read, with_bodies
from tilewise.npu.deploy.partition import NPU, Partition
from tilewise.npu.graph.builder import Names
from tilewise.npu.graph.editing import detach
from tilewise.npu.graph.values import operands
from tilewise.npu.legalize.qdq import annotate_through_quantization
from tilewise.npu.simulation.running import loadable_format


@dataclass(frozen=True)
class Stage:
    device: str
    model: ir.Model

    @property
    def inputs(self) -> list[str]:
        return [str(value.name) for value in self.model.graph.inputs]

    @property
    def outputs(self) -> list[str]:
        return [str(value.name) for value in self.model.graph.outputs]


def without_cuts(model: ir.Model, cuts: Collection[str]) -> ir.Model:
    """A copy without the nodes that mark the user's cuts."""
    model = model.clone()
    annotate_through_quantization(model)  # New tensors may cross, and need their shapes.
    for node in [node for node in model.graph if node.name in cuts]:
        node.outputs[0].replace_all_uses_with(operands(node)[0])
        model.graph.remove(node, safe=True)
    return model


def cut(model: ir.Model, partition: Partition) -> list[Stage]:
    """In running order. Tensors keep their names, and the stages share the model's weights."""
    flow, stages = Dataflow(model), []
    for place, device in enumerate(partition.devices):
        own = dict.fromkeys(node for node in flow.nodes if partition.stages[node.name] == place)
        read = {value for node in own for value in flow.reads[node]}
        inputs = [value for value in flow.readers if value in read and value.producer() not in own]
        handed_on = [
            value
            for node in own
            for value in node.outputs
            if any(reader not in own for reader in flow.readers[value])
        ]
        results = [value for value in model.graph.outputs if value.producer() in own]
        if outputs := list(dict.fromkeys([*results, *handed_on])):
            stages.append(Stage(device, _extracted(model, inputs, outputs, rounds=device == NPU)))
    return stages


def _extracted(
    model: ir.Model, inputs: list[ir.Value], outputs: list[ir.Value], *, rounds: bool
) -> ir.Model:
    copy = model.clone()
    graph, names = copy.graph, Names(copy)
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    graph.outputs[:] = [values[str(value.name)] for value in outputs]
    given = []
    for name in (str(value.name) for value in inputs):
        old = values[name]
        new = ir.Value(name=name, type=old.type, shape=old.shape)
        given.append(new)
        quantize = _rounding_of(old) if rounds else None
        if quantize is None:
            old.replace_all_uses_with(new)
        else:  # The stage needs the scale of its input, so it rounds that once more.
            quantize.replace_input_with(0, new)
        if old.producer() is not None:
            old.name = names.fresh(name)
    needed = set(graph.outputs)
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            detach(list(with_bodies(node)))  # The pass would leave what a dead body reads.
        else:
            needed.update(values_read(node))
    RemoveUnusedNodesPass()(copy)
    graph.inputs[:] = given
    RemoveUnusedOpsetsPass()(copy)
    copy.ir_version = loadable_format(copy)
    return copy


def _rounding_of(value: ir.Value) -> ir.Node | None:
    """In a quantized model, the QuantizeLinear behind the DequantizeLinear that gives it."""
    node = value.producer()
    if node is None or node.op_type != "DequantizeLinear":
        return None
    before = operands(node)[0].producer()
    return before if before is not None and before.op_type == "QuantizeLinear" else None
