"""The membrane of a call: arrays become proxies whose operations wait until a value is needed."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.frontends.python import trace
from tilewise.frontends.python.blame import current_frame
from tilewise.frontends.python.membrane.crossing import MOST_ITEMS
from tilewise.frontends.python.membrane.membrane import Membrane, why_not_entered
from tilewise.frontends.python.membrane.proxies import Handle, Proxy, proxy_of
from tilewise.frontends.python.membrane.scopes import Globals
from tilewise.frontends.python.membrane.script import ARGUMENTS, Name, Script, Work
from tilewise.frontends.python.membrane.vocabulary import (
    NUMBERS,
    Effect,
    callees_of,
    is_followed,
    is_grid,
    only_compares_hashes,
)
from tilewise.frontends.python.tracer import Options
from tilewise.frontends.python.wrapper import Inlined
from tilewise.ir.symbols import Size, hint
from tilewise.ops.registry import DEFAULT_PRECISION, OPS
from tilewise.runtime.recording.inference.operations import method
from tilewise.runtime.recording.inference.typed import size_of, typed_of
from tilewise.runtime.recording.libraries import Library, installed
from tilewise.runtime.recording.loops.checkpoints import Loops
from tilewise.runtime.recording.loops.loop_numbers import ORDERINGS
from tilewise.runtime.recording.pending.arrays import Arrays
from tilewise.runtime.recording.pending.ledger import Ledger
from tilewise.runtime.recording.pending.operands import arrays_in, is_array
from tilewise.runtime.recording.pending.segments import Segments, bytes_of
from tilewise.runtime.recording.pending.sizes import SizeHistory, Sizes
from tilewise.runtime.recording.pending.values import (
    ArrayHandle,
    Value,
    note_arithmetic,
    number_value,
)
from tilewise.runtime.recording.steps import conversions, dispatching
from tilewise.runtime.recording.steps.bookkeeping import NOT_KEPT, Bookkeeping
from tilewise.runtime.recording.steps.draws import draw
from tilewise.runtime.recording.steps.entering import (
    ANYWHERE,
    ARGUMENT,
    CAPTURED,
    Origin,
    copied_argument,
    wrap_array,
)
from tilewise.runtime.recording.steps.fusing import apply_again
from tilewise.runtime.recording.steps.outside import Outside
from tilewise.runtime.recording.steps.uses import Use, is_draw, use_of

# Pending values keep their operands alive, and a kernel with many inputs is slow.
_MOST_DEFERRED, _MOST_MADE_OUTSIDE = 4096, 12
# A step outside takes as long as this many further uses of a proxy.
_USES_IN_A_STEP = 3
_DTYPE_PROTOCOL = ("dtype", "__numpy_dtype__")


class Recorder(Membrane):
    def __init__(
        self,
        options: Options,
        segments: Segments,
        script: Script,
        ledger: Ledger,
        history: SizeHistory | None,
    ) -> None:
        super().__init__(script, options.precision)
        self.is_strict = options.strict
        self.must_fuse = options.strict or options.precision is not None
        self.ledger, self.sizes = ledger, Sizes(script, history)
        self.libraries: set[Library] = set()
        self.has_parts = False
        self.arrays, self.books = Arrays(self, segments), Bookkeeping(self)
        self.loops, self.outside = Loops(self), Outside(self)
        # False once the function may hold real arrays, whose changes would go unseen.
        self.can_wait = True
        self._origin = ANYWHERE
        self.is_testing = self._is_converting = False

    @property
    def is_intricate(self) -> bool:
        """Whether even a simple step needs a closer look."""
        is_over = self.uses > self.ledger.allowance and not self.must_fuse
        return is_over or self.has_parts or bool(self.libraries) or not self.can_wait

    @property
    def can_keep_books(self) -> bool:
        is_free = self.can_wait and not (self.libraries or self.script.outer)
        return is_free and self.uses <= self.ledger.allowance

    @property
    def can_repeat(self) -> bool:
        """Whether all that a round of a loop reads and changes can be seen."""
        is_seen = self.is_active and self.can_wait and not self.scopes.has_stores()
        return is_seen and not (self.libraries or self.tests_identity or self.is_testing)

    @property
    def has_foreign_arrays(self) -> bool:
        """Whether the plain function is no way out."""
        return any(not library.is_on_host for library in self.libraries)

    # Arrays coming in.

    def _wrap_from(self, origin: Origin, value: Any, name: Name | None) -> Any:
        self._origin = origin
        inner = self.wrap(value, name)
        self._origin = ANYWHERE
        return inner

    def wrap_argument(self, value: Any, name: Name) -> Any:
        inner = self._wrap_from(ARGUMENT, value, name)
        if type(inner) is Proxy and type(value) in (int, float):
            number_value(inner)  # So that a kernel's inputs are in the order of the arguments.
        return inner

    def capture(self, value: Any, name: Name | None) -> Any:
        return self._wrap_from(CAPTURED, value, name)

    def wrap_result(self, value: Any, name: Name | None) -> Any:
        if type(value) in NUMBERS:
            return super().wrap_result(value, name) if self.can_wait or self.must_fuse else value
        inner = self._wrap_from(self.outside.origin_of_result, value, name)
        if type(value) is np.ndarray and is_array(inner):
            self.arrays.made_outside += size_of(inner._tw.node.typed) > MOST_ITEMS
        return inner

    def wrap_object(self, value: Any, name: Name | None) -> Any:
        inner = wrap_array(self, value, name, self._origin)
        return super().wrap_object(value, name) if inner is None else inner

    def copied(self, inner: Any) -> Any:
        return copied_argument(self, inner)

    def is_array(self, proxy: Proxy) -> bool:
        return type(proxy._tw) is ArrayHandle

    def class_of(self, proxy: Proxy) -> type:
        if type(proxy._tw) is not ArrayHandle:
            return super().class_of(proxy)
        node: Value = proxy._tw.node
        if node.array is not None:
            return type(node.array)
        return node.library.result_class if node.library else node.typed.kind

    def size_proxy(self, fact: Any) -> Any:
        """A size is a proxy, so that it does not get compiled in as a written number would."""
        if type(fact) is tuple:
            return tuple(map(self.size_proxy, fact))
        if not self.can_wait:
            return hint(fact)
        if type(fact) is Size:
            return proxy_of(Handle(self, fact.hint, self.sizes.name(fact)))
        name = self.script.step("{0}", fact, ARGUMENTS)
        name.is_constant = self.script.is_open
        return proxy_of(Handle(self, fact, name))

    # What stops the recording.

    def refuse(self, error: TilewiseError) -> NoReturn:
        self.abandon(str(error), error)

    def stop(self, reason: str, error: TilewiseError | None, library: Library) -> NoReturn:
        """For what can't be done with another library's arrays. The plain function may do it."""
        if self.must_fuse or not library.is_on_host:
            way = "Pass NumPy arrays, or drop strict= and precision=."
            self.refuse(error or UnsupportedError(f"The kernel can't be fused: {reason}. {way}"))
        self.abandon(reason)

    def check_use(self, handle: ArrayHandle) -> None:
        if handle.refusal:
            self.refuse(UnsupportedError(handle.refusal))

    def before_change(self, reason: str) -> None:
        """With pandas's arrays and the like, any later step may still need the plain function."""
        if self.libraries and not (self.must_fuse or self.has_foreign_arrays):
            self.abandon(reason)
        self.has_effects = True

    def note_effect(self, reason: str) -> None:
        self.before_change(reason)
        super().note_effect(self.ledger.at_line(reason) if self.script.obstacle is None else reason)

    def give_up(self, reason: str) -> None:
        if self.must_fuse or self.has_foreign_arrays:
            self.lose_track(reason)
        else:
            super().give_up(reason)

    def lose_track(self, reason: str) -> None:
        if self.can_wait:
            self.script.close(reason)
            self.ledger.obstacle = self.ledger.obstacle or reason
            self.can_wait = False
            self.arrays.settle_all()

    def may_defer(self) -> bool:
        if self.must_fuse or self.libraries:
            return True
        if self.can_wait and self.uses > self.ledger.allowance:
            self.give_up("it takes many steps on few elements each")
        return self.can_wait

    def hand_over(self, proxy: Proxy, dtype: Any, copy: Any) -> Any:
        if self.is_active and is_array(proxy):
            self.prepare("code that makes a real array", (proxy,), Effect.UNKNOWN, False)
        return super().hand_over(proxy, dtype, copy)

    # Pending values.

    def defer(self, value: Value, mask: Value | None = None) -> Proxy:
        if value.typed.shape:
            value.mask = mask
        proxy = self.arrays.proxy(value)
        self.count_step(value)
        return proxy

    def count_step(self, value: Value) -> None:
        arrays, ledger = self.arrays, self.ledger
        arrays.deferred += 1
        weight = value.weight
        is_scalar = not (value.typed.shape or weight.has_axes)
        ledger.note_step(hint(bytes_of(value)), weight.passes > 0, weight.has_axes, is_scalar)
        if ledger.deferred > trace.MAX_NODES and (self.must_fuse or self.libraries):
            self.refuse(trace.too_many_nodes())
        is_long = arrays.deferred > _MOST_DEFERRED and not self.must_fuse
        if is_long and self.libraries:  # Only NumPy can gather a part that is still in use.
            is_long = not any(live.mask for live in arrays.live())
        if is_long or arrays.made_outside > _MOST_MADE_OUTSIDE or not self.can_wait:
            arrays.settle_all()

    def test(self, condition: Callable[[], Any]) -> bool:
        """A test of Tilewise's own, which even a strict kernel may make."""
        was_testing, self.is_testing = self.is_testing, True
        try:
            return bool(condition())
        finally:
            self.is_testing = was_testing

    # Steps outside.

    def prepare(
        self, spelled: str | None, operands: Sequence[Any], effect: Effect, is_deep: bool
    ) -> Work:
        return self.outside.prepare(spelled, operands, effect, is_deep)

    def perform(
        self,
        function: Callable[..., Any],
        name: Name | None,
        arguments: Sequence[Any],
        named: Mapping[str, Any],
        effect: Effect,
        spelled: str | None = None,
    ) -> Any:
        self.uses += _USES_IN_A_STEP
        result = super().perform(function, name, arguments, named, effect, spelled)
        if effect is Effect.UNKNOWN and self.is_active:  # As after `x.shape = ...`.
            for node in (handle.node for handle in arrays_in(arguments)):
                if node.array is not None and not node.library:
                    node.typed = typed_of(node.array)
        return result

    def step(self, function: Callable[..., Any], *details: Any) -> tuple[Any, Name]:
        outcome = super().step(function, *details)
        self.outside.refuse_if_strict()
        return outcome

    # Uses of proxies.

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if not self.is_active:
            return super().operate(function, operands)
        is_subscript = function is operator.getitem or function is operator.setitem
        if is_subscript and is_array(operands[0]) and self.books.is_flag(operands[1]):
            operands = (operands[0], bool(operands[1]), *operands[2:])
        elif function is operator.pow and self.books.kept:
            operands = (operands[0], self.books.as_exponent(*operands))
        if (
            self.books.kept
            and (result := self.books.attempt(function, operands, {})) is not NOT_KEPT
        ):
            self.uses += 1
            return result
        if (result := apply_again(self, function, operands)) is not None:
            self.uses += 1
            return result
        first = operands[0]
        is_syntax = function in (setattr, delattr, operator.delitem, next)
        if is_array(first) and is_syntax:
            return self.perform(function, None, operands, {}, Effect.UNKNOWN)
        if is_array(first) or (is_array(operands[-1]) and not (is_syntax or is_subscript)):
            self.uses += 1
            return dispatching.operate(self, function, operands)
        self.may_defer()
        if function in ORDERINGS:
            operands = self.loops.at_test(function, operands)
            if Proxy not in map(type, operands):
                return function(*operands)
        if function is operator.getitem and is_grid(grid := first._tw.value):
            return dispatching.call(self, grid.__getitem__, Use.OTHER, operands[1:], {})
        result = super().operate(function, operands)
        if self.script.is_open and not any(map(is_array, (result, *operands))):
            note_arithmetic(result, function, operands)
        return result

    def call(self, proxy: Proxy, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        function = proxy._tw.value
        if type(function) is int and self.has_foreign_arrays:
            self.refuse(UnsupportedError("In a kernel, .size is a number. Write x.shape[axis]."))
        is_ufunc = type(function) is np.ufunc and self.is_active and not named
        is_ufunc = is_ufunc and not self.books.has_any(arguments)
        if is_ufunc and (result := apply_again(self, function, arguments)) is not None:
            return result
        return self.call_function(function, proxy._tw.name, arguments, named)

    def call_outside(
        self, function: Any, name: Name | None, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        use = use_of(function)
        if (
            use is not Use.FACT
            and (result := self.books.attempt(function, arguments, named)) is not NOT_KEPT
        ):
            return result
        if use:
            return dispatching.call(self, function, use, arguments, named)
        given = (*arguments, *named.values())
        if is_draw(function) and not arrays_in(given) and all(map(self._is_plain_data, given)):
            return draw(self, function, name, arguments, named)
        if self.precision and type(function) is FunctionType and is_followed(function):
            ops = [one for one in function.__code__.co_names if one in OPS and OPS[one].precise]
            if ops and arrays_in(given):
                reason = why_not_entered(function)
                self.refuse(
                    UnsupportedError(
                        f"{function.__name__} {reason}, so its {ops[0]} would not run at the "
                        f'precision "{self.precision}". Change that, or leave precision= out.'
                    )
                )
        return super().call_outside(function, name, arguments, named)

    def enter_kernel(self, kernel: Inlined, arguments: Any, named: Mapping[str, Any]) -> Any:
        if not kernel.labels and self.libraries:
            given = [*arguments, *named.values()]
            reals = tuple(one._tw.value if is_array(one) else None for one in given)
            for place, plain in enumerate(installed.without_labels(reals)):
                if plain is not reals[place]:
                    given[place] = self.wrap(plain, self.script.step(""))
            count = len(arguments)
            arguments, named = tuple(given[:count]), dict(zip(named, given[count:], strict=True))
        was_strict = self.is_strict
        if kernel.strict:  # A named precision keeps each of its ops from NumPy.
            precision = kernel.precision or self.precision or DEFAULT_PRECISION
            self.is_strict, kernel = True, kernel._replace(precision=precision)
        try:
            return super().enter_kernel(kernel, arguments, named)
        finally:
            self.is_strict = was_strict

    def _enter(self, function: FunctionType, arguments: Any, named: Mapping[str, Any]) -> Any:
        try:
            return super()._enter(function, arguments, named)
        finally:
            self.loops.prune()

    def in_loop(self, built_in: Any) -> Callable[..., Any] | None:
        if built_in is not float:
            return self.loops.stand_in(built_in)
        frame = current_frame(Globals)
        is_called = frame and frame.f_lasti in callees_of(frame.f_code)
        return partial(conversions.to_float, self) if is_called and self.loops.is_within() else None

    def _is_plain_data(self, inner: Any) -> bool:
        is_container = self.is_object(inner) and self.class_of(inner) in (list, tuple)
        return not is_container and self.is_data(inner)

    def attribute(self, proxy: Proxy, name: str) -> Any:
        if not self.can_wait and name in _DTYPE_PROTOCOL and not is_array(proxy):
            # A real array's method may have been given the proxy of a dtype.
            value = proxy._tw.value
            is_scalar_type = type(value) is type and issubclass(value, np.generic)
            if is_scalar_type or isinstance(value, np.dtype):
                return np.dtype(value)
        # NumPy's C code asks for these two in turn, and must go on to `__array__`.
        was_converting, self._is_converting = self._is_converting, name == "__array_struct__"
        if self._is_converting or (was_converting and name == "__array_interface__"):
            raise AttributeError(name)
        if not self.is_active or type(proxy._tw) is not ArrayHandle:
            return super().attribute(proxy, name)
        self.uses += 1
        return dispatching.read_attribute(self, proxy, name)

    def call_method(self, proxy: Proxy, name: str, /, *arguments: Any, **named: Any) -> Any:
        if not self.is_active:
            return self.forward(method(name), (proxy, *arguments), named)
        if (result := self.books.attempt_method(name, (proxy, *arguments), named)) is not NOT_KEPT:
            return result
        return dispatching.call_method(
            self, proxy, name, *self.with_numpys_dtypes(arguments, named)
        )

    def convert(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        is_size = function is hash and self.class_of(operands[0]) is int
        if is_size and only_compares_hashes(current_frame(Globals)):
            return 0  # The set then compares the sizes, which leaves them symbols.
        if not self.is_active or not is_array(operands[0]):
            return super().convert(function, operands)
        return conversions.convert(self, function, operands)

    def to_integer(self, /, *arguments: Any, **named: Any) -> Any:
        is_simple = len(arguments) == 1 and not named and self.is_active and self.can_keep_books
        if is_simple and (integer := self.books.as_integer(arguments[0])) is not arguments[0]:
            return integer
        return int(*arguments, **named)

    def length(self, value: Any) -> Any:
        return conversions.length(self, value)

    def iterate(self, proxy: Proxy, backward: bool = False) -> Iterator[Any]:
        if not self.is_active or not is_array(proxy):
            return super().iterate(proxy, backward)
        return conversions.iterate(self, proxy, backward)
