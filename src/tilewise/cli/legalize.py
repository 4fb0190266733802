"""`tilewise legalize`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tilewise._files import reserve_outputs, write_file
from tilewise.cli import options
from tilewise.cli.check import Vendor
from tilewise.cli.output import exit_unless, print_json, progress_bar

EXAMPLES = (
    "tilewise legalize sin.onnx --target ax620e --toolchain 3.3 --calibration data.tar -o out.onnx",
    "tilewise legalize model.onnx --target rk3588 --calibration dataset.txt --tolerance auto"
    " -o out.onnx --report report.html",
    "tilewise legalize model.onnx --target rk3588 --calibration train/ --validation test/"
    " --tolerance auto --max-loss 0.5 --vendor ~/rknn/bin/python -o out.onnx",
    "tilewise legalize model.onnx --target rk3588 --calibration data/ --quantize mixed"
    " --metric top1:0.98 -o out.onnx",
    "tilewise legalize --config config.json -o out.onnx",
)

_Output = Annotated[
    Path,
    Option(
        "-o",
        "--output",
        metavar="OUT.onnx",
        help="Where the rewritten model goes.",
        parser=options.output_file,
    ),
]


def legalize(
    output: _Output,
    model: options.OptionalModel = None,
    target: options.OptionalTarget = None,
    calibration: options.Calibration = None,
    quantize: options.Quantize = None,
    metric: options.Metric = None,
    state: options.State = None,
    tolerance: options.Tolerance = None,
    max_loss: options.MaxLoss = None,
    validation: options.Validation = None,
    margin: options.Margin = None,
    exact_only: options.ExactOnly = False,
    keep: options.Keep = None,
    vendor: Vendor = None,
    toolchain: options.Toolchain = None,
    avoid: options.Avoid = None,
    report: options.Report = None,
    input_shape: options.InputShape = None,
    mean: options.Mean = None,
    std: options.Std = None,
    fix: options.Fix = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Rewrite the nodes that a target's NPU lacks into ones that it runs, with a stated error."""
    from tilewise.cli.legalize_page import report_page
    from tilewise.cli.legalize_report import print_report
    from tilewise.npu.build import resolve_build
    from tilewise.npu.legalize.driver import legalize_build
    from tilewise.npu.legalize.saving import save_model

    reserve_outputs(output, report)
    wishes = options.wishes(
        tolerance, max_loss, margin, exact_only, keep, vendor, metric, state, report
    )
    results = ["-o", str(output), *(["--report", str(report)] if report else [])]
    settings = options.build_settings(target, toolchain, avoid, quantize, input_shape, config, fix)
    build = resolve_build(model, **settings)
    images = options.parse_numbers(mean, "--mean"), options.parse_numbers(std, "--std")

    with progress_bar() as progress:
        result = legalize_build(build, wishes, calibration, validation, *images, progress, results)
        # The model goes last, so that a report that can't be written leaves an older model alone.
        if report is not None:
            write_file(report, report_page(result, Path(str(build.source)).name, progress))
        progress("Writing the model", 0, None)
        save_model(result.model, output)

    if as_json:
        print_json({**result.to_json(), "file": output})
    else:
        print_report(result, f"Wrote {output}" + (f" and {report}" if report else ""))
    exit_unless(result.ok)
