"""Rules for element-wise ops. An op's record names its ATen op; here is where PyTorch differs."""

import math
from functools import partial, reduce
from typing import Any

from tilewise._errors import UnsupportedError
from tilewise.frontends.torch.lowering import COPIES, Site, constant, convert, rule
from tilewise.ir.dtypes import BOOL, FLOATS, HALVES, carrier
from tilewise.ops import promotion
from tilewise.ops.along.rows import to
from tilewise.ops.conversions import cast
from tilewise.ops.definitions import where
from tilewise.ops.movement.broadcasting import broadcast_like
from tilewise.ops.registry import OPS, Op
from tilewise.ops.traced import Traced, apply, clip

_MOST_INTEGER_EXPONENT = 64


def _loaded(site: Site, *operands: Any) -> list[Traced]:
    return list(map(site.load, operands))


def _as_recorded(op: Op, site: Site, *operands: Any) -> Traced:
    if len(operands) != op.arity:
        raise UnsupportedError("it has other arguments than Tilewise's op")
    if op.rule is promotion.logical:
        return apply(op.name, *(convert(operand, BOOL) for operand in operands))
    if op.rule is promotion.comparison:
        return apply(op.name, *(convert(operand, site.common) for operand in operands))
    if site.common == BOOL and op.rule in (promotion.arithmetic, promotion.shift):
        raise UnsupportedError("it is on bool")
    return apply(op.name, *_loaded(site, *operands))


for _op in OPS.values():
    if _op.aten:
        rule(_op.aten)(partial(_as_recorded, _op))


def _is_one(value: Any) -> bool:
    return not isinstance(value, Traced) and bool(value == 1)


def _scaled_sum(site: Site, a: Traced, b: Traced, alpha: Any) -> Any:
    scale = site.load(alpha)
    return apply("fma", b, scale, a) if site.common in FLOATS else a + b * scale


@rule("add")
def _add(site: Site, a: Any, b: Any, alpha: Any) -> Any:
    a, b = _loaded(site, a, b)
    return a + b if _is_one(alpha) else _scaled_sum(site, a, b, alpha)


@rule("sub")
def _subtract(site: Site, a: Any, b: Any, alpha: Any) -> Any:
    a, b = _loaded(site, a, b)
    return a - b if _is_one(alpha) else _scaled_sum(site, a, -b, alpha)


@rule("rsub")
def _subtract_from(site: Site, a: Any, b: Any, alpha: Any) -> Any:
    return _subtract(site, b, a, alpha)


@rule("prims.fma")
def _fused_multiply_add(site: Site, a: Any, b: Any, c: Any) -> Any:
    """Dynamo writes `addcmul_` and its kin with it. Eager keeps their scalars in float32."""
    a, b, c = site.load(a), site.load_factor(b), site.load(c)
    return apply("fma", a, b, c) if site.common in FLOATS else a * b + c


@rule("mul")
def _multiply(site: Site, a: Any, b: Any) -> Any:
    return site.load(a) * site.load_factor(b)


def _by_divisor(name: str, site: Site, a: Any, b: Any) -> Traced:
    if site.common not in FLOATS and constant(b, "integer divisor") == 0:
        raise UnsupportedError("PyTorch raises an error for it")
    return apply(name, *_loaded(site, a, b))


for _name in ("floor_divide", "remainder", "fmod"):
    rule(_name)(partial(_by_divisor, _name))


@rule("div", "prims.div")
def _divide(site: Site, a: Any, b: Any, rounding: str | None = None) -> Any:
    if site.common in HALVES and rounding:
        raise UnsupportedError("PyTorch rounds its steps to 16 bits")
    if rounding == "floor":
        return _by_divisor("floor_divide", site, a, b)
    if site.common not in FLOATS:
        return _by_divisor("floor_divide", site, a - _by_divisor("fmod", site, a, b), b)
    quotient = apply("divide", site.load(a), site.load_factor(b))
    return apply("trunc", quotient) if rounding else quotient


@rule("floor_divide")
def _floor_divide(site: Site, a: Any, b: Any) -> Any:
    return _divide(site, a, b, "floor")


@rule("pow")
def _power(site: Site, base: Any, exponent: Any) -> Any:
    x = site.load(base)
    if site.common not in FLOATS:
        if not 0 < constant(exponent, "integer exponent") <= _MOST_INTEGER_EXPONENT:
            raise UnsupportedError("its exponent is out of range")
        return reduce(lambda a, b: a * b, [x] * int(exponent))
    if not isinstance(exponent, Traced) and abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    return apply("pow", x, site.load(exponent))


@rule("sign", "sgn")
def _sign(site: Site, x: Traced) -> Any:
    """PyTorch's `sign`, which is zero for NaN."""
    return x if x.dtype == BOOL else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@rule("signbit")
def _sign_bit(site: Site, x: Traced) -> Any:
    return (apply("copysign", 1, x) if x.dtype in FLOATS else x) < 0


def _ignoring_nan(extreme: str, site: Site, a: Any, b: Any) -> Any:
    a, b = (convert(operand, site.dtype) for operand in (a, b))
    return where(a != a, b, where(b != b, a, apply(extreme, a, b)))


rule("fmax")(partial(_ignoring_nan, "maximum"))
rule("fmin")(partial(_ignoring_nan, "minimum"))


@rule("where")
def _where(site: Site, condition: Traced, a: Any, b: Any) -> Any:
    return where(condition, convert(a, site.dtype), convert(b, site.dtype))


@rule("masked_fill")
def _masked_fill(site: Site, x: Traced, mask: Traced, value: Any) -> Any:
    return _where(site, mask, value, x)


@rule("clamp")
def _clamp(site: Site, x: Any, low: Any, high: Any) -> Any:
    return clip(
        *(None if operand is None else convert(operand, site.dtype) for operand in (x, low, high))
    )


rule("clamp_min")(lambda site, x, low: _clamp(site, x, low, None))
rule("clamp_max")(lambda site, x, high: _clamp(site, x, None, high))


@rule("gelu")
def _gelu(site: Site, x: Traced, approximate: str) -> Any:
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


@rule("softplus")
def _softplus(site: Site, x: Traced, beta: Any, threshold: Any) -> Any:
    wide = to(x, carrier(x.dtype))
    scaled = wide if _is_one(beta) else wide * beta
    smooth = apply("softplus", scaled)
    return where(scaled > threshold, wide, smooth if _is_one(beta) else smooth / beta)


@rule("logit")
def _logit(site: Site, x: Any, eps: float | None) -> Any:
    x = site.load(x)
    if eps is not None and eps >= 0:
        low = convert(eps, x.dtype)
        high = cast(1 - low, x.dtype)
        x = where(x < low, low, where(x > high, high, x))
    return apply("logit", x)


@rule("digamma")
def _digamma(site: Site, x: Any) -> Any:
    """PyTorch's `digamma`, which is NaN at the negative poles, and infinite only at zero."""
    x = site.load(x)
    return where((x < 0) & (x == apply("floor", x)), math.nan, apply("digamma", x))


@rule("_to_copy", "prims.convert_element_type")
def _converted(site: Site, x: Traced, *_: Any) -> Any:
    return convert(x, site.dtype)


@rule("clone", "lift_fresh_copy", kind=COPIES)
def _cloned(site: Site, x: Traced, *_: Any) -> Any:
    return x


@rule("copy", "copy_", kind=COPIES)
def _copied(site: Site, model: Traced, x: Traced, *_: Any) -> Any:
    if site.rank(1) > site.rank(0):
        raise UnsupportedError("its source has more axes")
    return broadcast_like(convert(x, site.dtype), model)


@rule("full_like", "fill", kind=COPIES)
def _filled(site: Site, model: Traced, value: Any, *_: Any) -> Any:
    return broadcast_like(convert(value, site.dtype), model)


rule("zeros_like", "empty_like", kind=COPIES)(lambda site, model, *_: _filled(site, model, 0))
rule("ones_like", kind=COPIES)(lambda site, model, *_: _filled(site, model, 1))


@rule("scalar_tensor", "prims.scalar_tensor", kind=COPIES)
def _scalar(site: Site, value: Any, *_: Any) -> Any:
    return convert(value, site.dtype)
