"""Rules for reductions, softmax, layer_norm, and a row times a matrix."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewise._errors import UnsupportedError
from tilewise.frontends.torch.lowering import Site, constant, convert, rule
from tilewise.ir.dtypes import FLOAT32, FLOAT64, FLOATS, carrier
from tilewise.ops.along.registry import along
from tilewise.ops.along.rows import to
from tilewise.ops.reductions.norms import norm
from tilewise.ops.traced import Traced, apply

Dims = Sequence[int] | int | None


def _axes(dims: Dims) -> tuple[int, ...] | None:
    """The axes that `dims` names. To most of PyTorch's ops, no dimensions mean all: None."""
    return (dims,) if isinstance(dims, int) else tuple(dims) if dims else None


def _over(name: str, site: Site, x: Traced, dims: Dims = None, keep: bool = False) -> Traced:
    return along(name, x, axes=_axes(dims), keepdims=keep)


def _in_result_type(
    name: str, site: Site, x: Traced, dims: Dims = None, keep: bool = False, *_: Any
) -> Traced:
    return _over(name, site, convert(x, site.dtype), dims, keep)


def _of_all(name: str, site: Site, x: Traced, *_: Any) -> Traced:
    return _in_result_type(name, site, x)


def _with_place(name: str, site: Site, *arguments: Any) -> tuple[Traced, Traced]:
    return _over(name, site, *arguments), _over(f"arg{name}", site, *arguments)


def _truth(name: str, site: Site, x: Traced, dims: Dims = None, keep: bool = False) -> Traced:
    return along(name, x, axes=() if dims == () else _axes(dims), keepdims=keep)


def _spread(name: str, site: Site, x: Traced, dims: Dims, correction: Any, keep: bool) -> Traced:
    ddof = 1 if correction is None else correction
    return along(name, x, ddof, axes=_axes(dims), keepdims=keep)


def _spread_and_mean(
    name: str, site: Site, x: Traced, dims: Dims, correction: Any, keep: bool
) -> tuple[Traced, Traced]:
    return _spread(name, site, x, dims, correction, keep), _over("mean:wide", site, x, dims, keep)


for _name, _overload in (("sum", "dim_IntList"), ("mean", "dim"), ("prod", "dim_int")):
    rule(f"{_name}.default")(partial(_of_all, _name))
    rule(f"{_name}.{_overload}")(partial(_in_result_type, _name))
for _name in ("max", "min"):
    rule(f"a{_name}", f"{_name}.default")(partial(_over, _name))
    rule(f"arg{_name}")(partial(_over, f"arg{_name}"))
    rule(f"{_name}.dim")(partial(_with_place, _name))
for _name in ("any", "all"):
    rule(_name)(partial(_truth, _name))
for _name in ("var", "std"):
    rule(f"{_name}.correction")(partial(_spread, _name))
    rule(f"{_name}_mean.correction")(partial(_spread_and_mean, _name))
for _name in ("softmax", "log_softmax"):
    rule(f"_{_name}")(partial(_in_result_type, _name))
rule("logsumexp")(partial(_in_result_type, "logsumexp"))


@rule("mm.default")
def _row_times_matrix(site: Site, row: Any, matrix: Any, bias: Traced | None = None) -> Any:
    """`costs.py` admits only one row. As in eager, 16-bit terms are added in float32."""
    if site.dtype not in FLOATS:
        raise UnsupportedError("it is a product of integers")
    wide = carrier(site.dtype)
    terms = to(matrix.T, wide) * to(row, wide)
    total = along("sum", terms, axes=(-1,), precision=None if wide == site.dtype else "fast")
    total = along("expand_dims", total, axes=(0,))
    return total if bias is None else total + to(bias, wide)


@rule("addmm.default")
def _linear(site: Site, bias: Traced, row: Any, matrix: Any, *factors: Any) -> Any:
    if any(constant(factor, "factor") != 1 for factor in factors):
        raise UnsupportedError("it has a factor")
    return _row_times_matrix(site, row, matrix, bias)


@rule("cumsum")
def _running_sum(site: Site, x: Traced, dim: int, *_: Any) -> Traced:
    """As in eager, float32 is added up in float64, and the 16-bit floats in float32."""
    x = convert(x, site.dtype)
    wide = to(x, FLOAT64 if site.dtype == FLOAT32 else carrier(site.dtype))
    # Eager starts from 0, so that no sum is -0.
    return along("cumsum", wide, axes=(dim,)) + 0 if site.rank() else x


@rule("native_layer_norm")
def _layer_norm(
    site: Site, x: Traced, shape: Sequence[Any], weight: Any, bias: Any, eps: Any
) -> tuple[Traced, ...]:
    axes = tuple(range(-len(shape), 0))
    variance = along("var:wide", x, 0, axes=axes, keepdims=True)
    mean = along("mean:wide", x, axes=axes, keepdims=True)
    return norm("layer_norm", x, eps, weight, bias, axes), mean, 1 / apply("sqrt", variance + eps)
