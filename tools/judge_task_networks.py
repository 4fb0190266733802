"""Whole networks with a task, for the judges: to classify, embed, listen and detect."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.io.wavfile
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from tools.judge_models import Built
from tools.judge_networks import (
    CALIBRATION_IMAGES,
    VALIDATION_IMAGES,
    HiddenStates,
    conv_unit,
    export,
    photographs,
)

_TOKENS, _CALIBRATION_SENTENCES = 32, 48
_SPEECH_SECONDS, _SPEECH_RATE = 10, 16_000
_SIDE, _STRIDE, _CLASSES = 96, 8, 3
# Boxes are in the pixels of a picture of this side, which the input is a small copy of.
_PICTURE_SIDE = 640


def sentences() -> list[str]:
    lines = Path(__file__).with_name("judge_sentences.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def distilbert(dynamo: bool) -> Built:
    """From tokens and their mask to the two logits of SST-2."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(sentences(), padding="max_length", max_length=_TOKENS, return_tensors="pt")
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    calibration = {key: rows[:_CALIBRATION_SENTENCES] for key, rows in inputs.items()}
    validation = {key: rows[_CALIBRATION_SENTENCES:] for key, rows in inputs.items()}
    return export(_Logits(network), calibration, validation, dynamo=dynamo, script_opset=17)


class _Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.network(input_ids=input_ids, attention_mask=attention_mask).logits


def whole_dinov2(dynamo: bool) -> Built:
    network = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    samples = ({"x": photographs(names, 224)} for names in (CALIBRATION_IMAGES, VALIDATION_IMAGES))
    return export(HiddenStates(network, "pixel_values"), *samples, dynamo=dynamo, script_opset=17)


def whisper_encoder(dynamo: bool) -> Built:
    """Its window is cut from 30 s to 10, and it hears the sentences as flite speaks them."""
    name = "openai/whisper-tiny"
    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    positions = 50 * _SPEECH_SECONDS
    encoder.config.max_source_positions = positions
    encoder.embed_positions = nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:positions]
    )
    texts, voices = sentences(), ("slt", "awb", "rms", "kal16")
    sounds = [spoken(texts[2 * n : 2 * n + 2 + n % 2], voices[n % 4]) for n in range(12)]
    features = transformers.WhisperFeatureExtractor.from_pretrained(name)(
        sounds, sampling_rate=_SPEECH_RATE, return_tensors="pt"
    ).input_features[..., : 2 * positions]
    samples = {"x": features[:8].contiguous()}, {"x": features[8:].contiguous()}
    return export(HiddenStates(encoder, "input_features"), *samples, dynamo=dynamo, script_opset=17)


def spoken(texts: Sequence[str], voice: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "speech.wav")
        subprocess.run(["flite", "-voice", voice, "-t", ". ".join(texts), "-o", path], check=True)
        return scipy.io.wavfile.read(path)[1].astype(np.float32) / 2**15


def trained_detector(dynamo: bool) -> Built:
    """It is trained here to find discs, squares and rings that are drawn on photographs."""
    torch.manual_seed(0)
    random, network, steps = np.random.default_rng(0), _JoinedDetector(), 300
    seen, unseen = (photographs(names, 256) for names in (CALIBRATION_IMAGES, VALIDATION_IMAGES))
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        images, wanted = _scenes(seen, 16, random)
        got, is_object = network(images), wanted[:, 4:].amax(1, keepdim=True)
        boxes = ((got[:, :4] - wanted[:, :4]).abs() * is_object).sum() / is_object.sum()
        scores = functional.binary_cross_entropy(got[:, 4:], wanted[:, 4:], reduction="sum")
        optimizer.zero_grad()
        (boxes / 40 + scores / is_object.sum()).backward()
        optimizer.step()
        schedule.step()
    samples = {"x": _scenes(seen, 32, random)[0]}, {"x": _scenes(unseen, 64, random)[0]}
    return export(network, *samples, dynamo=dynamo)


def _scenes(backgrounds: Tensor, count: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Images, and for each cell the box and the class of the shape whose centre is in it."""
    cells = _SIDE // _STRIDE
    images, wanted = [], torch.zeros(count, 4 + _CLASSES, cells, cells)
    rows, columns = np.indices((_SIDE, _SIDE))
    for index in range(count):
        top, left = random.integers(backgrounds.shape[-1] - _SIDE, size=2)
        photograph = backgrounds[random.integers(len(backgrounds))]
        image = photograph[:, top : top + _SIDE, left : left + _SIDE].clone()
        for corner in np.ndindex(2, 2):
            row, column = np.array(corner) * cells // 2 + random.integers(1, cells // 2 - 1, 2)
            y, x = (np.array([row, column]) + random.uniform(0.25, 0.75, 2)) * _STRIDE
            radius, kind = random.uniform(6, 11), random.integers(_CLASSES)
            distance = np.hypot(rows - y, columns - x)
            square = np.maximum(abs(rows - y), abs(columns - x)) < radius
            shapes = distance < radius, square, (distance < radius) & (distance > radius / 2)
            colour = random.choice([-2.0, 2.4], 3) * random.uniform(0.7, 1, 3)
            image[:, torch.tensor(shapes[kind])] = torch.tensor(colour).float()[:, None]
            wanted[index, :4, row, column] = torch.tensor([x, y, 2 * radius, 2 * radius])
            wanted[index, 4 + kind, row, column] = 1
        images.append(image)
    return torch.stack(images), wanted.flatten(2)


class _JoinedDetector(nn.Module):
    """As YOLOv8 does, it ends by joining boxes in pixels with scores below 1."""

    def __init__(self) -> None:
        super().__init__()
        widths = (3, 16, 32, 48)
        halvings = (conv_unit(widths[n], widths[n + 1], 3, 2) for n in range(3))
        self.stem = nn.Sequential(*halvings, conv_unit(48, 48, 3))
        self.block = conv_unit(48, 48, 3)
        self.boxes, self.scores = nn.Conv2d(48, 4, 1), nn.Conv2d(48, _CLASSES, 1)
        nn.init.constant_(self.scores.bias, -4)
        cells = np.indices((_SIDE // _STRIDE,) * 2)[::-1].reshape(1, 2, -1)
        self.register_buffer("cells", torch.tensor(cells.copy(), dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        features = self.stem(x)
        features = features + self.block(features)
        offsets, sizes = self.boxes(features).flatten(2).sigmoid().split(2, dim=1)
        boxes = torch.cat([offsets + self.cells, sizes * 4], 1) * _STRIDE
        boxes = boxes if self.training else boxes * (_PICTURE_SIDE / _SIDE)
        return torch.cat([boxes, self.scores(features).flatten(2).sigmoid()], 1)
