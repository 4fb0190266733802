"""Sweep each op whose algorithm has changed since its last sweep, and record the results.

    python -m tools.sweep [OP ...] [--workers N] [--again] [--list]

Results are saved after each op and dtype, so a run that is stopped carries on where it was.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from tilewise._errors import TilewiseError
from tilewise._files import write_file
from tilewise.ops.registry import OPS
from tilewise.runtime.threads import get_num_threads
from tilewise.verify.cases import Case, select_cases
from tilewise.verify.measure import Result, measure, worker_pool

RECORD = Path(__file__).with_name("sweeps.jsonl")

# By op, dtype and precision.
Record: TypeAlias = dict[tuple[str, str, str], Result]


def read_record(path: Path = RECORD) -> Record:
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    results = []
    for row in map(json.loads, lines):
        is_whole = "int" in row["dtype"]
        row["worst_input"] = tuple(map(int if is_whole else float.fromhex, row["worst_input"]))
        results.append(Result(**row))
    return _keyed(results)


def _keyed(results: Iterable[Result]) -> Record:
    return {(result.op, result.dtype, result.precision): result for result in results}


def add_to_record(results: Iterable[Result], path: Path = RECORD) -> None:
    lines = []
    for _, result in sorted((read_record(path) | _keyed(results)).items()):
        if result.op in OPS:
            worst = [it.hex() if isinstance(it, float) else it for it in result.worst_input]
            lines.append(json.dumps(vars(result) | {"worst_input": worst}) + "\n")
    write_file(path, "".join(lines))


def stale_cases(cases: Iterable[Case], record: Record) -> list[Case]:
    """The cases, cut down to the precisions whose present code has not been swept."""
    stale = []
    for case in cases:
        precisions = []
        for precision in case.precisions:
            result = record.get((case.name, case.dtype.name, precision))
            if result is None or result.fingerprint != case.fingerprint(precision):
                precisions.append(precision)
        if precisions:
            stale.append(replace(case, precisions=tuple(precisions)))
    return stale


def _describe(result: Result) -> str:
    verdict = "ok" if result.ok else f"{result.failures:,} FAILED"
    worst = ", ".join(map(repr, result.worst_input))
    name = f"{result.op} {result.dtype} {result.precision}"
    return f"{name:32} {result.max_ulp:9.6f} ULP at {worst}: {verdict}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ops", nargs="*", metavar="OP", help="default: every op")
    parser.add_argument("--workers", type=int, default=get_num_threads(), help="processes")
    parser.add_argument("--again", action="store_true", help="sweep unchanged ops too")
    parser.add_argument("--list", action="store_true", help="only list what is stale or failed")
    parser.add_argument("--record", type=Path, default=RECORD, help="the results file")
    options = parser.parse_args(arguments)
    try:
        cases = select_cases(options.ops)
    except TilewiseError as error:
        parser.error(str(error))
    stale = cases if options.again else stale_cases(cases, read_record(options.record))

    if options.list:
        for case in stale:
            print("stale:", case.name, case.dtype.name, *case.precisions)
    else:
        _sweep(stale, options.workers, options.record)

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
    sys.exit(main())
