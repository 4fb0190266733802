"""Calibration samples, read one at a time however often they are needed."""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tilewise._errors import BadTypeError, BadValueError
from tilewise._files import AnyPath
from tilewise.frontends.onnx.tensors import Array, TensorSpec, is_float, match_names
from tilewise.npu.datasets.images import ImageOptions, Numbers
from tilewise.npu.datasets.sample_files import sample_files
from tilewise.npu.datasets.sample_reader import SampleReader, abridged

Sample: TypeAlias = dict[str, Array]
SampleSource: TypeAlias = AnyPath | Iterable[Mapping[str, ArrayLike]]
_Item = TypeVar("_Item")


class Samples:
    """Checked samples, each with a finite array of the right shape and dtype for every input.

    `limit` keeps the first samples, by file name; None or a negative number keeps all. `mean`,
    `std` and `bgr` apply to images, and with `normalize_arrays` the first two apply to arrays too.
    Bad data is reported when iteration reaches it, and `notes` are complete after one pass.
    """

    def __init__(
        self,
        source: SampleSource,
        inputs: Sequence[TensorSpec],
        *,
        limit: int | None = None,
        mean: Numbers = None,
        std: Numbers = None,
        bgr: bool = False,
        normalize_arrays: bool = False,
    ) -> None:
        self._inputs = inputs
        self._limit = None if limit is None or limit < 0 else limit
        self._reader = SampleReader(inputs, ImageOptions(mean, std, bgr, normalize_arrays))
        self._left_out: list[str] = []
        self._source: Path | Iterable[Mapping[str, ArrayLike]]
        # The number of samples, where it is known before they are read.
        self.count: int | None = None
        if isinstance(source, str | os.PathLike):
            self._source = Path(source)
            with sample_files(self._source, len(inputs)) as found:
                self.count = len(found.samples[: self._limit])
            if found.skipped:
                self._left_out.append(
                    f"Skipped in {source}, as hidden or not a kind of sample: "
                    f"{abridged(found.skipped)}."
                )
            if self.count < len(found.samples):
                self._left_out.append(
                    f"Only the first {self.count} of the {len(found.samples)} samples in {source} "
                    "are used. A calibration_size of -1 takes all."
                )
        elif isinstance(source, Mapping | np.ndarray) or not isinstance(source, Iterable):
            raise BadTypeError(
                "Calibration data is a path or an iterable of {input name: array}, not "
                f"{type(source).__name__}. Put a single sample in a list."
            )
        elif isinstance(source, Iterator):
            self._source = Spool(self._from_mappings(source))
        else:
            self._source = source

    @property
    def notes(self) -> list[str]:
        """What was given and not used."""
        return [*self._left_out, *self._reader.notes]

    def __iter__(self) -> Iterator[Sample]:
        return self.read(by_name=False)

    def read(self, *, by_name: bool) -> Iterator[Sample]:
        """A tar is fastest in its own order; `by_name` insists on the order of the names."""
        if isinstance(self._source, Path):
            samples = self._from_files(self._source, by_name)
        else:
            given = map(self._reader.normalized, self._from_mappings(self._source))
            samples = (_checked(sample, "A normalized sample") for sample in given)
        empty = True
        for sample in samples:
            empty = False
            yield sample
        if empty:
            raise BadValueError("The calibration data is empty. Give at least one sample.")

    def _from_files(self, path: Path, by_name: bool) -> Iterator[Sample]:
        with sample_files(path, len(self._inputs)) as found:
            chosen = found.samples[: self._limit]
            if not by_name:
                chosen.sort(key=lambda files: files[0].offset)
            for files in chosen:
                shares = [self._inputs] if len(files) == 1 else [[spec] for spec in self._inputs]
                sample: Sample = {}
                for file, inputs in zip(files, shares, strict=True):
                    sample |= _checked(self._reader.read(file, inputs), file.label)
                yield sample

    def _from_mappings(self, source: Iterable[Mapping[str, ArrayLike]]) -> Iterator[Sample]:
        for index, given in enumerate(itertools.islice(source, self._limit)):
            label = f"Calibration sample {index}"
            if not isinstance(given, Mapping):
                raise BadTypeError(
                    f"{label} is {type(given).__name__}. Give a dict of {{input name: array}}."
                )
            if any(spec.name not in given for spec in self._inputs):
                match_names(given, self._inputs, label)
            self._reader.record_names(map(str, given))
            sample = {spec.name: spec.fit(given[spec.name], label) for spec in self._inputs}
            yield _checked(sample, label)


class JoinedSamples:
    """Samples whose inputs come from separate data sets, paired in the order of their names."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self._parts = parts
        self.count = min((part.count for part in parts if part.count is not None), default=None)

    @property
    def notes(self) -> list[str]:
        notes = [note for part in self._parts for note in part.notes]
        if len(counts := sorted({part.count or 0 for part in self._parts})) > 1:
            notes.append(
                f"The inputs' data sets hold {counts[0]} to {counts[-1]} samples. "
                f"Only the first {counts[0]} of each are used."
            )
        return list(dict.fromkeys(notes))

    def __iter__(self) -> Iterator[Sample]:
        return self.read(by_name=len(self._parts) > 1)

    def read(self, *, by_name: bool) -> Iterator[Sample]:
        readers = [part.read(by_name=by_name) for part in self._parts]
        for pieces in zip(*readers, strict=False):
            yield {name: array for piece in pieces for name, array in piece.items()}


class Spool(Generic[_Item]):
    """Samples, or the like, in a temporary file, to be read again without the memory."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with this object
        weakref.finalize(self, self._file.close)
        self._offsets: list[int] = []
        for item in items:
            self.append(item)

    def append(self, item: _Item) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> _Item:
        self._file.seek(self._offsets[index])
        item: _Item = pickle.load(self._file)  # The file has no name, and only we wrote it.
        return item

    def __iter__(self) -> Iterator[_Item]:
        return map(self.__getitem__, range(len(self)))


def _checked(sample: Sample, label: str) -> Sample:
    for name, array in sample.items():
        if is_float(array.dtype) and not np.isfinite(array).all():
            found = "NaN" if np.isnan(array).any() else f"a value that is infinite in {array.dtype}"
            raise BadValueError(
                f"{label} holds {found} for input '{name}', so it gives no range. "
                "Fix or remove that sample."
            )
    if sample and not any(array.size for array in sample.values()):
        raise BadValueError(f"{label} is empty: it holds no values. Fix or remove that sample.")
    return sample
