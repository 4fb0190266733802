import ast
import re
import subprocess

import numpy as np
import pytest

import tilewise as tw
from tests.c_programs import ARM, NATIVE

X, ALPHA = np.zeros((64, 512), np.float32), np.ones((64, 1), np.float32)


@tw.kernel
def snake(x, alpha):
    return x + tw.sin(tw.exp(alpha) * x) ** 2 / alpha


@pytest.mark.parametrize("toolchain", [NATIVE, ARM])
def test_assembly_holds_every_loop_of_a_call_and_assembles(toolchain, tmp_path):
    source = snake.source(X, ALPHA, target=toolchain.target)
    hoisted_and_main = 2
    assert len(re.findall(r"(?m)^\s*\.globl", source)) == hoisted_and_main
    (tmp_path / "snake.s").write_text(source)
    subprocess.run([toolchain.compiler[0], "-c", "snake.s"], cwd=tmp_path, check=True)


def test_arm_assembly_is_neon():
    assert re.search(r"fmla\s+v\d+\.4s", snake.source(X, X, target="AArch64"))


def test_ptx_has_a_kernel_for_each_shape_of_result():
    kernel = tw.kernel(lambda a, b: (a + b, -b))
    assert kernel.source(X, ALPHA, target="cuda").count(".entry") == 2


def test_lists_stand_for_arrays():
    kernel = tw.kernel(lambda a: a * a)
    assert kernel.source([1.0, 2.0]) == kernel.source(np.array([1.0, 2.0]))


@pytest.mark.filterwarnings("ignore")
def test_an_ascend_source_is_the_file_that_export_writes(tmp_path):
    [path] = snake.export(X, ALPHA, target="ascend-a2", directory=tmp_path)
    assert path == tmp_path / "snake.py"
    assert snake.source(X, ALPHA, target="ascend-a2") == path.read_text()
    assert "snake" in [getattr(it, "name", None) for it in ast.parse(path.read_text()).body]


def test_a_chip_that_takes_onnx_has_no_source():
    with pytest.raises(tw.UnsupportedError, match="legalize"):
        snake.source(X, ALPHA, target="rk3588")
