"""The results of the sweeps, kept in sweeps.jsonl: one line for each op, dtype and precision."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from tilewise._files import write_file
from tilewise.ops.registry import OPS
from tilewise.verify.cases import Case, select_cases
from tilewise.verify.measure import Result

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


def recorded_cases(names: Sequence[str] = ()) -> list[Case]:
    """Every op in its usual dtypes, and those that approximate in float64 too."""
    approximate = [name for name in names or sorted(OPS) if name in OPS and OPS[name].precise]
    return [*select_cases(names), *(select_cases(approximate, "float64") if approximate else ())]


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
