"""The judges' models that come from PyTorch, each with real text or photographs."""

import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from tools.judge_models import Built

_TOKENS = 32
# scikit-image's photographs.
_CALIBRATION_IMAGES = (
    *("astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"),
    *("camera.png", "coins.png", "grass.png", "ihc.png"),
)
_VALIDATION_IMAGES = ("chelsea.png", "retina.jpg", "brick.png", "hubble_deep_field.jpg")


def smollm2(dynamo: bool) -> Built:
    """From embeddings to hidden states. Calibrated on a licence, and judged on Python's manual."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    network = _two_layers(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def embedded(text: str, count: int) -> Tensor:
        ids = torch.tensor(tokenizer(" ".join(text.split())).input_ids[: count * _TOKENS])
        return network.embed_tokens(ids.reshape(count, _TOKENS))

    licence = (Path(__file__).resolve().parents[1] / "LICENSE").read_text()
    mask = torch.full((_TOKENS, _TOKENS), -1e4).triu(1)[None, None]
    wrapped = _HiddenStates(network, "inputs_embeds", attention_mask=mask, use_cache=False)
    samples = embedded(licence, 8), embedded(topics["exceptions"], 4)
    return _export(wrapped, *samples, dynamo=dynamo)


def dinov2(dynamo: bool) -> Built:
    wrapped = _HiddenStates(_two_layers("facebook/dinov2-small"), "pixel_values")
    samples = _photographs(_CALIBRATION_IMAGES, 112), _photographs(_VALIDATION_IMAGES, 112)
    return _export(wrapped, *samples, dynamo=dynamo)


def detector(dynamo: bool) -> Built:
    """Its weights are random, and its batch norms have seen the calibration images."""
    torch.manual_seed(0)
    network = _Detector()
    calibration = _photographs(_CALIBRATION_IMAGES, 128)
    network.train()(calibration)
    return _export(network, calibration, _photographs(_VALIDATION_IMAGES, 128), dynamo=dynamo)


def _two_layers(name: str) -> nn.Module:
    return transformers.AutoModel.from_pretrained(
        name, num_hidden_layers=2, attn_implementation="eager", dtype=torch.float32
    )


def _photographs(names: Sequence[str], size: int) -> Tensor:
    """With ImageNet's mean and deviation."""
    paths = (Path(str(files("skimage") / "data" / name)) for name in names)
    pixels = np.array([Image.open(path).convert("RGB").resize((size, size)) for path in paths])
    scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(scaled.transpose(0, 3, 1, 2), dtype=torch.float32).contiguous()


def _export(network: nn.Module, calibration: Tensor, validation: Tensor, *, dynamo: bool) -> Built:
    """At opset 14, TorchScript writes layer norms out; at 18, dynamo has the op."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.onnx"
        torch.onnx.export(
            network.eval(),
            (calibration[:1].detach(),),
            path,
            input_names=["x"],
            output_names=getattr(network, "outputs", ["y"]),
            opset_version=18 if dynamo else 14,
            dynamo=dynamo,
        )
        model = onnx.load(path)
    seen, unseen = (
        [{"x": row[None]} for row in batch.detach().numpy()] for batch in (calibration, validation)
    )
    return model, seen, unseen


class _HiddenStates(nn.Module):
    def __init__(self, network: nn.Module, keyword: str, **options: object) -> None:
        super().__init__()
        self.network, self.keyword, self.options = network, keyword, options

    def forward(self, x: Tensor) -> Tensor:
        return self.network(**{self.keyword: x}, **self.options).last_hidden_state


def _unit(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, curve: type[nn.Module] = nn.SiLU
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=None), curve())


class _Detector(nn.Module):
    """As in the YOLO family: a split block, pooling, a merge of two scales, and decoded boxes."""

    outputs = ("centres", "sizes", "scores")

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_unit(3, 16, 3, 2), _unit(16, 32, 3, 2), _unit(32, 64, 3, 2))
        self.branch = _unit(32, 32, 3, curve=nn.Mish)
        self.down = _unit(96, 64, 3, 2)
        self.pooled = _unit(128, 32)
        self.merge = _unit(128, 64, 3)
        self.centres, self.sizes, self.scores = (nn.Conv2d(64, n, 1) for n in (2, 2, 20))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, right = self.stem(x).split(32, dim=1)
        fine = torch.cat([left, right, right + self.branch(right)], 1)
        coarse = self.down(fine)
        coarse = self.pooled(torch.cat([coarse, functional.max_pool2d(coarse, 5, 1, 2)], 1))
        features = self.merge(torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1))
        cells = torch.tensor(np.indices((16, 16))[None], dtype=torch.float32)
        centres = (self.centres(features).sigmoid() * 2 + cells) * 8
        return centres, self.sizes(features).exp() * 8, self.scores(features).sigmoid()
