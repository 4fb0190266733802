import copy
import io
import shutil

import numpy as np
import pytest

import tilewise as tw

torch = pytest.importorskip("torch")


class Snake(torch.nn.Module):
    def __init__(self, sin=tw.sin, wrap=tw.kernel):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(4, 4)
        self.alpha = torch.nn.Parameter(torch.linspace(0.5, 2, 4))
        self.snake = wrap(lambda x, alpha: x + sin(alpha * x) ** 2 / alpha)

    def forward(self, x):
        return self.snake(self.linear(x).T.contiguous().T, self.alpha) * 2


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


def outcome(module, x):
    result = module(x)
    return result, torch.autograd.grad(result.square().sum(), list(module.parameters()))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_module_compiles_whole_and_trains(backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler.")
    module, peer = compiled(Snake(), backend=backend, dynamic=True), Snake(torch.sin, lambda f: f)
    for rows in (3, 7):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(outcome(module, x), outcome(peer, x))


@pytest.mark.filterwarnings("error::UserWarning")
def test_op_functions_keywords_tuples_and_out_compile_whole():
    pair = tw.kernel(lambda x, *, by: (x * by, x > by))

    def function(x, out):
        scaled, above = pair(tw.erfc(x, precision="fast"), by=0.25)
        tw.subtract(1, x.detach(), out=out)
        narrow = tw.cast(tw.clip(scaled, 0, 0.125), torch.bfloat16, rounding="ceil")
        return narrow, above, tw.gelu(x), tw.quantize(x, 0.1, 3, "uint8"), tw.hub(x) + out

    x = torch.randn(9, requires_grad=True)
    out = torch.empty(9)
    actual = compiled(function)(x, out)
    assert torch.equal(out, 1 - x)
    expected = function(x, out)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(it[0].sum(), x) for it in (actual, expected)))


def test_different_kernels_are_not_confused():
    call = compiled(lambda kernel, x: kernel(x))
    x = torch.ones(2)
    assert [call(tw.kernel(lambda x, n=n: x + n), x)[0] for n in range(3)] == [1, 2, 3]
    several = compiled(lambda x: (tw.floor(x), tw.ceil(x), tw.add(x, 1), tw.subtract(x, x)))
    assert [it[0] for it in several(x / 2)] == [0, 1, 1.5, 0]


def test_a_new_scalar_gives_a_new_result_and_no_new_graph():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    call = compiled(lambda x, n: tw.multiply(x, n), backend=backend, dynamic=True)
    x = torch.ones(2, dtype=torch.float64)
    assert [call(x, n)[0].item() for n in (0.1, 0.2, 0.3, 0.7)] == [0.1, 0.2, 0.3, 0.7]
    assert len(graphs) == 1


def test_calls_that_cannot_be_captured_run_between_graphs():
    def function(x):
        local = tw.kernel(lambda x, y: x * y)
        return local(x + 1, [1.0, 2.0]) + torch.from_numpy(tw.sqrt(np.full(2, 4.0)))

    x = torch.ones(2, requires_grad=True)
    result = compiled(function, fullgraph=False)(x)
    assert result.tolist() == [4, 6]
    assert torch.autograd.grad(result.sum(), x)[0].tolist() == [1, 2]


def test_transforms_inside_a_compiled_function_keep_their_gradients():
    def function(x):
        gradient = torch.func.grad(lambda x: tw.sin(x).sum())(x)
        return gradient, torch.func.jvp(tw.sin, (x,), (torch.ones_like(x),))[1]

    x = torch.randn(3)
    torch.testing.assert_close(compiled(function, fullgraph=False)(x), (x.cos(), x.cos()))


def test_a_kernel_compiles_by_itself():
    x = torch.randn(3)
    assert torch.equal(compiled(tw.kernel(lambda x: x * x))(x), x * x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "record", [lambda module, x: torch.export.export(module, (x,)).module(), torch.jit.trace]
)
def test_recorded_graphs_hold_the_kernel_and_not_its_result(record):
    module, x = Snake(), torch.randn(3, 4)
    assert torch.equal(record(module, torch.zeros(3, 4))(x), module(x))


def test_a_module_is_copied_and_saved_with_its_kernel():
    module, x, file = Snake(), torch.randn(3, 4, dtype=torch.float64), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    for twin in (copy.deepcopy(module), torch.load(file, weights_only=False)):
        torch.testing.assert_close(outcome(twin.double(), x), outcome(Snake().double(), x))
