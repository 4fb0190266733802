"""Sizes as text, for listings and for generated source."""

from typing import Any

from tilewise.ir.size_operators import Operator
from tilewise.ir.symbols import Size

_NAMES = dict(zip(Operator, ("sum", "", "div", "min", "max", "bits", "pow2"), strict=True))


def spelled(number: Any, names: dict[int, str]) -> str:
    """`names` gets a definition for each operation, which the text then names."""
    if type(number) is not Size:
        return str(number)

    def atom(place: int) -> str:
        source = number.symbols.atoms[place].source
        if isinstance(source, str):
            return source
        if place in names:
            return names[place].partition(" ")[0]
        kind, *operands = source
        given = (spelled(one, names) for one in operands[: 1 if kind >= Operator.BIT_LENGTH else 2])
        text = f"{_NAMES[kind]}({', '.join(given)})"
        names[place] = f"k{len(names)} = {text}"
        return atom(place)

    text = ""
    for monomial, factor in sorted(number.terms, key=lambda term: (term[1] < 0, not term[0])):
        factors = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [*map(atom, monomial)]
        text += f" {'-' if factor < 0 else '+'} {'*'.join(factors)}"
    return text[3:] if text[1] == "+" else f"-{text[3:]}"
