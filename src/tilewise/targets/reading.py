"""Parse and validate a target file, format 1."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tilewise._errors import BadValueError
from tilewise._files import read_text, require_file
from tilewise.targets.limits import read_limits
from tilewise.targets.processor import Machine, Tuning
from tilewise.targets.table import Table
from tilewise.targets.target import (
    PATTERNS,
    QUANTIZED_TYPES,
    STATUSES,
    Fact,
    Memory,
    Scheme,
    Target,
    Toolchain,
    Version,
)
from tilewise.targets.tile_rules import TileRules, read_tiles

FORMAT = 1
BUNDLED_FOLDER = Path(__file__).parent / "data"
MAX_FILE_BYTES = 1 << 20

_HEAD_KEYS = ("format", "name", "kind", "description", "parts", "unlisted")
_SECTIONS = ("toolchain", "quantization", "memory", "sources", "ops", "patterns", "tiles")
_SCHEME_FLAGS = (
    "symmetric",
    "power_of_two",
    "weights_symmetric",
    "weights_per_channel",
    "fuses_conv_clip",
)


def read_target(path: Path) -> Target:
    root = _parse(path)
    version = root.entries.get("format")
    if version is None:
        raise root.error("format", f"is missing. A target file starts with: format = {FORMAT}")
    if root.get("format", int) != FORMAT:
        raise root.error("format", f"is {version}, and this Tilewise reads format {FORMAT} only.")
    root.allow_only(*_HEAD_KEYS, *_SECTIONS, "processor")

    name = root.get("name", str, path.stem)
    kind = root.choice("kind", ("npu", "cpu", "gpu"), "npu")
    cited = root.table("sources")
    sources = {key: cited.get(key, str) for key in cited.entries}
    default_type, schemes = _read_quantization(root.table("quantization"))
    return Target(
        name=name,
        argument=str(path),
        kind=kind,
        takes_onnx=kind == "npu" and ("ops" in root.entries or "tiles" not in root.entries),
        description=root.get("description", str, ""),
        parts=root.several("parts", str),
        toolchain=_read_toolchain(root.table("toolchain")),
        default_type=default_type,
        schemes=schemes,
        memory=_read_memory(root.table("memory")),
        unlisted=root.choice("unlisted", ("unsupported", "unknown"), "unknown"),
        ops=_read_facts(root.tables("ops")),
        patterns=_read_facts(root.tables("patterns"), only=PATTERNS),
        sources=sources,
        tiles=read_tiles(root.table("tiles"), _inherited_tiles),
        processor=_read_processor(root, name, kind),
    )


def _inherited_tiles(table: Table) -> TileRules:
    bundled = {path.stem: path for path in sorted(BUNDLED_FOLDER.glob("*.toml"))}
    tiles = read_target(bundled[table.choice("like", bundled)]).tiles
    if tiles is None:
        raise table.error("like", "names a target with no [tiles] table. Try ascend-a2.")
    return tiles


def _parse(path: Path) -> Table:
    if require_file(path, "target file").stat().st_size > MAX_FILE_BYTES:
        raise BadValueError(f"{path} is over 1 MiB, too large for a target file.")
    try:
        return Table(tomllib.loads(read_text(path, "target file")), str(path))
    except tomllib.TOMLDecodeError as error:
        raise BadValueError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise BadValueError(f"{path} is nested too deeply for a target file.") from error


def _read_version(table: Table, key: str, text: str) -> Version:
    try:
        return Version.parse(text)
    except BadValueError as error:
        raise table.error(key, f"is wrong: {error}") from error


def _optional_version(table: Table, key: str) -> Version | None:
    text = table.optional(key, str)
    return None if text is None else _read_version(table, key, text)


def _read_toolchain(table: Table) -> Toolchain:
    table.allow_only("name", "versions", "min_opset", "max_opset", "judged")
    versions = [_read_version(table, "versions", text) for text in table.several("versions", str)]
    lowest, highest = table.positive("min_opset"), table.positive("max_opset")
    if lowest and highest and lowest > highest:
        raise table.error("min_opset", f"is {lowest}, above max_opset, {highest}.")
    return Toolchain(
        name=table.get("name", str, "the toolchain"),
        versions=tuple(sorted(versions)),
        min_opset=lowest,
        max_opset=highest,
        judged=table.get("judged", str, ""),
    )


def _read_quantization(table: Table) -> tuple[str, dict[str, Scheme]]:
    """The default type and a scheme per type. A type's own table overrides the shared keys."""
    scheme_keys = ("weights", "source", *_SCHEME_FLAGS)
    types = table.choices("types", QUANTIZED_TYPES) or QUANTIZED_TYPES
    table.allow_only("types", "default", *scheme_keys, *types)
    schemes = {}
    for dtype in types:
        own = table.table(dtype)
        own.allow_only(*scheme_keys)
        scheme = _with_keys(Scheme(dtype), table)
        if dtype == "float16":
            scheme = replace(scheme, weights="float16")
        schemes[dtype] = _with_keys(scheme, own)
    return table.choice("default", types, types[0]), schemes


def _with_keys(scheme: Scheme, table: Table) -> Scheme:
    return Scheme(
        activations=scheme.activations,
        weights=table.choice("weights", QUANTIZED_TYPES, scheme.weights),
        source=table.get("source", str, scheme.source),
        **{
            flag: table.get(flag, bool) if flag in table.entries else getattr(scheme, flag)
            for flag in _SCHEME_FLAGS
        },
    )


def _read_processor(root: Table, name: str, kind: str) -> Machine | None:
    table = root.table("processor")
    if not table.entries:
        # Files from before [processor] chose one by having the name of a bundled target.
        namesakes = [it for it in BUNDLED_FOLDER.glob("*.toml") if it.stem == name]
        is_copy = kind == "cpu" and namesakes and str(namesakes[0]) != root.file
        return read_target(namesakes[0]).processor if is_copy else None
    if kind != "cpu":
        raise root.error("processor", 'is for CPUs only. Add: kind = "cpu"')
    table.allow_only("triple", "cpu", "features", "tuning")
    triple, cpu = (table.get(key, str).strip().lower() for key in ("triple", "cpu"))
    if not re.fullmatch(r"(x86_64|aarch64|arm64)(-[\w.]+)+(?<!x32)(?<!ilp32)", triple):
        raise table.error("triple", "must be of 64-bit x86 or Arm, like aarch64-unknown-linux-gnu.")
    words = " ".join(table.several("features", str)).lower().replace(",", " ").split()
    for key, word in (("cpu", cpu), *(("features", word) for word in words)):
        if not re.fullmatch(r"[+-]?\w[\w.-]{0,80}", word):
            raise table.error(key, f"holds {word!r:.60}, which is not a name of LLVM's.")
    # As in LLVM, the last word on a feature holds.
    signs = {word.lstrip("+-"): "-" if word[0] == "-" else "+" for word in words}
    features = ",".join(sign + feature for feature, sign in signs.items())
    machine = Machine(triple, cpu, features, _read_tuning(table.table("tuning")))
    if machine.tuning.min_copies > machine.tuning.max_copies:
        raise table.error("tuning.min_copies", f"is above max_copies, {machine.tuning.max_copies}.")
    return machine


def _read_tuning(table: Table) -> tuple[tuple[str, float], ...]:
    table.allow_only(*Tuning._fields)
    values = {key: table.get(key, Tuning.__annotations__[key]) for key in table.entries}
    if values.get("vector_bytes", 16) not in (16, 32, 64):
        raise table.error("vector_bytes", "must be 16, 32 or 64.")
    for key, value in values.items():
        most = 8 if key.endswith("_copies") else 10_000
        if not 0 < value <= most:
            raise table.error(key, f"must be above 0 and at most {most:,}, not {value}.")
    return tuple(values.items())


def _read_memory(table: Table) -> Memory:
    table.allow_only("bytes", "workspace_bytes", "source")
    return Memory(
        table.positive("bytes"), table.positive("workspace_bytes"), table.get("source", str, "")
    )


def _read_facts(tables: list[Table], only: tuple[str, ...] = ()) -> Mapping[str, tuple[Fact, ...]]:
    facts: dict[str, list[Fact]] = {}
    for table in tables:
        table.allow_only("names", "status", "dtypes", "since", "before", "limits", "source", "note")
        names = table.choices("names", only) if only else table.several("names", str)
        if not names or any(len(name.replace(",", " ").split()) != 1 for name in names):
            raise table.error("names", 'must list the ops one by one, like ["Sin", "Cos"].')
        shared = Fact(
            op="",
            status=table.choice("status", STATUSES),
            source=table.get("source", str, ""),
            note=table.get("note", str, ""),
            dtypes=table.choices("dtypes", QUANTIZED_TYPES),
            since=_optional_version(table, "since"),
            before=_optional_version(table, "before"),
            limits=read_limits(table.table("limits")),
        )
        for name in map(str.strip, names):
            facts.setdefault(name.lower(), []).append(replace(shared, op=name))
    return {name: tuple(listed) for name, listed in facts.items()}
