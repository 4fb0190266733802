"""The script behind `make gpu`, as far as it can run without a GPU."""

import ctypes

import numpy as np
import pytest

from tests.fake_gpu import Status, gpu  # noqa: F401
from tools import gpu as script
from tools.op_matrix import differences

FLOAT32_FIRST_KERNEL = (2, 0)


def test_equal_bits_pass_and_one_flipped_bit_is_reported(gpu, monkeypatch):  # noqa: F811
    assert script.compare(FLOAT32_FIRST_KERNEL) == []
    copy_back = gpu.cuMemcpyDtoH

    def corrupt(host, device, size):
        status = copy_back(host, device, size)
        ctypes.c_uint8.from_address(host).value ^= 1
        return status

    monkeypatch.setattr(gpu, "cuMemcpyDtoH", corrupt)
    [line] = script.compare(FLOAT32_FIRST_KERNEL)
    assert "float32" in line and "1 differ" in line


def test_zeros_differ_by_sign_and_nans_do_not():
    left, right = np.array([0.0, np.nan, np.nan, 1]), np.array([-0.0, -np.nan, 1, 1])
    assert differences(left, right).tolist() == [0, 2]


def test_without_a_gpu_it_says_so(gpu, capsys):  # noqa: F811
    gpu.failures["cuInit"] = Status.CUDA_ERROR_NO_DEVICE
    assert script.main() == 2
    assert "no GPU" in capsys.readouterr().err


@pytest.mark.parametrize("label", ["cast float32 to float32 rint", "duplicate float16 fast"])
def test_a_kernel_that_only_copies_is_compared_too(gpu, label):  # noqa: F811
    jobs = {name: arguments for name, _, arguments in script._bits_jobs()}
    assert script.compare(*jobs[label]) == []


def test_every_job_runs_though_one_fails(capsys):
    jobs = [("passes", list, ()), ("raises", int, ("x",)), ("differs", list, (["a line"],))]
    assert script.count_passes([*jobs, jobs[0]], most_workers=2) == 2
    printed = capsys.readouterr().out
    assert "raises: FAILED" in printed and "a line" in printed


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], ["arrays", "bits", "reductions", "speed", "triton"]),
        (["speed", "bits"], ["bits", "speed"]),
    ],
)
def test_the_named_parts_run_with_speed_last(gpu, monkeypatch, names, expected):  # noqa: F811
    ran = []
    monkeypatch.setattr(script, "_run_part", lambda name: ran.append(name) or name != "bits")
    assert script.main(names) == 1
    assert sorted(ran) == expected and ran[-1] == "speed"


def test_an_unknown_part_is_refused(capsys):
    assert script.main(["sped"]) == 2
    assert "bits reductions arrays triton speed" in capsys.readouterr().err
