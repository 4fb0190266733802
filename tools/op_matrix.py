"""Every op in every dtype and precision, as a few fused kernels, for comparing back ends."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewise._errors import TilewiseError
from tilewise.frontends.python.trace import trace
from tilewise.ir.dtypes import BOOL, FLOATS, INTEGERS, Array, DType, unsigned_like
from tilewise.ir.graph import Graph
from tilewise.ops import conversions
from tilewise.ops.numerics.rounding import ROUNDINGS
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import OPS, PRECISIONS
from tilewise.ops.traced import Traced, apply
from tilewise.passes.expand import expand
from tilewise.runtime.kernel import Kernel, graph_of
from tilewise.verify.samples import PAIR_FAMILIES, random_inputs, special_values

EVERY_DTYPE = (*FLOATS, *INTEGERS, BOOL)
# With more long expansions than this in one kernel, they would be called and not inlined.
_OPS_PER_KERNEL = 12


class Entry(NamedTuple):
    label: str
    # Of three operands, which it need not all use.
    function: Callable[..., Traced]


class Batch(NamedTuple):
    dtype: DType
    labels: list[str]
    # Takes three arrays of the dtype, and has a result for each label.
    kernel: Kernel


def op_entries(dtype: DType, names: Iterable[str] = OPS) -> list[Entry]:
    """Each op at each precision that has code of its own."""
    return _distinct(
        dtype,
        [
            Entry(f"{name} {dtype} {precision}", partial(_apply, name, precision))
            for name in names
            for precision in PRECISIONS
        ],
    )


def conversion_entries(dtype: DType) -> list[Entry]:
    """cast to every dtype by every rounding, quantize and dequantize."""
    entries = [
        Entry(f"cast {dtype} to {result} {rounding}", partial(_cast, result, rounding))
        for result in EVERY_DTYPE
        for rounding in ROUNDINGS
    ]
    entries += [Entry(f"quantize {dtype} to {it}", partial(_quantize, it)) for it in INTEGERS]
    entries.append(Entry(f"dequantize {dtype}", lambda q, z, _: conversions.dequantize(q, 0.3, z)))
    return _distinct(dtype, entries)


def _apply(name: str, precision: str, *operands: Traced) -> Traced:
    return apply(name, *operands[: OPS[name].arity], precision=precision)  # type: ignore[arg-type]


def _cast(dtype: DType, rounding: str, x: Traced, *_: Traced) -> Traced:
    return conversions.cast(x, dtype, rounding)


def _quantize(dtype: DType, x: Traced, scale: Traced, _: Traced) -> Traced:
    return conversions.quantize(x, scale, 3, dtype)


def _distinct(dtype: DType, entries: Sequence[Entry]) -> list[Entry]:
    """Without those that are refused, or have the same code as an earlier one."""
    by_code: dict[Graph, Entry] = {}
    for entry in entries:
        with suppress(TilewiseError):
            graph, _ = trace(entry.function, [Operand(dtype)] * 3)
            by_code.setdefault(expand(graph, "high"), entry)
    return list(by_code.values())


def batches(dtype: DType, entries: Sequence[Entry], size: int = _OPS_PER_KERNEL) -> Iterator[Batch]:
    for start in range(0, len(entries), size):
        chosen = entries[start : start + size]
        yield Batch(dtype, [it.label for it in chosen], Kernel(partial(_apply_all, chosen)))


def _apply_all(entries: Sequence[Entry], *operands: Traced) -> tuple[Traced, ...]:
    return tuple(entry.function(*operands) for entry in entries)


def operands(dtype: DType, per_family: int) -> list[Array]:
    """Three arrays: every pair of special values, then seeded families of hard inputs."""
    if dtype == BOOL:
        return list(np.random.default_rng(0).random((3, PAIR_FAMILIES * per_family)) < 0.5)
    special = special_values(dtype)
    first, second = (grid.ravel() for grid in np.meshgrid(special, special))
    pieces = [[first, second, np.random.default_rng(0).permutation(first)]]
    pieces += [random_inputs(dtype, 3, seed, per_family) for seed in range(PAIR_FAMILIES)]
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]


def differences(expected: Array, actual: Array) -> Array:
    """The flat indices at which the bits differ. A NaN equals any NaN."""
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        raise ValueError(f"{actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}")
    bits = unsigned_like(expected.dtype)
    with np.errstate(invalid="ignore"):
        both_nan = (expected != expected) & (actual != actual)
    return np.flatnonzero((expected.view(bits) != actual.view(bits)) & ~both_nan)


def mismatches(batch: Batch, inputs: Sequence[Array], results: Sequence[Array]) -> list[str]:
    """A line for each result that differs from this machine's CPU's."""
    # Always compiled. The kernel itself would leave a mere copy to NumPy, which runs no entry.
    on_cpu = graph_of(batch.kernel)(*inputs)
    lines = []
    for label, expected, actual in zip(batch.labels, on_cpu, results, strict=True):
        if len(wrong := differences(expected, actual)):
            at = wrong[0]
            lines.append(
                f"{label}: {len(wrong)} differ; at {[array[at].item() for array in inputs]} the "
                f"CPU gives {expected[at].item()!r}, not {actual[at].item()!r}"
            )
    return lines
