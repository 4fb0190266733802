"""Find the tensors whose rounding does an output the most harm."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tilewise.npu.legalize.chip.slicing import in_slices
from tilewise.npu.legalize.effort import Effort
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.quality import Simulator
from tilewise.npu.legalize.ranges import FIRST_OPSET_WITH_WHERE
from tilewise.npu.legalize.running import RunError, open_session, snr_of

_MOST_NAMED = 5
# A tensor that does this much less harm than the worst is not worth a mention.
_LESSER_DB = 12.0
_SAMPLES = 2
_SWITCHES = "tilewise/switches"


@dataclass(frozen=True)
class Culprits:
    """The worst first, and the output's SNR if they, or if all tensors, were not rounded."""

    tensors: list[str]
    snr_without: float | None
    snr_without_any: float | None


def find_culprits(
    simulator: Simulator, edits: Collection[Edit], output: str, effort: Effort
) -> Culprits | None:
    """Rounding is turned on for one group of tensors at a time, and the worst group is halved."""
    rounding = simulator.rounding(edits)
    if rounding.model.opset_imports[""] < FIRST_OPSET_WITH_WHERE:
        return None
    rounding.switches = ir.val(_SWITCHES, ir.DataType.BOOL, [None])
    rounding.round_all()
    rounding.model.graph.inputs.append(rounding.switches)
    count, cases = len(rounding.rounded), simulator.validation.cases
    judged = simulator.validation.judged
    place = list(dict.fromkeys(judged.values())).index(judged[output])

    with open_session(in_slices(rounding.model, rounding.shapes)) as run:

        def outputs(rounded: Sequence[int], sample: dict[str, np.ndarray]) -> list[np.ndarray]:
            switches = np.isin(np.arange(count), rounded)
            try:
                return [run({**sample, _SWITCHES: switches}, "a validation sample")[place]]
            except RunError:  # As harmful as any other change of shape.
                return [np.empty(0)]

        def against_true(rounded: Sequence[int]) -> float | None:
            return snr_of(([true[place]], outputs(rounded, sample)) for sample, true in cases)[0]

        # Against a run with only the weights rounded, whose noise would hide the rest.
        quiet = [(sample, outputs((), sample)) for sample, _ in itertools.islice(cases, _SAMPLES)]

        def alone(group: range) -> float:
            (snr,) = snr_of((true, outputs(group, sample)) for sample, true in quiet)
            return -math.inf if snr is None else snr

        worst = _worst(alone, count, effort.runs // len(quiet))
        others = [index for index in range(count) if index not in worst]
        names = [rounding.rounded[index] for index in worst]
        return Culprits(names, against_true(others), against_true(()))


def _worst(snr: Callable[[range], float], count: int, runs: int) -> list[int]:
    """Best first: a group does at least the harm of any member, so they come out in order."""
    groups = [(-math.inf, count, 0)]
    found: list[tuple[float, int]] = []
    while groups and count and len(found) < _MOST_NAMED:
        score, size, start = heapq.heappop(groups)
        if score == math.inf or (found and (runs <= 0 or score > found[0][0] + _LESSER_DB)):
            break
        if size == 1:
            found.append((score, start))
            continue
        halves = range(start, start + size // 2), range(start + size // 2, start + size)
        runs -= 2
        if runs <= 0 and not found:
            groups.clear()  # No time to look back: go straight down to one.
        for half in halves:
            heapq.heappush(groups, (snr(half), len(half), half.start))
    return [index for _, index in found]
