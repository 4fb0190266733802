"""Tilewise's speed here. Peers run at their best, and every result's error is measured.

examples:
  python -m benchmarks.speed                     every section
  python -m benchmarks.speed float32 odd --ops exp tanh --quick
  python -m benchmarks.speed --docs              and write the results into the manual
  TILEWISE_CPU=x86-64-v3 python -m benchmarks.speed     with AVX2 on both sides
"""

import argparse
import os
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import conditions, report
from benchmarks.timing import Options, hardware

if TYPE_CHECKING:
    from benchmarks.comparison import Scores

BESIDE_PEERS = {
    "float32": "single ops, beside every peer and MKL's own functions",
    "float64": "the same in float64",
    "float16": "single ops, beside PyTorch",
    "bfloat16": "the same in bfloat16",
    "uint8": "quantized ONNX models (sigmoid, sin, tanh-exp), beside ONNX Runtime",
    "fused": "snake, tanh-gelu, rotary and box-muller, beside the compilers",
    "special32": "special functions in float32, beside SciPy and PyTorch",
    "special64": "the same in float64",
    "formulas64": "black-scholes and haversine in float64, beside NumPy and the compilers",
}
# Each is a function of that name, which returns a table.
OTHERS = {
    "jobs": "21 NumPy functions, unchanged, beside NumPy, numexpr, Numba, JAX and torch.compile",
    "programs": "16 simulations and solvers, unchanged, beside NumPy, Numba and JAX",
    "calls": "functions with state, checks and steps in NumPy, beside the plain ones",
    "scipy": "20 of SciPy's array API functions inside kernels, beside the same calls outside",
    "between": "new sizes, small calls, updates in place and long loops, each beside its peer",
    "powers": "small whole powers, beside products",
    "odd": "a fifth of the values at -inf, NaN, 0 or 200",
    "extreme": "every value huge or subnormal",
    "small": "calls on 16 elements, beside torch.sin",
    "layouts": "broadcasts, strides and mixed memory orders",
    "large": "2**26 elements on all cores, beside a copy",
    "memory": "the peak memory of a large call",
    "turnover": "memory after thousands of short-lived kernels",
    "start": "import and first call, beside importing scipy.special",
    "compiling": "first calls, beside torch.compile",
    "training": "a forward and backward pass, beside PyTorch",
    "rows": "softmax, logsumexp and the norms, beside PyTorch and JAX",
    "sums": "sum and max along each axis, beside NumPy",
    "blocks": "torch.compile's back end beside Inductor, on 25 blocks (only if named)",
    "models": "the same on four models, which it downloads (only if named)",
    "decoding": "the same on one token at a time, and on new lengths (only if named)",
    "optimizers": "the same on an optimizer's step (only if named)",
}
_MODULES = {"calls": "calls", "training": "training", "rows": "reductions", "sums": "reductions"}
_MODULES |= {"jobs": "numpy_code", "blocks": "pytorch_blocks", "models": "pytorch_models"}
_MODULES |= {"between": "between_loops", "scipy": "scipy_functions"}
_MODULES |= {"programs": "whole_programs", "decoding": "pytorch_models", "optimizers": "training"}
# Inductor takes many minutes to compile for these.
_ONLY_IF_NAMED = {"blocks", "models", "decoding", "optimizers"}
SECTIONS = BESIDE_PEERS | OTHERS
_LIBRARIES = ("numpy", "scipy", "torch", "onnxruntime", "jax", "numexpr")


def _read_command_line() -> tuple[argparse.Namespace, Options]:
    listing = "".join(f"  {name:11}{text}\n" for name, text in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=f"{__doc__}\nsections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION")
    add("--ops", nargs="+", default=(), metavar="OP", help="only these ops or kernels")
    add("--precision", nargs="+", default=(), choices=("fast", "high", "exact"))
    add("--size", type=int, metavar="N", help="2**N elements, in the sections that have one size")
    add("--quick", action="store_true", help="fewer rounds, and no compilers beside single ops")
    add("--chart", type=Path, metavar="FILE.png", help="draw the float32 ratios")
    add("--docs", action="store_true", help="rewrite the manual's tables and chart")
    flags = parser.parse_args()
    options = Options(tuple(flags.ops), tuple(flags.precision), flags.size, flags.quick)
    if unknown := [name for name in flags.sections if name not in SECTIONS]:
        parser.error(f"There is no section {unknown[0]}. Use: {', '.join(SECTIONS)}.")
    if flags.docs and options != Options():
        parser.error("--docs needs whole sections: leave out --ops, --precision, --size, --quick.")
    if flags.chart and flags.sections and "float32" not in flags.sections:
        parser.error("--chart draws the section float32, so name that too.")
    return flags, options


def _draw(scores: "Scores", processor: str, path: Path) -> None:
    from benchmarks.comparison import EXACT, FAST, HIGH

    series = {
        f"{it.precision}, against {it.against}": it.ratios(scores) for it in (FAST, HIGH, EXACT)
    }
    drawn = {label: bars for label, bars in series.items() if bars}
    report.draw_chart(drawn, f"float32 on one thread of {processor}", path)


def _beside_peers(
    groups: list[str], options: Options, processor: str, chart: Path | None
) -> dict[str, str]:
    """Measures and prints. Returns the manual's blocks that this run can fill."""
    from benchmarks import comparison, peers

    peers.mkl()  # Stops unless it is on its fast path.
    scores = {group: comparison.measure(group, options) for group in groups}
    if not any(scores.values()):
        raise SystemExit(f"{', '.join(options.ops)}: no such op or kernel in {', '.join(groups)}.")
    summary = comparison.summary(scores, comparison.COMPARISONS).markdown(processor)
    print(f"\n{summary}")
    blocks = {}
    if scores.keys() == BESIDE_PEERS.keys():
        versions = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
        blocks["summary"] = f"{summary}\nThe peers were {versions}.\n"
        blocks["headline"] = comparison.summary(scores, comparison.HEADLINES).markdown(processor)
    if "float32" in scores:
        blocks["ops"] = comparison.times_by_op(scores["float32"]).markdown(processor)
        if chart:
            _draw(scores["float32"], processor, chart)
    return blocks


def main() -> None:
    flags, options = _read_command_line()
    conditions.prepare()
    # Only now may NumPy and the peers load.
    import tilewise as tw

    processor = f"{hardware()}, with {conditions.instruction_set()}"
    # Such a run has tables of its own in the manual, and leaves the others alone.
    is_held = bool(os.environ.get("TILEWISE_CPU"))
    writes_all = flags.docs and not is_held
    print(processor)
    sections = [
        name for name in SECTIONS if name in (flags.sections or SECTIONS.keys() - _ONLY_IF_NAMED)
    ]
    if groups := [name for name in sections if name in BESIDE_PEERS]:
        tw.set_num_threads(1)
        chart = report.CHARTS["float32"] if writes_all else flags.chart
        blocks = _beside_peers(groups, options, processor, chart)
        if writes_all:
            report.update_pages(blocks)
        elif flags.docs and "summary" in blocks:
            report.update_pages({"held": blocks["summary"]})
    for name in filter(OTHERS.__contains__, sections):
        tw.set_num_threads(1)
        module = _MODULES.get(name, "scaling")
        table = getattr(import_module(f"benchmarks.{module}"), name)(options)
        print(f"\n{table.markdown(processor)}", flush=True)
        if writes_all:
            report.update_pages({name: table.markdown(processor)})
        if flags.docs and table.headline:
            block = f"{name}-{'held' if is_held else 'headline'}"
            report.update_pages({block: table.headline.markdown(processor)})
        if writes_all and table.bars:
            title = f"NumPy functions with @tw.kernel, on one thread of {processor}"
            report.draw_chart(table.bars, title, report.CHARTS[name])


if __name__ == "__main__":
    main()
