"""Calls on PyTorch tensors that claim to be on a GPU, against a fake driver."""

import numpy as np
import pytest

import tilewise as tw
from tests.fake_gpu import to_gpu

torch = pytest.importorskip("torch")


@pytest.fixture
def streams(gpu, monkeypatch):
    """Every tensor is on GPU 1, unless it is marked `on_host`. Yields each device's stream."""
    current = {1: 0x900}
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda it: hasattr(it, "on_host")))
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda it: not it.is_cpu))
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 1)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", current.get, raising=False)
    return current


def on_host(tensor):
    tensor.on_host = True
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_tensors_pass_in_place_and_keep_their_memory_format(gpu, streams, dtype):
    x = torch.arange(2400).reshape(2, 3, 20, 20).to(dtype, memory_format=torch.channels_last)
    scale = torch.tensor([1, 2, 3], dtype=dtype).reshape(3, 1, 1)
    y = tw.multiply(x, scale)
    assert torch.equal(y, x * scale) and y.stride() == x.stride()
    assert "cuMemAlloc" not in gpu.calls and len(gpu.launches) == 1


def test_each_call_takes_the_stream_that_is_current_then(gpu, streams):
    x = torch.ones(5)
    tw.negative(x)
    streams[1] = 0
    tw.negative(x)
    legacy_default = 1
    assert [(it.device, it.stream) for it in gpu.launches] == [(1, 0x900), (1, legacy_default)]


def test_an_overlapping_out_reads_the_old_values(streams):
    x = torch.arange(3000.0)
    tw.negative(x[:-1], out=x[1:])
    assert torch.equal(x[1:], -torch.arange(2999.0))


def test_gradients_are_computed_on_the_gpu_too(gpu, streams):
    x = torch.linspace(-2, 2, 50, requires_grad=True)
    tw.sin(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.cos(x.detach()))
    assert len(gpu.launches) == 2


def test_a_host_tensor_may_join_only_as_a_scalar(streams):
    x = torch.ones(5)
    assert tw.add(x, on_host(torch.tensor(0.5, dtype=torch.bfloat16))).tolist() == [1.5] * 5
    with pytest.raises(ValueError, match=r"on the host.*\.cuda\(\)"):
        tw.add(x, on_host(torch.ones(5)))


def test_two_libraries_in_one_launch_are_refused(streams):
    arguments = (torch.ones(5), to_gpu(np.ones(5, np.float32), device=1))
    for pair in (arguments, arguments[::-1]):
        with pytest.raises(TypeError, match=r"mixes PyTorch.*CuPyArray.*from_dlpack"):
            tw.add(*pair)


def test_a_tensor_with_no_memory_never_reaches_the_gpu(gpu, streams):
    assert tw.add(torch._efficientzerotensor(5), 1).tolist() == [1] * 5
    freed = torch.ones(5)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        tw.add(freed, 1)
    assert len(gpu.launches) == 1
