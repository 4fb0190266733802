"""The [tiles] table of a target file: what a chip's vector cores can do to a tile."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

from tilewise.ir.dtypes import DTYPES, FLOAT32, FLOAT64, HALVES, INTEGERS, DType, Shape, as_dtype
from tilewise.targets.section import Section

_DTYPE_GROUPS = {
    "floats": (*HALVES, FLOAT32),
    "integers": INTEGERS,
    "any": tuple(DTYPES),
    **{dtype.name: (dtype,) for dtype in DTYPES},
}
_SIZES = ("cores", "alignment", "repeat_bytes", "max_rank", "max_elements")
_SHOWN_FLAGS = ("precision_flag", "aligned_rows", "composed")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class Workspace:
    """The scratch area that an op needs while it runs."""

    fixed_bytes: int = 0
    bytes_per_element: int = 0
    row_multiple: int = 1
    # How many of the tile's last axes count. None: all of them.
    last_axes: int | None = None

    def bytes_for(self, tile: Shape) -> int:
        *outer, row = tile[-self.last_axes :] if self.last_axes else tile
        elements = math.prod(outer) * round_up(row, self.row_multiple)
        return self.fixed_bytes + self.bytes_per_element * elements

    def __str__(self) -> str:
        terms = [f"{self.fixed_bytes:,} bytes"] if self.fixed_bytes else []
        if self.bytes_per_element:
            terms.append(f"{self.bytes_per_element} bytes an element")
        if self.last_axes:
            terms.append(f"last {self.last_axes} axes only")
        if self.row_multiple > 1:
            terms.append(f"rows rounded up to {self.row_multiple}")
        return ", ".join(terms) or "none"


@dataclass(frozen=True)
class TileOp:
    """How the chip runs some ops on some dtypes."""

    names: tuple[str, ...] = ()
    dtypes: tuple[DType, ...] = ()
    # Whether other dtypes are cast to float32 and back.
    float32: bool = False
    # Whether it has a bare and a high-precision form.
    precision_flag: bool = False
    aligned_rows: bool = False
    # Whether it is a sequence of the chip's other ops.
    composed: bool = False
    # Whether PyPTO can express it.
    pypto: bool = True
    workspace: Workspace | None = None
    # Set aside for the whole kernel, and shared with nothing else.
    reserved_bytes: int = 0
    accurate_within: float | None = None
    caveat: str = ""
    # Whether it looks its operand's codes up in a table, which the workspace holds.
    is_table: bool = field(default=False, kw_only=True)

    @property
    def works_in_place(self) -> bool:
        """An op with scratch memory makes several passes, and may read its operand again."""
        return self.workspace is None and not self.reserved_bytes

    def __str__(self) -> str:
        facts = [" ".join(dtype.name for dtype in self.dtypes)]
        facts += [flag.replace("_", " ") for flag in _SHOWN_FLAGS if getattr(self, flag)]
        optional = (
            (self.float32, "computed in float32"),
            (self.workspace, f"workspace {self.workspace}"),
            (self.reserved_bytes, f"{self.reserved_bytes:,} bytes set aside"),
            (self.accurate_within, f"accurate within ±{self.accurate_within or 0:,.0f}"),
            (not self.pypto, "not in PyPTO"),
        )
        return "; ".join(facts + [text for present, text in optional if present])


@dataclass(frozen=True)
class TileRules:
    cores: int = 1
    alignment: int = 32
    repeat_bytes: int = 256
    max_rank: int = 4
    max_elements: int = 2**31 - 1
    # Whether ops with a precision flag have their high-precision form here.
    high_precision: bool = False
    # The integer type that holds every float tensor, on a chip that computes by tables.
    codes: DType | None = None
    pypto: bool = False
    source: str = ""
    # Of the entries for an op and a dtype, the last one holds.
    ops: tuple[TileOp, ...] = ()
    # Codes have none to read, and PyPTO 0.2 can't view float32 as int32.
    reads_float_bits: bool = field(default=True, kw_only=True)
    # Whether a tile's last axis must be aligned itself, even if it then passes the tensor's end.
    pads_tiles: bool = field(default=False, kw_only=True)
    # The largest tile that one reduction takes.
    max_reduced_bytes: int | None = field(default=None, kw_only=True)
    # Whether the chip's own compiler combines the tiles of a reduction, across its cores too.
    combines_tiles: bool = field(default=False, kw_only=True)

    @property
    def has_float64(self) -> bool:
        return self.find("cast", FLOAT64) is not None

    @cached_property
    def _by_name_and_dtype(self) -> dict[tuple[str, DType], TileOp]:
        return {(name, dtype): op for op in self.ops for name in op.names for dtype in op.dtypes}

    def find(self, name: str, dtype: DType) -> TileOp | None:
        return self._by_name_and_dtype.get((name, dtype))

    def summary(self) -> dict[str, object]:
        facts: dict[str, object] = {key: getattr(self, key) for key in _SIZES}
        facts |= {"high_precision": self.high_precision, "pypto": self.pypto}
        if self.codes is not None:
            facts["codes"] = self.codes.name
        entries: dict[str, list[str]] = {}
        for op in self.ops:
            entries.setdefault(" ".join(op.names), []).append(str(op))
        ops = {names: " | ".join(texts) for names, texts in entries.items()}
        return {**facts, "source": self.source, **ops}


def read_tiles(section: Section) -> TileRules:
    codes = None
    if "codes" in section.entries:
        codes = as_dtype(section.choice("codes", ("uint8", "int8", "uint16", "int16")))
    ops = tuple(map(_read_op, section.sections("ops")))
    return section.into(TileRules(), "like", codes=codes, ops=ops, reads_float_bits=codes is None)


def _read_op(section: Section) -> TileOp:
    workspace = section.section("workspace")
    groups = section.choices("dtypes", _DTYPE_GROUPS)
    op = section.into(
        TileOp(),
        names=tuple(name.strip().lower() for name in section.several("names", str)),
        dtypes=tuple(dtype for group in groups for dtype in _DTYPE_GROUPS[group]),
        workspace=workspace.into(Workspace()) if workspace.entries else None,
    )
    if not op.names:
        raise section.error("names", 'is missing. List the ops, like ["sin", "cos"].')
    if not op.dtypes:
        raise section.error("dtypes", 'is missing. List them, like ["floats", "int32"].')
    return op
