"""The report of `tilewise deploy`, for the terminal."""

from collections import Counter

from tilewise.cli import legalize_report as words
from tilewise.cli.check import print_problems
from tilewise.cli.output import print_table, printable, say
from tilewise.npu.deploy.report import DeployReport


def print_report(report: DeployReport, written: str) -> None:
    say(printable(words.verdict(report)), words.STYLES[words.mood(report)])
    if report.next_command:
        say(printable(f"Next: {report.next_command}"))
    say()
    print_table(*words.stage_table(report))
    say()
    if report.metrics:
        print_table(*words.metric_table(report))
        say()
    for strategy, count in Counter(rewrite.strategy for rewrite in report.rewrites).items():
        say(printable(f"Rewritten: {strategy}" + f" ({count} times)" * (count > 1)))
    for text in words.stage_reasons(report):
        say(printable(text))
    say()
    print_problems(report.problems)
    for text in words.all_notes(report):
        say(printable(f"Note: {text}"))
    say(printable(written))
    for text in report.warnings:
        say(printable(f"Warning: {text}"), "bold yellow")
