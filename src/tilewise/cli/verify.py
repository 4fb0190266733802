"""`tilewise verify`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tilewise.cli import options
from tilewise.cli.output import exit_unless, print_json, print_table, progress_bar, say
from tilewise.runtime.cpu.threads import get_num_threads

if TYPE_CHECKING:
    from tilewise.verify.measure import Result

EXAMPLES = (
    "tilewise verify sin exp",
    "tilewise verify gelu --dtype float32 --precision fast --exhaustive",
)

_Ops = Annotated[
    list[str] | None, Argument(metavar="[OP ...]", help="Default: every op.", show_default=False)
]
_Dtype = Annotated[
    str | None,
    Option(
        "--dtype",
        metavar="D",
        help="A float or integer type. Default: float32, float16 and bfloat16.",
    ),
]
_Precision = Annotated[
    str | None, Option("--precision", metavar="P", help="fast, high or exact. Default: all three.")
]
_Exhaustive = Annotated[
    bool,
    Option("--exhaustive", help="Every float32 input of a unary op; else 10^8 samples."),
]


def verify(
    ops: _Ops = None,
    dtype: _Dtype = None,
    precision: _Precision = None,
    target: options.Target = "cpu",
    exhaustive: _Exhaustive = False,
    as_json: options.Json = False,
) -> None:
    """Measure the ops' errors, and check them against the promised bounds."""
    from tilewise.verify.cases import select_cases
    from tilewise.verify.measure import measure, worker_pool

    cases = select_cases(options.split_values(ops), dtype, precision, target)
    results = []
    with worker_pool(get_num_threads() if exhaustive else 1) as pool, progress_bar() as update:
        for case in cases:
            results += measure(case, thorough=exhaustive, pool=pool, progress=update)

    missed = sum(not result.ok for result in results)
    if as_json:
        print_json({"ok": not missed, "results": [result.to_json() for result in results]})
    else:
        headers = ("op", "dtype", "precision", "inputs", "max ULP", "bound", "worst input", "")
        print_table(headers, map(_row, results))
        if missed:
            say(f"\n{missed} of {len(results)} miss their bound.", "red")
        else:
            say("\nEvery result is within its bound.", "green")
    exit_unless(not missed)


def _row(result: "Result") -> tuple[str, ...]:
    every_input = f"all 2^{result.inputs.bit_length() - 1}"
    # Nine digits tell any two float32 values apart.
    digits = "" if result.dtype == "float64" else ".9g"
    worst = [
        format(value, digits if isinstance(value, float) else "") for value in result.worst_input
    ]
    return (
        result.op,
        result.dtype,
        result.precision,
        every_input if result.exhaustive else f"{result.inputs:,} sampled",
        f"{result.max_ulp:.4f}",
        f"{result.bound:g}",
        ", ".join(worst) if result.max_ulp else "",
        "ok" if result.ok else f"{result.failures:,} FAILED",
    )
