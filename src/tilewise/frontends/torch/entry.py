"""The function that `torch.compile` finds by the entry point "tilewise"."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tilewise._errors import BadValueError
from tilewise.frontends.torch.corrections import as_in_eager
from tilewise.frontends.torch.decompositions import decompositions
from tilewise.frontends.torch.foreach import foreach_decompositions
from tilewise.frontends.torch.fusion import Fusion
from tilewise.frontends.torch.guarding import guarded, guarded_backward, uncompiled
from tilewise.frontends.torch.partition import partition
from tilewise.frontends.torch.rewrites import rewrite
from tilewise.frontends.torch.running import log
from tilewise.interop.torch import compat
from tilewise.ops.registry import DEFAULT_PRECISION, Precision, as_precision


def compile_graph(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end's entry point. `mode` tunes Inductor, and means nothing here."""
    settings = dict(options or {})
    precision = as_precision(settings.pop("precision", DEFAULT_PRECISION))
    if settings:
        raise BadValueError(
            f'The back end "tilewise" has no option {next(iter(settings))!r}. Its one option is '
            '"precision".'
        )
    inference, forward, backward = (
        partial(_fuse, stage, precision) for stage in ("Inference", "Forward", "Backward")
    )
    table = decompositions() | foreach_decompositions()
    backend = compat.aot_backend(inference, forward, backward, table, partition)
    is_dynamic = any(isinstance(value, torch.SymInt) for value in example_inputs)
    try:
        with compat.tracing_context(), as_in_eager(is_dynamic):
            return guarded(backend(module, example_inputs), module, example_inputs)
    except RuntimeError as error:
        if type(error) is not RuntimeError:  # Dynamo steers itself by subclasses.
            raise
        return uncompiled(module, f"it can't be traced further: {error}")


def _fuse(role: str, precision: Precision, module: Any, example_inputs: Sequence[Any]) -> Any:
    rewrite(module.graph, role == "Inference")
    fusion = Fusion(module.graph, precision, role == "Backward")
    left = Counter({f"{op} ({why})" if why else op: n for (op, why), n in fusion.left.items()})
    log.info(
        "%s graph, in %d kernels. Fused: %s. Left to PyTorch: %s.",
        role,
        fusion.kernel_count,
        _listed(fusion.fused),
        _listed(left),
        extra={"fused": fusion.fused, "left": left},
    )
    run = compat.as_compiled(torch.fx.GraphModule(module, fusion.graph))
    return compat.boxed(guarded_backward(run, module) if role == "Backward" else run)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"
