"""Names that an exported function and its parameters can safely have."""

import ctypes
import keyword
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from tilewise._errors import BadValueError
from tilewise.ir.names import safe_identifiers

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for
    friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while
    xor xor_eq
"""
# What compilers and the standard headers define as macros or types, and no library lists.
_MACROS = """
    assert complex errno fpclassify i386 imaginary isfinite isgreater isgreaterequal isless
    islessequal islessgreater isnormal isunordered linux main math_errhandling noreturn offsetof
    signbit std stderr stdin stdout unix va_list
    EOF FILE I INFINITY NAN NULL
"""
_WORDS = frozenset((_KEYWORDS + _MACROS).split())
_TYPE_NAME = re.compile(r"(u?int\w*|size|ssize|ptrdiff|wchar|char\d+|float|double|max_align)_t")

# For platforms whose C library can't be asked. Each also exists with an f and an l at its end.
_STANDARD_FUNCTIONS = """
    abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh div erf erfc exit exp
    exp10 exp2 expm1 fabs fdim floor fma fmax fmin fmod free frexp gamma hypot isinf isnan ldexp
    lgamma log log10 log1p log2 logb memcpy memmove memset modf nan nearbyint nextafter pow rand
    remainder rint round rsqrt select sin sincos sinh sqrt tan tanh tgamma time trunc
"""
_FUNCTIONS = frozenset(name + end for name in _STANDARD_FUNCTIONS.split() for end in ("", "f", "l"))


class _ReservedWords:
    def __contains__(self, name: object) -> bool:
        return (
            name in _WORDS
            or name in ("count", "workspace")
            or bool(_TYPE_NAME.fullmatch(str(name)))
        )


@cache
def _c_libraries() -> list[ctypes.CDLL]:
    with suppress(OSError):
        return [ctypes.CDLL("libc.so.6"), ctypes.CDLL("libm.so.6")]
    return []


def _is_taken(name: str) -> bool:
    """A function of such a name would not compile, or would replace the library's own."""
    return (
        name in _ReservedWords()
        or name in _FUNCTIONS
        or keyword.iskeyword(name)
        or any(hasattr(library, name) for library in _c_libraries())
    )


def function_name(stem: str, chosen: str | None = None) -> str:
    """The user's own choice, which must be safe as it is, or else a safe name like the stem."""
    [name] = safe_identifiers([stem if chosen is None else str(chosen)])
    if chosen is None:
        return f"{name}_kernel" if _is_taken(name) else name
    if _is_taken(name):
        raise BadValueError(
            f"C, its library or Python already owns the name {chosen!r}. Use {name}_kernel."
        )
    if name != chosen:
        raise BadValueError(
            f"The name {chosen!r} is not a short identifier of ASCII letters, digits and single "
            f"underscores. Use {name}."
        )
    return name


def parameter_names(names: Iterable[str]) -> list[str]:
    """In lower case, which keeps them clear of nearly every macro."""
    return safe_identifiers((name.lower() for name in names), _ReservedWords())
