import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tilewise as tw

torch = pytest.importorskip("torch")

DTYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_comes_back_as_a_tensor(name):
    x = torch.arange(7).to(getattr(torch, name))
    result = tw.maximum(x, x.double().flip(0).to(x.dtype))
    assert type(result) is torch.Tensor and result.dtype == x.dtype
    assert result.tolist() == torch.tensor([6, 5, 4, 3, 4, 5, 6]).to(x.dtype).tolist()


def test_bfloat16_gives_the_same_bits_as_on_numpy():
    bits = np.arange(0x7F80, dtype=np.int16)
    result = tw.sin(torch.from_numpy(bits).view(torch.bfloat16))
    expected = tw.sin(bits.view(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(result.view(torch.int16).numpy(), expected.view(np.int16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_is_copied(dtype):
    x, out = torch.ones(1024, 1024, dtype=dtype).T, torch.empty(1024, 1024, dtype=dtype)
    address = out.data_ptr()
    tw.negative(x, out=out)
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        returned = tw.negative(x, out=out)
    by_numpy = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    tracemalloc.stop()
    assert not by_numpy.traces
    assert all(event.cpu_memory_usage <= 0 for event in profile.events())
    assert returned is out and out.data_ptr() == address and (out == -1).all()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 3:],
        lambda x: x[0, 0, 1],
        lambda x: x[:0],
        lambda x: x[:1].expand(3, 4, 5),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: torch.nn.Parameter(x, requires_grad=False),
    ],
)
def test_views(view):
    x = view(torch.arange(60.0).reshape(3, 4, 5))
    assert torch.equal(tw.add(x, 1), x + 1)


def test_channels_last_stays_so():
    x = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert tw.multiply(torch.rand(3, 1, 1), x).stride() == x.stride()


def test_one_shape_of_call_serves_other_values_and_layouts():
    kernel = tw.kernel(lambda x, y, n: x * n + y)
    for x in (torch.rand(3, 3), torch.rand(3, 3), torch.rand(3, 3).T, torch.rand(3, 3).double()):
        for n in (2, 3, 0.5):
            assert torch.equal(kernel(x, x[0], n), x * n + x[0])
    negated = torch.rand(3, 3)._neg_view()
    assert torch.equal(kernel(negated, negated[0], 2), negated * 2 + negated[0])


def test_tensors_mix_with_other_host_data():
    x = torch.tensor([1.0, 2.0])
    kernel = tw.kernel(lambda a, b, c, d: a + b * c - d)
    result = kernel(np.array([4, 3], ">f4")[::-1], x, np.float32(2), [True, False])
    assert result.dtype == torch.float32 and result.tolist() == [4, 8]
    out = np.empty(2, np.float32)
    assert tw.square(x, out=out) is out and out.tolist() == [1, 4]


def test_tuples_stay_tuples():
    x = torch.ones(2, requires_grad=True)
    for value in (x, x.detach()):
        [only] = tw.kernel(lambda x: (x + 1,))(value)
        assert only.tolist() == [2, 2]


def test_a_subclass_comes_back():
    class Tagged(torch.Tensor):
        pass

    result = tw.add(torch.ones(2).as_subclass(Tagged), 1)
    assert type(result) is Tagged and result.tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse_csr"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.ones(2, dtype=torch.complex64), "complex64"),
        (lambda: torch.ones(2, dtype=torch.complex64, requires_grad=True), "complex64"),
        (lambda: torch.zeros(2, dtype=torch.float8_e5m2), "float8_e5m2"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "qint8"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
    ],
)
def test_tensors_that_we_do_not_handle_are_named(make, word):
    with pytest.raises(tw.TilewiseError, match=word):
        tw.sin(make())
    with pytest.raises(tw.TilewiseError, match=word):
        tw.sin(torch.ones(2), out=make())


def test_pytorchs_functions_inside_a_kernel_point_to_ours():
    with pytest.raises(tw.TilewiseError, match=r"tw\.sin"):
        tw.kernel(lambda x: torch.sin(x))(torch.ones(2))


def test_a_mask_is_not_lost_in_a_tensor():
    masked = np.ma.array([1.0, 2.0], mask=[0, 1])
    with pytest.raises(tw.TilewiseError, match="mask"):
        tw.add(torch.ones(2), masked)


def test_a_data_loaders_workers_use_one_thread_each(monkeypatch):
    monkeypatch.delenv("TILEWISE_NUM_THREADS", raising=False)
    monkeypatch.setattr("tilewise.runtime.cpu.threads._chosen_count", None)
    loader = torch.utils.data.DataLoader(
        [0.0], num_workers=1, collate_fn=lambda it: (tw.get_num_threads(), tw.cos(torch.tensor(it)))
    )
    [(threads, result)] = loader
    assert threads == 1 and result.tolist() == [1]


@pytest.mark.parametrize("left", [0, 8], ids=["freed", "shrunk"])
@pytest.mark.parametrize("start", [0, 2], ids=["whole", "at an offset"])
def test_a_tensor_that_has_lost_its_storage_is_refused(left, start):
    tw.sin(torch.ones(10)[start:])
    x = torch.ones(10)[start:]
    x.untyped_storage().resize_(left)
    for call in (lambda: tw.sin(x), lambda: tw.sin(torch.ones(len(x)), out=x)):
        with pytest.raises(ValueError, match="storage"):
            call()


def test_symbolic_tracing_is_told_what_works():
    with pytest.raises(tw.UnsupportedError, match=r"symbolic_trace.*torch\.export"):
        torch.fx.symbolic_trace(lambda x: tw.sin(x))


@pytest.mark.parametrize("with_out", [False, True])
def test_a_repeated_call_still_notices_what_a_layout_does_not_show(with_out):
    def fresh():
        return torch.arange(4.0)

    kernel, out = tw.kernel(lambda x: 2 * x), torch.empty(4) if with_out else None
    for _ in range(3):
        assert kernel(fresh(), out=out).tolist() == [0, 2, 4, 6]
    assert kernel(fresh()._neg_view(), out=out).tolist() == [0, -2, -4, -6]
    shrunk = fresh()
    shrunk.untyped_storage().resize_(8)
    for bad in (shrunk, fresh().to_sparse(), fresh().to("meta")):
        with pytest.raises(tw.TilewiseError):
            kernel(bad, out=out)
    if with_out:
        version = out._version
        kernel(fresh(), out=out)
        assert out._version == version + 1
        with torch.inference_mode():
            frozen = torch.empty(4)
        for x, target in ((fresh().requires_grad_(), out), (fresh(), frozen)):
            with pytest.raises(RuntimeError):
                kernel(x, out=target)
    else:
        assert kernel(fresh().requires_grad_()).requires_grad
        assert torch.func.jvp(kernel, (fresh(),), (torch.ones(4),))[1].tolist() == [2] * 4
