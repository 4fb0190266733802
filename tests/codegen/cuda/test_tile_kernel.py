import re
import subprocess

import numpy as np
import pytest

import tilewise as tw
from tests.codegen.cuda.test_ptx import PTXAS, assert_is_ieee, needs_ptxas
from tests.fake_gpu import CuPyArray, to_gpu
from tests.numpy_programs import SCANS, random_program
from tests.reduction_order import scrambled, sum_in_order
from tools.gpu_reductions import CASES, case_arrays


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f4")


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gives_the_cpus_bits(gpu, name):
    kernel, arrays = tw.kernel(CASES[name].function), case_arrays(name)
    for found, wanted in zip(kernel(*map(to_gpu, arrays)), kernel(*arrays), strict=True):
        np.testing.assert_array_equal(found.host, wanted, strict=True)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((70, 3), 1),
        ((3, 777), 1),
        ((13_000,), 0),
        ((600, 35), 0),
        ((2, 300, 3), 1),
        ((5, 9, 40), 0),
    ],
)
def test_a_sum_is_added_in_the_stated_order(gpu, shape, axis):
    x = noise(*shape)
    for array in (to_gpu(x), CuPyArray(scrambled(x, np.random.default_rng(1), swaps=False))):
        found = tw.sum(array, axis, precision="fast")
        np.testing.assert_array_equal(found.host, sum_in_order(x, axis))


@pytest.mark.parametrize("seed", range(8))
def test_indexing_and_joining(gpu, seed):
    program, arrays = random_program(seed, (3, 4, 6), most=500, mixed=seed % 2, without=SCANS)
    for found, wanted in zip(
        tw.kernel(program)(*map(to_gpu, arrays)), program(*arrays), strict=True
    ):
        np.testing.assert_array_equal(found.host, wanted, program.source, strict=True)


def test_blocks_share_a_long_row(gpu):
    x = noise(2**18 + 300)
    assert tw.sum(to_gpu(x), precision="fast").host == sum_in_order(x, 0)
    assert [it.blocks for it in gpu.launches[:2]] == [17, 1]


def test_a_row_is_one_launch_and_new_sizes_need_no_new_code(gpu):
    for rows, length in ((40, 256), (9, 768)):
        x = noise(rows, length)
        found = tw.rms_norm(to_gpu(x), to_gpu(x[0]), eps=0.25)
        np.testing.assert_array_equal(found.host, tw.rms_norm(x, x[0], eps=0.25))
    assert len(gpu.launches) == 2 and len({it.ptx for it in gpu.launches}) == 1


def test_a_misaligned_array_is_refused(gpu):
    with pytest.raises(ValueError, match="not aligned"):
        tw.sum(CuPyArray(np.zeros(41, "u1")[1:].view("f4")))


@needs_ptxas
@pytest.mark.parametrize("name", ["softmax", "norms in bfloat16", "integers", "columns"])
def test_reductions_use_warps_and_ieee_instructions_and_do_not_spill(name, tmp_path):
    ptx = tw.kernel(CASES[name].function).source(*case_arrays(name), target="cuda")
    assert_is_ieee(ptx)
    assert "shfl.sync.bfly" in ptx and not re.search(r"\b(atom|red)\.", ptx)
    (tmp_path / "kernel.ptx").write_text(ptx)
    command = [PTXAS, "--verbose", "--warning-as-error", "-arch=sm_90", "kernel.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\d+) bytes spill", done.stderr)) == {"0"}, done.stderr
