"""Write each stage, with all that the next step needs.

No name from the model goes into a file's name or into code. Scripts read them from JSON.
"""

import io
import json
import re
import tarfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from tilewise._errors import TilewiseError
from tilewise._files import ignoring_inputs
from tilewise.frontends.onnx.execute import export_program
from tilewise.frontends.onnx.reader import read_program
from tilewise.npu.check.weights import is_quantized
from tilewise.npu.datasets.samples import Sample, Spool
from tilewise.npu.deploy.manifest import StageEntry
from tilewise.npu.deploy.stages import Stage
from tilewise.npu.layer_configs import EVERY
from tilewise.npu.pulsar2 import layers_entry, stretch_entry
from tilewise.npu.vendors.jobs import build_settings, save_for_vendor
from tilewise.targets.catalog import load_target
from tilewise.targets.deployment import Deployment

# By toolchain, its build script and the file that this writes.
_SCRIPTS = {
    "rknn-toolkit2": ("rknn_build", "model.rknn"),
    "onnxruntime-qnn": ("qnn_build", "model_ctx.onnx"),
}
_PULSAR2_USUAL_TYPE = "uint8"


class StageFolder:
    """Of one stage. `entry` grows with the files, and `expected` are those that a script writes."""

    def __init__(self, root: Path, place: int, stage: Stage) -> None:
        self._stage, self._name = stage, f"stage{place}"
        self._path = root / f"{self._name}_{stage.device}"
        self._path.mkdir()
        save_for_vendor(stage.model, self._path / "model.onnx")
        self.entry = StageEntry(
            device=stage.device,
            file=self._relative("model.onnx"),
            inputs=stage.inputs,
            outputs=stage.outputs,
        )
        self.expected: list[str] = []

    def _relative(self, name: str) -> str:
        return f"{self._path.name}/{name}"

    def add_object(self) -> None:
        """For 64-bit Arm, if Tilewise can compile the stage."""
        with ignoring_inputs(), suppress(TilewiseError):
            program = read_program(self._path / "model.onnx")
            exported = export_program(program, load_target("aarch64"), self._path, self._name)
            self.entry["object"], self.entry["header"] = (
                self._relative(path.name) for path in exported.files
            )

    def add_build(
        self,
        deployment: Deployment,
        layer_types: Mapping[str, str],
        calibration: Spool[Sample],
        built: bytes | None,
    ) -> None:
        """`layer_types` are those of the nodes, by name, that have a type of their own."""
        toolchain = deployment.target.toolchain
        if toolchain.config == "pulsar2":
            self._add_pulsar2_config(deployment, layer_types, calibration)
            return
        self._add_dataset(calibration)
        if toolchain.name.lower() in _SCRIPTS:
            script, product = _SCRIPTS[toolchain.name.lower()]
            write_json(self._path / "settings.json", build_settings(self._stage.model, deployment))
            (self._path / "build.py").write_text(_standing_alone(script), encoding="utf-8")
            self.entry["script"] = self._relative("build.py")
            self.expected.append(self._relative(product))
            if built is not None:
                (self._path / product).write_bytes(built)
                self.entry["built"] = self._relative(product)

    def _add_dataset(self, calibration: Iterable[Sample]) -> None:
        """In Rockchip's form: a line for each sample, with a file for each input."""
        (self._path / "calibration").mkdir()
        with (self._path / "dataset.txt").open("w", encoding="ascii", newline="\n") as listing:
            for index, sample in enumerate(calibration):
                names = [f"calibration/{index:06}_{place}.npy" for place in range(len(sample))]
                for name, array in zip(names, sample.values(), strict=True):
                    np.save(self._path / name, array, allow_pickle=False)
                print(*names, file=listing)
        self.entry["calibration"] = self._relative("dataset.txt")

    def _add_pulsar2_config(
        self, deployment: Deployment, layer_types: Mapping[str, str], calibration: Spool[Sample]
    ) -> None:
        model, target, datasets = self._stage.model, deployment.target, []
        (self._path / "calibration").mkdir()
        for place, name in enumerate(self._stage.inputs):
            archive = f"calibration/input{place}.tar"
            _write_tar(self._path / archive, (sample[name] for sample in calibration))
            datasets.append(
                {
                    "tensor_name": name,
                    "calibration_dataset": archive,
                    "calibration_format": "Numpy",
                    "calibration_size": len(calibration),
                }
            )
        layers = []
        if deployment.dtype != _PULSAR2_USUAL_TYPE:
            layers.append(stretch_entry([EVERY], EVERY, deployment.dtype))
        own = {str(node.name): layer_types.get(str(node.name)) for node in model.graph.all_nodes()}
        for dtype in sorted(set(filter(None, own.values())) - {deployment.dtype}):
            layers.append(layers_entry([name for name in own if own[name] == dtype], dtype))
        quant = {"input_configs": datasets, "calibration_method": "MinMax", "layer_configs": layers}
        if is_quantized(model):
            del quant["layer_configs"]
        config = {
            "input": "model.onnx",
            "output_dir": "output",
            "output_name": "model.axmodel",
            "model_type": "QuantONNX" if is_quantized(model) else "ONNX",
            "target_hardware": target.toolchain.platform or target.name.upper(),
            "quant": quant,
        }
        write_json(self._path / "config.json", config)
        self.entry["calibration"] = self._relative("calibration")
        self.entry["config"] = self._relative("config.json")


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(record, indent=2, allow_nan=False) + "\n", encoding="ascii")


def _write_tar(path: Path, arrays: Iterable[Any]) -> None:
    with tarfile.open(path, "w") as archive:
        for index, array in enumerate(arrays):
            np.save(content := io.BytesIO(), array, allow_pickle=False)
            member = tarfile.TarInfo(f"{index:06}.npy")
            member.size = content.tell()
            content.seek(0)
            archive.addfile(member, content)


def _standing_alone(script: str) -> str:
    """The very code that --vendor runs, with any module beside it in the place of its import."""
    workers = files("tilewise.npu.vendors") / "workers"

    def inlined(found: re.Match[str]) -> str:
        module = workers / f"{found[1]}.py"
        if not module.is_file():
            return found[0]
        return module.read_text("utf-8").partition("from __future__ import annotations\n")[2]

    return re.sub(
        r"(?m)^from (\w+) import .*\n", inlined, (workers / f"{script}.py").read_text("utf-8")
    )
