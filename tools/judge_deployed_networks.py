"""Networks that need more than rewrites: a lookup, post-processing, or a state that they carry."""

import re

import numpy as np
import onnx
import onnx.parser
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from tools.judge_models import Built, real_case
from tools.judge_networks import CALIBRATION_IMAGES, VALIDATION_IMAGES, export, photographs
from tools.judge_task_networks import sentences, spoken

_TOKENS, _HEARD_SECONDS = 16, 5
_VOICES = ("slt", "awb", "rms", "kal16")
_HOP, _HIDDEN = 128, 64


def whisper_decoder(dynamo: bool) -> Built:
    """From a transcript's first tokens, and 5 s of encoded speech, to each next token's logits."""
    name = "openai/whisper-tiny"
    network = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name, language="en")
    texts = sentences()[:24]
    sounds = [spoken([text], _VOICES[index % 4]) for index, text in enumerate(texts)]
    features = processor.feature_extractor(sounds, sampling_rate=16_000, return_tensors="pt")
    with torch.no_grad():
        heard = [network.model.encoder(one[None])[0] for one in features.input_features]
    lengths = {"padding": "max_length", "truncation": True, "max_length": _TOKENS}
    inputs = {
        "tokens": processor.tokenizer(texts, return_tensors="pt", **lengths).input_ids,
        "speech": torch.cat(heard)[:, : 50 * _HEARD_SECONDS].contiguous(),
    }
    samples = ({key: rows[part] for key, rows in inputs.items()} for part in np.s_[:16, 16:])
    return export(_NextTokens(network), *samples, dynamo=dynamo, script_opset=17)


class _NextTokens(nn.Module):
    outputs = ("logits",)

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.decoder, self.head = network.model.decoder, network.proj_out

    def forward(self, tokens: Tensor, speech: Tensor) -> Tensor:
        return self.head(self.decoder(tokens, encoder_hidden_states=speech, use_cache=False)[0])


def detr(dynamo: bool) -> Built:
    """Its backbone's weights are renamed for transformers' own ResNet, which needs no timm."""
    name = "facebook/detr-resnet-50"
    stored = safetensors.torch.load_file(hf_hub_download(name, "model.safetensors"))
    backbone = transformers.ResNetConfig(out_features=[f"stage{n}" for n in range(1, 5)])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    weights = {_resnet_key(key): tensor for key, tensor in stored.items()}
    network, loading = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    samples = ({"x": photographs(names, 256)} for names in (CALIBRATION_IMAGES, VALIDATION_IMAGES))
    return export(_Objects(network), *samples, dynamo=dynamo, script_opset=17)


def _resnet_key(key: str) -> str:
    kinds = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    key = re.sub(r"model\.(conv|bn)1\.", lambda m: f"model.embedder.embedder.{kinds[m[1]]}.", key)
    key = re.sub(r"\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{kinds[m[1]]}.", key)
    key = re.sub(r"downsample\.(\d)", lambda m: f"shortcut.{kinds[m[1]]}", key)
    return re.sub(r"\.layer(\d)\.", lambda m: f".encoder.stages.{int(m[1]) - 1}.layers.", key)


class _Objects(nn.Module):
    outputs = ("classes", "boxes")

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        found = self.network(pixel_values=x)
        return found.logits.softmax(-1), found.pred_boxes


_POST_PROCESSING = """
    <ir_version: 8, opset_import: ["": 14]>
    post (float[1, 7, 144] y) => (float[found, 4] boxes, float[found] scores, int64[found] classes)
    <int64[2] parts = {4, 3}, int64[2] halves = {2, 2}, float half = {0.5}, int64[1] most = {50},
     float[1] overlap = {0.5}, float[1] least = {0.5}, int64 first = {0}, int64 last = {2},
     int64[1] middle = {1}> {
        rows = Transpose<perm = [0, 2, 1]>(y)
        places, chances = Split<axis = 2>(rows, parts)
        centres, sizes = Split<axis = 2>(places, halves)
        reach = Mul(sizes, half)
        low = Sub(centres, reach)
        high = Add(centres, reach)
        corners = Concat<axis = 2>(low, high)
        best = ReduceMax<axes = [2], keepdims = 0>(chances)
        kinds = ArgMax<axis = 2, keepdims = 0>(chances)
        top_scores, order = TopK(best, most)
        picked = Gather(order, first)
        top_corners = Gather<axis = 1>(corners, picked)
        top_kinds = Gather<axis = 1>(kinds, picked)
        one_class = Unsqueeze(top_scores, middle)
        triples = NonMaxSuppression(top_corners, one_class, most, overlap, least)
        kept = Gather<axis = 1>(triples, last)
        all_boxes = Gather(top_corners, first)
        all_scores = Gather(top_scores, first)
        all_kinds = Gather(top_kinds, first)
        boxes = Gather(all_boxes, kept)
        scores = Gather(all_scores, kept)
        classes = Gather(all_kinds, kept)
    }
"""


def detector_with_nms(dynamo: bool) -> Built:
    """The trained detector, then its boxes' corners, TopK and non-maximum suppression."""
    case, tail = real_case("trained-detector"), onnx.parser.parse_model(_POST_PROCESSING)
    detector = onnx.load(case.model)
    tail.ir_version = detector.ir_version
    model = onnx.compose.merge_models(detector, tail, [("y", "y")])
    return model, case.samples("calibration"), case.samples("validation")


def denoiser(dynamo: bool) -> Built:
    """It is trained here to take hiss out of speech, and then exported to run hop by hop."""
    torch.manual_seed(0)
    texts = sentences()
    voiced = [spoken(texts[3 * n : 3 * n + 3], _VOICES[n % 4]) for n in range(9)]
    speech, unheard = torch.tensor(np.concatenate(voiced[:8])), torch.tensor(voiced[8])
    network, steps, length = _Denoiser(), 200, 33 * _HOP
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        starts = torch.randint(len(speech) - length, (8,))
        clean = torch.stack([speech[start : start + length] for start in starts])
        noisy = network.spectra(clean + 0.03 * torch.randn_like(clean))
        gains, _ = network.gains(noisy, torch.zeros(1, 8, _HIDDEN))
        optimizer.zero_grad()
        (gains[..., None] * noisy - network.spectra(clean)).square().mean().backward()
        optimizer.step()
        schedule.step()

    def stream(sound: Tensor) -> dict[str, Tensor]:
        hops = (sound + 0.03 * torch.randn_like(sound)).reshape(-1, _HOP)
        states = {"past": hops * 0, "hidden": torch.zeros(len(hops), 1, _HIDDEN), "tail": hops * 0}
        return {"noisy": hops, **states}

    voices = torch.cat([torch.tensor(sound[32 * _HOP : 96 * _HOP]) for sound in voiced[:4]])
    return export(network, stream(voices), stream(unheard[: 192 * _HOP]), dynamo=dynamo)


class _Denoiser(nn.Module):
    outputs = ("clean", "next_past", "next_hidden", "next_tail")

    def __init__(self) -> None:
        super().__init__()
        bins = _HOP + 1
        self.register_buffer("window", torch.hann_window(2 * _HOP).sqrt())
        near = torch.arange(bins) + torch.arange(-1, 2)[:, None]
        self.register_buffer("neighbours", near.clamp(0, _HOP))
        self.encode, self.decode = nn.Linear(bins, _HIDDEN), nn.Linear(_HIDDEN, bins)
        self.memory = nn.GRU(_HIDDEN, _HIDDEN)
        self.smooth = nn.Conv1d(4, 8, 3, padding=1, padding_mode="reflect")
        self.spread = nn.ConvTranspose1d(8, 1, 3, padding=2, dilation=2)

    def spectra(self, sound: Tensor) -> Tensor:
        """By frame, batch and bin, with the real and the imaginary part last."""
        found = torch.stft(
            sound, 2 * _HOP, _HOP, window=self.window, center=False, return_complex=True
        )
        return torch.view_as_real(found).permute(2, 0, 1, 3)

    def gains(self, spectra: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        levels = torch.linalg.vector_norm(spectra, dim=-1).tanh()
        remembered, hidden = self.memory(self.encode(levels).relu(), hidden)
        bands = levels.flatten(0, 1)[:, self.neighbours]
        features = torch.cat([bands, self.decode(remembered).flatten(0, 1)[:, None]], 1)
        return self.spread(self.smooth(features).relu()).sigmoid().reshape(levels.shape), hidden

    def forward(
        self, noisy: Tensor, past: Tensor, hidden: Tensor, tail: Tensor
    ) -> tuple[Tensor, ...]:
        frame = torch.cat([past, noisy], 1)
        spectra = self.spectra(frame)
        gains, hidden = self.gains(spectra, hidden)
        kept = torch.view_as_complex((gains[..., None] * spectra)[0].contiguous())
        first, second = (torch.fft.irfft(kept) * self.window).split(_HOP, 1)
        return tail + first, frame[:, _HOP:], hidden, second
