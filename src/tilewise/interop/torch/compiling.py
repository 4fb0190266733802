"""A kernel's call as torch.compile sees it. Imported only while that compiler is at work."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewise._errors import TilewiseError
from tilewise.frontends.python.membrane.script import Line, compiled
from tilewise.frontends.python.symbolic import Purpose, Tracing
from tilewise.interop.libraries import library_of
from tilewise.interop.torch.calling import call_through_torch
from tilewise.interop.torch.compat import (
    constant_when_compiling,
    object_when_compiling,
    recompile_unless,
)
from tilewise.interop.torch.operators import argument_types, traced_function_with
from tilewise.interop.torch.short_call import is_transformed
from tilewise.runtime.graph_kernel import GraphKernel, kernel_by_token, token_of, with_keywords
from tilewise.runtime.kernel import graph_of


def call_in_graph(kernel: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    """One operator in the graph, or where that can't be, a break in the graph."""
    token = token_of(kernel)
    out = None if _owns_out(token) else named.get("out")
    outs = None if out is None else out if isinstance(out, tuple) else (out,)
    keywords = tuple(name for name in named if name != "out" or _owns_out(token))
    values = (*arguments, *(named[name] for name in keywords))
    fits = (
        any(isinstance(value, torch.Tensor) for value in values)
        and all(isinstance(value, torch.Tensor | int | float) for value in values)
        and all(isinstance(target, torch.Tensor) for target in outs or ())
    )
    # Forward-mode autograd would pass an operator by without a word.
    if not fits or is_transformed(values):
        return _call_outside_graph(kernel, arguments, named)
    graph = _as_graph(token, keywords, *argument_types(values))
    if graph is None:
        return _call_outside_graph(kernel, arguments, named)
    return call_through_torch(graph, values, outs)


@constant_when_compiling
def _owns_out(token: str) -> bool:
    return bool(getattr(kernel_by_token(token), "_owns_out", False))


@object_when_compiling
def _as_graph(
    token: str, keywords: tuple[str, ...], dtypes: tuple[Any, ...], scalars: tuple[int, ...]
) -> GraphKernel | None:
    """The call as a graph kernel, if that does all that the call does while some guards hold."""
    kernel = kernel_by_token(token)
    if isinstance(kernel, GraphKernel):
        return with_keywords(kernel, keywords)
    tracing = Tracing(Purpose.CALL, library_of(torch.Tensor))
    try:
        graph = with_keywords(graph_of(kernel, tracing), keywords)
        traced_function = traced_function_with(graph, dtypes, scalars)
    except TilewiseError:
        return None
    if traced_function.updates or not (tracing.is_guarded and tracing.guards.is_open):
        return None
    holds = compiled(tracing.guards.early, (), Line("True", ()))
    recompile_unless(lambda: holds((), None) is True, f"what {kernel!r} reads is as it was")
    return graph


@torch.compiler.disable(reason="Only a call that is wholly a graph can be an operator.")  # type: ignore[untyped-decorator]
def _call_outside_graph(kernel: Any, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    return kernel(*arguments, **named)
