"""Whole functions under torch.compile(backend="tilewise"), against eager PyTorch."""

import ctypes
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from tilewise._errors import UnsupportedError  # noqa: E402
from tilewise.codegen.llvm import codegen  # noqa: E402
from tilewise.frontends.torch import running  # noqa: E402
from tilewise.frontends.torch.entry import compile_graph  # noqa: E402
from tilewise.interop.torch import compat  # noqa: E402
from tilewise.ir.loops import leaves  # noqa: E402
from tilewise.ir.symbols import hint  # noqa: E402
from tilewise.runtime.cpu.pool import pool  # noqa: E402
from tilewise.runtime.cpu.threads import OWN_THREADS, borrowed_threads  # noqa: E402
from tools.opinfo import fallbacks  # noqa: E402


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, fullgraph=True, **options)


def kernels(logs):
    assert all(hasattr(it, "fused") for it in logs), [it.getMessage() for it in logs]
    return [it.args[1] for it in logs]


def left(logs):
    return set(sum((it.left for it in logs), Counter()))


def assert_as_eager(function, *arguments, run=None, **tolerances):
    outcomes = []
    for call in (run or compiled(function), function):
        torch.manual_seed(1)
        results = call(*arguments)
        results = results if isinstance(results, tuple) else (results,)
        ends = [it for it in results if it.requires_grad]
        wrt = [it for it in arguments if getattr(it, "requires_grad", False)]
        gradients = [torch.randn_like(it) for it in ends]
        outcomes.append((results, torch.autograd.grad(ends, wrt, gradients) if ends else ()))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], check_stride=True, **tolerances)
    torch.testing.assert_close(outcomes[0][1], outcomes[1][1], **tolerances)


def leaf(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def test_it_is_found_by_name_and_takes_a_precision(logs):
    import tilewise as tw

    x = torch.linspace(-9, 9, 4000)
    for precision in ("fast", "exact"):
        run = torch.compile(torch.sin, backend="tilewise", options={"precision": precision})
        assert torch.equal(run(x), tw.sin(x, precision=precision))
    assert "Fused: 1 sin. Left to PyTorch: nothing." in logs[0].getMessage()


@pytest.mark.parametrize("options", [{"precision": "best"}, {"speed": 3}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(Exception, match=r"best|speed"):
        compiled(torch.sin, options=options)(torch.ones(3))


def test_exact_takes_high_where_an_op_has_no_exact(logs):
    def function(x):
        return x.double().exp(), x.softmax(-1)

    run = compiled(function, options={"precision": "exact"})
    assert_as_eager(function, torch.randn(4, 9), run=run)
    assert kernels(logs) and not left(logs)


def test_what_lies_between_matrix_products_is_one_kernel(logs):
    def block(x, w, gain):
        h = x + functional.silu(x @ w)
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * gain
        return h @ w

    assert_as_eager(block, leaf(6, 16), leaf(16, 16), leaf(16), rtol=1e-4, atol=1e-4)
    assert kernels(logs)[0] == 1 and left(logs) == {"mm"}


def one_token(x, gain, up, bias, down):
    hidden = functional.linear(functional.rms_norm(x, gain.shape, gain), up, bias)
    return x + functional.linear(functional.silu(hidden), down)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_products_of_one_token_join_their_neighbours(dtype, logs, programs):
    shapes = (1, 1, 300), (300,), (9000, 300), (9000,), (300, 9000)
    arguments = [(torch.randn(shape) / shape[-1] ** 0.5).to(dtype) for shape in shapes]
    assert_as_eager(one_token, *arguments)
    assert (kernels(logs), left(logs)) == ([1], set())
    tiles = [hint(statement.extent) for statement in programs[0].body]
    assert sum(count >= 8 for count in tiles) == 2, "Threads must be able to share each product."


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.T,
        lambda x, w: x[:1] @ w,
        lambda x, w: x[:1, :64] @ w[:, :64].T,
        lambda x, w: torch.addmm(x[0], x[:1], w.T, beta=0.5),
        lambda x, w: (x[:1] > 0).long() @ (w > 0).long().T,
    ],
)
def test_other_products_stay_with_pytorch(product, logs):
    assert_as_eager(product, torch.randn(2, 300), torch.randn(300, 300))
    assert [name for name in left(logs) if "mm" in name]


def test_a_layer_norm_reads_its_rows_once_for_all_statistics(programs):
    compiled(lambda x: functional.layer_norm(x, (96,)))(leaf(64, 96))
    assert sum(loop.reduced_axis is not None for loop in leaves(programs[0].body)) == 1


def test_views_between_ops_are_fused(logs):
    def rotary(x, cos, sin):
        x = (x * 2).view(2, 5, 3, 8).transpose(1, 2)
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin

    assert_as_eager(rotary, leaf(2, 5, 24), torch.randn(5, 8), torch.randn(5, 8))
    assert kernels(logs) == [1, 1] and not left(logs)


def test_results_alias_and_arguments_change_as_in_eager():
    def function(x, state):
        state.mul_(0.5).add_(x.sin())
        y = state + 1
        return y, y.t()[1:], x[0]

    x, state = torch.randn(3, 4), torch.randn(3, 4)
    mine = state.clone()
    results = compiled(function)(x, mine)
    torch.testing.assert_close((results, mine), (function(x, state), state), check_stride=True)
    results[0].zero_()
    assert not results[1].any() and results[2].data_ptr() == x.data_ptr()
    # Neither storage has been tied to NumPy.
    assert results[0].resize_(100).shape == x.resize_(100).shape


def test_channels_last_stays_so():
    def function(x, weight, bias):
        return functional.silu(functional.group_norm(x, 2, weight, bias))

    x = torch.randn(2, 6, 5, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_as_eager(function, x, leaf(6), leaf(6))


@pytest.mark.parametrize("dynamic", [False, True])
def test_group_norm_is_one_kernel_each_way(dynamic, logs):
    def function(x, weight, bias):
        return functional.silu(functional.group_norm(x, 2, weight, bias))

    run = compiled(function, dynamic=dynamic)
    assert_as_eager(function, leaf(3, 6, 5, 7), leaf(6), leaf(6), run=run, rtol=1e-4, atol=1e-4)
    assert dynamic or (kernels(logs) == [1, 1] and not left(logs))


def test_sixteen_bit_results_are_rounded_at_each_op_as_in_eager():
    def function(x, y, count):
        return (x * 0.1 + y) / 3 - x * count, x > 0.1

    x, y = (torch.randn(500).bfloat16() for _ in range(2))
    assert_as_eager(function, x, y, torch.arange(500), rtol=0, atol=0)


def test_autocast_gives_eagers_dtypes():
    def function(x, w):
        with torch.autocast("cpu"):
            h = (x @ w).tanh()
            return h, functional.mse_loss(h, x)

    assert_as_eager(function, leaf(4, 4), leaf(4, 4), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_under_autocast_keeps_its_statistics_in_float32(training):
    def function(x, weight, bias):
        with torch.autocast("cpu"):
            y = functional.conv1d(x, torch.eye(3)[..., None]) + 50
            return functional.batch_norm(y, torch.zeros(3), torch.ones(3), weight, bias, training)

    assert_as_eager(function, leaf(4, 3, 8), leaf(3), leaf(3))


def test_random_ops_keep_their_seeds(logs):
    def function(x):
        return functional.dropout(x.cos(), 0.5) * torch.rand_like(x) + torch.randn(50)

    assert_as_eager(function, leaf(50))
    assert {"rand_like", "randn"} <= left(logs)


@pytest.mark.parametrize(
    "between",
    [torch.rand_like, lambda h: h @ h, lambda h: h.roll(1, 0)],
    ids=["rand", "mm", "roll"],
)
def test_an_op_between_a_value_and_its_residual_runs_once(between, logs):
    def function(x):
        h = x.tanh()
        return between(h) + h, torch.rand(3)

    assert_as_eager(function, torch.randn(8, 8))
    assert logs[0].fused == {"tanh": 1, "add": 1}
    assert sorted(logs[0].left.values()) == [1, 1]


def test_no_op_is_computed_twice_where_a_long_chain_is_cut(logs):
    def function(x):
        for _ in range(150):
            x = x.sin() + x.cos() * x
        return x

    assert_as_eager(function, torch.randn(8, dtype=torch.float64) / 100, rtol=1e-6, atol=1e-6)
    assert logs[0].fused == {"sin": 150, "cos": 150, "mul": 150, "add": 150}
    assert not left(logs)


def test_what_is_not_handled_runs_in_pytorch(logs):
    def function(x, z, n):
        return (
            (x.exp().cumprod(0) + 1),
            z.sin().real * 2,
            n // (n - 9),
            x[:0].sin(),
            x.to(torch.uint8),
        )

    arguments = torch.randn(5) * 9, torch.randn(5, dtype=torch.complex64), torch.arange(5)
    assert_as_eager(function, *arguments)
    assert {"cumprod", "sin (torch.complex64)", "sin (empty)"} <= left(logs)
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        compiled(function)(*arguments[:2], torch.full((5,), 9))


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_resizing_stays_one_op(mode, logs):
    def function(x):
        return functional.interpolate(x.sin(), scale_factor=2, mode=mode) + 1

    assert_as_eager(function, leaf(1, 2, 5, 4))
    assert left(logs) == {f"upsample_{mode}2d", f"upsample_{mode}2d_backward"}
    assert_as_eager(function, leaf(1, 2, 7, 3), run=compiled(function, dynamic=True))


def test_a_graph_that_autograd_cannot_trace_runs_in_pytorch(logs):
    def function(x, count):
        return x**count

    assert_as_eager(function, leaf(5), 3, run=compiled(function, dynamic=True))
    assert "can't be traced further" in fallbacks(logs)[0]
    logs.clear()
    assert_as_eager(function, leaf(5), 3)


def test_a_kernel_that_fails_is_left_to_pytorch_and_says_so_at_each_call(logs, monkeypatch):
    def fail(*_):
        raise UnsupportedError("It has failed.")

    run = compiled(lambda x: x.sin() * 3)
    assert_as_eager(lambda x: x.sin() * 3, torch.randn(5, 2, 7), run=run)
    assert not fallbacks(logs)
    monkeypatch.setattr(running, "link", fail)
    for _ in range(2):
        assert_as_eager(lambda x: x.sin() * 3, torch.randn(11, 13), run=run)
    assert ["It has failed." in message for message in fallbacks(logs)] == [True, True]
    logs.clear()


def test_it_takes_a_graph_that_dynamo_has_not_made():
    def function(x):
        return (x.sin() * 2,)

    x = torch.randn(5)
    run = compile_graph(torch.fx.symbolic_trace(function), [x])
    torch.testing.assert_close(run(x), function(x))


def test_a_size_that_depends_on_data_is_left_to_pytorch():
    def function(x):
        return x[x.sin() > 0].exp() * x.cos().sum()

    assert_as_eager(function, torch.randn(40))


def test_a_new_size_compiles_nothing(logs, monkeypatch):
    def function(x, scale):
        return (x.tanh() * scale / x.shape[1]).softmax(-1).reshape(-1) + 1

    run = compiled(function, dynamic=True)
    assert_as_eager(function, leaf(7, 70), 0.5, run=run)
    monkeypatch.setattr(codegen, "object_code", lambda *_: pytest.fail("It compiled."))
    for rows, columns in [(9, 33), (40, 129), (3, 900)]:
        assert_as_eager(function, leaf(rows, columns), 0.5, run=run)
    assert len(kernels(logs)) == 2


def test_a_long_chain_is_cut_into_kernels(logs):
    def function(x):
        for _ in range(110):
            x = x * 0.5 + 1
        return x

    assert_as_eager(function, torch.randn(9))
    assert kernels(logs) == [2]


def test_it_runs_on_pytorchs_threads_with_the_same_bits(monkeypatch):
    parallel_for, counts, results = compat.cpu_library().torch_parallel_for, [], []
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)

    @prototype
    def spy(first, count, *rest):
        counts.append(count)
        ctypes.cast(parallel_for, prototype)(first, count, *rest)

    assert running.PYTORCH_THREADS is not OWN_THREADS
    threads = borrowed_threads(torch.get_num_threads, ctypes.cast(spy, ctypes.c_void_p).value)
    monkeypatch.setattr(running, "PYTORCH_THREADS", threads)
    run, x = compiled(lambda x: (x.sin(), x.t().cos().sum(0))), torch.randn(700, 900)
    before, started = torch.get_num_threads(), pool().size
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(run(x))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert counts == [3, 3] and pool().size == started


_WITHOUT_LIBRARY = """
import sys, torch, tilewise as tw

torch.__path__.insert(0, sys.argv[1])
from tools.opinfo import fallbacks, graph_logs
from tilewise.frontends.torch.entry import compile_graph
tw.set_num_threads(2)
x = torch.randn(2**21)
with graph_logs() as logs:
    torch.testing.assert_close(torch.compile(torch.sin, backend=compile_graph)(x), x.sin())
assert logs[0].fused and not fallbacks(logs)
from tilewise.runtime.cpu.pool import pool
assert pool().size == 1
"""


def test_without_pytorchs_library_in_its_package_it_runs_on_our_threads(tmp_path):
    command = [sys.executable, "-c", _WITHOUT_LIBRARY, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_constant_result_keeps_its_own_shape(logs, dynamic):
    def function(x):
        count, scale = torch.ones(x.shape, dtype=torch.int64).sum(), torch.full((), 2.0).sin()
        return count, scale, x.sum() / count * scale

    assert_as_eager(function, torch.randn(3, 5), run=compiled(function, dynamic=dynamic))
    assert sum(kernels(logs)) >= 1


@pytest.mark.parametrize(
    ("function", "size", "precision", "count"),
    [
        (functional.gelu, 2**17, "high", 0),
        (functional.gelu, 2**17, "exact", 1),
        (functional.gelu, 768, "high", 1),
        (lambda x: functional.gelu(x + 1), 2**17, "high", 1),
        (functional.mish, 2**17, "high", 1),
    ],
)
def test_a_lone_op_stays_with_pytorch_where_that_is_quicker(function, size, precision, count, logs):
    run = compiled(function, options={"precision": precision})
    assert_as_eager(function, torch.randn(size), run=run)
    assert kernels(logs) == [count]
    assert left(logs) == (set() if count else {"gelu (PyTorch is quicker)"})
