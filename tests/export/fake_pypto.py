"""A stand-in for the `pypto` module, in NumPy, that keeps to the limits in its API reference."""

import operator
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import scipy.special

_DTYPES = {"FP32": "float32", "FP16": "float16", "BF16": ml_dtypes.bfloat16, "BOOL": "bool"}
_DTYPES |= {name.upper(): name for name in ("int8", "uint8", "int16", "int32", "int64")}
_CASTS = {
    "float32": "float16 bfloat16 int64 int32 int16",
    "float16": "float32 int32 int16 int8 uint8",
    "bfloat16": "float32 int32",
    "int32": "float32 int64 int16 float16",
    "int16": "float32 float16",
    "int64": "float32 int32",
    "int8": "float16",
    "uint8": "float16",
}
_SAME_AS_NUMPY = (
    "exp log sqrt reciprocal abs ceil floor trunc round isfinite sin cos sinh cosh asin acos atan "
    "asinh acosh atanh minimum maximum fmod remainder add bitwise_and bitwise_or bitwise_xor "
    "bitwise_not bitwise_left_shift bitwise_right_shift"
)
_OTHERS = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "floor_div": np.floor_divide,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "relu": lambda x: np.maximum(x, 0),
}
_FLOATS, _BITS = "float32 float16 bfloat16", "int8 uint8 int16 uint16"
_TAKES = {
    **dict.fromkeys(["add", "sub", "mul", "neg", "remainder"], f"{_FLOATS} int16 int32"),
    **dict.fromkeys(["minimum", "maximum"], f"{_FLOATS} int16 int32"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], _BITS),
    "fmod": _FLOATS,
    "floor_div": f"{_FLOATS} int8 uint8 int32",
}
_BUFFER_BYTES = 196_608


def _within_limits(pypto, name, function):
    def call(*operands, **options):
        result = function(*operands, **options)
        tensors = [it for it in (*operands, result) if isinstance(it, np.ndarray)]
        assert name not in _TAKES or result.dtype.name in _TAKES[name].split()
        assert all(pypto.tiles[-1][-1] * it.itemsize % 32 == 0 for it in tensors)
        sizes = {id(it): it.itemsize for it in tensors}
        assert np.prod(pypto.tiles[-1]) * sum(sizes.values()) <= _BUFFER_BYTES
        return result

    return call


def _checked(function, *, takes_bool=False):
    def call(first, *others):
        operands = [other for other in others if not isinstance(other, str)]
        assert isinstance(first, np.ndarray), "the first operand is a tensor"
        assert 1 <= first.ndim <= 4
        assert (first.dtype == bool) == takes_bool
        for other in operands:
            assert getattr(other, "dtype", first.dtype) == first.dtype
            assert not isinstance(other, np.ndarray) or other.ndim == first.ndim
        return function(first, *operands)

    return call


def _element(value, dtype):
    """A bare float is a float32 element, and must match the tensor beside it."""
    typed = np.float32(value) if type(value) is float else value
    assert dtype in (None, typed.dtype)
    return typed


def _where(condition, chosen, otherwise):
    chosen = _element(chosen, None)
    assert condition.dtype == bool != chosen.dtype
    return np.where(condition, chosen, _element(otherwise, chosen.dtype))


def _cast(x, dtype, mode=np.rint, satmode=None):
    assert dtype.name in _CASTS[x.dtype.name].split()
    if dtype.kind in "iu" and x.dtype.kind not in "iu":
        assert satmode == "ON"
        limits = np.iinfo(dtype)
        return np.clip(mode(x.astype(float)), limits.min, limits.max).astype(dtype)
    return x.astype(dtype)


def _reduction(pypto, function, dtypes):
    def call(x, dim, keepdim=False):
        assert x.dtype.name in dtypes.split()
        assert 1 <= x.ndim == len(pypto.tiles[-1]) <= 4
        assert np.prod(pypto.tiles[-1]) * x.itemsize <= 64 * 1024
        return function.reduce(x, dim, x.dtype, keepdims=keepdim)

    return _within_limits(pypto, "reduction", call)


def _view(x, shape, offsets):
    ends = np.add(offsets, shape)
    assert len(shape) == x.ndim
    assert min(offsets) >= 0
    assert (ends <= x.shape).all()
    return x[tuple(map(slice, offsets, ends))]


def _module():
    pypto = ModuleType("pypto")
    functions = {name: getattr(np, name) for name in _SAME_AS_NUMPY.split()} | _OTHERS
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        compare = getattr(operator, name)
        functions[name] = lambda a, b, compare=compare: compare(a, _element(b, a.dtype))
    vars(pypto).update({name: _checked(function) for name, function in functions.items()})
    vars(pypto).update({f"DT_{name}": np.dtype(dtype) for name, dtype in _DTYPES.items()})
    vars(pypto).update(
        tiles=[],
        set_vec_tile_shapes=lambda *tile: pypto.tiles.append(tile),
        frontend=SimpleNamespace(jit=lambda function: function),
        Tensor=lambda shape, dtype: dtype,
        Element=lambda dtype, value: dtype.type(value),
        CastMode=SimpleNamespace(CAST_RINT=np.rint, CAST_TRUNC=np.trunc, CAST_FLOOR=np.floor),
        SaturationMode=SimpleNamespace(ON="ON"),
        PrecisionType=SimpleNamespace(HIGH_PRECISION="high", INTRINSIC="bare"),
        logical_and=_checked(np.logical_and, takes_bool=True),
        logical_not=_checked(np.logical_not, takes_bool=True),
        where=_where,
        cast=_cast,
        clone=np.copy,
        reshape=np.reshape,
        expand_clone=np.broadcast_to,
        full=lambda shape, value, dtype: np.full(shape, _element(value, dtype)),
    )

    def concat(tensors, dim):
        assert 2 <= len(tensors) <= 128
        assert tensors[0].ndim == len(pypto.tiles[-1])
        return np.concatenate(tensors, dim, casting="no")

    def arange(start, end, step):
        assert len(pypto.tiles[-1]) == 1
        return np.arange(start, end, step, np.int32)

    vars(pypto).update(
        # What a maximum does with NaN is not specified, so these lose it.
        amax=_reduction(pypto, np.fmax, f"{_FLOATS} int16 int32"),
        amin=_reduction(pypto, np.fmin, f"{_FLOATS} int16 int32"),
        sum=_reduction(pypto, np.add, "float32 bfloat16 int16 int32"),
        prod=_reduction(pypto, np.multiply, "float32 int16 int32"),
        view=_view,
        concat=_within_limits(pypto, "concat", concat),
        arange=_within_limits(pypto, "arange", arange),
    )
    for name in (*functions, "cast", "where", "logical_and", "logical_not"):
        setattr(pypto, name, _within_limits(pypto, name, getattr(pypto, name)))
    return pypto


@np.errstate(all="ignore")
def run_source(source, name, tensors):
    """Call the kernel on its inputs and outputs. Returns the tile shapes that it set."""
    pypto, scope = _module(), {}
    with mock.patch.dict(sys.modules, pypto=pypto):
        exec(source, scope)
    assert list(scope[name].__annotations__.values()) == [tensor.dtype for tensor in tensors]
    scope[name](*tensors)
    return pypto.tiles
