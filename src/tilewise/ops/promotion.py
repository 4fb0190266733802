"""Dtype rules: what an op converts its operands to, and what it returns. They are NumPy 2's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tilewise._errors import BadTypeError
from tilewise.ir.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT64,
    FLOATS,
    INT8,
    INT64,
    INTEGERS,
    UINT64,
    DType,
    common_dtype,
)


class Operand(NamedTuple):
    """A value's type. Python scalars are weak: they adopt the dtype of the arrays beside them."""

    dtype: DType
    weak: bool = False


class Typing(NamedTuple):
    operands: tuple[DType, ...]
    result: DType


# A rule raises BadTypeError with the end of a sentence that starts with the op's name.
Rule: TypeAlias = Callable[[Sequence[Operand]], Typing]


def promoted(operands: Sequence[Operand]) -> DType:
    strong = [operand.dtype for operand in operands if not operand.weak]
    weak = [operand.dtype for operand in operands if operand.weak]
    if not strong:
        return common_dtype(weak)
    dtype = common_dtype(strong)
    if FLOAT64 in weak and dtype not in FLOATS:
        return FLOAT64
    return INT64 if dtype == BOOL and any(it != BOOL for it in weak) else dtype


def _all(dtype: DType, operands: Sequence[Operand]) -> Typing:
    return Typing((dtype,) * len(operands), dtype)


def same(operands: Sequence[Operand]) -> Typing:
    """Any dtype."""
    return _all(promoted(operands), operands)


def signed_arithmetic(operands: Sequence[Operand]) -> Typing:
    """Any dtype but bool."""
    if promoted(operands) == BOOL:
        raise BadTypeError("does not take bool. Use a logical op, or cast to an integer first.")
    return same(operands)


def arithmetic(operands: Sequence[Operand]) -> Typing:
    """Any dtype; bool counts as int8."""
    dtype = promoted(operands)
    return _all(INT8 if dtype == BOOL else dtype, operands)


def floating(operands: Sequence[Operand]) -> Typing:
    """Integers become the smallest float that holds them."""
    as_floats = [
        operand
        if operand.dtype in FLOATS or operand.weak
        else Operand(common_dtype([operand.dtype, FLOAT16]))
        for operand in operands
    ]
    dtype = promoted(operands)
    if dtype == INT64:  # Also bool beside a Python integer.
        dtype = FLOAT64
    elif dtype not in FLOATS:
        dtype = common_dtype([promoted(as_floats), FLOAT16])
    return _all(dtype, operands)


def true_division(operands: Sequence[Operand]) -> Typing:
    dtype = promoted(operands)
    return _all(dtype if dtype in FLOATS else FLOAT64, operands)


def bitwise(operands: Sequence[Operand]) -> Typing:
    dtype = promoted(operands)
    if dtype in FLOATS:
        given = " and ".join(operand.dtype.name for operand in operands)
        raise BadTypeError(f"takes integers or bool, not {given}. Cast to one integer type first.")
    return _all(dtype, operands)


def shift(operands: Sequence[Operand]) -> Typing:
    bitwise(operands)
    return arithmetic(operands)


def predicate(operands: Sequence[Operand]) -> Typing:
    return Typing((operands[0].dtype,), BOOL)


def logical(operands: Sequence[Operand]) -> Typing:
    return _all(BOOL, operands)


def comparison(operands: Sequence[Operand]) -> Typing:
    """Integers compare exactly, even where no one dtype holds both."""
    dtypes = tuple(operand.dtype for operand in operands)
    if not all(dtype in INTEGERS for dtype in dtypes):
        return Typing(same(operands).operands, BOOL)
    if common_dtype(dtypes) == FLOAT64:
        return Typing(tuple(UINT64 if dtype == UINT64 else INT64 for dtype in dtypes), BOOL)
    return Typing((common_dtype(dtypes),) * 2, BOOL)


def selection(operands: Sequence[Operand]) -> Typing:
    dtype = promoted(operands[1:])
    return Typing((BOOL, dtype, dtype), dtype)
