import subprocess
import sys

import tilewise as tw
from tools import write_declarations

OP_NAMES = """
    exp log sqrt rsqrt reciprocal abs relu ceil floor trunc isfinite bitwise_invert hub duplicate
    sin cos asin acos atan sinh cosh asinh acosh atanh erf erfc tan tanh exp2 expm1 log2 log10 log1p
    sigmoid silu gelu softplus round sign negative square isnan isinf logical_not add subtract
    multiply divide pow atan2 hypot logaddexp minimum maximum fmod remainder floor_divide copysign
    less less_equal greater greater_equal equal not_equal logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift where clip fma cast
    quantize dequantize
"""
OTHER_NAMES = ["TilewiseError", "UnsupportedError", "kernel", "get_num_threads", "set_num_threads"]


def test_every_released_name_is_still_there():
    for name in [*OP_NAMES.split(), *OTHER_NAMES]:
        assert name in tw.__all__
        assert callable(getattr(tw, name))


def test_editors_see_every_op_function():
    current = write_declarations.OUTPUT.read_text() == write_declarations.declarations()
    assert current, "Run: python -m tools.write_declarations"


def test_importing_and_calling_loads_no_heavy_library():
    code = "import sys, tilewise; tilewise.erf(tilewise.cast([0.5], 'f')); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"onnx", "onnxruntime", "torch", "scipy", "typer", "click", "rich", "dask"}
    assert "ml_dtypes" not in loaded


def test_bfloat16_works_by_name_before_ml_dtypes_is_imported():
    code = "import tilewise as tw; print(tw.add(tw.cast([1.001], 'bfloat16'), 1)[0])"
    assert float(subprocess.check_output([sys.executable, "-c", code])) == 2
