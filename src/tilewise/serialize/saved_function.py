"""The function of a restored kernel, which replays the saved graphs and recordings."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError
from tilewise._forking import imported
from tilewise.frontends.python.constants import split
from tilewise.frontends.python.tracer import Tracer
from tilewise.frontends.python.untyped import Recording, play
from tilewise.frontends.python.updates import NOTHING, Updates, applied
from tilewise.frontends.python.wrapper import CAPTURED
from tilewise.ir.dtypes import Array
from tilewise.ops.traced import Traced, as_traced, inline, recorder_of
from tilewise.serialize.constants import (
    decode_specialization,
    function_at,
    key_text,
)
from tilewise.serialize.encoding import (
    CallPattern,
    decode_array,
    decode_graph,
    pattern_of,
    usual_pattern,
)


class SavedFunction:
    """Stands in for the function of a kernel that was saved."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.saved = saved
        self.__name__ = saved["name"]
        arrays = map(decode_array, saved.get("captured", ()))
        self.captured = {f"{CAPTURED}{place}": array for place, array in enumerate(arrays)}

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        given, pattern = [*positional, *named.values()], CallPattern(len(positional), tuple(named))
        for variant in reversed(self.saved.get("variants", ())):
            values = _values_for(variant, pattern.keywords, given)
            if values is not None and (
                results := _run(variant, (), CallPattern(len(values), ()), values)
            ):
                return results[0]
        if all(isinstance(argument, Traced | int | float | np.number) for argument in given):
            values = list(map(as_traced, given))
            if results := _run(self.saved, self.saved["parameters"], pattern, values):
                return results[0]
        if original := "home" in self.saved and function_at(self.saved["home"]):
            tracing = imported("tilewise.frontends.python.symbolic")
            arrays = list(self.captured.values())
            return tracing.Tracing(tracing.Purpose.PICKLE, None, arrays).run(
                original, positional, named, False
            )
        types = [
            *map(_described, positional),
            *(
                f"{n}={_described(argument)}"
                for n, argument in named.items()
                if n not in self.captured
            ),
        ]
        raise BadTypeError(
            f"The saved kernel {self.__name__} does not take ({', '.join(types)}). If the original "
            "does, call it so once, with these values and shapes, before you pickle it."
        )


def saved_field(tracer: Tracer, name: str) -> Any:
    return tracer.function.saved.get(name) if isinstance(tracer.function, SavedFunction) else None


def captured_by(tracer: Tracer) -> dict[str, Array]:
    """The last keywords of each call of a saved kernel."""
    return tracer.function.captured if isinstance(tracer.function, SavedFunction) else {}


def _described(argument: Any) -> str:
    return argument.dtype.name if isinstance(argument, Traced) else repr(argument)


def _values_for(
    variant: dict[str, Any], keywords: Sequence[str], given: Any
) -> list[Traced] | None:
    """The run-time values of a call, if its constants are the variant's."""
    saved_keywords, saved_key = json.loads(variant["key"])
    if (saved_keywords, len(saved_key)) != (list(map(repr, keywords)), len(given)):
        return None
    values: list[Any] = []
    key = split(enumerate(given), decode_specialization(variant["demand"]), values)
    return list(map(as_traced, values)) if key_text(keywords, key) == variant["key"] else None


def _run(
    body: dict[str, Any],
    parameters: Sequence[str | None],
    called: CallPattern,
    given: Sequence[Traced],
) -> list[Any]:
    """What the function would return, in a list that is empty if no graph or recording fits."""
    pattern, order = usual_pattern(parameters, called)
    values = [given[place] for place in order]
    for saved in body["graphs"] if recorder_of(values) is None else ():
        usual, order = usual_pattern(parameters, pattern_of(saved))
        types = [saved["operands"][place] for place in order]
        if usual == pattern and types == [[value.dtype.name, value.weak] for value in values]:
            by_place = dict(zip(order, values, strict=True))
            arguments = [by_place[place] for place in range(len(order))]
            results: Sequence[Any] = inline(decode_graph(saved), arguments, None)
            if "updates" in saved:
                results = applied(Updates(*saved["updates"]), results, arguments) or [NOTHING]
            return [tuple(results) if saved["returns_tuple"] else results[0]]
    for saved in body["recordings"]:
        if pattern_of(saved) == pattern:
            recording = Recording(
                **{name: saved[name] for name in Recording._fields if name in saved}
            )
            if (returned := play(recording, values)) is not None:
                return [returned]
    return []
