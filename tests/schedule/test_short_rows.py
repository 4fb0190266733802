"""Loops that would spend more on starting a row, or a tile, than on its elements."""

import numpy as np
import pytest

import tilewise as tw
from tests.numbers import assert_same_bits
from tests.schedule.programs import program_of
from tilewise.codegen.cpu.calls import choose_loop
from tilewise.ir.loops import Copy, leaves
from tilewise.ir.symbols import hint


def first_loop(function, *arguments):
    program = program_of(function, *arguments)
    return program, next(leaf for leaf in leaves(program.body) if not isinstance(leaf, Copy))


@pytest.mark.parametrize(("length", "is_along_rows"), [(3, False), (8, True), (15, True)])
def test_vectors_run_along_a_row_of_8_or_more(length, is_along_rows):
    _, loop = first_loop(lambda x: x.sum(1), np.ones((5000, length), "f4"))
    assert (loop.reduced_axis == 1) == is_along_rows


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_short_row_has_the_bits_of_a_column(dtype):
    rng = np.random.default_rng(0)
    kernel = tw.kernel(lambda x, y: ((x * y).sum(1), x.max(1)))
    for length in range(2, 19):
        x, y = rng.standard_normal((2, 300, length)).astype(dtype)
        columns = kernel(np.asfortranarray(x), np.asfortranarray(y))
        for found, wanted in zip(kernel(x, y), columns, strict=True):
            assert_same_bits(found, wanted, [x[:, 0]])
        np.testing.assert_allclose(columns[0], (x * y).sum(1), atol=1e-5)


def test_views_share_a_row_s_offset_only_where_their_strides_are_equal():
    def views(x):
        return x[:20, :40] + x[1:21, 1:41] + x[:40:2, :40]

    x = np.arange(2500.0).reshape(50, 50)
    program, loop = first_loop(views, x)
    assert choose_loop(program, loop, 0)[0].stride_owners == (0, 0, 2, 3)
    np.testing.assert_array_equal(tw.kernel(views)(x), views(x))


def test_work_on_scalars_does_not_shrink_the_tiles():
    x, step = np.ones(2**20, "f4"), np.array(3, "f4")
    plain, corrected = (
        hint(program_of(function, x, step).body[-1].extent)
        for function in (lambda x, step: x / step, lambda x, step: x / (1 - 0.9**step))
    )
    assert corrected == plain


@pytest.mark.parametrize("dtype", ["f4", "u1", ">f4"])
@pytest.mark.parametrize("length", [2, 3, 4])
def test_the_coordinates_of_points_are_shuffled_apart(length, dtype):
    def shares(points):
        return points / points.sum(1, keepdims=True)

    points = np.random.default_rng(0).integers(1, 99, (5001, length)).astype(dtype)
    copies = [leaf for leaf in leaves(program_of(shares, points).body) if isinstance(leaf, Copy)]
    assert any(copy.packs for copy in copies)
    assert dtype == "u1" or any(not copy.packs for copy in copies)
    np.testing.assert_array_equal(tw.kernel(shares)(points), shares(points))


@pytest.mark.parametrize(("length", "is_packed"), [(12, True), (20, False)])
def test_a_stencil_packs_only_its_shortest_rows(length, is_packed):
    grid = np.ones((3000, length + 2), "f4")
    program = program_of(lambda grid: grid[1:-1, 2:] + grid[2:, 1:-1], grid)
    assert any(isinstance(leaf, Copy) for leaf in leaves(program.body)) == is_packed


def test_a_small_reduction_of_much_work_leaves_tiles_for_threads():
    def costly(x):
        for _ in range(20):
            x = np.sin(x) + 1
        return x.sum(1)

    x = np.ones((512, 16), "f4")
    assert hint(program_of(costly, x).body[0].extent) >= 4
    assert hint(program_of(lambda x: x.sum(1), x).body[0].extent) == 1
