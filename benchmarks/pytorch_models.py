"""The back end of torch.compile on whole models from Hugging Face, beside Inductor and eager."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.conditions import ALL_CPUS, in_new_process
from benchmarks.pytorch_peers import beside_peers, contenders
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "whisper-tiny": "openai/whisper-tiny",
    "dinov2-small": "facebook/dinov2-small",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_PROMPT = "The tide came in so slowly that nobody on the beach noticed, until"
_TOKENS, _NEW_TOKENS, _PROMPT_TOKENS, _CACHE_TOKENS = 128, 24, 32, 256
_LANGUAGE_MODELS = ("distilgpt2", "SmolLM2-135M")
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# At these Dynamo compiles: for the first length, and then for all.
_FIRST_LENGTHS = 2


def _load(name: str) -> tuple[Any, Any]:
    """The model, and an input."""
    import transformers

    is_language = name in _LANGUAGE_MODELS
    kind = transformers.AutoModelForCausalLM if is_language else transformers.AutoModel
    model = kind.from_pretrained(MODELS[name], dtype=torch.float32).eval()
    if is_language:
        return model, torch.randint(1000, (1, _TOKENS))
    if name == "whisper-tiny":
        return model.encoder, torch.randn(1, 80, 3000)
    return model, torch.randn(1, 3, 224, 224)


def _decodes_as_eager(name: str, model: Any) -> bool:
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(MODELS[name])(_PROMPT, return_tensors="pt")
    decode = partial(model.generate, **prompt, max_new_tokens=_NEW_TOKENS, do_sample=False)
    wanted = decode()
    model.forward = torch.compile(model.forward, backend="tilewise")
    return bool(torch.equal(decode(), wanted))


@torch.no_grad()
def measure(name: str, threads: int, rounds: int, decodes: bool) -> dict[str, float]:
    """Seconds. Ours goes first, and so pays for the imports that the two compilers share."""
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    model, x = _load(name)
    calls = {
        "eager": lambda: model(x)[0],
        "ours": torch.compile(lambda: model(x)[0], backend="tilewise"),
        "inductor": torch.compile(lambda: model(x)[0]),
    }
    seconds, results = {}, {}
    for who, call in calls.items():
        begun = time.perf_counter()
        results[who] = call()
        seconds[f"first {who}"] = time.perf_counter() - begun
    scale = float(results["eager"].abs().max())
    torch.testing.assert_close(results["ours"], results["eager"], rtol=0, atol=1e-3 * scale)
    seconds |= fastest_seconds(calls, rounds)
    if decodes and hasattr(model, "generate") and not _decodes_as_eager(name, model):
        raise SystemExit(f"{name}: greedy decoding gives other tokens than in eager.")
    return seconds


def _decoder(model: Any, forward: Any, is_static: bool) -> Callable[[], tuple[list[int], float]]:
    """Greedy decoding after a prompt that runs in eager: the tokens, and the median step's time."""
    import transformers

    prompt = torch.arange(100, 100 + _PROMPT_TOKENS)[None]
    static = transformers.StaticCache(model.config, max_cache_len=_CACHE_TOKENS)

    def decode() -> tuple[list[int], float]:
        static.reset()
        cache = static if is_static else transformers.DynamicCache(config=model.config)
        token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
        tokens, seconds = [], []
        for _ in range(_NEW_TOKENS):
            begun = time.perf_counter()
            token = forward(token, past_key_values=cache).logits[:, -1:].argmax(-1)
            seconds.append(time.perf_counter() - begun)
            tokens.append(int(token))
        return tokens, statistics.median(seconds)

    return decode


@torch.no_grad()
def measure_decoding(name: str, is_static: bool, rounds: int) -> dict[str, float]:
    """Seconds for a token, on as many threads as PyTorch has."""
    model, _ = _load(name)
    decoders = {who: _decoder(model, run, is_static) for who, run in contenders(model).items()}
    best = dict.fromkeys(decoders, float("inf"))
    for _ in range(1 + rounds):
        outcomes = {who: decode() for who, decode in decoders.items()}
        if outcomes["ours"][0] != outcomes["eager"][0]:
            raise SystemExit(f"{name}: greedy decoding gives other tokens than in eager.")
        best = {who: min(best[who], seconds) for who, (_, seconds) in outcomes.items()}
    return best


@torch.no_grad()
def measure_new_lengths(count: int) -> dict[str, float]:
    """Seconds in all, for one call at each of some lengths that no contender has seen."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained(_ENCODER).eval()
    calls = contenders(lambda tokens: model(tokens)[0])
    lengths = random.Random(0).sample(range(8, 8 + 2 * count), count + _FIRST_LENGTHS)
    seconds = dict.fromkeys(calls, 0.0)
    for number, length in enumerate(lengths):
        tokens, results = torch.randint(1000, 9000, (1, length)), {}
        for who in random.Random(number).sample(sorted(calls), len(calls)):
            begun = time.perf_counter()
            results[who] = calls[who](tokens)
            seconds[who] += (time.perf_counter() - begun) * (number >= _FIRST_LENGTHS)
        torch.testing.assert_close(results["ours"], results["eager"], rtol=0, atol=1e-3)
    return seconds


def decoding(options: Options) -> Table:
    cases: dict[str, Callable[[], dict[str, float]]] = {
        f"{name}, {kind} cache": partial(
            measure_decoding, name, kind == "static", options.rounds(5)
        )
        for name in options.chosen(_LANGUAGE_MODELS)
        for kind in ("static", "growing")
    }
    if options.chosen(["MiniLM"]):
        cases["MiniLM, 100 new lengths"] = partial(measure_new_lengths, 100)
    caption = "One token, or one sentence, in float32: how many times as fast as each peer"
    return beside_peers(caption, "work", cases, options)


def models(options: Options) -> Table:
    rows = []
    for name in options.chosen(MODELS):
        for threads in sorted({1} if options.quick else {1, len(ALL_CPUS)}):
            call = partial(measure, name, threads, options.rounds(8), threads == 1)
            with tempfile.TemporaryDirectory() as cache:
                seconds = in_new_process(call, len(ALL_CPUS), TORCHINDUCTOR_CACHE_DIR=cache)
            ratios = [f"{seconds[peer] / seconds['ours']:.2f}" for peer in ("eager", "inductor")]
            firsts = [f"{seconds[f'first {who}']:.1f}" for who in ("ours", "inductor")]
            rows.append([name, str(threads), *ratios, *firsts])
            print(*rows[-1], flush=True)
    return Table(
        "A forward pass in float32: how many times as fast as each peer, and the seconds that the "
        "first call takes, from a cold cache",
        ["model", "threads", "eager", "Inductor", "first call", "Inductor's first call"],
        rows,
    )
