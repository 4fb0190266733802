"""The launch code on NVIDIA's real cuda-bindings, with a stub or nothing for a driver."""

import ctypes.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime.cuda.transfer import run_on_gpu

pytest.importorskip("cuda.bindings.driver")

_SCRIPT = """
import numpy as np
import tilewise as tw
from tilewise.runtime.cuda.transfer import run_on_gpu

x = np.arange(3 * 2048, dtype=np.float32)
[y] = run_on_gpu(tw.kernel(lambda x: -x), [x])
assert np.array_equal(y, -x)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_every_argument_reaches_the_driver_in_the_form_that_it_documents(tmp_path):
    source = Path(__file__).with_name("stub_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    command = [sys.executable, "-c", _SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "grid 3 1 1 block 256 1 1 shared 0 stream 0x1\n"


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_a_missing_driver_is_named():
    with pytest.raises(tw.UnsupportedError, match=r"No NVIDIA driver.*nvidia-smi"):
        run_on_gpu(tw.kernel(lambda x: -x), [np.ones(3)])
