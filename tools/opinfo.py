"""The back end of torch.compile against eager PyTorch, on PyTorch's own OpInfo samples.

examples:
  python -m tools.opinfo                      every op that it knows
  python -m tools.opinfo sin softmax --dtypes float32 --samples 3
"""

import argparse
import logging
import random
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewise.frontends.torch.entry import compile_graph

DTYPES = ("float32", "bfloat16", "float64", "int32")
# Those that OpInfo has no class for.
_OTHERS = """
    softmax log_softmax logsumexp var_mean std_mean max min aminmax where clamp lerp addcmul addcdiv
    masked_fill native_layer_norm nn.functional.layer_norm nn.functional.rms_norm
    nn.functional.group_norm nn.functional.instance_norm nn.functional.batch_norm
    nn.functional.normalize nn.functional.softmin nn.functional.gelu nn.functional.glu
    nn.functional.leaky_relu nn.functional.hardswish
"""
# Alone, most of these would be left to PyTorch as copies, so their results are negated.
_MOVING = """
    cat stack flip cumsum constant_pad_nd nn.functional.pad.constant slice_scatter select_scatter
    gather index_select __getitem__ scatter scatter_add nn.functional.embedding
    nn.functional.nll_loss nn.functional.cross_entropy
"""
# They count as not passed, but don't fail the run.
_EXPLAINED = {
    ("addcdiv", "bfloat16"): "Dynamo splits it into three rounded ops, before any back end sees it",
    ("pow", "float32"): "the exponent's gradient is a sum that cancels, down to a term's last bit",
}


class Outcome(NamedTuple):
    name: str
    dtype: str
    samples: int
    # "wholly", "partly" or "not", forward and backward together.
    fused: str
    left: tuple[str, ...]
    faults: tuple[str, ...]


@cache
def op_infos() -> dict[str, Any]:
    from torch.testing._internal import common_methods_invocations as known

    kinds = (known.UnaryUfuncInfo, known.BinaryUfuncInfo, known.ReductionOpInfo)
    names = {*_OTHERS.split(), *_MOVING.split()}
    chosen = (it for it in known.op_db if isinstance(it, kinds) or {it.name, it.full_name} & names)
    # Jiterator's are for GPUs.
    return {it.full_name: it for it in chosen if not it.name.startswith("jiterator")}


@contextmanager
def graph_logs() -> Iterator[list[Any]]:
    """The back end's log records. Those of graphs have the counters `fused` and `left`."""
    log, handler = logging.getLogger("tilewise"), BufferingHandler(2**31)
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def fallbacks(records: Sequence[Any]) -> list[str]:
    """The messages of the kernels and whole graphs that PyTorch ran in our place."""
    return [record.getMessage() for record in records if hasattr(record, "fallback")]


def _call_all(op: Any, calls: Sequence[Any]) -> list[Any]:
    return [op(*args, **kwargs) for args, kwargs in calls]


def _negated(op: Any, *args: Any, **kwargs: Any) -> Any:
    return -op(*args, **kwargs)


def _fresh(tensor: Any, dtype: Any, has_backward: bool) -> Any:
    """With the same strides, since some ops update their running statistics."""
    wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    has_gaps = torch.empty_like(tensor).stride() != tensor.stride() and 0 not in tensor.stride()
    copy = torch.empty_like(tensor, dtype=wanted)
    if has_gaps:
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=wanted)
    return copy.copy_(tensor.detach()).requires_grad_(has_backward and tensor.requires_grad)


def _results(run: Any, calls: Sequence[Any], has_backward: bool, dtype: Any = None) -> list[Any]:
    """For each call, its results and then its arguments' gradients."""
    calls = tree_map_only(torch.Tensor, lambda it: _fresh(it, dtype, has_backward), calls)
    results = [tree_leaves(it) for it in run(calls)]
    ends = [it for it in tree_leaves(results) if getattr(it, "requires_grad", False)]
    if ends:
        # Eighths, which every dtype holds.
        upstream = [(torch.arange(it.numel()) % 7 - 2.5).reshape(it.shape) / 4 for it in ends]
        torch.autograd.backward(ends, [a.to(b.dtype) for a, b in zip(upstream, ends, strict=True)])
    gradients = [
        [
            torch.zeros_like(it) if it.grad is None else it.grad
            for it in tree_leaves(call)
            if getattr(it, "requires_grad", False)
        ]
        for call in calls
    ]
    return [[*a, *b] for a, b in zip(results, gradients, strict=True)]


def _error(found: Any, truth: Any) -> float:
    same = (found == truth) | (found.isnan() & truth.isnan())
    return float(torch.where(same, 0, found.double() - truth).abs().nan_to_num(torch.inf).max())


def _difference(found: Any, eager: Any, truth: Any) -> str | None:
    """Past PyTorch's default tolerance, a result must be as near to float64's as eager's is."""
    if not isinstance(eager, torch.Tensor):
        return None if found == eager else f"{found}, not {eager}"
    if (found.dtype, found.shape) != (eager.dtype, eager.shape):
        return f"{found.dtype} {found.shape}, not {eager.dtype} {eager.shape}"
    axes = zip(eager.shape, found.stride(), eager.stride(), strict=True) if eager.numel() else ()
    if any(size > 1 and ours != theirs for size, ours, theirs in axes):
        return f"strides {found.stride()}, not {eager.stride()}"
    try:
        torch.testing.assert_close(found, eager, equal_nan=True)
    except AssertionError as error:
        has_truth = eager.is_floating_point() and eager.dtype != torch.float64
        if not (has_truth and _error(found, truth()) <= _error(eager, truth())):
            return " ".join(str(error).split())
    return None


def check(name: str, dtype_name: str, most_samples: int | None = None) -> Outcome | None:
    """None if PyTorch itself lacks the op in this dtype. All the samples share one graph."""
    info, dtype = op_infos()[name], getattr(torch, dtype_name)
    if not info.supports_dtype(dtype, "cpu"):
        return None
    has_backward = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_backward))
    if most_samples and len(samples) > most_samples:
        samples = random.Random(name + dtype_name).sample(samples, most_samples)
    calls = [((it.input, *it.args), it.kwargs) for it in samples]
    op = partial(_negated, info.op) if name in _MOVING.split() else info.op
    eager = partial(_call_all, op)
    torch.compiler.reset()
    # After a graph break each sample is compiled by itself, and past the limit none would be.
    torch._dynamo.config.recompile_limit = max(len(calls), 8)
    with graph_logs() as records, warnings.catch_warnings(action="ignore"):
        wanted = _results(eager, calls, has_backward)
        truth = cache(lambda: _results(eager, calls, has_backward, torch.float64))
        try:
            compiled = torch.compile(eager, backend=compile_graph, dynamic=False)
            pairs = enumerate(zip(_results(compiled, calls, has_backward), wanted, strict=True))
            faults = [
                f"{samples[n].summary()}, value {k}: {fault}"
                for n, (found, expected) in pairs
                for k, pair in enumerate(zip(found, expected, strict=True))
                if (fault := _difference(*pair, lambda n=n, k=k: truth()[n][k].double()))
            ]
        except Exception as error:
            faults = [repr(error)]
    faults += fallbacks(records)
    # Empty tensors and plain copies have no math to fuse.
    left = {
        op
        for record in records
        for op in getattr(record, "left", ())
        if not op.endswith(("(empty)", "(only a copy)"))
    }
    has_kernels = any(getattr(it, "fused", None) for it in records)
    fused = "not" if not has_kernels else "partly" if left else "wholly"
    return Outcome(name, dtype_name, len(samples), fused, tuple(sorted(left)), tuple(faults))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, help="at most this many, drawn with a fixed seed")
    parser.add_argument("--workers", type=int)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    if unknown := set(flags.ops) - op_infos().keys():
        parser.error(f"No such op: {', '.join(sorted(unknown))}.")
    cases = [(op, dtype) for op in flags.ops or op_infos() for dtype in flags.dtypes]
    counts: dict[str, Counter[str]] = {dtype: Counter() for dtype in flags.dtypes}
    has_failed = False
    with ProcessPoolExecutor(flags.workers) as pool:
        names, dtypes = zip(*cases, strict=True)
        for it in filter(None, pool.map(partial(check, most_samples=flags.samples), names, dtypes)):
            left = f"; left: {', '.join(it.left)}" if it.left else ""
            print(f"{it.name} {it.dtype}: {it.fused} fused{left}", flush=True)
            for fault in it.faults:
                print(f"  FAULT {fault[:600]}", flush=True)
            if it.faults and (reason := _EXPLAINED.get((it.name, it.dtype))):
                print(f"  The cause: {reason}.")
            else:
                has_failed |= bool(it.faults)
            counts[it.dtype].update({"ops": 1, "samples": it.samples, it.fused: 1})
            counts[it.dtype]["passed"] += not it.faults
    print("\n| dtype | ops | samples | ops that pass | wholly fused | partly | not |")
    print("|---" * 7 + "|")
    for dtype, count in counts.items():
        cells = (count[it] for it in ("ops", "samples", "passed", "wholly", "partly", "not"))
        print(f"| {dtype} | {' | '.join(f'{it:,}' for it in cells)} |")
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
