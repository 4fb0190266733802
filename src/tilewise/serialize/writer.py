"""A kernel as JSON text, in the newest format. `serialize.readers` describes each format.

Pickles, Dask's tasks and torch.compile's graphs hold that text.
"""

import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.frontends.python.bindings import Binding
from tilewise.frontends.python.constants import SEQUENCE
from tilewise.frontends.python.signatures import declared_parameters, owns_out
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.frontends.python.tracer import GraphFunction, Tracer
from tilewise.frontends.python.untyped import record
from tilewise.ops.guards import SpecializationError
from tilewise.serialize.constants import (
    UNNAMED_CONSTANTS,
    encode_specialization,
    home_of,
    key_text,
)
from tilewise.serialize.encoding import (
    CallPattern,
    encode_array,
    encode_graph,
    pattern_of,
    usual_pattern,
)
from tilewise.serialize.readers import NEWEST_FORMAT
from tilewise.serialize.saved_function import SavedFunction

# Each optional parameter doubles the ways to call a function, and each dtype that it reads
# multiplies its recordings by 14.
_MOST_RECORDED_STEPS = 250_000
_STEPS_PER_RUN = 70
_MOST_STARRED_ARGUMENTS = 32

_Parameter = inspect.Parameter


def save_tracer(tracer: Tracer, refusal: Exception | None = None) -> str:
    """A kernel, for every dtype. `refusal` is why one of its calls could not be traced."""
    if isinstance(tracer.function, SavedFunction):
        return _text(tracer.function.saved)
    if isinstance(tracer.function, GraphFunction):
        return save_traced_function(tracer.function.traced_function)
    declared = declared_parameters(tracer.function)
    parameters = _positional_names(declared)
    plain: list[tuple[CallPattern, TracedFunction]] = []
    bound: dict[Binding, list[tuple[CallPattern, TracedFunction]]] = {}
    for (form, operands), traced_function in list(tracer.traced_functions.items()):
        if isinstance(form, Binding) and any(
            entry not in (None, (SEQUENCE,)) for entry in form.key
        ):
            bound.setdefault(form, []).append((CallPattern(len(operands), ()), traced_function))
        else:
            keywords = form.keywords if isinstance(form, Binding) else form
            plain.append((CallPattern(len(operands) - len(keywords), keywords), traced_function))
    captured = tracer.tracing.keywords if tracer.tracing else ()
    patterns = (
        CallPattern(count, (*keywords, *captured)) for count, keywords in _call_patterns(declared)
    )
    used = itertools.chain((pattern for pattern, _ in plain), patterns)
    body, failure = _body(
        tracer, None, plain, (usual_pattern(parameters, pattern)[0] for pattern in used)
    )
    variants = [
        {
            "key": key,
            "demand": encode_specialization(binding.first_specialization),
            **_body(tracer, binding, traced, iter([traced[0][0]]))[0],
        }
        for binding, traced in bound.items()
        if (key := key_text(binding.keywords, binding.key))
        # A recording serves every shape, so the calls that differ only in that add nothing.
        and (binding.has_constants or not _has_recording(body, parameters, binding))
    ]
    home = home_of(tracer.function)
    if not (body["recordings"] or body["graphs"] or variants):
        # Where its function can be found, a kernel may still learn what it needs at a call.
        failure = refusal or (
            None if home and isinstance(failure, SpecializationError) else failure
        )
        if bound and not home:
            failure = UnsupportedError(UNNAMED_CONSTANTS)
        if isinstance(failure, TilewiseError):
            raise type(failure)(f"{tracer!r} can't be pickled. {failure}")
        if failure is not None:
            raise failure
    added = {
        "inplace": tracer.options.inplace,
        "labels": tracer.options.labels,
        "method": is_method(tracer.function),
        "variants": variants,
        "owns_out": owns_out(tracer.function),
        "numpys_method": tracer.tracing and tracer.tracing.numpys_method,
        "captured": list(map(encode_array, tracer.tracing.captured if tracer.tracing else ())),
    }
    return _text(
        {
            "name": getattr(tracer.function, "__name__", "kernel"),
            "precision": tracer.options.precision,
            "parameters": parameters,
            **body,
            **{name: field for name, field in (added | {"home": home}).items() if field},
        }
    )


@lru_cache(maxsize=256)
def save_traced_function(traced_function: TracedFunction) -> str:
    """A kernel for one set of argument types only."""
    graph = encode_graph(traced_function, CallPattern(len(traced_function.operands), ()))
    empty: dict[str, Any] = {"name": "kernel", "parameters": [], "recordings": []}
    return _text({**empty, "precision": traced_function.precision, "graphs": [graph]})


def is_method(function: Callable[..., Any]) -> bool:
    """Whether its first parameter is `self` or `cls`."""
    if isinstance(function, SavedFunction):
        return "method" in function.saved
    plain = inspect.unwrap(function) if inspect.isfunction(function) else None
    names = inspect.getfullargspec(plain).args if inspect.isfunction(plain) else []
    return names[:1] in (["self"], ["cls"])


def _text(saved: dict[str, Any]) -> str:
    return json.dumps({"format": NEWEST_FORMAT, **saved}, separators=(",", ":"))


def _body(
    tracer: Tracer,
    binding: Binding | None,
    traced: Sequence[tuple[CallPattern, TracedFunction]],
    patterns: Iterator[CallPattern],
) -> tuple[dict[str, Any], Exception | None]:
    """The graphs and recordings of the function or of one variant, and the first failure."""
    graphs = [encode_graph(traced_function, pattern) for pattern, traced_function in traced]
    recordings, failure = _record_patterns(tracer, binding, patterns)
    return {"graphs": graphs, "recordings": recordings}, failure


def _has_recording(body: dict[str, Any], names: Sequence[str | None], binding: Binding) -> bool:
    """Whether the body has a recording of this call that serves every dtype."""
    pattern = usual_pattern(
        names, CallPattern(len(binding.key) - len(binding.keywords), binding.keywords)
    )[0]
    return any(
        pattern_of(recording) == pattern
        and all(step[0] != "assume_dtype" for step in recording["steps"])
        for recording in body["recordings"]
    )


def _positional_names(declared: Sequence[_Parameter]) -> list[str | None]:
    return [
        parameter.name if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else None
        for parameter in declared
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]


def _call_patterns(declared: Sequence[_Parameter]) -> Iterator[CallPattern]:
    """The ways to call a function, the plainest first."""
    positional = len(_positional_names(declared))
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in declared):
        positional += _MOST_STARRED_ARGUMENTS
    least = sum(
        parameter.kind is parameter.POSITIONAL_ONLY and parameter.default is parameter.empty
        for parameter in declared
    )
    named = [
        parameter
        for parameter in declared
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    optional = [parameter.name for parameter in named if parameter.default is not parameter.empty]
    names = _positional_names(declared)
    for size in range(len(optional) + 1):
        for chosen in itertools.combinations(optional, size):
            for count in range(least, positional + 1):
                left = (name for name in (*required, *chosen) if name not in names[:count])
                yield CallPattern(count, tuple(left))


def _record_patterns(
    tracer: Tracer, binding: Binding | None, patterns: Iterator[CallPattern]
) -> tuple[list[Any], Exception | None]:
    """The recordings of as many whole patterns as the limit allows, and the first failure."""
    recordings: list[Any] = []
    failure: Exception | None = None
    seen: set[CallPattern] = set()
    spent = 0
    for pattern in patterns:
        if pattern in seen:
            continue
        seen.add(pattern)
        found = []
        count = pattern.positional + len(pattern.keywords)
        for outcome in record(partial(tracer.call, binding or pattern.keywords), count):
            spent += _STEPS_PER_RUN
            if isinstance(outcome, Exception):
                failure = failure or outcome
            else:
                spent += len(outcome.steps)
                fields = {
                    name: field
                    for name, field in outcome._asdict().items()
                    if field not in ([], ())
                }
                found.append({**pattern._asdict(), "steps": [], **fields})
            if spent > _MOST_RECORDED_STEPS:
                return recordings, UnsupportedError(
                    f"{tracer!r} reads the dtype of too many values to be pickled for every "
                    "dtype. Call it once with each set of dtypes that you need, then pickle it."
                )
        recordings += found
    return recordings, failure
