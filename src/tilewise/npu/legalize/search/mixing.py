"""Find the cheapest blocks to widen to 16 bits, with which the metrics hold.

Noise adds up, nearly. So each rounding's share of it is measured once, and blocks are ranked by the
noise that they take away for each cycle. The whole model is then simulated, to find how many of
the first it needs, and which of those it can spare.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.search.blocks import Block, Blocks
from tilewise.npu.legalize.search.choosing import CHANCE_DB
from tilewise.npu.legalize.search.sensitivity import measure_noise
from tilewise.npu.legalize.search.simulator import Mix, Simulator
from tilewise.npu.metrics.judge import Assessment, Check
from tilewise.npu.quantize.grids import Floats
from tilewise.npu.simulation.rounding import Switch

# Other data gives a little less. So a mix that is needed anyway keeps up to this much in hand,
# as far as this share of the model's cycles will buy.
_ROOM_DB, _ROOM_OF_ERRORS, _PRICE_OF_ROOM = 1.5, 0.5, 0.05
# Where no mix meets a metric, one that comes this near to the best will do.
_NEAR_DB, _NEAR_SHARE = 1.0, 0.01
_FAILURES_IN_A_ROW = 4
# Once trials are short, none is spent on a saving under this share of the model's cycles.
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class Mixing:
    """`further` are ever wider mixes, for a vendor's simulator that finds `mix` wanting."""

    mix: Mix
    further: Sequence[Mix] = ()


def widest_mix(simulator: Simulator, edits: Collection[Edit] = ()) -> Mix:
    """All that can be widened and stay on the NPU."""
    return frozenset().union(*Blocks(simulator, simulator.rounding(edits, frozenset()), edits).free)


def find_mix(simulator: Simulator, edits: Collection[Edit], missed: Collection[Check]) -> Mixing:
    """It holds the job's own mix, with which these checks are `missed`."""
    job, start = simulator.job, simulator.job.deployment.wide_nodes
    rounding = simulator.rounding(edits, frozenset())
    blocks = Blocks(simulator, rounding, edits)
    given = {block for block in blocks.free if not block.isdisjoint(start)}
    effort = job.effort.plus(edit.rewrite for edit in edits)
    parts = [check.part for check in missed if check.part] or list(
        simulator.judge.truth.parts.values()
    )
    noise = measure_noise(simulator, rounding, list(dict.fromkeys(parts)), effort.runs_for_a_mix)
    ranking = _Ranking(blocks, noise, given)
    trials, most_trials = set[Mix](), effort.trials(len(simulator.judge.truth.cases))

    def mix_of(wide: Iterable[Block]) -> Mix:
        return start.union(*wide)

    def meets(goal: Mapping[Check, float], wide: Iterable[Block]) -> bool:
        trials.add(mix := mix_of(wide))
        values = simulator.assess(edits, mix).values
        return all((value := values[check]) is not None and value >= goal[check] for check in goal)

    def fewest(goal: Mapping[Check, float], low: int, high: int) -> int:
        """The number of steps, which is `high` if no fewer will do, or none much cheaper."""
        while low < high:
            is_settled = ranking.cycles[high] - ranking.cycles[low] < _NEGLIGIBLE * blocks.cycles
            if is_settled and len(trials) >= most_trials:
                break
            middle = (low + high) // 2
            low, high = (low, middle) if meets(goal, ranking.first(middle)) else (middle + 1, high)
        return high

    last = len(ranking.steps)
    best = simulator.assess(edits, mix_of(ranking.first(last)))
    goal = _goal(best)
    count = 0 if meets(goal, ()) else fewest(goal, 1, last)
    limit = ranking.cycles[count] + _PRICE_OF_ROOM * blocks.cycles
    affordable = max(n for n in range(count, last + 1) if ranking.cycles[n] <= limit)
    if count and meets(goal, ranking.first(affordable)):
        reached = simulator.assess(edits, mix_of(ranking.first(affordable))).values
        goal = {
            check: _with_room(check, least, reached[check] or least)
            for check, least in goal.items()
        }
        count = fewest(goal, count, affordable)

    wide, failures = ranking.first(count), 0
    needed: set[Block] = set()
    for _ in range(most_trials):
        spare = ranking.most_spare(wide, needed)
        if spare is None or failures == _FAILURES_IN_A_ROW:
            break
        if meets(goal, rest := [block for block in wide if block not in spare]):
            wide, failures = rest, 0
        else:
            needed.add(spare[0])
            failures += 1
    more = sorted({count + math.ceil((last - count) * share) for share in (1 / 16, 1 / 4, 1)})
    return Mixing(mix_of(wide), [mix_of(ranking.first(steps)) for steps in more])


def _goal(best: Assessment) -> dict[Check, float]:
    """The least value of each check, of those that the widest mix has a value for."""
    goal = {}
    for check, most in best.values.items():
        if most is not None:
            slack = _NEAR_DB if check.request.kind == "snr" else _NEAR_SHARE * abs(most)
            goal[check] = check.request.least if most >= check.request.least else most - slack
    return goal


def _with_room(check: Check, least: float, reached: float) -> float:
    if check.request.function is not None:  # Its scale is not known.
        return least
    if check.request.kind == "snr":
        return max(least, min(least + _ROOM_DB, reached - CHANCE_DB))
    return min(least + _ROOM_OF_ERRORS * (1 - least), reached)


class _Ranking:
    """`steps` widen ever more blocks, beside those `given`. The first n cost `cycles[n]`."""

    def __init__(self, blocks: Blocks, noise: Mapping[Switch, Floats], given: set[Block]) -> None:
        self._blocks, self._given = blocks, given
        free = set(blocks.free)
        # A source of noise is known by the blocks that must be wide for it to go.
        sources: dict[tuple[Block, ...], Any] = defaultdict(float)
        for switch, shares in noise.items():
            around = tuple(block for block in blocks.around(switch) if block not in given)
            if around and free.issuperset(around):
                sources[around] += shares
        total = np.maximum(sum(sources.values()), np.finfo(float).tiny)
        self._noise = {source: float((shares / total).sum()) for source, shares in sources.items()}
        self._sources: dict[Block, list[tuple[Block, ...]]] = defaultdict(list)
        for source in sources:
            for block in source:
                self._sources[block].append(source)
        self.steps: list[list[Block]] = []
        self.cycles = [0.0]
        self._rank()

    def first(self, count: int) -> list[Block]:
        return [block for step in self.steps[:count] for block in step]

    def most_spare(self, wide: Sequence[Block], needed: Container[Block]) -> list[Block] | None:
        """The block, or the step's blocks, that takes the least noise away for its cycles."""
        all_wide = {*wide, *self._given}
        steps = ([block for block in step if block in all_wide] for step in self.steps)
        worth = {
            tuple(group): self._gain(rest, group) / cycles
            for group in (*([block] for block in wide), *(step for step in steps if step[1:]))
            if group[0] not in needed
            for rest in [all_wide.difference(group)]
            if (cycles := self._blocks.price(rest, group)) > 0
        }
        return list(min(worth, key=worth.__getitem__)) if worth else None

    def _rank(self) -> None:
        wide = set(self._given)

        def worth(source: tuple[Block, ...]) -> float:
            added = [block for block in source if block not in wide]
            return self._gain(wide, added) / max(self._blocks.price(wide, added), 1)

        waiting = {source: worth(source) for source in self._noise}
        while waiting:
            best = max(waiting, key=waiting.__getitem__)
            step = [block for block in best if block not in wide]
            self._add(step, wide)
            near = {other for block in step for other in self._blocks.neighbours(block)}
            near.update(
                other for block in step for source in self._sources[block] for other in source
            )
            for source in {source for block in near for source in self._sources[block]}:
                if wide.issuperset(source):
                    waiting.pop(source, None)
                else:
                    waiting[source] = worth(source)
        if rest := [block for block in self._blocks.free if block not in wide]:
            self._add(rest, wide)

    def _add(self, step: list[Block], wide: set[Block]) -> None:
        self.steps.append(step)
        self.cycles.append(self.cycles[-1] + self._blocks.price(wide, step))
        wide.update(step)

    def _gain(self, wide: Container[Block], added: Collection[Block]) -> float:
        touched = dict.fromkeys(source for block in added for source in self._sources[block])
        gone = (each for each in touched if all(block in wide or block in added for block in each))
        return sum(map(self._noise.__getitem__, gone))
