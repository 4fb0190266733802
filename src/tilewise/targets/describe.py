"""A target's facts as plain data, for tables and JSON."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from tilewise.targets.target import Fact, Target


def overview(target: Target) -> dict[str, Any]:
    return {
        "name": target.name,
        "description": target.description,
        "parts": list(target.parts),
        "toolchain": target.toolchain.name if target.takes_onnx else "Tilewise",
        "versions": [str(version) for version in target.toolchain.versions],
        "types": list(target.schemes) if target.takes_onnx else [],
        "judged": target.toolchain.judged,
    }


def describe(target: Target) -> dict[str, Any]:
    vendor = target.takes_onnx
    return {
        **overview(target),
        "min_opset": target.toolchain.min_opset,
        "max_opset": target.toolchain.max_opset,
        "memory": {key: value for key, value in asdict(target.memory).items() if value},
        "default_type": target.default_type if vendor else None,
        "quantization": [asdict(scheme) for scheme in target.schemes.values() if vendor],
        "unlisted": target.unlisted if vendor else None,
        "ops": _rows(target.ops),
        "patterns": _rows(target.patterns),
        "tiles": target.tiles.summary() if target.tiles else {},
        "sources": dict(target.sources),
    }


def _rows(facts: Mapping[str, tuple[Fact, ...]]) -> list[dict[str, Any]]:
    return [_row(fact) for name in sorted(facts) for fact in facts[name]]


def _row(fact: Fact) -> dict[str, Any]:
    bounds = (("from", fact.since), ("before", fact.before))
    return {
        "op": fact.op,
        "status": fact.status,
        "versions": ", ".join(f"{word} {version}" for word, version in bounds if version),
        "types": list(fact.dtypes),
        "limits": [str(limit) for limit in fact.limits],
        "note": fact.note,
        "source": fact.source,
    }
