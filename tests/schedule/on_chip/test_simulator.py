import dataclasses

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits
from tests.schedule.on_chip.cases import random_array

X, ALPHA = random_array((37, 255)), random_array((37, 1), seed=1)


@tw.kernel
def snake(x, alpha):
    return x + tw.sin(alpha * x) ** 2 / alpha


def value(planned, op):
    return next(node for node in planned.buffers if node.op == op)


def moved(planned, op, **changes):
    node = value(planned, op)
    buffers = {**planned.buffers, node: planned.buffers[node]._replace(**changes)}
    return dataclasses.replace(planned, buffers=buffers)


def single_buffered(op):
    return lambda it: moved(it, op, offsets=it.buffers[value(it, op)].offsets[:1])


def workspace_over(op):
    def damage(planned):
        sin, offset = value(planned, "sin"), planned.buffers[value(planned, op)].offsets[0]
        area = planned.workspaces[sin]._replace(offset=offset)
        return dataclasses.replace(planned, workspaces={sin: area})

    return damage


DAMAGES = {
    "an input is not double-buffered": single_buffered("input"),
    "an output is not double-buffered": single_buffered("add"),
    "a temporary lies on a live input": lambda it: moved(
        it, "sin", offsets=it.buffers[value(it, "input")].offsets
    ),
    "sin overwrites its operand": lambda it: moved(
        it, "sin", offsets=it.buffers[value(it, "multiply")].offsets
    ),
    "a workspace lies on an operand": workspace_over("multiply"),
    "a workspace lies on its result": workspace_over("sin"),
    "a buffer is freed too early": lambda it: moved(
        it, "input", last=it.buffers[value(it, "multiply")].first
    ),
    "rows are too close": lambda it: moved(it, "input", pitch=224),
    "tiles are left out": lambda it: dataclasses.replace(
        it, grid=dataclasses.replace(it.grid, shape=(32, 255))
    ),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_plan_gives_wrong_numbers(damage, one_core):
    plan = snake.plan(X, ALPHA, target=one_core, tile=(8, 64))
    assert_same_bits(plan.run(X, ALPHA), snake(X, ALPHA))
    plan._passes = [damage(plan._passes[0])]
    assert (plan.run(X, ALPHA) != snake(X, ALPHA)).mean() > 0.05


@pytest.mark.parametrize("offset", [196_608 - 2016, 100_004])
def test_a_buffer_past_the_end_or_unaligned_is_a_fault(offset):
    plan = snake.plan(X, ALPHA, target="ascend-a2", tile=(8, 64))
    plan._passes = [moved(plan._passes[0], "sin", offsets=(offset,))]
    with pytest.raises(ValueError, match="damaged"):
        plan.run(X, ALPHA)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("tile", [(8, 64), (5, 13), (64, 1)])
def test_unaligned_rows_are_padded_and_read_right(tile, level, one_core):
    x = np.asfortranarray(X)[::-1].astype(">f4")
    plan = snake.plan(x, ALPHA, target=one_core, tile=tile, memory_level=level)
    assert all(buffer.pitch % 32 == 0 for buffer in plan._passes[0].buffers.values())
    assert ("padded" in str(plan)) == (tile[-1] != 64)
    assert_same_bits(plan.run(x, ALPHA), snake(x, ALPHA))


def test_a_plan_says_what_the_machine_models():
    assert "models memory, not the chip's rounding or timing" in str(
        snake.plan(X, ALPHA, target="ascend-a2")
    )


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((X,), TypeError, "takes 2 arguments"),
        ((X[1:], ALPHA), ValueError, "made for 37x255 as 'x', not 36x255"),
        ((X.astype("float16"), ALPHA), TypeError, "float32 array as 'x'"),
        ((X, 0.5), TypeError, "array as 'alpha'"),
    ],
)
def test_a_plan_runs_only_on_what_it_was_made_for(arguments, kind, words):
    with pytest.raises(kind, match=words):
        snake.plan(X, ALPHA, target="ascend-a2").run(*arguments)


def test_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    arguments = torch.from_numpy(X), torch.from_numpy(ALPHA)
    assert torch.equal(
        snake.plan(*arguments, target="ascend-a2").run(*arguments), snake(*arguments)
    )
