"""Which ops the costly comparisons between back ends cover.

TILEWISE_TEST_EVERYTHING=1 takes every op in every dtype, which needs some minutes.
"""

import os
from functools import cache

from tilewise.ir.dtypes import FLOATS
from tilewise.ops.registry import OPS
from tools.op_matrix import EVERY_DTYPE, conversion_entries, op_entries

EVERYTHING = bool(os.environ.get("TILEWISE_TEST_EVERYTHING"))


@cache
def chosen_entries(dtype, *complete):
    """Every op and precision in the `complete` dtypes. Of the rest, each takes its own sample."""
    if EVERYTHING:
        return op_entries(dtype) + conversion_entries(dtype)
    # On integers a transcendental op is a conversion, and then the code of a float type.
    names = [name for name, op in OPS.items() if dtype in FLOATS or not op.precise]
    ops, conversions = op_entries(dtype, names), conversion_entries(dtype)
    sample = slice(EVERY_DTYPE.index(dtype), None, 2 * len(EVERY_DTYPE))
    return ops + conversions[sample] if dtype in complete else (ops + conversions)[sample]
