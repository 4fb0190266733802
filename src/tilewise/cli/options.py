"""Options that several commands share, and the parsing of their values."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from tilewise._errors import BadValueError

if TYPE_CHECKING:
    from tilewise.npu.legalize.options import Options


def _lower_case(value: str | None) -> str | None:
    return value and value.lower()


def output_file(text: str) -> Path:
    """The path of an output file. A trailing slash, which `Path` would drop, is refused."""
    if text.endswith(("/", os.sep)):
        raise BadParameter(f"{text} is a folder. Name a file in it.")
    return Path(text)


_MODEL = Argument(metavar="MODEL", help="An ONNX file.", show_default=False)
_TARGET = Option("--target", metavar="T", help="A target's name or file. See: tilewise targets")

Model = Annotated[Path, _MODEL]
OptionalModel = Annotated[Path | None, _MODEL]
Target = Annotated[str, _TARGET]
OptionalTarget = Annotated[str | None, _TARGET]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Precision = Annotated[
    str, Option("--precision", metavar="P", help="fast, high or exact.", callback=_lower_case)
]
InputShape = Annotated[
    list[str] | None,
    Option("--input-shape", metavar="NAME=1,3,224,224 ...", help="Fix a dynamic input shape."),
]
Fix = Annotated[
    list[str] | None,
    Option(
        "--fix",
        metavar="INPUT=VALUE ...",
        help="Make an input a constant: a number, numbers with commas, or a .npy file.",
    ),
]
Toolchain = Annotated[
    str | None,
    Option("--toolchain", metavar="VERSION", help="The vendor's version. Default: the newest."),
]
Avoid = Annotated[
    list[str] | None, Option("--avoid", metavar="OP ...", help="Treat these ONNX ops as missing.")
]
Config = Annotated[Path | None, Option("--config", metavar="FILE", help="A Pulsar2 build config.")]
Quantize = Annotated[
    str | None,
    Option(
        "--quantize",
        metavar="TYPE",
        help="The activations' type: uint8, int8, uint16 or int16. Not for run: float16, "
        "and mixed, which is 8 bits with as little in 16 as the metrics need.",
        callback=_lower_case,
    ),
]
Calibration = Annotated[
    Path | None,
    Option(
        "--calibration",
        metavar="DATA",
        help="Samples: a .npy, .npz, .bin or image, or a folder, tar, zip or dataset.txt of them.",
    ),
]
Mean = Annotated[
    list[str] | None,
    Option(
        "--mean",
        metavar="M ...",
        help="Subtracted from images (0 to 255); for Rockchip, arrays too.",
    ),
]
Std = Annotated[
    list[str] | None,
    Option("--std", metavar="S ...", help="Divides each channel, after the mean."),
]
Report = Annotated[
    Path | None,
    Option("--report", metavar="FILE.html", help="Also write an HTML report.", parser=output_file),
]
Tolerance = Annotated[
    str | None,
    Option(
        "--tolerance",
        metavar="FRACTION|auto",
        help="Each rewrite's error, of its output's range. Default: 2 steps at 8 bits, else 0.004. "
        "With auto, the cheapest rewrites within --max-loss.",
    ),
]
MaxLoss = Annotated[
    float | None,
    Option(
        "--max-loss",
        metavar="DB",
        help="The SNR that an output may lose to the rewrites once quantized. "
        "Default: 3 while the metrics hold, though at 8 bits the search aims at 1.",
    ),
]
Validation = Annotated[
    Path | None,
    Option(
        "--validation",
        metavar="DATA",
        help="Samples to judge on. Default: calibration samples that the fits did not see.",
    ),
]
Margin = Annotated[
    float | None,
    Option(
        "--margin",
        metavar="FRACTION",
        help="How far past its calibrated range a fit should hold in float16. Default: 0.25.",
    ),
]
ExactOnly = Annotated[bool, Option("--exact-only", help="Use no approximations.")]
Keep = Annotated[
    list[str] | None, Option("--keep", metavar="NODE ...", help="Leave these nodes alone.")
]
Metric = Annotated[
    list[str] | None,
    Option(
        "--metric",
        metavar="[OUTPUT=]KIND[:LEAST] ...",
        help="What the quantized model must keep: top1, threshold, cosine or snr. "
        "Default: what the graph implies.",
    ),
]
State = Annotated[
    list[str] | None,
    Option(
        "--state",
        metavar="OUTPUT=INPUT ...",
        help="An output that is the next call's input. Samples then run in order.",
    ),
]


def build_settings(
    target: str | None,
    toolchain: str | None,
    avoid: Sequence[str] | None,
    quantize: str | None,
    input_shape: Sequence[str] | None,
    config: Path | None,
    fix: Sequence[str] | None,
) -> dict[str, Any]:
    """The flags that `check`, `legalize` and `deploy` share, as Python's keywords."""
    return {
        "target": target,
        "toolchain": toolchain,
        "avoid": split_values(avoid),
        "quantize": quantize,
        "input_shape": parse_input_shapes(input_shape),
        "config": config,
        "fix": fix,
    }


def wishes(
    tolerance: str | None,
    max_loss: float | None,
    margin: float | None,
    exact_only: bool,
    keep: Sequence[str] | None,
    vendor: str | None,
    metric: Sequence[str] | None,
    state: Sequence[str] | None,
    report: Path | None,
) -> "Options":
    """From the flags that `legalize` and `deploy` share beyond those."""
    from tilewise.npu.legalize.options import read_options

    asked = read_options(
        tolerance=_number_if_any(tolerance),
        max_loss=max_loss,
        margin=margin,
        exact_only=exact_only,
        keep=keep,
        vendor=vendor,
        metric=metric,
        state=state,
    )
    return replace(asked, profiles=report is not None)


def _number_if_any(word: str | None) -> float | str | None:
    try:
        return word and float(word)
    except ValueError:
        return word


def split_values(values: Sequence[str] | None) -> list[str]:
    """The items of a repeatable option, which may also be joined by commas: `Sin,Cos`."""
    return [item for value in values or () for item in re.findall(r"[^\s,\[\]()]+", value)]


def parse_numbers(values: Sequence[str] | None, flag: str) -> list[float] | None:
    """The numbers of `--mean` or `--std`, or None when the flag is absent."""
    try:
        return [float(item) for item in split_values(values)] or None
    except ValueError:
        raise BadValueError(
            f"{flag} {' '.join(values or ())} is not a list of numbers. Write: {flag} 128,128,128"
        ) from None


def parse_sizes(text: str, flag: str) -> tuple[int, ...]:
    """Positive sizes, written as `8,64`, `8x64` or `[8, 64]`."""
    items = split_values([text.lower().replace("x", ",")])
    if not items or not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", item) for item in items):
        raise BadValueError(f"{flag} needs positive whole numbers such as 8,64, not '{text}'.")
    return tuple(int(item) for item in items)


def parse_input_shapes(values: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    """The values of `--input-shape`, by input name."""
    shapes: dict[str, tuple[int, ...]] = {}
    for value in values or ():
        name, _, sizes = value.rpartition("=")
        if not name:
            raise BadValueError(
                f"--input-shape {value} names no input. Write: --input-shape NAME=1,3,224,224"
            )
        if name in shapes:
            raise BadValueError(f"--input-shape names '{name}' twice. Give it once.")
        shapes[name] = parse_sizes(sizes, "--input-shape")
    return shapes
