"""Results as Markdown tables and a chart, and their places in the manual."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
CHARTS = {"float32": ROOT / "docs" / "speed.png", "jobs": ROOT / "docs" / "jobs.png"}

BLOCK = re.compile(r"(<!-- measured: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


class Table(NamedTuple):
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    # Series of ratios to draw.
    bars: Mapping[str, Mapping[str, float]] | None = None
    # Its summary, for the README.
    headline: "Table | None" = None

    def markdown(self, processor: str) -> str:
        """Columns are padded, to read well in a terminal too."""
        widths = [max(map(len, column)) for column in zip(self.headings, *self.rows, strict=True)]
        lines = [self.headings, ["-" * width for width in widths], *self.rows]
        body = "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
        return f"{self.caption}.\nProcessor: {processor}.\n\n{body}"


def update_pages(blocks: Mapping[str, str], pages: Sequence[Path] = PAGES) -> None:
    """Put each text between `<!-- measured: NAME -->` and `<!-- end -->`. Other blocks stay."""

    def filled(match: re.Match[str]) -> str:
        start, name, end = match.groups()
        return start + blocks[name] + end if name in blocks else match[0]

    for page in pages:
        page.write_text(BLOCK.sub(filled, page.read_text("utf-8")), "utf-8")


def draw_chart(series: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    """A bar for each series and op. The first series has every op."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    ops, width = list(next(iter(series.values()))), 0.8 / len(series)
    for number, (label, ratios) in enumerate(series.items()):
        offset = (number - (len(series) - 1) / 2) * width
        places = [ops.index(op) + offset for op in ratios]
        axes.bar(places, [it - 1 for it in ratios.values()], width, bottom=1, label=label)
    # So that half as fast is as long a bar as twice as fast.
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(axis="y", linewidth=0.3)
    axes.set_axisbelow(True)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(ops)), ops, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_ylabel("times as fast")
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=len(series), fontsize=9)
    figure.savefig(path, dpi=110)
