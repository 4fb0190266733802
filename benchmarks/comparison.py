"""Tilewise beside its peers: measuring the workloads, and whom each figure is held against."""

from collections.abc import Callable, Mapping
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.peers import MKL_1_ULP, MKL_4_ULP, MKL_MODES, Returned
from benchmarks.report import Table
from benchmarks.timing import Options, fastest_seconds
from benchmarks.workloads import GROUPS, Workload

PRECISIONS = ("fast", "high", "exact")


class Score(NamedTuple):
    nanoseconds: float
    error: float


# By contender.
Row = Mapping[str, Score]
# By workload.
Scores = dict[str, Row]


def fastest_peer(row: Row, most_error: float = float("inf")) -> str | None:
    """Of the Python libraries. MKL's own functions have comparisons of their own."""
    peers = [name for name in row if name not in (*PRECISIONS, *MKL_MODES)]
    accurate = [name for name in peers if row[name].error <= most_error]
    return min(accurate, key=lambda name: row[name].nanoseconds, default=None)


def accurate_peer(row: Row) -> str:
    return fastest_peer(row, 1) or fastest_peer(row, 4) or "PyTorch"


def _named(peer: str) -> Callable[[Row], str]:
    return lambda row: peer


class Comparison(NamedTuple):
    group: str
    precision: str
    against: str
    rival: Callable[[Row], str | None]

    def ratio(self, row: Row) -> float | None:
        """How many times as fast Tilewise is, if both sides ran."""
        rival = self.rival(row)
        if rival is None or rival not in row or self.precision not in row:
            return None
        return row[rival].nanoseconds / row[self.precision].nanoseconds

    def ratios(self, scores: Scores) -> dict[str, float]:
        return {name: ratio for name, row in scores.items() if (ratio := self.ratio(row))}


_ACCURATE, _ANY = "the fastest peer within 1 ULP", "the fastest peer"
HIGH = Comparison("float32", "high", _ACCURATE, accurate_peer)
FAST = Comparison("float32", "fast", _ANY, fastest_peer)
EXACT = Comparison("float32", "exact", _ACCURATE, accurate_peer)
FLOAT64 = Comparison("float64", "high", _ACCURATE, accurate_peer)
FLOAT16 = Comparison("float16", "high", "PyTorch", fastest_peer)
BFLOAT16 = Comparison("bfloat16", "high", "PyTorch", fastest_peer)
UINT8 = Comparison("uint8", "high", "ONNX Runtime", fastest_peer)
FUSED = Comparison("fused", "fast", "the fastest of torch.compile, JAX and numexpr", fastest_peer)
COMPARISONS = [
    HIGH,
    FAST,
    EXACT,
    Comparison("float32", "high", "PyTorch", _named("PyTorch")),
    Comparison("float32", "high", "MKL's own 1 ULP functions", _named(MKL_1_ULP)),
    Comparison("float32", "fast", "MKL's own 4 ULP functions", _named(MKL_4_ULP)),
    FLOAT64,
    Comparison("float64", "fast", _ANY, fastest_peer),
    FLOAT16,
    BFLOAT16,
    UINT8,
    FUSED,
    FUSED._replace(precision="high"),
    *(
        Comparison(group, "high", peer, _named(peer))
        for group in ("special32", "special64")
        for peer in ("SciPy", "PyTorch")
    ),
    Comparison("formulas64", "high", "the fastest of NumPy and the compilers", fastest_peer),
]
HEADLINES = [HIGH, FAST, FLOAT64, FLOAT16, BFLOAT16, UINT8, FUSED]


def score(workload: Workload, rounds: int) -> Row:
    """Every contender's time and error. Stops the program if Tilewise is past a bound."""
    runs, errors = {}, {}
    for name, contender in workload.contenders.items():
        if isinstance(contender, Returned):
            runs[name], results = contender.run, contender.arrays(contender.run())
        else:
            for output in workload.outputs:
                output.fill(0)  # Or it would still hold the last contender's results.
            contender()
            runs[name], results = contender, workload.outputs
        errors[name] = workload.error(results)
    for precision, bound in workload.bounds.items():
        if not errors[precision] <= bound:
            raise SystemExit(
                f"{workload.name} at {precision} is off by {errors[precision]}, "
                f"past its bound of {bound}."
            )
    size = workload.outputs[0].size
    tries = 4 if workload.outputs[0].nbytes >= 2**20 else 1
    seconds = fastest_seconds(runs, rounds // tries, tries=tries)
    return {name: Score(seconds[name] / size * 1e9, errors[name]) for name in runs}


def measure(group: str, options: Options) -> Scores:
    print(f"\n{group}: ns per element (largest error), then how many times as fast Tilewise is")
    scores = {}
    for workload in GROUPS[group](options):
        row = scores[workload.name] = score(workload, options.rounds(200))
        times = (f"{name} {it.nanoseconds:.3f} ({it.error:.3g})" for name, it in row.items())
        ratios = dict.fromkeys(
            f"{it.precision} {ratio:.2f} x {it.rival(row)}"
            for it in COMPARISONS
            if it.group == group and (ratio := it.ratio(row))
        )
        print(f"{workload.name:14}{' | '.join(times)}\n{'':14}{', '.join(ratios)}", flush=True)
    return scores


def summary(scores: Mapping[str, Scores], comparisons: list[Comparison]) -> Table:
    rows = []
    for it in comparisons:
        if ratios := it.ratios(scores.get(it.group, {})):
            mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
            work = f"{it.group}, `{it.precision}`"
            rows.append([work, it.against, f"{mean:.2f}", f"{ratios[worst]:.2f} ({worst})"])
    headings = ["work", "against", "geometric mean", "worst case"]
    return Table("How many times as fast Tilewise is, on one thread", headings, rows)


def times_by_op(scores: Scores) -> Table:
    columns = [*PRECISIONS, *MKL_MODES]
    rows = []
    for op, row in scores.items():
        cells = [f"{row[name].nanoseconds:.2f}" if name in row else "" for name in columns]
        rivals = [accurate_peer(row), str(fastest_peer(row))]
        rows.append([op, *cells, *(f"{row[it].nanoseconds:.2f} ({it})" for it in rivals)])
    headings = ["op", *(f"`{it}`" for it in PRECISIONS), *MKL_MODES, _ACCURATE, _ANY]
    return Table("Nanoseconds per float32 element, on one thread", headings, rows)
