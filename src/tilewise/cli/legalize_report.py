"""The report of `tilewise legalize`, for the terminal and as a page. Both say the same."""

import json
import math

from markupsafe import Markup
from rich.filesize import decimal

from tilewise.cli.check import print_problems
from tilewise.cli.output import printable, say
from tilewise.cli.page import inline_svg, new_figure, render_page
from tilewise.npu.legalize.report import LegalizeReport, Plot, Rewrite, describe_error
from tilewise.npu.legalize.state import Progress

_FUNCTION, _REWRITE, _FLOOR = "#1c2430", "#e8590c", "#9aa5b1"


def print_report(report: LegalizeReport) -> None:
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
    say(printable(_verdict(report)), "bold green" if report.ok else "bold red")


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
        ok=report.ok,
        verdict=_verdict(report),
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
    cost = f"{_counted(rewrite.added_nodes, 'node')} added"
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
        f"The floor is what hurts: '{wide.tensor}' needs 16 bits, which bring it to {floor:.2g}."
    )
    return [*rewrite.notes, advice]


def _snr_lines(report: LegalizeReport) -> list[str]:
    def worded(snr: float | None) -> str:
        if snr is None:
            return "can't be compared, since its shape changed or it holds NaN"
        return "identical" if snr == math.inf else f"{snr:.1f} dB"

    basis = f"in float, on {_counted(report.snr_samples, 'calibration sample')}"
    return [
        f"SNR of '{name}' against the original ({basis}): {worded(snr)}"
        for name, snr in report.snr_db.items()
    ]


def _notes(report: LegalizeReport) -> list[str]:
    ops = sorted({problem.op for problem in report.unknown})
    unknown = f"The target file has no verdict on {', '.join(ops)}, so those were left alone."
    return [*report.notes, unknown] if ops else report.notes


def _verdict(report: LegalizeReport) -> str:
    left = _counted(len(report.problems), "problem") if report.problems else "no problems"
    setting = f"{report.target} ({report.toolchain}, {report.quantize})"
    return f"{_counted(len(report.rewrites), 'rewrite')}, and {left} left for {setting}."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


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
