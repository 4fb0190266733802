"""A small model for each spelling of each pattern that a toolchain may fuse."""

import itertools
from collections.abc import Iterator

from tilewise.npu.patterns.matcher import COMMUTATIVE, Pattern
from tilewise.npu.patterns.spellings import TREES
from tilewise.targets.target import PATTERNS
from tools.op_probes import Probe

_ALONG_AN_AXIS = ("LayerNormalization", "RMSNormalization", "LpNormalization", "Softmax")
_CONSTANTS: dict[Pattern, str] = {"epsilon": "`0.00001`", "low": "`0.2`", "high": "`0.7`"}
# The input that a pattern's tree leaves out.
_LAST_INPUT = {
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceL2"), ("`[-1]`",)),
    "Clip": ("`0.00001`",),
    "Expand": ("`[1, 16, 32]`",),
}


def _operand_orders(tree: Pattern) -> Iterator[Pattern]:
    if not isinstance(tree, tuple):
        yield tree
        return
    op, *inputs = tree
    for operands in itertools.product(*map(_operand_orders, inputs)):
        yield (op, *operands)
        if op in COMMUTATIVE and operands[0] != operands[1]:
            yield (op, *reversed(operands))


def _pattern_probe(pattern: str, tree: Pattern) -> Probe:
    names: dict[Pattern, str] = {"x": "seq" if pattern in _ALONG_AN_AXIS else "x", **_CONSTANTS}
    lines: list[str] = []

    def write(part: Pattern, result: str = "") -> str:
        if isinstance(part, float):
            return f"`{part}`"
        if isinstance(part, tuple) and part not in names:
            op, *inputs = part
            arguments = [*map(write, inputs), *_LAST_INPUT.get(str(op), ())]
            names[part] = result or f"t{len(lines)}"
            lines.append(f"{names[part]} = {op} ({', '.join(arguments)})")
        return names[part]

    write(tree, "y")
    return Probe(pattern, " ".join(lines))


def _spellings(pattern: str, tree: Pattern) -> Iterator[tuple[Probe, Probe]]:
    probes = [_pattern_probe(pattern, ordered) for ordered in _operand_orders(tree)]
    # Norms are slow to build, and on rk3588 the order of operands changed the fate of none.
    is_norm = pattern.endswith("Normalization")
    return ((probe, probes[0] if is_norm else probe) for probe in probes)


# Each spelling, and the one that is built in its place.
PATTERN_PROBES = [
    pair
    for pattern in PATTERNS
    if pattern != "Snake"
    for tree in TREES[pattern]
    for pair in _spellings(pattern, tree)
]
