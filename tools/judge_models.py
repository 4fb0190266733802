"""The real models that `make judges` uses, cut small enough for a simulator.

    python -m tools.judge_models [--folder FOLDER] [NAME ...]

Each gets a folder with model.onnx, calibration/ and validation/, and is built only once. The
validation samples are unlike the calibration ones: other prose, other photographs.
"""

import argparse
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import helper

from tools.judge_cases import Array, build_model

FOLDER = Path(__file__).resolve().parents[1] / "build" / "judges"

Sample = dict[str, Array]
Built = tuple[onnx.ModelProto, Sequence[Sample], Sequence[Sample]]


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    def samples(self, kind: str) -> list[Sample]:
        """`kind` is calibration or validation."""
        return [dict(np.load(path)) for path in sorted((self.folder / kind).iterdir())]


def conv_exp_conv() -> Built:
    random = np.random.default_rng(0)
    shape = (1, 64, 32, 32)
    window = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
    nodes = [
        helper.make_node("Conv", ["x", "w1", "b1"], ["h"], "first", **window),
        helper.make_node("Exp", ["h"], ["e"], "Exp"),
        helper.make_node("Conv", ["e", "w2", "b2"], ["y"], "last", **window),
    ]
    w1, w2 = random.normal(0, (9 * 64) ** -0.5, (2, 64, 64, 3, 3))
    b1, b2 = random.normal(0, 0.1, (2, 64))
    samples = [{"x": random.normal(size=shape).astype(np.float32)} for _ in range(12)]
    model = build_model(nodes, {"w1": w1, "w2": w2, "b1": b1, "b2": b2}, shape)
    return model, samples[:8], samples[8:]


def kokoro() -> Path:
    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))


def snake_block() -> Built:
    """Norm, Snake and Conv six times over, from Kokoro's vocoder, with one voice built in."""
    block, length = "/decoder/decoder/generator/resblocks.3", 961
    whole = onnx.load(kokoro())
    inside = [node for node in whole.graph.node if node.name.startswith(block)]
    source = next(node.input[0] for node in inside if node.op_type == "ReduceMean")
    result = inside[-1].output[0]
    norms = [f"{block}/adain{side}.{unit}" for side in (1, 2) for unit in range(3)]
    voice = [f"{norm}/{name}_output_0" for norm in norms for name in ("Add_1", "Slice_1")]
    whole.graph.ClearField("output")
    whole.graph.output.extend(map(helper.make_empty_tensor_value_info, [source, *voice]))
    session = onnxruntime.InferenceSession(whole.SerializeToString())
    random = np.random.default_rng(0)
    style = random.normal(0, 0.1, (1, 256)).astype(np.float32)
    samples = []
    for _ in range(3):
        ids = np.pad(random.integers(1, 150, (1, 16)), ((0, 0), (1, 1)))
        feeds = {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}
        signal, *gains = session.run(None, feeds)
        starts = np.linspace(0, signal.shape[-1] - length, 4, dtype=int)
        samples += [{"x": signal[..., start : start + length].copy()} for start in starts]

    nodes, needed = [], {result}
    for node in reversed(whole.graph.node):
        if needed.intersection(node.output) - {source, *voice}:
            nodes.insert(0, node)
            needed.update(node.input)
    model = build_model(nodes, dict(zip(voice, gains, strict=True)), (1, 128, length))
    model.graph.initializer.extend(it for it in whole.graph.initializer if it.name in needed)
    model.opset_import[0].version = 19  # Kokoro has 20, in which these ops are the same.
    for node in model.graph.node:
        node.input[:] = ["x" if name == source else name for name in node.input]
    model.graph.node[-1].output[0] = "y"
    return model, samples[:8], samples[8:]


def _from_torch(name: str, *, dynamo: bool) -> Built:
    # PyTorch is slow to import, and seldom needed.
    from tools import judge_deployed_networks, judge_networks, judge_task_networks

    homes = vars(judge_networks) | vars(judge_task_networks) | vars(judge_deployed_networks)
    built: Built = homes[name](dynamo)
    return built


BUILDERS: dict[str, Callable[[], Built]] = {
    "conv-exp-conv": conv_exp_conv,
    "snake": snake_block,
    "smollm2-script": partial(_from_torch, "smollm2", dynamo=False),
    "smollm2-dynamo": partial(_from_torch, "smollm2", dynamo=True),
    "dinov2-script": partial(_from_torch, "dinov2", dynamo=False),
    "dinov2-dynamo": partial(_from_torch, "dinov2", dynamo=True),
    "detector": partial(_from_torch, "detector", dynamo=False),
    "distilbert-script": partial(_from_torch, "distilbert", dynamo=False),
    "distilbert-dynamo": partial(_from_torch, "distilbert", dynamo=True),
    "whole-dinov2": partial(_from_torch, "whole_dinov2", dynamo=True),
    "whisper-encoder": partial(_from_torch, "whisper_encoder", dynamo=False),
    "trained-detector": partial(_from_torch, "trained_detector", dynamo=False),
    "whisper-decoder": partial(_from_torch, "whisper_decoder", dynamo=True),
    "detr": partial(_from_torch, "detr", dynamo=True),
    "detector-with-nms": partial(_from_torch, "detector_with_nms", dynamo=False),
    "denoiser": partial(_from_torch, "denoiser", dynamo=True),
}


def real_case(name: str, folder: Path = FOLDER) -> Case:
    case = Case(folder / name)
    if not case.model.exists():
        model, calibration, validation = BUILDERS[name]()
        shutil.rmtree(case.folder, ignore_errors=True)
        for kind, samples in (("calibration", calibration), ("validation", validation)):
            (case.folder / kind).mkdir(parents=True)
            for index, sample in enumerate(samples):
                np.savez(case.folder / kind / f"{index:03}.npz", **sample)
        onnx.save(model, case.model)  # last, since it marks the case as whole
    return case


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the judges' real models.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BUILDERS)}")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    for name in arguments.names or BUILDERS:
        print(real_case(name, arguments.folder).model, flush=True)


if __name__ == "__main__":
    main()
