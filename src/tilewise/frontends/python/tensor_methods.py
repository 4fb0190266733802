"""The methods and indices that mean one thing on a tensor and another on a NumPy array."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewise._errors import UnsupportedError
from tilewise.ir.dtypes import INT64, DType


def _differs(name: str, meaning: str, spelled: str) -> str:
    return f"In PyTorch, .{name} {meaning}, and in NumPy it does not. Write {spelled}."


def tensor_method(
    name: str, arguments: Sequence[Any], named: Mapping[str, Any]
) -> tuple[str, str | None]:
    """A call that PyTorch would reject can only be NumPy's."""
    if name in ("std", "var") and named.keys().isdisjoint(("ddof", "correction", "dtype")):
        meaning = "divides by one less than the count"
        raise UnsupportedError(_differs(name, meaning, f"np.{name}(x), or name ddof="))
    if name == "repeat" and "axis" not in named:
        raise UnsupportedError(_differs(name, "tiles the whole", "np.tile or np.repeat"))
    if name == "transpose" and len(arguments) == 2:
        return "swapaxes", None
    if name == "flatten" and not arguments and not named:
        return "ravel", None
    if name in ("max", "min") and (arguments or "axis" in named):
        meaning = "along an axis gives values and indices"
        return name, _differs(name, meaning, f"np.{name}(x, axis) or np.arg{name}(x, axis)")
    return name, None


def differs_on_tensors(name: str, arguments: Sequence[Any], named: Mapping[str, Any]) -> bool:
    try:
        return name != "flatten" and tensor_method(name, arguments, named) != (name, None)
    except UnsupportedError:
        return True


def check_scan(name: str, array: Any, arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
    """For a method of a tensor. Only a scan along an axis asks for the rank."""
    if name in ("cumsum", "cumprod") and (arguments or "axis" in named) and not array.ndim:
        raise UnsupportedError(_differs(name, "leaves a scalar a scalar", f"np.{name}(x)"))


def outline(parts: Sequence[Any], dtype_of: Callable[[Any], DType | None]) -> list[Any]:
    """An index, with the dtype of each array or list in its place, and 0 for each integer.

    `dtype_of` gives None for a part that is no array.
    """

    def outlined(part: Any) -> Any:
        if part is None or part is ... or type(part) is slice:
            return part
        dtype = INT64 if type(part) is list else dtype_of(part)
        return 0 if dtype is None else dtype

    return list(map(outlined, parts))
