"""The short lists of what is known about other code. Whatever is in none may do anything."""

import builtins
import dis
import functools
import inspect
import itertools
import operator
import sys
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from tilewise._forking import imported


class Effect(IntEnum):
    # The result follows from the operands, and nothing else happens.
    PURE = 0
    # It has side effects, but writes to no array and keeps no operand.
    HARMLESS = 1
    # The same, but it keeps its operands.
    STORES = 2
    UNKNOWN = 3


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_TRANSPARENT_BUILT_INS = words("""
    abs all any ascii bin bool chr complex delattr dict divmod enumerate filter float format
    frozenset hash hex int iter list map max min next object oct ord pow range repr reversed round
    set setattr slice sorted str sum tuple zip
    """)
# These reach their operands through special methods alone, and so can take proxies as they are.
TRANSPARENT = frozenset(
    id(value)
    for value in (
        *(getattr(builtins, name) for name in _TRANSPARENT_BUILT_INS),
        *(getattr(operator, name) for name in operator.__all__),
        *(value for value in vars(itertools).values() if isinstance(value, type)),
        *(functools.reduce, functools.partial, typing.cast, type(None)),
    )
)

CONTAINERS = (list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict, MappingProxyType)
VIEWS_OF_DICTIONARIES = tuple(
    type(view)
    for own in (dict[Any, Any](), OrderedDict())
    for view in (own.keys(), own.values(), own.items())
)
NUMBERS = (int, float, complex)

_READING_METHODS = words("""
    get keys values items index count copy union intersection difference issubset issuperset
    isdisjoint
    """)
_STORING_METHODS = words("""
    append appendleft extend insert pop popleft popitem clear add discard update setdefault reverse
    """)
_LOGGING_METHODS = words("debug info warning error critical exception log")

# NumPy's pure functions and methods, by how many leading arguments may be arrays. Any later one
# might be `out`.
_ARRAYS_FIRST = {
    1: """
    all any amax amin angle argmax argmin argpartition argsort argwhere around array asanyarray
    asarray asarray_chkfinite ascontiguousarray asfortranarray astype concatenate conj conjugate
    copy count_nonzero cumprod cumsum cumulative_prod cumulative_sum diagonal fix flatnonzero
    flatten imag isneginf isposinf item max mean median min nanargmax nanargmin nancumprod
    nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd nansum nanvar nonzero partition prod
    ptp ravel real round sort stack std sum tobytes tolist trace transpose var view
    accumulate reduce is_integer __array_namespace_info__ capabilities default_device default_dtypes
    devices dtypes
    """,
    2: """
    choose compress dot nanpercentile nanquantile outer percentile quantile reduceat take
    """,
    3: "clip",
    sys.maxsize: """
    allclose append arange array_equal array_equiv array_split atleast_1d atleast_2d atleast_3d
    average bartlett bincount blackman block broadcast_arrays broadcast_shapes broadcast_to
    can_cast column_stack convolve corrcoef correlate cov cross delete diag diag_indices diagflat
    diff digitize dsplit dstack dtype ediff1d einsum empty empty_like expand_dims extract eye finfo
    flip fliplr flipud full full_like geomspace gradient hamming hanning histogram histogram2d
    histogram_bin_edges hsplit hstack i0 identity iinfo indices inner insert interp intersect1d
    isclose iscomplex iscomplexobj isdtype isin isreal isrealobj isscalar issubdtype iterable ix_
    kaiser kron lexsort linspace logspace meshgrid min_scalar_type moveaxis ndim ones ones_like pad
    polyfit polyval promote_types ravel_multi_index real_if_close repeat reshape result_type roll
    rollaxis rot90 searchsorted select setdiff1d shape sinc size sliding_window_view split squeeze
    swapaxes take_along_axis tensordot tile trapezoid tri tril tril_indices triu triu_indices
    union1d unique unravel_index unstack unwrap vander vdot vsplit vstack where zeros zeros_like
    """,
}
_MOST_ARRAYS = {name: most for most, names in _ARRAYS_FIRST.items() for name in names.split()}
_MAKERS = (np.zeros, np.ones, np.empty, np.full, np.arange, np.linspace, np.eye, np.indices)
_SORTING_METHODS = ("sort", "partition")
_WRITING_KEYWORDS = ("out", "overwrite_input")

# Their own code looks at its callers' frames, is too large to follow, or has arrays of its own.
_UNFOLLOWED = words("""
    numpy tilewise torch jax cupy dask distributed pandas xarray polars pyarrow pint numba
    matplotlib tqdm pytest _pytest
    """)
_FOLLOWED_PARTS = (
    "numpy.polynomial.",
    "numpy.lib._polynomial",
    "tilewise.frontends.python.forwarding",
)
# With these, code reaches variables or objects past the membrane.
_BYPASSES = words("""
    globals locals vars dir eval exec breakpoint _getframe currentframe __globals__ __closure__
    f_globals f_locals tb_frame gi_frame __traceback__ __new__ __setattr__ __delattr__
    __getattribute__
    """)
_BYPASSING_INSTRUCTIONS = {
    "DELETE_GLOBAL": "deletes a global",
    "LOAD_BUILD_CLASS": "defines a class",
    **dict.fromkeys(
        ("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"), "matches on a type or a structure"
    ),
}
_SUSPENDED = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class CodeFacts(NamedTuple):
    # Why it can't run on proxies, as the end of a sentence.
    obstacle: str | None
    tests_identity: bool
    # Whether it may have `is True` or `is False`.
    tests_flags: bool
    # Whether it may format with `%`, which tells a tuple by its type.
    formats: bool


@lru_cache(maxsize=1024)
def facts_of(code: CodeType) -> CodeFacts:
    """From which names and instructions occur, and never from their order."""
    inner = [facts_of(const) for const in code.co_consts if isinstance(const, CodeType)]
    names = {step.opname for step in dis.get_instructions(code)}
    constants = set(map(type, code.co_consts))
    has_super = "STORE_GLOBAL" in names and "super" in code.co_names
    obstacles = [
        *(f"uses {name}" for name in sorted(_BYPASSES.intersection(code.co_names))),
        *(words for name, words in _BYPASSING_INSTRUCTIONS.items() if name in names),
        *(["assigns a global and uses super"] if has_super else []),
        *(["joins bytes"] if "join" in code.co_names and bytes in constants else []),
        *(["is asynchronous"] if code.co_flags & _SUSPENDED else []),
        *(facts.obstacle for facts in inner if facts.obstacle),
    ]
    return CodeFacts(
        next(iter(obstacles), None),
        "IS_OP" in names
        or not {"is_", "is_not"}.isdisjoint(code.co_names)
        or any(facts.tests_identity for facts in inner),
        ("IS_OP" in names and bool in constants) or any(facts.tests_flags for facts in inner),
        any(type(const) is str and "%" in const for const in code.co_consts)
        or any(facts.formats for facts in inner),
    )


@lru_cache(maxsize=256)
def operators_on(code: CodeType, line: int) -> frozenset[str]:
    """Such as "+" and "+="."""
    steps = (step for step in dis.get_instructions(code) if step.opname == "BINARY_OP")
    return frozenset(s.argrepr for s in steps if s.positions and s.positions.lineno == line)


@lru_cache(maxsize=256)
def callees_of(code: CodeType) -> frozenset[int]:
    """The offsets at which it loads a global only in order to call it, as in `name(...)`."""
    steps = list(dis.get_instructions(code))
    starts = {_start(step) for step in steps if step.opname.startswith("CALL")} - {None}
    return frozenset(
        step.offset
        for step, following in itertools.pairwise(steps)
        if step.opname == "LOAD_GLOBAL"
        and "NULL" in step.argrepr.split()
        and _start(step) in starts
        and _start(following) != _start(step)
    )


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    """Where the expression that an instruction ends has begun in the source."""
    place = step.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def only_compares_hashes(frame: FrameType | None) -> bool:
    """Whether the running code hashes sizes only to find the different ones among its shapes."""
    if frame is None or frame.f_globals["__name__"] != "scipy._lib._array_api":
        return False
    return frame.f_code.co_qualname.partition(".")[0] == "xp_promote"


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def is_followed(function: FunctionType) -> bool:
    """Whether a function may run inside the membrane, if its code allows."""
    return is_followed_module(str(function.__globals__.get("__name__")))


def is_followed_module(module: str) -> bool:
    if module.startswith(_FOLLOWED_PARTS):
        return True
    package = module.partition(".")[0]
    return package not in _UNFOLLOWED and package not in sys.stdlib_module_names


def can_enter(function: Any) -> bool:
    return (
        type(function) is FunctionType
        and is_followed(function)
        and not facts_of(function.__code__).obstacle
    )


def is_plain_container(kind: type) -> bool:
    return kind in CONTAINERS or kind in VIEWS_OF_DICTIONARIES or is_named_tuple(kind)


def is_named_tuple(kind: Any) -> bool:
    """Only as `namedtuple` makes it, since a subclass may override anything."""
    return isinstance(kind, type) and kind.__bases__ == (tuple,) and "_fields" in vars(kind)


def is_known_ufunc(function: Any) -> bool:
    """`np.frompyfunc` makes ufuncs too, of any code."""
    return type(function) is np.ufunc and "(vectorized)" not in function.__name__


def _module_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    return str(getattr(function, "__module__", None) or type(owner).__module__)


def is_random(function: Any) -> bool:
    module = _module_of(function)
    return module.startswith("numpy.random") or module in ("random", "_random")


def effect_of(function: Any, arrays: Sequence[bool], named: Mapping[str, Any]) -> Effect:
    """Of a call on numbers, text and arrays. `arrays` says which of its arguments are those."""
    name, package = getattr(function, "__name__", None), package_of(function)
    owner = function.__self__ if type(function) in (BuiltinMethodType, MethodType) else None
    if any(named.get(keyword) is not None for keyword in _WRITING_KEYWORDS):
        return Effect.UNKNOWN
    if is_known_ufunc(function):
        return Effect.PURE if len(arrays) <= function.nin else Effect.UNKNOWN
    module = _module_of(function)
    if is_random(function):
        return Effect.UNKNOWN if name == "shuffle" or any(arrays[2:]) else Effect.HARMLESS
    if type(owner) in CONTAINERS:
        if name in _READING_METHODS:
            return Effect.PURE
        return Effect.STORES if name in _STORING_METHODS else Effect.UNKNOWN
    if package in ("math", "cmath") or type(owner) in NUMBERS or isinstance(owner, np.dtype):
        return Effect.PURE
    if isinstance(function, type):
        if is_named_tuple(function) or (
            package in ("numpy", "ml_dtypes") and issubclass(function, np.generic)
        ):
            return Effect.PURE
        is_record = hasattr(function, "__dataclass_fields__") and not hasattr(
            function, "__post_init__"
        )
        if function is SimpleNamespace or is_record:
            return Effect.STORES
    if is_known_ufunc(owner):
        return _effect_by_name(name, arrays)
    if isinstance(owner, np.ndarray | np.generic):
        is_pure = name not in _SORTING_METHODS and type(owner).__module__ == "numpy"
        return _effect_by_name(name, [True, *arrays]) if is_pure else Effect.UNKNOWN
    if module.startswith(("numpy.linalg", "numpy.fft")):
        return (
            Effect.PURE if module.startswith("numpy.linalg") or len(arrays) < 5 else Effect.UNKNOWN
        )
    if package == "numpy" and not module.startswith("numpy.ma"):
        return _effect_by_name(name, arrays)
    if package == "tilewise":
        if name in ("kernel", "Kernel", "set_num_threads", "get_num_threads"):
            return Effect.HARMLESS
        return Effect.PURE if type(function) is FunctionType else Effect.UNKNOWN
    if function is print or package == "time" or (package, name) == ("_warnings", "warn"):
        return Effect.HARMLESS
    return Effect.HARMLESS if is_logging(function) else Effect.UNKNOWN


def _effect_by_name(name: Any, arrays: Sequence[bool]) -> Effect:
    most = _MOST_ARRAYS.get(name)
    return Effect.UNKNOWN if most is None or any(arrays[most:]) else Effect.PURE


def asks_about_types(function: Any, arguments: Iterable[Any]) -> bool:
    """Libraries memoize their tests of classes and modules, which shows that those are pure."""
    kinds = {type if issubclass(type(one), type) else type(one) for one in arguments}
    kinds -= {str, bool, type(None)}
    is_memoized = type(function) is type(facts_of) and function.cache_parameters()["maxsize"] != 0
    return is_memoized and bool(kinds) and kinds <= {type, ModuleType}


def is_logging(function: Any) -> bool:
    return package_of(function) == "logging" and function.__name__ in _LOGGING_METHODS


def is_grid(value: Any) -> bool:
    """As `np.mgrid` and `np.r_`, which are subscripted and not called."""
    return any(value is grid for grid in (np.mgrid, np.ogrid, np.r_, np.c_))


def makes_from_sizes(function: Any) -> bool:
    """Whether it makes an array that may be large from a few numbers."""
    return function in _MAKERS or getattr(function, "__self__", None) in (np.mgrid, np.ogrid)


def traceable(function: Any) -> Any:
    """The function itself, unless it follows none of NumPy's protocols for other arrays."""
    if type(function) is np.ufunc or package_of(function) != "numpy":
        return function
    forms = imported("tilewise.frontends.python.forms.protocols")
    if type(function) is MethodType:
        grid = forms.GRID_STAND_INS.get(function.__self__)
        return function if grid is None else grid.__getitem__
    return forms.STAND_INS.get(function) or forms.GRID_STAND_INS.get(function, function)


def as_ufunc(function: Any) -> Any:
    """Under SCIPY_ARRAY_API, SciPy's ufuncs lie inside functions of the same names."""
    # Others of SciPy's wrappers have a `__wrapped__` too, and give something else.
    home = function.__globals__.get("__name__") if type(function) is FunctionType else None
    if not str(home).startswith("scipy.special."):
        return function
    inner = getattr(function, "__wrapped__", None)
    return inner if type(inner) is np.ufunc else function


def spelling_of(function: Any) -> str:
    """Roughly as the user wrote it."""
    name = str(getattr(function, "__name__", type(function).__name__))
    owner = getattr(function, "__self__", None)
    if type(owner) is np.ufunc:
        return f"{spelling_of(owner)}.{name}"
    if vars(np).get(name) is function:
        return f"np.{name}"
    if type(function) is np.ufunc:
        is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is not None
        return f"scipy.special.{name}" if is_scipys else name
    module = str(getattr(function, "__module__", None) or "")
    if module.startswith("numpy."):
        return f"np.{module.split('.')[1]}.{name}"
    if module == "math" or package_of(function) == "torch":
        return f"{package_of(function)}.{name}"
    if package_of(function) == "tilewise":
        return name if name.startswith(".") else f"tw.{name}"
    if type(function) in (BuiltinMethodType, MethodType) and not inspect.ismodule(owner):
        return f".{name}"
    return name
