"""Measuring a case: its inputs are cut into parts, which worker processes may share."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from tilewise._errors import TilewiseError
from tilewise.ir.dtypes import FLOAT64, Array
from tilewise.ops.registry import Precision
from tilewise.runtime.cpu.threads import set_num_threads
from tilewise.verify import rows, samples, sweep
from tilewise.verify.boundaries import landmarks
from tilewise.verify.cases import Case
from tilewise.verify.judge import Tally, judge, reference_for
from tilewise.verify.screen import ROW

# (what is being measured, parts done, parts in all)
Progress: TypeAlias = Callable[[str, int, int], None]
_Part: TypeAlias = Callable[[Case], dict[Precision, Tally]]

# Random inputs by the op's arity. The reference of fma works on one input at a time.
_QUICK_COUNTS = {1: 2**19, 2: 2**19, 3: 2**14}
_THOROUGH_COUNTS = {1: 10**8, 2: 10**8, 3: 2**20}
# Narrow types have few values, so fewer pairs go as far.
_NARROW_SHARE = 10
# Beside its rows, a float64 approximation gets this many inputs that are each drawn alone.
_SINGLE_DOUBLES = 2**21
_BATCH = 2**14
_BATCHES_IN_A_PART = 128


@dataclass(frozen=True)
class Result:
    op: str
    dtype: str
    precision: Precision
    inputs: int
    # Whether those were all the inputs there are. Otherwise they are a sample.
    exhaustive: bool
    max_ulp: float
    bound: float
    failures: int
    worst_input: tuple[float, ...]
    fingerprint: str

    @property
    def ok(self) -> bool:
        return self.failures == 0

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity or NaN, so the worst input is also given as text."""
        worst = self.worst_input
        return vars(self) | {
            "ok": self.ok,
            "worst_input": worst[0] if len(worst) == 1 else list(worst),
            "worst_input_text": ", ".join(map(repr, worst)),
        }


@contextmanager
def worker_pool(count: int) -> Iterator[Executor | None]:
    """Processes, not threads: a sweep's many short NumPy calls would queue for the GIL."""
    if count == 1:
        yield None
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    set_num_threads(1)


def measure(
    case: Case,
    *,
    thorough: bool = False,
    pool: Executor | None = None,
    progress: Progress | None = None,
) -> list[Result]:
    """One result for each precision. `thorough` takes every input where that can be done."""
    stand_ins = {precision: case.stand_in(precision) for precision in case.precisions}
    distinct = replace(case, precisions=tuple(dict.fromkeys(stand_ins.values())))
    parts = _parts(case, thorough)
    do_part = partial(_do_part, distinct, _fingerprints(distinct))

    totals = dict.fromkeys(distinct.precisions, Tally())
    for done, tallies in enumerate((pool.map if pool else map)(do_part, parts), 1):
        totals = {precision: totals[precision].plus(tally) for precision, tally in tallies.items()}
        if progress:
            progress(f"{case.name} {case.dtype.name}", done, len(parts))

    results = []
    for precision, stand_in in stand_ins.items():
        tally = totals[stand_in]
        bound = case.op.bound(case.result_dtype, precision)
        if tally.failures and bound != case.op.bound(case.result_dtype, stand_in):
            alone = replace(case, precisions=(precision,))
            results += measure(alone, thorough=thorough, pool=pool, progress=progress)
            continue
        results.append(
            Result(
                op=case.name,
                dtype=case.dtype.name,
                precision=precision,
                exhaustive=case.op.arity == 1 and tally.inputs == 256**case.dtype.itemsize,
                bound=bound,
                fingerprint=case.fingerprint(precision),
                **tally._asdict(),
            )
        )
    return results


def check_inputs(case: Case, inputs: Sequence[Array]) -> dict[Precision, Tally]:
    """Run and judge these inputs at each of the case's precisions."""
    reference = reference_for(case, inputs)
    return {
        precision: judge(case, precision, inputs, case.run(precision, inputs), reference)
        for precision in case.precisions
    }


def _fingerprints(case: Case) -> list[str]:
    return [case.fingerprint(precision) for precision in case.precisions]


def _do_part(case: Case, fingerprints: list[str], part: _Part) -> dict[Precision, Tally]:
    if _fingerprints(case) != fingerprints:
        raise TilewiseError(f"The source of {case.name} changed while this ran. Run it again.")
    return part(case)


def _parts(case: Case, thorough: bool) -> list[_Part]:
    arity, width = case.op.arity, case.dtype.itemsize
    if arity == 1 and width <= 2:
        return [_check_every_value]
    if arity == 1 and width == 4 and thorough:
        return [partial(sweep.sweep_part, part=part) for part in range(sweep.PARTS)]

    count = (_THOROUGH_COUNTS if thorough else _QUICK_COUNTS)[arity]
    if thorough and width <= 2:
        count //= _NARROW_SHARE
    in_rows: list[_Part] = []
    if thorough and case.dtype == FLOAT64 and case.op.precise:
        batches = range(math.ceil(count / (rows.ROWS * ROW)))
        in_rows, count = [partial(_check_rows, seed=seed) for seed in batches], _SINGLE_DOUBLES
    size = min(_BATCH, count // samples.PAIR_FAMILIES)
    seeds = range(math.ceil(count / size))
    random = [
        partial(_check_random, seeds=seeds[first : first + _BATCHES_IN_A_PART], size=size)
        for first in seeds[::_BATCHES_IN_A_PART]
    ]
    return [_check_structured, *random, *in_rows]


def _check_every_value(case: Case) -> dict[Precision, Tally]:
    return check_inputs(case, [samples.every_value(case.dtype)])


def _check_structured(case: Case) -> dict[Precision, Tally]:
    return check_inputs(case, samples.structured_inputs(case))


def _check_rows(case: Case, seed: int) -> dict[Precision, Tally]:
    return rows.check_rows(case, rows.random_rows(case, seed))


def _check_random(case: Case, seeds: range, size: int) -> dict[Precision, Tally]:
    totals = dict.fromkeys(case.precisions, Tally())
    for seed in seeds:
        inputs = samples.random_inputs(case.dtype, case.op.arity, seed, size, landmarks(case))
        tallies = check_inputs(case, inputs)
        totals = {precision: totals[precision].plus(tally) for precision, tally in tallies.items()}
    return totals
