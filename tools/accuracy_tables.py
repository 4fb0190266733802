"""Write the tables of docs/accuracy.md from the op records and the results of the sweeps.

python -m tools.accuracy_tables
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tilewise._errors import BadTypeError
from tilewise._files import write_file
from tilewise.ir.dtypes import BOOL, FLOAT32, FLOATS, INT32
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import (
    CORRECTLY_ROUNDED,
    FLOAT32_BOUNDS,
    HALF_BOUNDS,
    OPS,
    PRECISIONS,
    Op,
)
from tilewise.verify.cases import BOUNDED_FLOATS
from tilewise.verify.measure import Result
from tools.sweep_record import Record, read_record

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"

_BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _bounds() -> str:
    def text(bound: float) -> str:
        return "correctly rounded" if bound == CORRECTLY_ROUNDED else f"≤ {bound:g} ULP"

    rows = [(f'`"{it}"`', text(FLOAT32_BOUNDS[it]), text(HALF_BOUNDS[it])) for it in PRECISIONS]
    return _table(("precision", "float32", "float16, bfloat16"), rows)


def _ops() -> str:
    rows = []
    for name, op in sorted(OPS.items()):
        summary = re.sub(r"([*|<])", r"\\\1", op.summary)
        rows.append((f"`{name}`", summary, _takes(op), _ufunc(op)))
    return _table(("op", "result", "takes", "ufunc"), rows)


def _ufunc(op: Op) -> str:
    if op.ufunc is None:
        return ""
    return f"`{'np' if hasattr(np, op.ufunc) else 'scipy.special'}.{op.ufunc}`"


def _takes(op: Op) -> str:
    kinds: list[str] = []
    for label, dtype in (("floats", FLOAT32), ("integers", INT32), ("bool", BOOL)):
        with suppress(BadTypeError):
            result = op.rule([Operand(dtype)] * op.arity).result
            if dtype not in FLOATS and result in FLOATS:
                return ", ".join(kinds) + "†"
            kinds.append(label)
    return ", ".join(kinds)


def _error(results: Sequence[Result]) -> str:
    """The largest, rounded up."""
    if not results:
        return "n/a"
    largest = max(result.max_ulp for result in results)
    text = f"{math.ceil(largest * 1000) / 1000:.3f}" if 0 < largest < math.inf else f"{largest:g}"
    return text if all(result.ok for result in results) else f"**{text} (fails)**"


def _results(
    record: Record, op: Op, dtypes: Sequence[str], precisions: Sequence[str] = PRECISIONS
) -> list[Result]:
    keys = [(op.name, dtype, precision) for dtype in dtypes for precision in precisions]
    return [record[key] for key in keys if key in record]


def _approximations(record: Record, ops: Iterable[Op]) -> str:
    columns = [(dtype.name, precision) for dtype in BOUNDED_FLOATS for precision in PRECISIONS]
    rows = []
    for op in ops:
        errors = [_error(_results(record, op, [dtype], [it])) for dtype, it in columns]
        rows.append((f"`{op.name}`", *errors, _inputs(record, op)))
    return _table(("op", *(" ".join(column) for column in columns), "inputs"), rows)


def _doubles(record: Record, ops: Iterable[Op]) -> str:
    rows = []
    for op in ops:
        errors = [_error(_results(record, op, ["float64"], [it])) for it in ("fast", "high")]
        inputs = min((it.inputs for it in _results(record, op, ["float64"])), default=0)
        rows.append((f"`{op.name}`", *errors, f"{inputs // 10**6} million"))
    return _table(("op", "float64 fast", "float64 high", "inputs"), rows)


_WIDE, _NARROW = ("float32", "int32"), ("float16", "bfloat16", "int16")


def _inputs(record: Record, op: Op) -> str:
    results = _results(record, op, (*_WIDE, *_NARROW))
    if not results:
        return "not swept"
    return "all" if all(result.exhaustive for result in results) else "sampled"


def _rounded_ops(record: Record, ops: Iterable[Op]) -> str:
    """Ops with the same figures share a row."""
    names: dict[tuple[str, ...], list[str]] = {}
    for op in ops:
        errors = [_error(_results(record, op, dtypes)) for dtypes in (_WIDE, _NARROW)]
        names.setdefault((*errors, _inputs(record, op)), []).append(f"`{op.name}`")
    rows = [(" ".join(ops), *figures) for figures, ops in names.items()]
    return _table(("ops", "32-bit", "16-bit", "inputs"), rows)


def rendered(page: str, record: Record) -> str:
    """The page, with its tables brought up to date."""
    ops = sorted(OPS.values(), key=lambda op: (op.arity, op.name))
    tables = {
        "bounds": _bounds(),
        "ops": _ops(),
        "approximations": _approximations(record, (op for op in ops if op.precise)),
        "doubles": _doubles(record, (op for op in ops if op.precise)),
        "rounded": _rounded_ops(record, (op for op in ops if not op.precise)),
    }
    return _BLOCK.sub(lambda block: block[1] + tables[block[2]] + block[3], page)


def update_page() -> None:
    write_file(PAGE, rendered(PAGE.read_text(encoding="utf-8"), read_record()))


if __name__ == "__main__":
    update_page()
