"""Orders in which to run a tile program's ops, and the loads and stores between them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tilewise.ir.node import INPUT, Node
from tilewise.schedule.on_chip.program import TileProgram
from tilewise.schedule.on_chip.windows import Window


class Instruction(NamedTuple):
    kind: Literal["load", "compute", "store"]
    # The value that it makes, or stores.
    node: Node
    reads: tuple[Node, ...] = ()
    # Where a store goes.
    output: Window | None = None


def candidate_orders(program: TileProgram) -> list[list[Node]]:
    """The order as written, and a frugal one. Neither always has the lower peak."""
    written, frugal = list(program.work), _frugal_order(program)
    return [written] if frugal == written else [written, frugal]


def instructions_for(
    program: TileProgram, order: Sequence[Node], *, pipelined: bool
) -> list[Instruction]:
    """A pipeline loads first and stores last. Without one, loads are late and stores early."""
    stores: dict[Node, list[Instruction]] = {}
    for window, node in program.stores.items():
        stores.setdefault(node, []).append(Instruction("store", node, (node,), window))
    computes = [Instruction("compute", node, program.tiles_read(node)) for node in order]
    if pipelined:
        loads = [Instruction("load", node) for node in program.loads]
        return [*loads, *computes, *(step for steps in stores.values() for step in steps)]

    steps: list[Instruction] = []
    unloaded = set(program.loads)
    for step in computes:
        steps += [Instruction("load", node) for node in step.reads if node in unloaded]
        unloaded.difference_update(step.reads)
        steps += [step, *stores.get(step.node, ())]
    return steps


def _frugal_order(program: TileProgram) -> list[Node]:
    """Depth first, the hungriest argument first; but any op that frees memory runs at once."""
    reads = {node: program.tiles_read(node) for node in program.work}
    readers: dict[Node, dict[Node, None]] = {node: {} for node in program.footprints}
    for node, args in reads.items():
        for arg in args:
            readers[arg][node] = None
    done = set(program.loads)
    order: list[Node] = []

    def frees_as_much_as_it_takes(node: Node) -> bool:
        last_reads = (arg for arg in reads[node] if len(readers[arg]) == 1 and arg.op != INPUT)
        freed = sum(program.footprints[arg].itemsize for arg in last_reads)
        return done.issuperset(reads[node]) and freed >= program.footprints[node].itemsize

    def run(first: Node) -> None:
        waiting = [first]
        while waiting:
            node = waiting.pop()
            if node in done or not (node is first or frees_as_much_as_it_takes(node)):
                continue
            done.add(node)
            order.append(node)
            waiting.extend(readers[node])
            for arg in reads[node]:
                del readers[arg][node]
                if len(readers[arg]) == 1:
                    waiting.extend(readers[arg])

    needs = _bytes_needed(program, reads)
    stack = sorted(program.stores.values(), key=needs.__getitem__)
    while stack:
        node = stack.pop()
        if node not in done:
            missing = [arg for arg in reversed(reads[node]) if arg not in done]
            if missing:
                stack += [node, *sorted(missing, key=needs.__getitem__)]
            else:
                run(node)
    return order


def _bytes_needed(program: TileProgram, reads: dict[Node, tuple[Node, ...]]) -> dict[Node, int]:
    """Sethi and Ullman's number, in bytes an element: the peak if the graph were a tree."""
    needs = dict.fromkeys(program.loads, 0)
    for node, args in reads.items():
        held, peak = 0, program.footprints[node].itemsize
        for arg in sorted(args, key=needs.__getitem__, reverse=True):
            peak = max(peak, held + needs[arg])
            held += program.footprints[arg].itemsize
        needs[node] = peak
    return needs
