"""Argument parsing, and the mapping from errors to messages and exit statuses."""

import io
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from tilewise import __version__
from tilewise._errors import TilewiseError
from tilewise._files import guarding_inputs, unwinding_on_termination
from tilewise.cli.output import note, print_json
from tilewise.schedule.on_chip.tile_choice import DoesNotFitError

_EXIT_NO, _EXIT_BAD_INPUT = 1, 2
_NEGATIVE_NUMBER = re.compile(r"-\.?\d")

app = typer.Typer(
    name="tilewise",
    help="Compile element-wise math and reductions, and get ONNX models past NPU compilers.",
    epilog="Exit status: 0 done, 1 the answer is no, 2 bad usage or input.",
    rich_markup_mode="rich",
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _Command(TyperCommand):
    """Lets a repeatable flag take several values at once: `--avoid Sin Cos`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeatable = {
            flag
            for parameter in self.params
            if isinstance(parameter, TyperOption) and parameter.multiple
            for flag in parameter.opts
        }
        return super().parse_args(ctx, _repeat_flags(args, repeatable))


def _repeat_flags(args: list[str], repeatable: set[str]) -> list[str]:
    spelled_out: list[str] = []
    open_flag = None
    for argument in args:
        is_flag = argument.startswith("-") and not _NEGATIVE_NUMBER.match(argument)
        if is_flag:
            flag = argument.partition("=")[0]
            open_flag = flag if flag in repeatable else None
        elif open_flag and spelled_out[-1] != open_flag:
            if _is_model(argument):
                open_flag = None
            else:
                spelled_out.append(open_flag)
        spelled_out.append(argument)
    return spelled_out


def _is_model(argument: str) -> bool:
    return argument.lower().endswith(".onnx") or ("=" not in argument and Path(argument).is_file())


def add_command(name: str, function: Callable[..., None], examples: Sequence[str]) -> None:
    """Register a subcommand. Its docstring is its help, which ends with the examples."""
    app.command(name, cls=_Command, epilog="\n\n".join(["Examples:", *examples]))(function)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewise {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        # On Windows a pipe has a legacy encoding, which lacks most characters.
        if isinstance(stream, io.TextIOWrapper) and stream.errors != "backslashreplace":
            stream.reconfigure(errors="backslashreplace")
    try:
        with unwinding_on_termination(), guarding_inputs():
            status = _run(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        _abandon_output(error)
        return _EXIT_BAD_INPUT
    except SystemExit as error:
        # Typer and Rich answer a closed pipe with status 1, which here means "no".
        if not isinstance(error.__context__, BrokenPipeError):
            raise
        _abandon_output(error.__context__)
        return _EXIT_BAD_INPUT
    return status


def _run(arguments: list[str]) -> int:
    try:
        status = typer.main.get_command(app).main(
            arguments or ["--help"], prog_name="tilewise", standalone_mode=False
        )
    except typer.TyperException as error:
        message = _usage_message(error)
    except DoesNotFitError as error:
        note(error)
        if "--json" in arguments:
            print_json({"ok": False, "error": str(error), **vars(error)})
        return _EXIT_NO
    except (TilewiseError, OSError) as error:
        message = str(error)
    except ImportError as error:
        message = f"A library can't be loaded: {error}. Install Tilewise and its libraries again."
    except MemoryError:
        message = "Out of memory. Use smaller inputs, or a machine with more memory."
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        message = (
            f"Tilewise did not expect this input ({type(error).__name__}: {error}). Please report "
            "it, with the traceback that the same command prints under PYTHONDEVMODE=1."
        )
    else:
        return int(status or 0) if arguments else _EXIT_BAD_INPUT
    note(f"error: {message}")
    if "--json" in arguments:
        print_json({"ok": False, "error": message})
    return _EXIT_BAD_INPUT


def _abandon_output(error: OSError) -> None:
    """Close a stream that can't be written. Python would try again as it exits, and fail."""
    if not isinstance(error, BrokenPipeError):
        with suppress(OSError):
            note(f"error: Can't print the result: {error.strerror}. Send it somewhere else.")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                stream.close()


def _usage_message(error: Any) -> str:
    context = getattr(error, "ctx", None)
    command = context.command_path if context else "tilewise"
    return f"{error.format_message()}\nSee: {command} --help"
