"""Where PyTorch's tracing, partitioner and guards depart from eager, the back end does not."""

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tools.opinfo import fallbacks  # noqa: E402


def assert_as_eager(scenario, function, **options):
    """`scenario` calls the function, and returns all that can be seen of that."""
    outcomes = []
    for run in (torch.compile(function, backend="tilewise", fullgraph=True), function):
        torch.manual_seed(1)
        outcomes.append(scenario(run))
    torch.testing.assert_close(*outcomes, **options)


def expect_fallbacks(logs, reason, count):
    assert [reason in message for message in fallbacks(logs)] == [True] * count
    logs.clear()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_tangents_pass_through_a_graph(requires_grad, logs):
    def scenario(run):
        x = torch.tensor([1.0, 2, 3], requires_grad=requires_grad)
        before = run(x)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(forward_ad.make_dual(x, torch.ones(3)))).tangent
        assert tangent == 50
        return before, run(x)

    assert_as_eager(scenario, lambda x: x.cumsum(0).flip(0).dot(x * x))
    expect_fallbacks(logs, "tangents", 1)


def test_tangents_pass_through_a_backward_graph(logs):
    def scenario(run):
        y = run(x := torch.randn(3, requires_grad=True))
        with forward_ad.dual_level():
            gradient = forward_ad.make_dual(torch.randn(3), torch.randn(3))
            return tuple(forward_ad.unpack_dual(torch.autograd.grad(y, x, gradient)[0]))

    assert_as_eager(scenario, lambda x: x.sin() * x)
    expect_fallbacks(logs, "tangents", 1)


def test_a_jvp_inside_a_graph_is_fused():
    def function(x):
        return torch.func.jvp(lambda x: x.sin() * x, (x,), (x,))

    assert_as_eager(lambda run: run(torch.randn(5)), function)


READS = {
    "sum": lambda x, state: x * (state + 1),
    "copy": lambda x, state: x * state.clone(),
    "view": lambda x, state: x * (state[:, 1:2] * 2).t(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_buffer_may_be_updated_between_its_use_and_the_backward_pass(read, is_inside):
    def update(x, state):
        with torch.no_grad():
            state.mul_(0.5).add_(x)

    def function(x, state):
        y = read(x, state)
        if is_inside:
            update(x, state)
        return y

    def scenario(run):
        x, state = torch.randn(3, 3, requires_grad=True), torch.randn(3, 6)[:, ::2]
        y = run(x, state)
        if not is_inside:
            update(x, state)
        return y, torch.autograd.grad(y.sum(), x), state

    assert_as_eager(scenario, function)


def test_a_parameter_and_a_result_may_be_updated_before_the_backward_pass():
    bias = torch.nn.Parameter(torch.zeros(9))

    def function(x):
        h = x.flip(0) * 2
        return h, (h + bias).sin()

    def scenario(run):
        torch.nn.init.normal_(bias)
        h, y = run(x := torch.randn(9, requires_grad=True))
        with torch.no_grad():
            bias.add_(1)
            h.zero_()
        return torch.autograd.grad(y.sum(), [x, bias])

    assert_as_eager(scenario, function)


def test_what_eager_saves_too_is_not_copied():
    x, weight = torch.randn(4, 4), torch.nn.Parameter(torch.randn(4, 4))
    run = torch.compile(lambda x: (x.t() @ weight).sin() * x, backend="tilewise")
    saved = [tensor.data_ptr() for tensor in run(x).grad_fn.saved_tensors]
    assert len(set(saved)) == 2 and x.data_ptr() in saved


@pytest.mark.parametrize(("p", "training"), [(0.5, False), (0.0, True)])
def test_an_update_shows_through_a_dropout_that_is_off(p, training):
    def function(x):
        h = x.sin()
        functional.dropout(h, p, training).add_(1)
        functional.dropout(x, p, training).mul_(2)
        return h * x

    assert_as_eager(lambda run: (run(x := torch.randn(4)), x), function)


@pytest.mark.parametrize("is_first", [False, True])
def test_an_updated_argument_may_overlap_another_on_any_call(is_first, logs):
    def function(a, b):
        a.add_(1)
        return a * b

    def scenario(run):
        x = torch.randn(12)
        pairs = [(x[:4], x[4:8]), (x[:4], x[3:7]), (x[5:9], x[2:6]), (x[8:], torch.randn(4))]
        return [run(*pair) for pair in pairs[is_first:]], x

    assert_as_eager(scenario, function)
    # A graph that is traced on overlapping arguments is no good for others.
    expect_fallbacks(logs, "overlaps", 3 if is_first else 2)
    torch.compiler.reset()
    assert_as_eager(lambda run: run(torch.randn(4), torch.randn(4)), function)


def test_a_subclass_of_tensors_is_fused_part_by_part(logs):
    def scenario(run):
        pair = TwoTensor(torch.randn(3), torch.randn(3))
        y = run(pair)
        return y.a, y.b, pair.a, pair.b

    assert_as_eager(scenario, lambda pair: (pair.add_(1) - 2).sin())
    assert logs[0].fused["sin"] == 2


def test_an_optimizers_step_is_fused(logs):
    weights = []
    for wrap in (lambda step: torch.compile(step, backend="tilewise"), lambda step: step):
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 6))
        weight.grad = torch.linspace(3, 1, 6)
        optimizer = torch.optim.Adam([weight], lr=0.1, foreach=False)
        step = wrap(lambda optimizer=optimizer: optimizer.step())
        step(), step()
        weights.append(weight)
    torch.testing.assert_close(*weights)
    assert logs[0].fused


@pytest.mark.parametrize("way", ["budget", "checkpoint"])
def test_the_backward_pass_sees_the_random_numbers_of_the_forward_one(way):
    def noisy(x):
        return functional.dropout(x.sin(), 0.5) * torch.rand_like(x) * x

    def scenario(run):
        y = run(x := torch.randn(40, requires_grad=True))
        return y, torch.autograd.grad(y.sum(), x), torch.rand(3)

    if way == "checkpoint":
        assert_as_eager(scenario, lambda x: checkpoint(noisy, x, use_reentrant=False))
    else:
        with torch._functorch.config.patch(activation_memory_budget=0):
            assert_as_eager(scenario, noisy)


@pytest.mark.parametrize("shape", [(), (64,)])
def test_a_float_that_varies_between_calls_is_used_as_a_constant_is(shape, logs):
    def function(x, number):
        scaled = torch.add(x, number, alpha=2), torch.sub(number, x, alpha=2)
        return *scaled, x.clone().sub_(number, alpha=2), x - number, x * number, x > number

    def scenario(run):
        x = torch.full(shape, 0.3, dtype=torch.bfloat16)
        return [run(x, number) for number in (0.1, 0.2, 0.3, 0.7)]

    assert_as_eager(scenario, function, rtol=0, atol=0)
    assert len(logs) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_and_updates_of_a_result_see_eagers_strides(dynamic):
    def function(a, b):
        y = torch.copysign(a, b)
        return y, y.reshape(-1), (a // b).contiguous(), (a * 2).masked_fill_(b > 0, 1)

    a, b = torch.randn(3, 2).t(), torch.randn(2, 3)
    found = torch.compile(function, backend="tilewise", dynamic=dynamic)(a, b)
    torch.testing.assert_close(found, function(a, b), check_stride=True)
    assert found[0].data_ptr() != found[1].data_ptr()


def test_a_second_derivative_needs_torch_func():
    def energy(x):
        return (x.sin() * x).sum()

    x = torch.randn(5, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        y = torch.compile(energy, backend="tilewise")(x)
        torch.autograd.grad(y, x, create_graph=True)[0].sum().backward()
    assert_as_eager(lambda run: torch.autograd.grad(run(x).sum(), x), torch.func.grad(energy))
