"""The report of `tilewise legalize`, for the terminal and as a page. Both say the same."""

import json
import math
from typing import cast

from markupsafe import Markup
from rich.filesize import decimal

from tilewise.cli.check import print_problems
from tilewise.cli.output import print_table, printable, say
from tilewise.cli.page import inline_svg, new_figure, render_page
from tilewise.npu.legalize.job import Progress
from tilewise.npu.legalize.report import LegalizeReport, Plot, Rewrite, describe_error
from tilewise.npu.wording import counted, describe_snr

_FUNCTION, _REWRITE, _FLOOR = "#1c2430", "#e8590c", "#9aa5b1"
_STYLES = {"good": "bold green", "warning": "bold yellow", "bad": "bold red"}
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
    say(printable(_verdict(report)), _STYLES[_mood(report)])
    say()
    if report.quality:
        print_table(_QUALITY_HEADERS, _quality_rows(report))
        say()
    print_table(_COST_HEADERS, _cost_rows(report))
    say()
    if report.warnings and (report.rewrites or report.problems):
        _print_warnings(report)
        say()
    for rewrite in report.rewrites:
        say(printable(f"{_subject(rewrite)}: {rewrite.strategy}"), "bold")
        for label, text in _facts(rewrite):
            say(f"  {label:<12} {text}")
        for text in _remarks(rewrite):
            say(printable(f"  {text}"), "yellow")
        say()
    if report.layer_configs:
        say(_CONFIG_ADVICE)
        say(_layer_configs(report))
        say()
    print_problems(report.problems)
    for text in _snr_lines(report):
        say(printable(text))
    for text in _notes(report):
        say(printable(f"Note: {text}"))
    say(written)
    _print_warnings(report)


def _print_warnings(report: LegalizeReport) -> None:
    for text in report.warnings:
        say(printable(f"Warning: {text}"), "bold yellow")


def report_page(report: LegalizeReport, model_name: str, progress: Progress) -> str:
    sections = []
    for index, rewrite in enumerate(report.rewrites):
        progress("Drawing the report", index, len(report.rewrites))
        sections.append(
            {
                "subject": printable(_subject(rewrite)),
                "strategy": rewrite.strategy,
                "error": _error(rewrite, rewrite.error),
                "floor": _error(rewrite, rewrite.error_floor),
                "facts": _facts(rewrite),
                "remarks": [printable(text) for text in _remarks(rewrite)],
                "plot": rewrite.plot and _draw(rewrite.plot),
            }
        )
    return render_page(
        "legalize.html",
        title=printable(f"{model_name}, legalized for {report.target}"),
        mood=_mood(report),
        verdict=printable(_verdict(report)),
        tables=[
            (_QUALITY_HEADERS, [list(map(printable, row)) for row in _quality_rows(report)]),
            (_COST_HEADERS, _cost_rows(report)),
        ],
        warnings=[printable(text) for text in report.warnings],
        snr=[printable(line) for line in _snr_lines(report)],
        notes=[printable(text) for text in _notes(report)],
        problems=[
            {key: printable(text) for key, text in vars(problem).items()}
            for problem in report.problems
        ],
        config_advice=_CONFIG_ADVICE,
        layer_configs=_layer_configs(report) if report.layer_configs else "",
        sections=sections,
    )


_CONFIG_ADVICE = (
    'For 16 bits there, put this under "quant" in the Pulsar2 config, '
    "and legalize again with --config:"
)


def _layer_configs(report: LegalizeReport) -> str:
    entries = ",\n".join(f"  {json.dumps(entry)}" for entry in report.layer_configs)
    return f'"layer_configs": [\n{entries}\n]'


def _subject(rewrite: Rewrite) -> str:
    return ", ".join(f"{name} ({op})" for name, op in zip(rewrite.nodes, rewrite.ops, strict=True))


def _error(rewrite: Rewrite, error: float | None) -> str:
    if error is None:
        return "unknown"
    return f"{describe_error(error, rewrite.quantize)} ({error * rewrite.output_span:.3g})"


def _facts(rewrite: Rewrite) -> list[tuple[str, str]]:
    facts = []
    if rewrite.input_range is not None:
        facts.append(("input", "{:.6g} to {:.6g}".format(*rewrite.input_range)))
    allowed = describe_error(rewrite.tolerance, rewrite.quantize)
    error, floor = _error(rewrite, rewrite.error), _error(rewrite, rewrite.error_floor)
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


def _remarks(rewrite: Rewrite) -> list[str]:
    wide = rewrite.needs_16_bits
    if wide is None:
        return rewrite.notes
    floor = wide.error_floor * rewrite.output_span
    advice = (
        f"Even a native op is poor here: '{wide.tensor}' needs 16 bits, which bring the error "
        f"floor to {floor:.2g}."
    )
    return [*rewrite.notes, advice]


def _snr_lines(report: LegalizeReport) -> list[str]:
    def worded(snr: float | None) -> str:
        if snr is None:
            return "can't be compared, since its shape changed or it holds NaN"
        return "identical" if snr == math.inf else f"{snr:.1f} dB"

    basis = f"in float, on {counted(report.snr_samples, 'calibration sample')}"
    return [
        f"SNR of '{name}' against the original ({basis}): {worded(snr)}"
        for name, snr in report.snr_db.items()
    ]


def _notes(report: LegalizeReport) -> list[str]:
    ops: dict[str, set[str]] = {}
    for problem in report.unknown:
        ops.setdefault(problem.reason, set()).add(problem.op)
    unknown = (
        f"No verdict on {', '.join(sorted(names))}, so left alone: {reason}."
        for reason, names in ops.items()
    )
    return [*report.notes, *unknown]


def _verdict(report: LegalizeReport) -> str:
    left = counted(len(report.problems), "problem") if report.problems else "no problems"
    setting = f"{report.target} ({report.toolchain}, {report.quantize})"
    text = f"{counted(len(report.rewrites), 'rewrite')}, and {left} left for {setting}"
    if report._loses_too_much:
        text += ", but the model loses too much accuracy"
    elif report.warnings:
        text += f", {'but' if report.ok else 'with'} {counted(len(report.warnings), 'warning')}"
    if report.vendor and report.vendor["builds"]:
        text += f". Built by {report.vendor['name']} {report.vendor['version']}, with no chip"
    return f"{text}."


def _mood(report: LegalizeReport) -> str:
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


def _draw(plot: Plot) -> Markup:
    figure = new_figure(9.6, 2.9)
    values, errors = figure.subplots(1, 2)
    values.plot(plot.x, plot.function, color=_FUNCTION, linewidth=2, label="function")
    values.plot(plot.x, plot.rewrite, color=_REWRITE, linewidth=1, label="rewrite, in float")
    floor, own = plot.native_on_chip - plot.function, plot.rewrite_on_chip - plot.native_on_chip
    errors.plot(plot.x, floor, color=_FLOOR, linewidth=0.7, label="floor: native op - function")
    errors.plot(plot.x, own, color=_REWRITE, linewidth=0.9, label="error: rewrite - native op")
    for axes, label in ((values, "output"), (errors, "once quantized")):
        axes.set(xlabel=plot.x_label, ylabel=label)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=8.5)
        axes.spines[["top", "right"]].set_visible(False)
    return inline_svg(figure)
