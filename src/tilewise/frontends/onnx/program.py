"""A model as one kernel, with the list of its arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, TilewiseError
from tilewise.frontends.onnx.nodes import OPS_ALONG_AXES
from tilewise.frontends.onnx.operators import TensorLike, apply_step, convert
from tilewise.frontends.onnx.reductions import apply_along_axes, awaited_axes, with_axes
from tilewise.frontends.onnx.steps import Step
from tilewise.frontends.onnx.tensors import Array, TensorSpec, match_names
from tilewise.ir.lazy import lazy
from tilewise.ops.traced import as_traced
from tilewise.runtime.arguments import as_host_argument
from tilewise.runtime.graph_kernel import GraphKernel

# Sees each tensor by name as it is computed, and returns the value to go on with.
Visitor = Callable[[str, TensorLike], TensorLike]

_MOST_READY_LAYOUTS = 256


@dataclass(frozen=True)
class AxisView:
    """A per-axis scale or zero point, with axes of size 1 appended so that it broadcasts."""

    source: TensorSpec
    trailing_axes: int

    @property
    def spec(self) -> TensorSpec:
        name = f"{self.source.name}:axis{-1 - self.trailing_axes}"
        shape = (*(self.source.shape or ("?",)), *(1,) * self.trailing_axes)
        return TensorSpec(name, self.source.dtype, shape)

    def apply(self, array: Any) -> Any:
        return array.reshape((-1, *(1,) * self.trailing_axes))


def _unchanged(name: str, value: TensorLike) -> TensorLike:
    return value


@dataclass(frozen=True)
class Program:
    """The kernel's arguments are the inputs, then the array constants, then views of inputs.

    One-element constants are in `scalars`, and are compiled into the kernel.
    """

    inputs: Sequence[TensorSpec]
    constants: Mapping[str, Array]
    views: Sequence[AxisView]
    scalars: Mapping[str, np.generic]
    steps: Sequence[Step]
    outputs: Sequence[TensorSpec]
    precision: str
    visit: Visitor = _unchanged
    # The values of the inputs that a call may leave out.
    defaults: Mapping[str, Array] = field(default_factory=dict)
    # Initializers that are inputs too are constants here, and inputs with defaults there.
    overridable: "Program | None" = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the kernel, which is made again from the steps.
        return Program, tuple(getattr(self, field.name) for field in fields(self))

    @lazy
    def arguments(self) -> list[TensorSpec]:
        constants = [TensorSpec(name, a.dtype, a.shape) for name, a in self.constants.items()]
        return [*self.inputs, *constants, *(view.spec for view in self.views)]

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    @lazy
    def kernel(self) -> GraphKernel:
        """The whole model as one kernel, which always returns a tuple."""

        def model(*arguments: TensorLike) -> tuple[TensorLike, ...]:
            scalars = {name: as_traced(value) for name, value in self.scalars.items()}
            return self.evaluate(arguments, scalars)

        return GraphKernel(model, precision=self.precision)

    @property
    def optional_inputs(self) -> list[TensorSpec]:
        other = self.overridable
        return (
            [] if other is None else [spec for spec in other.inputs if spec.name in other.defaults]
        )

    def taking(self, names: Iterable[str]) -> "Program":
        """The program for a call that gives these inputs."""
        other = self.overridable
        return self if other is None or other.defaults.keys().isdisjoint(names) else other

    def with_axes_from(self, feeds: Mapping[str, Any]) -> "Program":
        """The program for a call. Where an input holds a node's axes, each value has a kernel."""
        if not self._axes_inputs:
            return self
        arguments = dict(zip((spec.name for spec in self.inputs), self.bind(feeds), strict=False))
        axes = {name: tuple(_as_list(arguments[name])) for name in self._axes_inputs}
        key = tuple(axes.values())
        if key not in self._by_axes:
            steps = [
                with_axes(step, axes[name]) if (name := awaited_axes(step)) else step
                for step in self.steps
            ]
            self._by_axes[key] = replace(self, steps=steps)
        return self._by_axes[key]

    @lazy
    def _axes_inputs(self) -> list[str]:
        return list(filter(None, map(awaited_axes, self.steps)))

    @lazy
    def _by_axes(self) -> dict[object, "Program"]:
        return {}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        key = _plain_layouts(feeds)
        if names := self._ready.get(key):
            results = self.kernel(*feeds.values(), *self.constants.values())
            return dict(zip(names, results, strict=False))
        program = self.taking(feeds).with_axes_from(feeds) if isinstance(feeds, Mapping) else self
        arguments = program.bind(feeds)
        results = program.kernel(*arguments)
        named = program.name_results(results)
        given, taken = [*feeds.values(), *self.constants.values(), *results], named.values()
        is_in_order = program is self and list(feeds) == [spec.name for spec in self.inputs]
        if key and is_in_order and list(map(id, given)) == list(map(id, [*arguments, *taken])):
            if len(self._ready) >= _MOST_READY_LAYOUTS:
                self._ready.clear()
            self._ready[key] = self.output_names
        return named

    @lazy
    def _ready(self) -> dict[object, list[str]]:
        """The output names, by the layouts of feeds that need no conversion, and no new check."""
        return {}

    def bind(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The kernel's arguments for these inputs."""
        if not isinstance(feeds, Mapping):
            raise BadTypeError(
                f"The inputs are given as {type(feeds).__name__}. Give {{input name: array}}."
            )
        feeds = {**self.defaults, **feeds}
        match_names(feeds, self.inputs, "The call")
        arrays = {spec.name: _fit(spec, feeds[spec.name]) for spec in self.inputs}
        views = [view.apply(arrays[view.source.name]) for view in self.views]
        return [*arrays.values(), *self.constants.values(), *views]

    def placeholders(self) -> list[Array]:
        """The kernel's arguments with inputs of the declared shapes that take no memory."""
        return self.bind(
            {
                spec.name: np.broadcast_to(np.zeros((), spec.dtype), spec.static_shape())
                for spec in self.inputs
            }
        )

    def name_results(self, results: Sequence[Any]) -> dict[str, Any]:
        """The kernel's results by output name."""
        named = {}
        for spec, result in zip(self.outputs, results, strict=True):
            array = np.asarray(result) if isinstance(result, np.generic) else result
            # A scalar of shape [1, 1, 1] adds axes, though it is no argument.
            missing_axes = len(spec.shape or ()) - len(array.shape)
            if missing_axes > 0:
                array = array.reshape((*(1,) * missing_axes, *array.shape))
            named[spec.name] = array
        return named

    def evaluate(
        self, arguments: Sequence[TensorLike], scalars: Mapping[str, TensorLike]
    ) -> tuple[TensorLike, ...]:
        """Apply every step, to traced values or to arrays. Each is dropped after its last use."""
        values: dict[str, TensorLike] = {"": None, **scalars}
        for spec, argument in zip(self.arguments, arguments, strict=True):
            values[spec.name] = self.visit(spec.name, argument)
        for step, expired in zip(self.steps, self._expiring, strict=True):
            try:
                apply = apply_along_axes if step.op in OPS_ALONG_AXES else apply_step
                results = apply(step, [values[name] for name in step.inputs])
            except TilewiseError as error:
                raise type(error)(f"{step.label}: {error}") from None
            for spec, result in zip(step.outputs, results, strict=True):
                if spec.name:
                    values[spec.name] = self.visit(spec.name, result)
            for name in expired:
                del values[name]
        return tuple(convert(values[spec.name], spec.dtype) for spec in self.outputs)

    @lazy
    def _expiring(self) -> list[set[str]]:
        """For each step, the tensors that nothing needs after it."""
        needed = {"", *self.output_names}
        expiring = []
        for step in reversed(self.steps):
            expiring.append(set(step.inputs) - needed)
            needed.update(step.inputs)
        return expiring[::-1]


def _plain_layouts(feeds: Any) -> object:
    """A key for a dictionary of NumPy arrays, and None for anything else."""
    if type(feeds) is not dict:
        return None
    key = []
    for name, array in feeds.items():
        if type(array) is not np.ndarray:
            return None
        key.append((name, array.dtype, array.shape))
    return tuple(key)


def _as_list(array: Any) -> list[int]:
    """The integers in any kind of array, on any device."""
    return [int(size) for size in array.reshape(-1)]


def _fit(spec: TensorSpec, given: Any) -> Any:
    origin = f"The array for '{spec.name}'"
    if isinstance(given, np.ma.MaskedArray):
        fitted = spec.fit(given.data, origin)
        return np.ma.MaskedArray(fitted, np.ma.getmaskarray(given).reshape(fitted.shape))
    if isinstance(given, np.ndarray | np.generic) or not hasattr(given, "dtype"):
        return spec.fit(as_host_argument(given), origin)
    # A PyTorch, Dask or CUDA array stays what it is, so that the results are of its kind too.
    if str(given.dtype).removeprefix("torch.") != spec.dtype.name:
        raise BadTypeError(f"{origin} is {given.dtype}. Convert it to {spec.dtype}.")
    shape = spec.fit_shape(tuple(given.shape), origin)
    return given if len(shape) == len(given.shape) else given.reshape(shape)
