"""A program's guards and arithmetic as a Python function, for a device that Python drives."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilewise.ir.loops import Program
from tilewise.ir.size_arithmetic import steps_to
from tilewise.ir.size_operators import Operator
from tilewise.ir.symbols import Size

_SPELLINGS = {
    Operator.ADD: "{0} + {1}",
    Operator.MULTIPLY: "{0} * {1}",
    Operator.FLOOR_DIVIDE: "{0} // ({1} if {1} > 0 else 1)",
    Operator.MINIMUM: "{0} if {0} < {1} else {1}",
    Operator.MAXIMUM: "{0} if {0} > {1} else {1}",
    Operator.BIT_LENGTH: "({0}).bit_length()",
    Operator.POWER_OF_TWO: "1 << ({0} & 127)",
}


class Arithmetic:
    """The function takes the program's parameters and then `others`. It holds no user's text.

    It starts with the guards, and returns None if one fails.
    """

    def __init__(self, program: Program, units: Sequence[int], *others: str) -> None:
        self._names: dict[int, str] = {}
        self._constants: dict[str, Any] = {}
        parameters = [self.define(symbol) for symbols in program.parameters for symbol in symbols]
        self._lines = [f"def arithmetic({', '.join([*parameters, *others])}):"]
        for symbols, unit in zip(program.parameters, units, strict=True):
            for stride in symbols[len(symbols) // 2 + 1 :] if unit != 1 else ():
                self.add(f"{self.number(stride)} *= {unit}")
        for first, second, low, high, is_within in program.symbols.guards():
            difference = self.number(first)
            difference += f" - {self.number(second)}" if isinstance(second, Size) else ""
            test = " <= ".join(
                [*[str(low)] * (low != -math.inf), difference, *[str(high)] * (high != math.inf)]
            )
            self.add(f"if {'not ' * is_within}{test}: return None")

    def add(self, line: str) -> None:
        self._lines.append(f"    {line}")

    def define(self, symbol: int) -> str:
        return self._names.setdefault(id(symbol), f"v{len(self._names)}")

    def constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def number(self, number: int) -> str:
        for size, (operator, *operands) in steps_to(number, lambda size: id(size) in self._names):
            self.add(
                f"{self.define(size)} = {_SPELLINGS[operator].format(*map(self.number, operands))}"
            )
        return self._names[id(number)] if isinstance(number, Size) else str(number)

    def tuple(self, numbers: Iterable[int]) -> str:
        return f"({''.join(f'{self.number(number)}, ' for number in numbers)})"

    def compiled(self, result: str) -> Callable[..., Any]:
        self.add(f"return {result}")
        exec(compile("\n".join(self._lines), "<tilewise arithmetic>", "exec"), self._constants)
        return self._constants["arithmetic"]  # type: ignore[no-any-return]
