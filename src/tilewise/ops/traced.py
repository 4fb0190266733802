"""Stand-ins for arrays. Applying an op to them adds a node to a graph of ops."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal, NoReturn, ParamSpec, Protocol, TypeAlias

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise._forking import imported
from tilewise.ir.axes import Along
from tilewise.ir.dtypes import (
    BOOL,
    FLOAT64,
    HALVES,
    INT64,
    INTEGERS,
    UINT64,
    DType,
    as_dtype,
    carrier,
    is_int4,
)
from tilewise.ir.graph import Graph
from tilewise.ir.node import CONSTANT, INPUT, Node, constant, constant_value
from tilewise.ops import promotion
from tilewise.ops.guards import fail, guard_value
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import OPS, Precision

TORCH_MESSAGE = (
    "can't be used inside a kernel. Use NumPy's or Tilewise's functions there (tw.sin, not "
    'torch.sin). For PyTorch code, use torch.compile(function, backend="tilewise").'
)

# Besides inputs, constants and the catalog's ops, a traced graph has three conversions.
# PROMOTE is implicit, and never rounds to 16 bits. CAST always rounds, as its attribute says.
# REINTERPRET reads the bits that a value would be stored as, in another type of that size.
PROMOTE = "promote"
CAST = "cast"
REINTERPRET = "reinterpret"

_VALUES = {dtype: range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1) for dtype in INTEGERS}

_Parameters = ParamSpec("_Parameters")

_NOT_A_NUMBER = (
    "Python needs one number here, but inside a kernel this is an array, or is computed from one. "
    "Use NumPy's or Tilewise's functions on it: np.sin or tw.sin for math.sin, np.round for round, "
    "and x.astype(float) or tw.cast for float(x)."
)


class Recorder(Protocol):
    """Notes what is done to values that have no dtype yet. See `frontends.python.untyped`."""

    def add(self, function: Callable[..., "Traced"], /, *args: Any, **options: Any) -> "Traced": ...

    def call(
        self, function: Callable[..., Any], arguments: Sequence[Any], precision: Precision | None
    ) -> Any: ...


# When NumPy's result shares its operand's memory.
Sharing: TypeAlias = Literal["always", "unless scalar", "perhaps"]


class Source(Protocol):
    """Holds the node of a value that shares its array. See `frontends.python.aliases`."""

    def read(self) -> Node: ...

    def write(self, node: Node) -> "Traced | None": ...


class Updater(Protocol):
    """Decides what an update in place does. See `frontends.python.updates`."""

    def note(self, owner: "Traced | None") -> None: ...

    def view(self, rearranged: "Traced", base: "Traced", sharing: Sharing) -> "Traced": ...

    def operate(self, target: "Traced", result: "Traced") -> "Traced": ...

    def store(self, target: "Traced", value: Any, how: str) -> "Traced": ...


# Set while a kernel's function runs.
current_updater: ContextVar[Updater | None] = ContextVar("current_updater", default=None)

# That of the innermost kernel that names one, for the ops that name none.
current_precision: ContextVar[Precision | None] = ContextVar("current_precision", default=None)


@contextmanager
def at_precision_of(precision: Precision | None, inherits: bool = True) -> Iterator[None]:
    token = current_precision.set(precision or (current_precision.get() if inherits else None))
    try:
        yield
    finally:
        current_precision.reset(token)


# NumPy's functions and ufuncs ("sum"), arrays' methods (".sum"), ufuncs' methods ("add.reduce") and
# Python's syntax ("[]", "len") that are not one op of the catalog, and arrays' attributes ("T").
# The modules that define them fill these in.
NUMPY_FORMS: dict[str, Callable[..., Any]] = {}
NUMPY_ATTRIBUTES: dict[str, Callable[["Traced"], Any]] = {}


def recorder_of(values: Sequence[Any]) -> Recorder | None:
    for value in values:
        if isinstance(value, Traced) and value.recorder is not None:
            return value.recorder
    return None


def recordable(function: Callable[_Parameters, "Traced"]) -> Callable[_Parameters, "Traced"]:
    """Marks a function that makes nodes. It needs dtypes, so without them it is only noted."""

    @wraps(function)
    def run_or_note(*args: _Parameters.args, **options: _Parameters.kwargs) -> "Traced":
        recorder = recorder_of(args)
        return (
            function(*args, **options)
            if recorder is None
            else recorder.add(function, *args, **options)
        )

    return run_or_note


def _operator(name: str, *, reflected: bool = False) -> Callable[..., "Traced"]:
    def method(*operands: Any) -> "Traced":
        value, other = operands[0], operands[-1]
        if value.is_pythons and issubclass(type(other), str | list | tuple | None):
            value.guard_value()  # As in `[x] * n` or `n == "auto"`, which are Python's to work out.
        return apply_operator(name, *(operands[::-1] if reflected else operands))

    return method


def _protocol(name: str) -> Callable[..., Any]:
    """NumPy's forms take time to import, and a kernel of operators and ops needs none."""
    return getattr(imported("tilewise.frontends.python.forms.protocols"), name)  # type: ignore[no-any-return]


def _form(name: str) -> Callable[..., Any]:
    return lambda *operands, **options: _protocol(name)(*operands, **options)


def _guarding_value(message: str) -> Callable[..., Any]:
    return lambda value, *_, **__: value.guard_value(message)


def _in_place(name: str) -> Callable[..., "Traced"]:
    def method(target: "Traced", other: Any) -> "Traced":
        result, updater = apply_operator(name, target, other), current_updater.get()
        return updater.operate(target, result) if updater else result

    return method


class Traced:
    """An array or a Python number, inside a kernel."""

    __slots__ = ("node", "source", "weak")

    recorder: Recorder | None = None

    def __init__(self, node: Node, weak: bool = False) -> None:
        self.node = node
        self.weak = weak
        self.source: Source | None = None

    @property
    def is_pythons(self) -> bool:
        """Whether it stands for a number, a tuple or a list of Python's."""
        return self.weak

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def __repr__(self) -> str:
        return f"<traced {self.dtype.name} value>"

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lshift__ = _operator("bitwise_left_shift")
    __rlshift__ = _operator("bitwise_left_shift", reflected=True)
    __rshift__ = _operator("bitwise_right_shift")
    __rrshift__ = _operator("bitwise_right_shift", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __neg__, __abs__ = _operator("negative"), _operator("abs")
    __invert__ = _operator("bitwise_invert")
    __iadd__ = _in_place("add")
    __isub__ = _in_place("subtract")
    __imul__ = _in_place("multiply")
    __itruediv__ = _in_place("divide")
    __ifloordiv__ = _in_place("floor_divide")
    __imod__ = _in_place("remainder")
    __ipow__ = _in_place("pow")
    __iand__ = _in_place("bitwise_and")
    __ior__ = _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__ = _in_place("bitwise_left_shift")
    __irshift__ = _in_place("bitwise_right_shift")

    def __pos__(self) -> "Traced":
        return fresh(self) if current_updater.get() else self

    def __divmod__(self, other: Any) -> tuple["Traced", "Traced"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Traced", "Traced"]:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        if name == "node" and self.source:
            return self.source.read()
        return _protocol("attribute")(self, name)

    def guard_value(self, message: str = _NOT_A_NUMBER) -> NoReturn:
        """The function is traced again with the numbers that this comes from, if it does."""
        if self.recorder:
            fail(
                f"{message} If it is a Python number, the kernel is pickled only for the values "
                "that it has been called with: call it with each of them first."
            )
        guard_value(self.node, message)

    __bool__ = _guarding_value(
        "An array has no one truth value, so Python's if, while, and, or, not, min and max can't "
        "test it inside a kernel. Use np.where or tw.where(condition, a, b), &, |, ~, tw.minimum "
        "or tw.maximum."
    )
    __float__ = __round__ = __trunc__ = __hash__ = _guarding_value(_NOT_A_NUMBER)
    __contains__ = _guarding_value(
        "Python's `in` can't search an array inside a kernel. Write (x == value).any()."
    )
    __index__ = _guarding_value(
        "Python needs an integer here, but inside a kernel this is an array, or is computed from "
        "one. Use x.astype(int) for int(x), and pass a count or an axis as a Python number."
    )
    __array__ = _guarding_value(
        "A value inside a kernel has no data to put in a NumPy array. Use it as it is, and convert "
        "it with x.astype."
    )

    def __format__(self, specification: str) -> str:
        return self.guard_value() if specification else repr(self)

    __getitem__, __setitem__ = _form("subscript"), _form("assign")
    __len__, __iter__ = _form("length"), _form("iterate")
    __matmul__, __rmatmul__ = _form("matrix_product"), _form("reflected_matrix_product")
    __imatmul__ = _form("matrix_product_in_place")
    __copy__ = __deepcopy__ = _form("copy")
    __array_ufunc__, __array_function__ = _form("call_ufunc"), _form("call_function")

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> Any:
        raise BadTypeError(f"torch.{function.__name__} {TORCH_MESSAGE}")


def scalar_operand(value: bool | int | float) -> Operand:
    """The type of a Python scalar."""
    if isinstance(value, bool):
        return Operand(BOOL, weak=True)
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return Operand(INT64 if value < 2**63 else UINT64, weak=True)
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise BadValueError(
            f"An integer of {value.bit_length():,} bits fits no dtype. Use math.inf for infinity."
        )
    return Operand(FLOAT64, weak=True)


def as_traced(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    if isinstance(value, np.generic) or (type(value) is np.ndarray and value.ndim == 0):
        dtype = as_dtype(value.dtype)
        return Traced(promote(Traced(constant(value, carrier(dtype))), dtype))
    if isinstance(value, int | float):
        dtype, weak = scalar_operand(value)
        return Traced(constant(value, dtype), weak)
    return _protocol("other_operand")(value)  # type: ignore[no-any-return]


@recordable
def fresh(value: Any) -> Traced:
    """The same value in an array of its own, which no update of the other reaches."""
    given = as_traced(value)
    return Traced(given.node, given.weak)


def fits(value: int, dtype: DType) -> bool:
    return int(value) in _VALUES[dtype]


def check_fits(value: int, dtype: DType) -> None:
    if not fits(value, dtype):
        raise BadValueError(f"{value} does not fit {dtype.name}. Cast the array to a wider type.")


def promote(value: Traced, dtype: DType) -> Node:
    node = value.node
    if node.dtype == dtype:
        return node
    if node.op == CONSTANT and value.weak:
        number = constant_value(node)
        if dtype in INTEGERS:
            check_fits(number, dtype)
        node = constant(number, carrier(dtype))
    return node if node.dtype == dtype else Node(PROMOTE, dtype, (node,))


def _comparable(value: Traced, other: Traced) -> Traced:
    """A Python scalar in the type of the array that it is compared with, where NumPy does so."""
    if not value.weak or other.weak:
        return value
    if other.dtype in HALVES:
        return Traced(Node(CAST, other.dtype, (value.node,), "rint"))
    is_integer = value.node.op == CONSTANT and value.dtype in INTEGERS
    if is_integer and other.dtype in INTEGERS and fits(constant_value(value.node), other.dtype):
        return Traced(promote(value, other.dtype))
    return value


@recordable
def apply(name: str, *operands: Any, precision: Precision | None = None) -> Traced:
    """An op of the catalog on traced values and scalars. No precision means the kernel's."""
    op = OPS[name]
    values = [as_traced(operand) for operand in operands]
    if name != "isfinite" and any(is_int4(value.dtype) for value in values):
        raise BadTypeError(f"{name} does not take int4; only isfinite does. Convert to int8 first.")
    if op.rule is promotion.comparison:
        values = [_comparable(*values), _comparable(*values[::-1])]
    try:
        typing = op.rule([Operand(value.dtype, value.weak) for value in values])
    except BadTypeError as error:
        raise BadTypeError(f"{name} {error}") from None
    args = tuple(map(promote, values, typing.operands))
    return Traced(Node(name, typing.result, args, precision or current_precision.get()))


@recordable
def apply_operator(name: str, *operands: Any, precision: Precision | None = None) -> Traced:
    """As `apply`, but as in Python itself, arithmetic on Python scalars gives a Python scalar."""
    values = [as_traced(operand) for operand in operands]
    weak = all(value.weak for value in values)
    if weak and OPS[name].rule not in (promotion.bitwise, promotion.comparison):
        # True + True is 2.
        values = [Traced(promote(it, INT64), weak) if it.dtype == BOOL else it for it in values]
    return Traced(apply(name, *values, precision=precision).node, weak)


def clip(x: Any, low: Any, high: Any) -> Traced:
    result = x
    if low is not None:
        result = apply("maximum", result, low)
    if high is not None:
        result = apply("minimum", result, high)
    return as_traced(result)


def at_precision(node: Node, args: tuple[Node, ...], precision: Precision | None) -> Node:
    """The node on other arguments, with this precision unless it has one."""
    if node.op in OPS:
        return Node(node.op, node.dtype, args, node.attribute or precision)
    if isinstance(node.attribute, Along) and not node.attribute.precision:
        return Node(node.op, node.dtype, args, node.attribute._replace(precision=precision))
    return node.with_args(args)


def inline(graph: Graph, arguments: Sequence[Traced], precision: Precision | None) -> list[Traced]:
    """The outputs of one kernel's graph, called inside another."""

    def place(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == INPUT:
            argument: Node = arguments[node.attribute].node
            return argument
        if node.op == PROMOTE and node.args[0].op == INPUT:
            # A Python constant is checked and converted here, as it is beside an operator.
            return promote(arguments[node.args[0].attribute], node.dtype)
        return at_precision(node, args, precision or current_precision.get())

    return [Traced(node) for node in graph.rewrite(place).outputs]
