"""The back end of torch.compile on whole models from Hugging Face, beside Inductor and eager."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from typing import Any

import torch

from benchmarks.conditions import all_cpus
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "whisper-tiny": "openai/whisper-tiny",
    "dinov2-small": "facebook/dinov2-small",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_PROMPT = "The tide came in so slowly that nobody on the beach noticed, until"
_TOKENS, _NEW_TOKENS = 128, 24


def _load(name: str) -> tuple[Any, Any]:
    """The model, and an input."""
    import transformers

    is_language = name in ("distilgpt2", "SmolLM2-135M")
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


def _in_new_process(*arguments: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        # The cold cache is named after `prepare`, which with AVX2 names a lasting one.
        code = (
            "from benchmarks import conditions as c; c.prepare(); import json, os; "
            f"os.environ['TORCHINDUCTOR_CACHE_DIR'] = {cache!r}; "
            "os.sched_setaffinity(0, c.ALL_CPUS); from benchmarks.pytorch_models import measure; "
            f"print(json.dumps(measure(*{arguments!r})))"
        )
        return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def models(options: Options) -> Table:
    rows = []
    with all_cpus() as cpus:
        for name in options.chosen(MODELS):
            for threads in sorted({1} if options.quick else {1, cpus}):
                it = _in_new_process(name, threads, options.rounds(8), threads == 1)
                ratios = [f"{it[peer] / it['ours']:.2f}" for peer in ("eager", "inductor")]
                firsts = [f"{it[f'first {who}']:.1f}" for who in ("ours", "inductor")]
                rows.append([name, str(threads), *ratios, *firsts])
                print(*rows[-1], flush=True)
    return Table(
        "A forward pass in float32: how many times as fast as each peer, and the seconds that the "
        "first call takes, from a cold cache",
        ["model", "threads", "eager", "Inductor", "first call", "Inductor's first call"],
        rows,
    )
