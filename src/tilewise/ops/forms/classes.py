"""What `isinstance` and `np.isscalar` say of a traced value: the same as of what it stands for."""

import dis
from types import FrameType

import numpy as np

from tilewise.ops.needs import current_run
from tilewise.ops.traced import Traced

# They ask on their caller's behalf.
_GO_BETWEENS = ("abc", "typing")
# These would go on to treat the value as a real array.
_LIBRARIES = ("numpy", "scipy", "torch", "pandas", "xarray", "dask")


def _is_type_test(frame: FrameType) -> bool:
    """NumPy's C code asks too, from the user's frame, to put operands in order."""
    while frame.f_globals.get("__name__") in _GO_BETWEENS and frame.f_back:
        frame = frame.f_back
    code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in ("tilewise", *_LIBRARIES):
        return code.co_name == "isscalar"
    return "isinstance" in code.co_names or dis.opname[code.co_code[frame.f_lasti]] == "MATCH_CLASS"


def apparent_class(value: Traced, asker: FrameType) -> type:
    run = current_run.get()
    if run is None or not _is_type_test(asker):
        return type(value)
    if value.weak:
        return type(value.dtype.type(0).item())
    if value.recorder or value.is_pythons:
        value.need_value("The kernel's function tests the type of an argument.")
    is_array = value.ndim > 0 or (value.node in run.places and value.node not in run.scalars)
    return np.ndarray if is_array else value.dtype.type
