import collections
import math

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits
from tests.schedule.on_chip.cases import dummy, random_array, unary_kernel
from tilewise.schedule.grid import TileGrid
from tilewise.schedule.on_chip.tile_choice import DoesNotFitError

EXP, SIN = unary_kernel("exp"), unary_kernel("sin")

# Bytes for each element of a tile whose rows need no rounding.
WORKSPACES = {
    0: "exp log sqrt reciprocal abs relu rsqrt ceil floor trunc hub duplicate",
    2: "isfinite",
    4: "cosh",
    12: "sin cos atan erf acosh",
    16: "erfc sinh asinh atanh",
    20: "asin acos",
}


def bytes_per_element(kernel, dtype, level, count=1):
    arguments = [dummy((64, 64), dtype)] * count
    plan = kernel.plan(*arguments, target="ascend-a2", tile=(8, 64), memory_level=level)
    return (plan.peak_bytes - plan.workspace_bytes) / 512


def test_edge_tiles_are_cut_short_in_row_major_order():
    grid = TileGrid((37, 255), (8, 64))
    shapes = [np.empty(grid.shape)[grid.region(tile)].shape for tile in range(grid.tile_count)]
    expected = {(8, 64): 12, (8, 63): 4, (5, 64): 3, (5, 63): 1}
    assert collections.Counter(shapes) == grid.census() == expected
    assert grid.region(5) == (slice(8, 16), slice(64, 128))


@pytest.mark.parametrize("target", ["ascend-a2", "ascend-a3"])
@pytest.mark.parametrize(
    ("name", "size"), [(name, size) for size, names in WORKSPACES.items() for name in names.split()]
)
def test_each_op_gets_its_workspace(name, size, target):
    plan = unary_kernel(name).plan(dummy((37, 255)), target=target, tile=(8, 64))
    assert (plan.tile_count, plan.cores, plan.memory_bytes) == (20, 20, 196_608)
    assert plan.workspace_bytes == size * 8 * 64


@pytest.mark.parametrize(
    ("name", "tile", "expected"),
    [
        ("sin", (2, 3, 13), 12 * 2 * 3 * 16),
        ("isfinite", (2, 3, 13), 2 * 2 * 3 * 13),
        ("asin", (2, 3, 65), 20 * 3 * 128),
        ("acos", (13,), 20 * 64),
    ],
)
def test_workspaces_round_rows_up(name, tile, expected):
    plan = unary_kernel(name).plan(dummy((70,) * len(tile)), target="ascend-a2", tile=tile)
    assert plan.workspace_bytes == expected


def test_sin_on_a5_has_memory_set_aside_and_no_workspace_per_element():
    plan = SIN.plan(dummy((4096, 4096)), target="ascend-a5")
    assert (plan.memory_bytes, plan.cores, plan.workspace_bytes) == (253_952, 56, 155_648)
    assert plan.peak_bytes == 155_648 + 16 * math.prod(plan.tile_shape)
    assert not plan.warnings


@pytest.mark.parametrize(
    ("kernel", "dtype", "expected"),
    [
        (EXP, "float32", [4, 16, 16]),
        (EXP, "float16", [2, 8, 8]),
        (SIN, "float32", [8, 16, 16]),
        (SIN, "float16", [8, 16, 16]),
    ],
)
def test_buffers_are_sized_by_their_own_dtype(kernel, dtype, expected):
    assert [bytes_per_element(kernel, dtype, level) for level in (0, 1, 2)] == expected


def test_level_1_keeps_temporaries_in_spent_input_buffers():
    kernel = tw.kernel(lambda a, b: tw.exp(a) * tw.exp(b))
    assert [bytes_per_element(kernel, "float32", level, 2) for level in (0, 1, 2)] == [8, 24, 32]


def test_level_1_borrows_idle_copies_and_delays_the_next_load(one_core):
    kernel = tw.kernel(lambda a, b: (tw.exp(a) * tw.abs(a) - a) * b)
    assert bytes_per_element(kernel, "float32", 1, count=2) == 4 * (2 * 2 + 2)
    a, b = random_array((9, 64)), random_array((9, 64), seed=1)
    plan = kernel.plan(a, b, target=one_core, tile=(2, 64), memory_level=1)
    assert "the next tile's starts after" in str(plan)
    assert_same_bits(plan.run(a, b), kernel(a, b))


def test_ops_are_reordered_to_lower_the_peak():
    def leaning_right(x):
        terms = [x * (n + 2.0) for n in range(12)]
        total = terms.pop()
        for term in terms:
            total = term + total
        return total

    # As written, all twelve terms are live at once.
    assert bytes_per_element(tw.kernel(leaning_right), "float32", 2) == 4 * (4 + 2)


@pytest.mark.parametrize("target", ["ascend-a2", "ascend-a5"])
@pytest.mark.parametrize(
    "shape",
    [(2**31 - 1,), (4096, 7001), (46340, 46341), (10**7, 3), (64, 3, 224, 224), (3, 5, 7, 100_003)],
)
def test_large_tensors_fill_the_buffer_and_every_core(shape, target):
    for kernel, dtype in ((EXP, "float16"), (SIN, "float32"), (unary_kernel("asin"), "bfloat16")):
        plan = kernel.plan(dummy(shape, dtype), target=target)
        assert 0.9 <= plan.peak_bytes / plan.memory_bytes <= 1
        assert (plan.cores, plan.memory_level) == ({"ascend-a2": 48, "ascend-a5": 56}[target], 2)
        assert plan.tile_count == np.prod(np.ceil(np.divide(shape, plan.tile_shape)))
        assert len(str(plan)) < 3000


@pytest.mark.parametrize(("size", "cores"), [(255, 1), (4096, 4), (200_000, 48)])
def test_small_tensors_take_a_core_for_each_4_kb(size, cores):
    plan = EXP.plan(dummy((size,)), target="ascend-a2")
    assert plan.cores == plan.tile_count == cores


@pytest.mark.parametrize(("memory", "level"), [(40_000, 2), (28_000, 1), (20_000, 0), (700, 0)])
def test_the_default_level_is_the_highest_that_leaves_a_good_tile(memory, level):
    kernel = tw.kernel(lambda a, b: tw.exp(a) * tw.exp(b))
    plan = kernel.plan(dummy((10**6,)), dummy((10**6,)), target="ascend-a2", memory=memory)
    assert (plan.memory_level, plan.memory_bytes) == (level, memory)


def test_exp_fits_in_place_up_to_192_by_256():
    x = dummy((1024, 256))
    assert EXP.plan(x, target="ascend-a2", tile=(192, 256)).memory_level == 0
    with pytest.raises(DoesNotFitError, match=r"197,632 bytes.*\n.*\n.*is 192x256.*is 48x256"):
        EXP.plan(x, target="ascend-a2", tile=(193, 256))


def test_a_tile_that_does_not_fit_names_what_takes_the_bytes():
    with pytest.raises(DoesNotFitError) as caught:
        SIN.plan(dummy((512, 512)), target="ascend-a2", tile=(128, 128), memory_level=2)
    message = str(caught.value)
    assert "needs 458,752 bytes" in message
    assert "input buffers, double-buffered: 2 x 65,536" in message
    assert "workspace of sin: 196,608" in message
    assert 0.99 < math.prod(caught.value.largest_tile) / (196_608 // 28) <= 1


def test_memory_too_small_for_any_tile():
    with pytest.raises(DoesNotFitError, match="No tile fits"):
        SIN.plan(dummy((64,)), target="ascend-a5", memory=100_000)


def test_a_workspace_limit_bounds_the_tile(tmp_path):
    path = tmp_path / "chip.toml"
    path.write_text(
        'format = 1\n[memory]\nbytes = 196608\nworkspace_bytes = 6144\n[tiles]\nlike = "ascend-a2"'
    )
    assert SIN.plan(dummy((10**6,)), target=path).workspace_bytes == 6144
    with pytest.raises(DoesNotFitError, match="over the chip's limit of 6,144"):
        SIN.plan(dummy((10**6,)), target=path, tile=(1024,))


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"tile": (64,)}, ValueError, "rank 1, but the tensor 37x255 has rank 2"),
        ({"tile": (0, 64)}, ValueError, "below 1"),
        ({"tile": (8, -64)}, ValueError, "below 1"),
        ({"tile": (8, 6.5)}, TypeError, "whole number"),
        ({"tile": "8,64"}, TypeError, "whole number"),
        ({"memory": 0}, ValueError, "memory size"),
        ({"memory": 2**40}, ValueError, "memory size"),
        ({"memory_level": 3}, ValueError, "0, 1 or 2"),
        ({"target": "cpu"}, tw.UnsupportedError, "nothing to plan"),
    ],
)
def test_bad_options_are_refused(options, kind, words):
    with pytest.raises(kind, match=words) as caught:
        SIN.plan(dummy((37, 255)), **{"target": "ascend-a2", **options})
    assert isinstance(caught.value, tw.TilewiseError)


def test_a_tensor_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 2,147,483,647"):
        SIN.plan(dummy((2**16, 2**15)), target="ascend-a2")


def test_more_memory_than_the_chip_has_is_warned_of():
    plan = unary_kernel("abs").plan(dummy((10**8,)), target="ascend-a2", memory=10**6)
    assert plan.warnings == ("The plan needs more than the 196,608 bytes that ascend-a2 has.",)


@pytest.mark.parametrize(
    ("other", "rank"), [((2, 3, 2, 3, 5), 4), ((3, 1, 1, 5), 4), ((2, 1, 2, 1, 5), 5)]
)
def test_rank_5_is_reshaped_or_stepped_through(other, rank):
    kernel = tw.kernel(lambda a, b: a * b)
    a, b = random_array((2, 3, 2, 3, 5)), random_array(other, seed=1)
    plan = kernel.plan(a, b, target="ascend-a2")
    assert len(plan.tile_shape) == rank
    assert math.prod(plan.tile_shape[:-4]) == 1
    assert_same_bits(plan.run(a, b), a * b)


def test_results_that_do_not_broadcast_together_take_a_pass_each():
    kernel = tw.kernel(lambda a, b: (a + 1, b * 2))
    a, b = random_array((5,)), random_array((9, 7))
    plan = kernel.plan(a, b, target="ascend-a2", tile=(4, 4))
    assert (plan.tile_shape, plan.tile_count) == ((4, 4), 6 + 1)
    for actual, expected in zip(plan.run(a, b), (a + 1, b * 2), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_tensors_of_no_rank_or_no_elements(shape):
    x = np.full(shape, -2, np.float32)
    plan = unary_kernel("abs").plan(x, target="ascend-a2")
    assert plan.tile_count == x.size
    assert "Tile program" in str(plan)
    assert_same_bits(plan.run(x), np.asarray(np.abs(x)))
