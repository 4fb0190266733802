"""The report of `tilewise legalize`, in words: for the terminal, and for the page to show."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

from rich.filesize import decimal

from tilewise.cli.check import print_problems
from tilewise.cli.output import print_table, printable, say
from tilewise.npu.deploy.report import DeployReport
from tilewise.npu.legalize.report import LegalizeReport, Rewrite, describe_error
from tilewise.npu.metrics.judge import Metric, describe_metric
from tilewise.npu.wording import counted, describe_snr, listed

STYLES = {"good": "bold green", "warning": "bold yellow", "bad": "bold red"}
_METRIC_HEADERS = ("metric", "kind", "value", "least", "")
_QUALITY_HEADERS = ("SNR once quantized", "original", "legalized", "change")
_COST_HEADERS = ("estimated cost", "original", "legalized", "change")
_COSTS = {
    "cpu_nodes": "nodes on the CPU",
    "handovers": "hand-overs to and from it",
    "macs": "multiply-accumulates",
    "bytes": "memory read",
    "cycles": "NPU cycles",
}


def print_report(report: LegalizeReport, written: str) -> None:
    """Print the report, with warnings at the top and again at the end, where they stay in view."""
    say(printable(verdict(report)), STYLES[mood(report)])
    if report.next_command:
        say(printable(f"Next: {report.next_command}"))
    say()
    for headers, rows in tables(report):
        print_table(headers, rows)
        say()
    if report.warnings and (report.rewrites or report.problems):
        _print_warnings(report)
        say()
    for rewrite in report.rewrites:
        say(printable(f"{rewrite_subject(rewrite)}: {rewrite.strategy}"), "bold")
        for label, text in rewrite_facts(rewrite):
            say(f"  {label:<12} {text}")
        for text in rewrite_remarks(rewrite):
            say(printable(f"  {text}"))
        say()
    if (settings := vendor_settings(report)) is not None:
        say(printable(settings[0]))
        say(settings[1])
        say()
    print_problems(report.problems)
    for text in snr_lines(report):
        say(printable(text))
    for text in all_notes(report):
        say(printable(f"Note: {text}"))
    say(written)
    _print_warnings(report)


def _print_warnings(report: LegalizeReport) -> None:
    for text in report.warnings:
        say(printable(f"Warning: {text}"), "bold yellow")


def vendor_settings(report: LegalizeReport) -> tuple[str, str] | None:
    """What to do with the settings for the vendor's tool, and their text, if there are any."""
    if isinstance(report, DeployReport):  # Its folder has them.
        return None
    if report.layer_configs:
        again = "" if report.wide_tensors else ", and legalize again with --config"
        entries = ",\n".join(f"  {json.dumps(entry)}" for entry in report.layer_configs)
        advice = f'For 16 bits there, put this under "quant" in the Pulsar2 config{again}:'
        return advice, f'"layer_configs": [\n{entries}\n]'
    if overrides := report.vendor_settings.get("init_overrides"):
        lines = (f"    {name!a}: [{_python(entry)}]," for name, (entry,) in overrides.items())
        need = "For this mix" if report.wide_tensors else "To keep the norms on the NPU"
        advice = f"{need}, pass these to ONNX Runtime's get_qnn_qdq_config:"
        return advice, "\n".join(["add_qtype_converts=False,", "init_overrides={", *lines, "},"])
    layers = report.vendor_settings.get("custom_quantize_layers")
    key = "custom_quantize_layers" if layers else "wide_tensors"
    advice = "For this mix, put this in the .quantization.cfg that hybrid_quantization_step1 writes"
    if not layers:
        advice = "Give these tensors, and the nodes that make them, 16 bits"
    elif not (report.vendor and report.vendor["builds"]):
        advice += (
            ". That step renames some tensors; --vendor and tilewise deploy find the new names"
        )
    lines = (
        f"    {json.dumps(name)}: {dtype}"
        for name, dtype in (layers or report.wide_tensors).items()
    )
    return (f"{advice}:", "\n".join([f"{key}:", *lines])) if report.wide_tensors else None


def _python(override: Mapping[str, Any]) -> str:
    texts = [f"'quant_type': QuantType.{override['quant_type']}"]
    if "convert" in override:
        texts.append(f"'convert': {_python(override['convert'])}")
    if "recv_nodes" in override:
        texts.append(f"'recv_nodes': {{{', '.join(map(ascii, override['recv_nodes']))}}}")
    return f"{{{', '.join(texts)}}}"


def tables(report: LegalizeReport) -> list[tuple[Sequence[str], list[list[str]]]]:
    """The headers and rows of the metrics, the quality and the cost."""
    all_tables: list[tuple[Sequence[str], list[list[str]]]] = [
        *([stage_table(report)] if isinstance(report, DeployReport) else []),
        metric_table(report),
        (_QUALITY_HEADERS, _quality_rows(report)),
        (_COST_HEADERS, _cost_rows(report)),
    ]
    return [(headers, rows) for headers, rows in all_tables if rows]


def metric_table(report: LegalizeReport) -> tuple[Sequence[str], list[list[str]]]:
    return _METRIC_HEADERS, list(map(_metric_row, report.metrics))


def stage_table(report: DeployReport) -> tuple[Sequence[str], list[list[str]]]:
    rows = []
    for stage in report.stages:
        folder, _, model = stage["file"].partition("/")
        extras = (stage.get(key) for key in ("config", "script", "built", "object", "header"))
        files = [model, *(str(path).partition("/")[2] for path in extras if path)]
        rows.append([folder, listed(stage["inputs"]), listed(stage["outputs"]), ", ".join(files)])
    return ("stage", "reads", "gives", "files"), rows


def stage_reasons(report: LegalizeReport) -> list[str]:
    stages = report.stages if isinstance(report, DeployReport) else []
    return [f"On the CPU: {reason}." for stage in stages for reason in stage.get("reasons", ())]


def _metric_row(metric: Metric) -> list[str]:
    name = (metric["output"] or "all outputs") + (f" ({metric['part']})" if metric["part"] else "")
    figures = (
        describe_metric(metric["kind"], value) for value in (metric["value"], metric["least"])
    )
    return [name, metric["kind"], *figures, "holds" if metric["ok"] else "missed"]


def rewrite_subject(rewrite: Rewrite) -> str:
    nodes = [f"{name} ({op})" for name, op in zip(rewrite.nodes, rewrite.ops, strict=True)]
    return listed(nodes) if rewrite.repair else ", ".join(nodes)


def error_text(rewrite: Rewrite, error: float | None) -> str:
    if error is None:
        return "unknown"
    return f"{describe_error(error, rewrite.quantize)} ({error * rewrite.output_span:.3g})"


def rewrite_facts(rewrite: Rewrite) -> list[tuple[str, str]]:
    if rewrite.repair:
        return [
            ("repair", f"the same result in float; {counted(rewrite.added_nodes, 'node')} added")
        ]
    facts = []
    if rewrite.input_range is not None:
        facts.append(("input", "{:.6g} to {:.6g}".format(*rewrite.input_range)))
    allowed = describe_error(rewrite.tolerance, rewrite.quantize)
    error, floor = error_text(rewrite, rewrite.error), error_text(rewrite, rewrite.error_floor)
    cost = f"{counted(rewrite.added_nodes, 'node')} added"
    if rewrite.memory_bytes:
        memory, before = decimal(rewrite.memory_bytes), decimal(rewrite.native_memory_bytes)
        cost += f", {rewrite.macs:,} MACs, {memory} of memory for tensors (native: {before})"
    return [
        *facts,
        ("error", f"{error} from a native {rewrite.quantize} op; the tolerance is {allowed}"),
        ("error floor", f"{floor}, that op's own error"),
        ("cost", cost),
    ]


def rewrite_remarks(rewrite: Rewrite) -> list[str]:
    wide = rewrite.needs_16_bits
    if wide is None:
        return rewrite.notes
    floor = wide.error_floor * rewrite.output_span
    advice = (
        f"Even a native op is poor here: '{wide.tensor}' needs 16 bits, which bring the error "
        f"floor to {floor:.2g}."
    )
    return [*rewrite.notes, advice]


def snr_lines(report: LegalizeReport) -> list[str]:
    def worded(snr: float | None) -> str:
        if snr is None:
            return "can't be compared, since its shape changed or it holds NaN"
        return "identical" if snr == math.inf else f"{snr:.1f} dB"

    basis = f"in float, on {counted(report.snr_samples, 'calibration sample')}"
    return [
        f"SNR of '{name}' against the original ({basis}): {worded(snr)}"
        for name, snr in report.snr_db.items()
    ]


def all_notes(report: LegalizeReport) -> list[str]:
    ops: dict[str, set[str]] = {}
    for problem in report.unknown:
        ops.setdefault(problem.reason, set()).add(problem.op)
    unknown = (
        f"No verdict on {', '.join(sorted(names))}, so left alone: {reason}."
        for reason, names in ops.items()
    )
    return [*report.notes, *unknown]


def verdict(report: LegalizeReport) -> str:
    left = counted(len(report.problems), "problem") if report.problems else "no problems"
    setting = f"{report.target} ({report.toolchain}, {report.quantize})"
    text = f"{counted(len(report.rewrites), 'rewrite')}, and {left} left for {setting}"
    if isinstance(report, DeployReport):
        text = f"{counted(len(report.stages), 'stage')} for {setting}: "
        text += f"{math.floor(100 * report.npu_share)}% of the work on the NPU, {left} left there"
    if report.wide_tensors:
        text += f", with {counted(len(report.wide_tensors), 'tensor')} in 16 bits"
    if missed := sum(not metric["ok"] for metric in report.metrics):
        text += f", but once quantized it misses {counted(missed, 'metric')}"
    elif report._loses_too_much:
        text += ", but the model loses too much accuracy"
    elif report.warnings:
        text += f", {'but' if report.ok else 'and'} {counted(len(report.warnings), 'warning')}"
    if report.vendor and report.vendor["builds"]:
        text += f". Built by {report.vendor['name']} {report.vendor['version']}, with no chip"
    return f"{text}."


def mood(report: LegalizeReport) -> str:
    return "bad" if not report.ok else "warning" if report.warnings else "good"


def _quality_rows(report: LegalizeReport) -> list[list[str]]:
    rows = []
    for name, quality in report.quality.items():
        before, after = quality["original_db"], quality["legalized_db"]
        change = math.nan if before is None or after is None else round(after - before, 1) + 0.0
        worded = f"{change:+.1f} dB" if math.isfinite(change) else ""
        rows.append([name, describe_snr(before), describe_snr(after), worded])
    return rows


def _cost_rows(report: LegalizeReport) -> list[list[str]]:
    rows = []
    before, after = (cast(dict[str, int], report.cost[key]) for key in ("before", "after"))
    for key, label in _COSTS.items():
        if key in before and key in after:
            worded = decimal if key == "bytes" else "{:,}".format
            is_work = before[key] and key not in ("cpu_nodes", "handovers")
            change = f"{after[key] / before[key]:,.2f} times" if is_work else ""
            rows.append([label, worded(before[key]), worded(after[key]), change])
    return rows
