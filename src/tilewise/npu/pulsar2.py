"""Read the parts of a Pulsar2 build config that say what is built, and how it is quantized."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import json5
import numpy as np
import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise._files import AnyPath, read_text, require_file
from tilewise.frontends.onnx.tensors import TensorSpec
from tilewise.npu.datasets.images import Numbers
from tilewise.npu.datasets.sample_reader import abridged
from tilewise.npu.datasets.samples import JoinedSamples, Samples
from tilewise.npu.layer_configs import EVERY, LayerType, absent_names, node_types, op_types
from tilewise.targets.section import Section

DEFAULT_HARDWARE = "AX650"
MAX_CONFIG_BYTES = 256 * 1024

_DEFAULT_SAMPLE_COUNT = 32
_FORMATS = ("Image", "Numpy", "Binary", "NumpyObject")
_TYPE_NUMBERS = {1: "U8", 2: "S8", 3: "U16", 4: "S16", 5: "U32", 6: "S32", 9: "FP16", 10: "FP32"}
# Protobuf takes an enum's number for its name.
_ENUMS: dict[str, Mapping[int, str]] = {
    "target_hardware": {0: "AX650", 1: "AX620E", 2: "M76H", 5: "M57"},
    "calibration_format": dict(enumerate(_FORMATS)),
    "calibration_method": dict(enumerate(("MinMax", "Percentile", "MSE", "KL"))),
    "tensor_format": dict(enumerate(("AutoColorSpace", "GRAY", "BGR", "RGB", "RGBA"))),
    **dict.fromkeys(("data_type", "weight_data_type", "output_data_type"), _TYPE_NUMBERS),
}
_DATA_TYPES = {"U8": "uint8", "S8": "int8", "U16": "uint16", "S16": "int16"}
_DATA_TYPES |= {"FP16": "float16", "FP32": "float32"}
_TYPE_NAMES = {dtype: name for name, dtype in _DATA_TYPES.items()}
# Keys that change the model or its numbers in ways that are not simulated, with their defaults.
_UNAPPLIED = {
    **dict.fromkeys(("op_processors", "quant_op_processors", "const_processors")),
    "model_type": "ONNX",
}
_UNAPPLIED_QUANT = {
    **dict.fromkeys(("highest_mix_precision", "transformer_opt_level", "enable_smooth_quant")),
    **dict.fromkeys(("enable_easy_quant", "enable_brecq", "enable_lsq", "enable_adaround")),
    "conv_bias_data_type": "S32",
}
_ROOT_KEYS = ("input", "target_hardware", "input_shapes", "quant", "input_processors")
_QUANT_KEYS = ("input_configs", "layer_configs", "calibration_method")
# A name may hold colons, and sizes may be separated by commas, as the entries may.
_SHAPE = re.compile(r"[;,\s]*+([^;,]+?):\s*(\d{1,18}(?:\s*[xX,]\s*\d{1,18})*)\s*(?:[;,\s]+|$)")
# Strings and JavaScript's comments, which stay, or a comment in Python's manner, which goes.
_HASH_COMMENT = re.compile(
    r"""("(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|//.*|/\*(?s:.*?)(?:\*/|\Z))|#.*"""
)


@dataclass(frozen=True)
class Dataset:
    """One entry of quant.input_configs."""

    tensor: str
    path: Path
    format: str
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class BuildConfig:
    path: Path
    model: Path | None
    target: str | None
    input_shapes: dict[str, tuple[int, ...]]
    datasets: list[Dataset]
    layers: list[LayerType]
    colour_orders: dict[str, str]
    calibration_method: str
    notes: list[str]

    @property
    def quantize(self) -> str | None:
        """The type that the config sets from the model's inputs to its outputs, if it does."""
        whole = [entry.dtype for entry in self.layers if entry.is_whole_model]
        return whole[-1] if whole and "float" not in whole[-1] else None

    def without_quantize(self) -> "BuildConfig":
        """For a build whose type is given by a flag. Single layers keep their own."""
        return replace(self, layers=[entry for entry in self.layers if not entry.is_whole_model])

    def layer_types(self, model: ir.Model) -> dict[str, str]:
        """The type of each node that has its own, in the original or in a rewritten model."""
        return node_types(self.layers, model)

    def rewrite_type(self, replaced: str, inserted: Iterable[str]) -> str:
        """The narrowest type of a rewrite's ops. One with no entry has the replaced node's type."""
        by_op = op_types(self.layers)
        types = [by_op.get(op, replaced) for op in inserted]
        return min(types, key=lambda dtype: np.dtype(dtype).itemsize, default=replaced)

    def notes_on(self, model: ir.Model) -> list[str]:
        absent = list(dict.fromkeys(absent_names(self.layers, model)))
        if not absent:
            return []
        return [
            f"The config's layer_configs name {abridged(absent)}, which the model lacks, "
            "so those names set no type here."
        ]

    def samples(
        self, inputs: Sequence[TensorSpec], mean: Numbers = None, std: Numbers = None
    ) -> JoinedSamples:
        """The calibration data for a model with these inputs. `mean` and `std` replace its own."""
        names = [spec.name for spec in inputs]
        listed = {dataset.tensor: dataset for dataset in self.datasets}
        for name in listed.keys() - {*names, EVERY}:
            raise BadValueError(
                f"{self.path}: quant.input_configs names '{name}', which is not an input. "
                f"The model's inputs are: {', '.join(names)}."
            )
        shares: dict[Dataset, list[TensorSpec]] = {}
        for spec in inputs:
            dataset = listed.get(spec.name, listed.get(EVERY))
            if dataset is None:
                raise BadValueError(
                    f"{self.path}: quant.input_configs has no data for input '{spec.name}'. "
                    "Add an entry for it, or give --calibration."
                )
            shares.setdefault(dataset, []).append(spec)
        return JoinedSamples([self._read(*share, mean, std) for share in shares.items()])

    def is_bgr(self, inputs: Sequence[TensorSpec]) -> bool:
        """Whether images for these inputs have blue first."""
        usual = self.colour_orders.get(EVERY)
        return any(self.colour_orders.get(spec.name, usual) == "BGR" for spec in inputs)

    def _read(
        self, dataset: Dataset, inputs: list[TensorSpec], mean: Numbers, std: Numbers
    ) -> Samples:
        if dataset.format == "NumpyObject":
            raise UnsupportedError(
                f"{self.path}: NumpyObject data is pickled, and unpickling can run code. Save each "
                'sample as an .npz, np.savez(path, **inputs), and set the format to "Numpy".'
            )
        return Samples(
            dataset.path,
            inputs,
            limit=dataset.size,
            mean=dataset.mean or None if mean is None else mean,
            std=dataset.std or None if std is None else std,
            bgr=self.is_bgr(inputs),
        )


def stretch_entry(start: Iterable[str], end: str, dtype: str) -> dict[str, object]:
    """For layer_configs. Tensor names outlast a rewrite; node names do not."""
    ends = {"start_tensor_names": list(start), "end_tensor_names": [end]}
    return {**ends, "data_type": _TYPE_NAMES[dtype]}


def layers_entry(nodes: Iterable[str], dtype: str) -> dict[str, object]:
    """For layer_configs, where the model will not be rewritten again."""
    return {"layer_names": list(nodes), "data_type": _TYPE_NAMES[dtype]}


def read_config(path: AnyPath) -> BuildConfig:
    """Keys that concern only the vendor's later steps are left unread."""
    file = Path(path)
    root = _parse(file)
    quant = root.section("quant")
    model = root.optional("input", str)
    typed = (it for it in quant.sections("layer_configs") if "data_type" in it.entries)
    layers = list(map(_read_layer_type, typed))
    return BuildConfig(
        path=file,
        model=_locate(model, file) if model else None,
        target=root.optional("target_hardware", str) or None,
        input_shapes=_read_shapes(root),
        datasets=[_read_dataset(entry, file) for entry in quant.sections("input_configs")],
        layers=layers,
        colour_orders={
            entry.get("tensor_name", str, EVERY): entry.get("tensor_format", str, "").upper()
            for entry in root.sections("input_processors")
        },
        calibration_method=quant.get("calibration_method", str, "MinMax"),
        notes=list(_notes(root, layers)),
    )


def _notes(root: Section, layers: list[LayerType]) -> Iterator[str]:
    quant = root.section("quant")
    checks = [(root, _UNAPPLIED), (quant, _UNAPPLIED_QUANT)]
    for entry in quant.sections("layer_configs"):
        usual = {"weight_data_type": "S8", "output_data_type": entry.entries.get("data_type")}
        checks.append((entry, usual))
    keys = dict.fromkeys(
        key
        for section, defaults in checks
        for key, default in defaults.items()
        if (value := section.entries.get(key)) and str(value).upper() != str(default).upper()
    )
    if keys:
        yield (
            f"The config sets {', '.join(keys)}, which Tilewise does not apply. "
            "Pulsar2's result may differ from this one."
        )
    if any("float" in entry.dtype for entry in layers):
        yield "The config keeps some layers in float. Here they are judged as quantized ones."
    for section, known in ((root, _ROOT_KEYS), (quant, _QUANT_KEYS)):
        for key in section.entries.keys() - known:
            # Pulsar2 adds keys with each version, so only a slip of a letter or two is pointed out.
            if close := difflib.get_close_matches(key, known, 1, cutoff=0.9):
                yield f"The config's {section.path}{key} is not read. Did you mean {close[0]}?"


def _parse(file: Path) -> Section:
    if require_file(file, "config").stat().st_size > MAX_CONFIG_BYTES:
        raise BadValueError(f"The config {file} is over 256 KiB, the limit. Is it the right file?")
    if file.suffix.lower() in (".yaml", ".yml", ".toml", ".prototxt"):
        raise UnsupportedError(f"The config {file} is not JSON, the only form read. Convert it.")
    text = _HASH_COMMENT.sub(lambda found: found[1] or "", read_text(file, "config"))
    try:
        entries = json5.loads(text, object_hook=_as_protobuf_reads)
    except ValueError as error:
        place = str(error).replace("<string>:", "line ")
        raise BadValueError(f"The config {file} is not valid JSON: {place}.") from None
    except RecursionError:
        raise BadValueError(f"The config {file} is nested too deeply for a config.") from None
    if not isinstance(entries, dict):
        raise BadValueError(f"The config {file} must be one JSON object, in braces.")
    return Section(entries, str(file))


def _as_protobuf_reads(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The config is a protobuf message, whose JSON takes targetHardware, 10.0 and "10" too."""
    plain = {}
    for key, value in entries.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
        if name in ("calibration_size", "calibration_mean", "calibration_std"):
            value = list(map(_unquoted, value)) if isinstance(value, list) else _unquoted(value)
        if type(value) is int:
            value = _ENUMS.get(name, {}).get(value, value)
        plain[name] = int(value) if isinstance(value, float) and value.is_integer() else value
    return plain


def _unquoted(number: object) -> object:
    try:
        return float(number) if isinstance(number, str) else number
    except ValueError:
        return number


def _locate(name: str, config: Path) -> Path:
    """Pulsar2 reads paths from the working folder. Failing that, look beside the config."""
    path = Path(name.replace("\\", "/"))
    # Unlike pathlib's, this test does not raise on an overlong name.
    return next(filter(os.path.exists, (Path(name), path, config.parent / path)), path)


def _read_shapes(root: Section) -> dict[str, tuple[int, ...]]:
    shapes, position = {}, 0
    text = ";".join(root.several("input_shapes", str)).strip(";, \t\r\n")
    while position < len(text):
        if (found := _SHAPE.match(text, position)) is None:
            raise root.error(
                "input_shapes", f"has {text[position:]!r:.60}. Write: input:1x3x224x224;mask:1x64"
            )
        shapes[found[1].strip()] = tuple(map(int, re.findall(r"\d+", found[2])))
        position = found.end()
    return shapes


def _read_dataset(entry: Section, config: Path) -> Dataset:
    return Dataset(
        tensor=entry.get("tensor_name", str, EVERY),
        path=_locate(entry.get("calibration_dataset", str), config),
        format=entry.choice("calibration_format", _FORMATS, "Image"),
        # In protobuf, 0 is the same as leaving the number out.
        size=entry.optional("calibration_size", int) or _DEFAULT_SAMPLE_COUNT,
        mean=entry.several("calibration_mean", float),
        std=entry.several("calibration_std", float),
    )


def _read_layer_type(entry: Section) -> LayerType:
    return LayerType(
        dtype=_DATA_TYPES[entry.choice("data_type", _DATA_TYPES)],
        layers=entry.several("layer_name", str) + entry.several("layer_names", str),
        ops=entry.several("op_type", str) + entry.several("op_types", str),
        start=entry.several("start_tensor_names", str),
        end=entry.several("end_tensor_names", str),
    )
