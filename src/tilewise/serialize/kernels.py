"""A kernel as JSON text, and back. Pickles, Dask's tasks and torch.compile's graphs hold it.

Every release must read all earlier formats. Format 1 has, beside the name and the precision:

- "parameters": the names by which the positional arguments may be given too;
- "graphs": the graph for each set of argument types that the kernel has been called with;
- "recordings": for each way to call it, what its function does at any dtype.

A recording may list its steps that were "in_place", and "home" may name the function.

Format 2 adds "inplace", "labels", "method", further steps, a graph's "updates", and nodes for the
ops along axes, whose attribute is a list. Its "variants" are graphs and recordings for calls with
constants, each with the "demand" that splits such a call, and the "key" that must then come out.

Format 3, the one that is written, adds "captured": arrays that the function reads from outside.
Each call gets them as its last keywords. With "owns_out", `out` is a parameter like any other.
"numpys_method" names a method that would mean something else on a tensor. Recordings no longer
have "in_place", and a key no longer has the settings of the functions, classes and modules in it.
"""

import base64
import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadTypeError, TilewiseError, UnsupportedError
from tilewise._forking import imported
from tilewise.frontends.python.bindings import Binding
from tilewise.frontends.python.constants import SEQUENCE, split
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.frontends.python.tracer import GraphFunction, Options, Tracer
from tilewise.frontends.python.untyped import Recording, play, record
from tilewise.frontends.python.updates import NOTHING, Updates, applied
from tilewise.frontends.python.wrapper import CAPTURED
from tilewise.ir.axes import Along
from tilewise.ir.dtypes import Array, as_dtype, unsigned_like
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, input_node
from tilewise.ops.guards import SpecializationError
from tilewise.ops.traced import Traced, as_traced, inline, recorder_of
from tilewise.serialize.constants import (
    UNNAMED_CONSTANTS,
    decode_specialization,
    encode_specialization,
    function_at,
    home_of,
    key_text,
    without_settings,
)

_NEWEST_FORMAT = 3
# Each optional parameter doubles the ways to call a function, and each dtype that it reads
# multiplies its recordings by 14.
_MOST_RECORDED_STEPS = 250_000
_STEPS_PER_RUN = 70
_MOST_STARRED_ARGUMENTS = 32

_Parameter = inspect.Parameter


class _Form(NamedTuple):
    """A way to call a function."""

    positional: int
    keywords: tuple[str, ...]


def _usual_form(parameters: Sequence[str | None], form: _Form) -> tuple[_Form, list[int]]:
    """The same call with the fewest keywords, sorted, and where each of its values was."""
    places = {name: form.positional + place for place, name in enumerate(form.keywords)}
    order = list(range(form.positional))
    for name in parameters[form.positional :]:
        if name not in places:
            break
        order.append(places.pop(name))
    keywords = tuple(sorted(places))
    return _Form(len(order), keywords), [*order, *(places[name] for name in keywords)]


def save_tracer(tracer: Tracer, refusal: Exception | None = None) -> str:
    """A kernel, for every dtype. `refusal` is why one of its calls could not be traced."""
    if isinstance(tracer.function, _SavedFunction):
        return _text(tracer.function.saved)
    if isinstance(tracer.function, GraphFunction):
        return save_signature(tracer.function.traced_function)
    declared = _declared_parameters(tracer.function)
    parameters = _positional_names(declared)
    plain: list[tuple[_Form, TracedFunction]] = []
    bound: dict[Binding, list[tuple[_Form, TracedFunction]]] = {}
    for (form, operands), traced_function in list(tracer.traced_functions.items()):
        if isinstance(form, Binding) and any(it not in (None, (SEQUENCE,)) for it in form.key):
            bound.setdefault(form, []).append((_Form(len(operands), ()), traced_function))
        else:
            keywords = form.keywords if isinstance(form, Binding) else form
            plain.append((_Form(len(operands) - len(keywords), keywords), traced_function))
    captured = tracer.tracing.keywords if tracer.tracing else ()
    forms = (_Form(count, (*keywords, *captured)) for count, keywords in _forms(declared))
    used = itertools.chain((form for form, _ in plain), forms)
    body, failure = _body(tracer, None, plain, (_usual_form(parameters, it)[0] for it in used))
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
    is_op = str(getattr(tracer.function, "__module__", "numpy")).startswith(("tilewise", "numpy"))
    added = {
        "inplace": tracer.options.inplace,
        "labels": tracer.options.labels,
        "method": is_method(tracer.function),
        "variants": variants,
        "owns_out": any(it.name == "out" for it in declared) and not is_op,
        "numpys_method": tracer.tracing and tracer.tracing.numpys_method,
        "captured": list(map(_encode_array, tracer.tracing.captured if tracer.tracing else ())),
    }
    return _text(
        {
            "name": getattr(tracer.function, "__name__", "kernel"),
            "precision": tracer.options.precision,
            "parameters": parameters,
            **body,
            **{name: it for name, it in (added | {"home": home}).items() if it},
        }
    )


def _body(
    tracer: Tracer,
    binding: Binding | None,
    traced: Sequence[tuple[_Form, TracedFunction]],
    forms: Iterator[_Form],
) -> tuple[dict[str, Any], Exception | None]:
    """Of the function itself, or of one variant. Also the first failure to record it."""
    graphs = [_encode_graph(traced_function, form) for form, traced_function in traced]
    recordings, failure = _record_forms(tracer, binding, forms)
    return {"graphs": graphs, "recordings": recordings}, failure


def _form_of(saved: dict[str, Any]) -> _Form:
    return _Form(saved["positional"], tuple(saved["keywords"]))


def _has_recording(body: dict[str, Any], names: Sequence[str | None], binding: Binding) -> bool:
    """One for every dtype."""
    form = _usual_form(names, _Form(len(binding.key) - len(binding.keywords), binding.keywords))[0]
    return any(
        _form_of(it) == form and all(step[0] != "assume_dtype" for step in it["steps"])
        for it in body["recordings"]
    )


def is_method(function: Callable[..., Any]) -> bool:
    """Whether its first parameter is `self` or `cls`."""
    if isinstance(function, _SavedFunction):
        return "method" in function.saved
    plain = inspect.unwrap(function) if inspect.isfunction(function) else None
    names = inspect.getfullargspec(plain).args if inspect.isfunction(plain) else []
    return names[:1] in (["self"], ["cls"])


@lru_cache(maxsize=256)
def save_signature(traced_function: TracedFunction) -> str:
    """A kernel for one set of argument types only."""
    graph = _encode_graph(traced_function, _Form(len(traced_function.operands), ()))
    empty: dict[str, Any] = {"name": "kernel", "parameters": [], "recordings": []}
    return _text({**empty, "precision": traced_function.precision, "graphs": [graph]})


def _text(saved: dict[str, Any]) -> str:
    return json.dumps({"format": _NEWEST_FORMAT, **saved}, separators=(",", ":"))


def restore(text: str) -> Tracer:
    saved = json.loads(text)
    if saved["format"] > _NEWEST_FORMAT:
        raise UnsupportedError(
            f"This kernel was saved in format {saved['format']} by a newer Tilewise; this one "
            f"reads up to format {_NEWEST_FORMAT}. Upgrade Tilewise."
        )
    for variant in saved.get("variants", ()) if saved["format"] < 3 else ():
        variant["key"] = without_settings(variant["key"])
    options = Options(**{it: saved[it] for it in Options._fields if it in saved})
    return Tracer(_SavedFunction(saved), options)


def _encode_array(array: Array) -> dict[str, Any]:
    dtype = as_dtype(array.dtype)
    data = array.astype(dtype).view(unsigned_like(dtype)).astype(f"<u{dtype.itemsize}").tobytes()
    return {"dtype": dtype.name, "shape": array.shape, "data": base64.b64encode(data).decode()}


def _decode_array(saved: dict[str, Any]) -> Array:
    dtype = as_dtype(saved["dtype"])
    words = np.frombuffer(base64.b64decode(saved["data"]), f"<u{dtype.itemsize}")
    return words.astype(unsigned_like(dtype)).view(dtype).reshape(saved["shape"])


def saved_field(tracer: Tracer, name: str) -> Any:
    return tracer.function.saved.get(name) if isinstance(tracer.function, _SavedFunction) else None


def captured_by(tracer: Tracer) -> dict[str, Array]:
    """The last keywords of each call of a saved kernel."""
    return tracer.function.captured if isinstance(tracer.function, _SavedFunction) else {}


def _declared_parameters(function: Callable[..., Any]) -> list[_Parameter]:
    try:
        own = inspect.signature(function, follow_wrapped=False).parameters.values()
        if any(it.kind is it.VAR_POSITIONAL for it in own):
            # A decorator that hands everything on takes what the function under it takes.
            return list(inspect.signature(function).parameters.values())
    except ValueError:
        return [_Parameter("arguments", _Parameter.VAR_POSITIONAL)]
    return list(own)


def _positional_names(declared: Sequence[_Parameter]) -> list[str | None]:
    return [
        it.name if it.kind is it.POSITIONAL_OR_KEYWORD else None
        for it in declared
        if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)
    ]


def _forms(declared: Sequence[_Parameter]) -> Iterator[_Form]:
    """The ways to call a function, the plainest first."""
    positional = len(_positional_names(declared))
    if any(it.kind is it.VAR_POSITIONAL for it in declared):
        positional += _MOST_STARRED_ARGUMENTS
    least = sum(it.kind is it.POSITIONAL_ONLY and it.default is it.empty for it in declared)
    named = [it for it in declared if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
    required = [it.name for it in named if it.default is it.empty]
    optional = [it.name for it in named if it.default is not it.empty]
    names = _positional_names(declared)
    for size in range(len(optional) + 1):
        for chosen in itertools.combinations(optional, size):
            for count in range(least, positional + 1):
                left = (name for name in (*required, *chosen) if name not in names[:count])
                yield _Form(count, tuple(left))


def _record_forms(
    tracer: Tracer, binding: Binding | None, forms: Iterator[_Form]
) -> tuple[list[Any], Exception | None]:
    """The recordings of as many whole forms as the limit allows, and the first failure."""
    recordings: list[Any] = []
    failure: Exception | None = None
    seen: set[_Form] = set()
    spent = 0
    for form in forms:
        if form in seen:
            continue
        seen.add(form)
        found = []
        count = form.positional + len(form.keywords)
        for outcome in record(partial(tracer.call, binding or form.keywords), count):
            spent += _STEPS_PER_RUN
            if isinstance(outcome, Exception):
                failure = failure or outcome
            else:
                spent += len(outcome.steps)
                fields = {name: it for name, it in outcome._asdict().items() if it not in ([], ())}
                found.append({**form._asdict(), "steps": [], **fields})
            if spent > _MOST_RECORDED_STEPS:
                return recordings, UnsupportedError(
                    f"{tracer!r} reads the dtype of too many values to be pickled for every "
                    "dtype. Call it once with each set of dtypes that you need, then pickle it."
                )
        recordings += found
    return recordings, failure


def _encode_graph(traced_function: TracedFunction, form: _Form) -> dict[str, Any]:
    graph = traced_function.graph
    numbers = {node: number for number, node in enumerate(graph.inputs)}
    nodes = []
    for node in graph.nodes:
        if node not in numbers:
            nodes.append(
                [node.op, node.dtype.name, [numbers[it] for it in node.args], node.attribute]
            )
            numbers[node] = len(numbers)
    return {
        **form._asdict(),
        "operands": [[it.dtype.name, it.weak] for it in traced_function.operands],
        "nodes": nodes,
        "results": [numbers[node] for node in graph.outputs],
        "returns_tuple": traced_function.returns_tuple,
        **({"updates": traced_function.updates} if traced_function.updates else {}),
    }


def _decode_graph(saved: dict[str, Any]) -> Graph:
    inputs = [input_node(place, as_dtype(it[0])) for place, it in enumerate(saved["operands"])]
    nodes = list(inputs)
    for op, dtype, args, attribute in saved["nodes"]:
        if isinstance(attribute, list):
            axes, *rest = attribute
            attribute = Along(None if axes is None else tuple(axes), *rest)
        nodes.append(Node(op, as_dtype(dtype), tuple(nodes[it] for it in args), attribute))
    return Graph(tuple(inputs), tuple(nodes[number] for number in saved["results"]))


class _SavedFunction:
    """Stands in for the function of a kernel that was saved."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.saved = saved
        self.__name__ = saved["name"]
        arrays = map(_decode_array, saved.get("captured", ()))
        self.captured = {f"{CAPTURED}{place}": array for place, array in enumerate(arrays)}

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        given, form = [*positional, *named.values()], _Form(len(positional), tuple(named))
        for variant in reversed(self.saved.get("variants", ())):
            values = _values_for(variant, form.keywords, given)
            if values is not None and (
                results := _run(variant, (), _Form(len(values), ()), values)
            ):
                return results[0]
        if all(isinstance(it, Traced | int | float | np.number) for it in given):
            values = list(map(as_traced, given))
            if results := _run(self.saved, self.saved["parameters"], form, values):
                return results[0]
        if original := "home" in self.saved and function_at(self.saved["home"]):
            tracing = imported("tilewise.frontends.python.symbolic")
            arrays = list(self.captured.values())
            return tracing.Tracing(tracing.Purpose.PICKLE, None, arrays).run(
                original, positional, named, False
            )
        types = [
            *map(_described, positional),
            *(f"{n}={_described(it)}" for n, it in named.items() if n not in self.captured),
        ]
        raise BadTypeError(
            f"The saved kernel {self.__name__} does not take ({', '.join(types)}). If the original "
            "does, call it so once, with these values and shapes, before you pickle it."
        )


def _described(argument: Any) -> str:
    return argument.dtype.name if isinstance(argument, Traced) else repr(argument)


def _values_for(
    variant: dict[str, Any], keywords: Sequence[str], given: Any
) -> list[Traced] | None:
    """The run-time values of a call, if its constants are the variant's."""
    saved_keywords, saved_key = json.loads(variant["key"])
    if (saved_keywords, len(saved_key)) != (list(keywords), len(given)):
        return None
    values: list[Any] = []
    key = split(enumerate(given), decode_specialization(variant["demand"]), values)
    return list(map(as_traced, values)) if key_text(keywords, key) == variant["key"] else None


def _run(
    body: dict[str, Any], parameters: Sequence[str | None], called: _Form, given: Sequence[Traced]
) -> list[Any]:
    """What the function would return, in a list that is empty if no graph or recording fits."""
    form, order = _usual_form(parameters, called)
    values = [given[place] for place in order]
    for saved in body["graphs"] if recorder_of(values) is None else ():
        usual, order = _usual_form(parameters, _form_of(saved))
        types = [saved["operands"][place] for place in order]
        if usual == form and types == [[it.dtype.name, it.weak] for it in values]:
            by_place = dict(zip(order, values, strict=True))
            arguments = [by_place[place] for place in range(len(order))]
            results: Sequence[Any] = inline(_decode_graph(saved), arguments, None)
            if "updates" in saved:
                results = applied(Updates(*saved["updates"]), results, arguments) or [NOTHING]
            return [tuple(results) if saved["returns_tuple"] else results[0]]
    for saved in body["recordings"]:
        if _form_of(saved) == form:
            recording = Recording(**{it: saved[it] for it in Recording._fields if it in saved})
            if (returned := play(recording, values)) is not None:
                return [returned]
    return []
