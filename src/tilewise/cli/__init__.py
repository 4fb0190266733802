"""The `tilewise` command. Each subcommand is one file, registered here."""

from tilewise.cli import run
from tilewise.cli.app import add_command, main

__all__ = ["add_command", "main"]

add_command("run", run.run, run.EXAMPLES)
