import numpy as np
import pytest

import tilewise as tw
from tests.reduction_order import sum_in_order

torch = pytest.importorskip("torch")
F = torch.nn.functional

PAIRS = {
    "sum": (lambda x, w: tw.sum(x * w, 0), lambda x, w: (x * w).sum(0)),
    "mean": (
        lambda x, w: x.mean() * w + x.mean((0, 1)),
        lambda x, w: x.mean() * w + x.mean((0, 1)),
    ),
    "prod": (lambda x, w: tw.prod(x * (x > 0) * w, 1), lambda x, w: (x * (x > 0) * w).prod(1)),
    "moments": (
        lambda x, w: x.var(-1, ddof=1) + tw.std(x + w, (0, 2), keepdims=True).sum(-1),
        lambda x, w: x.var(-1) + (x + w).std((0, 2), correction=0, keepdim=True).sum(-1),
    ),
    "extremes": (lambda x, w: x.max(1) * w.min(), lambda x, w: x.amax(1) * w.amin()),
    "logsumexp": (lambda x, w: tw.logsumexp(x * w, -1), lambda x, w: (x * w).logsumexp(-1)),
    "softmax": (
        lambda x, w: tw.softmax(x * w, 1) + tw.log_softmax(x),
        lambda x, w: (x * w).softmax(1) + x.log_softmax(-1),
    ),
    "layer_norm": (lambda x, w: tw.layer_norm(x, w, w), lambda x, w: F.layer_norm(x, (5,), w, w)),
    "rms_norm": (lambda x, w: tw.rms_norm(x, w), lambda x, w: F.rms_norm(x, (5,), w, 1e-6)),
}


def arguments(*batch, dtype=torch.float32):
    torch.manual_seed(0)
    return tuple(torch.randn(*batch, *it, dtype=dtype).requires_grad_() for it in ((2, 3, 5), (5,)))


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", PAIRS)
def test_both_modes_agree_with_pytorch(name):
    ours, theirs = tw.kernel(PAIRS[name][0]), PAIRS[name][1]
    given = arguments()
    seed, tangents = torch.randn_like(theirs(*given)), tuple(map(torch.randn_like, given))
    assert_close(*(torch.autograd.grad(it(*given), given, seed) for it in (ours, theirs)))
    assert_close(*(torch.func.jvp(it, given, tangents) for it in (ours, theirs)))


@pytest.mark.parametrize("name", ["prod", "rms_norm"])
def test_second_derivatives(name):
    given = arguments(dtype=torch.float64)

    def second(function):
        [gradient, _] = torch.autograd.grad(function(*given).sin().sum(), given, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), given)

    assert_close(second(tw.kernel(PAIRS[name][0])), second(PAIRS[name][1]))


def test_a_products_second_derivative_at_zeros():
    x = torch.tensor([0.0, 0.0, 3.0])
    assert torch.func.hessian(tw.prod)(x).tolist() == [[0, 3, 0], [3, 0, 0], [0, 0, 0]]


def test_ties_share_the_gradient():
    x = torch.tensor([1.0, 4.0, 4.0], requires_grad=True)
    tw.max(x).backward()
    assert x.grad.tolist() == [0, 0.5, 0.5]
    assert not tw.argmax(x).requires_grad


@pytest.mark.parametrize("name", ["mean", "moments", "extremes"])
@pytest.mark.parametrize("axes", [(0, 0), (2, None), (None, 1)])
def test_vmap_and_gradients_for_each_example(name, axes):
    ours, theirs = tw.kernel(PAIRS[name][0]), PAIRS[name][1]
    given = [
        it[0] if axis is None else it.movedim(0, axis)
        for it, axis in zip(arguments(4), axes, strict=True)
    ]

    def each(function):
        both = torch.func.grad_and_value(lambda x, w: function(x, w).sin().sum(), (0, 1))
        return torch.vmap(both, axes)(*given)

    assert_close(each(ours), each(theirs))


def test_vmap_with_scalars_and_constants():
    x = torch.randn(4, 3)
    kernel = tw.kernel(lambda x, s: (x.sum() * s, x.argmax(), np.ones_like(x)))
    total, place, one = torch.vmap(kernel, (0, None))(x, 2.0)
    assert_close(total, 2 * x.sum(1))
    assert torch.equal(place, x.argmax(1)) and one.shape == (4, 3)


def test_the_gradient_of_a_broadcast_operand_is_our_own_sum():
    torch.manual_seed(0)
    x, a = torch.randn(700, 6), torch.ones(6, requires_grad=True)
    scale = tw.kernel(lambda x, a: x * a, precision="fast")
    for laid_out in (x, x.T.contiguous().T):
        [found] = torch.autograd.grad(scale(laid_out, a).sum(), a)
        np.testing.assert_array_equal(found, sum_in_order(x.numpy(), 0))


def test_bfloat16_gradients_are_rounded_once():
    given = arguments(dtype=torch.bfloat16)
    wide = [it.detach().float().requires_grad_() for it in given]
    found = torch.autograd.grad(tw.rms_norm(*given).sum(), given)
    wanted = torch.autograd.grad(PAIRS["rms_norm"][1](*wide).sum(), wide)
    torch.testing.assert_close(found, [it.bfloat16() for it in wanted], rtol=2**-7, atol=1e-6)


def test_torch_compile_takes_reductions_into_its_graph():
    def function(x, w):
        return tw.sum(tw.layer_norm(x, w), axis=(0, 1)) + tw.softmax(x).sum()

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    given = arguments()
    assert torch.equal(compiled(*given), function(*given))
    assert_close(*(torch.autograd.grad(it(*given).sum(), given) for it in (compiled, function)))
