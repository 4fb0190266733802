"""`tilewise export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tilewise.cli import options
from tilewise.cli.output import note, print_json, say

EXAMPLES = (
    "tilewise export sin.onnx --target aarch64 -o build",
    "tilewise export snake.onnx --target ascend-a2 -o build --name snake",
    "tilewise export softmax.onnx --target triton -o build",
)

_Directory = Annotated[
    Path, Option("-o", "--output", metavar="DIR", help="The folder to write into.")
]
_Name = Annotated[
    str | None,
    Option("--name", metavar="NAME", help="Of the function and its files. Default: the model's."),
]
_Language = Annotated[
    str | None,
    Option("--language", metavar="L", help="For ascend-*: pypto, the default, or triton."),
]


def export(
    model: options.Model,
    directory: _Directory,
    target: options.Target = "cpu",
    precision: options.Precision = "high",
    name: _Name = None,
    language: _Language = None,
    input_shape: options.InputShape = None,
    as_json: options.Json = False,
) -> None:
    """Write an ONNX model as an object file and a C header, or as a Triton or PyPTO kernel."""
    from tilewise.codegen.c.names import function_name
    from tilewise.frontends.onnx.execute import export_program
    from tilewise.frontends.onnx.reader import read_program
    from tilewise.targets.catalog import load_target

    chip = load_target(target)
    name = function_name(model.stem, name)
    shapes = options.parse_input_shapes(input_shape)
    program = read_program(model, precision=precision, input_shape=shapes)
    exported = export_program(program, chip, directory, name, language)

    if as_json:
        print_json({"ok": True, "name": name, **exported._asdict()})
        return
    say(f"Wrote {' and '.join(map(str, exported.files))}")
    if exported.declaration:
        say(f"{exported.declaration};")
    for warning in exported.warnings:
        note(f"warning: {warning}")
