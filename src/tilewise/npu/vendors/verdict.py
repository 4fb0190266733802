"""Let what a vendor's compiler did with a model overrule what the target file foretold."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tilewise._errors import BadValueError
from tilewise.frontends.onnx.loader import true_inputs
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.check.placement import Placement, fused_groups, op_name
from tilewise.npu.check.report import WHOLE_MODEL, CheckReport, Problem, urgency
from tilewise.npu.vendors.jobs import Layer, Outcome
from tilewise.targets.deployment import Deployment, Verdict

# Compilers add these of their own accord, to change a tensor's layout or type.
MOVES = frozenset(
    (
        *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "exDataConvert"),
        *("QuantizeLinear", "DequantizeLinear"),
    )
)
_ADDED_LAYER = (
    "The compiler added this layer, to change the layout of the tensor that it is named after. "
    "Change that tensor's shape, or split the model there."
)


def stand_in_sample(model: ir.Model) -> dict[str, Array]:
    """Data to quantize by where there is none. It lies inside most ops' domains."""
    random, sample = np.random.default_rng(0), {}
    for value in true_inputs(model):
        if value.dtype is None or value.shape is None or value.shape.is_dynamic():
            raise BadValueError(
                f"The vendor's compiler needs a fixed shape for input '{value.name}'. "
                f"Add: --input-shape {value.name}=1,..."
            )
        shape, dtype = value.shape.numpy(), value.dtype.numpy()
        # Of integers, 1 is a valid index, length, mask and divisor alike.
        is_float = value.dtype.is_floating_point()
        values = random.uniform(0.1, 0.9, shape) if is_float else np.ones(shape)
        sample[str(value.name)] = np.asarray(values, dtype)
    return sample


def overruled(
    report: CheckReport,
    model: ir.Model,
    deployment: Deployment,
    outcome: Outcome,
    advise: Callable[[Placement], str] = lambda placement: "",
) -> CheckReport:
    """The report on `model`, once its compiler has had its say."""
    report = replace(report, vendor=outcome.summary())
    if not outcome.builds:
        status = "unsupported" if outcome.status == "refused" else "unknown"
        failure = Problem(WHOLE_MODEL, "build", status, outcome.message.removesuffix("."))
        return replace(report, problems=sorted([failure, *report.problems], key=urgency))

    source = f"{outcome.name} {outcome.version}, run on this model"
    foreseen = {problem.node: problem for problem in report.problems}
    problems = {name: it for name, it in foreseen.items() if deployment.avoids(it.op)}
    moves = []
    layers = outcome.cpu_layers
    for layer, nodes in zip(layers, nodes_of(layers, model, deployment), strict=True):
        names = [str(node.name) for node in nodes]
        refusal = deployment.board_refuses(layer.op)
        reason = f"{outcome.name} {outcome.version} left it to the CPU{refusal}"
        if not nodes and layer.op not in MOVES:  # It has lost its name, so go by its op.
            names = [name for name, problem in foreseen.items() if problem.op == layer.op]
        if confirmed := {name: foreseen[name] for name in names if name in foreseen}:
            problems |= confirmed
        elif layer.op in MOVES and not refusal:
            moves.append(layer)
        elif nodes:
            fix = advise(Placement(nodes[0], Verdict("cpu", reason, source)))
            problems[names[0]] = Problem(names[0], op_name(nodes[0]), "cpu", reason, fix, source)
        else:
            fix = _ADDED_LAYER if layer.op in MOVES else ""
            problems[layer.name] = Problem(layer.name, layer.op, "cpu", reason, fix, source)
    cleared = len(foreseen.keys() - problems.keys())
    notes = [*report.notes, *_notes(outcome, moves, cleared)]
    left = sorted(problems.values(), key=urgency)
    return replace(report, problems=left, unknown=[], notes=notes)


def nodes_of(
    layers: list[Layer], model: ir.Model, deployment: Deployment
) -> list[tuple[ir.Node, ...]]:
    """The nodes that each layer was made of: none for one that can't be traced."""
    nodes = list(model.graph.all_nodes())
    named = {str(value.name): node for node in nodes for value in node.outputs}
    named |= {str(node.name): node for node in nodes}
    groups = {node: group for _, group in fused_groups(model, deployment) for node in group}

    def find(layer: Layer) -> tuple[ir.Node, ...]:
        # A layer has a node's name, or else that name or its output's with a suffix.
        ends = (end for end, mark in enumerate(f"{layer.name}_") if mark in "_-#/")
        stems = (layer.name[:end] for end in sorted(ends, reverse=True))
        node = next((named[stem] for stem in stems if stem in named), None)
        # A move that the compiler added is named after its neighbour.
        if node is None or (layer.op in MOVES and node.op_type not in MOVES):
            return ()
        return groups.get(node, (node,))

    return list(map(find, layers))


def _notes(outcome: Outcome, moves: list[Layer], cleared: int) -> Iterator[str]:
    if outcome.message:
        yield f"{outcome.message} The build stands, and its SNRs are Tilewise's own simulation."
    if cleared:
        yield (
            f"{outcome.name} found no fault with {cleared} node{'s' * (cleared > 1)} that the "
            "target file holds to be a problem."
        )
    if moves:
        ops = ", ".join(sorted({layer.op for layer in moves}))
        yield f"{outcome.name} also moves data on the CPU, in {len(moves)} of its layers ({ops})."
    if outcome.bytes:
        cycles = f"{outcome.cycles:,} NPU cycles and " if outcome.cycles else ""
        yield f"{outcome.name} estimates {cycles}{outcome.bytes:,} bytes of memory traffic."
