"""Choose the cheapest proposals with which the whole model is accurate enough.

The cheapest are tried first. If the model loses too much, all sites move to more accurate ones
until it does not, and then go back, in ever smaller groups, as far as the model allows. Those that
can't go back were to blame. Where nothing is accurate enough, the same search starts from none.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewise.npu.fitting.approximation import within
from tilewise.npu.fitting.task import default_tolerance
from tilewise.npu.legalize.proposals import Edit, Proposal, RewriteSite
from tilewise.targets.target import Scheme

# A site that is not in it stays as it was.
Choice: TypeAlias = Mapping[RewriteSite, Proposal]
# By the name of an output's part, an SNR in dB, or None where it can't be compared.
Scores: TypeAlias = Mapping[str, float | None]

# Below this an output has a sixth of its size in noise, and few uses survive that.
RUINED_DB = 15.0
_DEFAULT_LOSS_AT_8_BITS, _DEFAULT_LOSS = 1.0, 3.0
_ALWAYS_ENOUGH_DB = 50.0
# A vendor's simulator and other samples give a little more or less. So a rewrite that is coarser
# than the default tolerance must leave this share of the loss unused.
_ROOM = 0.3
# Any change draws the rounding errors after it anew, which moves an SNR by about this.
_CHANCE_DB = 0.2
# Each round about halves the errors, so more would only find ever larger rewrites.
_MAX_ROUNDS = 6


@dataclass(frozen=True)
class Bar:
    """What each output must keep of the SNR that it has in the original."""

    original: Scores
    max_loss: float
    enough: float
    # Allowed on top, where the two SNRs come from different simulators.
    doubt: float = 0.0

    @classmethod
    def of(cls, original: Scores, max_loss: float | None, *, has_8_bits: bool) -> "Bar":
        usual = _DEFAULT_LOSS_AT_8_BITS if has_8_bits else _DEFAULT_LOSS
        enough = math.inf if has_8_bits else _ALWAYS_ENOUGH_DB
        return cls(original, usual if max_loss is None else max_loss, enough)

    def least(self) -> dict[str, float]:
        """An output that is all noise has nothing to lose."""
        return {
            name: min(snr - self.max_loss - self.doubt, self.enough)
            for name, snr in self.original.items()
            if snr is not None and snr > 0 and self.max_loss < math.inf
        }

    def missed(self, scores: Scores) -> list[str]:
        return [name for name, least in self.least().items() if _number(scores[name]) < least]

    def worst(self, scores: Scores) -> str:
        """The output that is nearest to the bar, or furthest below it."""
        least = self.least()
        return max(least, key=lambda name: least[name] - _number(scores[name]))


def edits_of(choice: Choice) -> list[Edit]:
    return [edit for proposal in choice.values() for edit in proposal.edits]


def error_of(proposal: Proposal) -> float:
    return sum(edit.rewrite.error or 0.0 for edit in proposal.edits)


class Chooser:
    """`ladders` has each site's proposals, the cheapest first. `judge` runs the whole model, and
    is called about `trials` times at most.
    """

    def __init__(
        self,
        ladders: Mapping[RewriteSite, Sequence[Proposal]],
        judge: Callable[[Choice], Scores],
        bar: Bar,
        trials: int,
    ) -> None:
        self._untried = {site: list(ladder) for site, ladder in ladders.items()}
        self._judge, self._bar, self._trials = judge, bar, trials
        self._scores: dict[frozenset[Proposal], Scores] = {frozenset(): bar.original}
        # For each site that was withdrawn, the last scores of a model that had it.
        self.blamed: dict[RewriteSite, Scores] = {}
        # Those withdrawn as part of a group, since no trial was left to tell them apart.
        self.suspected: set[RewriteSite] = set()

    def scores(self, choice: Choice) -> Scores:
        key = frozenset(choice.values())
        if key not in self._scores:
            self._trials -= 1
            self._scores[key] = self._judge(choice)
        return self._scores[key]

    def choose(self, needed: Collection[RewriteSite], start: Choice | None = None) -> Choice:
        """`needed` are the sites without which the model can't be built at all."""
        least = self._bar.least()
        tried = [self._cheapest() if start is None else start]
        kept_back = self._trials // 2
        while self._shortfall(tried[-1], least) > 0 and len(tried) <= _MAX_ROUNDS:
            finer = self._finer(tried[-1]) if self._trials > kept_back else tried[-1]
            if finer == tried[-1]:
                break
            tried.append(finer)
        choice = best = min(tried, key=lambda it: self._shortfall(it, least))
        if self._bar.missed(self.scores(best)):
            choice = self._withdraw(best, needed)
        least = self._floor(choice)
        for cheaper in tried[: tried.index(best)]:
            choice = self._move(choice, {site: cheaper[site] for site in choice}, least)
        return choice

    def drop_if_harmful(self, choice: Choice, sites: Collection[RewriteSite]) -> Choice:
        """Without these sites, if the model is then more accurate by more than chance."""
        now = {name: _number(self.scores(choice)[name]) + _CHANCE_DB for name in self._bar.least()}
        losing = [name for name in now if _number(self._bar.original[name]) > now[name]]
        losing = [name for name in losing if now[name] < self._bar.enough]
        without = {site: proposal for site, proposal in choice.items() if site not in sites}
        if not any(_number(self.scores(without)[name]) > now[name] for name in losing):
            return choice
        if self._shortfall(without, self._floor(choice)) > 0:
            return choice
        self.blamed.update(dict.fromkeys(sites, self.scores(choice)))
        return without

    def _cheapest(self) -> Choice:
        choice: dict[RewriteSite, Proposal] = {}
        for site, ladder in self._untried.items():
            found = next((it for it in ladder if _fits(choice, site, it)), None)
            if found is not None:
                ladder.remove(found)
                choice[site] = found
        return choice

    def _finer(self, choice: Choice) -> Choice:
        """For each site the cheapest that seems no worse, else a finer fit, else any other."""
        finer = dict(choice)
        for site, now in choice.items():
            ladder = [it for it in self._untried[site] if it is not now]
            # One that leaves nodes to the CPU is no improvement, but a way to withdraw.
            whole = [it for it in ladder if len(it.refusals) <= len(now.refusals)]
            no_worse = [it for it in whole if error_of(it) <= error_of(now)]
            exact = [it for it in whole if all(edit.rewrite.exact for edit in it.edits)]
            for source in (no_worse, site.finer, exact):
                found = next((it for it in source if _fits(finer, site, it)), None)
                if found is not None:
                    finer[site] = found
                    break
            self._untried[site] = [it for it in ladder if it is not finer[site]]
        return finer

    def _withdraw(self, choice: Choice, needed: Collection[RewriteSite]) -> Choice:
        """A model that builds is worth a loss, unless that ruins it."""
        base = {site: proposal for site, proposal in choice.items() if site in needed}
        least = self._bar.least()
        usable = {name: min(snr, RUINED_DB) for name, snr in least.items()}
        if self._shortfall(base, usable) > 0:
            base = dict(self._move({}, base, usable))
        kept = self._move(
            base, {p: choice[p] for p in choice if p not in needed}, self._floor(base)
        )
        self.blamed = {p: self.blamed.get(p, self.scores(choice)) for p in choice if p not in kept}
        return kept

    def _floor(self, choice: Choice) -> dict[str, float]:
        """The bar, or for an output that misses it already, what it has."""
        scores = {name: _number(snr) for name, snr in self.scores(choice).items()}
        return {
            name: least if scores[name] >= least else scores[name] - _CHANCE_DB
            for name, least in self._bar.least().items()
        }

    def _move(self, choice: Choice, wanted: Choice, least: Mapping[str, float]) -> Choice:
        """Give as many sites their wanted proposals as the model bears."""
        sites = [site for site in wanted if choice.get(site) is not wanted[site]]
        # Suspects stand together, so that whole groups of the others pass.
        groups = deque([sorted(sites, key=lambda site: error_of(wanted[site]))])
        while groups:
            group = groups.popleft()
            trial = {**choice, **{site: wanted[site] for site in group}}
            new = [site for site in group if site not in choice]
            if self._trials <= 0 and frozenset(trial.values()) not in self._scores:
                self.suspected.update(new)
                continue
            is_possible = all(_fits(trial, site, trial[site]) for site in group)
            if is_possible and self._shortfall(trial, least) == 0:
                choice = trial
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
            elif is_possible and new:
                self.blamed[new[0]] = self.scores(trial)
        return choice

    def _shortfall(self, choice: Choice, least: Mapping[str, float]) -> float:
        is_coarse = any(map(_is_coarse, edits_of(choice)))
        room = _ROOM * min(self._bar.max_loss, _DEFAULT_LOSS) * is_coarse
        scores = {name: _number(snr) - room for name, snr in self.scores(choice).items()}
        return max((least[it] - scores[it] for it in least if scores[it] < least[it]), default=0)


def _is_coarse(edit: Edit) -> bool:
    usual = default_tolerance(Scheme(edit.rewrite.quantize))
    return not (edit.rewrite.exact or within(edit.rewrite.error or 0.0, usual))


def _fits(choice: Choice, site: RewriteSite, proposal: Proposal) -> bool:
    """Whether it takes in no node that another site's proposal does."""
    return all(
        proposal.nodes.isdisjoint(it.nodes) for other, it in choice.items() if other is not site
    )


def _number(snr: float | None) -> float:
    return -math.inf if snr is None else snr
