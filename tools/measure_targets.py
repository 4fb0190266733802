"""Measure which ops Rockchip's and Qualcomm's compilers run, and write that to the target files.

    tools/vendor_envs.sh
    python -m tools.measure_targets [TARGET ...]

A target takes a minute or two. Only what follows the marker line in its file is replaced.
"""

import argparse
import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewise.npu.check.patterns import match_at
from tilewise.npu.vendors.jobs import Job, Outcome
from tilewise.onnx.loader import annotate, load_model
from tilewise.targets.catalog import load_target
from tilewise.targets.deployment import deploy
from tools.op_probes import OP_PROBES, PATTERN_PROBES, Probe
from tools.vendor_runs import run_jobs

# With the patterns to try. Qualcomm's route fuses none: it judges each quantized node by itself.
TARGETS = {**dict.fromkeys(("rk3588", "rk3566", "rv1106"), PATTERN_PROBES), "qnn-htp": []}
DATA = Path(__file__).resolve().parents[1] / "src" / "tilewise" / "targets" / "data"
MARKER = "# Everything below this line is written by tools/measure_targets.py.\n"

Limits = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Finding:
    """What one case of one op came to, in one type."""

    op: str
    limits: Limits
    status: str
    note: str


def status_of(probe: Probe, outcome: Outcome) -> str:
    if not outcome.builds:
        return "unsupported" if outcome.status == "refused" else "crashed"
    on_cpu = {layer.op for layer in outcome.cpu_layers}
    if outcome.name == "onnxruntime-qnn":
        # The HTP has no CPU layers of its own: these are nodes that it refused.
        return "unsupported" if on_cpu else "npu"
    return "npu" if on_cpu <= set(probe.helpers) else "cpu"


def op_findings(results: Iterable[tuple[Probe, str]]) -> list[Finding]:
    """One finding per op, and one per special case from the first that differs from it."""
    cases: dict[tuple[str, Limits], list[tuple[Probe, str]]] = {}
    for probe, status in results:
        cases.setdefault((probe.op, tuple(probe.limits.items())), []).append((probe, status))
    findings: dict[str, list[Finding]] = {}
    for (op, limits), tried in cases.items():
        statuses = sorted({status for _, status in tried})
        status, note = statuses[0], tried[0][0].note
        if "crashed" in statuses:
            status, note = "unknown", "the compiler crashed on the test model"
        elif statuses == ["npu", "unsupported"]:
            status, note = "broken", "in some test models; in others it builds"
        elif len(statuses) > 1 and "npu" in statuses:
            status, note = "unknown", "it ran on the NPU in some test models and not in others"
        earlier = findings.setdefault(op, [])
        if len(earlier) != 1 or earlier[0].status != status:
            earlier.append(Finding(op, limits, status, note))
    return [finding for listed in findings.values() for finding in listed]


def pattern_findings(results: Iterable[tuple[Probe, str]]) -> list[Finding]:
    """The forms of each pattern that land wholly on the NPU."""
    forms: dict[str, list[str]] = {}
    for probe, status in results:
        if status == "npu":
            found = match_at(annotate(load_model(probe.build()[0])).graph[-1], probe.op)
            assert found is not None
            forms.setdefault(probe.op, []).append(found.form)
    return [Finding(op, (("form", toml_list(names)),), "npu", "") for op, names in forms.items()]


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
    tables: dict[tuple[Limits, str, tuple[str, ...], str], list[str]] = {}
    for finding, types in dtypes.items():
        only = () if len(types) == len(by_dtype) else tuple(types)
        tables.setdefault((finding.limits, finding.status, only, finding.note), []).append(
            finding.op
        )

    lines = []
    for key in sorted(tables, key=lambda key: order.index(key[0]) if order else 0):
        limits, status, only, note = key
        lines += ["", f"[[{section}]]", f"names = {toml_list(sorted(tables[key]))}"]
        lines += [f'status = "{status}"']
        lines += [f"dtypes = {toml_list(only)}"] if only else []
        lines += [f"limits.{name} = {demand}" for name, demand in limits]
        lines += [f'note = "{note}"'] if note else []
        lines += ['source = "measured"']
    return "".join(f"{line}\n" for line in lines)


def build_all(target: str, dtype: str, probes: list[Probe]) -> list[tuple[Probe, str]]:
    print(f"{target} in {dtype}: {len(probes)} models", flush=True)
    built = (probe.build() for probe in probes)
    deployment = deploy(target, quantize=dtype)
    outcomes = run_jobs([Job(model, deployment, [sample]) for model, sample in built])
    return list(zip(probes, map(status_of, probes, outcomes), strict=True))


def measure(name: str) -> str:
    """The measured part of the target's file."""
    target = load_target(name)
    ops = {dtype: op_findings(build_all(name, dtype, OP_PROBES)) for dtype in target.schemes}
    order = [(), *(tuple(probe.limits.items()) for probe in OP_PROBES)]
    # Patterns are fused before anything is quantized, so one type speaks for all.
    fused = pattern_findings(build_all(name, target.default_type, TARGETS[name]))
    return toml_tables("ops", ops, order) + toml_tables("patterns", {"all": fused}, [])


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure op support with the vendors' compilers.")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}")
    for target in parser.parse_args().targets or TARGETS:
        if target not in TARGETS:
            parser.error(f"{target} has no compiler that runs here")
        facts = measure(target)
        path = DATA / f"{target}.toml"
        path.write_text(path.read_text().partition(MARKER)[0] + MARKER + facts)


if __name__ == "__main__":
    main()
