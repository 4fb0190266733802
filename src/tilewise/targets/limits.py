"""Limits on an op's attributes and inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewise.targets.section import Section

Scalar = str | int | float

# The argument that holds the type which a node computes on.
OPERANDS = "operands"


@dataclass(frozen=True)
class Argument:
    """An attribute or an input of one node. What is not known is None, and breaks no limit."""

    values: tuple[Scalar, ...] | None = None
    shape: tuple[int | None, ...] | None = None
    constant: bool = True
    weight: bool = False
    written: bool = True  # False for an attribute that the node leaves to its default.


@dataclass(frozen=True)
class Limit:
    """What one attribute or input, named as in the ONNX schema, has to be."""

    name: str
    one_of: tuple[Scalar, ...] = ()
    none_of: tuple[Scalar, ...] = ()
    absent: bool = False
    constant: bool = False
    varies: bool = False
    weight: bool = False
    scalar: bool = False
    per_channel: bool = False
    max_rank: int | None = None
    at_most: str | None = None
    shape_of: str | None = None
    equals: tuple[Scalar, ...] = ()
    reaches: int | None = None
    written: bool = False

    def __str__(self) -> str:
        return f"{self.name} is {self.demand}"

    @property
    def demand(self) -> str:
        demands = (
            (self.one_of, _either(self.one_of)),
            (self.none_of, f"other than {_either(self.none_of)}"),
            (self.absent, "left out"),
            (self.constant, "constant"),
            (self.varies, "not constant"),
            (self.weight, "quantized to int8, like the model's weights"),
            (self.scalar, "a scalar"),
            (self.per_channel, "one value per channel"),
            (self.max_rank is not None, f"of rank {self.max_rank} or less"),
            (self.at_most, f"no more than the end of {self.at_most}"),
            (self.shape_of, f"of the same shape as {self.shape_of}"),
            (self.equals, str(list(self.equals))),
            (self.reaches, f"{self.reaches or 0:,} or more"),
            (self.written, "written out"),
        )
        return " and ".join(text for asked, text in demands if asked)

    def is_met(self, arguments: Mapping[str, Argument]) -> bool:
        """Whether the argument is known to be as demanded."""
        argument = arguments.get(self.name)
        if argument is None:
            return self.absent
        asks_values = self.one_of or self.none_of or self.equals or self.reaches or self.at_most
        asks_shape = self.scalar or self.per_channel or self.max_rank or self.shape_of
        if (asks_values and not argument.values) or (asks_shape and argument.shape is None):
            return False
        return self.holds(arguments)

    def holds(self, arguments: Mapping[str, Argument]) -> bool:
        """Whether nothing that is known of the argument goes against the demand."""
        argument = arguments.get(self.name)
        if argument is None:
            return True
        if self.written and not argument.written:
            return False
        if self.absent or (self.constant and not argument.constant):
            return False
        if (self.varies and argument.constant) or (self.weight and not argument.weight):
            return False
        if argument.shape is not None and not self._allows_shape(argument.shape):
            return False
        wanted = arguments.get(self.shape_of or "", Argument()).shape
        if None not in (wanted, argument.shape) and wanted != argument.shape:
            return False
        return argument.values is None or self._allows_values(argument.values, arguments)

    def _allows_shape(self, shape: tuple[int | None, ...]) -> bool:
        long_axes = [axis for axis, size in enumerate(shape) if size not in (1, None)]
        if self.scalar and long_axes:
            return False
        # A vector holds the channels itself; otherwise they are third from last, as in NCHW.
        if self.per_channel and long_axes not in ([], [max(len(shape) - 3, 0)]):
            return False
        return self.max_rank is None or len(shape) <= self.max_rank

    def _allows_values(self, values: tuple[Scalar, ...], arguments: Mapping[str, Argument]) -> bool:
        if self.one_of and not all(_among(value, self.one_of) for value in values):
            return False
        if any(_among(value, self.none_of) for value in values):
            return False
        if self.equals and not _are_equal(values, self.equals):
            return False
        numbers = (value for value in values if not isinstance(value, str))
        if self.reaches and max(numbers, default=0) < self.reaches:
            return False
        if self.at_most is None:
            return True
        bounds = arguments.get(self.at_most, Argument()).values or (0,) * len(values)
        return not any(
            isinstance(value, int) and isinstance(bound, int) and value > bound
            for value, bound in zip(reversed(values), reversed(bounds), strict=False)
        )


def _either(values: tuple[Scalar, ...]) -> str:
    words = [str(value) for value in values]
    return " or ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def _among(value: Scalar, options: tuple[Scalar, ...]) -> bool:
    if isinstance(value, str):
        return value.lower() in (str(option).lower() for option in options)
    # Models hold float32, and target files decimal text.
    numbers = (option for option in options if not isinstance(option, str))
    return any(math.isclose(value, number, rel_tol=1e-6) for number in numbers)


def _are_equal(values: tuple[Scalar, ...], wanted: tuple[Scalar, ...]) -> bool:
    pairs = zip(values, wanted, strict=False)
    return len(values) == len(wanted) and all(_among(value, (other,)) for value, other in pairs)


def read_limits(limits: Section) -> Iterator[Limit]:
    """Each key holds the allowed values, or a table of demands."""
    for name, entry in limits.entries.items():
        if isinstance(entry, dict):
            demands = limits.section(name)
            lists = {key: _read_scalars(demands, key) for key in ("one_of", "none_of", "equals")}
            yield demands.into(Limit(name), **lists)
        else:
            yield Limit(name, one_of=_read_scalars(limits, name))


def _read_scalars(section: Section, key: str) -> tuple[Scalar, ...]:
    if not all(isinstance(value, Scalar) for value in section.listed(key)):
        raise section.error(key, "must be a number, text in quotes, or a list of them.")
    return tuple(section.listed(key))
