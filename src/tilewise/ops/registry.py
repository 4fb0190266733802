"""The op record, and the table of all records."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, ParamSpec, get_args

import numpy as np

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import FLOATS, HALVES, DType
from tilewise.ops.numerics.fits import Constants, Fit
from tilewise.ops.numerics.value import Value
from tilewise.ops.promotion import Rule, floating

if TYPE_CHECKING:
    from tilewise.ops.traced import Traced

Precision = Literal["fast", "high", "exact"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
DEFAULT_PRECISION: Precision = "high"

# The largest errors that are promised, in ULP.
CORRECTLY_ROUNDED = 0.5
FLOAT32_BOUNDS = {"fast": 3.5, "high": 1.0, "exact": CORRECTLY_ROUNDED}
# "high" rounds a float32 that is within 1 ULP, which is at most 2**-13 of a 16-bit ULP.
HALF_BOUNDS = {"fast": 1.0, "high": 0.501, "exact": CORRECTLY_ROUNDED}

_Fields = ParamSpec("_Fields")


class Goal(NamedTuple):
    """What an expansion is asked for: a precision, in the dtype that the result is stored as."""

    precision: Precision
    dtype: DType

    @property
    def is_half(self) -> bool:
        return self.dtype in HALVES


class Option(NamedTuple):
    """A keyword of an op's function, and the op that each value picks. The first is the default."""

    keyword: str
    ops: Mapping[str, str]


class Definition(NamedTuple):
    """An op in terms of other ops, for a target that lacks it."""

    formula: Callable[..., "Traced"]
    # What `legalize` calls it in its report. None: it is not offered to `legalize`.
    strategy: str | None
    # Whether it holds for signed integers and bool too.
    integers: bool = False
    # Whether tile plans use it, in float32, rather than the op's expansion.
    tiles: bool = False
    # ... but only on chips that can't read a float's bits, which the expansion would need.
    without_bits: bool = False


def identity(
    strategy: str, formula: Callable[..., "Traced"], *, integers: bool = False
) -> Definition:
    """For NPUs: as few ops as can be, equal on finite real numbers. Operands are `Tensor`s."""
    return Definition(formula, strategy, integers)


def composition(formula: Callable[..., "Traced"], *, without_bits: bool = False) -> Definition:
    """For tile plans, where an expansion needs float64 or a true fma.

    It avoids cancellation and early overflow and keeps the special values, but has no bound.
    """
    return Definition(formula, None, tiles=True, without_bits=without_bits)


@dataclass(frozen=True)
class Op:
    """Everything that Tilewise knows about one op."""

    name: str
    summary: str
    _: KW_ONLY
    arity: int = 1
    # The dtypes of its operands and result.
    rule: Rule = floating
    # (goal, *operands) to primitives. 16-bit floats arrive and leave as float32.
    expand: Callable[..., Value]
    # The same function on NumPy arrays (float64 for floats), sharing no code with `expand`.
    # If it is a ufunc, it gives `arity` and `ufunc`.
    reference: Callable[..., Any]
    # (the mpmath module, *operands): for results too close to call in float64. Only ops that
    # approximate have it; the others are correctly rounded at every precision.
    precise: Callable[..., Any] | None = None
    # (the result's gradient, the result, *operands), all traced, to the operand's gradient, or a
    # tuple with one per operand (None where none flows). None: the gradient is zero.
    derivative: Callable[..., Any] | None = None
    # Its polynomials and tables, by the names that expansions ask for them.
    fits: Mapping[str, Fit | Constants] = field(default_factory=dict)
    # Tried in this order.
    definitions: tuple[Definition, ...] = ()
    option: Option | None = None
    # Values of its last operand that cost far less as constants. Its function compiles them in.
    cheap_constants: tuple[float, ...] = ()
    # By precision, where they are not the usual ones: its bounds in 16 bits, and the value whose
    # ULP is the smallest that errors are counted in.
    half_bounds: Mapping[str, float] = field(default_factory=dict)
    ulp_floors: Mapping[str, float] = field(default_factory=dict)
    # (*operands), as arrays, to where `ulp_floors` apply.
    floors_where: Callable[..., Any] = lambda *operands: True
    # The ONNX op type, PyTorch's ATen op and the NumPy ufunc that mean just this op.
    onnx: str | None = None
    aten: str | None = None
    ufunc: str | None = None
    # Whether it is a function of the `tilewise` namespace that is made from this record.
    public: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.reference, np.ufunc):
            object.__setattr__(self, "ufunc", self.reference.__name__)
            object.__setattr__(self, "arity", self.reference.nin)

    @property
    def identities(self) -> list[Definition]:
        return [it for it in self.definitions if it.strategy]

    @property
    def compositions(self) -> list[Definition]:
        return [it for it in self.definitions if it.tiles]

    def bound(self, dtype: DType, precision: Precision) -> float:
        """The largest error allowed in a result of this dtype."""
        if dtype not in FLOATS:
            return 0.0
        usual = HALF_BOUNDS if dtype in HALVES else FLOAT32_BOUNDS
        bound = usual[precision] if self.precise else CORRECTLY_ROUNDED
        return self.half_bounds.get(precision, bound) if dtype in HALVES else bound


OPS: dict[str, Op] = {}


def _registering(make: Callable[_Fields, Op]) -> Callable[_Fields, None]:
    def register(*args: _Fields.args, **fields: _Fields.kwargs) -> None:
        op = make(*args, **fields)
        OPS[op.name] = op

    return register


register = _registering(Op)


def as_precision(name: object) -> Precision:
    for precision in PRECISIONS:
        if str(name).lower() == precision:
            return precision
    raise BadValueError(f"Unknown precision {name!r}. Use one of: {', '.join(PRECISIONS)}.")
