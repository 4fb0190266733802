"""Replace a chain by an approximation, or say why none will do."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import node_label
from tilewise.npu.check.arguments import at_rank
from tilewise.npu.fitting.approximation import ROOMY_ERROR, Approximation, within
from tilewise.npu.fitting.curve import scattered
from tilewise.npu.fitting.domains import falls_short, holds_at_every_code, widened
from tilewise.npu.fitting.network import Layer, run_float
from tilewise.npu.fitting.search import Miss, approximate, improving_fits
from tilewise.npu.fitting.task import Task, default_tolerance
from tilewise.npu.graph.constants import constant_scalar, is_standard
from tilewise.npu.graph.reference import chain_function
from tilewise.npu.graph.values import holds_floats, operands, sizes_of
from tilewise.npu.legalize.exact.identities import Identities
from tilewise.npu.legalize.fitted.chains import Chain, bounds_of
from tilewise.npu.legalize.fitted.emit import (
    FITTING_OPS,
    choose_layout,
    emit,
    multiply_adds,
    offered_ops,
)
from tilewise.npu.legalize.fitted.tidying import tidy_around
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.proposals import Edit, RefusalError
from tilewise.npu.legalize.report import Plot, Rewrite, describe_error
from tilewise.npu.quantize.calibration import Observed
from tilewise.npu.quantize.schemes import activation_grid, element_bytes, has_8_bits, quantized_span
from tilewise.npu.quantize.simulation import largest_error
from tilewise.targets.deployment import Deployment

_PLOT_POINTS = 1200
# A quotient multiplies its reciprocal's error, so that is fitted ever more finely.
_RECIPROCAL_TOLERANCES = (1.0, 0.5, 0.25)
_NUMERATORS = 129
# A fit that is off by this share of the range is not worth a run of the model.
_USELESS = 0.25
# How many nodes after a rewrite are looked at for a Cast to integers.
_NODES_TO_A_CAST = 4
# A grid can reach twice as far as its range, and must stay within float32.
_LARGEST_VALUE = 2.0**126


def approximate_chain(chain: Chain, job: Legalization) -> Iterator[Edit]:
    """Ever more accurate approximations. The first is made at once, or refused."""
    seen = _task(chain, job)
    if chain.numerator is not None:
        quotients = _quotients(chain, seen, job)
        if (first := next(quotients, None)) is None:
            reason = "multiplying by a rounded reciprocal misses the tolerance"
            raise RefusalError(reason, _other_types(seen, job))
        return itertools.chain([first], quotients)
    fits = _fits(chain, seen, _offered(chain, job), job)
    if isinstance(fits, Miss):
        raise _explain_miss(fits, seen, chain, job)
    finer = itertools.chain(fits, _fits_of_its_own_type(chain, seen, job))
    return itertools.chain([_edit(chain, next(fits), job)], _unless_refused(chain, finer, job))


def _fits(
    chain: Chain, seen: Task, offered: Callable[[str], bool], job: Legalization
) -> Iterator[Approximation] | Miss:
    auto, wide = job.options.auto, widened(seen, job.options.margin, bounds_of(chain.source))
    fits = improving_fits(wide, offered, any_error=auto)
    if isinstance(fits, Miss) and wide.domain != seen.domain:
        fits = improving_fits(seen, offered, any_error=auto)
    if auto and isinstance(fits, Miss) and fits.nearest and fits.nearest.error < _USELESS:
        loose = replace(seen, tolerance=fits.nearest.error / ROOMY_ERROR)
        return improving_fits(loose, offered, any_error=False)
    return fits


def _fits_of_its_own_type(chain: Chain, narrow: Task, job: Legalization) -> Iterator[Approximation]:
    """Where a build config gives some ops fewer bits than the node has, fits without those."""
    last, offered = chain.nodes[-1], _offered(chain, job)
    own = job.scheme(last)
    if element_bytes(own) > element_bytes(narrow.scheme):
        task = replace(narrow, scheme=own, tolerance=job.tolerance(own))
        fits = _fits(chain, task, lambda op: offered(op) and job.scheme(last, [op]) == own, job)
        yield from () if isinstance(fits, Miss) else fits


def _unless_refused(
    chain: Chain, fits: Iterator[Approximation], job: Legalization
) -> Iterator[Edit]:
    for found in fits:
        with suppress(RefusalError):
            yield _edit(chain, found, job)


def _deployment(chain: Chain, job: Legalization) -> Deployment:
    return job.deployment.at(chain.nodes[-1].name)


def _offered(chain: Chain, job: Legalization) -> Callable[[str], bool]:
    assert chain.source.dtype is not None
    opset, rank = job.model.opset_imports[""], len(sizes_of(chain.source))
    return offered_ops(_deployment(chain, job), opset, chain.source.dtype.numpy(), rank)


def obstacle_to_a_fit(chain: Chain, deployment: Deployment) -> RefusalError | None:
    """Why no approximation of the chain can be written, whatever its ranges are."""
    if chain.source.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return RefusalError(
            "it computes in neither float32 nor float16, which a rewrite needs",
            "Export the model in float32.",
        )
    if any(_picks_out_a_point(node, chain.source) for node in chain.nodes):
        return RefusalError(
            "its Equal picks out single values, which no approximation can follow",
            "Test for a range with Greater and Less, or run this on the CPU.",
        )
    rank = len(sizes_of(chain.source))
    if deployment.runs("Reshape") and deployment.judge("Reshape", at_rank(rank)).is_problem:
        return RefusalError(
            f"no rewrite can work on {rank} axes either",
            "Merge some of its axes in the model, or run this on the CPU.",
        )
    return None


def _task(chain: Chain, job: Legalization) -> Task:
    if (obstacle := obstacle_to_a_fit(chain, job.deployment)) is not None:
        raise obstacle
    dtype = chain.source.dtype
    assert dtype is not None
    more_data = "Calibrate on data that is like the real input."
    if any(value not in job.calibration for value in chain.ends):
        raise RefusalError("no calibration sample gives it a finite value to go by", more_data)
    source, output = job.calibration[chain.source], job.calibration[chain.output]
    if not source.all_finite:
        raise RefusalError(f"its input '{chain.source.name}' holds infinity or NaN", more_data)
    largest = max(*source.range, *output.range, key=abs)
    if abs(largest) > _LARGEST_VALUE:
        raise RefusalError(
            f"its values reach {largest:.3g}, too near float32's limit to be quantized",
            "If that is a mask, use a small one, such as -20. Else run this on the CPU.",
        )
    if source.low == source.high:
        raise RefusalError(f"its input is {source.low:g} in all calibration data", more_data)

    if chain.numerator is None:
        if source.shape != output.shape:
            raise RefusalError("a constant broadcasts its input to another shape")
        function, output_range = chain_function(chain.nodes, chain.source), output.range
    else:
        divisor = job.calibration[operands(chain.nodes[-1])[1]]
        if divisor.low <= 0 <= divisor.high:
            raise RefusalError("its divisor reaches zero, so the reciprocal has no range")
        before = chain_function(chain.nodes[:-1], chain.source) if chain.nodes[:-1] else np.asarray
        function, output_range = (lambda x: 1 / before(x)), (1 / divisor.high, 1 / divisor.low)
    scheme = job.scheme(chain.nodes[-1], FITTING_OPS)
    tolerance = job.tolerance(scheme)
    storage = dtype.numpy().name
    task = Task(function, source.range, output_range, scheme, tolerance, storage, source.size)
    return replace(task, has_given_scale=chain.numerator is None and chain.output in job.grids)


def _picks_out_a_point(node: ir.Node, source: ir.Value) -> bool:
    """A fit would step over such a point and never see it. Only zero is always a code."""
    if not is_standard(node, "Equal") or not holds_floats(operands(node)[0]):
        return False
    return not all(value is source or constant_scalar(value) == 0 for value in operands(node))


def _quotients(chain: Chain, task: Task, job: Legalization) -> Iterator[Edit]:
    """a / f(x) as a times an approximation of 1 / f(x), judged by the product's error."""
    assert chain.numerator is not None
    numerator, quotient = job.calibration[chain.numerator], job.calibration[chain.output]
    least = np.inf
    for fraction in _RECIPROCAL_TOLERANCES if job.deployment.runs("Mul") else ():
        found = approximate(
            replace(task, tolerance=fraction * task.tolerance), _offered(chain, job)
        )
        if isinstance(found, Miss):
            break
        error, floor = _quotient_errors(found, numerator, quotient)
        if within(error, min(least, _USELESS if job.options.auto else task.tolerance)):
            least = ROOMY_ERROR * error
            edit = _edit(chain, found, job)
            rewrite = edit.rewrite
            note = "The errors are the quotient's; the plot is of the reciprocal."
            edit.rewrite = replace(
                rewrite,
                strategy=f"multiply by the reciprocal, as {rewrite.strategy}",
                tolerance=max(task.tolerance, error) if job.options.auto else task.tolerance,
                error=error,
                error_floor=floor,
                output_span=quantized_span(task.scheme, *quotient.range),
                notes=[*rewrite.notes, note],
            )
            yield edit


def _quotient_errors(
    reciprocal: Approximation, numerator: Observed, quotient: Observed
) -> tuple[float, float]:
    """The error against a native Div, and that Div's own, wherever the quotient is in range."""
    task = reciprocal.task
    x = task.curve.thinned(2048).x
    numerators = np.linspace(*numerator.range, _NUMERATORS)[:, None]
    rounded = activation_grid(task.scheme, *numerator.range).snap(numerators)
    grid = activation_grid(task.scheme, *quotient.range)
    true = numerators * task.saturated(x)
    native = grid.snap(rounded * task.saturated(task.input_grid.snap(x).astype(np.float64)))
    rewritten = grid.snap(rounded * reciprocal.on_chip(x))
    possible = (true >= quotient.low) & (true <= quotient.high)
    span, where = quantized_span(task.scheme, *quotient.range), possible | ~possible.any()
    return largest_error(rewritten, native, span, where), largest_error(native, true, span, where)


def _edit(chain: Chain, found: Approximation, job: Legalization) -> Edit:
    task, seen = found.task, job.calibration[chain.source]
    layout = choose_layout(chain.source, seen.shape, found.output, _deployment(chain, job))
    if layout.reshaped and job.deployment.judge("Reshape").is_problem:
        raise RefusalError("its input needs a Reshape to meet a Conv, and the target has none")
    build = job.names.builder(None, str(chain.nodes[-1].name))
    result = emit(Identities(build, _deployment(chain, job)), found.output, chain.source, layout)
    products = 0
    if chain.numerator is not None:
        build.op("Mul", chain.numerator, result)
        products = job.calibration[chain.output].size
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
        memory_bytes=item * (seen.size * found.output.values_written(task.scheme) + products),
        native_memory_bytes=item * (seen.size * (len(chain.nodes) - 1))
        + item * job.calibration[chain.output].size,
        needs_16_bits=job.widening(task, chain.source, chain.output),
        notes=_caveats(chain, found, job),
        plot=plot_of(found),
    )
    # Build configs give types to tensors by name, and folding would take those tensors away.
    may_be_named = rewrite.needs_16_bits and job.deployment.target.toolchain.config == "pulsar2"
    folds = not (job.has_several_types or may_be_named)
    tidy = partial(tidy_around, job=job, folds=folds)
    return Edit(chain.nodes, build.nodes, rewrite, tidy, _short_of_its_domain(chain, task, job))


def _short_of_its_domain(chain: Chain, task: Task, job: Legalization) -> list[str]:
    margin, bounds, (low, high) = job.options.margin, bounds_of(chain.source), task.domain
    if task.scheme.activations == "float16":
        is_short, beyond = falls_short(task, margin, bounds), f"a margin of {margin:g}"
    else:
        is_short = not task.widened_range and not holds_at_every_code(task, bounds)
        beyond = "the other codes"
    if not is_short:
        return []
    return [
        f"The fit for {node_label(chain.nodes[-1])} holds only while '{chain.source.name}' is "
        f"between {low:.6g} and {high:.6g}; none was found for {beyond} beyond its calibrated "
        "range. Calibrate on data that reaches as far as the real input does."
    ]


def _caveats(chain: Chain, found: Approximation, job: Legalization) -> list[str]:
    def size(error: float) -> str:
        return describe_error(error, found.task.scheme.activations)

    notes, task, toolchain = [], found.task, job.deployment.target.toolchain.name
    layers = found.output.network()
    is_open = found.unfused_error is not None and any(map(Layer.is_clipped_convolution, layers))
    either_way = is_open and not found.needs_fusion
    if found.needs_fusion:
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
    is_map = len(job.calibration[chain.source].shape) == 4
    if not is_map and _has_cpu_fallback(job) and any(layer.op == "Conv" for layer in layers):
        notes.append(f"The tensor is not 4-D, so {toolchain} may reshape it on the CPU.")
    if (cast := _integer_cast_after(chain.output)) is not None:
        notes.append(
            f"{cast.name} (Cast) then cuts the result to an integer, so the least error, "
            "such as 2.999 for 3, can change that by 1."
        )
    if not job.calibration[chain.output].all_finite:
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


def _has_cpu_fallback(job: Legalization) -> bool:
    facts = job.deployment.target.ops.values()
    return any(fact.status == "cpu" for listed in facts for fact in listed)


def _explain_miss(miss: Miss, task: Task, chain: Chain, job: Legalization) -> RefusalError:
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
        return RefusalError(reason, _other_types(task, job))
    return RefusalError(
        reason, f"Narrow the range of '{chain.source.name}' in the model, or run this on the CPU."
    )


def _other_types(task: Task, job: Legalization) -> str:
    wide = job.wide_scheme
    is_wider = wide is not None and (
        has_8_bits(task.scheme) or task.scheme.activations == "float16"
    )
    retry = f"Try --quantize {wide.advised}, raise" if wide and is_wider else "Raise"
    return f"{retry} --tolerance, or run this part on the CPU."


def plot_of(found: Approximation) -> Plot:
    task = found.task
    bends = np.clip(task.curve.thinned(_PLOT_POINTS // 2).x, *task.input_range)
    x = np.unique(task.stored(np.append(bends, scattered(*task.input_range, _PLOT_POINTS // 2))))
    in_float = run_float(found.output, x, task.storage)
    return Plot(x, task.saturated(x), in_float, task.native(x), found.on_chip(x))
