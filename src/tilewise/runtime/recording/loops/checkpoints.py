"""Python loops: where the function comes round again, a recorded body takes over.

The recorder sees the head of a `for` over a range or an array, and each test of a proxy. One such
site in a loop is its *checkpoint*. From there one round is recorded and then repeated, until a
guard fails. Python goes on from the checkpoint with the variables as they then are, so it takes
every exit and every new branch itself.
"""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from tilewise.frontends.python.blame import current_frame
from tilewise.frontends.python.membrane.control_flow import Site, control_flow_of
from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.scopes import Globals
from tilewise.frontends.python.membrane.script import Work, blanks
from tilewise.frontends.python.membrane.variables import OpaqueError, Summary, Variables, drop_dead
from tilewise.runtime.recording.loops.counters import FEWEST_ROUNDS, STEPS, Counter
from tilewise.runtime.recording.loops.loop_numbers import ORDERINGS
from tilewise.runtime.recording.loops.repeating import Repetition, Rounds
from tilewise.runtime.recording.loops.rounds import (
    NotRepeatedError,
    Round,
    is_late,
    operand_of,
    real_of,
)
from tilewise.runtime.recording.pending.operands import is_array, number_in

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

# A `while` on numbers may be short, and then fuses better unrolled.
_UNROLLED_ROUNDS_OF_WHILE = 3
# Element-wise rounds fuse into one pass. A body takes about this many of their steps.
_MOST_UNROLLED_STEPS, _STEPS_IN_A_BODY, _MOST_ROUNDS_IN_A_BODY = 480, 128, 16
# To record a round costs a credit, and more if it has new kernels. Spared rounds earn one.
_FIRST_CREDITS, _CREDITS_FOR_KERNELS, _ROUNDS_FOR_A_CREDIT = 10, 2, 8
_MOST_BODIES = 4
# On single numbers, only machine code is faster than the function itself.
_MOST_SCALAR_ROUNDS = 256
# In nanoseconds that its kernels save. To record the function takes a small part of this.
_LONG_LOOP = 20_000_000
# A body that no replay will run again pays for its machine code only after this many rounds.
_ROUNDS_FOR_AN_ENTRY = 2048


class _Loop:
    """One execution of a loop statement."""

    def __init__(
        self, recorder: "Recorder", frame: FrameType, offsets: range, counter: Counter | None
    ) -> None:
        self._recorder, self.frame, self.offsets, self.counter = recorder, frame, offsets, counter
        self._credits = _FIRST_CREDITS
        self._rounds = self._tapes = self._excuses = 0
        # Each site that has been passed, with the state at its latest visit.
        self._states: dict[Site, Summary] = {}
        self._checkpoint: Site | None = None
        self._is_chosen = False
        # The other sites that have been passed since the checkpoint.
        self._passed: set[Site] = set()
        self._places: list[int] = []
        self._round: Round | None = None
        # Each with the real values of what it is given.
        self._bodies: list[tuple[Rounds, tuple[Any, ...]]] = []
        # The outcomes of the test at the checkpoint after which the loop has gone on.
        self._staying: set[bool] = set()
        self._outcome: bool | None = None
        # How many rounds a body takes, and how many of those are still to be recorded.
        self._span = self._unrecorded = 1
        self._steps, self._breaks = recorder.ledger.deferred, recorder.ledger.breaks
        if counter and counter.rest < FEWEST_ROUNDS:
            self._give_up(None)

    @property
    def is_hopeful(self) -> bool:
        return self._credits > 0 or self._round is not None

    def end(self) -> None:
        dropped, self._round = self._round, None
        if dropped:
            dropped.drop()

    def _give_up(self, reason: str | None) -> None:
        self.end()
        self._credits = 0
        self._states.clear()
        self._bodies.clear()
        if self.counter:
            self.counter.reveal(self._recorder.script.outer is not None)
        if reason:
            self._recorder.ledger.note_loop(f"Unrolled, because {reason}: a loop")

    def visit(self, site: Site, operands: list[Any], test: Any) -> None:
        """`test(*operands)` decides the branch, if any. The operands are replaced as needed."""
        if not self.is_hopeful or not self._is_looked_at(site):
            return
        if not self._recorder.can_repeat:
            self._give_up(None)
        elif self._round and self._unrecorded > 1:
            self._unrecorded -= 1
        else:
            others = [operands, self.counter and self.counter.state]
            try:
                self._arrive(site, Variables(self.frame, site, others), operands, test)
            except OpaqueError as error:
                self._give_up(str(error))

    def _is_looked_at(self, site: Site) -> bool:
        """A checkpoint that not every round passes makes way for a site that they do."""
        if self._is_chosen and site in self._passed:
            self.end()
            self._states.clear()
            self._checkpoint, self._places, self._rounds = site, [], 1
        if site == self._checkpoint:
            self._passed.clear()
        else:
            self._passed.add(site)
        return site == self._checkpoint or not self._is_chosen

    def excuse(self) -> None:
        """An inner loop is still short, so this round can't stand for the later ones."""
        if self._round and self._excuses < FEWEST_ROUNDS:
            self._credits, self._excuses = (
                self._credits + 1 + _CREDITS_FOR_KERNELS,
                self._excuses + 1,
            )

    def _arrive(self, site: Site, variables: Variables, operands: list[Any], test: Any) -> None:
        earlier = self._states.get(site)
        tests_data = any(map(is_late, operands))
        if earlier is None and not self._is_chosen:
            # A round that ends with its test of data has no write to undo.
            self._checkpoint = site if tests_data else self._checkpoint or site
            if tests_data:  # The first round then tends to have the kernels of the body.
                self._recorder.arrays.settle_all()
            self._passed = {site} - {self._checkpoint}
        self._is_chosen |= earlier is not None
        if earlier is None or site != self._checkpoint:
            self._states[site] = variables.summary()
            return
        self._rounds += 1
        if self._rounds == 1 and self.counter and not operands and self._is_better_unrolled():
            self._give_up(None)
            return
        if self.counter or tests_data or self._rounds >= _UNROLLED_ROUNDS_OF_WHILE:
            try:
                self._advance(variables, earlier.changes(variables), operands, test)
            except NotRepeatedError as error:
                self._bodies.clear()
                if self._credits <= 0:
                    self._give_up(str(error))
                    return
        self._states[site] = variables.summary()

    def _is_better_unrolled(self) -> bool:
        """After the first round. If that was element-wise, a body is to take several."""
        assert self.counter
        ledger, stop = self._recorder.ledger, self.counter.state[1]
        steps = ledger.deferred - self._steps
        if ledger.breaks > self._breaks or self.counter.site.appended:
            return False
        self._span = max(min(_STEPS_IN_A_BODY // max(steps, 1), _MOST_ROUNDS_IN_A_BODY), 1)
        name = stop._tw.name if type(stop) is Proxy else None
        may_change = name is not None and name.varies and not name.is_constant
        return not may_change and steps * (self.counter.rest + 1) <= _MOST_UNROLLED_STEPS

    def _advance(
        self, variables: Variables, changes: set[int] | None, operands: list[Any], test: Any
    ) -> None:
        if self._outcome is not None:
            self._staying.add(self._outcome)
        self._outcome = None
        if changes is None or not changes.issubset(self._places):
            self._places = [] if changes is None else sorted(changes.union(self._places))
        tapes, self._tapes = self._tapes, len(self._recorder.ledger.tapes)
        self._credits -= _CREDITS_FOR_KERNELS * (self._rounds > 1 and self._tapes > tapes)
        if not self._round:
            self._bodies.clear()  # Nothing is known of what has happened since.
        else:
            if self._span > 1 and self.counter:
                self.counter.has_more()  # So the body for one round is needed at any count.
            recorded, self._round = self._round, None
            self._repeat(recorded, variables)
            if test is not None:
                self._outcome = _outcome(test, operands)
                if self._outcome not in self._staying:
                    return  # The loop is likely to end.
        if self.counter and not self.counter.rest:
            return
        if self._credits <= 0:
            raise NotRepeatedError("each of its rounds takes another path")
        self._credits -= 1
        if changes is None:
            raise NotRepeatedError("a container or a constant of its own changes in each round")
        if self.counter and self.counter.rest <= self._span:
            self._span = 1
        self._round, self._unrecorded = Round(self._recorder, variables, self._places), self._span
        if test is not None:
            self._outcome = _outcome(test, operands)

    def _repeat(self, recorded: Round, variables: Variables) -> None:
        """Run the rounds that the bodies hold for, and write that into the script."""
        recorder = self._recorder
        body, values = recorded.finish(variables)
        rounds = Rounds(
            body, 0 if recorder.script.is_open or recorded.is_scalar else _ROUNDS_FOR_AN_ENTRY
        )
        # Each body fills its own lists, in an order that only one alone can keep.
        earlier = self._bodies[1 - _MOST_BODIES :]
        earlier = [] if body.noted or any(one.body.noted for one, _ in earlier) else earlier
        self._bodies = [*earlier, (rounds, values)]
        repetition = Repetition([one for one, _ in self._bodies])
        ends = [variables.leaves[n] for n in recorded.places]
        state, origins = list(map(real_of, ends)), list(body.moves)
        given = [value for _, values in self._bodies for value in values]
        count, items = 0, list(map(real_of, recorded.items))
        try:
            count = repetition.run(state, origins, given, items)
        except BaseException:
            recorder.script.close("it was interrupted")
            raise
        finally:  # After Ctrl-C too, the variables are those at the start of a round.
            *names, noted = self._write(repetition, recorded, origins, count + 1)
            recorded.extend_lists(variables, items, noted)
            variables.assign(recorded.last_state(ends, state, origins, names))
        self._credits += count // _ROUNDS_FOR_A_CREDIT
        cause = rounds.obstacle or "it has run too few rounds to pay for machine code"
        how = "in machine code" if rounds.is_native else f"by a script, because {cause}"
        slow_rounds = count - repetition.native_rounds
        saved = 0 if recorded.is_scalar and slow_rounds > count // 2 else recorded.saved
        recorder.ledger.note_repeated(count, saved, recorded.uses)
        if recorded.is_scalar and slow_rounds > max(count // 2, _MOST_SCALAR_ROUNDS):
            recorder.give_up("it takes many steps on few elements each")
        if count:
            recorder.ledger.note_loop(f"Repeated {how}: a loop")

    def _write(
        self, repetition: Repetition, recorded: Round, origins: list[int | None], count: int
    ) -> list[Any]:
        """The loop's lines, which take in the recorded round too.

        Returns the names of the last state, and that of all the items for its lists.
        """
        script, state = self._recorder.script, list(map(operand_of, recorded.originals))

        def line(function: Any, operands: list[Any], work: Work, is_guarded: bool) -> list[Any]:
            template = f"{{0}}({blanks(len(operands), 1)})"
            *names, found, rounds = script.steps(
                len(state) + 3, template, function, *operands, work=work
            )
            if is_guarded:
                script.guard_placement("{0} == {1}", found, origins)
            if is_guarded and recorded.items:
                script.guard_placement("{0} == {1}", rounds, count)
            return names

        counting = repetition.counting()
        numbers = [None if is_array(one) else operand_of(one) for one in recorded.originals]
        # A replay that has guessed such an end wrongly would have run the whole loop in vain.
        is_uncertain = recorded.items or any(origin is not None for origin in origins)
        if is_uncertain and not (counting or script.outer) and count * recorded.saved > _LONG_LOOP:
            script.close("what its loop leaves behind depends on when the data ends that")
        counted = counting and line(counting, [*numbers, *counting.given], Work.NONE, True)
        names = line(repetition, [*state, *repetition.given], repetition.work, not counted)
        for place, number in enumerate(numbers):
            names[place] = counted[place] if counted and number is not None else names[place]
        return names


def _outcome(test: Any, operands: list[Any]) -> bool:
    return bool(test(*map(real_of, operands)))


class Loops:
    """Those of one run that have not ended, from the outermost."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._running: list[_Loop] = []

    def stand_in(self, built_in: Any) -> Callable[..., Any] | None:
        """For a built-in, if it is to give the iterator of the `for` statement at hand."""
        frame = current_frame(Globals)
        site = frame and control_flow_of(frame.f_code).heads.get(frame.f_lasti)
        return partial(self._iterator, site, built_in) if site and built_in in STEPS else None

    def _iterator(self, site: Site, built_in: Any, /, *arguments: Any, **named: Any) -> Any:
        steps = not named and self._recorder.can_repeat and STEPS[built_in](*arguments)
        if steps:
            return Counter(self, site, steps).iterator()
        return None if built_in is iter else built_in(*arguments, **named)

    def is_within(self) -> bool:
        """Whether the function is at a line of a loop."""
        frame = current_frame(Globals)
        return frame is not None and frame.f_lasti in control_flow_of(frame.f_code).live

    def at_head(self, counter: Counter, frame: FrameType) -> None:
        loop = next((loop for loop in self._running if loop.counter is counter), None)
        if loop is None:
            self.prune(counter.site.loop)
            for outer in self._running if counter.rest < FEWEST_ROUNDS and counter.moves else ():
                outer.excuse()
            self._running.append(loop := _Loop(self._recorder, frame, counter.site.loop, counter))
        self._end_within(loop)
        loop.visit(counter.site, [], None)

    def at_test(self, test: Any, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        """Before `bool`, or a comparison of numbers. Returns the operands to go on with."""
        frame = current_frame(Globals)
        site = frame and control_flow_of(frame.f_code).tests.get(frame.f_lasti)
        if not (
            frame and site and self._recorder.can_repeat and _is_own_test(site, test, operands)
        ):
            return operands
        self.prune()
        own = {loop.offsets: loop for loop in self._running if loop.frame is frame}
        # Any other iterator may have moved on unseen.
        if site.statement is not None and site.statement not in own:
            return operands
        if (loop := own.get(site.loop)) is None:
            self._running.append(loop := _Loop(self._recorder, frame, site.loop, None))
        self._end_within(loop)
        given = list(operands)
        loop.visit(site, given, test)
        return tuple(given)

    def drop_dead(self) -> list[Proxy]:
        """Before all pending arrays are stored. Returns proxies that nothing will use again."""
        frames = {loop.frame for loop in self._running if loop.is_hopeful}
        return [proxy for frame in frames for proxy in drop_dead(frame, is_array)]

    def leave(self, counter: Counter) -> None:
        if self._running and self._running[-1].counter is counter:
            self._running.pop().end()

    def prune(self, restarted: range | None = None) -> None:
        """End the loops that the function has left, or is about to start again."""
        if not self._running:
            return
        frame = current_frame(Globals)
        stack, caller = set(), frame
        while caller:
            stack.add(caller)
            caller = caller.f_back
        for place, loop in enumerate(self._running):
            is_inside = loop.frame in stack and loop.frame.f_lasti in loop.offsets
            is_inside &= not (loop.counter and loop.counter.is_left)
            if not is_inside or (
                loop.frame is frame and restarted and loop.offsets.start in restarted
            ):
                while len(self._running) > place:
                    self._running.pop().end()

    def _end_within(self, loop: _Loop) -> None:
        while self._running[-1] is not loop:
            self._running.pop().end()


def _is_own_test(site: Site, test: Any, operands: tuple[Any, ...]) -> bool:
    """Whether it is the site's, and not one that Python makes of the items of tuples."""
    if test is not bool:
        return site.is_comparison and all(number_in(one) is not None for one in operands)
    node = operands[0]._tw.node
    is_ordering = node.operation is not None and node.operation.function in ORDERINGS
    return (is_ordering or not site.is_comparison) and all(size == 1 for size in node.typed.shape)
