"""The way that each call takes: a replay, a recording, or the plain function."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.frontends.python.blame import blame, warn_user
from tilewise.frontends.python.constants import Kind, kind_of
from tilewise.frontends.python.membrane.crossing import Abandoned
from tilewise.frontends.python.membrane.scopes import contents
from tilewise.frontends.python.membrane.script import ARGUMENTS, OUT, Line, Script, Work
from tilewise.frontends.python.tracer import Keywords, Options
from tilewise.frontends.python.wrapper import MISS, Inlined
from tilewise.ops.registry import DEFAULT_PRECISION
from tilewise.runtime.arguments import frameworks
from tilewise.runtime.cache import CallCache
from tilewise.runtime.cpu.call import Entry
from tilewise.runtime.recording.caches import keep
from tilewise.runtime.recording.calls.new_sizes import GeneralReplays
from tilewise.runtime.recording.calls.replays import Replay, count_tests, plain_replay, whole_replay
from tilewise.runtime.recording.calls.results import fill, finish
from tilewise.runtime.recording.calls.ways import Backoff, Run, choose_way, explanation, is_needless
from tilewise.runtime.recording.copying import copied, without_data
from tilewise.runtime.recording.float_errors import (
    SETTINGS_GUARD,
    current_settings,
    raises_float_errors,
)
from tilewise.runtime.recording.libraries import installed
from tilewise.runtime.recording.pending.ledger import Ledger
from tilewise.runtime.recording.pending.segments import Segments
from tilewise.runtime.recording.pending.sizes import SizeHistory
from tilewise.runtime.recording.recorder import Recorder

_logger = logging.getLogger("tilewise")

_MOST_KEYS, _MOST_EXAMPLES = 256, 128
# For one key. A script that tests data does work before it misses, so there are fewer of those.
_MOST_SCRIPTS, _MOST_TESTING_SCRIPTS, _MOST_TESTS_TO_RETRY = 32, 2, 2
_CONSTANTS = (str, bool, type(None))


class Shared:
    """What the calls of one kernel have in common, whatever their keywords."""

    def __init__(self, function: Callable[..., Any], options: Options, title: str) -> None:
        self.function, self.options, self.title = function, options, title
        self.segments = Segments(options.precision or DEFAULT_PRECISION)
        # A call of each kind, with no data. A pickle is made for those.
        self.examples: dict[int, tuple[Keywords, tuple[Any, ...]]] = {}
        self.general: dict[Keywords, GeneralReplays] = {}
        self.needs_warning = True

    def calls(self) -> Iterator[tuple[Keywords, tuple[Any, ...]]]:
        yield from list(self.examples.values())
        for keywords, replays in list(self.general.items()):
            yield from ((keywords, arguments) for arguments in replays.examples())


class _Ways:
    """For one key."""

    def __init__(self) -> None:
        self.replays: list[Replay] = []
        self.scripts = self.testing_scripts = 0


def miss(arguments: tuple[Any, ...], out: Any) -> Any:
    return MISS


def _encloses_array(argument: Any) -> bool:
    cells = argument.__closure__ or () if type(argument) is FunctionType else ()
    return any(isinstance(contents(cell), np.ndarray) for cell in cells)


def key_of(arguments: Sequence[Any], out: Any) -> tuple[Any, ...]:
    key: list[Any] = [out is None]
    for argument in arguments:
        kind = type(argument)
        if kind is np.ndarray:
            key.append((argument.dtype, argument.strides, argument.shape))
        elif kind in _CONSTANTS:
            key.append(argument)
        elif kind is not float and kind is not int and (library := installed.library_of(kind)):
            key.append(library.key(argument))
        else:
            key.append(kind)
    return tuple(key)


class Caller:
    """For one set of keywords, whose values are the last arguments."""

    def __init__(self, shared: Shared, keywords: Keywords, symbolic: Callable[..., Any]) -> None:
        self._shared, self._keywords, self._symbolic = shared, keywords, symbolic
        self._ways: dict[Hashable, _Ways] = {}
        # These are tried before anything else, in this order.
        self._guarded = CallCache()
        self.entries, self.attempt = self._guarded.recent, self._guarded.attempt
        self.latest: Replay = miss
        self._general = shared.general.setdefault(keywords, GeneralReplays())
        self._backoff = Backoff()

    def call(self, arguments: tuple[Any, ...], out: Any) -> Any:
        """Once `latest` has missed."""
        tried = self.latest
        if not self._shared.options.labels:
            given, arguments = arguments, installed.without_labels(arguments)
            tried = tried if arguments is given else miss
        key = key_of(arguments, out)
        ways = self._ways.get(key)
        if ways is not None:
            for replay in ways.replays:
                if replay is not tried and (results := replay(arguments, out)) is not MISS:
                    self.latest = replay
                    return results
        elif None in key and self._is_symbolic(arguments):
            return self._symbolic(arguments, out)
        results, is_frequent = self._general.call(key, arguments, out)
        if results is not MISS:
            return results
        if not is_frequent and self._backoff.rests(arguments):
            return self.call_plainly(arguments, out)
        if ways is None:
            keep(self._ways, key, ways := _Ways(), _MOST_KEYS)
        return self._record(ways, arguments, out, None if is_frequent else self._general.history)

    @staticmethod
    def _is_symbolic(arguments: Sequence[Any]) -> bool:
        libraries = [(installed.library_of(type(argument)), argument) for argument in arguments]
        return any(library and library.key(argument) is None for library, argument in libraries)

    def call_plainly(self, arguments: tuple[Any, ...], out: Any) -> Any:
        shared = self._shared
        if not shared.options.inplace:
            arguments = copied(arguments)
        if self._keywords:
            count = len(arguments) - len(self._keywords)
            named = dict(zip(self._keywords, arguments[count:], strict=True))
            results = shared.function(*arguments[:count], **named)
        else:
            results = shared.function(*arguments)
        return results if out is None else fill(results, out)

    def explain(self, arguments: tuple[Any, ...]) -> str:
        if not self._shared.options.labels:
            arguments = installed.without_labels(arguments)
        if self._is_symbolic(arguments):
            self._symbolic(arguments, None)
            return f"{self._shared.title} is all fused, and traced at each call: a size is unknown."
        run = self.run(arguments, None, True, Ledger(True, True), None)
        if error := run.raised:
            if arrays := _as_arrays(arguments):
                return self.explain(arrays)
            raise error
        return explanation(self._shared.title, run, *choose_way(run))

    def _record(
        self, ways: _Ways, arguments: tuple[Any, ...], out: Any, history: SizeHistory | None
    ) -> Any:
        shared = self._shared
        is_new = ways.scripts < _MOST_SCRIPTS and ways.testing_scripts < _MOST_TESTING_SCRIPTS
        is_logged = is_new and _logger.isEnabledFor(logging.INFO)
        run = self.run(arguments, out, is_new, Ledger(shared.needs_warning, is_logged), history)
        recorder = run.recorder
        if error := run.raised:
            return self._after_error(run, error, arguments, out)
        way, reason = choose_way(run)
        # An error says nothing about later calls, so it comes before the way is chosen for them.
        results = self.call_plainly(arguments, out) if run.abandoned else run.result
        # Odd data, such as a NaN, must not cost the usual data its replay.
        has_usual_way = ways.testing_scripts > 0 or self._general.test_data
        is_odd = way != "replay" and recorder.ledger.has_tests and has_usual_way
        left_script = is_new and not (is_odd or (way == "plain" and recorder.libraries))
        self._backoff.note(arguments, is_needless(run, way, is_new), left_script)
        if is_new and not is_odd:
            self._adopt(ways, run, way, arguments, out is not None)
        elif ways.testing_scripts >= _MOST_TESTING_SCRIPTS and not is_odd:
            ways.replays = []  # Each does work before it misses.
            self._general.drop_testing()
        # Later calls will have NumPy's bits, so this one gets them too if it still can.
        is_final = run.abandoned or recorder.ledger.is_exact or recorder.has_effects
        if way == "plain" and not is_final:
            results = self.call_plainly(arguments, out)
        self._tell(run, way, reason)
        return results

    def _adopt(
        self, ways: _Ways, run: Run, way: str, arguments: tuple[Any, ...], has_out: bool
    ) -> None:
        script, shared = run.recorder.script, self._shared

        def adopt(replay: Replay | Entry) -> None:
            if isinstance(replay, Entry):
                self._guarded.promote(replay)
                self.attempt, self.entries = self._guarded.attempt, self._guarded.recent
            else:
                ways.replays, self.latest = [replay, *ways.replays], replay

        sizes, example = run.recorder.sizes, without_data(arguments)
        if way == "replay":
            tests = count_tests(script)
            replay = whole_replay(script, run.name, None if sizes.are_general else adopt)
            if sizes.are_general and tests <= _MOST_TESTS_TO_RETRY:
                self._general.add(replay, tests > 0, example)
            else:
                adopt(replay)
            # A script keeps the functions that it was given alive.
            ways.scripts += _MOST_SCRIPTS // 2 if any(map(_encloses_array, arguments)) else 1
            ways.testing_scripts += (tests > 0) + (tests > _MOST_TESTS_TO_RETRY)
        elif way == "plain" and not run.recorder.libraries:
            call = Line("{0}({1}, {2})", (self.call_plainly, ARGUMENTS, OUT))
            if shared.options.inplace and not (self._keywords or has_out):
                call = Line("{0}(*{1})", (shared.function, ARGUMENTS))
            adopt(plain_replay(script, sizes, call, run.argument_lines))
            ways.scripts += _MOST_SCRIPTS // 2
        elif not run.recorder.libraries or run.recorder.has_effects:
            ways.scripts += _MOST_SCRIPTS // 2
        entry = self._keywords, example
        keep(shared.examples, id(entry), entry, _MOST_EXAMPLES)

    def _tell(self, run: Run, way: str, reason: str | None) -> None:
        shared, ledger = self._shared, run.recorder.ledger
        if ledger.notes is not None:
            _logger.info("%s", explanation(shared.title, run, way, reason))
        if not shared.needs_warning:
            return
        cause = run.abandoned.reason if run.abandoned else ledger.obstacle
        if ledger.has_math and not run.abandoned:
            shared.needs_warning = False
        elif cause:
            shared.needs_warning = False
            warn_user(f"Nothing of {shared.title} can be fused, so it is no faster: {cause}.")

    def _after_error(self, run: Run, error: Exception, arguments: tuple[Any, ...], out: Any) -> Any:
        """The plain function has the last word, unless it is too late or it may not run."""
        recorder = run.recorder
        if recorder.has_effects:
            raise error
        try:
            if run.abandoned or recorder.must_fuse or recorder.has_foreign_arrays:
                raise error
            return self.call_plainly(arguments, out)
        except (TypeError, AttributeError, UnsupportedError):
            # Code for arrays also takes lists of numbers, on which it would fail as it is.
            arrays = _as_arrays(arguments)
            if arrays is None:
                raise
            try:
                return self.call(arrays, out)
            except Exception:
                pass
            raise

    def run(
        self,
        arguments: tuple[Any, ...],
        out: Any,
        writes_script: bool,
        ledger: Ledger,
        history: SizeHistory | None,
    ) -> Run:
        shared = self._shared
        recorder = Recorder(shared.options, shared.segments, Script(writes_script), ledger, history)
        run = Run(recorder, 0)
        try:
            try:
                given = self._wrapped(recorder, arguments, out)
                run = Run(recorder, len(recorder.script.early))
                count = len(given) - len(self._keywords)
                inlined = Inlined(shared.function, None, shared.options.inplace)
                named = dict(zip(self._keywords, given[count:], strict=True))
                result = recorder.enter_kernel(inlined, tuple(given[:count]), named)
                if recorder.failure:
                    raise recorder.failure
                del given, named
                return run._replace(**finish(recorder, result, out))
            except BaseException as error:
                if recorder.failure:
                    raise recorder.failure from None
                # What the function did before the error stays done.
                if recorder.arrays.written:
                    recorder.arrays.commit()
                recorder.synchronize()
                if recorder.has_effects or recorder.must_fuse or recorder.libraries:
                    recorder.escape(error)
                if not isinstance(error, Exception):
                    raise
                return run._replace(error=error)
        except Abandoned as abandoned:
            if abandoned is not recorder.failure:
                raise
            if abandoned.error:
                blame(abandoned.error.with_traceback(abandoned.__traceback__))
            return run._replace(abandoned=abandoned)
        finally:
            recorder.close()

    def _wrapped(self, recorder: Recorder, arguments: tuple[Any, ...], out: Any) -> list[Any]:
        script = recorder.script
        script.guard("{0} is None" if out is None else "{0} is not None", OUT)
        settings, raises = current_settings(), raises_float_errors()
        script.require(SETTINGS_GUARD, current_settings, settings, raises_float_errors, raises)
        if not arguments:
            script.guard("not {0}", ARGUMENTS)
            return []
        names = script.steps(len(arguments), "{0}", ARGUMENTS, work=Work.NONE)
        return list(map(recorder.wrap_argument, arguments, names))


def _as_arrays(arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """None if there is nothing to convert."""

    def converted(argument: Any) -> Any:
        kind = type(argument)
        is_plain = kind_of(argument) in (Kind.SEQUENCE, Kind.ARRAY) and not hasattr(
            kind, "__array_ufunc__"
        )
        if not is_plain or hasattr(kind, "__torch_function__") or isinstance(argument, np.generic):
            return argument
        try:
            return frameworks.as_array(argument)
        except TilewiseError:
            return argument

    arrays = tuple(map(converted, arguments))
    return None if all(new is old for new, old in zip(arrays, arguments, strict=True)) else arrays
