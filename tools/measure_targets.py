"""Measure which ops Rockchip's and Qualcomm's compilers run, and write that to the target files.

    tools/vendor_envs.sh
    python -m tools.measure_targets [TARGET ...]

A target takes about 4 minutes. Only what follows the marker line in its file is replaced. A file
that inherits its ops is measured too, and must come out the same as the one that it is like.
"""

import argparse
import json
import textwrap
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilewise.npu.check.patterns import match_at
from tilewise.npu.vendors.jobs import Job, Outcome
from tilewise.npu.vendors.verdict import MOVES
from tilewise.onnx.loader import annotate, load_model
from tilewise.targets.catalog import load_target
from tilewise.targets.deployment import deploy
from tools.op_probes import DATA_MOVEMENT, INTEGER_PROBES, OP_PROBES, Probe
from tools.pattern_probes import PATTERN_PROBES
from tools.vendor_runs import run_jobs

DATA = Path(__file__).resolve().parents[1] / "src" / "tilewise" / "targets" / "data"
MARKER = "# Everything below this line is written by tools/measure_targets.py.\n"

Limits = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Finding:
    """What one case of one op came to, in one type."""

    op: str
    limits: Limits
    status: str
    note: str = ""
    operands: tuple[str, ...] = ()


def status_of(probe: Probe, outcome: Outcome) -> str:
    if not outcome.builds:
        return "unsupported" if outcome.status == "refused" else "crashed"
    # The changes of layout around an op depend on its shapes and neighbours, and are not the op.
    is_move = probe in DATA_MOVEMENT or probe.op in MOVES
    if {layer.op for layer in outcome.cpu_layers} <= {*probe.helpers, *(() if is_move else MOVES)}:
        return "npu"
    # The HTP has no CPU layers of its own: these are nodes that it refused.
    return "unsupported" if outcome.name == "onnxruntime-qnn" else "cpu"


def _agreed(tried: Sequence[tuple[Probe, str]]) -> tuple[str, str]:
    """The status and note for several probes of one case."""
    statuses = sorted({status for _, status in tried})
    if "crashed" in statuses:
        return "unknown", "the compiler crashed on the test model"
    if statuses == ["npu", "unsupported"]:
        return "broken", "in some test models; in others it builds"
    if len(statuses) > 1 and "npu" in statuses:
        return "unknown", "it ran on the NPU in some test models and not in others"
    return statuses[0], tried[0][0].note


def op_findings(results: Iterable[tuple[Probe, str]]) -> list[Finding]:
    """One finding per op, and one per special case from the first that differs from it."""
    cases: dict[tuple[str, Limits, str], list[tuple[Probe, str]]] = {}
    for probe, status in results:
        key = probe.op, tuple(probe.limits.items()), probe.operands
        cases.setdefault(key, []).append((probe, status))
    findings: dict[str, list[Finding]] = {}
    for (op, limits, operands), tried in cases.items():
        found = Finding(op, limits, *_agreed(tried), (operands,) if operands else ())
        earlier = findings.setdefault(op, [])
        if operands and replace(earlier[-1], operands=found.operands) == found:
            if earlier[-1].operands:
                earlier[-1] = replace(found, operands=(*earlier[-1].operands, operands))
            elif len(earlier) > 1:
                earlier.append(found)
        elif len(earlier) != 1 or earlier[0].status != found.status:
            earlier.append(found)
    return [finding for listed in findings.values() for finding in listed]


def pattern_findings(results: Iterable[tuple[Probe, Outcome]]) -> list[Finding]:
    """The forms of each pattern that become one layer, and where that lands."""
    places: dict[str, dict[str, tuple[str, set[str]]]] = {}
    for probe, outcome in results:
        found = match_at(annotate(load_model(probe.build()[0])).graph[-1], probe.op)
        assert found is not None, probe
        layers = [layer for layer in outcome.layers if layer.op not in MOVES]
        place = layers[0].place.lower() if outcome.builds and len(layers) == 1 else ""
        places.setdefault(probe.op, {})[found.form] = place, {it.op_type for it in found.nodes}
    return [
        Finding(pattern, _fused_forms(pattern, forms, status), status)
        for pattern, forms in places.items()
        for status in sorted({place for place, _ in forms.values()} - {""})
    ]


def _fused_forms(pattern: str, forms: dict[str, tuple[str, set[str]]], status: str) -> Limits:
    """The fewest words that say which forms have this status."""
    fused = {form: ops for form, (place, ops) in forms.items() if place == status}
    if pattern == "Gelu":  # Its digits and the order of its nodes vary too, past what was tried.
        return (("form", toml_list(list(fused))),)
    spoilers = set().union(*(ops for _, ops in forms.values())).difference(*fused.values())
    others = [form for form, (_, ops) in forms.items() if form not in fused and not ops & spoilers]
    if len(others) > len(fused):
        return (("form", toml_list(list(fused))),)
    excluded = (("ops.none_of", sorted(spoilers)), ("form.none_of", others))
    return tuple((name, toml_list(items)) for name, items in excluded if items)


def toml_list(items: Sequence[str]) -> str:
    line = json.dumps(list(items))
    if len(line) < 80:
        return line
    rows = textwrap.wrap(line[1:-1] + ",", 94, break_on_hyphens=False, break_long_words=False)
    return "[\n" + textwrap.indent("\n".join(rows), "    ") + "\n]"


def toml_tables(section: str, by_dtype: dict[str, list[Finding]], order: list[Limits]) -> str:
    """Ops that fared alike share a table. Tables come in `order`, since later ones win."""
    dtypes: dict[Finding, list[str]] = {}
    for dtype, findings in by_dtype.items():
        for finding in findings:
            dtypes.setdefault(finding, []).append(dtype)
    tables: dict[tuple[Finding, tuple[str, ...]], list[str]] = {}
    for finding, types in dtypes.items():
        only = () if len(types) == len(by_dtype) else tuple(types)
        tables.setdefault((replace(finding, op=""), only), []).append(finding.op)

    def rank(key: tuple[Finding, tuple[str, ...]]) -> tuple[bool, int]:
        return bool(key[0].operands), order.index(key[0].limits) if order else 0

    lines = []
    for shared, only in sorted(tables, key=rank):
        lines += ["", f"[[{section}]]", f"names = {toml_list(sorted(tables[shared, only]))}"]
        lines += [f'status = "{shared.status}"']
        lines += [f"dtypes = {toml_list(only)}"] if only else []
        lines += [f"operands = {toml_list(shared.operands)}"] if shared.operands else []
        lines += [f"limits.{name} = {demand}" for name, demand in shared.limits]
        lines += [f'note = "{shared.note}"'] if shared.note else []
        lines += ['source = "measured"']
    return "".join(f"{line}\n" for line in lines)


def build_all(target: str, dtype: str, probes: list[Probe]) -> list[tuple[Probe, Outcome]]:
    print(f"{target} in {dtype}: {len(probes)} models", flush=True)
    built = (probe.build() for probe in probes)
    deployment = deploy(target, quantize=dtype)
    outcomes = run_jobs([Job(model, deployment, [sample]) for model, sample in built])
    return list(zip(probes, outcomes, strict=True))


def measure(name: str) -> str:
    """The measured part of the target's file."""
    target = load_target(name)
    # Integers are not quantized, so one type speaks for all.
    on_integers = build_all(name, target.default_type, INTEGER_PROBES)
    ops = {
        dtype: op_findings(
            (probe, status_of(probe, outcome))
            for probe, outcome in (*build_all(name, dtype, OP_PROBES), *on_integers)
        )
        for dtype in target.schemes
    }
    order = [(), *(tuple(probe.limits.items()) for probe in OP_PROBES)]
    # Qualcomm's route fuses nothing: it judges each quantized node by itself. Rockchip's fuses
    # before anything is quantized, so one type speaks for all.
    pairs = PATTERN_PROBES if target.toolchain.name == "rknn-toolkit2" else []
    built = build_all(name, target.default_type, [probe for _, probe in pairs])
    fused = pattern_findings((it, got) for (it, _), (_, got) in zip(pairs, built, strict=True))
    return toml_tables("ops", ops, order) + toml_tables("patterns", {"all": fused}, [])


def record(name: str) -> None:
    path, facts = DATA / f"{name}.toml", measure(name)
    head = path.read_text().partition(MARKER)[0]
    entries = tomllib.loads(head)
    if "like" in entries and "ops" not in entries.get("drop", ()):
        if facts != (DATA / f"{entries['like']}.toml").read_text().partition(MARKER)[2]:
            raise SystemExit(
                f"{name} differs from {entries['like']}. Give it facts of its own: add "
                'drop = ["ops", "patterns"] to its file.'
            )
        facts = ""
    path.write_text(head + MARKER + facts)


def main() -> None:
    # Those that inherit their facts come after the ones that they are like.
    texts = {path.stem: path.read_text() for path in sorted(DATA.glob("*.toml"))}
    known = [name for name, text in texts.items() if MARKER in text]
    known.sort(key=lambda name: texts[name].endswith(MARKER))
    parser = argparse.ArgumentParser(description="Measure op support with the vendors' compilers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(known)}")
    for name in parser.parse_args().targets or known:
        if name not in known:
            parser.error(f"{name} has no compiler that runs here")
        record(name)


if __name__ == "__main__":
    main()
