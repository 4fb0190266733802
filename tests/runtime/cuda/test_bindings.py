"""The launch code on NVIDIA's real cuda-bindings, with a stub or nothing for a driver."""

import ctypes.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.functions import op_kernel

pytest.importorskip("cuda.bindings.driver")

_SCRIPT = """
import numpy as np
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.functions import op_kernel

x = np.arange(3 * 2048, dtype=np.float32)
[y] = run_on_gpu(op_kernel("negative"), [x])
assert np.array_equal(y, -x)
"""


# `make gpu` on two kernels, of which the stub can't compile the first.
_ONE_FAILING_KERNEL = """
from tools import gpu

jobs = {tuple(job[0].split()[:2]): job for job in gpu._bits_jobs()}
gpu.count_passes([jobs["sqrt", "float32"], jobs["negative", "float32"]], 1)
"""


def run_on_the_stub(script, folder):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and cc")
    source = Path(__file__).with_name("stub_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    command, root = [sys.executable, "-c", script], Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_argument_reaches_the_driver_in_the_form_that_it_documents(tmp_path):
    assert run_on_the_stub(_SCRIPT, tmp_path) == "grid 3 1 1 block 256 1 1 shared 0 stream 0x1\n"


def test_a_kernel_that_fails_is_named_with_the_jit_log_and_the_next_one_runs(tmp_path):
    output = run_on_the_stub(_ONE_FAILING_KERNEL, tmp_path)
    assert re.search(r"sqrt float32.*FAILED.*INVALID_PTX.*ptxas error: no square roots", output)
    assert "block 256" in output


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_a_missing_driver_is_named():
    with pytest.raises(tw.UnsupportedError, match=r"No NVIDIA driver.*nvidia-smi"):
        run_on_gpu(op_kernel("negative"), [np.ones(3)])
