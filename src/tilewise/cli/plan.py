"""`tilewise plan`."""

from typing import Annotated

from typer import Option

from tilewise._errors import BadValueError
from tilewise._files import reserve_outputs, write_file
from tilewise.cli import options
from tilewise.cli.output import note, print_json, say

EXAMPLES = (
    "tilewise plan sin.onnx --target ascend-a2",
    "tilewise plan sin.onnx --target ascend-a2 --tile 8,64 --report plan.html",
)

_Tile = Annotated[
    str | None,
    Option("--tile", metavar="8,64", help="One size for each axis. Default: the best that fits."),
]
_Memory = Annotated[
    str | None,
    Option("--memory", metavar="BYTES", help="One core's on-chip memory. Default: the chip's."),
]
_Level = Annotated[
    int | None,
    Option(
        "--memory-level",
        metavar="0|1|2",
        help="0 takes least memory, 2 overlaps most. Default: the highest that leaves a good tile.",
    ),
]


def plan(
    model: options.Model,
    target: options.Target,
    tile: _Tile = None,
    memory: _Memory = None,
    memory_level: _Level = None,
    report: options.Report = None,
    precision: options.Precision = "high",
    input_shape: options.InputShape = None,
    as_json: options.Json = False,
) -> None:
    """Choose a tile for an ONNX model, and show where each on-chip byte goes."""
    from tilewise.cli.tile_report import render_report
    from tilewise.frontends.onnx.execute import plan_program
    from tilewise.frontends.onnx.reader import read_program
    from tilewise.runtime.plan import plan_json, plan_tables
    from tilewise.targets.catalog import load_target

    reserve_outputs(report)
    chip = load_target(target)
    wishes = {
        "tile": None if tile is None else options.parse_sizes(tile, "--tile"),
        "memory": None if memory is None else _parse_bytes(memory),
        "memory_level": memory_level,
    }
    shapes = options.parse_input_shapes(input_shape)
    program = read_program(model, precision=precision, input_shape=shapes)
    planned = plan_program(program, chip, None, **wishes)

    if report:
        write_file(report, render_report(planned, model.name))
    if as_json:
        print_json({"ok": True, **plan_json(planned)})
    else:
        say(plan_tables(planned))
        if report:
            say(f"Wrote {report}")
    for warning in planned.warnings:
        note(f"warning: {warning}")


def _parse_bytes(text: str) -> int:
    try:
        return int(text.replace(",", ""))
    except ValueError:
        raise BadValueError(
            f"--memory needs a whole number of bytes such as 196608, not '{text}'."
        ) from None
