"""`tilewise run`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilewise._errors import BadValueError
from tilewise._files import protect, reserve_outputs
from tilewise.cli import options
from tilewise.cli.output import note, print_json, print_table, progress_bar, say

if TYPE_CHECKING:
    from tilewise.frontends.onnx.quantized_run import QuantizedRun
    from tilewise.npu.datasets.samples import Sample, Samples

EXAMPLES = (
    "tilewise run sin.onnx --input x=x.npy -o out.npz",
    "tilewise run sin.onnx --input x=x.npy -o out.npz --quantize uint8 --calibration data.tar",
    "tilewise run deployed/ --input x=x.npy -o out.npz",
)

_Model = Annotated[
    Path,
    Argument(
        metavar="MODEL", help="An ONNX file, or a folder that deploy wrote.", show_default=False
    ),
]
_Inputs = Annotated[
    list[str] | None,
    Option("--input", metavar="NAME=FILE.npy ...", help="An array for each of the model's inputs."),
]
_Output = Annotated[
    Path,
    Option(
        "-o",
        "--output",
        metavar="OUT.npz",
        help="Where the outputs go, by name.",
        parser=options.output_file,
    ),
]


def run(
    model: _Model,
    output: _Output,
    inputs: _Inputs = None,
    target: options.Target = "cpu",
    precision: options.Precision = "high",
    quantize: options.Quantize = None,
    calibration: options.Calibration = None,
    mean: options.Mean = None,
    std: options.Std = None,
    input_shape: options.InputShape = None,
    as_json: options.Json = False,
) -> None:
    """Run an ONNX model of element-wise ops and reductions as one kernel, or a deployed folder."""
    if model.is_dir():
        given = {"--target": target != "cpu", "--precision": precision != "high"}
        given |= {"--quantize": bool(quantize), "--calibration": bool(calibration)}
        given |= {"--input-shape": bool(input_shape)}
        for flag in filter(given.__getitem__, given):
            raise BadValueError(
                f"A deployed folder runs as it is, on this machine and in float. Leave {flag} out."
            )
        images = options.parse_numbers(mean, "--mean"), options.parse_numbers(std, "--std")
        _run_folder(model, inputs or (), output, *images, as_json)
        return

    from tilewise.frontends.onnx.execute import execute
    from tilewise.frontends.onnx.quantized_run import run_quantized
    from tilewise.frontends.onnx.reader import read_program
    from tilewise.npu.build import normalizes_arrays
    from tilewise.npu.datasets.images import ImageOptions
    from tilewise.npu.datasets.run_files import input_paths, read_inputs
    from tilewise.npu.datasets.sample_reader import SampleReader
    from tilewise.npu.datasets.samples import Samples
    from tilewise.targets.catalog import load_target

    if quantize and calibration is None:
        raise BadValueError("--quantize needs samples to find each range. Add --calibration DATA.")
    reserve_outputs(output)
    chip = load_target(target)
    shapes = options.parse_input_shapes(input_shape)
    program = read_program(model, precision=precision, input_shape=shapes)
    required = program.inputs
    paths = input_paths(inputs or (), required, program.optional_inputs)
    program = program.taking(paths)
    means, stds = options.parse_numbers(mean, "--mean"), options.parse_numbers(std, "--std")
    of_arrays = normalizes_arrays(chip)
    reader = SampleReader(program.inputs, ImageOptions(means, stds, arrays=of_arrays))
    feeds = read_inputs(paths, program.inputs, reader)

    quantized = None
    notes = reader.notes
    if calibration is None:
        results = execute(program, feeds, chip, notes)
    else:
        samples = Samples(calibration, required, mean=means, std=stds, normalize_arrays=of_arrays)
        with progress_bar() as update:
            counted = (feeds | sample for sample in _counted(samples, update))
            quantized = run_quantized(program, feeds, counted, chip, quantize)
        results = dict(quantized.outputs)
        notes = list(dict.fromkeys([*notes, *samples.notes, *quantized.notes]))
    _finish(output, results, notes, quantized, as_json)


def _run_folder(
    folder: Path,
    inputs: Sequence[str],
    output: Path,
    means: list[float] | None,
    stds: list[float] | None,
    as_json: bool,
) -> None:
    from tilewise.npu.datasets.images import ImageOptions
    from tilewise.npu.datasets.run_files import input_paths, read_inputs
    from tilewise.npu.datasets.sample_reader import SampleReader
    from tilewise.npu.deploy.manifest import read_manifest
    from tilewise.npu.deploy.running import open_chain

    reserve_outputs(output)
    manifest = read_manifest(folder)
    protect(*map(manifest.path, manifest.files))
    reader = SampleReader(manifest.inputs, ImageOptions(means, stds, arrays=True))
    feeds = read_inputs(input_paths(inputs, manifest.inputs, ()), manifest.inputs, reader)
    with open_chain(manifest) as run_chain:
        results = run_chain(feeds)
    doubt = (
        [] if manifest.ok else [f"tilewise deploy found {folder} not ok. See its manifest.json."]
    )
    _finish(output, results, [*reader.notes, *doubt], None, as_json)


def _finish(
    output: Path,
    results: Mapping[str, Any],
    notes: list[str],
    quantized: "QuantizedRun | None",
    as_json: bool,
) -> None:
    from tilewise.npu.datasets.run_files import write_outputs

    write_outputs(output, results)
    for text in notes:
        note(f"note: {text}")
    if as_json:
        print_json({"notes": notes, **_summary(output, results, quantized)})
        return
    if quantized:
        _print_quantization(quantized)
    described = (f"{name} ({array.dtype} {list(array.shape)})" for name, array in results.items())
    say(f"Wrote {', '.join(described)} to {output}")


def _counted(
    samples: "Samples", update: Callable[[str, int, int | None], None]
) -> Iterator["Sample"]:
    for done, sample in enumerate(samples):
        update("Calibrating", done, samples.count)
        yield sample


def _summary(
    output: Path, results: Mapping[str, Any], quantized: "QuantizedRun | None"
) -> dict[str, object]:
    outputs = {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in results.items()}
    summary: dict[str, object] = {"ok": True, "file": output, "outputs": outputs}
    if quantized:
        summary |= {
            "tensors": quantized.tensors,
            "errors": quantized.errors,
        }
    return summary


def _print_quantization(quantized: "QuantizedRun") -> None:
    print_table(
        ["tensor", "type", "scale", "zero point"],
        [
            (name, grid.dtype, _format_scale(grid.scale), grid.zero_point)
            for name, grid in quantized.tensors.items()
        ],
    )
    say()
    for name, error in quantized.errors.items():
        say(f"{name}: error against float {error.max_error:.2g} at most, {error.rms_error:.2g} RMS")


def _format_scale(scale: float) -> str:
    """Eight decimals, as in Pulsar2's log, unless too few digits would be left."""
    return f"{scale:.8f}" if 1e-3 <= scale < 1e6 else f"{scale:.6e}"
