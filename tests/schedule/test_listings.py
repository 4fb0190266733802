"""The passes, seen in the programs that they print."""

from pathlib import Path

import numpy as np
import pytest
from expecttest import assert_expected_inline

from tests.schedule.programs import as_graph, program_of
from tilewise.ir.index_map import Affine
from tilewise.ir.loops import with_accesses, with_leaves
from tilewise.ir.printer import format_graph, format_program
from tilewise.ir.symbols import hint
from tilewise.ir.verifier import program_faults
from tilewise.runtime.arguments import host_layout
from tilewise.runtime.graph_kernel import traced_function_of
from tilewise.schedule.pipeline import CPU, GPU, Operands, declare, passes_in_turn

PAGE = Path(__file__).parents[2] / "docs/architecture.md"


def ones(*shape):
    return np.ones(shape, np.float32)


def loops(function, *arguments, **options):
    lines = format_program(program_of(function, *arguments, **options)).splitlines()
    return "\n".join(line for line in lines if "strides" not in line)


def softmax_listings():
    namespace = {}
    exec(PAGE.read_text("utf-8").split("```python\n")[1].split("```")[0], namespace)
    x = ones(1000, 200)
    traced_function = traced_function_of(as_graph(namespace["softmax"]), [x])
    operands = Operands([host_layout(x)], [0])
    passes = passes_in_turn(traced_function, declare(traced_function, operands), operands, CPU)
    printed = {name: format_program(program) for name, program in passes}
    return format_graph(traced_function.graph), printed


def test_the_manual_shows_what_is_printed():
    graph, printed = softmax_listings()
    page = PAGE.read_text("utf-8")
    for listing in (graph, printed["lower"], printed["plan_memory"]):
        assert f"```text\n{listing}\n```" in page
    assert [name for name in printed if f"`{name}`" not in page] == ["lower"]


def test_contiguous_axes_become_one():
    assert_expected_inline(
        loops(lambda x: x + 1, ones(30, 40, 50)),
        """\
parallel for tile < k0:
  compute a < k1:
    result1[0, 0, a + 16384*tile] <- graph of 1 (argument0[0, 0, a + 16384*tile])
where k0 = div(n0_0*n0_1*n0_2 + 16383, 16384)
where k1 = min(16384, n0_0*n0_1*n0_2 - 16384*tile)""",
    )


def test_a_transpose_inside_is_packed_by_whole_cache_lines():
    assert_expected_inline(
        loops(lambda a, b: a + b.T, ones(500, 600), ones(600, 500)),
        """\
parallel for tile < k5 + 1:
  copy a < k6, b < n0_1:
    tile3[a, b] <- argument1[b, a + k3*tile]
  compute a < n0_1*k6:
    result2[k3*tile, a] <- graph of 1 (argument0[k3*tile, a], tile3[0, a])
where k0 = div(4096, 16*n0_1)
where k1 = max(k0, 1)
where k2 = bits(16*k1)
where k3 = pow2(k2 - 1)
where k4 = min(k3, n0_0)
where k5 = div(n0_0 - 1, k3)
where k6 = min(k3, n0_0 - k3*tile)""",
    )


def test_a_short_row_that_repeats_is_packed_once():
    assert_expected_inline(
        loops(lambda x, bias: x + bias, ones(9000, 3), ones(3)),
        """\
copy a < 1024, b < 3:
  heap3[a, b] <- argument1[b]
parallel for tile < k0:
  compute a < 3*k1:
    result2[1024*tile, a] <- graph of 1 (argument0[1024*tile, a], heap3[0, a])
where k0 = div(n0_0 + 1023, 1024)
where k1 = min(1024, n0_0 - 1024*tile)""",
    )


def test_work_on_a_broadcast_operand_is_hoisted():
    listing = loops(lambda x, y: x * np.sin(y), ones(4096, 1025), ones(1025), device=GPU)
    assert_expected_inline(
        listing,
        """\
compute a < n0_1:
  heap3[a] <- graph of 41 (argument1[a])
compute a < n0_0, b < n0_1:
  result2[a, b] <- graph of 1 (argument0[a, b], heap3[b])""",
    )


def test_an_update_stores_its_region_alone():
    def with_edges(a):
        a = a.copy()
        a[0], a[-1] = a[1], 0
        return a

    grid = ones(2000, 1000)
    assert_expected_inline(
        loops(with_edges, grid, out=[grid]),
        """\
parallel for tile < 1:
  compute a < n0_1:
    result1[0, a] <- graph of 0 (result1[1, a])
  compute a < n0_1:
    result1[n0_0 - 1, a] <- graph of 0 ()""",
    )


def test_the_smaller_side_of_an_overlap_is_copied():
    grid = ones(2000, 1000)
    assert_expected_inline(
        loops(lambda a: a - a[0], grid, out=[grid]),
        """\
parallel for tile < 1:
  compute a < n0_1:
    heap2[0, a] <- graph of 0 (result1[0, a])
parallel for tile < k3 + 1:
  compute a < k4, b < n0_1:
    result1[a + k2*tile, b] <- graph of 1 (result1[a + k2*tile, b], heap2[0, b])
where k0 = div(16384, n0_1)
where k1 = bits(k0)
where k2 = pow2(k1 - 1)
where k3 = div(n0_0 - 1, k2)
where k4 = min(k2, n0_0 - k2*tile)""",
    )


@pytest.mark.parametrize(
    ("read", "written"),
    [(np.s_[::2], np.s_[1::2]), (np.s_[:, 0], np.s_[:, 1]), (np.s_[::2, ::2], np.s_[::2, 1::2])],
)
def test_views_that_take_turns_are_not_copied(read, written):
    grid = ones(200, 100)
    assert "heap" not in loops(lambda a: -a, grid[read], out=[grid[written]])
    assert "heap" in loops(lambda a: -a, grid[read][:-1], out=[grid[read][1:]])


def test_the_verifier_finds_a_loop_that_leaves_its_buffer():
    program = program_of(lambda x: x + 1, ones(50_000))

    def shifted(access):
        [(start, steps)] = access.index
        return access._replace(index=(Affine(start + 1, steps),))

    body = with_leaves(program.body, lambda loop: with_accesses(loop, shifted))
    assert not program_faults(program)
    assert "leaves buffer" in program_faults(program._replace(body=body))[0]


@pytest.mark.parametrize(
    "function", [lambda x: np.exp(x).sum(1).mean(), lambda x: (np.exp(x), np.exp(x).max())]
)
def test_a_small_last_loop_leaves_the_tiles_to_the_threads(function):
    assert hint(program_of(function, ones(500, 500)).body[0].extent) > 1


def test_even_and_odd_elements_are_assigned_by_one_loop():
    def waves(x):
        both = np.empty_like(x)
        both[:, ::2], both[:, 1::2] = np.sin(x[:, ::2]), np.cos(x[:, ::2])
        return both

    assert loops(waves, ones(300, 64)).count("compute") == 1


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_a_stack_along_the_last_axis_is_stored_by_one_copy(count, dtype):
    def stacked(x):
        return np.stack([x + plane for plane in range(count)], axis=-1)

    whole = np.random.default_rng(0).integers(0, 99, (70, 301)).astype(dtype)
    assert loops(stacked, whole).count("copy") == 1
    kernel = as_graph(stacked)
    for x in (whole, whole[:, 1:], whole[:, :7], whole[0, :33], whole.T):
        assert np.array_equal(kernel(x), stacked(x))
