"""Read the parts of a Pulsar2 build config that say what is built, and how it is quantized."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import json5
import onnx_ir as ir

from tilewise._errors import BadValueError, UnsupportedError
from tilewise._files import AnyPath, read_text, require_file
from tilewise.datasets.images import Numbers
from tilewise.datasets.samples import JoinedSamples, Samples
from tilewise.onnx.tensors import TensorSpec
from tilewise.targets.section import Section

DEFAULT_HARDWARE = "AX650"
MAX_CONFIG_BYTES = 256 * 1024

_EVERY = "DEFAULT"
_DEFAULT_SAMPLE_COUNT = 32
_FORMATS = ("Image", "Numpy", "Binary", "NumpyObject")
_DATA_TYPES = {"U8": "uint8", "S8": "int8", "U16": "uint16", "S16": "int16", "FP32": "float32"}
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
class LayerType:
    """One entry of quant.layer_configs: a type for named layers, kinds of op, or a stretch."""

    dtype: str
    layers: tuple[str, ...]
    ops: tuple[str, ...]
    start: tuple[str, ...]
    end: tuple[str, ...]

    @property
    def is_whole_model(self) -> bool:
        return self.start == self.end == (_EVERY,)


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

    @property
    def quantize(self) -> str | None:
        """The type that the config sets from the model's inputs to its outputs, if it does."""
        whole = [entry.dtype for entry in self.layers if entry.is_whole_model]
        return whole[-1] if whole and whole[-1] != "float32" else None

    def without_quantize(self) -> "BuildConfig":
        """For a build whose type is given by a flag. Single layers keep their own."""
        return replace(self, layers=[entry for entry in self.layers if not entry.is_whole_model])

    def layer_types(self, model: ir.Model) -> dict[str, str]:
        """The type of each node that has its own. Names win over stretches, and those over ops."""
        nodes = list(model.graph.all_nodes())
        types: dict[str, str] = {}
        for entry in self.layers:
            types |= {str(node.name): entry.dtype for node in nodes if node.op_type in entry.ops}
        for entry in self.layers:
            types |= {str(node.name): entry.dtype for node in _stretch(model.graph, entry)}
        for entry in self.layers:
            types |= {str(node.name): entry.dtype for node in nodes if node.name in entry.layers}
        return types

    def samples(
        self, inputs: Sequence[TensorSpec], mean: Numbers = None, std: Numbers = None
    ) -> JoinedSamples:
        """The calibration data for a model with these inputs. `mean` and `std` replace its own."""
        names = [spec.name for spec in inputs]
        listed = {dataset.tensor: dataset for dataset in self.datasets}
        for name in listed.keys() - {*names, _EVERY}:
            raise BadValueError(
                f"{self.path}: quant.input_configs names '{name}', which is not an input. "
                f"The model's inputs are: {', '.join(names)}."
            )
        shares: dict[Dataset, list[TensorSpec]] = {}
        for spec in inputs:
            dataset = listed.get(spec.name, listed.get(_EVERY))
            if dataset is None:
                raise BadValueError(
                    f"{self.path}: quant.input_configs has no data for input '{spec.name}'. "
                    "Add an entry for it, or give --calibration."
                )
            shares.setdefault(dataset, []).append(spec)
        return JoinedSamples([self._read(*share, mean, std) for share in shares.items()])

    def is_bgr(self, inputs: Sequence[TensorSpec]) -> bool:
        """Whether images for these inputs have blue first."""
        usual = self.colour_orders.get(_EVERY)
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


def read_config(path: AnyPath) -> BuildConfig:
    """Keys that concern only the vendor's later steps are left unread."""
    file = Path(path)
    root = _parse(file)
    quant = root.section("quant")
    model = root.optional("input", str)
    return BuildConfig(
        path=file,
        model=_locate(model, file) if model else None,
        target=root.optional("target_hardware", str) or None,
        input_shapes=_read_shapes(root),
        datasets=[_read_dataset(entry, file) for entry in quant.sections("input_configs")],
        layers=[
            _read_layer_type(entry)
            for entry in quant.sections("layer_configs")
            if "data_type" in entry.entries
        ],
        colour_orders={
            entry.get("tensor_name", str, _EVERY): entry.get("tensor_format", str, "").upper()
            for entry in root.sections("input_processors")
        },
        calibration_method=quant.get("calibration_method", str, "MinMax"),
    )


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
    """The config is a protobuf message, whose JSON takes targetHardware too, and 10.0 for 10."""
    plain = {}
    for key, value in entries.items():
        whole = isinstance(value, float) and value.is_integer()
        plain[re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()] = int(value) if whole else value
    return plain


def _locate(name: str, config: Path) -> Path:
    """Pulsar2 reads paths from the working folder. Failing that, look beside the config."""
    beside = config.parent / name
    return beside if beside.exists() and not Path(name).exists() else Path(name)


def _read_shapes(root: Section) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for entry in filter(str.strip, root.get("input_shapes", str, "").split(";")):
        name, _, sizes = entry.replace(" ", "").rpartition(":")
        if not name or not re.fullmatch(r"[0-9]{1,18}([xX][0-9]{1,18})*", sizes):
            raise root.error("input_shapes", f"has {entry!r}. Write: input:1x3x224x224;mask:1x64")
        shapes[name] = tuple(map(int, sizes.lower().split("x")))
    return shapes


def _read_dataset(entry: Section, config: Path) -> Dataset:
    return Dataset(
        tensor=entry.get("tensor_name", str, _EVERY),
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


def _stretch(graph: ir.Graph, entry: LayerType) -> set[ir.Node]:
    """The nodes on a path from a start tensor to an end tensor."""
    if not entry.start or not entry.end:
        return set()
    values = ir.convenience.create_value_mapping(graph)

    def named(names: tuple[str, ...], default: Iterable[ir.Value]) -> list[ir.Value]:
        return list(default) if _EVERY in names else [values[n] for n in names if n in values]

    first = [user for value in named(entry.start, graph.inputs) for user in value.consumers()]
    last = [node for value in named(entry.end, graph.outputs) if (node := value.producer())]
    return _reach(first, ir.Node.successors) & _reach(last, ir.Node.predecessors)


def _reach(nodes: list[ir.Node], step: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    reached: set[ir.Node] = set()
    while nodes:
        node = nodes.pop()
        if node not in reached:
            reached.add(node)
            nodes.extend(step(node))
    return reached
