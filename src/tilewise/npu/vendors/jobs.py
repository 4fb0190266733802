"""What a vendor's compiler is asked and what it answers, as the files of one folder a job."""

import builtins
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from tilewise.frontends.onnx.loader import true_inputs
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.check.weights import has_weights, is_quantized
from tilewise.npu.graph.constants import Folding
from tilewise.npu.vendors.settings import mix_settings
from tilewise.targets.deployment import Deployment

Samples = Iterable[Mapping[str, Array]]

# onnx stamps a model with its newest format, which the older onnx beside a compiler refuses.
_NEWEST_FORMAT = 10
# Under protobuf's 2 GiB by enough for the nodes.
_MAX_INLINE_BYTES = 1_900_000_000
_MAX_MESSAGE_CHARACTERS = 600
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass(frozen=True)
class VendorJob:
    """A model, float or QDQ, the data to quantize it by, and the inputs to simulate, if any.

    An NPU needs fixed shapes, so it takes those of the first calibration sample, and samples of
    other shapes are left out. `preprocess` has ONNX Runtime's own fusions for the HTP run first.
    The deployment's wide nodes are built in 16 bits. `states` are the outputs that the simulator
    feeds back, with their inputs. With `exports`, the outcome has the compiler's own file.
    `patience` is the share of the usual time after which the compiler is taken to hang.
    """

    model: onnx.ModelProto | ir.Model
    deployment: Deployment
    calibration: Samples
    inputs: Samples = ()
    preprocess: bool = False
    states: Mapping[str, str] = field(default_factory=dict)
    exports: bool = False
    patience: float = 1.0


class Layer(NamedTuple):
    """As the compiler has it, after its own fusions. `place` is NPU, CPU or GPU."""

    op: str
    place: str
    name: str


@dataclass(frozen=True)
class Outcome:
    """What a compiler made of a job.

    `status` is built, refused, crashed, hung or missing, and `message` says what went wrong, in
    whole sentences: for a model that was built, in the simulator.

    `bytes` is the traffic to memory, and `partitions` the number of stretches on the NPU.
    `outputs` has the simulator's results for each of the job's inputs, or None for one of another
    shape. It is empty if nothing ran. Rockchip's simulator runs even what it can't build.
    `settings` are those of a mix, where the compiler has names of its own for the tensors.
    """

    name: str
    status: str
    version: str = ""
    message: str = ""
    layers: list[Layer] = field(default_factory=list)
    partitions: int = 0
    cycles: int | None = None
    bytes: int | None = None
    outputs: list[dict[str, Array] | None] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    file: builtins.bytes | None = field(default=None, repr=False)

    @property
    def builds(self) -> bool:
        return self.status == "built"

    @property
    def cpu_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.place != "NPU"]

    def summary(self) -> dict[str, Any]:
        """The `vendor` entry of a report."""
        return {
            "name": self.name,
            "version": self.version or None,
            "builds": self.builds,
            "cpu_layers": [f"{layer.op}:{layer.name}" for layer in self.cpu_layers],
        }


def write_job(job: VendorJob, folder: Path) -> None:
    folder.mkdir()
    model = job.model.clone() if isinstance(job.model, ir.Model) else ir.from_proto(job.model)
    inputs = true_inputs(model)
    names = [str(value.name) for value in inputs]
    calibration = iter(job.calibration)
    first = next(calibration)
    shapes = [first[name].shape for name in names]
    for value, shape in zip(inputs, shapes, strict=True):
        value.shape = ir.Shape(shape)
    save_for_vendor(model, folder / "model.onnx")

    def write(kind: str, samples: Samples) -> list[bool]:
        fits: list[bool] = []
        for sample in samples:
            arrays = [sample[name] for name in names]
            fits.append([array.shape for array in arrays] == shapes)
            if fits[-1]:
                np.savez(folder / f"{kind}{len(fits):06}.npz", *arrays)
        return fits

    write("calibration", itertools.chain([first], calibration))
    simulated = write("input", job.inputs)
    request = {
        **build_settings(model, job.deployment),
        "preprocess": job.preprocess,
        "exports": job.exports,
        "simulate": any(simulated),
        "simulated": simulated,
        "states": dict(job.states),
    }
    (folder / "request.json").write_text(json.dumps(request))


def build_settings(model: ir.Model, deployment: Deployment) -> dict[str, Any]:
    """All that a build script has to know, as JSON."""
    scheme = deployment.scheme
    return {
        "platform": deployment.target.toolchain.platform,
        "opset": model.opset_imports.get("", 0),
        "dtype": scheme.activations,
        "weights": scheme.weights,
        "per_channel": scheme.weights_per_channel,
        "has_weights": has_weights(model),
        "has_constants": any(map(Folding(model).folds, model.graph)),
        "quantize": scheme.activations != "float16" and not is_quantized(model),
        "preprocess": False,
        "inputs": [value.name for value in true_inputs(model)],
        "outputs": [value.name for value in model.graph.outputs],
        "mix": mix_settings(model, deployment),
    }


def save_for_vendor(model: ir.Model, path: Path) -> None:
    model.ir_version = min(model.ir_version, _NEWEST_FORMAT)
    tensors = (value.const_value for value in model.graph.initializers.values())
    large = sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MAX_INLINE_BYTES
    ir.save(model, path, external_data="weights" if large else None)


def read_result(folder: Path) -> dict[str, Any] | None:
    """What the worker wrote once the job had ended: after a crash, only the `exit` status."""
    return _read_record(folder / "result.json")


def read_build(folder: Path) -> dict[str, Any] | None:
    """What the worker knew once the compiler was done, before the simulator ran."""
    return _read_record(folder / "build.json")


def _read_record(path: Path) -> dict[str, Any] | None:
    return json.loads(path.read_text()) if path.exists() else None


def read_outcome(name: str, folder: Path, result: dict[str, Any]) -> Outcome:
    request = json.loads((folder / "request.json").read_text())
    layers = [Layer(*row) for row in result.get("layers", [])]
    stretches = [place for place, _ in itertools.groupby(layer.place for layer in layers)]
    message = ""
    if cause := result.get("message"):
        failure = "can't simulate" if result["builds"] else "can't build"
        message = f"{name} {failure} the model: {as_sentence(cause)}"
    return Outcome(
        name,
        "built" if result["builds"] else "refused",
        result["version"],
        message,
        layers,
        result.get("partitions", stretches.count("NPU")),
        result.get("cycles"),
        result.get("bytes"),
        _read_outputs(request, folder),
        result.get("settings", {}),
        (folder / result["file"]).read_bytes() if result["builds"] and "file" in result else None,
    )


def _read_outputs(request: dict[str, Any], folder: Path) -> list[dict[str, Array] | None]:
    paths = sorted(folder.glob("output*.npz"), reverse=True)
    if not paths or len(paths) != sum(request["simulated"]):
        return []

    def read(path: Path) -> dict[str, Array]:
        with np.load(path) as arrays:
            return dict(zip(request["outputs"], arrays.values(), strict=False))

    return [read(paths.pop()) if ran else None for ran in request["simulated"]]


def as_sentence(text: str) -> str:
    """A compiler's words on one line, of a length to read."""
    line = " ".join(_COLOUR.sub("", text).split()).rstrip(".!")
    return line[:_MAX_MESSAGE_CHARACTERS] + ("..." if line[_MAX_MESSAGE_CHARACTERS:] else ".")
