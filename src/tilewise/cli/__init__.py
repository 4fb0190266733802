"""The `tilewise` command. Each subcommand is one file, registered here."""

from tilewise.cli import check, deploy, export, legalize, plan, run, targets, verify
from tilewise.cli.app import add_command, main

__all__ = ["add_command", "main"]

add_command("run", run.run, run.EXAMPLES)
add_command("check", check.check, check.EXAMPLES)
add_command("legalize", legalize.legalize, legalize.EXAMPLES)
add_command("deploy", deploy.deploy, deploy.EXAMPLES)
add_command("plan", plan.plan, plan.EXAMPLES)
add_command("export", export.export, export.EXAMPLES)
add_command("verify", verify.verify, verify.EXAMPLES)
add_command("targets", targets.targets, targets.EXAMPLES)
