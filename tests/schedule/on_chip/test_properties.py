"""Random graphs, shapes, tiles and memory sizes."""

import itertools
import math

import numpy as np
from hypothesis import HealthCheck, given, reject, settings

from tests.numbers import assert_same_bits
from tests.schedule.on_chip.cases import as_tuple, jobs
from tilewise.schedule.on_chip.tile_choice import DoesNotFitError


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def make_plan(job, one_core):
    """The plan, with the tile that the error suggests if the drawn one doesn't fit."""
    kernel, arguments, options = job
    options = {**options, "target": one_core} if options["target"] == "one-core" else options
    try:
        return kernel.plan(*arguments, **options)
    except DoesNotFitError as error:
        assert error.needed_bytes > error.memory_bytes
        if error.largest_tile is None:
            reject()
        return kernel.plan(*arguments, **{**options, "tile": error.largest_tile})


def occupations(planned):
    """(first time, last time, offset, size, value) of everything that four tiles put in memory."""
    steps = planned.allocation.instructions
    moments = {
        number: (place, lead) for place, (number, lead) in enumerate(planned.allocation.beat)
    }
    leads = {"load": 1, "compute": 0, "store": -1} if planned.level else {}

    def time(number, turn):
        place, lead = moments[number]
        assert lead == leads.get(steps[number].kind, 0)
        return (turn - lead) * len(steps) + place

    for turn in range(4):
        for number, step in enumerate(steps):
            if step.kind == "store":
                continue
            buffer, start = planned.buffers[step.node], time(number, turn)
            end = max(time(n, turn) for n, reader in enumerate(steps) if step.node in reader.reads)
            yield start, end, buffer.offsets[turn % len(buffer.offsets)], buffer.size, step.node
            if area := planned.workspaces.get(step.node):
                yield start, start, area.offset, area.size, None


@seeded(150)
@given(job=jobs(most_ops=16))
def test_no_two_live_buffers_overlap(job, one_core):
    plan = make_plan(job, one_core)
    assert plan.peak_bytes <= plan.memory_bytes
    for planned in plan._passes:
        taken = sorted(occupations(planned), key=lambda it: it[0])
        for _, _, offset, size, _ in taken:
            assert offset % 32 == 0
            assert offset + size <= plan.peak_bytes
        for earlier, later in itertools.combinations(taken, 2):
            (_, end, offset, size, old), (start, _, other, other_size, new) = earlier, later
            if start <= end and offset < other + other_size and other < offset + size:
                # Only an op with no workspace may overwrite its own operand, element for element.
                assert (start, offset, size) == (end, other, other_size)
                assert old in new.args
                assert new not in planned.workspaces
                assert old.dtype.itemsize == new.dtype.itemsize


@seeded(100)
@given(job=jobs(most_ops=2))
def test_every_element_is_covered_once_and_cores_share_evenly(job, one_core):
    planned = make_plan(job, one_core)._passes[0]
    visits = np.zeros(planned.grid.shape, int)
    for tile in itertools.chain(*planned.tiles_by_core):
        visits[planned.grid.region(tile)] += 1
    assert visits.size == job[1][0].size
    assert (visits == 1).all()
    shares = [len(tiles) for tiles in planned.tiles_by_core]
    assert max(shares) - min(shares) <= 1


@seeded(60)
@given(job=jobs())
def test_the_machine_gives_the_bits_of_the_cpu(job, one_core):
    kernel, arguments, _ = job
    results = make_plan(job, one_core).run(*arguments)
    for actual, expected in zip(as_tuple(results), as_tuple(kernel(*arguments)), strict=True):
        assert_same_bits(actual, expected)


def atvoss_buffers(program, level):
    """Its count of buffers, from the nodes in written order. It sizes each for the widest dtype."""
    order = list(program.work)
    inputs, outputs = set(program.loads), set(program.stores.values())
    peak_live = peak_temporaries = 0
    for now, node in enumerate(order):
        read = {arg for past in order[: now + 1] for arg in past.args}
        wanted = {node, *(arg for later in order[now:] for arg in later.args)}
        live = wanted & ({*order[: now + 1]} | (inputs & read))
        peak_live = max(peak_live, len(live))
        peak_temporaries = max(peak_temporaries, len(live - inputs - outputs))
    doubled = 2 * len(inputs) + 2 * len(program.stores)
    return {
        2: doubled + peak_temporaries,
        1: doubled + (max(peak_live - len(inputs), 0) if peak_temporaries else 0),
        0: peak_live + len(inputs & set(order[0].args)) + 1,
    }[level]


@seeded(150)
@given(job=jobs(most_ops=16))
def test_never_more_bytes_than_atvoss(job):
    kernel, arguments, _ = job
    whole = [np.broadcast_to(it.ravel()[0], (64, 64)) for it in arguments]
    for level in (0, 1, 2):
        plan = kernel.plan(*whole, target="ascend-a2", tile=(4, 32), memory_level=level)
        program = plan._passes[0].program
        widest = max(node.dtype.itemsize for node in program.footprints)
        per_element = (plan.peak_bytes - plan.workspace_bytes) / math.prod(plan.tile_shape)
        assert per_element <= atvoss_buffers(program, level) * widest
