"""Buffer planning: each temporary buffer gets its place in the arena, or in a tile's scratch."""

from tilewise.ir.loops import Memory, Program, Space, accesses, leaves
from tilewise.ir.size_arithmetic import ceiling, maximum, running_sum
from tilewise.ir.symbols import ALLOCATED, TILE, hint

CACHE_LINE = 64
# A copy into a buffer may write this many bytes past its end.
SLACK_BYTES = 32
# Looking further for a place that fits would take quadratic time.
_MOST_PLACES_TRIED = 16


def aligned(byte_count: int) -> int:
    return ceiling(byte_count, CACHE_LINE) * CACHE_LINE


def plan_memory(program: Program, slack: int = 0) -> Program:
    """Buffers that are never live together share a place."""
    buffers = program.buffers
    heap = program.symbols.symbol("heap", level=ALLOCATED)
    scratch = program.symbols.symbol("scratch", level=TILE)
    used = [
        list(
            dict.fromkeys(
                access.buffer for leaf in leaves([statement]) for access in accesses(leaf)
            )
        )
        for statement in program.body
    ]
    last_uses = {number: time for time, numbers in enumerate(used) for number in numbers}
    # Each place's size, the places that are free, and each buffer's place.
    sizes: list[int] = []
    free: list[int] = []
    places: dict[int, int] = {}
    scratch_bytes = 0
    for time, numbers in enumerate(used):
        offset = 0
        for number in numbers:
            buffer = buffers[number]
            if buffer.space is Space.TILE:
                buffers[number] = buffer._replace(address=scratch + offset)
                offset = running_sum(offset, aligned(buffer.byte_count + slack))
            elif buffer.space is Space.HEAP and number not in places:
                places[number] = _take(sizes, free, aligned(buffer.byte_count + slack))
        scratch_bytes = maximum(scratch_bytes, offset)
        free += [places[n] for n in numbers if n in places and last_uses[n] == time]

    offsets = [0]
    for size in sizes:
        offsets.append(running_sum(offsets[-1], size))
    for number, place in places.items():
        buffers[number] = buffers[number]._replace(address=heap + offsets[place])
    return program._replace(heap=Memory(heap, offsets[-1]), scratch=Memory(scratch, scratch_bytes))


def _take(sizes: list[int], free: list[int], size: int) -> int:
    """The free place that is nearest in size, which grows if it must, or else a new one."""
    if not free:
        sizes.append(size)
        return len(sizes) - 1
    tried = range(len(free))[-_MOST_PLACES_TRIED:]
    place = free.pop(min(tried, key=lambda n: abs(hint(sizes[free[n]]) - hint(size))))
    sizes[place] = maximum(sizes[place], size)
    return place
