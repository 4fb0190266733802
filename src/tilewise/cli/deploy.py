"""`tilewise deploy`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilewise._errors import BadValueError
from tilewise._files import is_inside, reserve_outputs, write_file
from tilewise.cli import options
from tilewise.cli.check import Vendor
from tilewise.cli.output import exit_unless, print_json, progress_bar

if TYPE_CHECKING:
    from tilewise.npu.deploy.report import DeployReport

EXAMPLES = (
    "tilewise deploy model.onnx --target rk3588 --calibration data/ -o deployed",
    "tilewise deploy model.onnx --target qnn-htp --calibration train/ --validation test/"
    " --metric top1 --vendor ~/qnn/bin/python -o deployed",
    "tilewise deploy denoiser.onnx --target ax650 --calibration frames/ --state next_h=h"
    " --fix rate=16000 -o deployed",
)

_Directory = Annotated[
    Path,
    Option("-o", "--output", metavar="DIR", help="A new folder, or one that deploy wrote before."),
]
_SplitAt = Annotated[
    list[str] | None, Option("--split-at", metavar="TENSOR ...", help="Cut at these tensors too.")
]


def deploy(
    directory: _Directory,
    model: options.OptionalModel = None,
    target: options.OptionalTarget = None,
    calibration: options.Calibration = None,
    split_at: _SplitAt = None,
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
    """Cut a model into stages for the NPU and the CPU, with all that it takes to build them.

    It legalizes the model too, by default with --quantize mixed and --tolerance auto.
    """
    from tilewise.cli.deploy_report import print_report
    from tilewise.cli.legalize_page import report_page
    from tilewise.npu.deploy.driver import deploy_build, resolve_deployed_build

    inner = _inside(report, directory)
    reserve_outputs(None if inner else report)
    wishes = options.wishes(
        tolerance, max_loss, margin, exact_only, keep, vendor, metric, state, report
    )
    settings = options.build_settings(target, toolchain, avoid, quantize, input_shape, config, fix)
    build = resolve_deployed_build(model, **settings)
    images = options.parse_numbers(mean, "--mean"), options.parse_numbers(std, "--std")

    with progress_bar() as progress:

        def write_page(result: DeployReport, folder: Path) -> None:
            if report is not None:
                page = report_page(result, Path(str(build.source)).name, progress)
                write_file(folder / inner if inner else report, page)

        data = calibration, validation, *images
        result = deploy_build(build, wishes, *data, directory, split_at, progress, write_page)

    if as_json:
        print_json(result.to_json())
    else:
        print_report(result, f"Wrote {directory}" + (f" and {report}" if report else ""))
    exit_unless(result.ok)


def _inside(report: Path | None, directory: Path) -> str:
    """The page's name, if it is to be a part of the folder, which is replaced as a whole."""
    if report is None or not is_inside(report, directory):
        return ""
    is_on_top = os.path.realpath(report.parent) == os.path.realpath(directory)
    if not (is_on_top and report.suffix.lower() in (".html", ".htm")):
        raise BadValueError(
            f"--report {report} lies in {directory}, among the stages. Name it "
            f"{directory / 'report.html'}, or put it outside."
        )
    return report.name
