"""Software pipelining: the passes over a row become one loop, each a row behind the one before.

Run in turn, a norm's sum waits for loads and its last pass for the divider and for stores. In one
loop they wait together. The first and last rows of a tile are left to the loops as they were.
"""

from collections.abc import Sequence

from tilewise.ir.axes import BLOCK
from tilewise.ir.graph import side_by_side
from tilewise.ir.index_map import Affine
from tilewise.ir.loops import Access, Compute, For, Program, Statement, accesses, reindexed
from tilewise.ir.size_arithmetic import are_same, minimum
from tilewise.ir.symbols import GIVEN, TILE, level_of
from tilewise.passes.split import graph_cost

# In a shorter row, the work that is done once for each row would outweigh the gain.
_LEAST_COLUMNS, _COLUMNS_FOR_A_PRIMITIVE = 256, 8
_MOST_STAGES = 8
# With fewer, most of a tile would only fill and drain the pipeline.
_LEAST_ROWS_FOR_A_STAGE = 3
# In elements. Smaller calls would seldom win back the time that one more loop takes to compile.
_LEAST_TILE = 2**14
# A costlier body keeps the processor busy by itself.
_MOST_COST = 200
# The arrays that a loop runs through each take a register.
_MOST_STREAMS = 10

_ROW, _COLUMN = (Affine(0, ((axis, 1),)) for axis in range(2))


def may_pipeline(loops: Sequence[Compute], rows: int) -> bool:
    """Whether they are a few light passes over long rows, which reduce those and then store."""
    if not 2 <= len(loops) <= _MOST_STAGES or len(shape := loops[0].extents) < 2:
        return False
    passes = [loop for loop in loops if len(loop.extents) == len(shape)]
    passes = [loop for loop in passes if are_same(loop.extents[-1], shape[-1])]
    cost, column_cost = (sum(graph_cost(loop.graph) for loop in some) for some in (loops, passes))
    return (
        any(loop.reduced_axis == len(shape) - 1 for loop in passes)
        and passes[-1] is loops[-1]
        and loops[-1].reduced_axis is None
        and column_cost <= _MOST_COST
        and level_of(shape[-1]) == GIVEN
        and rows * shape[-1] >= _LEAST_TILE
        and shape[-1] >= max(_LEAST_COLUMNS, _COLUMNS_FOR_A_PRIMITIVE * (cost - column_cost))
        and rows >= _LEAST_ROWS_FOR_A_STAGE * len(loops)
    )


def pipeline_rows(program: Program) -> Program:
    def rewritten(tiles: Statement) -> Statement:
        if not (isinstance(tiles, For) and tiles.is_parallel):
            return tiles
        loops = [loop for loop in tiles.body if isinstance(loop, Compute) and _is_plain(loop)]
        if len(loops) < len(tiles.body):
            return tiles
        if may_pipeline(loops, tiles.at_first(loops[0].extents)[0]) and _fit(program, loops):
            return tiles._replace(body=_pipelined(program, loops))
        return tiles

    return program._replace(body=tuple(map(rewritten, program.body)))


def _fit(program: Program, loops: Sequence[Compute]) -> bool:
    """Whether all run over the same rows, and those that have columns over the same columns."""
    rows, columns = loops[0].extents
    passes = [loop for loop in loops if len(loop.extents) == 2]
    steps = (program.strides_of(access, 2)[1] for loop in passes for access in accesses(loop))
    return (
        all(are_same(loop.extents[0], rows) for loop in loops)
        and all(are_same(loop.extents[1], columns) for loop in passes)
        and sum(not are_same(step, 0) for step in steps) <= _MOST_STREAMS
        and _rows_are_apart(program, loops)
    )


def _is_plain(loop: Compute) -> bool:
    return (
        (len(loop.extents), loop.reduced_axis) in ((1, None), (2, None), (2, 1))
        and (loop.block, loop.scans) == (BLOCK, False)
        and not any(load.is_address for load in loop.loads)
    )


def _rows_are_apart(program: Program, loops: Sequence[Compute]) -> bool:
    """Whether whatever a loop stores in one row is touched in that row alone."""

    def walk(loop: Compute, access: Access) -> tuple[int, ...]:
        return program.offset_of(access), *program.strides_of(access, 2)

    stored = {sink.buffer: walk(loop, sink) for loop in loops for sink in loop.sinks}
    if any(program.buffers[buffer].overlaps for buffer in stored):
        return False
    if len(stored) < sum(len(loop.sinks) for loop in loops):
        return False
    for loop in loops:
        for load in loop.loads:
            if load.buffer in stored:
                *theirs, their_step = stored[load.buffer]
                *ours, step = walk(loop, load)
                is_within = are_same(step, 0) or are_same(step, their_step)
                if not (is_within and all(map(are_same, ours, theirs))):
                    return False
    return True


def _pipelined(program: Program, stages: Sequence[Compute]) -> tuple[For, For]:
    rows, depth = stages[0].extents[0], len(stages) - 1
    steady = rows - depth
    leads = list(zip(stages, range(depth, -1, -1), strict=True))
    filling = [_on_rows(loop, 0, lead) for loop, lead in leads[:-1]]
    together = _fused([_on_rows(loop, lead, steady) for loop, lead in leads])
    draining = [_on_rows(loop, steady + lead, depth - lead) for loop, lead in leads[1:]]
    # The last tile may have too few rows. Of these two, one runs once and the other not at all.
    has_enough = minimum(rows // len(stages), 1)
    once = program.symbols.symbol("once", level=TILE + 1)
    return (
        For(once, has_enough, False, (*filling, together, *draining)),
        For(once, 1 - has_enough, False, tuple(stages)),
    )


def _on_rows(loop: Compute, start: int, count: int) -> Compute:
    return reindexed(loop, (count, *loop.extents[1:]), [_ROW._replace(start=start), _COLUMN])


def _fused(stages: Sequence[Compute]) -> Compute:
    return Compute(
        stages[0].extents,
        side_by_side(loop.graph for loop in stages),
        tuple(load for loop in stages for load in loop.loads),
        tuple(sink for loop in stages for sink in loop.sinks),
        reduced_axis=1,
        is_pipelined=True,
    )
