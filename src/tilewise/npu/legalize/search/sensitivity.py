"""Measure how much of an output's noise each rounding in the model makes.

One copy of the model has a switch on each rounding, and is run with one, or a few, turned on.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.metrics.measures import Snr
from tilewise.npu.metrics.parts import Part
from tilewise.npu.quantize.grids import Floats
from tilewise.npu.simulation.rounding import Rounding, Switch
from tilewise.npu.simulation.running import Outputs, RunError, open_model, run_in_order
from tilewise.npu.simulation.slicing import in_slices

# The noise in fewer values than this is mostly chance, and a state takes some steps to drift.
_ENOUGH_VALUES, _FEWEST_STEPS, _MOST_SAMPLES = 32, 32, 16
_SAMPLES_IF_CHEAP = 2
# Of a part's signal. NaN or a change of shape counts as this, and so does anything worse.
_MOST_NOISE = 100.0
_SETTINGS = "tilewise/switches"


def measure_noise(
    simulator: Simulator, rounding: Rounding, parts: Sequence[Part], runs: int
) -> dict[Switch, Floats]:
    """For each switch, its noise in each part, as a share of the signal. `rounding` is used up.

    If the model can't be run that often in `runs`, neighbours share the noise of their group.
    """
    job, switches = simulator.job, rounding.round_by_switches(_SETTINGS)
    count = max(
        _sample_count(simulator, parts), min(runs // max(len(switches), 1), _SAMPLES_IF_CHEAP)
    )
    cases = list(itertools.islice(simulator.judge.truth.cases, count))
    runs = max(runs // len(cases), 8)

    with open_model(in_slices(rounding.model, rounding.shapes), "a validation sample") as run:

        def outputs(group: range) -> Iterator[Outputs]:
            feeds = {_SETTINGS: np.isin(np.arange(len(switches)), group).astype(np.float32)}
            feeds |= {
                each.tensor: each.rounded()
                for each in switches[group.start : group.stop]
                if each.rounded
            }
            samples = (case.sample | feeds for case in cases)
            return (got for _, got in run_in_order(run, samples, job.options.states))

        # The noise that has no switch, as of weights that keep 8 bits, would hide the rest.
        try:
            quiet: list[Outputs] = list(outputs(range(0)))
        except RunError:
            return {}
        done = itertools.count()

        def noise(group: range) -> Floats:
            job.progress("Finding where accuracy is lost", next(done), min(runs, len(switches)))
            measures = [Snr() for _ in parts]
            try:
                for case, true, got in zip(cases, quiet, outputs(group), strict=True):
                    for measure, part in zip(measures, parts, strict=True):
                        fits = np.shape(true[part.tensor]) == np.shape(case.outputs[part.tensor])
                        wanted = true if fits else case.outputs
                        measure.add(wanted[part.tensor], got[part.tensor], case.own(part))
            except RunError:
                return np.full(len(parts), _MOST_NOISE)
            snrs = np.array([measure.value for measure in measures], np.float64)
            return np.fmin(10 ** (-snrs / 10), _MOST_NOISE)

        groups = _measure_groups(noise, len(switches), runs)
    return {
        switches[index]: shares / len(group) for group, shares in groups.items() for index in group
    }


def _sample_count(simulator: Simulator, parts: Sequence[Part]) -> int:
    if simulator.job.options.states:
        return _FEWEST_STEPS
    first = simulator.judge.truth.cases[0].outputs
    size = min(np.size(first[part.tensor]) for part in parts)
    return min(max(_ENOUGH_VALUES // max(size, 1), 1), _MOST_SAMPLES)


def _measure_groups(noise: Callable[[range], Floats], count: int, runs: int) -> dict[range, Floats]:
    """Each by itself if there are runs enough. Else in groups, of which the worst are halved."""
    size = 1 if count <= runs else math.ceil(count / max(runs // 4, 1))
    first = (range(count)[start : start + size] for start in range(0, count, size))
    groups = {group: noise(group) for group in first}
    for _ in range((runs - len(groups)) // 2):
        total = np.maximum(sum(groups.values()), np.finfo(float).tiny)
        large = [group for group in groups if len(group) > 1 and groups[group].any()]
        if not large:
            break
        worst = max(large, key=lambda group: (groups[group] / total).sum())
        del groups[worst]
        groups |= {
            half: noise(half) for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :])
        }
    return groups
