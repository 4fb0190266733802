"""What the public kernel and the membrane know of each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewise.ops.registry import Precision

# What a replay returns if one of its guards fails. It has changed nothing by then.
MISS: Any = object()
# With a number, the keyword by which a graph gets a captured array. No parameter has such a name.
CAPTURED = "captured "


class Inlined(NamedTuple):
    function: Callable[..., Any]
    precision: Precision | None
    inplace: bool
    labels: bool = True
    strict: bool = False


class Wrapper:
    """A kernel as other kernels see it: a function to be run as part of the caller."""

    _inlined: Inlined | None
    _owns_out: bool
