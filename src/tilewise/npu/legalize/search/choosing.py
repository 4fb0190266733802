"""Choose the cheapest proposals with which the whole model is accurate enough.

The cheapest are tried first. If the model loses too much, all sites move to more accurate ones
until it does not, and then go back, in ever smaller groups, as far as the model allows. Those that
can't go back were to blame. Where nothing is accurate enough, the same search starts from none.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from tilewise.npu.fitting.approximation import within
from tilewise.npu.fitting.task import default_tolerance
from tilewise.npu.legalize.proposals import Edit, Proposal, RewriteSite
from tilewise.npu.metrics.judge import Assessment, Check, Scores
from tilewise.npu.metrics.requests import DEFAULT_LEAST
from tilewise.targets.target import Scheme

# A site that is not in it stays as it was.
Choice: TypeAlias = Mapping[RewriteSite, Proposal]

_RUINED_DB = DEFAULT_LEAST["snr"]
_DEFAULT_LOSS_AT_8_BITS, _DEFAULT_LOSS = 1.0, 3.0
_ALWAYS_ENOUGH_DB = 50.0
# A vendor's simulator and other samples give a little more or less. So a rewrite that is coarser
# than the default tolerance must leave this share of the loss unused.
_ROOM = 0.3
# Any change draws the rounding errors after it anew, which moves an SNR by about this.
CHANCE_DB = 0.2
# Each round about halves the errors, so more would only find ever larger rewrites.
_MAX_ROUNDS = 6


@dataclass(frozen=True)
class Goal:
    """The least SNR of some parts, and the metrics that must hold."""

    snrs: Mapping[str, float]
    checks: Collection[Check] = ()


@dataclass(frozen=True)
class Bar:
    """What each output must keep, once the model is rewritten and quantized.

    The search aims at `baseline`, the model with its repairs and its mix but no rewrite. A loss
    counts against the `original` too, and the lesser one decides. Unless the user `named` the
    loss, that may be as much as at 16 bits, while the metrics hold.
    """

    baseline: Assessment
    original: Scores
    max_loss: float
    enough: float
    named: bool
    # Allowed on top, where the two SNRs come from different simulators.
    doubt: float = 0.0

    @classmethod
    def of(
        cls, baseline: Assessment, original: Scores, max_loss: float | None, *, has_8_bits: bool
    ) -> "Bar":
        usual = _DEFAULT_LOSS_AT_8_BITS if has_8_bits else _DEFAULT_LOSS
        enough = math.inf if has_8_bits else _ALWAYS_ENOUGH_DB
        loss = usual if max_loss is None else max_loss
        return cls(baseline, original, loss, enough, max_loss is not None)

    @cached_property
    def aim(self) -> Goal:
        held = self.baseline.values.keys() - self.baseline.missed
        return Goal(self._least(self.baseline.snrs, self.max_loss), held)

    @cached_property
    def before(self) -> Scores:
        """What a loss is counted from."""
        return {
            name: min(snr, self.original[name], key=_number)
            for name, snr in self.baseline.snrs.items()
        }

    def allowed(self, assessment: Assessment) -> float:
        """The loss, in dB."""
        holds = not set(assessment.missed).intersection(self.aim.checks)
        return _DEFAULT_LOSS if holds and not self.named else self.max_loss

    def missed(self, assessment: Assessment) -> list[str]:
        least = self._least(self.before, self.allowed(assessment))
        return [name for name in least if _number(assessment.snrs[name]) < least[name]]

    def worst(self, assessment: Assessment) -> str:
        """The output that is nearest to the aim, or furthest below it."""
        names = self.missed(assessment) or self.aim.snrs
        return max(names, key=lambda name: self.aim.snrs[name] - _number(assessment.snrs[name]))

    def _least(self, scores: Scores, loss: float) -> dict[str, float]:
        """An output that is all noise has nothing to lose."""
        return {
            name: min(snr - loss - self.doubt, self.enough)
            for name, snr in scores.items()
            if snr is not None and snr > 0 and loss < math.inf
        }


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
        judge: Callable[[Choice], Assessment],
        bar: Bar,
        trials: int,
    ) -> None:
        self._untried = {site: list(ladder) for site, ladder in ladders.items()}
        self._judge, self._bar, self._trials = judge, bar, trials
        self._assessments: dict[frozenset[Proposal], Assessment] = {frozenset(): bar.baseline}
        # For each site that was withdrawn, the last assessment of a model that had it.
        self.blamed: dict[RewriteSite, Assessment] = {}
        # Those withdrawn as part of a group, since no trial was left to tell them apart.
        self.suspected: set[RewriteSite] = set()

    def assess(self, choice: Choice) -> Assessment:
        key = frozenset(choice.values())
        if key not in self._assessments:
            self._trials -= 1
            self._assessments[key] = self._judge(choice)
        return self._assessments[key]

    def choose(self, needed: Collection[RewriteSite], start: Choice | None = None) -> Choice:
        """`needed` are the sites without which the model can't be built at all."""
        aim = self._bar.aim
        tried = [self._cheapest() if start is None else start]
        kept_back = self._trials // 2
        while self._shortfall(tried[-1], aim) > 0 and len(tried) <= _MAX_ROUNDS:
            finer = self._finer(tried[-1]) if self._trials > kept_back else tried[-1]
            if finer == tried[-1]:
                break
            tried.append(finer)
        choice = best = min(tried, key=lambda each: self._shortfall(each, aim))
        if self._bar.missed(self.assess(best)):
            choice = self._withdraw(best, needed)
        floor, lost = self._floor(choice), self._bar.missed(self.assess(choice))

        def passes(trial: Choice) -> bool:
            return self._meets(floor, trial) and set(self._bar.missed(self.assess(trial))) <= set(
                lost
            )

        for cheaper in tried[: tried.index(best)]:
            choice = self._move(choice, {site: cheaper[site] for site in choice}, passes)
        return choice

    def drop_if_harmful(self, choice: Choice, sites: Collection[RewriteSite]) -> Choice:
        """Without these sites, if the model is then more accurate by more than chance."""
        snrs, bar = self.assess(choice).snrs, self._bar
        now = {name: _number(snrs[name]) + CHANCE_DB for name in bar.aim.snrs}
        losing = [
            name for name in now if min(_number(bar.baseline.snrs[name]), bar.enough) > now[name]
        ]
        without = {site: proposal for site, proposal in choice.items() if site not in sites}
        if not any(_number(self.assess(without).snrs[name]) > now[name] for name in losing):
            return choice
        if not self._meets(self._floor(choice), without):
            return choice
        self.blamed.update(dict.fromkeys(sites, self.assess(choice)))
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
        usable = Goal({name: min(snr, _RUINED_DB) for name, snr in self._bar.aim.snrs.items()})
        if not self._meets(usable, base):
            base = dict(self._move({}, base, partial(self._meets, usable)))
        lost, floor = self._bar.missed(self.assess(base)), self._floor(base).snrs

        def passes(trial: Choice) -> bool:
            assessment = self.assess(trial)
            missed = self._bar.missed(assessment)
            return all(
                name in lost and _number(assessment.snrs[name]) >= floor[name] for name in missed
            )

        kept = self._move(
            base, {site: choice[site] for site in choice if site not in needed}, passes
        )
        gone = (site for site in choice if site not in kept)
        self.blamed = {site: self.blamed.get(site, self.assess(choice)) for site in gone}
        return kept

    def _floor(self, choice: Choice) -> Goal:
        """The aim, or for an output that misses it already, what it has."""
        assessment, aim = self.assess(choice), self._bar.aim
        scores = {name: _number(snr) for name, snr in assessment.snrs.items()}
        snrs = {
            name: least if scores[name] >= least else scores[name] - CHANCE_DB
            for name, least in aim.snrs.items()
        }
        return Goal(snrs, set(aim.checks).difference(assessment.missed))

    def _move(self, choice: Choice, wanted: Choice, passes: Callable[[Choice], bool]) -> Choice:
        """Give as many sites their wanted proposals as the model bears."""
        sites = [site for site in wanted if choice.get(site) is not wanted[site]]
        # Suspects stand together, so that whole groups of the others pass.
        groups = deque([sorted(sites, key=lambda site: error_of(wanted[site]))])
        while groups:
            group = groups.popleft()
            trial = {**choice, **{site: wanted[site] for site in group}}
            new = [site for site in group if site not in choice]
            if self._trials <= 0 and frozenset(trial.values()) not in self._assessments:
                self.suspected.update(new)
                continue
            is_possible = all(_fits(trial, site, trial[site]) for site in group)
            if is_possible and passes(trial):
                choice = trial
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
            elif is_possible and new:
                self.blamed[new[0]] = self.assess(trial)
        return choice

    def _meets(self, goal: Goal, choice: Choice) -> bool:
        return self._shortfall(choice, goal) == 0

    def _shortfall(self, choice: Choice, goal: Goal) -> float:
        """In dB. A metric that is missed counts as the most that may be lost by default."""
        is_coarse = any(map(_is_coarse, edits_of(choice)))
        room = _ROOM * min(self._bar.max_loss, _DEFAULT_LOSS) * is_coarse
        assessment = self.assess(choice)
        scores = {name: _number(snr) - room for name, snr in assessment.snrs.items()}
        short = (least - scores[name] for name, least in goal.snrs.items() if scores[name] < least)
        missed = set(assessment.missed).intersection(goal.checks)
        return max(short, default=0) + _DEFAULT_LOSS * len(missed)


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
