"""How many runs of a model `legalize` can afford.

This goes by counts of work and not by the clock, so that the result is the same everywhere.
The rates are those of one core of an AMD EPYC (Zen 3), roughly.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from tilewise.npu.legalize.report import Rewrite
from tilewise.npu.simulation.cost import Cost

_SECONDS_PER_MAC, _SECONDS_PER_BYTE_READ = 3e-11, 3e-9
# To copy a model, round it and load it.
_SECONDS_PER_NODE, _SECONDS_PER_WEIGHT_BYTE = 3e-3, 1e-8
_SECONDS_FOR_SAMPLES, _SECONDS_FOR_SEARCH = 4.0, 60.0
# The fewest let a search improve twice and withdraw; the most find a few culprits among hundreds.
_FEWEST_TRIALS, _MOST_TRIALS = 5, 60


@dataclass(frozen=True)
class Effort:
    """The seconds that it takes to load the model, and to run one sample."""

    load: float
    run: float

    @classmethod
    def of(cls, model: ir.Model, cost: Cost) -> "Effort":
        weights = (value.const_value for value in model.graph.initializers.values())
        load = _SECONDS_PER_WEIGHT_BYTE * sum(it.nbytes for it in weights if it is not None)
        load += _SECONDS_PER_NODE * sum(1 for _ in model.graph.all_nodes())
        run = _SECONDS_PER_MAC * cost["macs"] + _SECONDS_PER_BYTE_READ * cost["bytes"]
        return cls(load, run + _SECONDS_PER_NODE)

    def plus(self, rewrites: Iterable[Rewrite]) -> "Effort":
        added = (
            _SECONDS_PER_MAC * it.macs + _SECONDS_PER_BYTE_READ * it.memory_bytes for it in rewrites
        )
        return Effort(self.load, self.run + sum(added))

    @property
    def samples(self) -> int:
        """For one pass over the data."""
        return max(1, int(_SECONDS_FOR_SAMPLES / self.run))

    @property
    def runs(self) -> int:
        """For a search that loads the model once."""
        return int(_SECONDS_FOR_SEARCH / 2 / self.run)

    @property
    def runs_for_a_mix(self) -> int:
        """A wrong guess here costs time on the chip for good, so this search may take longer."""
        return 4 * self.runs

    def trials(self, samples: int) -> int:
        """Each calibrates a model, and then simulates it, on this many samples in all."""
        count = int(_SECONDS_FOR_SEARCH / (2 * self.load + samples * self.run))
        return min(max(count, _FEWEST_TRIALS), _MOST_TRIALS)
