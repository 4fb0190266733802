"""The judges' models that come from PyTorch, each with real text or photographs."""

import tempfile
from collections.abc import Mapping, Sequence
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

from tools.judge_models import Built, Sample

_TOKENS = 32
# scikit-image's photographs.
CALIBRATION_IMAGES = (
    *("astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"),
    *("camera.png", "coins.png", "grass.png", "ihc.png"),
)
VALIDATION_IMAGES = ("chelsea.png", "retina.jpg", "brick.png", "hubble_deep_field.jpg")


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
    wrapped = HiddenStates(network, "inputs_embeds", attention_mask=mask, use_cache=False)
    samples = {"x": embedded(licence, 8)}, {"x": embedded(topics["exceptions"], 4)}
    return export(wrapped, *samples, dynamo=dynamo)


def dinov2(dynamo: bool) -> Built:
    wrapped = HiddenStates(_two_layers("facebook/dinov2-small"), "pixel_values")
    samples = ({"x": photographs(names, 112)} for names in (CALIBRATION_IMAGES, VALIDATION_IMAGES))
    return export(wrapped, *samples, dynamo=dynamo)


def detector(dynamo: bool) -> Built:
    """Its weights are random, and its batch norms have seen the calibration images."""
    torch.manual_seed(0)
    network = _Detector()
    calibration = photographs(CALIBRATION_IMAGES, 128)
    network.train()(calibration)
    validation = photographs(VALIDATION_IMAGES, 128)
    return export(network, {"x": calibration}, {"x": validation}, dynamo=dynamo)


def _two_layers(name: str) -> nn.Module:
    return transformers.AutoModel.from_pretrained(
        name, num_hidden_layers=2, attn_implementation="eager", dtype=torch.float32
    )


def photographs(names: Sequence[str], size: int) -> Tensor:
    """With ImageNet's mean and deviation."""
    paths = (Path(str(files("skimage") / "data" / name)) for name in names)
    pixels = np.array([Image.open(path).convert("RGB").resize((size, size)) for path in paths])
    scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(scaled.transpose(0, 3, 1, 2), dtype=torch.float32).contiguous()


def export(
    network: nn.Module,
    calibration: Mapping[str, Tensor],
    validation: Mapping[str, Tensor],
    *,
    dynamo: bool,
    script_opset: int = 14,
) -> Built:
    """At opset 14, TorchScript writes layer norms out; at 18, dynamo has the op."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "model.onnx"
        torch.onnx.export(
            network.eval(),
            tuple(batch[:1].detach() for batch in calibration.values()),
            path,
            input_names=list(calibration),
            output_names=getattr(network, "outputs", ["y"]),
            opset_version=18 if dynamo else script_opset,
            dynamo=dynamo,
        )
        model = onnx.load(path)
    return model, _rows(calibration), _rows(validation)


def _rows(batches: Mapping[str, Tensor]) -> list[Sample]:
    arrays = (batch.detach().numpy()[:, None] for batch in batches.values())
    return [dict(zip(batches, rows, strict=True)) for rows in zip(*arrays, strict=True)]


class HiddenStates(nn.Module):
    def __init__(self, network: nn.Module, keyword: str, **options: object) -> None:
        super().__init__()
        self.network, self.keyword, self.options = network, keyword, options

    def forward(self, x: Tensor) -> Tensor:
        return self.network(**{self.keyword: x}, **self.options).last_hidden_state


def conv_unit(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, curve: type[nn.Module] = nn.SiLU
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=None), curve())


class _Detector(nn.Module):
    """As in the YOLO family: a split block, pooling, a merge of two scales, and decoded boxes."""

    outputs = ("centres", "sizes", "scores")

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            conv_unit(3, 16, 3, 2), conv_unit(16, 32, 3, 2), conv_unit(32, 64, 3, 2)
        )
        self.branch = conv_unit(32, 32, 3, curve=nn.Mish)
        self.down = conv_unit(96, 64, 3, 2)
        self.pooled = conv_unit(128, 32)
        self.merge = conv_unit(128, 64, 3)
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
