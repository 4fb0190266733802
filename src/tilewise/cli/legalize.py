"""`tilewise legalize`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tilewise._files import reserve_outputs, write_file
from tilewise.cli import options
from tilewise.cli.output import exit_unless, print_json, progress_bar, say

EXAMPLES = (
    "tilewise legalize sin.onnx --target ax620e --toolchain 3.3 --calibration data.tar -o out.onnx",
    "tilewise legalize model.onnx --target rk3588 --calibration dataset.txt -o out.onnx"
    " --report report.html",
    "tilewise legalize --config config.json -o out.onnx",
)

_Output = Annotated[
    Path, Option("-o", "--output", metavar="OUT.onnx", help="Where the rewritten model goes.")
]
_Tolerance = Annotated[
    float | None,
    Option(
        "--tolerance",
        metavar="FRACTION",
        help="Of a rewritten output's range. Default: 2 steps at 8 bits, else 0.004.",
    ),
]


def legalize(
    output: _Output,
    model: options.OptionalModel = None,
    target: options.OptionalTarget = None,
    calibration: options.Calibration = None,
    quantize: options.Quantize = None,
    tolerance: _Tolerance = None,
    toolchain: options.Toolchain = None,
    avoid: options.Avoid = None,
    report: options.Report = None,
    input_shape: options.InputShape = None,
    mean: options.Mean = None,
    std: options.Std = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Rewrite the nodes that a target's NPU lacks into ones that it runs, with a stated error."""
    from tilewise.cli.legalize_report import print_report, report_page
    from tilewise.npu.build import resolve_build
    from tilewise.npu.legalize.driver import legalize_build
    from tilewise.npu.legalize.saving import save_model

    reserve_outputs(output, report)
    build = resolve_build(
        model,
        target=target,
        toolchain=toolchain,
        avoid=options.split_values(avoid),
        quantize=quantize,
        input_shape=options.parse_input_shapes(input_shape),
        config=config,
    )
    images = options.parse_numbers(mean, "--mean"), options.parse_numbers(std, "--std")

    with progress_bar() as progress:
        result = legalize_build(build, calibration, tolerance, *images, progress)
        # The model goes last, so that a report that can't be written leaves an older model alone.
        if report is not None:
            write_file(report, report_page(result, Path(str(build.source)).name, progress))
        progress("Writing the model", 0, None)
        save_model(result.model, output)

    if as_json:
        print_json({**result.to_json(), "file": output})
    else:
        print_report(result)
        say(f"Wrote {output}" + (f" and {report}" if report else ""))
    exit_unless(result.ok)
