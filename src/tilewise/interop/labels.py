"""The labels of pandas and xarray arguments, and whether they agree with their positions."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tilewise._errors import BadValueError

PANDAS_TYPES = ("Series", "DataFrame")
XARRAY_TYPES = ("DataArray", "Variable", "Dataset")
LABELLED_TYPES = (
    *(("pandas", name) for name in PANDAS_TYPES),
    *(("xarray", name) for name in XARRAY_TYPES),
)


class Axis(NamedTuple):
    # xarray's name for the dimension.
    name: Hashable | None
    # A pandas Index.
    labels: Any | None


def is_instance(value: Any, module: str, *names: str) -> bool:
    """`isinstance` for a library's classes, without importing the library."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in names))


def is_subclass(kind: type, module: str, name: str) -> bool:
    """`issubclass` for a library's class, without importing the library."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(kind, base)


def labelled_axes(value: Any) -> list[Axis]:
    if is_instance(value, "pandas", *PANDAS_TYPES):
        return [Axis(None, index) for index in value.axes]
    if is_instance(value, "xarray", "DataArray"):
        return [Axis(name, value.indexes.get(name)) for name in value.dims]
    if is_instance(value, "xarray", "Variable"):
        return [Axis(name, None) for name in value.dims]
    return []


def check_labels(arguments: Sequence[Any]) -> None:
    """Refuse arguments whose library would pair other elements than broadcasting does."""
    names: dict[int, Hashable] = {}
    indexes: dict[int, Any] = {}
    for argument in arguments:
        for place, (name, index) in enumerate(reversed(labelled_axes(argument))):
            if name is not None and names.setdefault(place, name) != name:
                _refuse(f"the dimension {name!r} of one lies where another has {names[place]!r}")
            if index is not None and not indexes.setdefault(place, index).equals(index):
                _refuse("their indexes differ" + ("" if name is None else f" along {name!r}"))


def _refuse(cause: str) -> None:
    raise BadValueError(
        f"The arguments' labels disagree with their positions: {cause}. To align them, compute "
        "in a kernel with labels=True, the default. To pair them by position, pass their .values."
    )
