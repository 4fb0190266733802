"""Find the tensors whose rounding does a part of an output the most harm."""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.datasets.samples import Sample
from tilewise.npu.legalize.effort import Effort
from tilewise.npu.legalize.proposals import Edit
from tilewise.npu.legalize.search.simulator import Simulator
from tilewise.npu.simulation.ranges import FIRST_OPSET_WITH_WHERE
from tilewise.npu.simulation.running import RunError, open_session
from tilewise.npu.simulation.slicing import in_slices

_MOST_NAMED = 5
# A tensor that does this much less harm than the worst is not worth a mention.
_LESSER_DB = 12.0
_SAMPLES = 2
_SWITCHES = "tilewise/switches"


def find_culprits(
    simulator: Simulator, edits: Collection[Edit], part: str, effort: Effort
) -> list[str]:
    """The worst first.

    Rounding is turned on for one group of tensors at a time, and the worst group is halved.
    """
    rounding, validation = simulator.rounding(edits), simulator.validation
    if rounding.model.opset_imports[""] < FIRST_OPSET_WITH_WHERE:
        return []
    rounding.switches = ir.val(_SWITCHES, ir.DataType.BOOL, [None])
    rounding.round_all()
    rounding.model.graph.inputs.append(rounding.switches)
    count, tensors = len(rounding.rounded), len(validation.tensors)

    with open_session(in_slices(rounding.model, rounding.shapes)) as run:

        def outputs(rounded: Sequence[int], sample: Sample) -> list[Array]:
            switches = np.isin(np.arange(count), rounded)
            try:
                return run({**sample, _SWITCHES: switches}, "a validation sample")
            except RunError:  # As harmful as any other change of shape.
                return [np.empty(0)] * tensors

        # Against a run with only the weights rounded, whose noise would hide the rest.
        quiet = []
        for sample, true in itertools.islice(validation.cases, _SAMPLES):
            pairs = zip(outputs((), sample), true, strict=False)
            fitting = [
                got if np.shape(got) == np.shape(wanted) else wanted for got, wanted in pairs
            ]
            quiet.append((sample, [*fitting, *true[tensors:]]))

        def alone(group: range) -> float:
            results = ((true, outputs(group, sample)) for sample, true in quiet)
            snr = validation.scores(results, [part])[part]
            return -math.inf if snr is None else snr

        return [
            rounding.rounded[index] for index in _worst(alone, count, effort.runs // len(quiet))
        ]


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
