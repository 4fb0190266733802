"""The op record, and the table of all records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from tilewise._errors import BadValueError
from tilewise.ir.dtypes import HALVES, DType
from tilewise.ops.numerics.value import Value
from tilewise.ops.promotion import Rule

Precision = Literal["fast", "high", "exact"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
DEFAULT_PRECISION: Precision = "high"


class Goal(NamedTuple):
    """What an expansion is asked for: a precision, in the dtype that the result is stored as."""

    precision: Precision
    dtype: DType

    @property
    def is_half(self) -> bool:
        return self.dtype in HALVES


@dataclass(frozen=True)
class Op:
    """Everything that Tilewise knows about one op."""

    name: str
    summary: str
    arity: int
    # The dtypes of its operands and result.
    rule: Rule
    # (goal, *operands) to primitives. 16-bit floats arrive and leave as float32.
    expand: Callable[..., Value]
    # The same function on NumPy arrays (float64 for floats), sharing no code with `expand`.
    reference: Callable[..., Any]
    # (the mpmath module, *operands): for results too close to call in float64. Only ops that
    # approximate have it; the others are exact at every precision.
    precise: Callable[..., Any] | None = None
    # (the result's gradient, the result, *operands), all traced, to the operand's gradient, or a
    # tuple with one per operand (None where none flows). None: the gradient is zero.
    derivative: Callable[..., Any] | None = None
    # The ONNX op type and the NumPy ufunc that mean just this op.
    onnx: str | None = None
    ufunc: str | None = None
    # Whether it is a function of the `tilewise` namespace with the standard signature.
    public: bool = True


OPS: dict[str, Op] = {}


def register(op: Op) -> None:
    OPS[op.name] = op


def as_precision(name: object) -> Precision:
    for precision in PRECISIONS:
        if str(name).lower() == precision:
            return precision
    raise BadValueError(f"Unknown precision {name!r}. Use one of: {', '.join(PRECISIONS)}.")
