"""From the entries of a target file to a `Target`, refusing whatever is wrong."""

import re
from dataclasses import replace
from pathlib import Path

from tilewise._errors import BadValueError
from tilewise.targets.limits import read_limits
from tilewise.targets.processor import Machine, Tuning
from tilewise.targets.section import Section
from tilewise.targets.target import (
    OPERAND_TYPES,
    PATTERNS,
    QUANTIZED_TYPES,
    QUANTIZERS,
    STATUSES,
    Fact,
    Memory,
    Rates,
    Scheme,
    Target,
    Toolchain,
    Version,
)
from tilewise.targets.tile_rules import read_tiles

_HEAD_KEYS = ("format", "name", "like", "drop", "kind", "description", "parts", "unlisted")
_TABLES = ("toolchain", "quantization", "memory", "sources", "tiles", "processor")
_CONFIGS = ("pulsar2", "none")


def read_target(root: Section, files: tuple[Path, ...]) -> Target:
    """`root` holds what it inherits already, from the files after the first."""
    root.allow_only(*_HEAD_KEYS, *_TABLES, "cost", "ops", "patterns")
    toolchain, quantization, memory, sources, tiles, processor = map(root.section, _TABLES)
    kind = root.choice("kind", ("npu", "cpu", "gpu"), "npu")
    if processor.entries and kind != "cpu":
        raise root.error("processor", 'is for CPUs only. Add: kind = "cpu"')
    types = quantization.choices("types", QUANTIZED_TYPES) or QUANTIZED_TYPES
    return Target(
        name=root.get("name", str, files[0].stem),
        argument=root.file,
        kind=kind,
        takes_onnx=kind == "npu" and ("ops" in root.entries or "tiles" not in root.entries),
        description=root.get("description", str, ""),
        parts=root.several("parts", str),
        toolchain=_read_toolchain(toolchain),
        schemes={dtype: _read_scheme(quantization, dtype, types) for dtype in types},
        default_type=quantization.choice("default", types, types[0]),
        memory=memory.into(Memory()),
        unlisted=root.choice("unlisted", ("unsupported", "unknown"), "unknown"),
        ops=_read_facts(root.sections("ops")),
        patterns=_read_facts(root.sections("patterns"), only=PATTERNS),
        sources={key: sources.get(key, str) for key in sources.entries},
        tiles=read_tiles(tiles) if tiles.entries else None,
        processor=_read_processor(processor) if processor.entries else None,
        rates=_read_rates(root.section("cost")),
        files=files,
    )


def _read_version(section: Section, key: str, text: str) -> Version:
    try:
        return Version.parse(text)
    except BadValueError as error:
        raise section.error(key, f"is wrong: {error}") from error


def _read_toolchain(section: Section) -> Toolchain:
    versions = (
        _read_version(section, "versions", version) for version in section.several("versions", str)
    )
    # A toolchain that is named like a format of configs reads that format.
    named = section.get("name", str, "").lower()
    config = section.choice("config", _CONFIGS, named if named in _CONFIGS else "none")
    dynamic = section.choice("dynamic_shapes", ("unsupported", "cpu", "unknown"), "unknown")
    toolchain = section.into(
        Toolchain(),
        versions=tuple(sorted(versions)),
        config=config,
        dynamic_shapes=dynamic,
        fatal_on_cpu=section.several("fatal_on_cpu", str),
        narrow_in_a_mix=section.several("narrow_in_a_mix", str),
    )
    lowest, highest = toolchain.min_opset, toolchain.max_opset
    if lowest and highest and lowest > highest:
        raise section.error("min_opset", f"is {lowest}, above max_opset, {highest}.")
    return toolchain


def _read_scheme(shared: Section, dtype: str, types: tuple[str, ...]) -> Scheme:
    """The scheme of one type, whose own table overrides the shared keys."""
    weights = shared.choice("weights", QUANTIZED_TYPES, "int8")
    own = shared.section(dtype)
    weights = own.choice("weights", QUANTIZED_TYPES, dtype if dtype == "float16" else weights)
    nearest = own if "rough_curves" in own.entries else shared
    rough = tuple(name.lower() for name in nearest.several("rough_curves", str))
    scheme = shared.into(Scheme(dtype), "types", "default", *types, rough_curves=rough)
    quantizer = own.choice("quantizer", QUANTIZERS, shared.choice("quantizer", QUANTIZERS, "none"))
    return own.into(scheme, weights=weights, rough_curves=rough, quantizer=quantizer)


def _read_rates(section: Section) -> Rates:
    key = "fused_activations"
    fused = section.several(key, str) if key in section.entries else Rates.fused_activations
    return section.into(Rates(), fused_activations=tuple(name.strip() for name in fused))


def _read_facts(entries: list[Section], only: tuple[str, ...] = ()) -> dict[str, tuple[Fact, ...]]:
    facts: dict[str, list[Fact]] = {}
    for entry in entries:
        since, before = (
            _read_version(entry, key, entry.get(key, str)) if key in entry.entries else None
            for key in ("since", "before")
        )
        shared = entry.into(
            Fact("", ""),
            "names",
            "status",
            since=since,
            before=before,
            dtypes=entry.choices("dtypes", QUANTIZED_TYPES),
            operands=entry.choices("operands", OPERAND_TYPES),
            limits=tuple(read_limits(entry.section("limits"))),
            when=tuple(read_limits(entry.section("when"))),
        )
        names = entry.choices("names", only) if only else entry.several("names", str)
        if not names or any(len(name.replace(",", " ").split()) != 1 for name in names):
            raise entry.error("names", 'must list the ops one by one, like ["Sin", "Cos"].')
        status = entry.choice("status", STATUSES)
        for name in map(str.strip, names):
            facts.setdefault(name.lower(), []).append(replace(shared, op=name, status=status))
    return {name: tuple(listed) for name, listed in facts.items()}


def _read_processor(section: Section) -> Machine:
    section.allow_only("triple", "cpu", "features", "tuning")
    triple, cpu = (section.get(key, str).strip().lower() for key in ("triple", "cpu"))
    if not re.fullmatch(r"(x86_64|aarch64|arm64)(-[\w.]+)+(?<!x32)(?<!ilp32)", triple):
        raise section.error("triple", "must be 64-bit x86 or Arm, like aarch64-unknown-linux-gnu.")
    words = " ".join(section.several("features", str)).lower().replace(",", " ").split()
    for key, word in (("cpu", cpu), *(("features", word) for word in words)):
        if not re.fullmatch(r"[+-]?\w[\w.-]{0,80}", word):
            raise section.error(key, f"holds {word!r:.60}, which is not a name of LLVM's.")
    # As in LLVM, the last word on a feature holds.
    signs = {word.lstrip("+-"): "-" if word[0] == "-" else "+" for word in words}
    features = ",".join(sign + feature for feature, sign in signs.items())
    machine = Machine(triple, cpu, features, _read_tuning(section.section("tuning")))
    if machine.tuning.min_copies > machine.tuning.max_copies:
        raise section.error("tuning.min_copies", "is above max_copies. Set both.")
    return machine


def _read_tuning(section: Section) -> tuple[tuple[str, float], ...]:
    section.allow_only(*Tuning._fields)
    values = {key: section.get(key, Tuning.__annotations__[key]) for key in section.entries}
    if values.get("vector_bytes", 16) not in (16, 32, 64):
        raise section.error("vector_bytes", "must be 16, 32 or 64.")
    for key, value in values.items():
        most = 8 if key.endswith("_copies") else 10_000
        if not 0 < value <= most:
            raise section.error(key, f"must be above 0 and at most {most:,}, not {value}.")
    return tuple(values.items())
