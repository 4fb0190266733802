"""In a kernel, a tensor's methods are PyTorch's or are refused, and its updates and views work."""

import numpy as np
import pytest

import tilewise as tw

torch = pytest.importorskip("torch")

T = torch.tensor([[1.0, 2], [4, 3]])
GAIN = 2.0


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t + t.transpose(0, 1),
        lambda t: t.flatten() * t.max(),
        lambda t: t + isinstance(t, torch.Tensor) + 2 * isinstance(t * 2, np.ndarray),
        lambda t: t + ((t * 2).dtype is torch.float32),
    ],
)
def test_what_both_have_means_what_it_does_in_pytorch(function):
    torch.testing.assert_close(tw.kernel(function)(T), function(T))
    compiled = torch.compile(lambda t: kernel(t), backend="eager")
    kernel = tw.kernel(function)
    torch.testing.assert_close(compiled(T), function(T))


@pytest.mark.parametrize(
    ("function", "spelling"),
    [
        (lambda t: t.std(), r"np\.std"),
        (lambda t: t.repeat(2, 1), r"np\.tile"),
        (lambda t: t.max(1)[0], r"np\.max"),
        (lambda t: t.min(axis=0), r"np\.min"),
        (lambda t: torch.sin(t), "torch.compile"),
    ],
)
def test_what_differs_is_refused_with_numpys_spelling(function, spelling):
    with pytest.raises(tw.TilewiseError, match=spelling):
        tw.kernel(function)(T)


def test_numpy_code_that_pytorch_would_reject_works():
    def function(t):
        return t - t.max(axis=-1, keepdims=True) + np.zeros(2, t.dtype) * np.finfo(t.dtype).eps

    assert tw.kernel(function)(T).tolist() == [[-1, 0], [0, -1]]


def test_views_and_updates_reach_the_tensor():
    def function(t):
        t[0] += 1
        return t[1]

    t = T.clone()
    for _ in range(3):
        tw.kernel(function)(t).mul_(2)
    assert t.tolist() == [[4, 5], [32, 24]]


def test_an_update_and_a_captured_parameter_keep_their_gradients():
    weight = torch.nn.Parameter(torch.tensor(3.0))

    def function(t):
        t *= weight
        t += t * t
        return t.sum()

    x, kernel = T.clone().requires_grad_(), tw.kernel(function)
    wanted = torch.autograd.grad((lambda y: (y + y * y).sum())(x * weight), (x, weight))
    for _ in range(3):
        torch.testing.assert_close(torch.autograd.grad(kernel(x * 1), (x, weight)), wanted)


def test_under_torch_compile_settings_and_side_effects_still_count(monkeypatch):
    torch.compiler.reset()
    log = []
    scaled, logged = tw.kernel(lambda t: t * GAIN), tw.kernel(lambda t: log.append(t) or t + 1)
    whole = torch.compile(lambda t: scaled(t), backend="aot_eager", fullgraph=True)
    broken = torch.compile(lambda t: logged(t * 2), backend="aot_eager")
    for gain in (2.0, 2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        torch.testing.assert_close((whole(T), broken(T)), (T * gain, T * 2 + 1))
    torch.testing.assert_close(log, [T * 2] * 3)
