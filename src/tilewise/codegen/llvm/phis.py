"""Control flow that carries values. No pass runs that would lift them out of memory."""

from collections.abc import Sequence
from typing import TypeAlias

from tilewise.codegen.llvm.builder import Function


class Block:
    """A block that is reached from several places, each with its own values."""

    def __init__(self, function: Function, types: Sequence[str]) -> None:
        self._function, self._types = function, types
        self._label = function.fresh_name()
        self._names = [f"%{function.fresh_name()}" for _ in types]
        self._arrivals: list[tuple[str, Sequence[str]]] = []

    def label(self, values: Sequence[str]) -> str:
        """For the branch that ends the current block."""
        self._arrivals.append((self._function.block, values))
        return f"label %{self._label}"

    def enter(self) -> list[str]:
        """Start its code, and return its values. More ways to it may be added until `close`."""
        self._function.start(f"{self._label}.body")
        return list(self._names)

    def close(self) -> None:
        """Call it between blocks."""
        self._function.start(self._label)
        for place, (name, type_) in enumerate(zip(self._names, self._types, strict=True)):
            ways = ", ".join(f"[{values[place]}, %{block}]" for block, values in self._arrivals)
            self._function.do(f"{name} = phi {type_} {ways}")
        self._function.do(f"br label %{self._label}.body")

    def finish(self) -> list[str]:
        self.close()
        return self.enter()


Way: TypeAlias = tuple[Block, Sequence[str]]


def go(function: Function, block: Block, values: Sequence[str] = ()) -> None:
    function.do(f"br {block.label(values)}")


def fork(function: Function, condition: str, yes: Way, no: Way, *, rarely: bool = False) -> None:
    weights = ', !prof !{!"branch_weights", i32 1, i32 10000}' if rarely else ""
    function.do(f"br i1 {condition}, {yes[0].label(yes[1])}, {no[0].label(no[1])}{weights}")
