"""The text of Triton files. `make triton` runs them."""

import ast

import numpy as np
import pytest

import tilewise as tw
from examples.tile_kernels import CASES

X = np.ones((8, 8), np.float32)
ASCEND = {"target": "ascend-a2", "language": "triton"}


@pytest.mark.parametrize("name", CASES)
def test_a_tile_kernel_is_one_launch_with_no_temporary(name):
    function, make = CASES[name]
    text = tw.kernel(function).source(*make(), target="triton")
    assert text.count("enable_fp_fusion=False") == 1
    assert "temporary" not in text
    assert f"def {function.__name__}(" in text


def test_sizes_that_are_equal_by_chance_stay_apart():
    text = tw.kernel(lambda x, gain: tw.rms_norm(x, gain)).source(X, X[0], target="triton")
    assert "x_size0 = x.shape[0]" in text and "x_size1 = x.shape[1]" in text
    assert "gain.shape != (x_size1,)" in text
    assert "This was exported for" not in text


def test_a_slice_says_which_sizes_it_takes():
    assert "5 <= x_size0" in tw.kernel(lambda x: x[:5] + 1).source(X, target="triton")


def test_a_size_that_python_has_read_is_required():
    kernel = tw.kernel(lambda x: x * (2 if x.shape[0] > 4 else 3))
    assert "x.shape != (8, 8)" in kernel.source(X, target="triton")


def test_users_names_stay_clear_of_the_files_own(tmp_path):
    def torch(tl, rows, v0, device, x1):
        return tl + rows * v0 - device / x1

    [path] = tw.kernel(torch).export(*[X] * 5, target="triton", directory=tmp_path)
    function = ast.parse(path.read_text()).body[-1]
    assert (path.stem, function.name) == ("torch_kernel", "torch_kernel")
    assert [one.arg for one in function.args.args] == ["tl_1", "rows_1", "v0_1", "device_1", "x1"]


def test_ascend_gets_its_own_math_and_types():
    kernel, x = tw.kernel(lambda x, a: tw.sin(x) * tw.gelu(x * a)), X.astype("bfloat16")
    with pytest.warns(UserWarning) as caught:
        text = kernel.source(x, 0.5, **ASCEND)
    assert "tl.sin(" in text and ", 48),)]" in text
    assert "float64" not in text and "uint32" not in text
    assert "no stated error" in str(caught[0].message) and "65,504" in str(caught[1].message)


@pytest.mark.parametrize(
    ("function", "dtype", "options", "words"),
    [
        (lambda x: x.cumsum(1), "f4", {"target": "triton"}, r"(?s)cumsum.*test_triton.py, line"),
        (lambda x: x + 1, "f8", ASCEND, "float64"),
        (lambda x: x + 1, "f4", {"target": "cpu", "language": "triton"}, "cpu does not take"),
        (lambda x: x + 1, "f4", {"target": "triton", "language": "pypto"}, "does not take pypto"),
        (lambda x: x + 1, "f4", {"target": "triton", "language": "cuda"}, "no language 'cuda'"),
    ],
)
def test_refusals(function, dtype, options, words, tmp_path):
    with pytest.raises(tw.TilewiseError, match=words):
        tw.kernel(function).export(X.astype(dtype), directory=tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("function", [lambda x, i: x.var(0), lambda x, i: x[i]])
def test_an_axis_that_is_read_at_one_place_must_not_be_empty(function):
    assert "not 1 <= x_size0" in tw.kernel(function).source(X, np.ones(3, int), target="triton")


def test_only_what_every_result_reads_is_broadcast():
    assert "broadcast_tensors" in tw.kernel(lambda x, y: x + y).source(X, X, target="triton")
    text = tw.kernel(lambda x, y: (x + y, y + 1)).source(X, X, target="triton")
    assert "broadcast_tensors" not in text


def test_a_number_must_fit_its_type():
    text = tw.kernel(lambda x, n: x + n).source(X.astype("i1"), 2, target="triton")
    assert "not -128 <= n <= 127" in text and '_number("n", n, dtype=torch.int64' in text


def test_an_argument_that_is_compiled_in_stays_a_parameter_and_is_checked():
    def function(mode, x, axis, bias, scale, width):
        return x.sum(axis)[:width] * scale if mode and bias is None else x

    mode, x = '"\n{raise SystemExit}\\', np.ones((4, 9, 2), np.float32)
    text = tw.kernel(function).source(mode, x, (1, 2), None, 2.0, 3, target="triton")
    [definition] = [
        node for node in ast.parse(text).body if getattr(node, "name", "") == "function"
    ]
    definition.body = definition.body[:4]
    namespace = {}
    exec(ast.unparse(definition), namespace)
    arguments = [mode, x, (1, 2), None, 5.0, 3]
    namespace["function"](*arguments)
    for place, other in {0: "", 2: 1, 3: x, 5: 4}.items():
        with pytest.raises(ValueError, match="exported for another"):
            namespace["function"](*arguments[:place], other, *arguments[place + 1 :])
