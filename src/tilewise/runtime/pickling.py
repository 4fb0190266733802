"""A kernel as JSON text, and back. Pickles, Dask's tasks and torch.compile's graphs hold it.

Every release must read all earlier formats. Format 1 has, beside the name and the precision:

- "parameters": the names by which the positional arguments may be given too;
- "graphs": the graph for each set of argument types that the kernel has been called with;
- "recordings": for each way to call it, what its function does at any dtype.

Format 2 adds "inplace", "labels", "method", further steps, and nodes for the ops along axes, whose
attribute is a list. For calls with constants it adds "demands" and "variants": see
`runtime.saved_constants`. A kernel with none of them stays format 1.
"""

import inspect
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise.ir.axes import Along
from tilewise.ir.dtypes import as_dtype
from tilewise.ir.graph import Graph
from tilewise.ir.node import Node, input_node
from tilewise.ops.traced import Traced, inline, recorder_of
from tilewise.runtime.saved_constants import (
    UNNAMED_CONSTANTS,
    decode_demands,
    encode_demands,
    has_constants,
    key_text,
)
from tilewise.runtime.tracer import GraphFunction, Options, Tracer
from tilewise.schedule.signature import Signature
from tilewise.tracing.bindings import Binding
from tilewise.tracing.recording import FORMAT_1_STEPS, Recording, play, record

_NEWEST_FORMAT = 2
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


def save_tracer(tracer: Tracer) -> str:
    """A kernel, for every dtype."""
    if isinstance(tracer.function, _SavedFunction):
        return _text(tracer.function.saved)
    if isinstance(tracer.function, GraphFunction):
        return save_signature(tracer.function.signature)
    declared = _declared_parameters(tracer.function)
    parameters = _positional_names(declared)
    plain: list[tuple[_Form, Signature]] = []
    bound: dict[Binding, list[tuple[_Form, Signature]]] = {}
    for (form, operands), signature in list(tracer.signatures.items()):
        if isinstance(form, Binding) and has_constants(form):
            bound.setdefault(form, []).append((_Form(len(operands), ()), signature))
        else:
            keywords = form.keywords if isinstance(form, Binding) else form
            plain.append((_Form(len(operands) - len(keywords), keywords), signature))
    used = [form for form, signature in plain if not signature.updates]
    forms = (_usual_form(parameters, it)[0] for it in itertools.chain(used, _forms(declared)))
    saved, failure = _saved(tracer, None, plain, forms)
    saved["parameters"] = parameters
    variants = {}
    for binding, traced in bound.items():
        variant, _ = _saved(tracer, binding, traced, iter([traced[0][0]]))
        if (name := key_text(binding)) and (variant["graphs"] or variant["recordings"]):
            variants[name] = variant
    if bound and not variants and not (saved["recordings"] or saved["graphs"]):
        raise UnsupportedError(f"{tracer!r} can't be pickled. {UNNAMED_CONSTANTS}")
    if failure is not None and not (saved["recordings"] or saved["graphs"] or variants):
        raise failure
    if variants:
        saved |= {"format": 2, "demands": encode_demands(tracer.demands), "variants": variants}
    if is_method(tracer.function):
        saved |= {"format": 2, "method": True}
    return _text(saved)


def _saved(
    tracer: Tracer,
    binding: Binding | None,
    traced: Sequence[tuple[_Form, Signature]],
    forms: Iterator[_Form],
) -> tuple[dict[str, Any], Exception | None]:
    """The function itself, or the variant for one binding. Also the first failure to record it."""
    graphs = [_encode_graph(signature, form) for form, signature in traced if not signature.updates]
    recordings, failure = _record_forms(tracer, binding, forms)
    options = {name: True for name in ("inplace", "labels") if getattr(tracer.options, name)}
    steps = {step[0] for recording in recordings for step in recording["steps"]}
    has_axes = any(signature.axis_ops for _, signature in traced)
    return {
        "format": 2 if options or has_axes or steps - FORMAT_1_STEPS else 1,
        "name": getattr(tracer.function, "__name__", "kernel"),
        "precision": tracer.options.precision,
        **options,
        "parameters": [],
        "graphs": graphs,
        "recordings": recordings,
    }, failure


def saved_variant(tracer: Tracer, binding: Binding) -> str | None:
    """The text of a variant, if the tracer is that of a saved kernel."""
    if not (isinstance(tracer.function, _SavedFunction) and has_constants(binding)):
        return None
    variant = tracer.function.saved.get("variants", {}).get(key_text(binding))
    if variant is None:
        raise BadTypeError(
            f"The saved kernel {tracer.function.__name__} was not traced with these constants, "
            "values or shapes. If the original takes them, call it so once before you pickle it."
        )
    return _text(variant)


def is_method(function: Callable[..., Any]) -> bool:
    """Whether its first parameter is `self` or `cls`."""
    if isinstance(function, _SavedFunction):
        return "method" in function.saved
    plain = inspect.unwrap(function) if inspect.isfunction(function) else None
    names = inspect.getfullargspec(plain).args if inspect.isfunction(plain) else []
    return names[:1] in (["self"], ["cls"])


@lru_cache(maxsize=256)
def save_signature(signature: Signature) -> str:
    """A kernel for one set of argument types only."""
    graph = _encode_graph(signature, _Form(len(signature.operands), ()))
    empty: dict[str, Any] = {"name": "kernel", "parameters": [], "recordings": []}
    saved = {**empty, "precision": signature.precision, "graphs": [graph]}
    return _text({"format": 2, **saved} if signature.axis_ops else saved)


def _text(saved: dict[str, Any]) -> str:
    return json.dumps({"format": 1, **saved}, separators=(",", ":"))


def restore(text: str) -> Tracer:
    saved = json.loads(text)
    if saved["format"] > _NEWEST_FORMAT:
        raise UnsupportedError(
            f"This kernel was saved in format {saved['format']} by a newer Tilewise; this one "
            f"reads up to format {_NEWEST_FORMAT}. Upgrade Tilewise."
        )
    options = Options(**{it: saved[it] for it in Options._fields if it in saved})
    tracer = Tracer(_SavedFunction(saved), options)
    tracer.demands, tracer.has_needs = decode_demands(saved.get("demands", [])), "demands" in saved
    return tracer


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
                found.append({**form._asdict(), **outcome._asdict()})
            if spent > _MOST_RECORDED_STEPS:
                return recordings, UnsupportedError(
                    f"{tracer!r} reads the dtype of too many values to be pickled for every "
                    "dtype. Call it once with each set of dtypes that you need, then pickle it."
                )
        recordings += found
    return recordings, failure


def _encode_graph(signature: Signature, form: _Form) -> dict[str, Any]:
    graph = signature.graph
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
        "operands": [[it.dtype.name, it.weak] for it in signature.operands],
        "nodes": nodes,
        "results": [numbers[node] for node in graph.outputs],
        "returns_tuple": signature.returns_tuple,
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

    def __call__(self, /, *positional: Traced, **named: Traced) -> Any:
        given = [*positional, *named.values()]
        form, order = _usual_form(self.saved["parameters"], _Form(len(positional), tuple(named)))
        values = [given[place] for place in order]
        if recorder_of(values) is None and (results := self._from_graphs(form, values)) is not None:
            return results
        for saved in self.saved["recordings"]:
            if _Form(saved["positional"], tuple(saved["keywords"])) == form:
                recording = Recording(saved["steps"], saved["results"], saved["returns_tuple"])
                if (results := play(recording, values)) is not None:
                    return results
        types = [it.dtype.name for it in positional]
        types += [f"{name}={it.dtype.name}" for name, it in named.items()]
        raise BadTypeError(
            f"The saved kernel {self.__name__} does not take ({', '.join(types)}). If the original "
            "does, call it so once before you pickle it."
        )

    def _from_graphs(self, form: _Form, values: Sequence[Traced]) -> Any:
        for saved in self.saved["graphs"]:
            own = _Form(saved["positional"], tuple(saved["keywords"]))
            usual, order = _usual_form(self.saved["parameters"], own)
            types = [saved["operands"][place] for place in order]
            if usual == form and types == [[it.dtype.name, it.weak] for it in values]:
                by_place = dict(zip(order, values, strict=True))
                arguments = [by_place[place] for place in range(len(order))]
                results = inline(_decode_graph(saved), arguments, None)
                return tuple(results) if saved["returns_tuple"] else results[0]
        return None
