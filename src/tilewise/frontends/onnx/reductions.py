"""What the ONNX ops that work along axes compute."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tilewise._errors import BadValueError, TilewiseError, UnsupportedError
from tilewise.frontends.onnx.nodes import ARG_OPS, NORM_OPS, SOFTMAX_OPS
from tilewise.frontends.onnx.operators import TensorLike, convert
from tilewise.frontends.onnx.steps import Step, require_supported
from tilewise.frontends.onnx.tensors import Shape, TensorSpec, is_float, numpy_dtype
from tilewise.ir.axes import Along
from tilewise.ir.dtypes import FLOAT64, INT64
from tilewise.ops.along.registry import AXIS_OPS
from tilewise.runtime import functions as tw
from tilewise.runtime import reductions

_FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13
# The most axes that a NumPy array can have.
_MOST_AXES = 64

# (an op of ours, an operand) to that op along the node's axes.
_Over = Callable[[str, TensorLike], TensorLike]


def _wide(x: TensorLike) -> TensorLike:
    """A float as a float64, in which the square of a narrower one can't overflow."""
    return convert(x, FLOAT64) if is_float(x.dtype) else x


_REDUCE_OPS: dict[str, Callable[[_Over, TensorLike], TensorLike]] = {
    "ReduceSum": lambda over, x: over("sum", x),
    "ReduceProd": lambda over, x: over("prod", x),
    "ReduceMean": lambda over, x: over("mean", x),
    "ReduceMax": lambda over, x: over("max:empty", x),
    "ReduceMin": lambda over, x: over("min:empty", x),
    "ReduceL1": lambda over, x: over("sum", tw.abs(x)),
    "ReduceL2": lambda over, x: tw.sqrt(over("sum", tw.square(convert(x, FLOAT64)))),
    "ReduceSumSquare": lambda over, x: over("sum", tw.square(_wide(x))),
    "ReduceLogSum": lambda over, x: tw.log(over("sum", _wide(x))),
    "ReduceLogSumExp": lambda over, x: over("logsumexp", x),
}


def awaited_axes(step: Step) -> str:
    """The tensor that holds a step's axes, if they are not known yet. Otherwise ""."""
    return step.inputs[1] if step.op in _REDUCE_OPS and len(step.inputs) > 1 else ""


def with_axes(step: Step, axes: Sequence[int]) -> Step:
    """A Reduce op with the value of its second input."""
    is_noop = step.attributes.get("noop_with_empty_axes")
    attributes = {**step.attributes, "axes": tuple(axes) or (() if is_noop else None)}
    return dataclasses.replace(step, inputs=step.inputs[:1], attributes=attributes)


def settle(step: Step, data: TensorSpec, opset: int) -> Step:
    """The step with "axes" among its attributes if they are known, and with its results' types."""
    if step.op not in _REDUCE_OPS:
        step = dataclasses.replace(
            step, attributes={**step.attributes, "axes": _axes(step, data.shape, opset)}
        )
    elif not awaited_axes(step):
        step = with_axes(step, step.attributes.get("axes") or ())

    shapes: list[Shape | None] = [None] * len(step.outputs)
    if data.shape is not None and not awaited_axes(step):
        along = Along(step.attributes["axes"], bool(step.attributes.get("keepdims", 1)), None)
        try:
            reduced = AXIS_OPS["sum"].shape(along, [data.shape])  # type: ignore[list-item]
        except TilewiseError:
            raise BadValueError(
                f"{step.label} works along the axes {list(along.axes or ())}, but '{data.name}' "
                f"has {len(data.shape)}. Name each axis once, and within that rank."
            ) from None
        shapes = [data.shape if step.op in (*SOFTMAX_OPS, *NORM_OPS) else reduced, reduced, reduced]
    dtypes = [INT64 if step.op in ARG_OPS else step.dtype]
    if len(step.outputs) > 1:
        stashed = numpy_dtype(step.attributes["stash_type"], step.label)
        dtypes += [require_supported(stashed, step.label)] * 2
    outputs = map(TensorSpec, [spec.name for spec in step.outputs], dtypes, shapes)
    return dataclasses.replace(step, outputs=tuple(outputs))


def _axes(step: Step, shape: Shape | None, opset: int) -> tuple[int, ...]:
    axis: int = step.attributes["axis"]
    is_single = step.op in SOFTMAX_OPS and opset >= _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS
    if is_single or step.op in ARG_OPS:
        return (axis,)
    if shape is not None and not -len(shape) <= axis < len(shape):
        return (axis,)  # Refused with the other bad axes.
    if shape is None and not -_MOST_AXES <= axis < 0:
        raise BadValueError(
            f"{step.label} works from axis {axis} on, but the rank of its data is unknown. "
            "Use --input-shape, and make any axes before it constants."
        )
    return tuple(range(axis, 0 if axis < 0 else len(shape or ())))


def apply_along_axes(step: Step, operands: Sequence[TensorLike]) -> tuple[TensorLike, ...]:
    """The values of a settled step's outputs."""
    if name := awaited_axes(step):
        raise UnsupportedError(f"Its axes are the input '{name}', so it can only be run.")
    x, *others = operands
    axes, keepdims = step.attributes["axes"], step.attributes.get("keepdims", 1)

    def over(name: str, *given: TensorLike) -> TensorLike:
        return reductions.call_along(name, given, axes, keepdims)

    results: list[Any]
    if step.op in _REDUCE_OPS:
        results = [_REDUCE_OPS[step.op](over, x)]
    elif step.op in ARG_OPS:
        last = ":last" if step.attributes.get("select_last_index") else ""
        results = [over(f"{step.op.lower()}{last}", x)]
    elif step.op in SOFTMAX_OPS:
        results = [over("softmax:empty" if step.op == "Softmax" else "log_softmax:empty", x)]
    else:
        eps = step.attributes["epsilon"]
        norm: Any = reductions.rms_norm if step.op == "RMSNormalization" else reductions.layer_norm
        results = [norm(x, *others, axis=axes, eps=eps)]
        if len(step.outputs) > 1:
            spread = tw.sqrt(tw.add(over("var", _wide(x), 0), eps))
            results += [over("mean", _wide(x)), tw.reciprocal(spread)]
    return tuple(
        convert(result, spec.dtype) for result, spec in zip(results, step.outputs, strict=False)
    )
