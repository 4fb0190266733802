"""Measure which ops Rockchip's and Qualcomm's compilers run, and write that to the target files.

    tools/vendor_envs.sh
    python -m tools.measure_targets [TARGET ...]

A target takes about 4 minutes. Only what follows the marker line in its file is replaced. A file
that inherits its ops is measured too, and gets those that differ from the one that it is like.
"""

import argparse
import functools
import json
import textwrap
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime

from tilewise.frontends.onnx.loader import annotate, load_model
from tilewise.npu.check.placement import judge_node
from tilewise.npu.patterns.spellings import match_at
from tilewise.npu.vendors.jobs import Outcome, VendorJob
from tilewise.npu.vendors.verdict import MOVES
from tilewise.targets.catalog import load_target
from tilewise.targets.deployment import deploy
from tilewise.targets.reading import read_target
from tilewise.targets.section import Section
from tools.judge_cases import Array
from tools.op_probes import CASTS, DATA_MOVEMENT, INTEGER_PROBES, OP_PROBES, Probe
from tools.pattern_probes import PATTERN_PROBES
from tools.variant_probes import ATTRIBUTES, COMPARED, HANGING, RANKS, SIZES
from tools.vendor_runs import run_jobs

DATA = Path(__file__).resolve().parents[1] / "src" / "tilewise" / "targets" / "data"
MARKER = "# Everything below this line is written by tools/measure_targets.py.\n"

# Of the deviation of a result. Rounding to 8 bits stays well under it.
_MOST_ERROR = 0.25
# The probe that hangs a compiler gets 15 s.
_PATIENCE = 0.05

Limits = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Finding:
    """What one case of one op came to, in one type."""

    op: str
    limits: Limits
    status: str
    note: str = ""
    operands: tuple[str, ...] = ()
    when: Limits = ()


# By type, in the order of a target file.
Findings = dict[str, list[Finding]]

ORDER: list[Limits] = [
    (),
    *(tuple(probe.limits.items()) for probe in OP_PROBES),
    *(tuple(probe.when.items()) for probe in (*ATTRIBUTES, *SIZES, *RANKS, *COMPARED, HANGING)),
]


def status_of(probe: Probe, outcome: Outcome) -> str:
    if not outcome.builds:
        return "unsupported" if outcome.status == "refused" else "crashed"
    if outcome.outputs and _is_wrong(probe, outcome.outputs[0]["y"]):
        return "wrong"
    # The changes of layout around an op depend on its shapes and neighbours, and are not the op.
    is_move = probe in DATA_MOVEMENT or probe.op in MOVES
    if {layer.op for layer in outcome.cpu_layers} <= {*probe.helpers, *(() if is_move else MOVES)}:
        return "npu"
    # The HTP has no CPU layers of its own: these are nodes that it refused.
    return "unsupported" if outcome.name == "onnxruntime-qnn" else "cpu"


def _is_wrong(probe: Probe, got: Array) -> bool:
    model, sample = probe.build()
    (true,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, sample)
    return got.size != true.size or np.std(got.ravel() - true.ravel()) > _MOST_ERROR * np.std(true)


def _agreed(tried: Sequence[tuple[Probe, str]]) -> tuple[str, str]:
    """The status and note for several probes of one case."""
    statuses = sorted({status for _, status in tried})
    if "crashed" in statuses:
        return "unknown", "the compiler crashed on the test model"
    if "wrong" in statuses:
        return "unsupported", "what it builds gives wrong values in its simulator"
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
        if tried[0][0] in CASTS and tried[0][1] == "crashed":  # It casts other types.
            found = replace(found, status="broken")
        earlier = findings.setdefault(op, [])
        if operands and replace(earlier[-1], operands=found.operands) == found:
            if earlier[-1].operands:
                earlier[-1] = replace(found, operands=(*earlier[-1].operands, operands))
            elif len(earlier) > 1:
                earlier.append(found)
        elif len(earlier) != 1 or earlier[0].status != found.status:
            earlier.append(found)
    return [finding for listed in findings.values() for finding in listed]


def foretold(findings: list[Finding], probe: Probe) -> str:
    """What `check` would say of the probe, if a target file held these findings."""
    own = [finding for finding in findings if finding.op == probe.op]
    entries = tomllib.loads(toml_tables("ops", {"all": own}, ORDER))
    target = read_target(Section(entries, "findings"), (Path("findings"),))
    return judge_node(probe.node, deploy(target)).status


def with_variants(findings: list[Finding], results: Iterable[tuple[Probe, str]]) -> list[Finding]:
    """The findings, and one more for each variant that those before it get wrong."""
    cases: dict[tuple[str, Limits], list[tuple[Probe, str]]] = {}
    for probe, status in results:
        cases.setdefault((probe.op, tuple(probe.when.items())), []).append((probe, status))
    findings = list(findings)
    for (op, when), tried in cases.items():
        status, note = _agreed(tried)
        if tried[0][0] is HANGING and status != "npu":
            status, note = "broken", "the compiler never ends"
        elif all(seen == "crashed" for _, seen in tried):
            status = "broken"  # The models differ from the op's general one in the variant alone.
        # These never help, and to say that one runs would overrule the op's other limits.
        if status == "npu" and tried[0][0] in (*RANKS, *COMPARED):
            continue
        if any(foretold(findings, probe) != status for probe, _ in tried):
            findings.append(Finding(op, (), status, note, when=when))
    return findings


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


def toml_tables(section: str, by_dtype: Findings, order: list[Limits]) -> str:
    """Ops that fared alike share a table. Tables come in `order`, since later ones win."""
    dtypes: dict[Finding, list[str]] = {}
    for dtype, findings in by_dtype.items():
        for finding in findings:
            dtypes.setdefault(finding, []).append(dtype)
    tables: dict[tuple[Finding, tuple[str, ...]], list[str]] = {}
    for finding, types in dtypes.items():
        only = () if len(types) == len(by_dtype) else tuple(types)
        tables.setdefault((replace(finding, op=""), only), []).append(finding.op)

    def rank(key: tuple[Finding, tuple[str, ...]]) -> tuple[bool, bool, int]:
        found = key[0]
        place = order.index(found.when or found.limits) if order else 0
        return bool(found.when), bool(found.operands), place

    lines = []
    for shared, only in sorted(tables, key=rank):
        lines += ["", f"[[{section}]]", f"names = {toml_list(sorted(tables[shared, only]))}"]
        lines += [f'status = "{shared.status}"']
        lines += [f"dtypes = {toml_list(only)}"] if only else []
        lines += [f"operands = {toml_list(shared.operands)}"] if shared.operands else []
        lines += [f"when.{name} = {demand}" for name, demand in shared.when]
        lines += [f"limits.{name} = {demand}" for name, demand in shared.limits]
        lines += [f'note = "{shared.note}"'] if shared.note else []
        lines += ['source = "measured"']
    return "".join(f"{line}\n" for line in lines)


def build_all(target: str, dtype: str, probes: list[Probe]) -> list[tuple[Probe, Outcome]]:
    print(f"{target} in {dtype}: {len(probes)} models", flush=True)
    deployment = deploy(target, quantize=dtype)

    def job(probe: Probe) -> VendorJob:
        (model, sample), patience = probe.build(), _PATIENCE if probe is HANGING else 1
        inputs = [sample] * (probe in COMPARED)
        return VendorJob(model, deployment, [sample], inputs, patience=patience)

    return list(zip(probes, run_jobs(list(map(job, probes))), strict=True))


def statuses(target: str, dtype: str, probes: list[Probe]) -> list[tuple[Probe, str]]:
    return [(probe, status_of(probe, got)) for probe, got in build_all(target, dtype, probes)]


@functools.cache
def measure(name: str) -> tuple[Findings, list[Finding]]:
    """Of the target's ops, and of its patterns."""
    target = load_target(name)
    # Qualcomm's route fuses nothing, and its compiler cuts a map of any size into tiles.
    is_rockchip = target.toolchain.name == "rknn-toolkit2"
    # Integers are not quantized, so one type speaks for all.
    on_integers = statuses(name, target.default_type, INTEGER_PROBES)
    hanging = statuses(name, target.default_type, [HANGING])
    ops = {}
    for dtype in target.schemes:
        general = op_findings([*statuses(name, dtype, OP_PROBES), *on_integers])
        ranks = [probe for probe in RANKS if foretold(general, probe) == "npu"]
        variants = [*ATTRIBUTES, *(SIZES if is_rockchip else ()), *ranks, *COMPARED]
        ops[dtype] = with_variants(general, [*statuses(name, dtype, variants), *hanging])
    # Rockchip's fuses before anything is quantized, so one type speaks for all.
    pairs = PATTERN_PROBES if is_rockchip else []
    built = build_all(name, target.default_type, [probe for _, probe in pairs])
    spellings = (spelling for spelling, _ in pairs)
    return ops, pattern_findings(zip(spellings, (got for _, got in built), strict=True))


def differences(own: list[Finding], inherited: list[Finding]) -> list[Finding]:
    """All the findings of each op that differs. Its first covers any node, and hides the others."""
    changed = {finding.op for finding in set(own) ^ set(inherited)}
    return [finding for finding in own if finding.op in changed]


def record(name: str) -> None:
    path, (ops, patterns) = DATA / f"{name}.toml", measure(name)
    head = path.read_text().partition(MARKER)[0]
    if (parent := _parent(head)) is not None:
        inherited_ops, inherited_patterns = measure(parent)
        if patterns != inherited_patterns:
            raise SystemExit(
                f"{name} fuses other patterns than {parent}. Give it facts of its own: add "
                'drop = ["ops", "patterns"] to its file.'
            )
        ops = {dtype: differences(ops[dtype], inherited_ops[dtype]) for dtype in ops}
        patterns = []
    facts = toml_tables("ops", ops, ORDER) + toml_tables("patterns", {"all": patterns}, [])
    path.write_text(head + MARKER + facts)


def _parent(head: str) -> str | None:
    """The target whose ops a file inherits."""
    entries = tomllib.loads(head)
    return None if "ops" in entries.get("drop", ()) else entries.get("like")


def main() -> None:
    texts = {path.stem: path.read_text() for path in sorted(DATA.glob("*.toml"))}
    known = [name for name, text in texts.items() if MARKER in text]
    parser = argparse.ArgumentParser(description="Measure op support with the vendors' compilers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(known)}")
    for name in parser.parse_args().targets or known:
        if name not in known:
            parser.error(f"{name} has no compiler that runs here")
        record(name)


if __name__ == "__main__":
    main()
