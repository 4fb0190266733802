"""What PyPTO's API reference allows on every chip, and the warnings for what goes past it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewise.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    HALVES,
    INT4,
    INT8,
    INT16,
    INT32,
    INT64,
    INTEGERS,
    UINT8,
    UINT16,
    UINT32,
    DType,
)
from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.ops.traced import CAST, REINTERPRET
from tilewise.schedule.on_chip.placement import Pass
from tilewise.schedule.on_chip.program import FILL
from tilewise.targets.tile_rules import TileRules, Workspace

BYTES = (INT8, UINT8)
_FLOATS = (*HALVES, FLOAT32)
NUMBERS = (*_FLOATS, INT16, INT32)
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
# What each dtype can be cast to in one step.
CASTS: dict[DType, tuple[DType, ...]] = {
    FLOAT32: (*HALVES, INT16, INT32, INT64),
    FLOAT16: (FLOAT32, INT16, INT32, *BYTES, INT4),
    BFLOAT16: (FLOAT32, INT32),
    INT64: (FLOAT32, INT32),
    INT32: (FLOAT32, INT16, INT64),  # Also float16, but with no choice of rounding.
    INT16: (FLOAT32, FLOAT16),
    **dict.fromkeys((*BYTES, INT4), (FLOAT16,)),
}

_LOGIC = ("bitwise_and", "bitwise_or", "bitwise_xor")
# The target's file already holds the unary ops to PyPTO's dtypes.
_LISTED: dict[str, tuple[DType, ...]] = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "remainder"), NUMBERS),
    **dict.fromkeys(("minimum", "maximum", "where"), NUMBERS),
    **dict.fromkeys(_COMPARISONS, (FLOAT16, FLOAT32)),
    **dict.fromkeys(_LOGIC, (*BYTES, INT16, UINT16, BOOL)),
    **dict.fromkeys(("bitwise_left_shift", "bitwise_right_shift"), (INT16, UINT16)),
    "fmod": _FLOATS,
    "floor_divide": (*_FLOATS, *BYTES, INT32),
    "isfinite": (*_FLOATS, *INTEGERS),
    FILL: (*NUMBERS, *BYTES, UINT16, UINT32, BOOL),
    REINTERPRET: (),
}
_BROADCASTING_ONE_AXIS = ("fmod", "remainder", "floor_divide", "where", *_LOGIC)
# The most that the reference gives for logical_not, and for logical_and. xor takes one more tile.
_WORKSPACES = {
    ("bitwise_invert", BOOL): Workspace(fixed_bytes=20_736),
    ("bitwise_and", BOOL): Workspace(fixed_bytes=1_216),
    **{("bitwise_xor", dtype): Workspace(bytes_per_element=dtype.itemsize) for dtype in INTEGERS},
}
# The target's file has 4 bytes an element, from an earlier PyPTO.
_LATER_COSH = Workspace(bytes_per_element=12, row_multiple=8)
# PyPTO's advice, for tiles x (1 + inputs).
_MAX_TILE_OPERANDS = 18_000
_MAX_REDUCED_BYTES = 64 * 1024


def pypto_rules(rules: TileRules) -> TileRules:
    """The chip as PyPTO uses it."""
    rules = replace(rules, ops=tuple(op for op in rules.ops if op.pypto))
    with_workspace = [
        replace(op, names=(name,), dtypes=(dtype,), workspace=workspace)
        for (name, dtype), workspace in _WORKSPACES.items()
        if (op := rules.find(name, dtype)) is not None and op.workspace is None
    ]
    ops = (*rules.ops, *with_workspace)
    return replace(
        rules,
        ops=ops,
        reads_float_bits=False,
        pads_tiles=True,
        max_reduced_bytes=_MAX_REDUCED_BYTES,
        combines_tiles=True,
    )


def unlisted_use(node: Node) -> str | None:
    """What PyPTO may refuse in this call, as the words that follow the function's name."""
    last = node.args[-1]
    if node.op == CAST:
        if node.dtype not in CASTS.get(last.dtype, ()):
            return f"from {last.dtype.name} to {node.dtype.name}"
        is_odd = node.attribute == "odd" and node.dtype != FLOAT16
        return f"to {node.dtype.name} with CAST_ODD" if is_odd else None
    if last.dtype not in _LISTED.get(node.op, (last.dtype,)):
        return f"on {last.dtype.name}"
    if node.op == "fmod" and last.op == CONSTANT and not math.isfinite(constant_value(last)):
        return "with an infinite or NaN scalar"
    return None


def pass_warnings(planned: Pass, memory_bytes: int) -> Iterator[str]:
    program, tile = planned.program, planned.grid.tile
    inputs = max([len(program.loads), *(len(program.tiles_read(node)) for node in program.work)])
    if (count := planned.grid.tile_count * (1 + inputs)) >= _MAX_TILE_OPERANDS:
        yield (
            f"PyPTO advises keeping tiles x (1 + inputs) under {_MAX_TILE_OPERANDS:,}, and this is "
            f"{count:,}, so it may not compile. Export for a slice, and call the kernel on each."
        )
    for node in program.work:
        axes = program.footprints[node].axes
        spread = [
            (axes & ~program.footprints[arg].axes).bit_count() for arg in program.tiles_read(node)
        ]
        if node.op in _BROADCASTING_ONE_AXIS and max(spread, default=0) > 1:
            yield f"PyPTO may broadcast over one axis only in {node.op}. Expand its inputs first."
        if node.op == "remainder" and node.dtype == INT32:
            yield "PyPTO's remainder on int32 may be wrong for values past 2^24."
        if node.op == "cosh":
            others = planned.peak_bytes - planned.allocation.workspace_bytes(tile)
            if others + _LATER_COSH.bytes_for(planned.buffers[node].shape) > memory_bytes:
                yield (
                    "Later versions of PyPTO give cosh 12 bytes of workspace an element, and this "
                    "tile would then not fit. If yours refuses it, halve the tile."
                )
