"""The frame of every HTML report: one self-contained page, with its plots inline."""

import io
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tilewise.cli"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_page(template: str, *, title: str, **fields: Any) -> str:
    """Fill a template that extends page.html. Every field is escaped."""
    return _TEMPLATES.get_template(template).render(title=title, **fields)


def new_figure(width: float, height: float) -> "Figure":
    """A figure of this size in inches, which needs no screen and no global state."""
    from matplotlib.figure import Figure  # Slow to import, and only reports need it.

    return Figure(figsize=(width, height), layout="constrained")


def inline_svg(figure: "Figure") -> Markup:
    """The figure as an <svg> element. Keep users' text out: matplotlib reads $ as TeX."""
    import matplotlib

    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilewise"}):
        figure.savefig(text, format="svg", metadata=no_metadata)
    document = text.getvalue()
    return Markup(document[document.index("<svg") :])
