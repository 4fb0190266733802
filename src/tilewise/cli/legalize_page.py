"""The report of `tilewise legalize`, as a page."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from tilewise.cli import legalize_report as words
from tilewise.cli.output import printable
from tilewise.cli.page import inline_svg, new_figure, render_page
from tilewise.npu.legalize.job import Progress
from tilewise.npu.legalize.report import MEND_IT, LayerProfile, LegalizeReport, Plot
from tilewise.npu.wording import describe_snr

_FUNCTION, _REWRITE, _FLOOR = "#1c2430", "#e8590c", "#9aa5b1"
_AT_8_BITS, _AT_16_BITS, _ON_THE_CPU = "#4c9be8", "#7048a8", "#c92a2a"
# SNRs past these say no more, and would flatten the rest of the plot.
_LEAST_DB, _MOST_DB = -10.0, 70.0
_MOST_DROPS, _LEAST_DROP_DB, _MOST_OPS = 5, 3.0, 8


def report_page(report: LegalizeReport, model_name: str, progress: Progress) -> str:
    sections = []
    for index, rewrite in enumerate(report.rewrites):
        progress("Drawing the report", index, len(report.rewrites))
        sections.append(
            {
                "subject": printable(words.rewrite_subject(rewrite)),
                "strategy": printable(rewrite.strategy),
                "repair": rewrite.repair,
                "facts": words.rewrite_facts(rewrite),
                "remarks": list(map(printable, words.rewrite_remarks(rewrite))),
                "plot": rewrite.plot and _draw(rewrite.plot),
            }
        )
    layers = report._profile
    notes = [*words.stage_reasons(report), *words.snr_lines(report), *words.all_notes(report)]
    return render_page(
        "legalize.html",
        title=printable(f"{model_name}, legalized for {report.target}"),
        mood=words.mood(report),
        verdict=printable(words.verdict(report)),
        command=printable(report.next_command),
        tables=[
            (headers, [list(map(printable, row)) for row in rows])
            for headers, rows in words.tables(report)
        ],
        warnings=[printable(text.partition(MEND_IT)[0]) for text in report.warnings],
        notes=list(map(printable, notes)),
        problems=[
            {key: printable(text) for key, text in vars(problem).items()}
            for problem in report.problems
        ],
        profile=_draw_profile(layers),
        drops=_drops(layers),
        places=_places(layers),
        layers=[
            (printable(layer.node), printable(layer.op), layer.place, _decibels(layer.legalized_db))
            for layer in layers
        ],
        settings=words.vendor_settings(report),
        sections=sections,
    )


def _decibels(snr: float | None) -> str:
    return "" if snr is None else describe_snr(snr)


def _colour(place: str) -> str:
    return _ON_THE_CPU if place == "CPU" else _AT_8_BITS if place.endswith("8") else _AT_16_BITS


def _places(layers: Sequence[LayerProfile]) -> list[dict[str, object]]:
    """For each type on the NPU, and for the CPU: its nodes, and their share of the cycles."""
    total, places = sum(layer.cycles for layer in layers) or 1, []
    for place in sorted(
        {layer.place for layer in layers}, key=lambda name: (name == "CPU", name.endswith("16"))
    ):
        own = [layer for layer in layers if layer.place == place]
        ops = Counter(layer.op for layer in own)
        named = [f"{count} {printable(op)}" for op, count in ops.most_common(_MOST_OPS)]
        places.append(
            {
                "name": place if place == "CPU" else f"NPU, {place}",
                "colour": _colour(place),
                "nodes": len(own),
                "share": 100 * sum(layer.cycles for layer in own) / total,
                "ops": ", ".join(named) + ", ..." * (len(ops) > _MOST_OPS),
            }
        )
    return places


def _drops(layers: Sequence[LayerProfile]) -> list[tuple[int, str, str, str, str]]:
    """The layers at which the SNR falls furthest below the least that it had been, in order."""
    drops, least = [], math.inf
    for number, layer in enumerate(layers, 1):
        if (snr := layer.legalized_db) is not None and snr < least:
            if least - snr >= _LEAST_DROP_DB and least < math.inf:
                row = (
                    number,
                    printable(layer.node),
                    printable(layer.op),
                    describe_snr(least),
                    describe_snr(snr),
                )
                drops.append((least - snr, row))
            least = snr
    return sorted(row for _, row in sorted(drops, reverse=True)[:_MOST_DROPS])


def _draw_profile(layers: Sequence[LayerProfile]) -> Markup | None:
    if sum(layer.legalized_db is not None for layer in layers) < 2:
        return None
    figure = new_figure(9.6, 3.3)
    axes, strip = figure.subplots(2, 1, sharex=True, height_ratios=(12, 1))
    lines = {
        ("original", _FLOOR): [layer.original_db for layer in layers],
        ("legalized", _FUNCTION): [layer.legalized_db for layer in layers],
    }
    for (label, colour), snrs in lines.items():
        known = {number: snr for number, snr in enumerate(snrs, 1) if snr is not None}
        heights = np.clip(list(known.values()), _LEAST_DB, _MOST_DB)
        axes.plot(
            list(known), heights, ".-", color=colour, linewidth=1.2, markersize=3, label=label
        )
    start = 0.5
    for place, run in itertools.groupby(layer.place for layer in layers):
        length = len(list(run))
        strip.axvspan(start, start + length, color=_colour(place), linewidth=0)
        start += length
    axes.set(ylabel="SNR once quantized, dB")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=8.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e8ebef")
    strip.set(xlabel="nodes, in order, coloured by where they run", yticks=[], xlim=(0.5, start))
    strip.xaxis.get_major_locator().set_params(integer=True)
    strip.spines[:].set_visible(False)
    return inline_svg(figure)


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
