"""Calls on CuPy arrays, against a fake driver."""

import sys

import numpy as np
import pytest

import tilewise as tw
from tests.fake_gpu import CuPyArray, FakeDriver, Status, cupy_stream, to_gpu
from tests.helpers import cli, make_model, node, save_model

X = np.linspace(-3, 3, 600, dtype=np.float32).reshape(20, 30)


def test_a_result_is_of_the_kind_and_on_the_device_and_stream_of_its_argument(gpu):
    y = tw.square(to_gpu(X, device=1))
    assert type(y) is CuPyArray and y.device.id == 1
    assert np.array_equal(y.host, X * X)
    assert [(it.device, it.stream) for it in gpu.launches] == [(1, cupy_stream(1))]


def test_the_threads_current_device_is_left_as_it_was(gpu):
    gpu.context_stack.append(77)
    tw.square(to_gpu(X))
    assert gpu.context_stack == [77]


def test_a_repeated_call_only_launches(gpu):
    gpu.context_stack.append(gpu.cuDevicePrimaryCtxRetain(0)[1])
    tw.multiply(to_gpu(X), 2.0)
    gpu.calls.clear()
    assert np.array_equal(tw.multiply(to_gpu(X[:7]), 3.0).host, X[:7] * 3)
    assert gpu.calls == ["cuCtxGetCurrent", "cuLaunchKernel"]


@pytest.mark.parametrize(
    "scalar",
    [0.1, -7, 2**63, 2**70, True, np.float16(0.1), np.int8(-7), np.array(0.1), np.array(3, ">i2")],
    ids=repr,
)
def test_host_scalars_pass_by_value_and_promote_as_on_the_cpu(gpu, scalar):
    result, expected = tw.add(scalar, to_gpu(X)).host, tw.add(scalar, X)
    assert result.dtype == expected.dtype and np.array_equal(result, expected)


def test_a_python_integer_must_fit_on_every_call(gpu):
    codes = to_gpu(np.arange(5, dtype=np.uint8))
    tw.add(codes, 3)
    with pytest.raises(ValueError, match="300 does not fit uint8"):
        tw.add(codes, 300)


def test_a_result_keeps_the_memory_order_of_its_argument(gpu):
    x = to_gpu(X.reshape(4, 5, 30)).transpose((2, 0, 1))
    y = tw.negative(x)
    assert y.strides == x.strides and np.array_equal(y.host, -x.host)


def test_results_of_several_shapes_and_unused_arguments(gpu):
    kernel = tw.kernel(lambda a, unused, b: (b + 1, a * b, b > 0))
    row = X[0]
    results = kernel(to_gpu(X), to_gpu(X[:2, :2]), to_gpu(row))
    for result, expected in zip(results, (row + 1, X * row, row > 0), strict=True):
        assert np.array_equal(result.host, expected)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (0,), (3, 0, 2)])
def test_single_and_empty_arrays(gpu, shape):
    y = tw.negative(to_gpu(np.ones(shape, np.float32)))
    assert y.shape == shape and (y.host == -1).all()
    assert len(gpu.launches) == y.host.size


def test_an_empty_out_may_have_any_strides(gpu):
    empty = CuPyArray(np.broadcast_to(np.float32(0), (0, 5)))
    assert tw.negative(empty, out=empty) is empty and gpu.launches == []


def test_scalars_alone_fill_a_device_array(gpu):
    out = to_gpu(np.zeros(3000))
    assert tw.add(1.5, 2, out=out) is out
    assert (out.host == 3.5).all()


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[::-1], np.s_[:]),
        (np.s_[:1], np.s_[:]),
        (np.s_[:2501], np.s_[2500:5001]),
        (np.s_[2500:5001], np.s_[:2501]),
    ],
)
def test_out_may_overlap_an_input(gpu, source, target):
    expected = np.arange(1, 6000, dtype=np.float32)
    memory = to_gpu(expected)
    expected[target] = -expected[source]
    tw.negative(memory[source], out=memory[target])
    assert np.array_equal(memory.host, expected)


def test_in_place_and_neighbouring_arrays_are_not_copied(gpu, monkeypatch):
    memory = to_gpu(X)
    monkeypatch.delattr(CuPyArray, "copy")
    tw.negative(memory, out=memory)
    tw.negative(memory[:10], out=memory[10:])
    assert np.array_equal(memory.host, np.concatenate([-X[:10], X[:10]]))


def test_in_place_with_two_launches_reads_the_old_values(gpu):
    row, matrix = to_gpu(X[0]), to_gpu(X)
    tw.kernel(lambda a, b: (a + 1, a * b))(row, matrix, out=(row, matrix))
    assert np.array_equal(matrix.host, X[0] * X)


def test_arrays_of_out_may_interleave_but_not_overlap(gpu):
    kernel, memory = tw.kernel(lambda x: (x, -x)), to_gpu(np.zeros(60, np.float32))
    kernel(to_gpu(X[0]), out=(memory[::2], memory[1::2]))
    assert np.array_equal(memory.host[1::2], -X[0])
    with pytest.raises(ValueError, match="overlap"):
        kernel(to_gpu(X[0]), out=(memory[:30], memory[29:59]))


class OtherCudaArray:
    __cuda_array_interface__ = None


def misaligned():
    return CuPyArray(np.zeros(17, np.uint8)[1:].view(np.float32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tw.add(x, X), ValueError, r"mixes CUDA arrays with .* host.*cupy\.asarray"),
        (lambda x: tw.add(x, [1.0]), ValueError, "on the host"),
        (lambda x: tw.add(x, np.ma.masked), ValueError, "on the host"),
        (lambda x: tw.negative(X, out=x), ValueError, "on the host"),
        (lambda x: tw.negative(x, out=X.copy()), ValueError, "on the host"),
        (lambda x: tw.negative(x[0, 0, ...], out=np.zeros((), "f")), ValueError, "on the host"),
        (lambda x: tw.add(x, to_gpu(X, device=1)), ValueError, r"cuda:0, cuda:1.*Move"),
        (lambda x: tw.negative(x, out=to_gpu(X, device=1)), ValueError, "different GPUs"),
        (lambda x: tw.add(x, x[:, :7]), ValueError, "don't broadcast"),
        (lambda x: tw.negative(x, out=x[:3]), ValueError, "out= has shape"),
        (lambda x: tw.negative(x, out=to_gpu(X.astype("f8"))), TypeError, "out= is float64"),
        (
            lambda x: tw.negative(x, out=CuPyArray(np.broadcast_to(X[0], X.shape))),
            ValueError,
            "broadcast view",
        ),
        (lambda x: tw.negative(to_gpu(X.astype("c8"))), TypeError, "complex64"),
        (lambda x: tw.negative(to_gpu(X.astype(">f4"))), ValueError, "byte-swapped"),
        (lambda x: tw.negative(misaligned()), ValueError, "not aligned"),
        (lambda x: tw.negative(OtherCudaArray()), TypeError, r"OtherCudaArray.*cupy\.asarray"),
    ],
)
def test_bad_calls_say_what_to_do_and_launch_nothing(gpu, call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(to_gpu(X))
    assert isinstance(caught.value, tw.TilewiseError)
    assert gpu.launches == []


def test_a_missing_extra_is_named(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(tw.UnsupportedError, match="cuda extra"):
        tw.negative(to_gpu(X))


def test_a_driver_without_a_gpu_is_named(gpu):
    gpu.failures["cuInit"] = Status.CUDA_ERROR_NO_DEVICE
    with pytest.raises(tw.UnsupportedError, match=r"CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        tw.negative(to_gpu(X))


def run_model(folder):
    nodes = [node("Mul", "x c", "m"), node("Sin", "m", "y"), node("Neg", "c", "n")]
    model = make_model(nodes, {"x": [20, 30]}, {"y": [20, 30], "n": [30]}, {"c": X[3]})
    np.save(folder / "x.npy", np.asfortranarray(X))
    path = save_model(model, folder / "model.onnx")
    feed = f"x={folder / 'x.npy'}"
    return cli("run", path, "--input", feed, "-o", folder / "out.npz", "--target", "CUDA")


def test_the_run_command_computes_on_the_gpu_and_frees_its_memory(gpu, tmp_path):
    assert run_model(tmp_path).status == 0
    with np.load(tmp_path / "out.npz") as results:
        assert np.array_equal(results["y"], tw.sin(X * X[3]))
        assert np.array_equal(results["n"], -X[3])
    assert gpu.launches and gpu.memory == {} and gpu.context_stack == []


@pytest.mark.parametrize("function", [name for name in vars(FakeDriver) if name.startswith("cu")])
def test_every_return_code_is_checked(gpu, tmp_path, function):
    gpu.failures[function] = Status.CUDA_ERROR_OUT_OF_MEMORY
    result = run_model(tmp_path)
    assert result.status == 2 and "CUDA_ERROR_OUT_OF_MEMORY" in result.stderr
    assert not (tmp_path / "out.npz").exists()
    assert gpu.memory == {} or function == "cuMemFree"


def test_the_verify_command_measures_the_gpus_results(gpu):
    arguments = ("verify", "exp", "--dtype", "float16", "--precision", "fast", "--json")
    on_gpu = cli(*arguments, "--target", "cuda")
    assert on_gpu.status == 0 and gpu.launches
    assert on_gpu.json["results"][0]["max_ulp"] == cli(*arguments).json["results"][0]["max_ulp"]
