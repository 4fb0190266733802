"""Gathers, padding, scans and wide concatenations inside kernels."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from tests.frontends.torch.test_graphs import (  # noqa: E402
    assert_as_eager,
    compiled,
    kernels,
    leaf,
    left,
)
from tilewise.ir.loops import Space, leaves  # noqa: E402

TAKES = {
    "embedding": lambda x, index: functional.embedding(index.view(2, 3), x),
    "index_select": lambda x, index: x.index_select(1, index),
    "index": lambda x, index: x[:, index],
    "two_indices": lambda x, index: x[..., None, None][index, :, index * 0],
    "gather": lambda x, index: x.gather(1, index.view(3, 2)),
    "scatter": lambda x, index: x.scatter(1, index[:4, None], x[:, 2:].detach()),
    "scatter_add": lambda x, index: x.scatter_add(0, index[None, :5], x[1:2]),
    "cross_entropy": lambda x, index: functional.cross_entropy(x, index, x[0].detach().exp()),
    "ignored": lambda x, index: functional.nll_loss(x, index, ignore_index=2, reduction="none"),
}


@pytest.mark.parametrize("take", TAKES.values(), ids=TAKES)
def test_a_gather_is_fused_and_raises_eagers_error(take, logs):
    def function(x, index):
        return take(x.sin(), index) * 2

    x, run = leaf(6, 5), compiled(function)
    assert_as_eager(function, x, torch.tensor([4, 0, 2, 2, 1, 3]), run=run)
    assert kernels(logs)[0] == 1 and not logs[0].left
    assert not [name for name in left(logs) if "nll_loss" in name]
    for wrong in (6, -7, -1, 2**40):
        index = torch.tensor([4, 0, 2, wrong, 1, 3])
        try:
            wanted = function(x, index)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)) as caught:
                run(x, index)
            assert str(caught.value) == str(error)
        else:
            torch.testing.assert_close(run(x, index), wanted)
    logs.clear()


def test_a_scatter_may_cover_all_of_a_vector_or_of_a_view(logs):
    def function(x, index):
        part = x[1:]
        return (
            x.scatter_add(0, index, x[:1].sin()),
            part.scatter(0, index, 0.5) * 2,
            part.slice_scatter(part.cos()) * 2,
        )

    assert_as_eager(function, torch.randn(7), torch.tensor([3]))
    assert logs[0].fused["scatter_add"] == 1


def test_nothing_is_updated_after_a_wrong_index(logs):
    def function(x, index, state, count):
        taken = x[index].sin()
        count.add_(1)
        state.add_(taken)

    state, count = torch.ones(2), torch.zeros(())
    with pytest.raises(IndexError):
        compiled(function)(torch.randn(4), torch.tensor([1, 4]), state, count)
    assert state.tolist() == [1, 1] and count == 0
    logs.clear()


def test_cross_entropys_backward_pass_sums_no_row(logs):
    def function(x, target):
        return functional.cross_entropy(x, target, ignore_index=-100) * 3

    assert_as_eager(function, leaf(6, 5), torch.tensor([4, -100, 2, 2, 0, 3]))
    assert kernels(logs) == [1, 1] and "sum" not in logs[1].fused


def test_padding_flips_and_running_sums_are_one_kernel_each_way(logs):
    def function(x):
        edges = functional.pad(x.softmax(-1).cumsum(-1), (1, 0), value=0.5)
        return functional.pad(edges.flip(0, 1), (-1, 2, 1, -2)) * 3

    assert_as_eager(function, leaf(7, 9))
    assert kernels(logs) == [1, 1] and not left(logs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_a_running_sum_has_eagers_bits(dtype, logs):
    x = (torch.randn(3, 5000) * 30).to(dtype)
    assert_as_eager(lambda x: (x * 2).cumsum(1), x, rtol=0, atol=0)
    assert logs[0].fused["cumsum"] == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_counting_is_fused(dynamic, logs):
    def function(x):
        return x * torch.arange(len(x)) + torch.arange(3 * len(x), 1, -3)

    run = compiled(function, dynamic=dynamic)
    for length in (7, 12):
        assert_as_eager(function, torch.randn(length), run=run)
    assert logs[0].fused["arange"] == 2 and not left(logs)


@pytest.mark.parametrize("axis", [1, 2])
def test_attention_takes_shared_heads_without_copies(axis, logs):
    def function(query, *shared):
        sizes = [2, 2, 2, 5, 8]
        sizes[axis] = 3
        heads = [x.unsqueeze(axis).expand(sizes).reshape(2, 6, 5, 8) for x in shared]
        return functional.scaled_dot_product_attention(query, *heads, is_causal=True)

    shared = torch.randn(2, 2, 2, 5, 8)
    assert_as_eager(function, torch.randn(2, 6, 5, 8), *shared, rtol=0, atol=0)
    assert ("clone (only a copy)" in left(logs)) == (axis == 1)


def test_a_cat_of_any_width_is_fused(logs):
    def function(x):
        return torch.cat([x, *((x * 2**n).sin() for n in range(24))], -1)

    assert_as_eager(function, torch.randn(11, 3))
    assert kernels(logs) == [1] and not left(logs)


def test_a_biases_gradient_is_summed_in_the_kernel_of_the_others(logs, programs):
    def function(x, weight, bias, last):
        return functional.linear(x, weight, bias).relu() @ last

    assert_as_eager(function, leaf(2, 9, 8), leaf(8, 8), leaf(8), leaf(8, 3))
    assert kernels(logs)[1] == 1 and logs[1].fused["sum"] == 1
    reading = [
        loop
        for loop in leaves(programs[-1].body)
        if any(programs[-1].buffers[load.buffer].space is Space.ARGUMENT for load in loop.loads)
    ]
    assert len(reading) == 1
