"""Sweep each op whose algorithm has changed since its last sweep, and record the results.

    python -m tools.sweep [OP ...] [--dtype D] [--workers N] [--again] [--list]

Results are saved after each op and dtype, so a run that is stopped carries on where it was.
The tables of docs/accuracy.md are written anew at the end.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tilewise._errors import TilewiseError
from tilewise.runtime.cpu.threads import get_num_threads, set_num_threads
from tilewise.verify.cases import Case, select_cases
from tilewise.verify.measure import Result, measure, worker_pool
from tools.accuracy_tables import update_page
from tools.sweep_record import RECORD, add_to_record, read_record, recorded_cases, stale_cases


def _describe(result: Result) -> str:
    verdict = "ok" if result.ok else f"{result.failures:,} FAILED"
    worst = ", ".join(map(repr, result.worst_input))
    name = f"{result.op} {result.dtype} {result.precision}"
    return f"{name:32} {result.max_ulp:9.6f} ULP at {worst}: {verdict}"


def main(arguments: Sequence[str] | None = None, cpus: int = 1) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    parser.add_argument(
        "--dtype", help="default: every float type, or the integers of a bitwise op"
    )
    parser.add_argument("--workers", type=int, default=cpus, help="processes")
    parser.add_argument("--again", action="store_true", help="sweep unchanged ops too")
    parser.add_argument("--list", action="store_true", help="only list what is stale or failed")
    parser.add_argument("--record", type=Path, default=RECORD, help="the results file")
    options = parser.parse_args(arguments)
    if options.workers < 1:
        parser.error("--workers must be at least 1.")
    try:
        cases = (
            select_cases(options.ops, options.dtype)
            if options.dtype
            else recorded_cases(options.ops)
        )
    except TilewiseError as error:
        parser.error(str(error))
    stale = cases if options.again else stale_cases(cases, read_record(options.record))

    if options.list:
        for case in stale:
            print("stale:", case.name, case.dtype.name, *case.precisions)
    else:
        _sweep(stale, options.workers, options.record)
        if options.record == RECORD:
            update_page()

    names = {case.name for case in cases}
    failed = [it for it in read_record(options.record).values() if it.op in names and not it.ok]
    for result in failed:
        print("on record:", _describe(result))
    return int(bool(failed or (options.list and stale)))


def _sweep(cases: Sequence[Case], workers: int, record: Path) -> None:
    with worker_pool(workers) as pool:
        for number, case in enumerate(cases, 1):
            started = time.perf_counter()
            results = measure(case, thorough=True, pool=pool)
            add_to_record(results, record)
            print(*map(_describe, results), sep="\n")
            print(f"  {number} of {len(cases)}, {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    available = get_num_threads()
    set_num_threads(1)  # The workers are the only parallelism.
    sys.exit(main(cpus=available))
