"""The one class of stand-in that a user's code holds. It hands every use to its membrane."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tilewise.frontends.python.membrane.script import Name

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.membrane import Membrane


class Handle:
    """What a proxy stands for. Without a name, the value is a constant of the script."""

    __slots__ = ("membrane", "name", "node", "value")
    owner = None

    def __init__(self, membrane: "Membrane", value: Any, name: Name | None) -> None:
        self.membrane, self.value, self.name = membrane, value, name
        # What a recorder has made of a number.
        self.node: Any = None


class Proxy:
    # One slot with an odd name, since it hides any attribute of that name.
    __slots__ = ("__weakref__", "_tw")
    _tw: Any

    def __getattr__(self, name: str) -> Any:
        return self._tw.membrane.attribute(self, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._tw.membrane.attribute(self, "__class__")

    def __setattr__(self, name: str, value: Any) -> None:
        self._tw.membrane.operate(setattr, (self, name, value))

    def __delattr__(self, name: str) -> None:
        self._tw.membrane.operate(delattr, (self, name))

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._tw.membrane.call(self, arguments, named)

    def __iter__(self) -> Iterator[Any]:
        return self._tw.membrane.iterate(self)  # type: ignore[no-any-return]

    def __reversed__(self) -> Iterator[Any]:
        return self._tw.membrane.iterate(self, backward=True)  # type: ignore[no-any-return]

    def __enter__(self) -> Any:
        return self._tw.membrane.manage(self, "__enter__", ())

    def __exit__(self, *details: object) -> Any:
        return self._tw.membrane.manage(self, "__exit__", details)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return self._tw.membrane.hand_over(self, dtype, copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._tw.membrane.call_function(function, None, operands, options)

    def __array_function__(self, function: Any, _: object, operands: Any, options: Any) -> Any:
        return self._tw.membrane.call_function(function, None, operands, options)


set_handle = vars(Proxy)["_tw"].__set__
_new = object.__new__


def proxy_of(handle: Any) -> Proxy:
    proxy = _new(Proxy)
    set_handle(proxy, handle)
    return proxy


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: operands[0]._tw.membrane.operate(function, operands)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda right, left: right._tw.membrane.operate(function, (left, right))


def _revealing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: operands[0]._tw.membrane.convert(function, operands)


_ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
# Each operator that updates its left operand, and the one that does not.
IN_PLACE = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__") for name in _ARITHMETIC
}
# The special method behind each function that a proxy hands on.
METHODS: dict[Callable[..., Any], str] = {
    **{
        getattr(operator, f"__{name}__"): f"__{name}__"
        for name in (
            *_ARITHMETIC,
            *(f"i{name}" for name in _ARITHMETIC),
            *("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"),
            *("getitem", "setitem", "delitem"),
        )
    },
    **{
        function: f"__{function.__name__}__"
        for function in (divmod, round, next, math.floor, math.ceil, math.trunc)
    },
}
# Python insists on a real result from these.
CONVERSIONS: dict[Callable[..., Any], str] = {
    function: f"__{function.__name__}__"
    for function in (
        *(bool, int, float, complex, str, repr, format, hash, len),
        *(operator.index, operator.contains),
    )
}

for _function, _method in METHODS.items():
    setattr(Proxy, _method, _unary(_function))
for _function in (*IN_PLACE.values(), divmod):
    setattr(Proxy, f"__r{METHODS[_function][2:]}", _reflected(_function))
for _function, _method in CONVERSIONS.items():
    setattr(Proxy, _method, _revealing(_function))

# Python's own `pow` may have a modulus too.
Proxy.__pow__ = lambda *operands: operands[0]._tw.membrane.operate(  # type: ignore[operator]
    operator.pow if len(operands) == 2 else pow, operands
)


def _forwarded(name: str) -> property:
    return property(lambda proxy: proxy._tw.membrane.attribute(proxy, name))


# Every object has these, so Python would never ask `__getattr__` for them.
for _name in ("__doc__", "__module__", "__init__", "__sizeof__"):
    setattr(Proxy, _name, _forwarded(_name))
