"""Calls with constants. Each set of them has a *variant*: a kernel of the run-time values alone.

Adapters and the call cache only ever see variants, so none of them can mistake one
value of a flag for another.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from tilewise._errors import TilewiseError
from tilewise.frontends.python.bindings import Binding
from tilewise.frontends.python.constants import Key, Kind, Specialization, kind_of, split
from tilewise.frontends.python.tracer import Keywords, Tracer
from tilewise.ir.dtypes import FLOAT64
from tilewise.ops.guards import GuardKind, SpecializationError
from tilewise.ops.promotion import Operand
from tilewise.ops.traced import Traced
from tilewise.runtime.arguments import as_example, operand_of

_Variant = TypeVar("_Variant")

# Each holds a graph and machine code, some tens of kilobytes in all.
MOST_VARIANTS = 128


class Specializer(Generic[_Variant]):
    """The variants of a kernel for one set of keywords."""

    def __init__(
        self, tracer: Tracer, keywords: Keywords, make: Callable[[Binding], _Variant]
    ) -> None:
        self._tracer, self._keywords, self._make = tracer, keywords, make
        self._specialization = tracer.specializations.setdefault(keywords, Specialization())
        self._variants: dict[Key, tuple[Binding, _Variant]] = {}

    def run(
        self,
        arguments: Sequence[Any],
        action: Callable[[_Variant, tuple[Any, ...], Any], Any],
        out: Any,
    ) -> Any:
        """`action(variant, its arguments, out)`, again for as long as the function needs more."""
        failed: tuple[Key, TilewiseError] | None = None
        while True:
            values: list[Any] = []
            key = split(enumerate(arguments), self._specialization, values)
            if failed and failed[0] == key:
                raise failed[1]
            found = self._variants.get(key)
            binding, variant = found or self._new_variant(key)
            try:
                result = action(variant, tuple(values), out)
            except TilewiseError as error:
                request = (
                    error
                    if isinstance(error, SpecializationError)
                    else self._probe(binding, values)
                )
                if found is None:
                    self._tracer.forget(binding)
                if request is None:
                    raise
                self._learn(request, binding, values)
                failed = key, request
            else:
                if found is None:
                    self._keep(binding, variant)
                return result

    def _new_variant(self, key: Key) -> tuple[Binding, _Variant]:
        binding = Binding(self._keywords, key, self._specialization)
        return binding, self._make(binding)

    def _probe(self, binding: Binding, values: Sequence[Any]) -> SpecializationError | None:
        """Trace with each sequence as an array, to see whether the function takes one apart.

        A sequence that makes no array, such as (weight, bias), may be there to be unpacked.
        """
        if any(leaf.is_sequence for leaf in binding.leaves):
            with suppress(TilewiseError):
                operands = tuple(
                    Operand(FLOAT64) if leaf.is_sequence else operand_of(as_example(value))
                    for leaf, value in zip(binding.leaves, values, strict=True)
                )
                try:
                    self._tracer.traced_function(binding, operands)
                except SpecializationError as error:
                    return error
        return None

    def _learn(self, error: SpecializationError, binding: Binding, values: Sequence[Any]) -> None:
        if error.run is None or error.run.form is not binding:
            return
        wanted = [place for place, guard in error.guards if guard is GuardKind.VALUE]
        for place in wanted:
            if isinstance(values[place], Traced):  # This kernel is called inside another.
                values[place].guard_value(str(error))
        if any(kind_of(values[place]) is Kind.ARRAY for place in wanted):
            return
        for place, guard in error.guards:
            specialization = binding.leaves[place].specialization
            specialization.value |= guard is GuardKind.VALUE
            specialization.shape |= guard is GuardKind.SHAPE
            specialization.rank |= guard is not GuardKind.VALUE
        self._tracer.is_specialized = True

    def _keep(self, binding: Binding, variant: _Variant) -> None:
        kept = list(self._variants.values())
        if len(kept) >= MOST_VARIANTS:
            self._variants.pop(kept[0][0].key, None)
            self._tracer.forget(kept[0][0])
        self._variants[binding.key] = binding, variant
