"""Find the tensors that float16, or a fixed-point type, can't hold."""

import onnx_ir as ir

from tilewise.npu.check.placement import fused_groups
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.mix import wide_tensors_of
from tilewise.npu.graph.values import all_values
from tilewise.npu.legalize.search.selection import Selection
from tilewise.npu.quantize.grids import FLOAT16_MAX
from tilewise.npu.quantize.schemes import largest_fixed_point
from tilewise.npu.simulation.ranges import Seen
from tilewise.npu.wording import listed
from tilewise.targets.target import Scheme


def overflow_warning(model: ir.Model, seen: Seen, scheme: Scheme) -> str | None:
    is_float = scheme.activations == "float16"
    if not (is_float or scheme.power_of_two):
        return None
    limit = FLOAT16_MAX if is_float else largest_fixed_point(scheme)

    def is_clipped(value: ir.Value) -> bool:
        """A Conv's result is never stored if it is fused with a Clip."""
        return bool(value.consumers()) and all(is_standard(it, "Clip") for it in value.consumers())

    largest = {
        value: max(seen[value.name].range, key=abs)
        for value in all_values(model)
        if value.name in seen and (is_float or not is_clipped(value))
        if max(map(abs, seen[value.name].range)) > limit
    }
    masks: set[ir.Value] = set()
    for value in reversed(largest):
        if is_float and seen[str(value.name)].high <= limit and not value.is_graph_output():
            readers = value.consumers()
            if all(is_standard(it, "Softmax") or masks.issuperset(it.outputs) for it in readers):
                masks.add(value)  # Softmax makes 0 of minus infinity, as it does of the mask.
    found = [f"'{it.name}' reaches {size:.3g}" for it, size in largest.items() if it not in masks]
    if found and not is_float:
        return (
            f"{scheme.activations} is fixed point here, and holds up to {limit:,.0f}, but "
            f"{listed(found)}. The compiler refuses such a model. Scale those values down in it, "
            "or use another type."
        )
    if found:
        return (
            f"float16 overflows above {FLOAT16_MAX:,.0f}, and {listed(found)}. The chip may give "
            "infinity or NaN. Scale those values down in the model, or use an integer type."
        )
    return None


def overflow_of(selection: Selection, model: ir.Model) -> str | None:
    """The warning for `model`, which has the selection's edits. In a mix, wide tensors count."""
    seen, deployment = selection.simulator.ranges(selection.edits), selection.deployment
    scheme = deployment.target.schemes[deployment.wide_dtype or deployment.dtype]
    if scheme.power_of_two:  # What lies inside a fused layer gets no scale.
        groups = fused_groups(model, deployment)
        inner = {node.outputs[0].name for _, nodes in groups for node in nodes[:-1]}
        seen = {name: observed for name, observed in seen.items() if name not in inner}
    if deployment.wide_dtype is not None:
        wide = wide_tensors_of(model, deployment)
        seen = {name: observed for name, observed in seen.items() if name in wide}
    return overflow_warning(model, seen, scheme)
