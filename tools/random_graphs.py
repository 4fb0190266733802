"""Random PyTorch functions through the back end of torch.compile, against eager.

They mix math, views, gathers, matrix products and updates in place. Each is called twice, the
second time at other sizes if its shapes are dynamic. A fault prints its seed and the function.

examples:
  python -m tools.random_graphs --minutes 60
  python -m tools.random_graphs --seed 4711 --count 1
"""

import argparse
import itertools
import random
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tilewise.frontends.torch.entry import compile_graph
from tools.opinfo import fallbacks, graph_logs

# In a step, {a} and {b} are tensors, {d} and {e} are axes of {a}, and {k} is a small number.
# `places` holds 0 and 1, and `rows` is a permutation of them. Steps that eager refuses are dropped.
_MATH = """
    {a}.sin(); {a}.tanh(); {a}.sigmoid(); {a}.relu(); F.gelu({a}); F.silu({a}); -{a}; {a} * 0.7
    {a} + {b}; {a} * {b}; {a} - 0.5 * {b}; {a} / ({b} * {b} + 1); torch.lerp({a}, {b}, 0.3)
    torch.where({a} > 0.123, {a}, {b}); torch.addcmul({a}, {b}, {a}, value=0.5); {a}.clone()
    {a}.sum({d}); {a}.mean({d}, keepdim=True); {a}.amax({d}, keepdim=True); {a}.softmax({d})
    {a} - {a}.mean({d}, keepdim=True); F.layer_norm({a}, {a}.shape[-1:], eps=0.1); {a}.cumsum({d})
    {a} / {a}.shape[{d}]; {a} + torch.arange({a}.shape[-1]); torch._foreach_mul([{a}, {b}], 0.3)[1]
"""
_VIEWS = """
    {a}.transpose({d}, {e}); {a}.unsqueeze({d}); {a}.select({d}, 1); {a}.narrow({d}, 1, 1)
    {a}[..., 1:]; {a}[::2]; {a}[..., : {a}.shape[-1] // 2]; {a}.flatten(); {a}.chunk(2, {d})[1]
    {a}.reshape(-1, {a}.shape[-1]); {a}.reshape({a}.shape[0], -1); {a}.view({b}.shape)
    {a}.unbind({d})[0]; {a}.expand(2, *{a}.shape); {a}.expand_as({b}); {a}.diagonal()
"""
_MOVES = """
    torch.cat([{a}, {b}], {d}); torch.cat([{a} * n for n in range(18)], {d}); {a}.flip({d})
    torch.stack([{a}, {b}], {d}); F.pad({a}, ({k}, 1), value=0.5); F.pad({a}, (-1, {k}, 1, 0))
    {a}.index_select({d}, places); {a}[places]; {a}[..., places - 1]; {a}[rows, ..., rows]
    F.embedding(places, {a}); {a}.gather({d}, ({b} > 0.123).long()); {a}.roll(1, {d})
    F.cross_entropy({a}, ({a}[:, 0] > 0.123).long()); {a}.contiguous()
    {a}.scatter({d}, ({a}.sum({d}, keepdim=True) > 0.123).long(), 0.5); {a}.max({d})[0]
    {a}.scatter_add({d}, ({a}.sum({d}, keepdim=True) > 0.123).long(), {a}.amax({d}, keepdim=True))
    F.nll_loss({a}, ({a}[:, 1] > 0.123).long(), reduction="none", ignore_index={k})
"""
_PRODUCTS = """
    {a} @ {a}.mT / 8; {a} @ {b} / 4; F.linear({a}, {b}) / 4; {a} @ square; {a}.mT @ {a} / 8
    F.linear({a}[:1], {b}) / 4; F.linear({a}[-1:], {b}, {b}[:, 0]) / 4; {a}[:1] @ {a}.mT / 8
"""
_UPDATES = """
    {a}.mul_(0.9); {a}.add_({b}.sin()); {a}.copy_({b} * 2); {a}.copy_({b}.clone()); {a}.tanh_()
    {a}.lerp_({b}.cos(), 0.1); {a}.addcmul_({b}.sin(), {b}.cos(), value=0.2); {a}[1].zero_()
    {a}[..., 1:].copy_({a}[..., :-1] * 0.5); {a}.select({d}, 0).sub_({b}.mean())
    {a}.copy_({a}.flip({d})); {a}.index_copy_({d}, rows, {b}.sin().narrow({d}, 0, 2))
    {a}.index_put_((rows,), {b}.mean()); {a}[0].index_put_((rows,), {b}.mean())
    {a}.index_add_(0, rows, {b}[:2].cos()); torch._foreach_add_([{a}], [{b}.sin()], alpha=0.1)
"""
_MOST_ELEMENTS = 20_000
_NAMES = ("x", "y", "z", "square", "places", "rows")


def _steps(*texts: str) -> list[str]:
    lines = (line for text in texts for line in text.strip().splitlines())
    return [step.strip() for line in lines for step in line.split(";")]


class Case(NamedTuple):
    source: str
    # Of the first call, and of the second.
    sizes: tuple[Sequence[int], Sequence[int]]
    is_dynamic: bool
    has_gradients: bool


def _arguments(seed: int, sizes: Sequence[int], has_gradients: bool) -> list[Any]:
    """Float64, so that a tight bound holds through long chains. `z` is state, with no gradient."""
    generator, draw = torch.Generator().manual_seed(seed), random.Random(seed)

    def tensor(*shape: int) -> Any:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    x, y = tensor(*sizes), tensor(*sizes[draw.randrange(2) :])
    z = draw.choice(
        [
            tensor(*sizes),
            tensor(*sizes),
            tensor(*sizes, 2)[..., 1],
            tensor(*sizes).mT.contiguous().mT,
        ]
    )
    floats = [x.requires_grad_(has_gradients), y.requires_grad_(has_gradients), z]
    return [*floats, tensor(sizes[-1], sizes[-1]), torch.tensor([1, 0, 1]), torch.tensor([1, 0])]


def _function(source: str) -> Callable[..., Any]:
    scope = {"torch": torch, "F": functional, "__name__": __name__}
    exec(source, scope)
    return scope["function"]


def _source(lines: Sequence[str], results: Sequence[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"def function({', '.join(_NAMES)}):\n{body}    return {', '.join(results)},\n"


def case_of(seed: int) -> Case:
    draw = random.Random(seed)
    sizes = [draw.choice([2, 3, 5, 6, 8, 17, 32]) for _ in range(draw.choice([2, 2, 3]))]
    has_gradients, is_dynamic = draw.random() < 0.4, draw.random() < 0.3
    kinds = [
        _MATH,
        _MATH,
        _MATH,
        _VIEWS,
        _VIEWS,
        _MOVES,
        _PRODUCTS,
        *[_UPDATES] * draw.randrange(3),
    ]
    names, lines, length = ["x", "y", "z"], [], draw.randint(3, 16)
    values = _arguments(seed, sizes, has_gradients)[:3]
    while len(lines) < length:
        kind = draw.choice(kinds)
        a, b = (
            draw.randrange(len(names)) if draw.random() < 0.6 else len(names) - 1 for _ in range(2)
        )
        a = draw.randrange(3) if kind is _UPDATES and draw.random() < 0.6 else a
        d, e = (draw.randrange(max(values[a].ndim, 1)) for _ in range(2))
        step = draw.choice(_steps(kind)).format(
            a=names[a], b=names[b], d=d, e=e, k=draw.randrange(3)
        )
        line, new = (
            (step, []) if kind is _UPDATES else (f"t{len(names)} = {step}", [f"t{len(names)}"])
        )
        try:
            function = _function(_source([*lines, line], [*names, *new]))
            found = _outcome(function, _arguments(seed, sizes, has_gradients))[0]
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        # An update of elements that share memory has no one right result.
        is_defined = kind is not _UPDATES or 0 not in values[a].stride()
        if is_defined and 0 < found[-1].numel() < _MOST_ELEMENTS and found[-1].abs().max() < 1e4:
            names, lines, values = [*names, *new], [*lines, line], found
    results = {names[-1], *draw.sample(names, draw.randrange(3))}
    others = [size + 4 for size in sizes] if is_dynamic else sizes
    return Case(_source(lines, sorted(results)), (sizes, others), is_dynamic, has_gradients)


def _outcome(function: Callable[..., Any], arguments: list[Any]) -> tuple[Any, ...]:
    """The results, the arguments as they are afterwards, their gradients, and what aliases what."""
    results = function(*arguments)
    if ends := [result for result in results if result.requires_grad]:
        sum((end * 1).sin().sum() for end in ends).backward()
    gradients = [
        torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in arguments[:2]
    ]
    storages = [tensor.untyped_storage().data_ptr() for tensor in (*arguments, *results)]
    return results, arguments, gradients, list(map(storages.index, storages))


def fault_of(seed: int, backend: Any = compile_graph) -> str | None:
    with warnings.catch_warnings(action="ignore"), graph_logs() as records:
        case = case_of(seed)
        function = _function(case.source)
        torch.compiler.reset()
        compiled = torch.compile(function, backend=backend, dynamic=case.is_dynamic)
        for sizes in case.sizes:
            try:
                wanted = _outcome(function, _arguments(seed, sizes, case.has_gradients))
            except (RuntimeError, IndexError, ValueError):
                break  # Its shapes fit at the first sizes alone.
            try:
                found = _outcome(compiled, _arguments(seed, sizes, case.has_gradients))
                torch.testing.assert_close(found, wanted, rtol=1e-7, atol=1e-7, equal_nan=True)
                assert not fallbacks(records), fallbacks(records)
            except Exception as error:
                return f"seed {seed}, {case._replace(source='')}:\n{case.source}{error!r:.1500}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--count", type=int, help="stop after this many, if there is time left")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    end, count, faults, shared = time.monotonic() + 60 * flags.minutes, 0, 0, 0
    for seed in itertools.islice(itertools.count(flags.seed), flags.count):
        if fault := fault_of(seed):
            is_shared = fault_of(seed, "aot_eager") is not None
            shared, faults = shared + is_shared, faults + (not is_shared)
            print("AOT_EAGER FAILS TOO," if is_shared else "FAULT,", fault, flush=True)
        count += 1
        if time.monotonic() > end:
            break
    print(f"{count} functions: {faults} faults, and {shared} that PyTorch's aot_eager has too.")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
