"""`tilewise targets`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument

from tilewise.cli import options
from tilewise.cli.output import print_json, print_table, printable, say
from tilewise.targets.catalog import load_target, target_names
from tilewise.targets.target import Fact, Target

EXAMPLES = ("tilewise targets", "tilewise targets AX630C", "tilewise targets my_chip.toml --json")

_Name = Annotated[
    str | None, Argument(metavar="T", help="A target's name or file.", show_default=False)
]


def targets(name: _Name = None, as_json: options.Json = False) -> None:
    """List the targets, or show all that is known about one."""
    if name is None:
        listed = [_overview(load_target(known)) for known in target_names()]
        if as_json:
            print_json({"ok": True, "targets": listed})
        else:
            _print_rows(listed, "name", "description", "parts", "toolchain", "versions", "types")
        return
    facts = _describe(load_target(name))
    if as_json:
        print_json({"ok": True, **facts})
    else:
        _print_target(facts)


def _overview(target: Target) -> dict[str, Any]:
    return {
        "name": target.name,
        "description": target.description,
        "parts": list(target.parts),
        "toolchain": target.toolchain.name if target.takes_onnx else "Tilewise",
        "versions": [str(version) for version in target.toolchain.versions],
        "types": list(target.schemes) if target.takes_onnx else [],
        "judged": target.toolchain.judged,
    }


def _describe(target: Target) -> dict[str, Any]:
    vendor = target.takes_onnx
    return {
        **_overview(target),
        "min_opset": target.toolchain.min_opset,
        "max_opset": target.toolchain.max_opset,
        "memory": {key: value for key, value in asdict(target.memory).items() if value},
        "default_type": target.default_type if vendor else None,
        "quantization": [asdict(scheme) for scheme in target.schemes.values() if vendor],
        "unlisted": target.unlisted if vendor else None,
        "ops": [_row(fact) for _, facts in sorted(target.ops.items()) for fact in facts],
        "patterns": [_row(fact) for _, facts in sorted(target.patterns.items()) for fact in facts],
        "tiles": target.tiles.summary() if target.tiles else {},
        "sources": dict(target.sources),
    }


def _row(fact: Fact) -> dict[str, Any]:
    bounds = (("from", fact.since), ("before", fact.before))
    operands = [f"the operands are {' or '.join(fact.operands)}"] if fact.operands else []
    return {
        "op": fact.op,
        "status": fact.status,
        "versions": ", ".join(f"{word} {version}" for word, version in bounds if version),
        "types": list(fact.dtypes),
        "limits": [*operands, *map(str, (*fact.when, *fact.limits))],
        "note": fact.note,
        "source": fact.source,
    }


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        return "; ".join(f"{key}: {_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    return "unknown" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _print_rows(rows: list[dict[str, Any]], *columns: str) -> None:
    """A table of the columns that hold anything."""
    filled = [key for key in columns if any(row[key] not in ("", []) for row in rows)]
    headers = [key.replace("_", " ") for key in filled]
    print_table(headers, ([_text(row[key]) for key in filled] for row in rows))


def _print_target(facts: dict[str, Any]) -> None:
    say(printable(f"{facts['name']}: {facts['description']}".removesuffix(": ")), "bold")
    lines = {
        "Parts": facts["parts"],
        "Toolchain": f"{facts['toolchain']} {_text(facts['versions'])}".strip(),
        "Judged by the vendor's tool": facts["judged"],
        "Lowest opset": facts["min_opset"],
        "Highest opset": facts["max_opset"],
        "Memory": facts["memory"],
        "Default type": facts["default_type"],
        "Ops that are not listed": facts["unlisted"],
    }
    for label, value in lines.items():
        if value:
            say(printable(f"{label}: {_text(value)}"))
    if facts["quantization"]:
        say("\nQuantization", "bold")
        _print_rows(facts["quantization"], *facts["quantization"][0])
    for title, key in (("Ops", "ops"), ("Patterns", "patterns")):
        if facts[key]:
            say(f"\n{title} (of the rows that apply to a node, the last one holds)", "bold")
            _print_rows(facts[key], "op", "status", "versions", "types", "limits", "note", "source")
    for title, key in (("Tiles", "tiles"), ("Sources", "sources")):
        if facts[key]:
            say(f"\n{title}", "bold")
            for label, value in facts[key].items():
                say(printable(f"{label}: {_text(value)}"))
