import runpy
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw

torch = pytest.importorskip("torch")

F = torch.nn.functional
OWN_NAMES = {
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "duplicate": torch.clone,
    "fma": lambda a, b, c: a * b + c,
    "gelu": F.gelu,
    "log_ndtr": torch.special.log_ndtr,
    "ndtr": torch.special.ndtr,
    "silu": F.silu,
    "softplus": F.softplus,
}
UNARY = """exp log sqrt rsqrt reciprocal abs relu ceil floor trunc duplicate sin cos asin acos atan
sinh cosh asinh acosh atanh erf erfc tan tanh exp2 expm1 log2 log10 log1p sigmoid silu gelu softplus
round sign negative square cbrt lgamma ndtr log_ndtr erfinv logit""".split()  # noqa: SIM905
BINARY = """add subtract multiply divide pow atan2 hypot logaddexp minimum maximum fmod remainder
copysign xlogy""".split()  # noqa: SIM905


def snake(x, alpha, sin=tw.sin):
    return x + sin(alpha * x) ** 2 / alpha


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.rand(shape, generator=generator) + 0.5 for shape in shapes)
    return [it.to(dtype).requires_grad_() for it in drawn]


def gradients(function, *inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    weighted = (it * torch.linspace(1, 2, it.numel()).view(it.shape) for it in results)
    wanted = [it for it in inputs if getattr(it, "requires_grad", False)]
    return torch.autograd.grad(sum(it.sum() for it in weighted), wanted, allow_unused=True)


@pytest.mark.parametrize("name", [*UNARY, *BINARY, "fma", "clip"])
def test_each_op_has_pytorchs_gradient(name):
    arity = 1 if name in UNARY else 2 if name in BINARY else 3
    drawn = np.random.default_rng(0).uniform(-4, 4, (arity, 300))
    inputs = [torch.tensor(row, dtype=torch.float32, requires_grad=True) for row in drawn]
    wide = [it.detach().double().requires_grad_() for it in inputs]
    peer = OWN_NAMES.get(name) or getattr(torch, name)
    defined = peer(*wide).isfinite()
    ours = gradients(getattr(tw, name), *inputs)
    for actual, expected in zip(ours, gradients(peer, *wide), strict=True):
        torch.testing.assert_close(
            actual[defined].double(), expected[defined], rtol=2e-5, atol=1e-6, equal_nan=True
        )


@pytest.mark.parametrize(
    ("ours", "peer"),
    [
        (lambda x, y: tw.relu(x) + tw.abs(y), lambda x, y: x.relu() + y.abs()),
        (tw.maximum, torch.maximum),
        (tw.minimum, torch.minimum),
        (tw.pow, torch.pow),
        (lambda x, y: tw.clip(x, 0, 1) + y**0, lambda x, y: x.clamp(0, 1) + y**0),
        (
            lambda x, y: tw.clip(x, min=0) + tw.clip(y, max=1),
            lambda x, y: x.clamp(0) + y.clamp(max=1),
        ),
        (lambda x, y: tw.where(x > y, x, -y), lambda x, y: torch.where(x > y, x, -y)),
        (
            lambda x, y: tw.gelu(x * y, approximate="tanh"),
            lambda x, y: F.gelu(x * y, approximate="tanh"),
        ),
    ],
)
def test_kinks_and_ties_are_settled_as_pytorch_settles_them(ours, peer):
    x, y = torch.cartesian_prod(torch.arange(3.0), torch.arange(3.0)).T
    x, y = x.requires_grad_(), y.requires_grad_()
    torch.testing.assert_close(gradients(tw.kernel(ours), x, y), gradients(peer, x, y))
    torch.testing.assert_close(gradients(ours, x, y), gradients(peer, x, y))


@pytest.mark.parametrize("precision", ["fast", "high", "exact"])
@pytest.mark.parametrize("alpha_shape", [(), (1, 3, 1), (5,), (4, 1, 1, 1)])
def test_broadcast_axes_are_summed(alpha_shape, precision):
    inputs = leaves((2, 3, 5), alpha_shape, dtype=torch.float32)
    actual = gradients(tw.kernel(snake, precision=precision), *inputs)
    torch.testing.assert_close(actual, gradients(lambda *it: snake(*it, torch.sin), *inputs))


def test_an_exact_kernel_has_a_gradient_where_the_derivative_has_no_exact_form():
    [x] = leaves(5, dtype=torch.float32)
    actual = gradients(lambda x: tw.asinh(x, precision="exact"), x)
    torch.testing.assert_close(actual, gradients(torch.asinh, x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_gradients_are_rounded_once_even_when_summed(dtype):
    inputs = leaves((8, 500), (8, 1), dtype=dtype)
    wide = [it.detach().double().requires_grad_() for it in inputs]
    actual = torch.autograd.grad(tw.kernel(snake)(*inputs).sum(), inputs)
    expected = torch.autograd.grad(snake(*wide, torch.sin).sum(), wide)
    for ours, exact in zip(actual, expected, strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(
            ours.double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=1e-6
        )


def test_outputs_of_different_shapes_and_kinds():
    def function(x, a, n, unused):
        return x * a * n, a * a, x > 1, x + a, a

    inputs = [*leaves((4, 3), (3,)), 3, *leaves(7)]
    torch.testing.assert_close(
        gradients(tw.kernel(function), *inputs), gradients(function, *inputs)
    )
    results = tw.kernel(function)(inputs[0], inputs[1].detach(), *inputs[2:])
    assert [it.requires_grad for it in results] == [True, False, False, True, False]


def test_mixed_dtypes_casts_and_dequantize():
    [x], [y] = leaves(5, dtype=torch.float32), leaves(5)
    codes = torch.arange(5, dtype=torch.uint8)
    ours = tw.kernel(lambda x, y, q: tw.cast(x * y, "float32") + tw.dequantize(q, x, 2))
    expected = gradients(lambda x, y: (x * y).float() + (codes.float() - 2) * x, x, y)
    torch.testing.assert_close(gradients(ours, x, y, codes), expected)


def test_second_derivatives_and_forward_mode():
    kernel = tw.kernel(lambda x, a: (snake(x, a), tw.exp(a)))
    inputs = leaves((2, 3), (3,))
    assert torch.autograd.gradcheck(kernel, inputs, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(kernel, inputs, check_fwd_over_rev=True)


def test_the_transforms_of_torch_func():
    x, alpha = (it.detach() for it in leaves((4, 3), (2, 1)))
    ours = tw.kernel(lambda x, a: (snake(x, a), x * x, a * 2))

    def peer(x, a):
        return snake(x, a, torch.sin), x * x, a * 2

    for transform in (
        lambda f: torch.func.vmap(f, (1, None))(x, alpha),
        lambda f: torch.func.jacrev(f, (0, 1))(x[0], alpha),
        lambda f: torch.func.jacfwd(f, (0, 1))(x[0], alpha),
        lambda f: torch.func.hessian(lambda x: f(x, alpha)[0].sum())(x[0]),
    ):
        torch.testing.assert_close(transform(ours), transform(peer))


def test_the_old_batching_of_gradients_is_refused():
    with pytest.raises(tw.UnsupportedError, match="jacrev"):
        torch.autograd.functional.jacobian(tw.sin, torch.ones(2), vectorize=True)


def test_checkpointing_recomputes_a_kernel():
    from torch.utils.checkpoint import checkpoint

    inputs, kernel = leaves((2, 3), (3,)), tw.kernel(snake)
    actual = gradients(lambda *it: checkpoint(kernel, *it, use_reentrant=False), *inputs)
    torch.testing.assert_close(actual, gradients(kernel, *inputs))


def test_no_grad_and_inference_mode_record_nothing():
    [x] = leaves(3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not tw.sin(x).requires_grad


def test_a_result_may_be_changed_in_place():
    [x] = leaves(3, dtype=torch.bfloat16)
    tw.square(x).mul_(2).sum().backward()
    assert torch.equal(x.grad, 4 * x)


def test_changing_an_input_before_backward_is_caught():
    hidden = leaves(3)[0] * 2
    result = tw.sin(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_changing_a_numpy_argument_before_backward_does_no_harm():
    [x], factor = leaves(2), np.array([2.0, 3.0])
    result = tw.multiply(x, factor)
    factor[:] = 0
    result.sum().backward()
    assert x.grad.tolist() == [2, 3]


def test_writing_over_a_saved_tensor_is_caught():
    [x], saved = leaves(3), torch.ones(3, dtype=torch.float64)
    result = x * saved
    tw.sin(saved[:2], out=saved[:2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_out_never_drops_a_gradient():
    [x], plain = leaves(3), torch.zeros(3, dtype=torch.float64)
    for argument, out in [(x, plain), (plain, x), (x, np.zeros(3))]:
        with pytest.raises(tw.TilewiseError, match="requires grad") as caught:
            tw.sin(argument, out=out)
        assert isinstance(caught.value, RuntimeError)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tw.TilewiseError):
        tw.sin(torch.autograd.forward_ad.make_dual(plain, plain), out=plain.clone())
    with torch.no_grad():
        expected = x * 2
        assert tw.multiply(x, 2, out=x) is x and torch.equal(x, expected)


def test_an_inference_tensor_is_written_only_in_inference_mode():
    with torch.inference_mode():
        out = torch.zeros(2)
        tw.add(out, 1, out=out)
    with pytest.raises(RuntimeError, match="inference"):
        tw.add(out, 1, out=out)
    assert out.tolist() == [1, 1]


def test_a_gradient_is_not_lost_in_a_list_a_closure_or_dask():
    da = pytest.importorskip("dask.array")
    [x] = leaves(())
    with pytest.raises(tw.TilewiseError, match="requires grad"):
        tw.sin([x, x])
    with pytest.raises(tw.TilewiseError, match="requires grad"):
        tw.add(da.ones(2), x)
    assert torch.autograd.grad(tw.kernel(lambda y: y * x)(torch.ones(2)).sum(), x) == (2,)


def test_the_example_module_learns(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/snake_module.py"), run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 50
