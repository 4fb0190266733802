"""Replace a chain by an approximation, or say why none will do."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tilewise.npu.check.constants import constant_scalar, is_standard
from tilewise.npu.fitting.curve import Function, scattered
from tilewise.npu.fitting.layers import Layer
from tilewise.npu.fitting.search import Miss, approximate, needs_fusion
from tilewise.npu.fitting.simulate import run_float
from tilewise.npu.fitting.task import Task, default_tolerance
from tilewise.npu.fitting.trial import Approximation, on_chip, within
from tilewise.npu.legalize.building import Builder
from tilewise.npu.legalize.chains import Chain
from tilewise.npu.legalize.emit import choose_layout, emit, multiply_adds
from tilewise.npu.legalize.exact import replace_nodes
from tilewise.npu.legalize.functions import chain_function, holds_floats, operands
from tilewise.npu.legalize.quotients import quotient_errors
from tilewise.npu.legalize.report import Plot, Rewrite
from tilewise.npu.legalize.setting import Refusal, Setting, element_bytes
from tilewise.quantization.schemes import has_8_bits

_PLOT_POINTS = 1200
# A quotient multiplies its reciprocal's error, so that is fitted ever more finely.
_RECIPROCAL_TOLERANCES = (1.0, 0.5, 0.25)
# How many nodes after a rewrite are looked at for a Cast to integers.
_NODES_TO_A_CAST = 4
# A grid can reach twice as far as its range, and must stay within float32.
_LARGEST_VALUE = 2.0**126


def measured_values(chain: Chain) -> list[ir.Value]:
    """The tensors whose ranges an approximation of the chain needs."""
    quotient = operands(chain.nodes[-1]) if chain.numerator is not None else []
    return [chain.source, chain.output, *quotient]


def approximate_chain(chain: Chain, setting: Setting) -> Rewrite | Refusal:
    """Change the model if some approximation meets the tolerance."""
    task = _task(chain, setting)
    if isinstance(task, Refusal):
        return task
    if chain.numerator is not None:
        return _approximate_quotient(chain, task, setting)
    found = approximate(task, setting.deployment.runs)
    if isinstance(found, Miss):
        return _explain_miss(found, task, chain, setting)
    return _apply(chain, found, task, setting)


def _task(chain: Chain, setting: Setting) -> Task | Refusal:
    dtype = chain.source.dtype
    if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return Refusal(
            "it computes in neither float32 nor float16, which a rewrite needs",
            "Export the model in float32.",
        )
    if any(_picks_out_a_point(node, chain.source) for node in chain.nodes):
        return Refusal(
            "its Equal picks out single values, which no approximation can follow",
            "Test for a range with Greater and Less, or run this on the CPU.",
        )
    more_data = "Calibrate on data that is like the real input."
    if any(value not in setting.observed for value in measured_values(chain)):
        return Refusal("no calibration sample gives it a finite value to go by", more_data)
    source, output = setting.observed[chain.source], setting.observed[chain.output]
    if not source.all_finite:
        return Refusal(f"its input '{chain.source.name}' holds infinity or NaN", more_data)
    largest = max(*source.range, *output.range, key=abs)
    if abs(largest) > _LARGEST_VALUE:
        return Refusal(
            f"its values reach {largest:.3g}, too near float32's limit to be quantized",
            "If that is a mask, use a small one, such as -20. Else run this on the CPU.",
        )
    if source.low == source.high:
        return Refusal(f"its input is {source.low:g} in all calibration data", more_data)

    function: Function
    if chain.numerator is None:
        if source.shape != output.shape:
            return Refusal("a constant broadcasts its input to another shape")
        function, output_range = chain_function(chain.nodes, chain.source), output.range
    else:
        divisor = setting.observed[operands(chain.nodes[-1])[1]]
        if divisor.low <= 0 <= divisor.high:
            return Refusal("its divisor reaches zero, so the reciprocal has no range")
        before = chain_function(chain.nodes[:-1], chain.source) if chain.nodes[:-1] else np.asarray
        function, output_range = (lambda x: 1 / before(x)), (1 / divisor.high, 1 / divisor.low)
    scheme = setting.scheme(chain.nodes[-1])
    tolerance = setting.tolerance(scheme)
    storage = dtype.numpy().name
    return Task(function, source.range, output_range, scheme, tolerance, storage, source.size)


def _picks_out_a_point(node: ir.Node, source: ir.Value) -> bool:
    """A fit would step over such a point and never see it. Only zero is always a code."""
    if not is_standard(node, "Equal") or not holds_floats(operands(node)[0]):
        return False
    return not all(value is source or constant_scalar(value) == 0 for value in operands(node))


def _approximate_quotient(chain: Chain, task: Task, setting: Setting) -> Rewrite | Refusal:
    """a / f(x) as a times an approximation of 1 / f(x), judged by the product's error."""
    assert chain.numerator is not None
    ranges = setting.observed[chain.numerator].range, setting.observed[chain.output].range
    for fraction in _RECIPROCAL_TOLERANCES if setting.deployment.runs("Mul") else ():
        finer = replace(task, tolerance=fraction * task.tolerance)
        found = approximate(finer, setting.deployment.runs)
        if isinstance(found, Miss):
            break
        error, floor, span = quotient_errors(found, finer, *ranges)
        if within(error, task.tolerance):
            rewrite = _apply(chain, found, finer, setting)
            if isinstance(rewrite, Refusal):
                return rewrite
            return replace(
                rewrite,
                strategy=f"multiply by the reciprocal, as {rewrite.strategy}",
                tolerance=task.tolerance,
                error=error,
                error_floor=floor,
                output_span=span,
                notes=[
                    *rewrite.notes,
                    "The errors are the quotient's; the plot is of the reciprocal.",
                ],
            )
    return Refusal(
        "multiplying by a rounded reciprocal misses the tolerance", _other_types(task, setting)
    )


def _apply(chain: Chain, found: Approximation, task: Task, setting: Setting) -> Rewrite | Refusal:
    seen, graph = setting.observed[chain.source], chain.nodes[-1].graph
    assert graph is not None
    layout = choose_layout(chain.source, seen.shape, found.output)
    if layout.reshaped and setting.deployment.judge("Reshape").is_problem:
        return Refusal("its input needs a Reshape to meet a Conv, and the target has none")
    build = Builder(setting.model, graph, setting.names, str(chain.nodes[-1].name))
    result = emit(build, found.output, chain.source, layout)
    products = 0
    if chain.numerator is not None:
        build.op("Mul", chain.numerator, result)
        products = setting.observed[chain.output].size
    item = element_bytes(task.scheme)
    rewrite = Rewrite(
        nodes=[str(node.name) for node in chain.nodes],
        ops=[node.op_type for node in chain.nodes],
        strategy=found.strategy,
        exact=False,
        quantize=task.scheme.activations,
        tolerance=task.tolerance,
        added_nodes=len(build.nodes),
        error=min(found.error, task.tolerance),  # At most a float32 rounding above it.
        error_floor=task.error_floor,
        float_error=found.float_error,
        unfused_error=found.unfused_error,
        input_range=seen.range,
        output_span=task.span,
        macs=seen.size * multiply_adds(found.output, layout) + products,
        memory_bytes=item * (seen.size * found.cost.written + products),
        native_memory_bytes=item * (seen.size * (len(chain.nodes) - 1))
        + item * setting.observed[chain.output].size,
        needs_16_bits=setting.widening(task, chain.source, chain.output),
        notes=_caveats(chain, found, task, setting),
        plot=_plot(found, task),
    )
    replace_nodes(chain.nodes, build.nodes)
    return rewrite


def _caveats(chain: Chain, found: Approximation, task: Task, setting: Setting) -> list[str]:
    def size(error: float) -> str:
        return describe_error(error, task.scheme.activations)

    notes, toolchain = [], setting.deployment.target.toolchain.name
    layers = found.output.network()
    is_open = found.unfused_error is not None and any(map(Layer.is_clipped_convolution, layers))
    either_way = is_open and not needs_fusion(found, task)
    if needs_fusion(found, task):
        notes.append(
            f"It holds only if {toolchain} fuses Conv with Clip before it quantizes, which is not "
            f"known; unfused, the error is {size(found.unfused_error or 0)}. "
            "No rewrite was found that holds either way."
        )
    if either_way:
        notes.append(f"It holds whether or not {toolchain} fuses Conv with Clip.")
    if not within(found.regridded_error, 1.5 * task.tolerance):
        notes.append(
            "Build with the same calibration data, by min-max: on another input scale, the error "
            f"can reach {size(found.regridded_error)}{' if nothing is fused' * either_way}."
        )
    if not within(found.float_error, task.tolerance):
        notes.append(
            "It is fitted to the quantized input's codes. In float, between them, "
            f"it strays by up to {size(found.float_error)}."
        )
    is_map = len(setting.observed[chain.source].shape) == 4
    if not is_map and _has_cpu_fallback(setting) and any(layer.op == "Conv" for layer in layers):
        notes.append(f"The tensor is not 4-D, so {toolchain} may reshape it on the CPU.")
    if (cast := _integer_cast_after(chain.output)) is not None:
        notes.append(
            f"{cast.name} (Cast) then cuts the result to an integer, so the least error, "
            "such as 2.999 for 3, can change that by 1."
        )
    if not setting.observed[chain.output].all_finite:
        notes.append("The original gives infinity or NaN on the calibration data; this does not.")
    return notes


def _integer_cast_after(value: ir.Value) -> ir.Node | None:
    values = [value]
    for _ in range(_NODES_TO_A_CAST):
        readers = dict.fromkeys(node for each in values for node in each.consumers())
        for node in readers:
            dtype = node.outputs[0].dtype if is_standard(node, "Cast", "CastLike") else None
            if dtype is not None and dtype.is_integer():
                return node
        values = [each for node in readers for each in node.outputs if holds_floats(each)]
    return None


def _has_cpu_fallback(setting: Setting) -> bool:
    facts = setting.deployment.target.ops.values()
    return any(fact.status == "cpu" for listed in facts for fact in listed)


def describe_error(error: float, dtype: str) -> str:
    """In steps at 8 bits, else as a share of the output's range."""
    return f"{255 * error:.1f} steps" if dtype.endswith("int8") else f"{error:.2%} of the range"


def _explain_miss(miss: Miss, task: Task, chain: Chain, setting: Setting) -> Refusal:
    dtype, (low, high) = task.scheme.activations, task.input_range
    if not task.fits_its_types:
        cause = "float16 can't hold its values"
    elif miss.nearest is not None:
        nearest = describe_error(miss.nearest.error, dtype)
        cause = f"the nearest ({miss.nearest.strategy}) is off by {nearest}"
    elif miss.missing_ops:
        cause = f"rewrites need {', '.join(sorted(miss.missing_ops))}, which the target lacks"
    else:
        cause = "the function has more detail there than a rewrite can follow"
    reason = (
        f"no rewrite meets the tolerance of {describe_error(task.tolerance, dtype)} "
        f"for inputs from {low:.6g} to {high:.6g}: {cause}"
    )
    if task.fits_its_types and task.error_floor > task.tolerance:
        floor = describe_error(task.error_floor, dtype)
        reason += f"; in {dtype} even a native op would be off by {floor}"
    if miss.nearest is not None or task.tolerance < default_tolerance(task.scheme):
        return Refusal(reason, _other_types(task, setting))
    return Refusal(
        reason, f"Narrow the range of '{chain.source.name}' in the model, or run this on the CPU."
    )


def _other_types(task: Task, setting: Setting) -> str:
    wide = setting.wide_scheme
    is_wider = wide is not None and (
        has_8_bits(task.scheme) or task.scheme.activations == "float16"
    )
    retry = f"Try --quantize {wide.activations}, raise" if wide and is_wider else "Raise"
    return f"{retry} --tolerance, or run this part on the CPU."


def _plot(found: Approximation, task: Task) -> Plot:
    bends = np.clip(task.curve.thinned(_PLOT_POINTS // 2).x, *task.input_range)
    x = np.unique(task.stored(np.append(bends, scattered(*task.input_range, _PLOT_POINTS // 2))))
    in_float = run_float(found.output, x, task.storage)[0]
    return Plot(x, task.saturated(x), in_float, task.native(x), on_chip(found, task, x))
