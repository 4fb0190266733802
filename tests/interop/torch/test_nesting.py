"""Every nesting of forward and reverse mode, to the third order, against mpmath."""

import itertools

import mpmath
import pytest

import tilewise as tw

torch = pytest.importorskip("torch")

NESTINGS = [modes for order in (1, 2, 3) for modes in itertools.product("FR", repeat=order)]
POINT = (0.7, 1.3)


def formula(library, x, y):
    return library.sin(x * y) * library.exp(x) + y * y * x


KERNEL = tw.kernel(lambda x, y, unused: (formula(tw, x, y), x > y))


@pytest.mark.parametrize("modes", NESTINGS, ids="".join)
def test_every_partial_derivative(modes):
    def function(point):
        return KERNEL(point[0], point[1], 2)[0]

    for mode in modes:
        function = (torch.func.jacfwd if mode == "F" else torch.func.jacrev)(function)
    result = function(torch.tensor(POINT, dtype=torch.float64))
    for axes in itertools.product(range(2), repeat=len(modes)):
        orders = (axes.count(0), axes.count(1))
        expected = mpmath.diff(lambda x, y: formula(mpmath, x, y), POINT, orders)
        assert result[axes].item() == pytest.approx(float(expected), rel=1e-12)


@pytest.mark.parametrize("modes", NESTINGS[2:], ids="".join)
def test_broadcast_operands_and_pytorchs_ops_between_kernels(modes):
    def derivative(sin, multiply):
        def function(x):
            return sin(multiply(x[:, None], sin(x).cumsum(0))).sum(0)

        for mode in modes:
            function = (torch.func.jacfwd if mode == "F" else torch.func.jacrev)(function)
        return function(torch.tensor(POINT, dtype=torch.float64))

    torch.testing.assert_close(derivative(tw.sin, tw.multiply), derivative(torch.sin, torch.mul))


def test_dual_tensors_and_backward_in_both_orders():
    forward_ad, x = torch.autograd.forward_ad, torch.tensor(1.0, requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(()))
        tangent = forward_ad.unpack_dual(tw.sin(dual)).tangent
        [gradient] = torch.autograd.grad(tw.sin(dual), dual)
        over_reverse = forward_ad.unpack_dual(gradient).tangent
    [over_forward] = torch.autograd.grad(tangent, x)
    assert over_reverse.item() == over_forward.item() == pytest.approx(-0.8414710)
