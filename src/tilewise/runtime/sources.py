"""What a public kernel is made from: a Python function, or a graph that was saved."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.frontends.python.bindings import Binding
from tilewise.frontends.python.signatures import owns_out
from tilewise.frontends.python.symbolic import Purpose, Tracing
from tilewise.frontends.python.tracer import Keywords, Options, Tracer
from tilewise.frontends.python.wrapper import Inlined
from tilewise.runtime.arguments import as_example
from tilewise.runtime.graph_kernel import (
    GraphKernel,
    form_of,
    specialized,
    traced_function_of,
    tracer_of,
    with_keywords,
)
from tilewise.runtime.recording.calls.caller import Caller, Shared, miss
from tilewise.runtime.recording.copying import copied
from tilewise.runtime.recording.libraries import installed
from tilewise.serialize.saved_function import captured_by, saved_field
from tilewise.serialize.writer import save_tracer

if TYPE_CHECKING:
    from tilewise.runtime.plan import Request
    from tilewise.targets.catalog import TargetLike


class Source:
    title: str
    # Whether `out=` is a parameter of the function, and not the kernel's place for its results.
    owns_out: bool

    def inlined(self) -> Inlined | None:
        raise NotImplementedError

    def caller(self, keywords: Keywords) -> Any:
        """Something with `entries`, `latest` and `call`, as a `Caller` has."""
        raise NotImplementedError

    def explain(self, keywords: Keywords, arguments: tuple[Any, ...]) -> str:
        raise NotImplementedError

    def graph(self, tracing: Tracing | None = None) -> GraphKernel:
        """With what the function captures as it is now."""
        raise NotImplementedError

    def saved(self) -> str:
        raise NotImplementedError

    def request(self, arguments: Sequence[Any], target: "TargetLike") -> "Request":
        from tilewise.runtime.plan import Request
        from tilewise.targets.catalog import load_target

        chip, graph = load_target(target), self.graph()
        names = tracer_of(graph).argument_names(len(arguments))

        def trace_again() -> None:
            specialized(self.graph(), arguments, _trace)

        def request(kernel: GraphKernel, given: Sequence[Any], _: None) -> Request:
            values = list(map(as_example, given))
            traced_function, form = traced_function_of(kernel, values), form_of(kernel)
            if traced_function.updates:
                raise UnsupportedError(
                    f"{self.title} updates its arguments in place, which only a call can do. To "
                    "plan or export it, return the new values, and make it with inplace=False."
                )
            count = len(traced_function.graph.outputs)
            outputs = ["out"] if count == 1 else [f"out{place}" for place in range(count)]
            inputs = form.leaf_names(names) if isinstance(form, Binding) else names
            shapes = form.shapes if isinstance(form, Binding) else None
            is_fixed = any(size is not None for shape in shapes or () for size in shape)
            literals = form.literals(names, arguments) if isinstance(form, Binding) else ()
            return Request(
                traced_function, values, chip, inputs, outputs, trace_again, is_fixed, literals
            )

        made: Request = specialized(graph, arguments, request)
        return made


class _Function(Source):
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.title = repr(Tracer(function, options))
        self.owns_out = owns_out(function)
        self._shared = Shared(function, options, self.title)

    def inlined(self) -> Inlined:
        options = self._shared.options
        precision, inplace, labels, strict = options
        return Inlined(self._shared.function, precision, inplace, labels, strict)

    def caller(self, keywords: Keywords) -> Caller:
        shared = self._shared

        def call_as_graph(arguments: tuple[Any, ...], out: Any) -> Any:
            libraries = (installed.library_of(type(argument)) for argument in arguments)
            tracing = Tracing(Purpose.CALL, next(filter(None, libraries)))
            graph = GraphKernel(Tracer(shared.function, shared.options, tracing))
            return with_keywords(graph, keywords).run(arguments, out)

        return Caller(shared, keywords, call_as_graph)

    def explain(self, keywords: Keywords, arguments: tuple[Any, ...]) -> str:
        shared = self._shared
        try:
            function, arguments = copy.deepcopy((shared.function, arguments))
        except Exception:  # As for an open file, or a tensor that autograd has computed.
            function, arguments = shared.function, copied(arguments)
        return _Function(function, shared.options).caller(keywords).explain(arguments)

    def graph(self, tracing: Tracing | None = None) -> GraphKernel:
        shared = self._shared
        return GraphKernel(
            Tracer(shared.function, shared.options, tracing or Tracing(Purpose.CODE))
        )

    def saved(self) -> str:
        """Each captured array that a trace meets becomes an input of the next try."""
        arrays: list[Any] = []
        while True:
            tracing = Tracing(Purpose.PICKLE, captured=list(arrays))
            graph, named = self.graph(tracing), tracing.keywords
            failure: TilewiseError | None = None
            for keywords, arguments in self._shared.calls():
                try:
                    kernel = with_keywords(graph, (*keywords, *named))
                    specialized(kernel, (*arguments, *arrays), _trace)
                except TilewiseError as error:
                    failure = failure or error
            try:
                text = save_tracer(tracer_of(graph), failure)
                if not tracing.wanted:
                    return text
            except TilewiseError:
                if not tracing.wanted:
                    raise
            arrays += tracing.wanted


def _trace(kernel: GraphKernel, values: tuple[Any, ...], _: None) -> None:
    traced_function_of(kernel, list(map(as_example, values)))


class _SavedCaller:
    entries, latest = (), staticmethod(miss)

    def __init__(self, graph: GraphKernel, keywords: Keywords) -> None:
        captured = captured_by(tracer_of(graph))
        self._kernel = with_keywords(graph, (*keywords, *captured))
        self._captured = tuple(captured.values())
        self._title, self._method = repr(graph), saved_field(tracer_of(graph), "numpys_method")

    def call(self, arguments: tuple[Any, ...], out: Any) -> Any:
        for kind in map(type, arguments):
            if issubclass(kind, np.matrix):
                raise UnsupportedError(
                    f"{self._title} was saved with the operators of arrays, which are not those "
                    "of a matrix. Pass np.asarray of it."
                )
            if self._method and hasattr(kind, "__torch_function__"):
                raise UnsupportedError(
                    f"{self._title} was saved with NumPy's .{self._method}, and PyTorch's differs. "
                    "For tensors, write it with NumPy's functions, and pickle it again."
                )
        return self._kernel.run(arguments + self._captured, out)


class _Saved(Source):
    def __init__(self, graph: GraphKernel) -> None:
        self.title, self._graph = repr(graph), graph
        self.owns_out = bool(saved_field(tracer_of(graph), "owns_out"))

    def inlined(self) -> Inlined | None:
        tracer = tracer_of(self._graph)
        is_apart = captured_by(tracer) or saved_field(tracer, "numpys_method") or self.owns_out
        return None if is_apart else Inlined(self._graph, None, True)

    def caller(self, keywords: Keywords) -> _SavedCaller:
        return _SavedCaller(self._graph, keywords)

    def explain(self, keywords: Keywords, arguments: tuple[Any, ...]) -> str:
        return f"{self.title} is a graph that was saved. All of it is fused, and no Python runs."

    def graph(self, tracing: Tracing | None = None) -> GraphKernel:
        if captured_by(tracer_of(self._graph)):
            raise UnsupportedError(f"{self.title} holds arrays, so it can only be called.")
        return self._graph

    def saved(self) -> str:
        return save_tracer(tracer_of(self._graph))


def source_of(function: Callable[..., Any], options: Options) -> Source:
    return _Saved(function) if type(function) is GraphKernel else _Function(function, options)
