"""Streaming models, whose outputs are fed back as the next call's inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from tilewise._errors import BadTypeError, BadValueError
from tilewise.frontends.onnx.loader import model_inputs, true_inputs
from tilewise.frontends.onnx.tensors import Array, TensorSpec
from tilewise.ir.shapes import UNKNOWN_SIZE
from tilewise.npu.datasets.samples import JoinedSamples, Sample, Samples
from tilewise.npu.graph.values import numeric_outputs, sizes_of
from tilewise.npu.simulation.running import open_model, run_in_order

StateLike: TypeAlias = Mapping[str, str] | Iterable[str] | None


def read_states(given: StateLike) -> dict[str, str]:
    """From each output's name to its input's."""
    if not isinstance(given, Iterable | None):
        raise BadTypeError(f"state is {type(given).__name__}. Give {{output name: input name}}.")
    if isinstance(given, Mapping):
        pairs = [(str(output), str(name)) for output, name in given.items()]
    else:
        words = map(str, [given] if isinstance(given, str) else given or ())
        pairs = [(output, name) for output, _, name in (word.partition("=") for word in words)]
    for side in zip(*pairs, strict=True):
        if len(set(side)) < len(side) and (twice := max(side, key=side.count)):
            raise BadValueError(f"--state names '{twice}' twice. Give it once.")
    return dict(pairs)


def check_states(model: ir.Model, states: Mapping[str, str]) -> None:
    outputs = {str(value.name): value for value in numeric_outputs(model)}
    inputs = {str(value.name): value for value in true_inputs(model)}
    for output, name in states.items():
        if output not in outputs or name not in inputs:
            fault = f"'{name}' is not an input" if name else f"'{output}' has no input"
            fault = fault if output in outputs else f"'{output}' is not an output"
            raise BadValueError(
                f"--state takes OUTPUT=INPUT, and {fault}. The model's outputs are: "
                f"{', '.join(outputs)}. Its inputs are: {', '.join(inputs)}."
            )
        given, taken = outputs[output], inputs[name]
        sizes = sizes_of(given), sizes_of(taken)
        fits = all(None in pair or pair[0] == pair[1] for pair in zip(*sizes, strict=False))
        fits &= given.shape is None or taken.shape is None or len(sizes[0]) == len(sizes[1])
        if not fits or given.dtype not in (None, taken.dtype):
            raise BadValueError(
                f"--state {output}={name} can't be fed back: the output is {given.dtype} "
                f"{given.shape}, and the input {taken.dtype} {taken.shape}. Name its own input."
            )
    if states and len(states) == len(inputs):
        raise BadValueError(
            "--state names every input, so the samples would have none left to give."
        )


def as_stream(
    model: ir.Model,
    states: Mapping[str, str],
    read: Callable[[Sequence[TensorSpec]], Samples | JoinedSamples],
) -> tuple[Samples, list[str]]:
    """The samples in order, each with the state that the model has there, and notes on them.

    `read` gives the samples for some of the inputs. The state starts as given, or as zeros.
    """
    inputs = model_inputs(model)
    try:
        samples = read(inputs)
        next(samples.read(by_name=True))
        start = {}
    except BadValueError:
        samples = read([spec for spec in inputs if spec.name not in states.values()])
        first = next(samples.read(by_name=True))
        start = {
            spec.name: _zeros(spec, inputs, first) for spec in inputs if spec.name not in first
        }
    with open_model(model, "a sample of the stream") as run:
        steps = run_in_order(run, (start | sample for sample in samples.read(by_name=True)), states)
        return Samples((fed for fed, _ in steps), inputs), samples.notes


def _zeros(state: TensorSpec, inputs: Sequence[TensorSpec], sample: Sample) -> Array:
    """A size that has a name, such as the batch's, is that of the other inputs."""
    named: dict[object, int] = {
        size: actual
        for spec in inputs
        if spec.name in sample
        for size, actual in zip(spec.shape or (), sample[spec.name].shape, strict=False)
        if size is not UNKNOWN_SIZE
    }
    sizes = [size if isinstance(size, int) else named.get(size, -1) for size in state.shape or ()]
    if state.shape is None or -1 in sizes:
        raise BadValueError(
            f"The state '{state.name}' has no fixed shape, so it can't start as zeros. Put it in "
            f"the samples, or add: --input-shape {state.name}=1,..."
        )
    return np.zeros(sizes, state.dtype)
