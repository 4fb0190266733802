"""Tilewise beside its peers: one thread, 2**18 elements, timed in turn, every result checked.

    python -m benchmarks.speed [GROUP ...] [--chart FILE.png]

It prints each contender's time and error, then the ratios beside their targets.
"""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.timing import fastest_seconds, hardware, use_one_cpu

OURS = ("fast", "high", "exact")


class Score(NamedTuple):
    nanoseconds: float
    error: float


# By workload, then by contender.
Scores = dict[str, dict[str, Score]]


def fastest(peers: Mapping[str, Score]) -> str:
    return min(peers, key=lambda name: peers[name].nanoseconds)


def fastest_within_one_ulp(peers: Mapping[str, Score]) -> str:
    accurate = {name: score for name, score in peers.items() if score.error <= 1}
    return fastest(accurate) if accurate else min(peers, key=lambda name: peers[name].error)


class Goal(NamedTuple):
    group: str
    precision: str
    rival: Callable[[Mapping[str, Score]], str]
    against: str
    mean: float
    worst: float

    def ratios(self, scores: Scores) -> dict[str, float]:
        ratios = {}
        for workload, row in scores.items():
            rival = self.rival({name: score for name, score in row.items() if name not in OURS})
            ratios[workload] = row[rival].nanoseconds / row[self.precision].nanoseconds
        return ratios


GOALS = [
    Goal("float32", "high", fastest_within_one_ulp, "fastest peer within 1 ULP", 2, 1),
    Goal("float32", "fast", fastest, "fastest peer", 2, 1),
    Goal("float32", "exact", fastest_within_one_ulp, "fastest peer within 1 ULP", 1, 0.3),
    Goal("float16", "high", fastest, "PyTorch", 2, 1),
    Goal("bfloat16", "high", fastest, "PyTorch", 2, 1),
    Goal("uint8", "high", fastest, "ONNX Runtime", 6, 2),
    Goal("fused", "fast", fastest, "fastest of torch.compile, JAX, numexpr", 2, 1),
]


def measure(group: str) -> Scores:
    # The peers load only now, when the process is confined to one CPU.
    from benchmarks.workloads import GROUPS, SIZE

    print(f"\n{group}: ns per element (error)")
    scores: Scores = {}
    for workload in GROUPS[group]():
        runs = {name: contender.run for name, contender in workload.contenders.items()}
        seconds = fastest_seconds(runs, rounds=100)
        row = scores[workload.name] = {
            name: Score(seconds[name] / SIZE * 1e9, workload.error(contender.results()))
            for name, contender in workload.contenders.items()
        }
        cells = (f"{name} {it.nanoseconds:.2f} ({it.error:.3g})" for name, it in row.items())
        print(f"{workload.name:14}", " | ".join(cells), flush=True)
        for precision, bound in workload.bounds.items():
            if not row[precision].error <= bound:
                raise SystemExit(f"{workload.name} at {precision} is past its bound of {bound}.")
    return scores


def print_ratios(scores: Mapping[str, Scores]) -> None:
    print(f"\nTimes as fast, on one thread of: {hardware()}\n")
    print("| work | against | geometric mean | worst case | target | |\n|---|---|---|---|---|---|")
    for goal in GOALS:
        if goal.group in scores:
            ratios = goal.ratios(scores[goal.group])
            mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
            verdict = "met" if mean >= goal.mean and ratios[worst] >= goal.worst else "**missed**"
            print(
                f"| {goal.group} `{goal.precision}` | {goal.against} | {mean:.2f} "
                f"| {ratios[worst]:.2f} ({worst}) | {goal.mean}, {goal.worst} | {verdict} |"
            )


def draw_chart(scores: Scores, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    for offset, goal in zip((0, -0.27, 0.27), GOALS, strict=False):
        places = [place + offset for place in range(len(scores))]
        label = f"{goal.precision}, against the {goal.against}"
        axes.bar(places, list(goal.ratios(scores).values()), 0.27, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(scores)), list(scores))
    axes.set_ylabel("times as fast, float32")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def main() -> None:
    groups = list(dict.fromkeys(goal.group for goal in GOALS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(groups))
    parser.add_argument("--chart", type=Path, help="where to draw the float32 ratios")
    options = parser.parse_args()
    use_one_cpu()
    scores = {group: measure(group) for group in options.groups or groups}
    print_ratios(scores)
    if options.chart:
        draw_chart(scores["float32"], options.chart)


if __name__ == "__main__":
    main()
