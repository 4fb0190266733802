"""Reading and normalizing arrays for a model's inputs, with a note on whatever goes unused."""

from collections.abc import Iterable, Mapping, Sequence

from tilewise.frontends.onnx.tensors import Array, TensorSpec, is_float
from tilewise.npu.datasets.images import ImageOptions, normalize_array
from tilewise.npu.datasets.sample_files import SampleFile

# Enough to show the kinds, where a data set has a label file for each of thousands of images.
_NAMES_IN_A_NOTE = 10


def abridged(names: Sequence[str]) -> str:
    """Some names, with one of each suffix before a second of any."""
    first_of_kind = {name.rpartition(".")[2].lower(): name for name in reversed(names)}
    shown = list(dict.fromkeys([*sorted(first_of_kind.values()), *names]))[:_NAMES_IN_A_NOTE]
    rest = len(names) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


class SampleReader:
    def __init__(self, inputs: Sequence[TensorSpec], options: ImageOptions) -> None:
        self._inputs = [spec.name for spec in inputs]
        self._options = options
        self._names: set[str] = set()
        self._not_normalized: set[str] = set()

    def read(self, file: SampleFile, inputs: Sequence[TensorSpec]) -> dict[str, Array]:
        arrays = file.read(inputs, self._options)
        self.record_names(file.array_names())
        if not file.is_image:
            return self.normalized(arrays)
        self._not_normalized.update(name for name, it in arrays.items() if not is_float(it.dtype))
        return arrays

    def record_names(self, names: Iterable[str]) -> None:
        self._names.update(names)

    def normalized(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        results = {}
        for name, array in arrays.items():
            result = normalize_array(array, self._options, is_only_input=len(self._inputs) == 1)
            if result is None:
                self._not_normalized.add(name)
            results[name] = array if result is None else result
        return results

    @property
    def notes(self) -> list[str]:
        notes = []
        if unused := sorted(self._names.difference(self._inputs)):
            notes.append(f"These arrays are for no input, and were not read: {abridged(unused)}.")
        if self._options.normalizes and self._not_normalized:
            scope = "with that many channels" if self._options.arrays else "read from images"
            notes.append(
                f"The mean and std were not applied to {abridged(sorted(self._not_normalized))}: "
                f"for this target they apply only to float inputs {scope}."
            )
        return notes
