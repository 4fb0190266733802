"""`tilewise check`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilewise.cli import options
from tilewise.cli.output import exit_unless, print_json, printable, say

if TYPE_CHECKING:
    from tilewise.npu.check.report import CheckReport, Problem

EXAMPLES = (
    "tilewise check sin.onnx --target ax620e --toolchain 3.3",
    "tilewise check model.onnx --target rk3588 --input-shape ids=1,128 --json",
    "tilewise check model.onnx --target rk3588 --vendor ~/rknn/bin/python",
    "tilewise check --config config.json",
)

Vendor = Annotated[
    str | None,
    Option(
        "--vendor",
        metavar="PYTHON",
        help="A Python that has the target's own compiler, to build and simulate the model.",
    ),
]

_NAMES_PER_LINE = 4


def check(
    model: options.OptionalModel = None,
    target: options.OptionalTarget = None,
    toolchain: options.Toolchain = None,
    avoid: options.Avoid = None,
    quantize: options.Quantize = None,
    input_shape: options.InputShape = None,
    fix: options.Fix = None,
    config: options.Config = None,
    vendor: Vendor = None,
    as_json: options.Json = False,
) -> None:
    """List the nodes that won't run on a target's NPU, with the reason and the fix."""
    from tilewise.npu.advice import check as check_model

    settings = options.build_settings(target, toolchain, avoid, quantize, input_shape, config, fix)
    report = check_model(model, vendor=vendor, **settings)
    if as_json:
        print_json(report.to_json())
    else:
        _print_report(report)
    exit_unless(report.ok)


def print_problems(problems: Sequence[Problem]) -> None:
    """One paragraph for the nodes that share an op, a reason and a fix; urgent ones first."""
    for group in _grouped(problems):
        first, names = group[0], [printable(problem.node) for problem in group]
        style = "yellow" if first.status in ("cpu", "unknown") else "red"
        subject = names[0] if len(names) == 1 else f"{len(names)} nodes"
        say(printable(f"{subject} ({first.op}): {first.reason}."), style)
        if len(names) > 1:
            starts = range(0, len(names), _NAMES_PER_LINE)
            say("\n".join("  " + "  ".join(names[i : i + _NAMES_PER_LINE]) for i in starts), "dim")
        if first.fix:
            say(printable(first.fix))
        say()


def _grouped(problems: Sequence[Problem]) -> list[list[Problem]]:
    from tilewise.npu.check.report import urgency

    by_op: dict[str, dict[tuple[str, str], list[Problem]]] = {}
    for problem in problems:
        causes = by_op.setdefault(problem.op, {})
        causes.setdefault((problem.reason, problem.fix), []).append(problem)
    ops = sorted(by_op.values(), key=lambda causes: -sum(map(len, causes.values())))
    groups = (group for causes in ops for group in causes.values())
    return sorted(groups, key=lambda group: urgency(group[0]))


def _print_report(report: CheckReport) -> None:
    print_problems(report.problems)
    if report.unknown:
        say("Unknown, and not counted as problems:", "bold")
        print_problems(report.unknown)
    for text in report.notes:
        say(printable(f"Note: {text}"))
    setting = f"{report.target} ({', '.join(filter(None, (report.toolchain, report.quantize)))})"
    if report.vendor and report.vendor["builds"]:
        say(
            printable(f"Built by {report.vendor['name']} {report.vendor['version']}, with no chip.")
        )
    count = len(report.problems)
    if count:
        say(f"{count} problem{'s' * (count > 1)} for {setting}.", "bold red")
    else:
        say(f"No problems for {setting}.", "bold green")
