"""A kernel's call on NumPy arrays and Python scalars, prepared once per set of layouts."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadValueError
from tilewise.backends.llvm.machine import Machine
from tilewise.ir.dtypes import Array, as_dtype
from tilewise.runtime.cpu.launch import Launch
from tilewise.runtime.signature import Signature
from tilewise.schedule.layout import Layout, check_distinct_elements


def _layout(array: Array) -> Layout:
    return Layout(array.dtype, array.shape, array.strides)


class HostCall:
    def __init__(
        self, signature: Signature, arguments: Sequence[Any], out: Sequence[Array] | None
    ) -> None:
        self._signature = signature
        self._scalars = [
            (place, operand.dtype)
            for place, operand in enumerate(signature.operands)
            if not isinstance(arguments[place], np.ndarray)
        ]
        self._array_places = [n for n, it in enumerate(arguments) if isinstance(it, np.ndarray)]
        inputs = [_layout(array) for array in self._as_arrays(arguments)]
        shapes = signature.output_shapes([layout.shape for layout in inputs])
        if out is not None:
            shapes = signature.check_out(shapes, [(as_dtype(it.dtype), it.shape) for it in out])
            check_distinct_elements([_layout(array) for array in out])
        self._parts = signature.parts(shapes)
        self.launches = [
            Launch(
                part.graph,
                [inputs[place] for place in part.inputs],
                part.shape,
                None if out is None else [_layout(out[place]) for place in part.outputs],
            )
            for part in self._parts
        ]
        self._is_one_launch = len(self._parts) == 1 and len(self._parts[0].inputs) == len(inputs)
        self._only_scalars = len(self._scalars) == len(inputs)
        self._makes_outputs = out is None

    def compile(self, machine: Machine | None = None) -> "HostCall":
        for launch in self.launches:
            launch.compile(machine)
        return self

    def quickest_form(self) -> Callable[[Sequence[Any], Sequence[Array] | None], Any]:
        """This call, as a function. In the commonest case it skips all that does not apply."""
        launch = self.launches[0]
        is_plain = self._is_one_launch and not (
            self._scalars or self._only_scalars or self._signature.returns_tuple
        )
        if not (is_plain and launch.is_one_traversal and self._makes_outputs):
            return self.__call__
        run, [(dtype, shape, strides)] = launch.traversal.run, launch.outputs

        def call(arguments: Sequence[Any], _: Sequence[Array] | None) -> Array:
            result: Array = np.ndarray(shape, dtype, None, 0, strides)
            run((*arguments, result))
            return result

        return call

    def _as_arrays(self, arguments: Sequence[Any]) -> list[Array]:
        self._signature.check_scalars(arguments)
        arrays = list(arguments)
        for place, dtype in self._scalars:
            arrays[place] = np.array(arguments[place], dtype)
        return arrays

    def __call__(self, arguments: Sequence[Any], out: Sequence[Array] | None) -> Any:
        arrays = self._as_arrays(arguments) if self._scalars else arguments
        if out is not None and (moved := self._copy_overlaps(arguments, out)):
            # A copy may lie differently from its original.
            originals = [moved.get(place, value) for place, value in enumerate(arguments)]
            return HostCall(self._signature, originals, out).compile()(originals, out)

        results = self.launches[0](arrays, out) if self._is_one_launch else self._each(arrays, out)
        if self._only_scalars and out is None:
            results = [result[()] for result in results]
        return tuple(results) if self._signature.returns_tuple else results[0]

    def _each(self, arrays: Sequence[Array], out: Sequence[Array] | None) -> Sequence[Array]:
        results: dict[int, Array] = {}
        for part, launch in zip(self._parts, self.launches, strict=True):
            given = None if out is None else [out[place] for place in part.outputs]
            computed = launch([arrays[place] for place in part.inputs], given)
            results.update(zip(part.outputs, computed, strict=True))
        return [results[place] for place in range(len(results))]

    def _copy_overlaps(self, arguments: Sequence[Any], out: Sequence[Array]) -> dict[int, Array]:
        """Copies of the inputs that writing `out` could change before they are read."""
        copies = {}
        for target in out:
            if not target.flags.writeable:
                raise BadValueError("out= is read-only. Pass a writable array.")
            for place in self._array_places:
                array = arguments[place]
                if np.may_share_memory(array, target) and not self._reads_first(array, target):
                    copies[place] = array.copy(order="K")
        if len(out) > 1 and any(np.shares_memory(*two) for two in itertools.combinations(out, 2)):
            raise BadValueError("Two arrays of out= overlap. Give each result its own memory.")
        return copies

    def _reads_first(self, array: Array, target: Array) -> bool:
        """Within one launch, each element is read before the same element is written."""
        if len(self.launches) > 1:
            return False
        return array is target or (
            (array.shape, array.strides, array.itemsize, array.ctypes.data)
            == (target.shape, target.strides, target.itemsize, target.ctypes.data)
        )
