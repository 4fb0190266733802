"""The metrics that a user asks for."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import onnx_ir as ir

from tilewise._errors import BadTypeError, BadValueError
from tilewise.npu.graph.values import numeric_outputs

DEFAULT_LEAST = {"top1": 0.95, "threshold": 0.9, "cosine": 0.99, "snr": 15.0}

# Takes the original's outputs and the quantized model's, each by name, for all samples.
MetricFunction: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], float]
_One: TypeAlias = str | tuple[MetricFunction, float]
MetricLike: TypeAlias = _One | Iterable[_One] | Mapping[str, str] | None


@dataclass(frozen=True)
class MetricRequest:
    """With no `output`, it is for each one that has no metric of its own."""

    kind: str
    least: float
    output: str | None = None
    function: MetricFunction | None = None

    def __str__(self) -> str:
        return f"{f'{self.output}=' if self.output else ''}{self.kind}:{self.least:g}"


def read_metrics(given: MetricLike) -> tuple[MetricRequest, ...]:
    items: Any = given
    if isinstance(given, Mapping):
        items = [f"{output}={kind}" for output, kind in given.items()]
    elif given is None:
        items = []
    elif isinstance(given, str) or _has_function(given) or not isinstance(given, Iterable):
        items = [given]
    return tuple(_parse(item) if isinstance(item, str) else _own(item) for item in items)


def check_outputs(model: ir.Model, requests: Iterable[MetricRequest]) -> None:
    names = [str(value.name) for value in numeric_outputs(model)]
    for request in requests:
        if request.output is not None and request.output not in names:
            raise BadValueError(
                f"--metric names '{request.output}', which is not an output that holds numbers. "
                f"Choose from: {', '.join(names)}."
            )


def _has_function(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and callable(item[0])


def _own(item: Any) -> MetricRequest:
    if not (_has_function(item) and isinstance(item[1], Real) and not math.isnan(item[1])):
        raise BadTypeError(
            f"metric holds {item!r:.60}. Give '[OUTPUT=]KIND[:LEAST]', where KIND is one of "
            f"{', '.join(DEFAULT_LEAST)}, or a pair of a function and its least value."
        )
    function, least = item
    return MetricRequest(getattr(function, "__name__", "function"), float(least), None, function)


def _parse(text: str) -> MetricRequest:
    output, equals, rest = text.rpartition("=")
    kind, colon, number = rest.strip().lower().partition(":")
    if kind not in DEFAULT_LEAST:
        raise BadValueError(
            f"--metric {text} names the unknown metric '{kind}'. Choose from "
            f"{', '.join(DEFAULT_LEAST)}, and write: --metric [OUTPUT=]KIND[:LEAST]"
        )
    try:
        least = float(number) if colon else DEFAULT_LEAST[kind]
    except ValueError:
        least = math.nan
    if not (least < math.inf if kind == "snr" else -(kind == "cosine") <= least <= 1):
        wanted = "decibels" if kind == "snr" else "a fraction, at most 1"
        raise BadValueError(
            f"--metric {text} has a least value of '{number}'. Give {wanted}, such as "
            f"{kind}:{DEFAULT_LEAST[kind]:g}."
        )
    return MetricRequest(kind, least, output if equals else None)
