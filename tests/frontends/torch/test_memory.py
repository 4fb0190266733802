"""Updates in place, optimizers, dead buffers, and what a call of a compiled graph costs."""

from collections import Counter

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from tilewise.frontends.torch.foreach import foreach_decompositions  # noqa: E402
from tilewise.ir.loops import Space  # noqa: E402


def compiled(function, **options):
    return torch.compile(function, backend="tilewise", fullgraph=True, **options)


def left(logs):
    return set(sum((record.left for record in logs), Counter()))


def events_of(run, *arguments):
    """The names that the profiler sees in a call after the first, and the bytes allocated."""
    run(*arguments)
    with torch.profiler.profile(profile_memory=True) as profile:
        run(*arguments)
    events = profile.events()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in events)
    return [event.name for event in events], allocated


def assert_updates_as_eager(function, *arguments, **options):
    run, copies = compiled(function, **options), [tensor.clone() for tensor in arguments]
    for _ in range(2):
        torch.testing.assert_close((run(*copies), copies), (function(*arguments), list(arguments)))
    return run


WRITES = {
    "slice": lambda cache, row, place: cache[:, 5:6].copy_(row),
    "select": lambda cache, row, place: cache[:, 5].add_(row[:, 0]),
    "index_copy": lambda cache, row, place: cache.index_copy_(1, place, row),
    "index_put": lambda cache, row, place: cache.__setitem__((slice(None), place), row),
    "in_a_view": lambda cache, row, place: cache[1].__setitem__(place, row[0]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_row_of_a_cache_is_written_in_place(write, programs):
    def function(cache, row, place):
        write(cache, row.sin(), place)
        return cache @ row.mT

    arguments = torch.randn(2, 500, 64), torch.randn(2, 1, 64), torch.tensor([7])
    run = assert_updates_as_eager(function, *arguments)
    assert events_of(run, *arguments)[1] < arguments[0].nbytes / 10
    assert not any(program.buffers_in(Space.HEAP) for program in programs)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (a.clone(), a.copy_(b * 2), b.add_(a))[0],
        lambda a, b: (old := a * 1, a.copy_(b), b.copy_(old))[0] + 1,
        lambda a, b: a.copy_(a.t() + b) @ b,
        lambda a, b: (old := a @ b, a[1:].copy_(a[:-1] * 2), a.sum() + old)[2],
        lambda a, b: (new := a + b, a.copy_(new), b.copy_(new), new)[3].add_(1),
    ],
    ids=["chain", "swap", "transposed", "shifted", "twice"],
)
def test_old_values_are_read_before_an_update(function):
    assert_updates_as_eager(function, torch.randn(40, 40) / 9, torch.randn(40, 40) / 9)


@pytest.mark.parametrize("order", [1, -1])
def test_an_index_may_be_updated_while_the_old_cache_is_still_read(order):
    def function(*arguments):
        first, second = arguments
        cache, place = (first[:], second[:])[::order]
        old = cache.clone()
        cache.index_copy_(0, place, cache[:1] * 2)
        place.add_(1)
        return old @ old

    assert_updates_as_eager(function, *(torch.randn(4, 4), torch.tensor([1]))[::order])


def test_an_update_is_seen_by_autograd():
    x, state = torch.randn(3, requires_grad=True), torch.randn(3)
    product = x * state
    compiled(lambda state: state.mul_(2).sum())(state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_running_statistics_are_updated_by_a_kernel(logs):
    norms, x = [torch.nn.BatchNorm1d(5) for _ in range(2)], torch.randn(9, 5)
    for run in (compiled(norms[0]), norms[1]):
        run(x).sin().sum().backward()
    torch.testing.assert_close(*((norm.state_dict(), norm.weight.grad) for norm in norms))
    assert logs[0].fused["copy_"] == 3 and not left(logs)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("Adam", {"amsgrad": True}), ("SGD", {"momentum": 0.9}), ("RMSprop", {})],
)
def test_an_optimizer_makes_one_pass_and_no_copy(name, options, foreach, logs, programs):
    outcomes = []
    for wrap in (lambda step: step, lambda step: torch.compile(step, backend="tilewise")):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(torch.randn(shape)) for shape in ((200, 100), (9,))]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer = getattr(torch.optim, name)(weights, lr=0.1, foreach=foreach, **options)
        optimizer.step()
        step = wrap(lambda optimizer=optimizer: optimizer.step())
        allocated = events_of(step)[1]
        outcomes.append((weights, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*outcomes)
    assert logs[0].fused and not left(logs) and allocated < 1000
    temporaries = [buffer for program in programs for buffer in program.buffers_in(Space.HEAP)]
    assert all(size == 1 for buffer in temporaries for size in buffer.shape)


def test_each_foreach_op_is_eagers(logs):
    def tensors():
        return [torch.rand(3) * 0.8 + 0.1, torch.rand(2, 4) * 0.8 + 0.1]

    values = {
        "List[Tensor]": tensors,
        "Tensor": lambda: torch.tensor(0.3),
        "number": lambda: 0.7,
        "List[number]": lambda: [0.3, 1.5],
    }
    calls = [
        (op, {one.name: values[str(one.type)]() for one in formals if str(one.type) in values})
        for op in foreach_decompositions()
        if not (op._overloadname == "Tensor" and "addc" in str(op))
        for formals in [op._schema.arguments]
    ]

    def function(calls):
        return [op(**arguments) for op, arguments in calls]

    torch.testing.assert_close(compiled(function)(calls), function(calls))
    assert all(name.endswith(("(only a copy)", "(PyTorch is quicker)")) for name in left(logs))


def test_a_kernel_writes_over_a_product_that_is_dead():
    def function(x, weight):
        return (functional.silu(x @ weight) * 2) @ weight

    x, weight = torch.randn(2, 50, 64), torch.randn(64, 64) / 8
    run = assert_updates_as_eager(function, x, weight)
    assert events_of(run, x, weight)[1] <= 2 * x.nbytes


def test_a_product_that_is_still_needed_is_kept():
    def function(x):
        h = x @ x
        return h[1:], (h.sin() * 2) @ x + h, (x.t() @ x).t().cos() * 2 + x

    assert_updates_as_eager(function, torch.randn(9, 9) / 3)


def test_the_profiler_names_kernels_and_sees_no_view_beside_them():
    def function(x):
        return (x[:, :4].t().sin() + x.view(8, 6)[:4].unsqueeze(0)).exp()

    names = events_of(compiled(function), torch.randn(6, 8))[0]
    assert "tilewise::sin_add_exp" in names
    assert not [name for name in names if name.startswith("aten::")]


def test_a_new_size_is_not_scheduled_again(programs):
    def function(x, table):
        heads = (x * 2).view(x.shape[0], 3, 8).transpose(0, 1)
        return (heads + table[: x.shape[0]]).softmax(-1).reshape(3, -1) @ x[:, :8].reshape(-1)

    run, table = compiled(function, dynamic=True), torch.randn(300, 8)
    for length in (70, 71, 90, 83, 101):
        x = torch.randn(length, 24)
        torch.testing.assert_close(run(x, table), function(x, table), rtol=1e-4, atol=1e-4)
        if length == 70:
            assert programs
            programs.clear()
    assert not programs


def test_a_size_may_be_zero_or_negative():
    def function(x, start):
        return x.sin()[start - 3 :].cos() * 2

    run, x = compiled(function, dynamic=True), torch.randn(12)
    for start in (7, 3, 2, -4, 5, -5):
        torch.testing.assert_close(run(x, start), function(x, start))


def test_a_negated_gradient_is_left_to_pytorch(logs):
    x, gradient = torch.randn(5, requires_grad=True), torch._neg_view(torch.randn(5))
    [found] = torch.autograd.grad(compiled(lambda x: x.sin() * 2)(x), x, gradient)
    torch.testing.assert_close(found, x.cos() * 2 * gradient)
    logs.clear()


@pytest.mark.parametrize(("size", "budget", "count"), [(64, 1, 2), (2**22 + 1, 1, 1), (64, 0, 1)])
def test_a_costly_result_is_saved_only_while_that_is_cheap(size, budget, count):
    x, saved = torch.randn(size, requires_grad=True), []

    def function(x):
        return x * x.tanh()

    with (
        torch._functorch.config.patch(activation_memory_budget=budget),
        torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it),
    ):
        y = compiled(function, dynamic=False)(x)
    assert len(saved) == count
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), x) for it in (y, function(x))))
